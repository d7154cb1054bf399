"""Has the tests import `pytorch_lightning`, and our names for it, wherever they say `lightning.pytorch`."""

import builtins
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace

TESTS = str(Path(__file__).parent)


def install():
    stock = builtins.__import__

    def redirecting(name, globals=None, locals=None, fromlist=(), level=0):
        if str((globals or {}).get("__file__")).startswith(TESTS):
            if name == "lightning.pytorch" and fromlist is None:
                return SimpleNamespace(pytorch=import_module("pytorch_lightning"))
            if name.startswith("lightning.pytorch") and fromlist:
                name = name.replace("lightning.pytorch", "pytorch_lightning")
            elif name == "lightning_dpx" and fromlist:
                name = "lightning_dpx.pytorch_lightning"
        return stock(name, globals, locals, fromlist, level)

    builtins.__import__ = redirecting
