"""Putting chunks' results back together."""

from typing import Any

import torch
from torch import Tensor

from lightning_dpx.distributed.cuda_streams import using_stream
from lightning_dpx.parallel.rows import Layout


class Results:
    """Chunks are copied into place as they come. Those with a graph are kept, and joined at the end."""

    def __init__(self, layout: Layout, rows: int, home: torch.device) -> None:
        self._layout, self._home = layout, home
        self._whole = [
            torch.empty(rows, *leaf[0], dtype=leaf[1], device=home) if isinstance(leaf, tuple) else leaf
            for leaf in layout.leaves
        ]
        self._with_graph: list[dict[int, Tensor]] = [{} for _ in layout.leaves]

    def put(self, start: int, parts: list[Any], copy_stream: torch.Stream | None) -> None:
        for whole, with_graph, part in zip(self._whole, self._with_graph, parts):
            if isinstance(part, Tensor) and part.requires_grad:
                with_graph[start] = part.to(self._home)
            elif isinstance(part, Tensor):
                with using_stream(copy_stream if part.device != self._home else None):
                    whole[start : start + len(part)] = part

    def joined(self) -> Any:
        leaves = []
        for whole, with_graph in zip(self._whole, self._with_graph):
            pieces, end = [], 0
            for start, part in sorted(with_graph.items()):
                pieces += [whole[end:start], part]
                end = start + len(part)
            leaves.append(torch.cat([*pieces, whole[end:]]) if pieces else whole)
        return self._layout.build(leaves)
