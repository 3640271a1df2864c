import json
import pickle

import pytest

from tests.data.streams import (
    dataset,
    documents,
    rows,
    targets,
    tokenizer,
    write_ids,
    write_jsonl,
    write_megatron,
)
from torchtitan_packing import HuggingFaceTokenizer, SourceConfig, UserError
from torchtitan_packing.data.open import open_source
from torchtitan_packing.data.sources import reading
from torchtitan_packing.data.store import store as writer


@pytest.fixture
def text(tmp_path, monkeypatch):
    """Files of several kinds, one empty, with labels only in the last."""
    monkeypatch.setattr(reading, "_BATCH_RECORDS", 7)
    for file, count in enumerate([20, 0, 7, 13]):
        write_jsonl(
            tmp_path / f"text/{file}.jsonl", [{"text": f"barge {file} " * (i % 9)} for i in range(count)]
        )
    write_jsonl(tmp_path / "text/4.jsonl", [{"prompt": "a " * i, "completion": "b"} for i in range(9)] + [{}])
    return tmp_path / "text"


def write(text, folder, vocab_size=1024, tok=None, **options):
    source = open_source(SourceConfig(dataset=str(text), on_broken_record="skip"))
    return writer.write_store(source, tok or tokenizer(), folder, vocab_size, **options)


@pytest.mark.parametrize("vocab_size", [1024, 100_000])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"order": "stream", "strategy": "wrapped", "lanes": 3},
        {"order": "stream", "shuffle": False, "lanes": 7},
    ],
)
def test_a_store_gives_the_rows_of_the_text_and_resumes(text, tmp_path, options, vocab_size):
    counts = write(text, tmp_path / "store", vocab_size).counts
    assert (counts.documents, counts.empty, counts.broken) == (43, 6, 1)
    options = options | {"seq_len": 16, "window_rows": 4, "shuffle_files": 2, "epochs": 2}
    data = dataset(tmp_path / "store", **options)
    seen = rows(data, 21)
    other = pickle.loads(pickle.dumps(dataset((tmp_path / "store").rename(tmp_path / "moved"), **options)))
    other.load_state_dict(data.state_dict())
    found, of_text = seen + rows(other), rows(dataset(text, on_broken_record="skip", **options))
    assert found == rows(dataset(tmp_path / "moved", **options))
    # Lanes get a text by its bytes, and a store by its tokens.
    assert sorted(targets(found)) == sorted(targets(of_text)) if "lanes" in options else found == of_text


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


@pytest.mark.parametrize("batches", [0, 1, 5, 11, 14])
def test_a_killed_write_goes_on(text, tmp_path, monkeypatch, batches):
    monkeypatch.setattr(writer, "_CHUNK_TOKENS", 60)
    write(text, tmp_path / "whole", progress=(chunks := []).append)
    calls, restarts = [*range(batches)], []
    with pytest.raises(IndexError):
        write(text, tmp_path / "store", progress=lambda part: calls.pop())
    with pytest.raises(UserError, match="unfinished. Run the same tokenize command again"):
        dataset(tmp_path / "store")
    write(text, tmp_path / "store", progress=restarts.append)
    assert contents(tmp_path / "store") == contents(tmp_path / "whole")
    assert len(restarts) == len(chunks) - batches


@pytest.mark.parametrize("name", ["0.tokens.bin", "0.offsets.bin", "1.labels.bin", "store.json"])
def test_a_store_cut_short_is_refused(text, tmp_path, name):
    write(text, tmp_path / "store")
    file = tmp_path / "store" / name
    file.write_bytes(file.read_bytes()[:-8])
    with pytest.raises(UserError, match=name):
        dataset(tmp_path / "store")
    file.unlink()
    with pytest.raises(UserError, match=name):
        dataset(tmp_path / "store")


def test_other_refusals(text, tmp_path):
    store, other = tmp_path / "store", HuggingFaceTokenizer("builtin", bos_token="a")
    write(text, store)
    with pytest.raises(UserError, match="made with another tokenizer"):
        dataset(store, tok=other)
    with pytest.raises(UserError, match="store of other tokenizer"):
        write(text, store, tok=other)
    with pytest.raises(UserError, match="store of other data"):
        write(text / "0.jsonl", store)
    with pytest.raises(UserError, match="not empty"):
        write(text, text)
    with pytest.raises(
        UserError, match=r"record \d+: the token id \d+ is outside the model's vocabulary of 9"
    ):
        rows(dataset(store, vocab_size=9))
    (store / "store.json").write_text(json.dumps({"version": 99}))
    with pytest.raises(UserError, match="format version 99; this release reads up to"):
        dataset(store)


@pytest.mark.parametrize(("dtype", "code"), [("<u2", 8), ("<i4", 4)])
@pytest.mark.parametrize("name", ["pair", "pair.idx", "pair.bin", "", "*"])
def test_megatron_pairs(tmp_path, dtype, code, name):
    docs = documents([3, 20, 0, 8, 5, 1])
    (folder := tmp_path / "megatron").mkdir()
    write_megatron(folder / "pair", docs, dtype, code)
    assert rows(dataset(folder / name, lanes=2)) == rows(
        dataset(write_ids(tmp_path / "a.jsonl", docs), lanes=2)
    )
    for suffix in (".bin", ".idx"):
        file = folder / f"pair{suffix}"
        file.write_bytes(file.read_bytes()[:-4])
        with pytest.raises(UserError, match=f"pair{suffix}.* cut short"):
            dataset(folder / name)
