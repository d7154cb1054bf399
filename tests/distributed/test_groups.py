import random
import threading

import pytest
import torch
from threads_as_ranks import on_ranks

from lightning_dpx.distributed import drift, messages
from lightning_dpx.distributed.call_log import FOREIGN, Call, CallLog, first_conflict
from lightning_dpx.distributed.flat import pieces
from lightning_dpx.distributed.group import DivergedError


@pytest.mark.parametrize("take_turns", [False, True])
def test_all_reduces_may_overlap_and_carry_headers(take_turns):
    def job(group):
        tensors = [torch.full((3,), float(group.rank + k)) for k in range(2)]
        first = group.all_reduce_async(tensors[:1], overlaps=True)
        headers = group.all_reduce(tensors[1:], header=f"from {group.rank}")
        first()
        return [tensor[0].item() for tensor in tensors], headers

    assert on_ranks(3, job, take_turns) == [([3, 6], ["from 0", "from 1", "from 2"])] * 3


def test_a_rank_that_does_not_receive_keeps_its_own():
    def job(group):
        group.all_reduce_async([x := torch.ones(1)], receives=group.rank != 1)()
        return x.item()

    assert on_ranks(3, job) == [3, 1, 3]


def test_different_purposes_raise_and_say_who_is_where():
    with pytest.raises(DivergedError, match="ranks 0, 2 are at `gather`; rank 1 is at `barrier`"):
        on_ranks(3, lambda group: group.barrier("`barrier`" if group.rank == 1 else "`gather`"))


def test_a_call_that_one_rank_skips_raises_in_place_of_a_hang():
    with pytest.raises(DivergedError, match="rank 0 is at the end of its step; rank 1 is at `gather`"):
        on_ranks(2, lambda group: group.rank and group.barrier("`gather`"))


def test_an_error_on_one_rank_reaches_the_caller_and_ends_the_others():
    before = threading.active_count()
    with pytest.raises(ZeroDivisionError):
        on_ranks(3, lambda group: group.all_gather_checked("a test", 1 / (group.rank - 2)))
    assert threading.active_count() == before


@pytest.mark.parametrize(("change", "noticed"), [(0, False), (1e-15, False), (1e-6, True)])
def test_drift_is_told_from_rounding(change, noticed):
    def job(group):
        weights = torch.linspace(1, 2, 100, dtype=torch.float64)
        weights[51] += change * group.rank
        drift.check(group, [weights, None, torch.arange(3) * group.rank], "weights")

    with pytest.raises(RuntimeError, match="weights differ") if noticed else torch.no_grad():
        assert on_ranks(2, job) == [None, None]


def test_a_foreign_call_is_a_conflict_only_if_the_other_rank_cannot_have_made_it():
    foreign = CallLog(0, [Call(FOREIGN, "`dist.barrier`")])
    assert first_conflict(foreign, CallLog(0, [Call("all-reduce", "", follows_directly=True)])) == 0
    assert first_conflict(foreign, CallLog(0, [Call("all-reduce", "", follows_directly=False)])) is None


def test_pieces_hold_each_tensor_once_and_pass_the_cap_only_alone():
    rng = random.Random(0)
    for _ in range(200):
        tensors = [torch.empty(rng.randrange(40), dtype=rng.choice([torch.int8, torch.int16])) for _ in range(12)]
        runs = list(pieces(tensors, cap := rng.randrange(1, 90)))
        assert sorted(i for run in runs for i in run) == list(range(12))
        for run in runs:
            assert len({tensors[i].dtype for i in run}) == 1
            assert len(run) == 1 or sum(tensors[i].nbytes for i in run) <= cap


@pytest.mark.parametrize("length", [0, 700, 740, 745, 746, 747, 750, 5000])
def test_a_frame_holds_its_message_or_says_how_much_room_that_needs(length):
    message = messages.pickled(b"x" * length)
    frame = messages.framed(message).numpy()
    if (size := messages.needed_bytes(frame)) > len(frame):
        frame = messages.framed(message, size).numpy()
    assert messages.unframed(frame) == b"x" * length
