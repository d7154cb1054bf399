"""Work on the user's own streams. A sleep on the side stream makes a missing wait show on a real GPU too."""

import pytest
import torch
import torch.nn.functional as F
from harness import Net, both_modes, every_mode, mlp, same_as_one_device, samples
from torch import nn

from lightning_dpx import gather

pytestmark = pytest.mark.gpu


def delay(*_):
    torch.cuda._sleep(1_000_000)


@both_modes
@pytest.mark.parametrize("side_first", [False, True])
def test_a_branch_on_a_side_stream(mode, side_first):
    streams = {}

    class Branching(Net):
        def __init__(self):
            super().__init__()
            self.branch = mlp(nn.Linear(8, 8))

        def loss(self, batch):
            side, main = streams.setdefault(self.device, torch.cuda.Stream()), torch.cuda.current_stream()
            side.wait_stream(main)
            out = None if side_first else self.net(batch[0])
            with torch.cuda.stream(side):
                (extra := self.branch(batch[0])).register_hook(delay)
            out = self.net(batch[0]) if side_first else out
            main.wait_stream(side)
            extra.record_stream(main)
            return F.cross_entropy(out + extra, batch[1])

    same_as_one_device(lambda on: on.fit(Branching(), dpx={"bucket_cap_mb": 1e-3}), mode, 2, cuda=True)


@every_mode
def test_fit_under_the_users_stream(mode):
    def job(on):
        with torch.cuda.stream(torch.cuda.Stream(on.own_gpu)):
            return on.fit(Net(mlp(nn.BatchNorm1d(8))), sync_batchnorm=not on.plain)

    same_as_one_device(job, mode, 2, cuda=True)


@both_modes
def test_gather_on_a_side_stream(mode):
    class Gathering(Net):
        def loss(self, batch):
            side, main = torch.cuda.Stream(), torch.cuda.current_stream()
            side.wait_stream(main)
            with torch.cuda.stream(side):
                delay()
                scale = gather(batch[0]).std()
            main.wait_stream(side)
            scale.record_stream(main)
            return super().loss(batch) * scale

    same_as_one_device(lambda on: on.fit(Gathering(), on.loader(samples(16))), mode, 2, cuda=True)


def test_torchs_reducer_is_built_in_order():
    same_as_one_device(lambda on: on.fit(Net()), "torch", cuda=True)
