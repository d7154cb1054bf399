"""Everything but training steps, beside Lightning: DDP against its DDP, and DP against its one device."""

import time

from measuring import quietly, rounds, spread, trainer
from workloads import Classifier, conv_net, loader, mlp

from lightning_dpx import DPXStrategy

SIZES = {
    "tiny MLP, 300 batches": (lambda: mlp(32, 64, 10), (32,), 300),
    "conv net and 20M MLP head, 10 batches": (lambda: conv_net().extend(mlp(10, 4500, 4500, 10)), (3, 32, 32), 10),
}


def _stages(net, shape, steps, strategy, devices):
    module, times = Classifier(net()), {}
    data = loader(shape, 64 // devices, steps, devices)

    def timed(name, function):
        start = time.perf_counter()
        function()
        times[name] = (time.perf_counter() - start) * 1000

    trainer(devices, strategy=strategy(), max_steps=1).fit(module, data)  # pays for imports and the process group
    fitter = trainer(devices, strategy=strategy(), max_steps=1)
    timed("fit of one step", lambda: fitter.fit(module, data))
    timed("checkpoint", lambda: fitter.save_checkpoint("saved.ckpt"))
    for stage in ("validate", "test", "predict"):
        timed(stage, lambda stage=stage: getattr(fitter, stage)(module, data))
    return times


def stages():
    contenders = {
        "Lightning DDP": (lambda: "ddp", 2, 2),
        "DPX DDP": (DPXStrategy, 2, 2),
        "one device": (lambda: "auto", 1, 1),
        "DPX DP": (lambda: DPXStrategy("dp"), 2, 1),
    }
    for title, size in SIZES.items():
        results = rounds(
            {
                name: lambda c=c, size=size: quietly(lambda: _stages(*size, *c[:2]), c[2])
                for name, c in contenders.items()
            }
        )
        print(f"\n{title}, in ms\n  {'':<18}" + "".join(f"{name:<26}" for name in results))
        for stage in results["DPX DP"][0]:
            print(
                f"  {stage:<18}" + "".join(f"{spread([run[stage] for run in runs]):<26}" for runs in results.values())
            )


CASES = [stages]
