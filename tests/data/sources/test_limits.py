"""Very large records, each in a process of its own that may use 2 GB."""

import gzip
import json
import resource
import subprocess
import sys

import pytest

from tests.data.streams import tokenizer

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's memory limits")

PROGRAM = """
import sys
from tests.data.streams import dataset
from torchtitan_packing import UserError

for path in sys.argv[1:]:
    try:
        print(sum(int((labels != -100).sum()) for _, labels in dataset(path, 8192)))
    except UserError as error:
        print(error)
"""


def test_a_20_mb_document_is_read_and_an_endless_line_refused(tmp_path):
    sentence, repeats = " The old barge left the inner pier at dawn.", 470_000
    (tmp_path / "large.jsonl").write_text(json.dumps({"text": sentence * repeats}))
    gigabytes = gzip.compress(b"a" * 2**24) * 256
    starts = {
        "a.jsonl.gz": b'{"text": "',
        "a.json.gz": b'[{"text": "',
        "a.csv.gz": b'text\n"',
        "a.txt.gz": b"",
    }
    for name, start in starts.items():
        (tmp_path / name).write_bytes(gzip.compress(start) + gigabytes)
    read, *refusals = subprocess.check_output(
        [sys.executable, "-c", PROGRAM, *(tmp_path / name for name in ["large.jsonl", *starts])],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_DATA, (2 << 30, 2 << 30)),
        text=True,
    ).splitlines()
    assert int(read) == len(tokenizer().encode(sentence)) * repeats + 1
    assert ["larger than the limit of 64 MiB" in refusal for refusal in refusals] == [True] * 4
