"""A record that gives no, one or several documents, on its way through streams, states and stores."""

import numpy as np
import pytest

from tests.data.streams import (
    all_targets,
    dataset,
    documents,
    rows,
    targets,
    through_json,
    tokenizer,
    write_jsonl,
)
from torchtitan_packing.data.documents.encoder import Encoder
from torchtitan_packing.data.indexed.store_writer import write_store
from torchtitan_packing.data.sources.records import Tokens, parse

DOCS = documents([3, 11, 2, 5, 1, 7, 20, 4, 4, 6, 2, 9])
GROUPS = [DOCS[:1], [], DOCS[1:5], DOCS[5:7], [], DOCS[7:8], DOCS[8:]]


@pytest.fixture
def path(tmp_path, monkeypatch):
    real = Encoder.encode

    def encode(self, batch):
        if self._source.stored:
            return real(self, batch)
        return [[Tokens(a := np.array(d), a) for d in parse(r[3])["docs"]] for _, r in batch]

    monkeypatch.setattr(Encoder, "encode", encode)
    return write_jsonl(tmp_path / "a.jsonl", [{"docs": group} for group in GROUPS])


@pytest.mark.parametrize("strategy", ["bfd", "wrapped"])
def test_every_target_comes_once_and_a_resume_is_exact_inside_a_record(path, strategy):
    data = dataset(path, strategy=strategy, window_rows=2)
    whole = rows(data)
    assert sorted(targets(whole)) == all_targets(DOCS)
    assert (data.counts()[0].documents, data.counts()[0].empty) == (12, 2)
    for drawn in range(len(whole)):
        stopped, resumed = (dataset(path, strategy=strategy, window_rows=2) for _ in range(2))
        rows(stopped, drawn)
        resumed.load_state_dict(through_json(stopped.state_dict()))
        assert rows(resumed) == whole[drawn:]


def test_a_store_gives_the_rows_of_its_records(path, tmp_path):
    data = dataset(path, window_rows=2)
    assert write_store(data.recipe.sources[0], tokenizer(), tmp_path / "store", 2000).starts == 7
    assert rows(dataset(tmp_path / "store", window_rows=2)) == rows(data)
