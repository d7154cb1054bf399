"""One replica's time, cut into disjoint phases."""

import threading
from collections import deque
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any, NamedTuple

from lightning_dpx.profiler.clocks import DeviceClock, seconds_between
from lightning_dpx.report.phases import ASIDES, PHASES

NAMES = (*PHASES, *ASIDES, "idle")
(
    DATA,
    TRANSFER,
    SCATTER,
    REPLICATE,
    FORWARD,
    GATHER,
    BACKWARD,
    HVP,
    COMMUNICATION,
    WAIT,
    OPTIMIZER,
    HOOKS,
    OTHER,
    VALIDATION,
    CHECKPOINT,
    IDLE,
) = range(len(NAMES))

# Bookkeeping shorter than this launches no work, and gets no device event of its own.
_TRIVIAL_S = 50e-6
# A device that ends the backward pass this soon after the host has launched it was waiting for the host.
_STARVED_S, _STARVED_SHARE = 100e-6, 0.05


class Mark(NamedTuple):
    """A moment on the host's clock, and on the device's if there is one."""

    host: float
    event: Any


@dataclass(slots=True)
class Step:
    """What one replica did between the ends of two training batches. Times are in seconds."""

    start: float
    #: Each stretch as its phase, its end on the host, and its end on the device or None.
    cuts: list[tuple[int, float, Any]] = field(default_factory=list)
    #: For each all-reduce launched during backward: its launch, and its arrival once known.
    collectives: list[list[Mark]] = field(default_factory=list)
    sent_bytes: int = 0
    products: int = 0
    samples: int = 0
    #: As the loggers count. Under accumulation, the batches of one window share the whole number.
    number: float = 0
    #: The elements in the tensors of its batch.
    elements: int = 0
    #: If they were measured: the squared norms of the gradient that it sent and of the sum, and the batches in those.
    norms: tuple[Any, Any, int] = (0.0, 0.0, 0)
    #: Whether DP's replicas took turns in it.
    solo: bool = False
    anchor: Mark | None = None


class Timing(NamedTuple):
    """A step whose work is all done, on one clock: the device's if there is one."""

    step: Step
    #: Each stretch as its phase, start and end.
    spans: list[tuple[int, float, float]]
    host_spans: list[tuple[int, float, float]]
    #: When messages were under way while the replica went on computing.
    hidden: list[tuple[float, float]]
    starved: bool


class Timeline:
    """A stack of phases. Time belongs to the innermost one, except that an aside keeps all that happens within it."""

    def __init__(self, clock: DeviceClock | None = None, base: int = OTHER) -> None:
        self.clock = clock
        self.current = base
        #: Grows whenever the replica comes to a phase, even inside an aside.
        self.moves = 0
        #: The thread that works for it.
        self.thread = threading.get_ident()
        self._stack: list[int] = []
        self._since = perf_counter()
        self.step = Step(self._since)
        self._ended: deque[Step] = deque()
        self._last_event = clock.stamp() if clock else None

    def push(self, phase: int) -> None:
        outer = self.current
        self.moves += 1
        self._stack.append(outer)
        if phase != outer and (phase >= VALIDATION or not VALIDATION <= outer < IDLE):
            self._cut(phase)

    def pop(self) -> None:
        if self._stack and (phase := self._stack.pop()) != self.current:
            self._cut(phase)

    def _cut(self, phase: int, stamp: bool = False) -> None:
        now = perf_counter()
        event = None
        if self.clock and (stamp or self.current not in (HOOKS, OTHER) or now - self._since > _TRIVIAL_S):
            event = self.clock.stamp()
        self.step.cuts.append((self.current, now, event))
        self.current, self._since = phase, now

    def mark(self) -> Mark:
        return Mark(perf_counter(), self.clock.stamp() if self.clock else None)

    def end_step(self, samples: int = 0, solo: bool = False, elements: int = 0, number: float = 0) -> None:
        self._cut(self.current, stamp=True)
        step, self.step = self.step, Step(self._since)
        step.samples, step.solo, step.elements, step.number = samples, solo, elements, number
        if self.clock:
            step.anchor = Mark(perf_counter(), self.clock.stamp_now())
        self._ended.append(step)

    def drain(self) -> list[Timing]:
        """The ended steps whose device work is done, oldest first. Never waits for the rest."""
        timings = []
        while self._ended:
            step = self._ended[0]
            if not self.clock:
                timings.append(self._resolve(self._ended.popleft()))
                continue
            events = self._events(step)
            if not all(event.query() for event in reversed(events)):
                break
            timings.append(self._resolve(self._ended.popleft()))
            self.clock.recycle([self._last_event, *events[:-1]])
            self._last_event = events[-1]
        return timings

    def so_far(self, phase: int) -> float:
        """The host's seconds in `phase` since the last step ended."""
        ends = [end for _, end, _ in self.step.cuts]
        return sum(
            end - start for (code, end, _), start in zip(self.step.cuts, [self.step.start, *ends]) if code == phase
        )

    @property
    def unread(self) -> int:
        return len(self._ended)

    @staticmethod
    def _events(step: Step) -> list[Any]:
        assert step.anchor is not None
        events = [step.anchor.event, *(mark.event for collective in step.collectives for mark in collective)]
        return events + [event for _, _, event in step.cuts if event is not None]

    def _resolve(self, step: Step) -> Timing:
        host_spans, start = [], step.start
        for phase, end, _ in step.cuts:
            host_spans.append((phase, start, end))
            start = end
        if step.anchor is None:
            collectives = [(collective[0].host, collective[-1].host) for collective in step.collectives]
            return Timing(step, host_spans, host_spans, _hidden(collectives, host_spans) if collectives else [], False)

        anchor = step.anchor

        def when(event: Any) -> float:
            return anchor.host + seconds_between(anchor.event, event)

        spans, start, starved = [], when(self._last_event), False
        for (phase, host_start, host_end), (_, _, event) in zip(host_spans, step.cuts):
            if event is not None:
                end = max(start, when(event))
                spans.append((phase, start, end))
                if phase == BACKWARD and host_end - host_start > _TRIVIAL_S:
                    starved = end - host_end < max(_STARVED_S, _STARVED_SHARE * (end - start))
                start = end
        collectives = [(when(collective[0].event), when(collective[-1].event)) for collective in step.collectives]
        return Timing(step, spans, host_spans, _hidden(collectives, spans), starved)


def _hidden(collectives: list[tuple[float, float]], spans: list[tuple[int, float, float]]) -> list[tuple[float, float]]:
    """The parts of the collectives, each moment once, in which the replica was not just waiting for them."""
    hidden, covered, first = [], float("-inf"), 0
    for launch, arrival in collectives:
        launch, covered = max(launch, covered), max(arrival, covered)
        while first < len(spans) and spans[first][2] <= launch:
            first += 1
        for k in range(first, len(spans)):
            phase, start, end = spans[k]
            if start >= arrival:
                break
            if phase not in (COMMUNICATION, WAIT) and max(start, launch) < min(end, arrival):
                hidden.append((max(start, launch), min(end, arrival)))
    return hidden


class _Active(threading.local):
    """The calling thread's timeline."""

    timeline: Timeline | None = None


#: The timeline of the replica that this thread works for, if it is being timed.
active = _Active()


class Phase:
    """`with phase:` charges a block to that phase on this thread's timeline."""

    __slots__ = ("code",)

    def __init__(self, code: int) -> None:
        self.code = code

    def __enter__(self) -> None:
        if timeline := active.timeline:
            timeline.push(self.code)

    def __exit__(self, *exception: object) -> None:
        if timeline := active.timeline:
            timeline.pop()


phase = {name: Phase(code) for code, name in enumerate(NAMES)}


def innermost() -> Phase:
    """The phase that this thread is in, to return to it from within another."""
    return phase[NAMES[active.timeline.current if active.timeline else OTHER]]


def count(*, sent_bytes: int = 0, products: int = 0) -> None:
    """Add to the step's figures, unless this is part of a validation or a checkpoint."""
    if (timeline := active.timeline) and timeline.current not in (VALIDATION, CHECKPOINT):
        timeline.step.sent_bytes += sent_bytes
        timeline.step.products += products


def note_norms(own: Any, total: Any, batches: int) -> None:
    if timeline := active.timeline:
        timeline.step.norms = own, total, batches


def time_collective(work: Any, on_stream: bool) -> None:
    """Time a collective that runs while the replica computes. `on_stream` says that waiting for it blocks a CUDA
    stream and not the host, as with NCCL."""
    if timeline := active.timeline:
        collective = [timeline.mark()]
        timeline.step.collectives.append(collective)
        if timeline.clock and on_stream:
            collective.append(Mark(perf_counter(), timeline.clock.stamp_after(work)))
        else:
            work.get_future().add_done_callback(lambda _: collective.append(timeline.mark()))
