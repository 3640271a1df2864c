import atexit
import gc
import logging
import os
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

from tests.support.forked import python_command

# The GPU report runs its tests on machines that lack hypothesis.
if find_spec("hypothesis"):
    from hypothesis import settings

    settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
    settings.load_profile("seeded")

# A thread that reads ahead can outlive a mock's environment, and must not look for a cloud's credentials then.
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"

# The suite runs one worker a core.
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)

# With more ranks than cores, a thread of gloo's that wakes up takes the core from the one whose lock it needs,
# and then spins. Under this policy, which child processes inherit, it waits for its turn.
if sys.platform == "linux":
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def pytest_collection():
    gc.disable()  # The imports make many objects and little garbage.


def pytest_collection_modifyitems(items):
    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))


def pytest_collection_finish():
    gc.freeze()  # Every full collection would otherwise walk all the libraries that the tests import.
    gc.set_threshold(20_000)  # At the default of 700, collecting takes a fifth of a test that compiles.
    gc.enable()
    atexit.register(gc.unfreeze)  # Extension modules report frozen objects as leaks.


@pytest.fixture(scope="session")
def shared():
    """The folder of real text and torchtitan's files, which lies beside the checkout."""
    folder = Path(__file__).resolve().parents[2] / "shared"
    if not (folder / "data").is_dir():
        pytest.skip("needs the real data in ../shared")
    return folder


@pytest.fixture(scope="session")
def hub_model():
    """hub_model(name, weights=False) gives a local folder of a hub model, or skips if out of reach."""
    from huggingface_hub import snapshot_download

    def fetch(name, weights=False):
        patterns = ["config.json", "generation_config.json", "tok*.json", "special*.json", "*.jinja"]
        try:
            return Path(snapshot_download(name, allow_patterns=patterns + ["model.safetensors"] * weights))
        except OSError as error:
            pytest.skip(f"cannot download {name}: {error}")

    return fetch


@pytest.fixture(scope="session")
def python(tmp_path_factory):
    """A `python` command with torch and transformers imported already. Signals do not reach what it runs."""
    with python_command(tmp_path_factory.mktemp("python")) as command:
        yield command


@pytest.fixture(scope="session")
def working_folders(tmp_path_factory):
    """These have a parent of their own, as pytest lists all of its temporary folders to number a new one."""
    return tmp_path_factory.mktemp("cwd")


@pytest.fixture(autouse=True)
def empty_working_folder(working_folders, monkeypatch):
    """No test sees what a run has left in the checkout, such as `outputs/`."""
    monkeypatch.chdir(tempfile.mkdtemp(dir=working_folders))
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).resolve().parents[1]), prepend=os.pathsep)


@pytest.fixture(autouse=True, scope="session")
def own_cache(tmp_path_factory):
    """The global order's default cache lies in the user's home."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TORCHTITAN_PACKING_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(autouse=True)
def restore_logging():
    """A command that ran in this process has sent our log to its own stream, where caplog cannot see it."""
    yield
    logger = logging.getLogger("torchtitan_packing")
    logger.handlers, logger.propagate = [], True
    logger.setLevel(logging.NOTSET)


@pytest.fixture
def s3():
    """An S3 server on loopback. See `tests.bucket.Server` for what it can do and count."""
    from tests.bucket import s3_server

    with s3_server(retry_seconds=0.5) as server:
        yield server


@pytest.fixture
def bucket(s3):
    """The s3:// URL of an empty bucket."""
    return s3.url
