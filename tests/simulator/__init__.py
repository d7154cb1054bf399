"""Four strict `cuda` devices, and a stand-in for NCCL, on a CPU build of torch. `pytest --simulator` installs them.

Tensors, autograd's device threads, autocast, futures and `DistributedDataParallel` are torch's own. Kernels run on the
CPU under CUDA's rules, and `simulator.log` notes races, host syncs and collectives. docs/gpus.md has the limits.
"""

import sys

from simulator.build import load, why_unavailable

__all__ = ["install", "installed", "why_unavailable"]


def install(devices=4):
    """Call this before torch is imported, because torch looks for its backends only once."""
    assert "torch" not in sys.modules
    load()
    from simulator import collectives, cuda, kernels

    kernels.register()
    cuda.patch(devices)
    collectives.register()


def installed():
    return "simulator.cuda" in sys.modules
