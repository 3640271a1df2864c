import re
import statistics

import pytest

from scripts.bench import common
from tests.training.launch import ROOT


def arguments(*flags):
    return common.parser(None).parse_args(["--shared", "absent", *flags])


def test_a_bare_clone_has_text_of_the_right_lengths_and_a_tokenizer(capsys):
    for name, lengths in common.REFERENCE_SETS.items():
        found = common.texts(arguments(), name)
        assert len(found) == lengths.documents
        assert statistics.median(map(len, found)) == pytest.approx(lengths.median, rel=0.1)
        assert "built-in text" in capsys.readouterr().out
    assert (common.tokenizer_folder(arguments()) / "tokenizer.json").is_file()


def test_the_users_text_wins(tmp_path):
    (file := tmp_path / "mine.csv").write_text("id,Body\n1,one\n2,two\n3,three\n")
    flags = ["--data", str(file), "--max-records", "2"]
    assert common.texts(arguments(*flags, "--text-column", "body"), "gsm8k") == ["one", "two"]
    with pytest.raises(SystemExit, match="column"):
        common.texts(arguments(*flags))


def test_no_benchmark_reads_the_shared_folder_itself():
    scripts = (ROOT / "scripts/bench").glob("*.py")
    assert [file.name for file in scripts if re.search(r"(?<!piece)\.shared\b", file.read_text())] == [
        "common.py"
    ]
