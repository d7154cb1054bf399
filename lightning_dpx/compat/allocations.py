"""Seeing the tensors that an operation makes on its way."""

from typing import Any

from torch import Tensor, strided
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class Allocations(TorchDispatchMode):
    """Notes the size of each new tensor made in the block, in order."""

    def __init__(self) -> None:
        super().__init__()
        self.sizes: list[int] = []

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # which would import it, and that takes seconds

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with self:
            result = func.decompose(*args, **kwargs or {})
        if result is NotImplemented:
            result = func(*args, **kwargs or {})
            if not func.is_view:
                self.sizes += [x.nbytes for x in tree_leaves(result) if isinstance(x, Tensor) and x.layout == strided]
        return result
