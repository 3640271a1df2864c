"""Data, tokenizers and files that change between two starts never lead to stale or wrong tokens."""

import gc
import json
import os
import shutil
from collections import namedtuple
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.data.streams import (
    all_targets,
    dataset,
    documents,
    rows,
    targets,
    tokenizer,
    write_files,
    write_ids,
    write_jsonl,
)
from torchtitan_packing import HuggingFaceTokenizer, SourceConfig, UserError, register_transform
from torchtitan_packing.data.documents.encoder import Encoder
from torchtitan_packing.data.order import start
from torchtitan_packing.data.sources import files
from torchtitan_packing.data.store import index, store
from torchtitan_packing.data.store.cache import check_checksums

CACHED = {"order": "global", "window_rows": 1, "cache_dir": "cache"}  # larger than a block, so not in memory


def text_of(data):
    return tokenizer().decode(targets(rows(data)))


def tokenize(path, folder="store", tok=None):
    return store.write_store(dataset(path, tok=tok).data.sources[0], tok or tokenizer(), Path(folder), 65_536)


def entries():
    return [entry for entry in Path("cache").glob("*-*") if entry.is_dir()]


def test_every_reading_option_is_part_of_the_identity(tmp_path):
    path = write_jsonl(tmp_path / "a.txt", [{"text": "barge " * 50}])
    assert '{"text"' in text_of(dataset(path, shuffle=False, **CACHED))
    assert text_of(dataset(path, format="json", shuffle=False, **CACHED)) == "barge " * 50
    with pytest.raises(UserError, match="data.format was 'text' and is 'json'"):
        dataset(path, format="json").load_state_dict(dataset(path).state_dict())


def edited_tokenizer(folder, edit):
    shutil.copytree(tokenizer().folder, folder)
    fields = json.loads((folder / "tokenizer.json").read_text())
    fields["added_tokens"].append(
        fields["added_tokens"][0] | {"id": tokenizer().vocab_size, "content": "<think>"}
    )
    edit(fields)
    (folder / "tokenizer.json").write_text(json.dumps(fields))
    return HuggingFaceTokenizer(folder)


def split_at_q(fields):
    split = {"type": "Split", "pattern": {"Regex": "rg"}, "behavior": "Isolated", "invert": False}
    fields["pre_tokenizer"] = {"type": "Sequence", "pretokenizers": [split, fields["pre_tokenizer"]]}


@pytest.mark.parametrize(
    "edit", [split_at_q, lambda fields: fields["added_tokens"][-1].update(special=False)]
)
def test_so_is_the_whole_tokenizer(tmp_path, edit):
    old, new = edited_tokenizer(tmp_path / "old", lambda _: None), edited_tokenizer(tmp_path / "new", edit)
    path = write_jsonl(tmp_path / "a.jsonl", [{"text": "The barge <think> a large cargo. " * 9}])
    before = rows(first := dataset(path, tok=old, **CACHED))
    assert (
        sorted(rows(dataset(path, tok=new, **CACHED)))
        == sorted(rows(dataset(path, tok=new, order="stream")))
        != sorted(before)
    )
    with pytest.raises(UserError, match="the tokenizer was"):
        dataset(path, tok=new, **CACHED).load_state_dict(first.state_dict())
    tokenize(path, tok=old)
    with pytest.raises(UserError, match="made with another tokenizer"):
        dataset("store", tok=new)


def test_tokenize_notices_an_edit_in_any_of_many_files(tmp_path):
    for number in range(20):
        write_jsonl(tmp_path / f"{number}.jsonl", [{"text": "Call 555-1234."}])
    assert tokenize(tmp_path) == tokenize(tmp_path)
    write_jsonl(tmp_path / "1.jsonl", [{"text": "Call XXX-XXXX."}])
    with pytest.raises(UserError, match="store of other data"):
        tokenize(tmp_path)


@pytest.mark.parametrize(("order", "is_large"), [("stream", False), ("global", False), ("global", True)])
def test_an_edit_in_the_middle_that_keeps_sizes_lengths_and_the_mtime(tmp_path, monkeypatch, order, is_large):
    def write(middle):
        padding = [{"input_ids": [5, 5], "pad": " " * 100_000}] * 10
        path = write_jsonl(tmp_path / "a.jsonl", [*padding, {"input_ids": [5, middle]}, *padding])
        os.utime(path, (1, 1))
        return dataset(path, 1, **CACHED | {"order": order})

    if is_large:
        monkeypatch.setattr(files, "SMALL_SOURCE_BYTES", 0)
    rows(first := write(7), 1)
    rows(write(7), 1)
    write(7).load_state_dict(first.state_dict())  # A file that was only written again is the same file.
    with pytest.raises(UserError, match="with other content|no longer gives the documents"):
        (later := write(8)).load_state_dict(first.state_dict())
        rows(later, 1)
    assert 8 in targets(rows(write(8)))


@pytest.mark.parametrize("others", [0, 2])
def test_rows_put_in_front_of_a_half_read_parquet_file(tmp_path, others):
    def write(name, docs):
        pq.write_table(pa.table({"input_ids": docs}), tmp_path / f"{name}.parquet", row_group_size=100)

    docs, options = documents([8] * 1200), {"order": "stream", "window_rows": 16}
    for name in range(others + 1):
        write(name, docs[200:])
    rows(first := dataset(tmp_path, **options), 500)
    write(0, docs)
    with pytest.raises(UserError, match="with other content|no longer gives the documents"):
        (later := dataset(tmp_path, **options)).load_state_dict(first.state_dict())
        rows(later, 1)


def flip_a_bit(file):
    data = bytearray(file.read_bytes())
    data[len(data) // 2] ^= 1
    file.write_bytes(data)


@pytest.mark.parametrize(
    "name",
    [
        "rows-*/0.bin",
        "rows-*/index.json",
        "store/*offsets.bin",
        "store/*tokens.bin",
        "store/*labels.bin",
        "store/store.json",
    ],
)
def test_a_flipped_bit_in_the_cache_is_refused_by_name(tmp_path, name):
    path = write_jsonl(
        tmp_path / "a.jsonl",
        [{"input_ids": ids, "labels": [-100, *ids[1:]]} for ids in documents([3, 9] * 20)],
    )
    rows(dataset(path, **CACHED))
    flip_a_bit(next(entries()[0].glob(name)))
    with pytest.raises(
        UserError, match=f"{entries()[0].name}.*is damaged|is damaged. Delete .*{entries()[0].name}"
    ):
        rows(dataset(path, **CACHED))


@pytest.mark.parametrize("name", ["store/*tokens.bin", "store/*checksums.bin", "cache/*/rows-*/0.bin"])
def test_verify_finds_one_in_a_store_that_is_too_large_to_check_at_the_start(tmp_path, monkeypatch, name):
    monkeypatch.setattr(store, "_CHUNK_TOKENS", 50)
    tokenize(write_ids(tmp_path / "a.jsonl", documents([3, 9] * 20)))
    rows(data := dataset("store", **CACHED))
    assert check_checksums(data.data.sources[0], tokenizer(), None, 0) == 280
    flip_a_bit(next(Path().glob(name)))
    with pytest.raises(UserError, match="damaged"):
        dataset("store", **CACHED).prepare()
    for module in (store, index):
        monkeypatch.setattr(module, "CHECKED_ON_OPENING_BYTES", 0)
    with pytest.raises(UserError, match="damaged"):
        check_checksums(dataset("store", **CACHED).data.sources[0], tokenizer(), None, 0)


def test_a_resume_tokenizes_nothing_when_a_file_was_added(tmp_path, monkeypatch):
    docs = documents([3, 9] * 20)
    seen = rows(first := dataset(write_files(tmp_path, docs, 2), **CACHED), 5)
    write_ids(tmp_path / "new.jsonl", documents([8] * 5, 5000))
    monkeypatch.setattr(Encoder, "encode", None)
    monkeypatch.setattr(Encoder, "block", None, raising=False)
    (later := dataset(tmp_path, **CACHED)).load_state_dict(first.state_dict())
    assert sorted(targets(seen + rows(later))) == all_targets(docs)


def test_an_edit_of_a_transform_that_only_late_records_show(tmp_path, monkeypatch):
    path = write_ids(tmp_path / "a.jsonl", [[5, 5]] * 1000 + [[5, 6]])
    for kept in (True, False):
        code = (
            f"def keep(record, rng):\n    return record if {kept} or record['input_ids'][1] == 5 else None\n"
        )
        (tmp_path / f"code_{kept}.py").write_text(code)
        monkeypatch.syspath_prepend(tmp_path)
        register_transform("keep", __import__(f"code_{kept}").keep)
        assert (6 in targets(rows(dataset(path, transform="keep", **CACHED)))) == kept


def test_a_misspelt_keyword_is_an_error_beside_a_mix():
    with pytest.raises(TypeError, match="infinte"):
        dataset("", mix=[SourceConfig(dataset="builtin")], infinte=True)


def test_a_replaced_entry_is_deleted_once_no_job_holds_it(tmp_path):
    def start(length):
        (data := dataset(write_ids(tmp_path / "a.jsonl", documents([length] * 20)), **CACHED)).prepare()
        return data

    held = start(3)
    start(4)
    assert len(entries()) == 2 and len(targets(rows(held))) == 60
    del held
    gc.collect()
    start(5)
    assert len(entries()) == 1


def test_a_small_source_needs_no_cache_and_a_large_one_needs_room(tmp_path, monkeypatch):
    path = write_ids(tmp_path / "a.jsonl", documents([3] * 20))
    assert rows(dataset(path, cache_dir="cache")) and not Path("cache").exists()
    monkeypatch.setattr(shutil, "disk_usage", lambda _: namedtuple("Usage", "free")(10))
    with pytest.raises(UserError, match='data.cache_dir to a larger disk, or packing.order to "stream"'):
        dataset(path, **CACHED).prepare()


def test_auto_decides_for_each_source_and_a_resume_keeps_the_order(tmp_path, monkeypatch):
    many, few = (
        write_files(tmp_path / str(count), documents([3] * 40, count * 1000), count) for count in (9, 8)
    )
    tokenize(many)
    mix = [SourceConfig(dataset=str(path)) for path in (many, few, "store")]

    def orders(data):
        return [source.order for source in data.state.stage.sources]

    assert orders(dataset("", mix=mix)) == ["global"] * 3
    with monkeypatch.context() as patch:
        patch.setattr(start, "SMALL_SOURCE_BYTES", 100)
        large = dataset("", mix=mix)
    assert (
        orders(large)
        == orders(dataset("", mix=mix, state=large.state_dict()))
        == ["stream", "global", "global"]
    )


def test_a_sorted_file_is_shuffled_by_default(tmp_path):
    texts = [
        {"text": f"The {kind} number {i} left at dawn."} for kind in ("boat", "train") for i in range(2000)
    ]
    seen = rows(dataset(write_jsonl(tmp_path / "a.jsonl", texts), 64))
    assert 400 < tokenizer().decode(targets(seen[: len(seen) // 4])).count("train") < 600
