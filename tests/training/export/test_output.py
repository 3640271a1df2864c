"""The folder that an export goes to."""

import errno
import os
import subprocess
import sys
from pathlib import Path

import pytest

from torchtitan_packing.cli.arguments import parser_of
from torchtitan_packing.errors import UserError
from torchtitan_packing.storage import new_folder

KILLED = """
import os
from torchtitan_packing.storage import new_folder
with new_folder("models/out", ()) as folder:
    (folder / "half.safetensors").write_text("half")
    os._exit(9)
"""


def write(location):
    with new_folder(location, last=("config.json",)) as folder:
        (folder / "config.json").write_text("{}")


def tree(folder):
    return sorted(str(path.relative_to(folder)) for path in Path(folder).rglob("*"))


def test_a_tilde_that_the_shell_left_is_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    write("~/hf")
    assert tree(tmp_path) == ["hf", "hf/config.json"] and tree(".") == []
    assert parser_of("inspect").parse_args(["--plot=~/rows.png"]).plot == tmp_path / "rows.png"


def test_an_empty_mount_point_takes_the_files(monkeypatch):
    volume = Path("volume").absolute()
    (volume / "lost+found").mkdir(parents=True)
    rename = os.rename

    def within_the_volume(source, target):
        if not all(volume in Path(path).parents for path in (source, target)):
            raise OSError(errno.EBUSY, "Device or resource busy")
        rename(source, target)

    monkeypatch.setattr(os, "rename", within_the_volume)
    write(volume)
    assert tree(".") == ["volume", "volume/config.json", "volume/lost+found"]


def test_a_killed_export_leaves_nothing_after_the_next():
    assert subprocess.run([sys.executable, "-c", KILLED]).returncode == 9
    assert any("half" in name for name in tree("models")) and not Path("models/out/half.safetensors").exists()
    write("models/out")
    assert tree("models") == ["out", "out/config.json"]


def test_a_second_export_to_one_folder_is_refused_and_harms_nothing():
    with new_folder("out", ()) as folder:
        (folder / "first").touch()
        with pytest.raises(UserError, match="Another job .* is using .*out"):
            write("out")
    assert tree(".") == ["out", "out/first"]


def test_a_failed_export_leaves_nothing():
    with pytest.raises(KeyError), new_folder("out", ()) as folder:
        (folder / "half").touch()
        raise KeyError
    assert tree(".") == []
