"""This package's names for the `pytorch_lightning` namespace.

The two namespaces are separate copies of the same classes. So each of our modules that uses Lightning is loaded a
second time, from the same file, as a submodule of this one, with its imports turned to the other copy. All else is
shared.
"""

import builtins
import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType, SimpleNamespace
from typing import Any

import lightning_dpx

__all__ = lightning_dpx.__all__
__path__ = list(lightning_dpx.__path__)

_THEIRS = {"lightning.pytorch": "pytorch_lightning", "lightning.fabric": "lightning_fabric"}
#: Our modules that use Lightning, be it through another.
LOADED_TWICE = tuple(
    f"lightning_dpx.{package}{name}"
    for package, names in {
        "": ["strategy"],
        "cli.": ["check_trial", "loggers", "scan_trial", "trial"],
        "compat.": [
            "combined_loader",
            "evaluation_loops",
            "loop_hooks",
            "loops",
            "progress",
            "results",
            "shortcuts",
            "strategy",
            "trainer",
        ],
        "profiler.": ["destination", "monitor", "phase_profiler", "run", "timed_run"],
    }.items()
    for name in names
)


def _renamed(name: str) -> str:
    for old, new in _THEIRS.items():
        if name.startswith(old):
            return name.replace(old, new, 1)
    twice = any(f"{name}.".startswith(f"{module}.") for module in LOADED_TWICE)
    return name.replace("lightning_dpx", __name__, 1) if twice else name


def _import(
    name: str, globals: Any = None, locals: Any = None, fromlist: Sequence[str] | None = (), level: int = 0
) -> Any:
    if fromlist is None and name == "lightning.pytorch":  # `import lightning.pytorch as pl`
        return SimpleNamespace(pytorch=import_module(_renamed(name)))
    if fromlist and name in ("lightning_dpx.compat", "lightning_dpx.profiler"):  # packages with modules of both kinds
        return SimpleNamespace(**{module: import_module(_renamed(f"{name}.{module}")) for module in fromlist})
    return __import__(_renamed(name) if fromlist else name, globals, locals, fromlist, level)


class _Loader(SourceFileLoader):
    """Runs a module with `_import` for its import statements."""

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__builtins__"] = {**vars(builtins), "__import__": _import}
        super().exec_module(module)


class _Finder:
    """Finds this module's submodules."""

    @staticmethod
    def find_spec(name: str, path: Sequence[str] | None, target: Any = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name.startswith(f"{__name__}.") else None
        if spec is not None and spec.origin is not None:
            spec.loader = _Loader(name, spec.origin)
        return spec


sys.meta_path.insert(0, _Finder)


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    home = f"lightning_dpx.{lightning_dpx.HOMES.get(name)}"
    return getattr(lightning_dpx if _renamed(home) == home else import_module(_renamed(home)), name)
