"""DDP from an IPython kernel, beside the same code as a script."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from jupyter_client.manager import start_new_kernel
from measuring import rounds, show

CODE = """
import pathlib
from measuring import step_ms
from workloads import Classifier, loader, mlp
from lightning_dpx import DPXStrategy

ms = step_ms(Classifier(mlp(64, 256, 256, 10)), loader((64,), 32, 600, 2), 2, strategy=DPXStrategy("ddp"))
pathlib.Path("ms").write_text(str(ms))
"""


def in_script(**where):
    Path(where["cwd"], "train.py").write_text(CODE)
    subprocess.run([sys.executable, "train.py"], check=True, capture_output=True, **where)


def in_kernel(**where):
    manager, client = start_new_kernel(stderr=subprocess.DEVNULL, **where)
    try:
        reply = client.execute_interactive(CODE, timeout=600, output_hook=lambda message: None)["content"]
        assert reply["status"] == "ok", reply
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)


def small_model():
    def timed(run):
        with tempfile.TemporaryDirectory() as folder:
            run(cwd=folder, env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)})
            return float(Path(folder, "ms").read_text())

    contenders = {"script": lambda: timed(in_script), "IPython kernel": lambda: timed(in_kernel)}
    show("MLP of 85K parameters, batch 32, two processes", rounds(contenders))


CASES = [small_model]
