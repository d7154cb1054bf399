"""Taking a loss apart into the terms that it adds up.

The walk starts at the loss and passes through whatever is linear. An addition of single numbers forks it. Each branch
notes the means, sums and scales that it passes, and ends where the samples' own values begin.
"""

import math
from copy import copy
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor
from torch.autograd.graph import Node

from lightning_dpx.autograd.loss import operations as ops
from lightning_dpx.autograd.weights import Number
from lightning_dpx.compat.nodes import (
    UnreadableError,
    children,
    is_python_number,
    operands,
    operation,
    output_shapes,
    reduction_of,
    saved,
)

# How far past a function that is not linear the walk looks for a reduction over the batch.
_LOOKAHEAD = 8
# A graph in which terms are reused has more paths than nodes.
_MOST_TERMS = 100_000


class Scale(NamedTuple):
    """A single number that a term is multiplied or divided by."""

    number: Number
    divides: bool
    node: Node
    #: Whether it was a Python number, and whether it is a function of the weights.
    literal: bool = False
    learned: bool = False


@dataclass(slots=True)
class Term:
    """What the walk has found between the loss and the samples, along one branch."""

    #: The branch's first node, and the addition and the input of it that lead there.
    top: Node | None
    edge: tuple[Node, int] | None = None
    #: Its value as that addition took it, if known, and what the loss then does with that.
    value: Any = None
    outer_scales: tuple[Scale, ...] = ()
    negated: bool = False
    scales: tuple[Scale, ...] = ()
    #: A letter for each reduction passed: M for a mean, S for a sum, L for one of torch's losses that takes a mean.
    reductions: str = ""
    #: The product of those means' counts, and the last node that has added to it or to the divisors.
    count: Number = 1.0
    source: Node | None = None
    #: The shape of what the latest reduction took.
    shape: tuple[int, ...] = ()
    #: Each is zero throughout if the term has nothing to count. The flag says that it is inverted.
    masks: tuple[tuple[Tensor, bool], ...] = ()
    #: Nodes that divide by a number, with that number. Their gradient is NaN if it is zero.
    quotients: tuple[tuple[Node, Number], ...] = ()
    #: The divisors, if each column of the batch has its own.
    column_counts: Tensor | None = None
    linear: bool = True
    #: Whether the elements are multiplied by something, which may hide a division by their number.
    weighted: bool = False
    selected: bool = False
    sums_rows: bool = False
    #: "shared" if no sample reaches it, "opaque" if it is not understood, "curved" if it is not linear in its mean.
    oddity: str | None = None


class TermFinder:
    """For one replica's step. It remembers what nodes have saved, which a backward pass frees."""

    def __init__(self, samples: int, fixed_sums: set[tuple[Any, ...]]) -> None:
        """`fixed_sums` lasts for the run. It gets the additions that were seen not to loop over the samples."""
        self._samples, self._fixed_sums = samples, fixed_sums
        self._memory: dict[tuple[Node, str], Any] = {}
        self._budget = 0

    def terms(self, root: Node, value: Tensor) -> list[Term]:
        self._budget = _MOST_TERMS
        try:
            return self._follow(Term(root, value=value))
        except (UnreadableError, RecursionError):
            return [Term(root, value=value, oddity="opaque")]

    def _saved(self, node: Node, name: str) -> Any:
        if (key := (node, name)) not in self._memory:
            value = saved(node, name)
            self._memory[key] = value.detach() if isinstance(value, Tensor) and value.requires_grad else value
        return self._memory[key]

    def _follow(self, term: Term) -> list[Term]:
        node, steps_left, past_residual = term.top, _LOOKAHEAD, False
        while node is not None and (term.linear or (steps_left := steps_left - 1)):
            name, inputs = operation(node), children(node)
            live = [child for child in inputs if child is not None]
            if name in ops.FUSED_LOSSES:
                node, past_residual = self._fused_loss(term, node, name, live[0]), True
            elif name in ops.RESHAPES or name == "Neg":
                term.negated ^= name == "Neg"
                node = live[0]
            elif name == "Mean" or name in ops.SUMS:
                node = live[0] if self._reduction(term, node, is_mean=name == "Mean") else None
            elif name in ("Mul", "Div"):
                node = self._product(term, node, name == "Div", inputs, past_residual)
            elif name in ops.ADDITIONS and _is_label_smoothing(inputs):
                node = self._label_smoothing(term, inputs)
            elif term.linear and self._joins_numbers(term, node, name, live):
                return self._fork(term, node)
            elif name in ops.ADDITIONS:
                node, past_residual = self._of_samples(live), past_residual or not term.linear
            elif name in ops.MASKS and len(live) == 1:
                mask = self._saved(node, "condition" if name == "Where" else "mask")
                term.masks += ((mask, name != "Where" or inputs[0] is None),) * term.linear
                node = live[0]
            elif name == "Pow" and not term.reductions and self._is_squared_norm(node, live[0]):
                term.reductions, term.weighted, node = "S", True, None
            elif name in ops.CURVES:
                clamps_loss = not term.reductions and name.startswith("Clamp")  # which mostly changes nothing
                term.oddity, term.linear, node = "opaque" if clamps_loss else term.oddity, False, live[0]
            else:
                self._end(term, name)
                break
        if not term.reductions and not term.oddity:
            term.oddity = "opaque"
        return [term]

    def _end(self, term: Term, name: str) -> None:
        term.selected |= name in ops.SELECTIONS
        if name in ops.STATISTICS and not term.reductions:
            term.oddity = term.oddity or "curved"
        elif name == "CopySlices" and "M" not in term.reductions and not any(s.divides for s in term.scales):
            term.oddity = term.oddity or "opaque"  # these may well be means that were written into one tensor
        term.weighted |= term.linear and name in ("Cat", "Stack")

    @staticmethod
    def _of_samples(live: list[Node]) -> Node:
        """Of an operation's inputs, the first that is not a function of the weights alone."""
        return next((node for node in live[:-1] if ops.depends_on_shard(node, quickly=True)), live[-1])

    def _is_squared_norm(self, power: Node, base: Node) -> bool:
        return operation(base) in ops.NORMS and self._saved(power, "exponent") == 2

    # Reductions

    def _reduction(self, term: Term, node: Node, is_mean: bool) -> bool:
        """Note a mean or a sum, and say whether the walk goes on."""
        if (shape := self._saved(node, "self_sym_sizes")) is None:
            shape = tuple(self._saved(node, "self").shape)
        dimensions = {d % max(1, len(shape)) for d in self._saved(node, "dim") or range(len(shape))}
        over_rows = 0 in dimensions and shape[:1] == (self._samples,)
        if not term.linear:
            per_sample = term.reductions and (not over_rows or self._samples in term.shape[:1])
            if len(dimensions) == len(shape) and len(shape) and not (term.reductions and self._samples == 1):
                per_sample = False
            if not per_sample:
                term.oddity = term.oddity or ("opaque" if term.column_counts is not None else "curved")
            else:
                term.column_counts = None
            return False
        if is_mean:
            term.count, term.source = term.count * math.prod(shape[d] for d in dimensions if shape), node
        term.sums_rows |= over_rows and not is_mean
        term.reductions, term.shape = term.reductions + "SM"[is_mean], shape
        return True

    def _fused_loss(self, term: Term, node: Node, name: str, child: Node) -> Node | None:
        reduction, classifies = reduction_of(node), name.startswith("Nll")
        if not term.linear:
            term.oddity = term.oddity or (None if reduction == ops.NONE else "curved")
            return None
        term.selected = True
        if reduction == ops.MEAN and classifies:
            total = as_number(self._saved(node, "total_weight"))
            if (isinstance(total, Tensor) or not total) and self._saved(node, "weight") is not None:
                term.quotients += ((node, total),)
            term.count, term.source = total if term.reductions == "" else term.count * total, node
        elif reduction != ops.NONE:
            if (key := (node, "shape")) not in self._memory:
                self._memory[key] = tuple(saved(node, "self").shape)
            term.shape = self._memory[key]
            if reduction == ops.MEAN:
                term.count, term.source = term.count * math.prod(term.shape), node
        if reduction != ops.MEAN and classifies and term.scales:
            term.masks += ((self._saved(node, "target") == self._saved(node, "ignore_index"), True),)
        elif reduction != ops.MEAN and name.startswith("Binary"):
            term.weighted |= self._saved(node, "weight") is not None
        term.reductions += ("", "L", "S")[reduction]
        term.linear = False
        return None if classifies else child

    def _label_smoothing(self, term: Term, inputs: list[Any]) -> Node:
        """Its second term has the first one's divisor."""
        first, second = (children(each)[0] for each in inputs)
        if operation(second) == "Div" and self._saved(first, "weight") is not None:
            term.quotients += ((second, as_number(self._saved(second, "other"))),)
        return first

    # Products

    def _product(self, term: Term, node: Node, divides: bool, inputs: list[Any], past_residual: bool) -> Node | None:
        live = [child for child in inputs if child is not None]
        own = self._of_samples(live)
        position = inputs.index(own)
        learned = len(live) > 1
        if (divides and position) or (learned and ops.depends_on_shard(inputs[1 - position], quickly=True)):
            term.linear, term.weighted = False, term.weighted or not past_residual
            return own
        if not term.linear:
            term.weighted |= not past_residual
            return own
        other = self._saved(node, ("other", "self")[position])
        # With one sample, a tensor of weights has one element too, but has its dimension.
        if not isinstance(other, Tensor) or not other.dim() or (other.numel() == 1 and not term.reductions):
            scale = Scale(as_number(other), divides, node, is_python_number(other), learned)
            term.scales, term.source = (*term.scales, scale), node if divides or term.source is None else term.source
            term.quotients += ((node, scale.number),) * (divides and not learned)
        elif divides and not learned:
            term.linear, term.weighted, term.column_counts = False, True, other
        else:
            term.masks += ((other, False),) * (not learned)
            term.weighted |= learned or operation(own) != "LogSoftmax"  # whose weights are the labels
        return own

    # Additions

    def _joins_numbers(self, term: Term, node: Node, name: str, live: list[Node]) -> bool:
        if name in ops.ADDITIONS:
            return not term.reductions or not output_shapes(node)[0]
        if name == "Cat":
            live = [children(each)[0] if operation(each) in ops.RESHAPES else each for each in live]
        return name in ("Stack", "Cat") and all(not output_shapes(each)[0] for each in live)

    def _fork(self, term: Term, join: Node) -> list[Term]:
        branches, terms = self._branches(term, join), []
        if (budget := self._budget - len(branches)) < 0:
            raise UnreadableError
        self._budget = budget
        for branch in branches:
            if branch.top is None or not ops.depends_on_shard(branch.top, quickly=True):
                branch.oddity = "shared"
            terms += [branch] if branch.oddity else self._follow(branch)
        inner = [each for each in terms if each.oddity != "shared"]
        if any(each.oddity or each.source is not term.source for each in inner) and self._is_loop(term, inner):
            term.reductions, term.weighted = term.reductions or "S", True
            return [term]
        return terms

    def _branches(self, term: Term, join: Node) -> list[Term]:
        """One for each number that a run of additions adds up, in order."""
        branches: list[Term] = []
        stack = self._operands(term, join)[::-1]
        while stack and len(branches) <= self._budget:
            top = (branch := stack.pop()).top
            if top is not None and operation(top) in ops.ADDITIONS and not _is_label_smoothing(children(top)):
                stack += self._operands(branch, top)[::-1]
            else:
                branches.append(branch)
        return branches

    def _operands(self, term: Term, join: Node) -> list[Term]:
        """Where their values are not known, the first operand stands for the whole value."""
        name, values, inputs = operation(join), operands(join), children(join)
        first = next(k for k, child in enumerate(inputs) if child is not None)
        branches = []
        for position, child in enumerate(inputs if values is None else [*inputs, None][:2]):
            branch = copy(term)
            branch.top, branch.edge = child, (join, position)
            branch.negated ^= name == ("Rsub", "Sub")[position > 0]
            if values is not None:
                sign = (Scale(-1.0, False, join),) * branch.negated
                counts = (Scale(term.count, True, join),) * ("M" in term.reductions)
                branch.value, branch.outer_scales = values[position], (*term.scales, *sign, *counts)
            elif position != first:
                branch.value = None
            branches.append(branch)
        return branches

    def _is_loop(self, outer: Term, terms: list[Term]) -> bool:
        """Whether the terms are each one sample's, and not those that the loss would have for any batch."""
        samples = self._samples
        rows = {ops.row_taken(each.top, samples) for each in (terms[0], terms[-1]) if each.top}
        averaged = outer.scales or outer.reductions
        if len(rows - {None}) > 1 or (samples == 1 and averaged and rows - {None}):
            return True
        forms = tuple((each.reductions, len(each.scales), each.oddity) for each in terms)
        literals = (
            s.number if s.divides else 1 / s.number for s in outer.scales if isinstance(s.number, float) and s.number
        )
        divisors = [*literals, *[outer.count] * ("M" in outer.reductions)]
        if not any(math.isclose(abs(divisor), samples, rel_tol=1e-6) for divisor in divisors):  # type: ignore[arg-type]
            if divisors:
                self._fixed_sums.add(forms)
            return False
        return forms not in self._fixed_sums and forms == forms[: len(forms) // samples] * samples


def _is_label_smoothing(inputs: list[Any]) -> bool:
    """Python's `*` never makes this kind of node."""
    return all(type(each).__name__ == "MulBackward1" for each in inputs) and (
        len(inputs) == 2 and operation(children(inputs[0])[0]).startswith("Nll")
    )


def as_number(value: Any) -> Number:
    """What is on a GPU stays there."""
    return value.reshape(()) if isinstance(value, Tensor) and not value.is_cpu else float(value)
