import os

# Tests fork, which is safe only while torch has started neither threads nor CUDA.
os.environ.update(OMP_NUM_THREADS="1", MKL_NUM_THREADS="1", PYTORCH_NVML_BASED_CUDA_CHECK="1")

import pytest
import torch


def pytest_addoption(parser):
    parser.addoption("--seeds", default="0:40", metavar="FIRST:END", help="the seeds of the differential test")


def pytest_generate_tests(metafunc):
    if "differential_seed" in metafunc.fixturenames:
        metafunc.parametrize("differential_seed", range(*map(int, metafunc.config.getoption("seeds").split(":"))))


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(autouse=True)
def _in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def pytest_sessionfinish(session, exitstatus):
    """tox runs the `alone` tests apart, and a selection such as `-k` may leave one of the two runs with nothing."""
    if exitstatus == pytest.ExitCode.NO_TESTS_COLLECTED and "alone" in session.config.option.markexpr:
        session.exitstatus = pytest.ExitCode.OK


def pytest_collection_modifyitems(items):
    """With a CUDA build, a backward pass in this process spoils it for forking, so tests that make one come last."""
    items.sort(
        key=lambda item: item.path.stem in ("test_functional", "test_optimizers") or item.name == "test_docstrings"
    )
