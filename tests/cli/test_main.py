import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import torchtitan_packing
from tests.training.launch import ENVIRONMENT, PATIENCE, flags_for, metrics
from torchtitan_packing.cli.arguments import COMMANDS
from torchtitan_packing.cli.main import main


@pytest.mark.parametrize("command", ["", ".train", *(f" {name}" for name in COMMANDS)])
def test_help_does_not_import_torch(command):
    words = [sys.executable, "-X", "importtime", "-m", *f"torchtitan_packing{command}".split(), "--help"]
    result = subprocess.run(words, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert result.stdout.startswith(f"usage: torchtitan-packing {command[1:]}")
    assert "argparse" in imported and "torch" not in imported


def test_every_exported_name_can_be_imported():
    assert all(getattr(torchtitan_packing, name).__name__ == name for name in torchtitan_packing.__all__)
    assert not hasattr(torchtitan_packing, "no_such_name")


def test_the_version_is_the_changelogs_newest(capsys):
    changelog = (Path(__file__).parents[2] / "CHANGELOG.md").read_text()
    newest = re.search(r"^## (\S+)", changelog, re.MULTILINE)[1]
    with pytest.raises(SystemExit, match="^0$"):
        main(["--version"])
    assert capsys.readouterr().out == f"torchtitan-packing {newest}\n"
    assert torchtitan_packing.__version__ == newest


def test_train_refuses_a_number_of_ranks_that_is_none(monkeypatch, capsys):
    monkeypatch.setenv("NGPU", "two")
    assert main(["train"]) == 1 and "NGPU is 'two'" in capsys.readouterr().err


def test_train_under_torchrun_is_one_of_its_ranks(tmp_path):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc_per_node=1"]
    words = [*torchrun, "-m", "torchtitan_packing", "train", *flags_for(tmp_path, ["--training.steps 1"])]
    environment = ENVIRONMENT | {"NGPU": "2", "PYTHONPATH": os.environ["PYTHONPATH"]}
    result = subprocess.run(words, capture_output=True, text=True, env=environment, timeout=PATIENCE)
    assert "on 1 cpu rank" in result.stdout and len(metrics(tmp_path)) == 1, result.stderr
