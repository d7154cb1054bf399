"""Reading one replica's losses, and noticing those that no weights can make one device's."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor
from torch.autograd.graph import Node

from lightning_dpx.autograd.loss.operations import depends_on_shard
from lightning_dpx.autograd.loss.parts import (
    BY_SAMPLES,
    SUMMED,
    Loss,
    Outline,
    Part,
    divisors_of,
    is_mean,
    mean_part,
    name_of,
)
from lightning_dpx.autograd.loss.terms import Term, TermFinder
from lightning_dpx.compat.autograd import version
from lightning_dpx.compat.nodes import children, operation

# A sum that is divided by the same number this many times in a row is taken to be scaled, not averaged.
_CONSTANT_AFTER = 5

_SUM_ADVICE = (
    ' If it is a sum over samples, set `DPXStrategy(loss_reduction="sum")`. If it is a mean, divide it by its count'
    " with"
    ' `/`, or set `loss_reduction="mean"`.'
)
_FLAWS = {
    "curved": "The loss is not a mean over samples: it takes a root, a ratio or another function of the shard as a"
    " whole, as RMSE and a batch's Dice score do. Compute it from `lightning_dpx.gather` of the outputs and targets,"
    " or for each sample before taking the mean.",
    "scaled": "The loss holds a sum over samples that is scaled or weighted, and it is averaged over the"
    " replicas.{_SUM_ADVICE}",
    "columns": "The loss takes a mean for each column of the batch, and the columns' counts differ. Compute it from"
    " `lightning_dpx.gather` of the outputs and masks, or take one mean over all that is counted.",
    "proportions": "The loss has terms with unrelated divisors, and micro-batches can be weighed by only one of them."
    " Drop"
    " `micro_batch`, or divide all terms by the same count.",
    "unmatched": "The replicas' losses had different terms in one batch, so they were weighed by samples and not by"
    " their"
    " own counts. Have every shard compute the same terms, even with nothing to count, or call `loss_weight`.",
}


_MOST_WRAPPINGS = 4


class Source(NamedTuple):
    """A tensor as it was when it was logged."""

    tensor: Tensor
    node: Node | None
    version: int

    @classmethod
    def of(cls, tensor: Tensor) -> "Source":
        return cls(tensor, tensor.grad_fn, version(tensor))


def global_loss_behind(output: Any) -> Node | None:
    """The node of the global loss that a closure has returned, if `output` is a function of that alone."""
    node = output.grad_fn if isinstance(output, Tensor) and output.numel() == 1 else None
    for _ in range(_MOST_WRAPPINGS):
        if node is None or operation(node) == "_Revalued":
            return node
        below = list(filter(None, children(node)))
        node = below[0] if len(below) == 1 else None
    return None


class LossReader:
    """Belongs to one replica."""

    def __init__(self) -> None:
        #: By kind, what has been found to differ from one device's loss, with the remedy.
        self.flaws: dict[str, str] = {}
        self._fixed_sums: set[tuple[Any, ...]] = set()
        self._harmless: set[tuple[Any, ...]] = set()
        #: For each place among a loss's parts, its latest divisor and how often in a row it has had that.
        self._runs: dict[int, tuple[float, int]] = {}
        self._proportions: dict[tuple[str, ...], list[float]] = {}
        self.begin_step(0)

    def begin_step(self, samples: int) -> None:
        """This also lets go of the previous step's graph."""
        self.samples, self._finder = samples, TermFinder(samples, self._fixed_sums)
        self._read: dict[Node, Loss] = {}
        self._announced: dict[Node, tuple[Source, int]] = {}

    def known(self, node: Node) -> Loss | None:
        return self._read.get(node)

    def read(self, node: Node, value: Tensor, communicated: bool) -> Loss:
        value = value.detach().reshape(()) if value.dim() else value.detach()
        loss = self._read[node] = Loss(self._parts(self._finder.terms(node, value), communicated), value)
        return loss

    def assume(self, value: Tensor, loss: Loss) -> None:
        """For a tensor whose parts are known without reading its graph."""
        assert value.grad_fn is not None
        self._read[value.grad_fn] = loss

    def announce(self, loss: Tensor, scalings: int) -> None:
        """Say that this is the user's loss, which Lightning will scale this many times before its backward pass."""
        if self.samples and loss.grad_fn is not None:
            self._announced[loss.grad_fn] = Source.of(loss), scalings

    def behind(self, output: Tensor) -> Source:
        """The user's loss that a backward pass from `output` is for."""
        node, scalings = global_loss_behind(output) or output.grad_fn, 0
        while node is not None:
            if (announced := self._announced.get(node)) and scalings <= announced[1]:
                return announced[0]
            name, (first, *others) = operation(node), children(node) or [None]
            if name not in ("Mul", "Div", "_Revalued") or any(others):
                break
            node, scalings = first, scalings + (name != "_Revalued")
        return Source.of(output)

    def undetached(self, source: Source) -> Source:
        """The user's loss, if `source` is that loss detached."""
        for loss, _ in self._announced.values() if source.node is None else ():
            if (loss.version, loss.tensor.data_ptr()) == (source.version, source.tensor.data_ptr()):
                return loss
        return source

    def _parts(self, terms: list[Term], communicated: bool) -> list[Part]:
        if len(terms) == 1 and is_mean(only := terms[0]) and not (only.oddity or only.scales):
            return [Part(name_of(only, []), terms, only.count)]  # what follows would find the same, more slowly
        means: dict[Node | None, list[Term]] = {}
        sums: list[Term] = []
        rest: list[Term] = []
        for term in terms:
            if any(scale.literal and not scale.divides and not scale.number for scale in term.scales):
                term.oddity = "shared"  # it only keeps parameters in the graph
            if term.oddity:
                rest.append(term)
            elif is_mean(term) or divisors_of(term, self.samples):
                means.setdefault(term.source, []).append(term)
            else:
                (sums if self._is_surely_summed(term, communicated) else rest).append(term)
        # A sum beside another that may be scaled keeps its balance with that.
        doubtful = [t for t in terms if not is_mean(t) and not t.oddity and not any(t is each for each in sums)]
        if sums and any(not any(s.divides for s in t.scales) and t.top and depends_on_shard(t.top) for t in doubtful):
            sums, rest = [], rest + sums
        parts = [mean_part(each, self.samples) for each in means.values()]
        parts += [Part(SUMMED, sums)] * bool(sums)
        # What all replicas share can take any weights that add up to 1.
        if rest and len(parts) == 1 and not sums and all(term.oddity == "shared" for term in rest):
            return parts
        if any(term.top or isinstance(term.value, Tensor) or term.value for term in rest):
            parts.append(Part(BY_SAMPLES, rest))
        return parts

    def _is_surely_summed(self, term: Term, communicated: bool) -> bool:
        by_sample = term.shape[:1] == (self.samples,)
        if term.weighted or term.scales or term.top is None or ((term.linear or communicated) and not by_sample):
            return False
        if not depends_on_shard(term.top, communicated=communicated):
            term.oddity = "shared"
        return not term.oddity

    # Flaws

    def audit(self, loss: Loss, communicated: bool, may_wait: bool) -> None:
        """For a loss that is about to be differentiated. Unless it `may_wait`, nothing is read from a GPU."""
        for place, part in enumerate(loss.parts):
            if not part.terms:
                continue
            if part.name == BY_SAMPLES:
                for term in part.terms:
                    if (counts := term.column_counts) is not None and term.oddity == "opaque":
                        if may_wait and counts.min() != counts.max():
                            self._note("columns", place, term, communicated)
                    elif term.oddity in ("curved", None):
                        self._note(term.oddity or "scaled", place, term, communicated)
            elif part.name != SUMMED and not isinstance(part.divisor, Tensor) and "S" in part.name:
                divisor, times = self._runs.get(place, (0.0, 0))
                self._runs[place] = part.divisor, (times := times + 1 if divisor == part.divisor else 1)
                if times >= _CONSTANT_AFTER and not self._may_be_count(part.terms[0], part.divisor):
                    self._note("scaled", place, part.terms[0], communicated)

    def _may_be_count(self, term: Term, divisor: float) -> bool:
        samples, scales = self.samples, divisors_of(term, self.samples)
        if any(scale.divides for scale in scales):
            return (
                divisor % samples == 0
                or divisor in term.shape[:1]
                or not all(s.literal for s in scales)
                or (bool(term.masks) and not term.selected)
            )
        if is_mean(term):
            return not term.sums_rows or divisor % samples == 0
        elements = math.prod(term.shape or (samples,))
        return any(abs(divisor - k * count) < 1e-6 * divisor for k in (1, 2) for count in (samples, elements))

    def _note(self, flaw: str, place: int, term: Term, communicated: bool) -> None:
        key = (flaw, place, term.reductions, term.top and operation(term.top))
        if flaw not in self.flaws and key not in self._harmless:
            if term.top is not None and depends_on_shard(term.top, communicated=communicated):
                self.flaws[flaw] = _FLAWS[flaw]
            else:
                self._harmless.add(key)

    def compare_proportions(self, pieces: Sequence[tuple[tuple[str, ...], list[Any]]], may_wait: bool) -> None:
        """Of the divisors of micro-batches' losses, which have to be the same throughout."""
        for names, proportions in pieces:
            if may_wait or not any(isinstance(x, Tensor) for x in proportions):
                own = list(map(float, proportions))
                if not all(
                    math.isclose(a, b, rel_tol=1e-6) for a, b in zip(own, self._proportions.setdefault(names, own))
                ):
                    self.flaws["proportions"] = _FLAWS["proportions"]

    def note_unmatched(self, outlines: Sequence[Outline | None], samples: Sequence[int]) -> None:
        """After a pass that has gone by samples, because the replicas' losses had different parts."""
        for outline, count in zip(outlines, samples):
            means = (divisor for name, divisor, _ in outline or () if name[0].isupper() and "?" not in name)
            if count and any(divisor and divisor % count for divisor in means):
                self.flaws["unmatched"] = _FLAWS["unmatched"]
