"""Making `strategy="dpx"` work in either of Lightning's namespaces, without importing one."""

import sys
from collections.abc import Callable, Sequence
from functools import partial
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

#: Each of Lightning's namespaces, and ours for it.
NAMESPACES = {"lightning.pytorch": "lightning_dpx", "pytorch_lightning": "lightning_dpx.pytorch_lightning"}
#: Each name of the strategy, and its `mode`.
NAMES = {"dpx": "auto", "dpx_dp": "dp", "dpx_ddp": "ddp"}


class _AfterImport:
    """An import hook that calls a function once a package has been imported, and then takes itself away."""

    def __init__(self, name: str, then: Callable[[ModuleType], None]) -> None:
        self._name, self._then = name, then

    def find_spec(self, name: str, path: Sequence[str] | None, target: Any = None) -> ModuleSpec | None:
        if name != self._name:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in later)), None)
        if spec is not None and spec.loader is not None:
            spec.loader.exec_module = partial(self._execute, spec.loader.exec_module)  # type: ignore[method-assign]
        return spec

    def _execute(self, execute: Callable[[ModuleType], None], module: ModuleType) -> None:
        execute(module)
        if module.__name__ == self._name and self in sys.meta_path:
            sys.meta_path.remove(self)
            self._then(module)


def when_imported(name: str, then: Callable[[ModuleType], None]) -> None:
    if name in sys.modules:
        then(sys.modules[name])
    else:
        sys.meta_path.insert(0, _AfterImport(name, then))


def register_names() -> None:
    for theirs, ours in NAMESPACES.items():
        when_imported(f"{theirs}.strategies", partial(_register, ours))


def _register(ours: str, strategies: ModuleType) -> None:
    for name, mode in NAMES.items():
        description = f'lightning-dpx with mode="{mode}"'
        strategies.StrategyRegistry.register(name, partial(_new_strategy, ours), description, override=True, mode=mode)


def _new_strategy(ours: str, **options: Any) -> Any:
    return import_module(ours).DPXStrategy(**options)
