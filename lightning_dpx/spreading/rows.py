"""Cutting a call into rows, and finding out whether the function allows that."""

from collections.abc import Callable, Sequence
from time import perf_counter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_dpx._private.allocations import Allocations
from lightning_dpx._private.modules import tree_flatten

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


def parts_of(result: Any, rows: int, layout: Layout | None = None) -> tuple[list[Any], Layout]:
    leaves, structure = tree_flatten(result)
    tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
    own = Layout(structure, [(leaf.shape[1:], leaf.dtype) if isinstance(leaf, Tensor) else leaf for leaf in leaves])
    if not tensors or any(tensor.shape[:1] != (rows,) for tensor in tensors) or (layout and own != layout):
        shapes = [tuple(leaf.shape) if isinstance(leaf, Tensor) else type(leaf).__name__ for leaf in leaves[:6]]
        raise ValueError(
            f"`parallelize` needs tensors with one row for each input row, alike in all else, but {rows} rows gave"
            f" {shapes}. Have the function return a tensor for each row, and reduce over the rows afterwards."
        )
    return leaves, own


class Probe(NamedTuple):
    layout: Layout
    #: What each further row adds to the largest tensor that the function makes, and to its result.
    scratch_bytes: float
    result_bytes: float
    seconds: float
    #: The rows tried and their results, or None if the function draws random numbers.
    sample: tuple[list[int], list[Any]] | None


def probe(call: Callable[[list[Any]], Any], args: Sequence[Any], rows: int) -> Probe:
    """Run a few rows together and then apart. A function that mixes rows gives different results."""
    count = min(rows, _PROBE_ROWS)
    chosen, half = [k * (rows - 1) // (count - 1) for k in range(count)], count // 2
    with torch.no_grad():
        with Allocations() as large:
            together, layout = parts_of(call(take(args, chosen)), count)
        with Allocations() as small:
            first, _ = parts_of(call(take(args, chosen[:half])), half, layout)
        start = perf_counter()
        second, _ = parts_of(call(take(args, chosen[half:])), count - half, layout)
        seconds = perf_counter() - start
        sample: Any = (chosen, together)
        if not agree(together, [torch.cat([a, b]) if isinstance(a, Tensor) else a for a, b in zip(first, second)]):
            if agree(together, parts_of(call(take(args, chosen)), count)[0]):
                raise mixing_error()
            sample = None
    if len(large.sizes) == len(small.sizes):
        scratch = max((a - b for a, b in zip(large.sizes, small.sizes)), default=0) / (count - half)
    else:
        scratch = max(large.sizes, default=0) / count
    result_bytes = sum(leaf.nbytes for leaf in together if isinstance(leaf, Tensor)) / count
    return Probe(layout, max(scratch, result_bytes, 1), result_bytes, seconds, sample)


def agree(first: list[Any], second: list[Any]) -> bool:
    """Equal up to the rounding that another chunk size or device can bring."""
    for a, b in zip(first, second):
        if not isinstance(a, Tensor) or not a.numel():
            continue
        b = b.detach().to(a.device)
        if not (a.is_floating_point() or a.is_complex()):
            if not torch.equal(a, b):
                return False
            continue
        slack = min(0.1, (10 if a.is_cuda else 1) * torch.finfo(a.dtype).eps ** 0.5)  # CUDA may multiply in TF32
        scale = float(a.abs().nan_to_num(0, 0, 0).max())
        if not torch.allclose(a, b, rtol=0, atol=slack * scale, equal_nan=True):
            return False
    return True


def mixing_error() -> ValueError:
    return ValueError(
        "The function mixes rows: a row's result depends on the other rows, so `parallelize` would change it. Work"
        " along another dimension than 0, put a module with BatchNorm in `eval()`, or apply that part afterwards."
    )
