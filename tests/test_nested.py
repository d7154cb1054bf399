from collections import UserDict, deque, namedtuple
from dataclasses import dataclass
from types import MappingProxyType, SimpleNamespace

import lightning.pytorch as pl
import pytest
import torch

from lightning_dpx.nested import leaves, mapped, tensors_in


@dataclass(frozen=True, slots=True)
class Frozen:
    x: torch.Tensor
    rows: range = range(2)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda x: [0, (x, "text")],
        lambda x: deque([x], 3),
        lambda x: UserDict(x=x),
        lambda x: MappingProxyType({"x": x}),
        lambda x: namedtuple("Pair", "a b")(1, x),
        lambda x: SimpleNamespace(inner=Frozen(x)),
    ],
)
def test_a_copy_gets_the_new_tensor_and_the_original_keeps_its_own(wrap):
    value = wrap(torch.ones(2))
    result = mapped(value, torch.Tensor, torch.neg)
    assert type(result) is type(value) and len(list(leaves(result))) == len(list(leaves(value)))
    assert [x.tolist() for each in (value, result) for x in tensors_in(each)] == [[1, 1], [-1, -1]]
    assert mapped(value, torch.Tensor, lambda x: x) is value


def test_cycles_end_and_parts_of_the_run_are_left_alone():
    callback, module = pl.Callback(), torch.nn.Linear(1, 1)
    callback.x = torch.ones(1)
    value = SimpleNamespace(x=torch.ones(1), held=[callback, module])
    value.itself = value
    result = mapped(value, torch.Tensor, torch.neg)
    assert result.x == -1 and result.held is value.held and len(list(tensors_in(value))) == 1
