"""Compiling and loading runtime.cpp, without importing torch."""

import ctypes
import hashlib
import shutil
import subprocess
import sys
import tempfile
from functools import cache
from importlib import metadata, util
from pathlib import Path

SOURCE = Path(__file__).with_name("runtime.cpp")
TORCH = Path(util.find_spec("torch").origin).parent


def why_unavailable():
    """None if the simulator can run here."""
    if sys.platform != "linux":
        return "the simulator needs Linux"
    if (TORCH / "lib" / "libtorch_cuda.so").exists():
        return "the simulator needs a CPU build of torch, and this one has CUDA"
    if not shutil.which("g++"):
        return "the simulator needs g++"
    return None


def compiled():
    """The library's path. It is built once for each source and each torch."""
    from filelock import FileLock

    digest = hashlib.sha256(f"{TORCH} {metadata.version('torch')} {SOURCE.read_text()}".encode()).hexdigest()[:16]
    library = Path(tempfile.gettempdir(), f"dpx-simulator-{digest}.so")
    with FileLock(library.with_suffix(".lock")):
        if not library.exists():
            headers = [f"-I{TORCH}/include", f"-I{TORCH}/include/torch/csrc/api/include"]
            links = [f"-L{TORCH}/lib", "-lc10", "-ltorch_cpu", f"-Wl,-rpath,{TORCH}/lib"]
            partial = library.with_suffix(".partial")
            command = ["g++", "-std=c++20", "-O1", "-w", "-shared", "-fPIC", *headers, SOURCE, *links, "-o", partial]
            subprocess.run(command, check=True)
            partial.rename(library)
    return library


@cache
def load():
    ctypes.CDLL(str(TORCH / "lib" / "libtorch_global_deps.so"), ctypes.RTLD_GLOBAL)
    return ctypes.PyDLL(str(compiled()))
