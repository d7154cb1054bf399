"""Finding out, by trying both, whether spreading a kind of call pays."""

from lightning_dpx.parallel.rows import Probe

# Below this much memory traffic and this long a probe, waking the workers costs more than they could save.
_TRIVIAL_BYTES, _TRIVIAL_S = 1 << 20, 1e-3
# The plain call is not tried if its scratch would exceed both this and twice its own input and result.
_AFFORDABLE_BYTES = 32 << 20
# Each way runs several times in a row, since a first call pays for cold threads and fresh memory.
_SPREAD_CALLS, _PLAIN_CALLS, _MARGIN = 2, 4, 0.85


class Race:
    """The times of one kind of call, spread and plain."""

    def __init__(self, probe: Probe, rows: int, input_bytes: int, must_spread: bool) -> None:
        self.probe = probe
        #: Whether to spread, once that is settled.
        self.winner: bool | None = None
        self._times: dict[bool, list[float]] = {True: [], False: []}
        scratch = probe.scratch_bytes * rows
        if must_spread or scratch > max(_AFFORDABLE_BYTES, 2 * (input_bytes + probe.result_bytes * rows)):
            self.winner = True
        elif scratch < _TRIVIAL_BYTES and probe.seconds < _TRIVIAL_S and probe.seconds * rows < 100 * _TRIVIAL_S:
            self.winner = False

    def next_spreads(self) -> bool:
        return len(self._times[True]) < _SPREAD_CALLS if self.winner is None else self.winner

    def record(self, spread: bool, seconds_per_row: float) -> None:
        self._times[spread].append(seconds_per_row)
        if len(self._times[False]) == _PLAIN_CALLS:
            self.winner = min(self._times[True]) < _MARGIN * min(self._times[False])
