import gc
import threading
import time
from dataclasses import dataclass

import pytest
import torch
import torch.nn.functional as F
from harness import in_processes
from torch import nn

from lightning_dpx import parallelize
from lightning_dpx.parallel.worker import DeviceWorker

CPUS = ["cpu", "cpu"]


@pytest.fixture(autouse=True)
def _no_thread_is_left():
    yield
    gc.collect()
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("dpx")]


@pytest.mark.parametrize("rows", [0, 1, 2, 3, 17, 700])
@pytest.mark.parametrize("chunk_size", [None, 1, 5])
def test_a_lookup_equals_the_plain_call(rows, chunk_size):
    table, queries = torch.randn(1, 300, 64), torch.randn(rows, 1, 64)
    similarity = parallelize(F.cosine_similarity, CPUS, resident={"x2": table}, chunk_size=chunk_size)
    for _ in range(6):
        torch.testing.assert_close(similarity(queries, dim=2), F.cosine_similarity(queries, table, dim=2))
    table.add_(1)
    torch.testing.assert_close(similarity(queries, dim=2), F.cosine_similarity(queries, table, dim=2))


def test_nested_results_and_broadcast_arguments():
    def function(x, shift, power, scale=1):
        return {"top": (x + shift).topk(2), "rest": [x**power * scale, None]}

    x, shift = torch.randn(11, 4), torch.randn(1, 4)
    result = parallelize(function, CPUS, chunk_size=3)(x, shift, 2, scale=torch.arange(4))
    torch.testing.assert_close(result, function(x, shift, 2, scale=torch.arange(4)))
    assert result["top"].indices.dtype == torch.int64


def test_gradients_reach_inputs_residents_and_weights():
    class Scoring(nn.Linear):
        def forward(self, x, table):
            return super().forward(x).tanh() @ table.T

    module, x, table = Scoring(4, 3), torch.randn(9, 4, requires_grad=True), torch.randn(5, 3, requires_grad=True)
    leaves = [x, table, *module.parameters()]
    spread = parallelize(module, CPUS, {"table": table}, chunk_size=2)(x)
    expected = torch.autograd.grad(module(x, table).square().sum(), leaves)
    torch.testing.assert_close(torch.autograd.grad(spread.square().sum(), leaves), expected)


def test_both_workers_work_under_the_callers_modes():
    seen = set()

    def function(x):
        time.sleep(0.005)
        seen.add((threading.get_ident(), torch.is_inference_mode_enabled()))
        return x @ torch.eye(4)

    with torch.inference_mode(), torch.autocast("cpu"):
        assert parallelize(function, CPUS)(torch.ones(40, 4)).dtype == torch.bfloat16
    assert [inference for _, inference in seen] == [True, True]


def test_a_small_call_stays_one_plain_call():
    calls = []
    doubled = parallelize(lambda x: calls.append(len(x)) or x * 2, CPUS)
    doubled(torch.ones(8))
    calls.clear()
    assert doubled(torch.ones(8)).tolist() == [2] * 8
    assert calls in ([8], [4, 4])  # the second if the machine stalled during the probe


def test_memory_is_bounded():
    def job():
        import resource

        similarity = parallelize(F.cosine_similarity, CPUS, {"x2": torch.randn(2048, 128)})
        similarity(torch.randn(64, 1, 128), dim=2)  # what a process's first call pages in depends on the tests before
        before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        similarity(torch.randn(1024, 1, 128), dim=2)
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before

    assert in_processes(job)[0] < 120_000  # kB; the plain call makes tensors of a gigabyte


def test_weights_and_residents_go_to_a_device_once():
    module, table = nn.Linear(2, 2), torch.ones(3)
    station = DeviceWorker(module, {"table": table}, torch.device("meta"))
    with torch.no_grad():
        first, second = station.prepare({}), station.prepare({})
        assert first.func is second.func and first.func.weight.is_meta
        assert first.keywords["table"] is second.keywords["table"]
        table.add_(1)
        assert station.prepare({}).keywords["table"] is not first.keywords["table"]


@pytest.mark.parametrize(
    ("function", "arguments", "message"),
    [
        (torch.add, [torch.ones(4), torch.ones(5)], r"lengths are \[4, 5\]"),
        (torch.sum, [torch.ones(9)], "one row for each input row"),
        (lambda x: x @ x.T, [torch.randn(5, 3)], "one row for each input row"),
        (lambda x: x.softmax(dim=0), [torch.randn(9, 3)], "mixes rows"),
        (lambda x: x.cumsum(0), [torch.arange(9)], "mixes rows"),
        (lambda x: x / x.max(), [torch.tensor([1.0, 9, 1, 1, 1, 1, 1, 1, 1])], "mixes rows"),
        (nn.BatchNorm1d(3), [torch.randn(9, 3)], r"eval\(\)"),
        (lambda x: F.dropout(x).softmax(0), [torch.randn(9, 30)], "mixes rows"),
        (lambda x: x / len(x), [torch.randn(9, 3)], "mixes rows"),
        (abs, [3], "positional tensor"),
    ],
)
def test_what_cannot_be_split_raises_every_time(function, arguments, message):
    spread = parallelize(function, CPUS, chunk_size=2)
    for _ in range(2):
        with pytest.raises(ValueError, match=message):
            spread(*arguments)
    spread.close()


def test_other_keywords_are_checked_anew_and_randomness_is_not_mixing():
    softmax, x = parallelize(torch.softmax, CPUS), torch.randn(9, 3)
    torch.testing.assert_close(softmax(x, dim=1), x.softmax(1))
    with pytest.raises(ValueError, match="mixes rows"):
        softmax(x, dim=0)
    assert set(parallelize(F.dropout, CPUS, chunk_size=2)(torch.ones(9, 30)).unique().tolist()) == {0, 2}


def test_an_exception_in_a_worker_reaches_the_caller_who_can_go_on():
    def picky(x):
        if (x == 13).any():
            raise KeyError("unlucky")
        return x

    spread = parallelize(picky, CPUS, chunk_size=1)
    with pytest.raises(KeyError, match="unlucky"):
        spread(torch.arange(30))
    assert spread(torch.arange(10)).tolist() == list(range(10))
    spread.close()


@pytest.mark.parametrize("options", [{"devices": 0}, {"devices": "all"}, {"devices": [99]}, {"chunk_size": 0}])
def test_bad_options(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        parallelize(abs, **options)


def test_a_first_call_on_equal_rows_proves_nothing():
    centered = parallelize(lambda x: x - x.mean(0), CPUS, chunk_size=2)
    assert not centered(torch.zeros(9, 3)).any()
    with pytest.raises(ValueError, match="mixes rows"):
        centered(torch.randn(9, 3))
    centered.close()


def test_cancellation_is_not_mixing():
    table = torch.randn(100, 16)
    queries = table[:80] + 0.01 * torch.randn(80, 16)
    nearest = parallelize(lambda x: torch.cdist(x, table).min(1), CPUS, chunk_size=40)(queries)
    assert nearest.indices.tolist() == list(range(80))


def test_results_may_be_dataclasses_and_may_change_between_calls():
    @dataclass(frozen=True)
    class Resized:
        images: torch.Tensor

    resize = parallelize(lambda x, size: Resized(F.interpolate(x, size) @ torch.eye(size[1])), CPUS, chunk_size=3)
    for size, autocast in (((8, 8), False), ((6, 6), False), ((6, 6), True)):
        with torch.autocast("cpu", enabled=autocast):
            images = resize(torch.randn(7, 1, 4, 4), size=size).images
        assert (images.shape, images.dtype == torch.bfloat16) == ((7, 1, *size), autocast)


def test_under_torch_func_the_gradient_is_whole():
    square, x = parallelize(torch.square, CPUS, chunk_size=2), torch.randn(9)
    torch.testing.assert_close(torch.func.grad(lambda x: square(x).sum())(x), 2 * x)


def test_copies_follow_edits_that_leave_no_version():
    module, x = nn.Linear(3, 2), torch.randn(8, 3)
    spread = parallelize(module, ["cpu:1", "cpu:2"], chunk_size=2)  # devices that differ from the module's
    with torch.no_grad():
        spread(x)
        module.weight.data.mul_(3)
        torch.testing.assert_close(spread(x), module(x))


def test_a_forked_child_gets_workers_of_its_own():
    doubled = parallelize(lambda x: x * 2, CPUS, chunk_size=2)
    doubled(torch.arange(6))
    assert in_processes(lambda: (doubled(torch.arange(6)).tolist(), doubled.close())[0]) == [[0, 2, 4, 6, 8, 10]]
    doubled.close()


@dataclass(frozen=True, slots=True)
class Sealed:
    value: torch.Tensor
    rest: object = None


def test_any_dataclass_is_a_result():
    x = torch.arange(9.0)
    plain, sealed = parallelize(lambda x: (x, Sealed(x * 2, "note")), CPUS, chunk_size=2)(x)
    assert torch.equal(plain, x) and torch.equal(sealed.value, x * 2) and sealed.rest == "note"


def test_keywords_and_residents_reach_a_device_from_inside_frozen_dataclasses():
    sealed = Sealed(torch.ones(1), [range(3), Sealed(torch.ones(2))])
    keywords = DeviceWorker(torch.add, {"kept": sealed}, torch.device("meta")).prepare({"passed": sealed}).keywords
    for arrived in (keywords["kept"], keywords["passed"]):
        assert arrived.value.is_meta and arrived.rest[1].value.is_meta and arrived.rest[0] == range(3)
    assert not sealed.value.is_meta
