"""Imports point one way, and the private names that we rely on still are what we take them for."""

import ast
import hashlib
import inspect
import re
import textwrap
from importlib import import_module
from pathlib import Path

import pytest
import torch
from harness import ROOT

PACKAGE = ROOT / "lightning_dpx"

#: Each part may import itself and those in earlier rows.
LAYERS = [
    {"patching", "nested", "report"},
    {"timing", "_private", "dashboard"},
    {"gradients"},
    {"batching", "optim", "options", "mirror"},
    {"modes", "spreading"},
    {"tap", "settings", "functional"},
    {"monitor"},
    {"strategy"},
    {"cli", "__init__"},
]
WITHOUT_LIGHTNING = {"patching", "report", "timing", "dashboard", "gradients", "batching", "optim", "options"}
WITHOUT_TORCH = {"patching", "report", "dashboard"}


def imports(path):
    """The modules that a file imports when it runs."""
    tree = ast.parse(path.read_text())
    tree.body = [
        node for node in tree.body if not (isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING")
    ]
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_imports_point_one_way():
    for path in PACKAGE.rglob("*.py"):
        part = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
        row = next(k for k, layer in enumerate(LAYERS) if part in layer)
        for name in imports(path):
            top, second = [*name.split("."), ""][:2]
            assert top != "lightning_dpx" or second in {part}.union(*LAYERS[:row]), f"{path} imports {name}"
            assert top != "lightning" or part not in WITHOUT_LIGHTNING, f"{path} imports {name}"
            assert top not in ("torch", "numpy") or part not in WITHOUT_TORCH, f"{path} imports {name}"
            foreign_private = top not in ("lightning_dpx", "__future__") and "._" in name
            assert not foreign_private or part == "_private", f"{path} imports {name}"


def test_every_private_attribute_that_we_name_exists_upstream():
    """A renamed attribute that we only set would otherwise go unnoticed."""
    folders = {"lightning.pytorch": "**/*.py", "lightning.fabric": "**/*.py", "torchmetrics": "*.py"}
    folders.update(
        dict.fromkeys(["torch", "torch.autograd", "torch.nn.modules", "torch.utils", "torch.utils.data"], "*.py")
    )
    folders.update({"torch._dynamo": "eval_frame.py", "torch.distributed": "*.py", "torch.nn.parallel": "*.py"})
    upstream = set()
    for package, pattern in folders.items():
        for path in Path(import_module(package).__file__).parent.glob(pattern):
            upstream.update(re.findall(r"\b_[a-zA-Z]\w*", path.read_text(errors="replace")))
    upstream.update(dir(torch), dir(import_module("torch._C")), dir(torch.ones(1).requires_grad_().exp().grad_fn))
    for path in (PACKAGE / "_private").glob("*.py"):
        source = path.read_text()
        own = set(re.findall(r"(?:^|\n)(?:def |class )?(_\w+)|self\.(_\w+)(?::[^=\n]+)? =|def (_\w+)\(", source))
        names = set(re.findall(r"""(?<=[."])_[a-zA-Z]\w*""", source)) - {name for found in own for name in found}
        assert names - {"_private", "_fetcher"} <= upstream | {"_should_skip_dynamo"}, path


#: The methods of Lightning that `_private/loops.py` replaces with a version of its own, by a digest of their code.
#: When one changes, carry the change over, and then update its digest.
REWRITTEN = {
    "loops._EvaluationLoop._evaluation_step": "9cbfa5c2",
    "loops._PredictionLoop._predict_step": "428ad36c",
    "loops._TrainingEpochLoop._build_kwargs": "bf43e409",
    "loops._TrainingEpochLoop.on_run_start": "5cd6067a",
    "loops.optimization._AutomaticOptimization._training_step": "86aca1d7",
    "strategies.DDPStrategy.setup": "3ebdecff",
}


def digest(place):
    module, owner, method = place.rsplit(".", 2)
    source = inspect.getsource(getattr(getattr(import_module(f"lightning.pytorch.{module}"), owner), method))
    calls = [node.attr for node in ast.walk(ast.parse(textwrap.dedent(source))) if isinstance(node, ast.Attribute)]
    return hashlib.sha256(" ".join(sorted(calls)).encode()).hexdigest()[:8]


@pytest.mark.parametrize("place", REWRITTEN)
def test_what_we_rewrite_of_lightning_has_not_changed(place):
    assert digest(place) == REWRITTEN[place]
