"""Our calls on NCCL itself. A group of one has nothing to add, but takes every call and type, so one GPU is enough."""

import pytest
import torch
import torch.distributed as dist
from harness import free_port, in_processes

from lightning_dpx.autograd.buckets import BucketedAllReduce, plan
from lightning_dpx.autograd.hooks import GradientReadyHooks
from lightning_dpx.distributed.processes import ProcessGroup
from lightning_dpx.profiler.clocks import DeviceClock
from lightning_dpx.profiler.timeline import Timeline, active

pytestmark = pytest.mark.gpu


def in_a_group_of_one(job):
    def joined():
        torch.cuda.set_device(0)
        dist.init_process_group(
            dist.get_default_backend_for_device("cuda"), f"tcp://127.0.0.1:{port}", rank=0, world_size=1
        )
        assert "nccl" in dist.get_backend()
        job(ProcessGroup.of([0]))

    port = free_port()
    in_processes(joined)


def test_every_type_and_layout():
    def job(group):
        dtypes = (torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.complex64, torch.int64)
        tensors = [torch.arange(6, device="cuda").view(2, 3).t().to(dtype) for dtype in dtypes]
        expected = [tensor.clone() for tensor in tensors]
        assert group.all_reduce(tensors, header="header") == ["header"]
        group.broadcast_tensors(0, [*tensors, torch.ones(3, dtype=torch.bool, device="cuda")])
        torch.testing.assert_close(tensors, expected)

    in_a_group_of_one(job)


def test_buckets_leave_during_backward_and_are_timed_without_a_sync():
    def job(group):
        def send(bucket, gradients, header, overlaps):
            return group.all_reduce_async(gradients, header=header, overlaps=overlaps)

        parameters = [torch.ones(1000, device="cuda", requires_grad=True) for _ in range(6)]
        torch.autograd.set_multithreading_enabled(False)  # as in a run, since the timeline is this thread's
        active.timeline = timeline = Timeline(DeviceClock(torch.device("cuda", 0)))
        for mode in ("default", "error"):  # NCCL connects in its first call
            torch.cuda.set_sync_debug_mode(mode)
            buckets = BucketedAllReduce(group, parameters, plan(parameters, range(5, -1, -1), 8000), send)
            with buckets.overlapping(hooks := GradientReadyHooks()):
                sum((k * parameter).sum() for k, parameter in enumerate(parameters)).backward()
            hooks.remove()
            sums, _ = buckets.finish(None)
            timeline.end_step()
        torch.cuda.set_sync_debug_mode("default")
        torch.cuda.synchronize()
        assert [len(timing.step.collectives) for timing in timeline.drain()] == [2, 2]
        assert {k: total.mean().item() for k, total in sums.items()} == {k: k for k in range(6)}

    in_a_group_of_one(job)
