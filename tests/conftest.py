import os

# Tests fork, which is safe only while torch has started neither threads nor CUDA.
os.environ.update(OMP_NUM_THREADS="1", MKL_NUM_THREADS="1", PYTORCH_NVML_BASED_CUDA_CHECK="1")

import other_namespace
import pytest
import simulator


def pytest_addoption(parser):
    parser.addoption("--seeds", default="0:40", metavar="FIRST:END", help="the seeds of the differential test")
    parser.addoption("--simulator", action="store_true", help="run the `gpu` and `parity` tests on simulated GPUs")
    parser.addoption("--every-case", action="store_true", help="run all cases of those `parity` tests, not one a mode")
    parser.addoption("--other-namespace", action="store_true", help="run `parity` tests with `pytorch_lightning`")
    parser.addoption("--simulated-gpus", type=int, default=4, choices=range(1, 5), help="how many there are")


def pytest_configure(config):
    if config.getoption("other_namespace"):
        other_namespace.install()
    if config.getoption("simulator"):
        if not (reason := simulator.why_unavailable()):
            simulator.install(config.getoption("simulated_gpus"))
        elif os.environ.get("CI"):
            raise pytest.UsageError(reason)


def pytest_generate_tests(metafunc):
    if "differential_seed" in metafunc.fixturenames:
        metafunc.parametrize("differential_seed", range(*map(int, metafunc.config.getoption("seeds").split(":"))))


def pytest_runtest_setup(item):
    import torch  # not before the simulator is installed

    if not simulator.installed() and (item.config.getoption("simulator") or item.get_closest_marker("simulator")):
        pytest.skip(simulator.why_unavailable() or "needs --simulator")
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device, or --simulator")


@pytest.fixture(autouse=True)
def _in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def pytest_sessionfinish(session, exitstatus):
    """tox makes several runs, and a selection such as `-k` may leave one of them with nothing."""
    option = session.config.option
    if exitstatus == pytest.ExitCode.NO_TESTS_COLLECTED and (
        "alone" in option.markexpr or option.simulator or option.other_namespace
    ):
        session.exitstatus = pytest.ExitCode.OK


def pytest_collection_modifyitems(config, items):
    if config.getoption("simulator"):
        on_gpu = [item for item in items if item.get_closest_marker("gpu") or item.get_closest_marker("simulator")]
        items[:] = on_gpu + _parity([item for item in items if not item.get_closest_marker("cpu")], config)
    elif config.getoption("other_namespace"):
        items[:] = _parity(items, config)
    # With a CUDA build, a backward pass in this process spoils it for forking, so tests that make one come last.
    last = ("test_function", "test_optimizers", "test_reducer", "test_interceptor", "test_losses")
    items.sort(key=lambda item: item.path.stem in last or item.name == "test_docstrings")


def _parity(items, config):
    """To keep CI short, by default each test's last case in DP and in DDP."""
    chosen = {}
    for item in filter(lambda item: item.get_closest_marker("parity"), items):
        mode = item.callspec.params.get("mode") if hasattr(item, "callspec") else None
        if config.getoption("every_case"):
            chosen[item] = item
        elif mode != "single":
            chosen[item.function, mode] = item
    return list(chosen.values())
