"""Run the benchmarks: all of them, or those named. Each compares its contenders in turn, in fresh processes."""

import argparse
import os
import platform
import sys
from importlib import import_module
from pathlib import Path

os.environ.update(OMP_NUM_THREADS="1", TORCH_CPP_LOG_LEVEL="ERROR", PYTORCH_NVML_BASED_CUDA_CHECK="1")
sys.path[:0] = map(str, Path(__file__).resolve().parents[1:3])  # the tests' helpers, and the package if not installed

NAMES = [
    "training",
    "planning",
    "notebook",
    "link",
    "overhead",
    "estimates",
    "products",
    "newton",
    "lookup",
    "stages",
    "gpus",
]

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(NAMES)}, or one case as in training.conv_dp")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--out", type=Path, help="a file that gets a copy of the results as they come")
    parser.add_argument("--simulator", type=int, metavar="GPUS", help="try the GPU benchmarks' code, at a tiny size")
    args = parser.parse_args()
    if args.simulator:
        import simulator

        simulator.install(args.simulator)

    import lightning
    import measuring
    import torch

    measuring.ROUNDS = args.rounds
    if args.out:
        sys.stdout = measuring.Tee(sys.stdout, args.out)
    print(f"{platform.machine()}, {os.cpu_count()} cores, torch {torch.__version__}, Lightning {lightning.__version__}")
    for name in args.names or NAMES:
        module, _, case = name.partition(".")
        for function in import_module(module).CASES:
            if case in ("", function.__name__):
                function()
