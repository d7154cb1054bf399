"""DDP from a notebook, which has no script to run again. The kernel is rank 0, and the other ranks are fresh processes
that get the Trainer, the module and the data by value."""

import os
import signal
import subprocess
import sys
import tempfile
import traceback
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from lightning.fabric.plugins.environments.lightning import find_free_network_port
from lightning.pytorch.plugins.environments import LightningEnvironment

from lightning_dpx.compat.strategy import BaseStrategy, Launcher
from lightning_dpx.compat.transport import is_lost_peer
from lightning_dpx.data.rng import load_state, save_state
from lightning_dpx.distributed.replica_threads import sharing_cores
from lightning_dpx.profiler.courier import within

# How long the kernel waits for a rank that has failed to say why.
_ERROR_WAIT_S = 10.0
#: torch's settings that a cell may have changed, as the object that has each, and its name.
_FLAGS = [(torch.backends.cudnn, name) for name in ("enabled", "benchmark", "deterministic")]


class NotebookLauncher(Launcher):
    """Starts the other ranks for one call of `fit`, `validate`, `test` or `predict`, and ends them with it."""

    def __init__(self, strategy: BaseStrategy) -> None:
        self._strategy = strategy
        self._children: list[subprocess.Popen[bytes]] = []

    @property
    def is_interactive_compatible(self) -> bool:
        return True

    def launch(self, function: Callable[..., Any], *args: Any, trainer: Any = None, **kwargs: Any) -> Any:
        devices = self._strategy.parallel_devices or []
        self._strategy.cluster_environment = LightningEnvironment()  # an earlier run's holds on to its port
        with ExitStack() as cleanup:
            folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="dpx-")))
            address = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(find_free_network_port())}
            cleanup.enter_context(mock.patch.dict(os.environ, address))
            cleanup.enter_context(sharing_cores(1 if "OMP_NUM_THREADS" in os.environ else len(devices)))
            _save(folder / "job", (trainer, function, args, kwargs))
            cleanup.callback(self._end_children)
            self._start_children(folder, devices)
            try:
                result = function(*args, **kwargs)
            except RuntimeError as error:
                if is_lost_peer(str(error)):
                    within(_ERROR_WAIT_S, lambda: any(child.poll() for child in self._children))
                    _raise_childs_error(folder)
                raise
            for child in self._children:
                child.wait()
            _raise_childs_error(folder)
        self.after_teardown()
        return result

    def _start_children(self, folder: Path, devices: list[torch.device]) -> None:
        """Returns once each has loaded the job, since rank 0 would wait in vain for one that cannot."""
        for rank, device in enumerate(devices[1:], 1):
            ranks = {"LOCAL_RANK": str(rank), "WORLD_SIZE": str(len(devices)), "NODE_RANK": "0"}
            environment = {**os.environ, **ranks, "PYTHONPATH": os.pathsep.join(sys.path)}
            command = [sys.executable, "-c", f"from {__name__} import main; main()", str(folder), str(device)]
            self._children.append(
                subprocess.Popen(command, env=environment, stdin=subprocess.DEVNULL, start_new_session=True)
            )
        for rank, child in enumerate(self._children, 1):
            within(float("inf"), lambda: (folder / f"ready-{rank}").exists() or child.poll() is not None)  # noqa: B023
            if child.poll() is not None:
                _raise_childs_error(folder)
                raise RuntimeError(f"Rank {rank} ended with the status {child.returncode} before it could start.")

    def _end_children(self) -> None:
        """Along with their loaders' workers."""
        children, self._children = self._children, []
        for child in children:
            with suppress(ProcessLookupError):
                child.kill() if sys.platform == "win32" else os.killpg(child.pid, signal.SIGKILL)
            child.wait()

    def kill(self, signum: Any) -> None:
        for child in self._children:
            child.send_signal(signum)

    def after_teardown(self) -> None:
        """Leave the process group once the other ranks are gone, so that the next call can make a new one."""
        if not self._children and dist.is_initialized():
            dist.destroy_process_group()


def _save(path: Path, job: Any) -> None:
    import cloudpickle

    settings = {
        "random": save_state([torch.default_generator]),
        "threads": torch.get_num_threads(),
        "dtype": torch.get_default_dtype(),
        "matmul": torch.get_float32_matmul_precision(),
        "deterministic": (
            torch.are_deterministic_algorithms_enabled(),
            torch.is_deterministic_algorithms_warn_only_enabled(),
        ),
        "flags": [getattr(owner, name) for owner, name in _FLAGS],
    }
    try:
        torch.save((job, settings), path, pickle_module=cloudpickle)
    except (TypeError, AttributeError, cloudpickle.pickle.PicklingError) as error:
        raise TypeError(
            'In a notebook, `DPXStrategy(mode="ddp")` sends the Trainer, the module and the data to other processes,'
            f' but something in them cannot be pickled: {error}. Create that in `setup`, or use `mode="dp"`.'
        ) from error


def _raise_childs_error(folder: Path) -> None:
    """The first that is not just about another rank's having gone."""
    errors = [(path.name.partition("-")[2], path.read_text()) for path in sorted(folder.glob("error-*"))]
    for rank, text in errors:
        if not is_lost_peer(text.strip().splitlines()[-1]):
            raise RuntimeError(f"Rank {rank} failed:\n{text}") from None


def main() -> None:
    """One of the other ranks."""
    folder, device, rank = Path(sys.argv[1]), sys.argv[2], os.environ["LOCAL_RANK"]
    try:
        own_gpu = {f"cuda:{index}": device for index in range(torch.cuda.device_count())}
        (trainer, function, args, kwargs), settings = torch.load(folder / "job", own_gpu, weights_only=False)
        load_state([torch.default_generator], settings["random"])
        torch.set_num_threads(settings["threads"])
        torch.set_default_dtype(settings["dtype"])
        torch.set_float32_matmul_precision(settings["matmul"])
        torch.use_deterministic_algorithms(settings["deterministic"][0], warn_only=settings["deterministic"][1])
        for (owner, name), value in zip(_FLAGS, settings["flags"]):
            setattr(owner, name, value)
        trainer.strategy.set_world_ranks()
        (folder / f"ready-{rank}").touch()
        trainer.strategy.run_as_launched(trainer, function, *args, **kwargs)
    except Exception:
        (folder / f"error-{rank}").write_text(traceback.format_exc())
        sys.exit(1)
