"""Telling which rank holds the others up, and where, while no step ends."""

import sys
import time
import traceback
from collections.abc import Sequence
from typing import NamedTuple

from lightning_dpx.profiler.courier import Courier
from lightning_dpx.profiler.timeline import BACKWARD, NAMES, Timeline

# Once no step has ended for this long, ranks post where they are. One that has not for this long counts as silent.
_POST_AFTER_S, _SILENT_AFTER_S = 1.0, 2.5
# The alarm takes a wait of this long, and of this many usual steps.
_ALARM_S, _ALARM_STEPS = 5.0, 10
_WAITING_IN = ("torch.distributed.", "lightning_dpx.distributed.")
_MOST_FRAMES, _MOST_NAMED = 12, 3


class Place(NamedTuple):
    """Where one replica is."""

    rank: int
    phase: str
    #: Whether it is inside a collective call, and how long ago it last came to a phase.
    waiting: bool
    still_s: float
    stack: str


class Diagnosis(NamedTuple):
    """Who is behind."""

    text: str
    #: Whether it has gone on for long enough to be told, and the rank that has found it out.
    alarming: bool
    by: int


class Lookout:
    """One process's. Ranks 0 and 1 compare all ranks' places, so that either can name the other."""

    def __init__(
        self, timelines: Sequence[Timeline], rank: int, processes: int, courier: Courier | None, blind: bool
    ) -> None:
        """If the profiler is `blind` to communication, that happens inside the backward pass."""
        self._timelines, self._rank, self._processes, self._courier, self._blind = (
            timelines,
            rank,
            processes,
            courier,
            blind,
        )
        self._moved = [(-1, 0.0) for _ in timelines]
        self._stepped_at, self._usual_s, self._longest_passed_s = time.monotonic(), 0.0, 0.0
        #: For each other rank: the number of its latest post, and when that was first seen.
        self._heard: dict[int, tuple[int, float]] = {}
        self._posts, self._watching_since = 0, 0.0
        self._step = 0
        self.diagnosis: Diagnosis | None = None

    def note_step(self, number: int) -> None:
        """From the training thread."""
        now = time.monotonic()
        self._usual_s += (now - self._stepped_at - self._usual_s) / 8
        if self.diagnosis:
            if self.diagnosis.alarming:  # what has passed once, such as a slow callback at each epoch's end, will again
                self._longest_passed_s = now - self._stepped_at
            self.diagnosis = None
        self._stepped_at, self._step = now, number

    def look(self) -> None:
        """About twice a second, from the profiler's thread."""
        now, stepped_at, courier = time.monotonic(), self._stepped_at, self._courier
        self._moved = [old if old[0] == t.moves else (t.moves, now) for t, old in zip(self._timelines, self._moved)]
        if now - stepped_at < _POST_AFTER_S or (courier is None and len(self._timelines) == 1):
            self._watching_since = 0.0
            return
        self._watching_since = self._watching_since or now
        places = [self._place(k, now - moved_at) for k, (_, moved_at) in enumerate(self._moved)]
        diagnosis = (
            self._diagnose(places, [], now - stepped_at)
            if courier is None
            else self._among_ranks(courier, places[0], now)
        )
        self.diagnosis = diagnosis if stepped_at == self._stepped_at else None

    def _among_ranks(self, courier: Courier, own: Place, now: float) -> Diagnosis | None:
        self._posts, stalled_s = self._posts + 1, now - self._stepped_at
        if courier.blocked_s > _SILENT_AFTER_S and self._rank:
            return self._diagnose([own], [0], stalled_s, others_wait=True)
        courier.post(f"places/{self._rank}", (self._posts, own))
        others = [rank for rank in range(self._processes) if rank != self._rank]
        if self._rank > 1:
            courier.look_at(names := ["diagnoses/0", "diagnoses/1"])
            courier.wait(0.3)
            posted = (courier.notices.get(name) for name in names)
            return next((each[1] for each in posted if each and each[0] == self._step and each[1]), None)
        courier.look_at([f"places/{rank}" for rank in others])
        courier.wait(0.3)
        places, silent = [own], []
        for rank in others:
            number, place = courier.notices.get(f"places/{rank}", (0, None))
            if self._heard.setdefault(rank, (0, 0.0))[0] != number:
                self._heard[rank] = number, now
            if now - max(self._heard[rank][1], self._watching_since) > _SILENT_AFTER_S:
                silent.append(rank)
            elif self._heard[rank][1] >= self._watching_since:
                places.append(place)
        diagnosis = self._diagnose(sorted(places), silent, stalled_s)
        diagnosis = diagnosis and diagnosis._replace(by=int(0 in silent))
        courier.post(f"diagnoses/{self._rank}", (self._step, diagnosis))
        return diagnosis

    def _place(self, position: int, still_s: float) -> Place:
        timeline = self._timelines[position]
        frame = sys._current_frames().get(timeline.thread)  # noqa: SLF001
        frames = list(traceback.walk_stack(frame)) if frame else []
        modules = [each.f_globals.get("__name__", "") for each, _ in frames]
        waiting = (bool(modules) and modules[0].startswith(_WAITING_IN)) or (
            self._blind and timeline.current == BACKWARD
        )
        # Lightning's loop and our own wrappers would push the user's lines out of sight.
        kept = [
            each
            for k, (each, name) in enumerate(zip(frames, modules))
            if not k or "lightning" not in name.partition(".")[0]
        ]
        stack = "" if waiting else "".join(traceback.StackSummary.extract(iter(kept[_MOST_FRAMES::-1])).format())
        return Place(self._rank + position, NAMES[timeline.current], waiting, still_s, stack)

    def _diagnose(
        self, places: list[Place], silent: list[int], stalled_s: float, others_wait: bool = False
    ) -> Diagnosis | None:
        waiting, behind = [p for p in places if p.waiting], [p for p in places if not p.waiting]
        # Outside a step DP's other threads have nothing to do, and its first does for all what every rank would.
        in_turn = (
            len(self._timelines) > 1 and not places[0].waiting and places[0].phase not in ("forward", "backward", "hvp")
        )
        if not waiting or not (behind or silent) or in_turn:
            return None
        waited_s = max(place.still_s for place in waiting)
        still_s = max([place.still_s for place in behind] + [stalled_s] * bool(silent))
        patience_s = max(_ALARM_S, _ALARM_STEPS * self._usual_s, 2 * self._longest_passed_s)
        # One rank writes a checkpoint for all. And ranks that have compiled for a minute may finish seconds apart.
        excused = any(place.phase == "checkpoint" for place in places) or waited_s < still_s / 2
        lines = []
        if silent:
            lines.append(
                f"{_ranks(silent).capitalize()} gives no sign of life: it is frozen, or was killed, or holds the GIL."
            )
        for place in sorted(behind, key=lambda place: -place.still_s)[:_MOST_NAMED]:
            lines.append(f"Rank {place.rank} is behind, in `{place.phase}`:\n{place.stack.rstrip()}")
        who = _ranks([place.rank for place in waiting])
        lines.append(f"Waiting for it: {who}{', and any other' * (others_wait and self._processes > 2)}.")
        return Diagnosis(
            f"No step has ended for {stalled_s:.0f} s. " + "\n".join(lines),
            min(waited_s, still_s) > patience_s and not excused,
            int(others_wait),
        )


def _ranks(ranks: list[int]) -> str:
    named = ", ".join(map(str, ranks[:8])) + (f" and {len(ranks) - 8} more" if ranks[8:] else "")
    return f"rank{'s' * (len(ranks) > 1)} {named}"
