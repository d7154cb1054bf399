"""The shapes of well-known models' parameters, in the order of their use, and a module that has just those."""

import math

import torch
from harness import Net
from torch import nn


def resnet50():
    shapes, channels = [(64, 3, 7, 7), (64,), (64,)], 64
    for width, blocks in ((64, 3), (128, 4), (256, 6), (512, 3)):
        for block in range(blocks):
            convolutions = [(width, channels, 1, 1), (width, width, 3, 3), (4 * width, width, 1, 1)]
            for shape in convolutions + [(4 * width, channels, 1, 1)] * (block == 0):
                shapes += [shape, shape[:1], shape[:1]]
            channels = 4 * width
    return [*shapes, (1000, 2048), (1000,)]


def bert_base():
    square, norm = [(768, 768), (768,)], [(768,), (768,)]
    layer = [*square * 4, *norm, (3072, 768), (3072,), (768, 3072), (768,), *norm]
    return [(30522, 768), (512, 768), (2, 768), *norm, *layer * 12, *square]


class Shaped(Net):
    """Each parameter is `shrink` times as small as its shape says."""

    def __init__(self, shapes, shrink=1):
        super().__init__(nn.ParameterList(torch.zeros(math.prod(shape) // shrink) for shape in shapes))

    def loss(self, batch):
        return torch.stack([parameter.sum() for parameter in self.net]).sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1, foreach=True)
