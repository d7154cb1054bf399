"""The simulator catches what it is there to catch, and lets the repaired code pass."""

import pytest
import simulator.build
import torch
import torch.distributed as dist
from harness import in_processes

on_simulator = pytest.mark.simulator


def failure(job, processes=1):
    """What the harness makes of the job's last process."""
    return getattr(in_processes(job, processes, may_raise=True)[-1], "text", None)


@on_simulator
@pytest.mark.parametrize("wait", [None, "stream", "event", "host"])
def test_a_race_fails_the_test_unless_something_waits(wait):
    def job():
        side, main, x = torch.cuda.Stream(), torch.cuda.current_stream(), torch.ones(3, device="cuda")
        side.wait_stream(main)
        with torch.cuda.stream(side):
            x.mul_(2)
        if wait == "stream":
            main.wait_stream(side)
        elif wait == "event":
            main.wait_event(side.record_event())
        elif wait == "host":
            side.synchronize()
        assert x.sum().item() == 6

    text = failure(job)
    assert text is None if wait else "A race between streams at" in text and "test_simulator.py" in text


@on_simulator
@pytest.mark.parametrize("recorded", [False, True])
def test_freeing_what_another_stream_reads_fails_the_test(recorded):
    def job():
        side, x = torch.cuda.Stream(), torch.ones(3, device="cuda")
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            x.sum()
        if recorded:
            x.record_stream(side)
        del x
        torch.zeros(3, device="cuda")

    text = failure(job)
    assert text is None if recorded else "was freed while" in text


@on_simulator
@pytest.mark.parametrize("waits", [False, True])
def test_reading_an_all_reduce_before_waiting_for_it_is_a_race(waits):
    def job():
        dist.init_process_group(
            rank=(rank := dist.get_node_local_rank()), backend=dist.get_default_backend_for_device("cuda")
        )
        torch.cuda.set_device(rank)
        work = dist.all_reduce(x := torch.ones(3, device="cuda"), async_op=True)
        if waits:
            work.wait()
        assert x.tolist() == [2, 2, 2]

    text = failure(job, 2)
    assert text is None if waits else "A race" in text


@on_simulator
def test_a_rank_on_anothers_gpu_fails_the_test():
    def job():
        torch.ones(1, device="cuda:0")

    assert "GPU 0 was touched" in failure(job, 2)


@on_simulator
@pytest.mark.parametrize("other", ["cpu", "cuda:1"])
def test_mixed_devices_raise(other):
    assert "same device" in failure(lambda: torch.ones(2, device="cuda") + torch.ones(2, device=other))


@on_simulator
@pytest.mark.parametrize(
    ("operation", "syncs"),
    [
        (lambda x: x.sum().item(), 1),
        (lambda x: x[x > 0], 1),
        (lambda x: x.cpu(), 1),
        (lambda x: torch.tensor(1.0, device="cuda"), 1),
        (lambda x: torch.cuda.synchronize(), 1),
        (lambda x: torch.cuda.current_stream().record_event().synchronize(), 1),
        (lambda x: x.where(x > 0, 0).to("cuda:1") * torch.tensor(2.0), 0),
    ],
)
def test_host_syncs_are_counted_and_can_be_forbidden(operation, syncs):
    def job():
        from simulator import log

        operation(x := torch.ones(3, device="cuda"))
        assert log.counts["sync"] == syncs
        torch.cuda.set_sync_debug_mode("error")
        operation(x)

    text = failure(job)
    assert "synchronizing CUDA operation" in text if syncs else text is None


@on_simulator
def test_events_complete_late_also_on_a_stream_that_waits():
    def job():
        from simulator.cuda import CYCLES_PER_S
        from simulator.runtime import state

        state.frozen_time = 100
        side, (start, end) = torch.cuda.Stream(), (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        torch.cuda._sleep(int(2 * CYCLES_PER_S))
        side.wait_stream(torch.cuda.current_stream())
        end.record(side)
        assert start.query() and not end.query()
        with pytest.raises(RuntimeError, match="must be completed"):
            start.elapsed_time(end)
        state.frozen_time = 103
        return start.elapsed_time(end)

    assert in_processes(job) == [2000]


@on_simulator
def test_memory_is_counted_and_capped():
    def job():
        from simulator.runtime import state

        state.limit_bytes[1] = 1000
        kept = torch.empty(200, device="cuda:1")
        with pytest.raises(torch.OutOfMemoryError):
            torch.empty(51, device="cuda:1")
        del kept
        return torch.cuda.memory_allocated(1), torch.cuda.max_memory_allocated(1)

    assert in_processes(job) == [(0, 800)]


@on_simulator
def test_setting_the_generators_offset_makes_an_rnn_with_dropout_sync():
    def job():
        from simulator import log

        rnn, x, syncs = torch.nn.RNN(2, 2, 2, dropout=0.5).cuda(), torch.ones(3, 2, device="cuda"), []
        for reset in (True, False, True):
            if reset:
                torch.cuda.default_generators[0].set_offset(8)
            log.counts.clear()
            rnn(x)
            syncs.append(log.counts["sync"])
        return syncs

    assert in_processes(job) == [[1, 0, 1]]


def test_what_keeps_the_simulator_from_running_is_named(monkeypatch, tmp_path):
    monkeypatch.setattr(simulator.build, "TORCH", tmp_path)
    monkeypatch.setattr("sys.platform", "linux")
    monkeypatch.setenv("PATH", "")
    assert "g++" in simulator.why_unavailable()
    (tmp_path / "lib").mkdir()
    (tmp_path / "lib" / "libtorch_cuda.so").touch()
    assert "CPU build" in simulator.why_unavailable()
