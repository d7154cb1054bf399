"""Cutting a call into rows, and finding out whether the function allows that."""

from collections.abc import Callable, Sequence
from dataclasses import fields, is_dataclass
from time import perf_counter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_dpx.compat.allocations import Allocations
from lightning_dpx.compat.modules import tree_flatten, tree_map, tree_unflatten
from lightning_dpx.data.rng import generator_of

_PROBE_ROWS = 5


def is_split(argument: Any) -> bool:
    return isinstance(argument, Tensor) and argument.dim() > 0 and len(argument) != 1


def count_rows(args: Sequence[Any]) -> int:
    lengths = {len(argument) for argument in args if is_split(argument)}
    if len(lengths) > 1:
        raise ValueError(
            "`parallelize` splits positional tensors along their first dimension, but their lengths are"
            f" {sorted(lengths)}. Pass what every row needs whole as a keyword, or through `resident`."
        )
    if not lengths and not any(isinstance(argument, Tensor) for argument in args):
        raise ValueError(
            "`parallelize` needs a positional tensor to split. Pass the input by position, not by keyword."
        )
    return lengths.pop() if lengths else 1


def take(args: Sequence[Any], rows: Any) -> list[Any]:
    return [argument[rows] if is_split(argument) else argument for argument in args]


class Layout(NamedTuple):
    """What a result looks like, whatever its number of rows."""

    structure: Any
    #: For each leaf: a tensor's shape past the first dimension and its type, or any other value itself.
    leaves: list[Any]

    def build(self, leaves: list[Any]) -> Any:
        return _closed(tree_unflatten(leaves, self.structure))


class LayoutError(ValueError):
    """A result is not one row for each input row, in the layout that the probe has seen."""


class _Fields(NamedTuple):
    """A dataclass, in a form that torch's trees can look into."""

    cls: type
    values: dict[str, Any]


def _opened(tree: Any) -> Any:
    def open_one(leaf: Any) -> Any:
        if not is_dataclass(leaf) or isinstance(leaf, type):
            return leaf
        values = {field.name: getattr(leaf, field.name) for field in fields(leaf)} | getattr(leaf, "__dict__", {})
        return _Fields(type(leaf), _opened(values))

    return tree if isinstance(tree, Tensor) else tree_map(open_one, tree)


def _closed(tree: Any) -> Any:
    def close_one(leaf: Any) -> Any:
        if not isinstance(leaf, _Fields):
            return leaf
        instance: Any = object.__new__(leaf.cls)
        for name, value in _closed(leaf.values).items():
            object.__setattr__(instance, name, value)
        return instance

    return tree_map(close_one, tree, is_leaf=lambda node: isinstance(node, _Fields))


def parts_of(result: Any, rows: int, layout: Layout | None = None) -> tuple[list[Any], Layout]:
    leaves, structure = tree_flatten(_opened(result))
    tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
    own = Layout(structure, [(leaf.shape[1:], leaf.dtype) if isinstance(leaf, Tensor) else leaf for leaf in leaves])
    if not tensors or any(tensor.shape[:1] != (rows,) for tensor in tensors) or (layout and own != layout):
        shapes = [tuple(leaf.shape) if isinstance(leaf, Tensor) else type(leaf).__name__ for leaf in leaves[:6]]
        raise LayoutError(
            f"`parallelize` needs tensors with one row for each input row, alike in all else, but {rows} rows gave"
            f" {shapes}. Have the function return a tensor for each row, and reduce over the rows afterwards."
        )
    return leaves, own


class Probe(NamedTuple):
    """What a few rows have shown of the function."""

    layout: Layout
    #: What each further row adds to the largest tensor that the function makes, and to its result.
    scratch_bytes: float
    result_bytes: float
    seconds: float
    #: The rows tried and their results, or None if the function draws random numbers.
    sample: tuple[list[int], list[Any]] | None
    #: False if the rows tried were all alike, so that mixing could not have shown.
    conclusive: bool


def probe(call: Callable[[list[Any]], Any], args: Sequence[Any], rows: int, device: torch.device) -> Probe:
    """Run a few rows among other neighbours, and then apart. If the function mixes rows, their results change."""
    count = min(rows, _PROBE_ROWS)
    chosen, half = [k * (rows - 1) // (count - 1) for k in range(count)], count // 2
    generators = list({torch.default_generator, generator_of(device)})

    def run(picked: list[int], layout: Layout | None = None) -> tuple[list[Any], Layout, bool]:
        """Every run gets the same random numbers, and says whether it drew any."""
        states = [generator.get_state() for generator in generators]
        leaves, layout = parts_of(call(take(args, picked)), len(picked), layout)
        drew = not all(torch.equal(generator.get_state(), state) for generator, state in zip(generators, states))
        for generator, state in zip(generators, states):
            generator.set_state(state)
        return [leaf.detach() if isinstance(leaf, Tensor) else leaf for leaf in leaves], layout, drew

    with Allocations() as large:
        together, layout, random = run(chosen)
    with Allocations() as small:
        first = run(chosen[:half], layout)[0]
    start = perf_counter()
    second = run(chosen[half:], layout)[0]
    seconds = perf_counter() - start
    # These calls have one shape, so they round alike, and a small difference counts.
    for kept in (0, count - 1):
        among_copies = run([chosen[kept]] * count, layout)[0]
        if not agree(take(together, [kept]), take(among_copies, [kept])):
            if agree(together, run(chosen)[0]):
                raise mixing_error()
            random = True  # from a generator that we do not know
    apart = [torch.cat([a, b]) if isinstance(a, Tensor) else a for a, b in zip(first, second)]
    if not random and not agree(together, apart, roughly=take(args, chosen)):
        raise mixing_error()

    if len(large.sizes) == len(small.sizes):
        scratch = max((a - b for a, b in zip(large.sizes, small.sizes)), default=0) / (count - half)
    else:
        scratch = max(large.sizes, default=0) / count
    result_bytes = sum(leaf.nbytes for leaf in together if isinstance(leaf, Tensor)) / count
    varied = any(bool((x != x[:1]).any()) for x in take(args, chosen) if is_split(x))
    return Probe(
        layout, max(scratch, result_bytes, 1), result_bytes, seconds, None if random else (chosen, together), varied
    )


def agree(first: list[Any], second: list[Any], roughly: Sequence[Any] | None = None) -> bool:
    """Equal up to rounding. Another batch size can bring another algorithm, whose error grows with the inputs and not
    with the result: pass those inputs as `roughly`."""

    def size(x: Tensor) -> float:
        return float(x.detach().abs().nan_to_num(0, 0, 0).max()) if x.numel() else 0.0

    inputs = [size(x) for x in roughly or () if isinstance(x, Tensor) and x.is_floating_point()]
    for a, b in zip(first, second):
        if isinstance(a, Tensor) and (a.is_floating_point() or a.is_complex()):
            slack = min(0.1, torch.finfo(a.dtype).eps ** 0.5)
            tolerance = slack * size(a) if roughly is None else max(slack, 0.02) * max([size(a), *inputs])
            if not torch.allclose(a, b.detach(), rtol=0, atol=tolerance, equal_nan=True):
                return False
        elif isinstance(a, Tensor) and (roughly is None or not inputs) and not torch.equal(a, b):
            return False
    return True


def mixing_error() -> ValueError:
    return ValueError(
        "The function mixes rows: a row's result depends on the other rows, so `parallelize` would change it. Work"
        " along another dimension than 0, put a module with BatchNorm in `eval()`, or apply that part afterwards."
    )
