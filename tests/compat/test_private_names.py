"""The private names that we rely on still are what we take them for."""

import ast
import hashlib
import inspect
import json
import pkgutil
import re
import sys
import textwrap
from importlib import import_module, metadata
from pathlib import Path

import pytest
import torch
from harness import ROOT
from packaging.requirements import Requirement
from packaging.version import Version

from lightning_dpx.compat import combined_loader, evaluation_loops, loops, results
from lightning_dpx.compat.patches import Patch

PACKAGE = ROOT / "lightning_dpx"


def imports(path):
    tree = ast.parse(path.read_text())
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_only_compat_imports_private_names():
    for path in set(PACKAGE.rglob("*.py")) - set(PACKAGE.glob("compat/*.py")):
        assert not [name for name in imports(path) if "._" in name and not name.startswith("lightning_dpx")], path


def test_every_private_attribute_that_we_name_exists_upstream():
    """A renamed attribute that we only set would otherwise go unnoticed."""
    folders = {"lightning.pytorch": "**/*.py", "lightning.fabric": "**/*.py", "torchmetrics": "**/*.py"}
    folders.update(
        dict.fromkeys(["torch", "torch.autograd", "torch.nn.modules", "torch.utils", "torch.utils.data"], "*.py")
    )
    folders.update({"torch._dynamo": "eval_frame.py", "torch.distributed": "*.py", "torch.nn.parallel": "*.py"})
    upstream = set()
    for package, pattern in folders.items():
        for path in Path(import_module(package).__file__).parent.glob(pattern):
            upstream.update(re.findall(r"\b_[a-zA-Z]\w*", path.read_text(errors="replace")))
    upstream.update(dir(torch), dir(import_module("torch._C")), dir(torch.ones(1).requires_grad_().exp().grad_fn))
    upstream.update(dir(torch.nn.Embedding(1, 1)(torch.tensor(0)).grad_fn), ["_patch_engine_backward"])
    upstream.update(
        dir(sys), dir(torch.distributed.ProcessGroup), dir(torch.ops.aten.add.Tensor), ["_local_scalar_dense"]
    )
    for path in (PACKAGE / "compat").glob("*.py"):
        source = path.read_text()
        own = set(re.findall(r"(?:^|\n)(?:def |class )?(_\w+)|self\.(_\w+)(?::[^=\n]+)? =|def (_\w+)\(", source))
        names = set(re.findall(r"""(?<=[."])_[a-zA-Z]\w*""", source)) - {name for found in own for name in found}
        assert names - {"_fetcher", "_vet", "_LightningModule__to_tensor"} <= upstream | {
            "_should_skip_dynamo",
            "_saved_",
            "_raw_saved_",
            "_saved_reduction",
        }, path


#: Lightning's and torchmetrics' methods that we replace or whose logic we repeat, beside those that our subclasses of
#: Lightning's private classes override.
RELIED_ON = [
    *(f"lightning.pytorch.trainer.call._call_{name}" for name in ("lightning_module_hook", "callback_hooks")),
    "lightning.pytorch.trainer.connectors.logger_connector.result._ResultMetric.to",
    "lightning.pytorch.loops._EvaluationLoop.increment_progress_to_evaluation_end",
    "lightning.pytorch.loops._EvaluationLoop.run",
    "lightning.pytorch.loops._FitLoop.setup_data",
    "lightning.pytorch.loops._TrainingEpochLoop.reset",
    "lightning.pytorch.loops.fetchers._PrefetchDataFetcher.__next__",
    "lightning.pytorch.strategies.DDPStrategy._register_ddp_hooks",
    "lightning.pytorch.strategies.DDPStrategy.setup",
    "lightning.pytorch.strategies.DDPStrategy.setup_environment",
    "lightning.pytorch.strategies.DDPStrategy.teardown",
    "lightning.pytorch.trainer.connectors.signal_connector._SignalConnector._sigterm_notifier_fn",
    "lightning.pytorch.trainer.connectors.signal_connector._SignalConnector.register_signal_handlers",
]
PINS = Path(__file__).with_name("lightning_pins.json")


def pinned_methods():
    methods = {place: pkgutil.resolve_name(place) for place in RELIED_ON}
    for module in (loops, evaluation_loops, combined_loader, results):
        for _, ours in inspect.getmembers(module, inspect.isclass):
            stock = next((cls for cls in ours.__mro__ if cls.__module__.startswith("lightning.")), None)
            for name in vars(ours) if ours.__module__ == module.__name__ else ():
                method = getattr(stock, name, None)
                if inspect.isfunction(method := getattr(method, "fget", method)):
                    methods[f"{stock.__module__}.{stock.__name__}.{name}"] = method
    return methods


def logic(node):
    """A syntax tree without its docstrings, in a form that is the same in every version of Python."""
    if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant):
        return None
    if isinstance(node, ast.AST):
        return [type(node).__name__, *logic([value for _, value in ast.iter_fields(node)])]
    if isinstance(node, list):
        return [part for part in map(logic, node) if part not in (None, [], "")]
    return node


def digest(source):
    return hashlib.sha256(repr(logic(ast.parse(textwrap.dedent(source)))).encode()).hexdigest()[:8]


def test_what_we_override_of_lightning_has_not_changed():
    """When a method has, carry the change over, and then update its digest."""
    digests = {place: digest(inspect.getsource(method)) for place, method in pinned_methods().items()}
    assert digests == json.loads(PINS.read_text())


@pytest.mark.parametrize(
    ("old", "new", "noticed"),
    [
        ("if not trainer.sanity_checking", "if trainer.sanity_checking", True),
        ("is_last_batch and trainer", "is_last_batch or trainer", True),
        ("+= 1", "+= 2", True),
        ("Runs the actual", "Does the", False),
    ],
)
def test_a_pin_notices_a_change_of_logic_and_none_of_words(old, new, noticed):
    source = inspect.getsource(evaluation_loops._EvaluationLoop._evaluation_step)
    assert old in source and (digest(source) != digest(source.replace(old, new))) == noticed


def test_lightning_is_capped_at_the_minor_version_that_is_pinned():
    (requirement,) = [r for r in map(Requirement, metadata.requires("lightning-dpx")) if r.name == "lightning"]
    major, minor = Version(metadata.version("lightning")).release[:2]
    assert f"{major}.{minor + 1}.0" not in requirement.specifier


def test_every_listed_patch_is_made_and_no_other():
    sources = {path: path.read_text() for path in PACKAGE.rglob("*.py") if path.name != "patches.py"}
    assert set(re.findall(r"\bPatch\.([A-Z_]+)", "".join(sources.values()))) == set(Patch.__members__)
    assert set(re.findall(r"assigned\((\w+),", "".join(sources.values()))) <= {
        "self",
        "current",
        "_thread",
        "diversion",
        "trials",
        "interceptor",
        "replica",
    }
