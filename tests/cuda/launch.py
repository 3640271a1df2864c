"""Runs a function in a process of its own, whose torch has been made to believe in a GPU.

The patches cannot be undone, and some must come before torch is imported.
"""

import atexit
import functools
import importlib.util
import json
import os
import shutil
import subprocess
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
# The private names that the stand-ins replace differ from one release to the next.
# The interpreter in the Triton of torch 2.11 does not run on NumPy 2.4.
KNOWN_RELEASES = {
    "fake_device": ("2.11", "2.13", "2.14", "2.15", "2.16"),
    "interpreter": ("2.13", "2.14", "2.15", "2.16"),
}


def obstacle(stand_in):
    """Why `stand_in` cannot run here, if it cannot."""
    release = ".".join(version("torch").split(".")[:2])
    if release not in KNOWN_RELEASES[stand_in]:
        return f"its patches are written for torch {', '.join(KNOWN_RELEASES[stand_in])}, not {release}"
    if sys.platform != "linux" or not shutil.which("g++"):
        return "it needs Linux and g++"
    if stand_in == "interpreter" and not importlib.util.find_spec("triton"):
        return "it needs triton"
    return None


def call(stand_in, function, *args):
    """The result of `module:function(*args)` under `stand_in`. Arguments and result are JSON."""
    with tempfile.TemporaryDirectory() as folder:
        result = Path(folder, "result.json")
        variables = {
            "PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")])),
            "CUDA_VISIBLE_DEVICES": "",
            "OMP_NUM_THREADS": "1",
            "TORCHINDUCTOR_CACHE_DIR": folder,
            "TORCHINDUCTOR_COMPILE_THREADS": "1",
        }
        if stand_in == "fake_device":
            variables["FAKE_DEVICE_LIBRARY"] = _library()
        command = [sys.executable, "-m", __name__, stand_in, function, result]
        subprocess.run(command, input=json.dumps(args), text=True, env=os.environ | variables, check=True)
        return json.loads(result.read_text())


@functools.cache
def _library():
    folder = tempfile.mkdtemp()
    atexit.register(shutil.rmtree, folder)
    torch, library = Path(importlib.util.find_spec("torch").origin).parent, f"{folder}/device.so"
    flags = [
        "-std=c++20",
        "-shared",
        "-fPIC",
        f"-I{torch}/include",
        f"-L{torch}/lib",
        f"-Wl,-rpath,{torch}/lib",
    ]
    source = Path(__file__).with_name("device.cpp")
    subprocess.run(["g++", source, *flags, "-lc10", "-ltorch_cpu", "-o", library], check=True)
    return library


if __name__ == "__main__":
    stand_in, function, result = sys.argv[1:]
    importlib.import_module(f"tests.cuda.{stand_in}")
    module, name = function.split(":")
    Path(result).write_text(json.dumps(getattr(importlib.import_module(module), name)(*json.load(sys.stdin))))
