"""Runs a job on threads that form a group, with no process and no Trainer."""

from contextlib import closing

import torch

from lightning_dpx.distributed.replica_threads import ReplicaThreads
from lightning_dpx.distributed.threads import ThreadGroup


def on_ranks(size, job, take_turns=False):
    """Each rank's result of `job(group)`. Ranks that wait for each other in vain raise, so nothing can hang."""
    with closing(ReplicaThreads([torch.device("cpu")] * size, take_turns)) as threads:
        groups = ThreadGroup.for_each_rank(threads, size)
        return threads.run(lambda rank: job(groups[rank]), size)
