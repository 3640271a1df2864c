"""The loader for torchtitan 0.4, which cannot share a process with 0.2.2.

Install that release into a folder as `docs/torchtitan.md` says, and set TORCHTITAN_04 to the folder.
"""

import os
import subprocess
import sys

import pytest

from tests.training.launch import ENVIRONMENT, ROOT


@pytest.mark.skipif("TORCHTITAN_04" not in os.environ, reason="needs torchtitan 0.4 in $TORCHTITAN_04")
def test_under_release_04():
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "tests/titan/release_04.py"]
    variables = ENVIRONMENT | {"PYTHONPATH": os.environ["TORCHTITAN_04"]}
    done = subprocess.run(command, cwd=ROOT, env=variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
