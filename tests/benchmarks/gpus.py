"""On CUDA. With one GPU, the two replicas share it, and DDP runs over gloo."""

import time

import torch
from measuring import Stopwatch, quietly, rounds, show, step_ms, trainer
from torch import nn
from workloads import GAN, Classifier, loader

from lightning_dpx import DPXStrategy


def _conv(a, b, size, stride=1):
    return nn.Sequential(nn.Conv2d(a, b, size, stride, size // 2, bias=False), nn.BatchNorm2d(b))


class _Block(nn.Module):
    def __init__(self, a, width, stride, bottleneck):
        super().__init__()
        b = width * 4 if bottleneck else width
        if bottleneck:
            layers = [_conv(a, width, 1), nn.ReLU(), _conv(width, width, 3, stride), nn.ReLU(), _conv(width, b, 1)]
        else:
            layers = [_conv(a, b, 3, stride), nn.ReLU(), _conv(b, b, 3)]
        self.body, self.out = nn.Sequential(*layers), b
        self.skip = _conv(a, b, 1, stride) if stride > 1 or a != b else nn.Identity()

    def forward(self, x):
        return (self.body(x) + self.skip(x)).relu()


def resnet(depths, bottleneck):
    layers, channels = [_conv(3, 64, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)], 64
    for stage, depth in enumerate(depths):
        for k in range(depth):
            layers.append(_Block(channels, 64 << stage, 2 if stage and not k else 1, bottleneck))
            channels = layers[-1].out
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, 1000))


def dcgan(wrap):
    generator, critic = [nn.ConvTranspose2d(100, 512, 4)], [nn.Conv2d(3, 64, 4, 2, 1)]
    for a, b in ((512, 256), (256, 128), (128, 64), (64, 3)):
        generator += [nn.BatchNorm2d(a), nn.ReLU(), nn.ConvTranspose2d(a, b, 4, 2, 1)]
    for a in (64, 128, 256):
        critic += [nn.LeakyReLU(0.2), nn.Conv2d(a, 2 * a, 4, 2, 1), nn.BatchNorm2d(2 * a)]
    critic += [nn.LeakyReLU(0.2), nn.Conv2d(512, 1, 4)]
    return GAN(wrap(nn.Sequential(*generator, nn.Tanh())), wrap(nn.Sequential(*critic)), (100, 1, 1))


WORKLOADS = {
    "Linear(100, 100), batch 200": (lambda wrap: Classifier(wrap(nn.Linear(100, 100))), (100,), 200, 300),
    "DCGAN, batch 256": (dcgan, (3, 64, 64), 256, 40),
    "ResNet-18, batch 128": (lambda wrap: Classifier(wrap(resnet([2] * 4, False))), (3, 224, 224), 128, 40),
}


def _gpus():
    count = torch.cuda.device_count()
    print("\n" + (quietly(torch.cuda.get_device_name) if count else "Skipped: there is no CUDA device."))
    return [torch.device("cuda", k % count) for k in range(max(2, count))] if count else []


def _data(shape, batch, steps, devices=1):
    return loader(shape, batch, steps, devices, pin_memory=True, num_workers=0 if len(shape) == 1 else 4)


def data_parallel():
    gpus = _gpus()
    for title, (module, *data) in WORKLOADS.items() if gpus else ():

        def stock(module=module, data=data):
            return step_ms(module(lambda net: nn.DataParallel(net, gpus)), _data(*data), accelerator="cuda")

        def ours(module=module, data=data):
            strategy = DPXStrategy("dp", batch="global", parallel_devices=gpus)
            return step_ms(module(lambda net: net), _data(*data), accelerator="cuda", strategy=strategy)

        show(title, rounds({"nn.DataParallel": lambda: quietly(stock), "DPX DP": lambda: quietly(ours)}))


class _HostTimed(Classifier):
    """Empties the device's queue before each step, so that the host's time holds no waiting for earlier work."""

    def on_train_batch_start(self, batch, batch_idx):
        torch.cuda.synchronize()
        self.began = time.perf_counter()

    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.host_ms = [*getattr(self, "host_ms", []), (time.perf_counter() - self.began) * 1000]


def reducer():
    def timed(name):
        def job():
            backend = "gloo" if len(set(gpus)) == 1 else None
            strategy = DPXStrategy("ddp", reducer=name, parallel_devices=gpus, process_group_backend=backend)
            module, watch = _HostTimed(resnet([3, 4, 6, 3], True)), Stopwatch(8)
            fitter = trainer(accelerator="cuda", strategy=strategy, callbacks=[watch])
            fitter.fit(module, _data((3, 224, 224), 64, 40, len(gpus)))
            return sum(module.host_ms[8:]) / 32, watch.step_ms

        return lambda: quietly(job, len(gpus))

    if gpus := _gpus():
        results = rounds({f'reducer="{name}"': timed(name) for name in ("torch", "dpx")})
        for k, what in enumerate(["host time", "whole step"]):
            show(
                f"ResNet-50, batch 64 a device: {what}",
                {name: [run[k] for run in runs] for name, runs in results.items()},
            )


CASES = [data_parallel, reducer]
