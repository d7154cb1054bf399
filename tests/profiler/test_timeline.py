"""Timelines and their summary, on a clock that the tests move."""

import json
import random
from concurrent.futures import Future
from types import SimpleNamespace

import numpy as np
import pytest

from lightning_dpx.profiler import rows as r
from lightning_dpx.profiler import timeline as t
from lightning_dpx.profiler.summary import WARMUP_STEPS, Summary
from lightning_dpx.profiler.trace import Traced, settled, typical_step


class Time:
    now = 100.0

    def __call__(self):
        return self.now

    def spend(self, timeline, phase, seconds):
        timeline.push(phase)
        self.now += seconds
        timeline.pop()


@pytest.fixture
def time(monkeypatch):
    monkeypatch.setattr(t, "perf_counter", clock := Time())
    return clock


def test_nested_phases_are_disjoint_and_add_up(time):
    rng, timeline = random.Random(0), t.Timeline()
    for _ in range(200):
        stack, expected = [t.OTHER], np.zeros(len(t.NAMES))
        for _ in range(30):
            if len(stack) > 1 and rng.random() < 0.5:
                timeline.pop(), stack.pop()
            else:
                timeline.push(phase := rng.randrange(t.IDLE))
                stack.append(stack[-1] if stack[-1] >= t.VALIDATION > phase else phase)
            time.now += (spent := rng.random())
            expected[stack[-1]] += spent
        for _ in stack[1:]:
            timeline.pop()
        timeline.end_step()
        np.testing.assert_allclose(r.to_rows(timeline.drain())[0, : r.HOST], expected, atol=1e-9)


def test_communication_that_backward_hides_is_counted_once(time):
    t.active.timeline = timeline = t.Timeline()
    try:
        futures = [Future(), Future()]
        timeline.push(t.BACKWARD)
        for future in futures:
            t.time_collective(SimpleNamespace(get_future=lambda future=future: future), on_stream=False)
            time.now += 0.010
        futures[0].set_result(None)
        time.now += 0.005
        time.spend(timeline, t.COMMUNICATION, 0.007)
        futures[1].set_result(None)
        timeline.pop()
        timeline.end_step()
    finally:
        t.active.timeline = None
    assert r.to_rows(timeline.drain())[0, [r.HIDDEN, t.COMMUNICATION]] == pytest.approx([0.025, 0.007])


def test_hidden_time_is_the_overlap_and_takes_one_sweep():
    class Counting(list):
        reads = 0

        def __getitem__(self, index):
            self.reads += 1
            return super().__getitem__(index)

        def __iter__(self):
            return map(self.__getitem__, range(len(self)))

    rng = random.Random(0)
    for _ in range(20):
        spans = Counting((rng.choice([t.BACKWARD, t.COMMUNICATION]), k, k + 1) for k in range(300))
        flights = [(start, start + rng.randrange(6)) for start in sorted(rng.choices(range(290), k=100))]
        hidden = t._hidden(flights, spans)
        assert spans.reads < 5 * len(spans)
        assert [start for start, _ in hidden] == [
            k for phase, k, _ in spans if phase == t.BACKWARD and any(a <= k < b for a, b in flights)
        ]


def test_the_last_rank_to_arrive_tells_communication_from_waiting():
    rows = np.zeros((2, 1, r.WIDTH))
    rows[0, 0, [t.FORWARD, t.COMMUNICATION]] = 1, 34
    rows[1, 0, [t.FORWARD, t.COMMUNICATION]] = 31, 4
    settled = r.attribute(rows, threads=False, sees_communication=True)
    assert settled[:, 0, [t.COMMUNICATION, t.WAIT]].tolist() == [[4, 30], [4, 0]]


def test_a_million_steps_take_bounded_room_and_keep_their_percentiles():
    summary, rng = Summary([0, 1], False, True), np.random.default_rng(0)
    for _ in range(250):
        rows = np.zeros((2, 4000, r.WIDTH))
        rows[:, :, t.FORWARD], rows[:, :, r.SAMPLES] = rng.random(4000) / 10, 8
        summary.add(rows)
    figures = summary.figures(device_clock=False)
    assert figures["steps"] == 1_000_000 - WARMUP_STEPS and figures["samples_per_s"] == pytest.approx(320, rel=0.01)
    assert [figures[key]["forward"] for key in ("phases_ms", "median_ms", "p95_ms")] == pytest.approx(
        [50, 50, 95], abs=3
    )
    assert figures["history"]["phases_ms"]["forward"] == pytest.approx([50] * len(figures["history"]["steps"]), abs=4)
    assert len(json.dumps(figures)) < 6000
    assert sum(value.nbytes for value in vars(summary).values() if isinstance(value, np.ndarray)) < 300_000


def test_the_slowest_steps_are_found_however_the_rows_arrive():
    rng = np.random.default_rng(0)
    for _ in range(100):
        ranks, steps = rng.integers(1, 4), rng.integers(7, 60)
        rows = np.zeros((ranks, steps, r.WIDTH))
        rows[:, :, t.FORWARD], rows[:, :, r.SAMPLES] = 1 + rng.random((ranks, steps)), 8
        rows[:, :, r.STEP] = range(steps)
        stalls = rng.choice(np.arange(WARMUP_STEPS, steps), rng.integers(3), replace=False)
        rows[-1, stalls, t.BACKWARD] = 100
        summary = Summary(list(range(ranks)), False, True)
        for window in np.array_split(rows, rng.integers(1, 7), axis=1):
            summary.add(window)
        stall = summary.figures(device_clock=False)["stall"]
        assert (stall is not None) == (len(stalls) == 1)
        if stall:
            assert (stall["step"], stall["phase"], stall["without"]["phases_ms"]["backward"]) == (
                stalls[0],
                "backward",
                0,
            )


def test_a_trace_lines_up_skewed_clocks_and_shows_who_waited():
    fast = [Traced(0, [(t.FORWARD, 0, 1), (t.COMMUNICATION, 1, 6)], [], 0)]
    slow = [Traced(0, [(t.FORWARD, 100, 105), (t.COMMUNICATION, 105, 106)], [], 0)]
    ranks = typical_step(settled({0: fast, 1: slow}, threads=False))["ranks"]
    assert ranks[0]["spans"] == [["forward", 0, 1000], ["wait", 1000, 5000], ["communication", 5000, 6000]]
    assert ranks[1]["spans"] == [["forward", 0, 5000], ["communication", 5000, 6000]]
