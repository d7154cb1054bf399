"""Picking the mode."""

import os
from collections.abc import Sequence
from typing import NamedTuple

import torch
from lightning.pytorch.plugins.environments import ClusterEnvironment, LightningEnvironment

from lightning_dpx.compat.trainer import is_interactive
from lightning_dpx.strategy.alone import Alone
from lightning_dpx.strategy.ddp.mode import DDP
from lightning_dpx.strategy.ddp.torch_reducer import TorchDDP
from lightning_dpx.strategy.dp.mode import DP
from lightning_dpx.strategy.mode import Mode
from lightning_dpx.strategy.options import Options


class Choice(NamedTuple):
    """A mode, and why it was picked."""

    mode: type[Mode]
    reason: str


def choose(
    options: Options, devices: Sequence[torch.device], nodes: int, cluster: ClusterEnvironment, start_method: str
) -> Choice:
    if devices[0].type not in ("cpu", "cuda"):
        raise ValueError(f'`DPXStrategy` runs on CUDA and CPU, not on {devices[0].type}. Set `accelerator="cpu"`.')
    processes = _launched_processes(cluster)
    if options.mode == "dp" and nodes > 1:
        raise ValueError(
            f'You set `DPXStrategy(mode="dp")` and `Trainer(num_nodes={nodes})`, but DP runs in one process on one'
            ' node. Use `mode="ddp"`.'
        )
    if options.mode == "dp" and processes > 1:
        raise ValueError(
            f'You set `DPXStrategy(mode="dp")`, but a launcher such as torchrun or srun started {processes} processes'
            ' and DP runs in one. Use `mode="ddp"`, or start the script with plain `python`.'
        )
    ddp = TorchDDP if options.reducer == "torch" else DDP
    if len(devices) * nodes == 1 and processes == 1:
        return Choice(Alone if options.micro_batch else Mode, "there is one device")
    if options.mode != "auto":
        return Choice(DP if options.mode == "dp" else ddp, f'you set mode="{options.mode}"')
    if nodes == 1 and processes == 1 and start_method == "popen":
        shared_gpu = devices[0].type == "cuda" and len(set(devices)) < len(devices)
        if shared_gpu or is_interactive():
            reason = "replicas share a GPU" if shared_gpu else "this is a notebook"
            if options.reducer == "torch" or options.compression:
                raise ValueError(
                    f"`DPXStrategy` has to use DP here, because {reason}, and DP takes neither `compression` nor"
                    ' `reducer="torch"`. Drop that option, or set `mode="ddp"` with one GPU for each replica.'
                )
            return Choice(DP, reason)
    return Choice(ddp, "a process for each device scales best")


def _launched_processes(cluster: ClusterEnvironment) -> int:
    if not cluster.creates_processes_externally:
        return 1
    return int(os.environ.get("WORLD_SIZE", 1)) if isinstance(cluster, LightningEnvironment) else cluster.world_size()
