"""Files that change while they are read, and failures that are not the file's."""

import errno
import io
import os
import resource
import time
from pathlib import Path

import fsspec
import pyarrow as pa
import pytest

from tests.data.streams import (
    all_targets,
    documents,
    rows,
    streamed,
    targets,
    tokenizer,
    write_files,
    write_ids,
    write_megatron,
)
from torchtitan_packing import UserError
from torchtitan_packing.data.loader import StepLoader
from torchtitan_packing.data.sources import files, raw_file, reading
from torchtitan_packing.data.store.store import write_store
from torchtitan_packing.errors import writing

CHANGES = {
    "emptied": lambda data: b"",
    "grown": lambda data: data * 2,
    "replaced": lambda data: b"".join(reversed(data.splitlines(keepends=True))),
}
IN_ORDER = {"shuffle": False, "window_rows": 2}


@pytest.fixture(autouse=True)
def little_reading_ahead(monkeypatch):
    monkeypatch.setattr(reading, "_BATCH_RECORDS", 2)


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize(("protocol", "count"), [("file", 6), ("file", 18), ("memory", 6), ("memory", 18)])
def test_a_file_that_changes_before_its_turn_is_named(tmp_path, protocol, count, change):
    """Of 18 files, the digest samples only the even ones."""
    folder, store = write_files(tmp_path, documents([8] * 20 * count), count), fsspec.filesystem(protocol)
    for file in folder.iterdir():
        store.pipe(str(file), file.read_bytes())
    data = streamed(f"{protocol}://{folder}", **IN_ORDER)
    rows(data, 1)
    store.pipe(f"{folder}/part-5.jsonl", CHANGES[change](store.cat(f"{folder}/part-5.jsonl")))
    with pytest.raises(UserError, match=r"part-5\.jsonl has changed under the run"):
        rows(data)


@pytest.mark.parametrize("change", CHANGES)
def test_so_is_one_that_changes_while_it_is_open_or_between_epochs(tmp_path, monkeypatch, change):
    monkeypatch.setattr(files, "_BUFFER_BYTES", 512)
    for drawn, epochs in ((1, 1), (299, 3)):
        data = streamed(
            path := write_ids(tmp_path / "a.jsonl", documents([8] * 300)), epochs=epochs, **IN_ORDER
        )
        rows(data, drawn)
        path.write_bytes(CHANGES[change](path.read_bytes()))
        with pytest.raises(UserError, match=r"a\.jsonl has changed under the run"):
            rows(data)


@pytest.mark.parametrize("is_large", [False, True])
def test_a_file_that_was_only_touched_is_read(tmp_path, caplog, monkeypatch, is_large):
    monkeypatch.setattr(files, "SMALL_SOURCE_BYTES", 0 if is_large else 1 << 30)
    docs = documents([8] * 2000, first=10_000)
    data = streamed(path := write_ids(tmp_path / "a.jsonl", docs))
    os.utime(path, (1, 1))
    assert sorted(targets(rows(data))) == all_targets(docs)
    assert caplog.text.count("were touched, copied or written to") == is_large


@pytest.mark.parametrize(
    "name", ["pair.bin", "pair.idx", "store/0.tokens.bin", "store/0.offsets.bin", "a.arrow"]
)
@pytest.mark.parametrize("loader", [iter, lambda data: StepLoader(data, 1)])
@pytest.mark.parametrize("order", ["stream", "global"])
def test_a_mapped_file_that_is_cut_short_is_named(tmp_path, name, loader, order):
    order = "stream" if name == "a.arrow" else order  # The global order reads a text only once.
    docs = documents([8] * 1500)
    if name.startswith("pair"):
        write_megatron(tmp_path / "pair", docs, "<i4", 4)
    elif name.startswith("store"):
        text = streamed(write_ids(tmp_path / "a.jsonl", docs)).data.sources[0]
        write_store(text, tokenizer(), tmp_path / "store", 100_000)
    else:
        table = pa.table({"input_ids": docs})
        with pa.ipc.new_file(str(tmp_path / name), table.schema) as writer:
            writer.write_table(table)
    drawn = loader(streamed(tmp_path / Path(name).parts[0], infinite=True, order=order, **IN_ORDER))
    next(drawn)
    time.sleep(
        0.3 * (loader is not iter)
    )  # A cut between the check and the read would still end the process.
    os.truncate(tmp_path / name, 0)
    with pytest.raises(UserError, match=f"{name} has changed under the run"):
        for _ in range(2000):
            next(drawn)


@pytest.fixture
def few_descriptors():
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    room = len(os.listdir("/dev/fd")) + raw_file.MAX_OPEN + 40
    resource.setrlimit(resource.RLIMIT_NOFILE, (room, limits[1]))
    yield
    resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def test_600_megatron_pairs_keep_few_files_open(tmp_path, few_descriptors):
    docs = documents([4] * 1200)
    for pair in range(600):
        write_megatron(tmp_path / str(pair), docs[pair::600], "<i4", 4)
    assert sorted(targets(rows(streamed(tmp_path)))) == all_targets(docs)


def test_128_lanes_on_one_rank_keep_few_files_open(tmp_path, few_descriptors):
    docs = documents([8] * 384 * 8)
    data = streamed(write_files(tmp_path, docs, 384), lanes=128, window_rows=4)
    assert sorted(targets(rows(data))) == all_targets(docs)


def test_only_damage_is_called_damage(tmp_path, monkeypatch):
    def no_room(path):
        raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))

    data = streamed(path := write_ids(tmp_path / "a.jsonl", documents([3])))
    with (
        monkeypatch.context() as patch,
        pytest.raises(UserError, match=r"^Cannot read .*a\.jsonl: Too many open"),
    ):
        patch.setattr(io, "FileIO", no_room)
        rows(data)
    path.unlink()
    with pytest.raises(UserError, match=r"^Cannot read .*a\.jsonl: No such file"):
        rows(data)


def test_a_failed_write_names_its_file():
    with pytest.raises(UserError, match="Cannot write plot.png: No space left"), writing("plot.png"):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def test_a_local_folder_with_a_registered_name_is_ambiguous():
    write_ids(Path("c4/a.jsonl"), [[5, 6]])
    assert targets(rows(streamed("./c4"))) == [6]
    with pytest.raises(UserError, match="Write ./c4 for the local one, or .* to allenai/c4"):
        streamed("c4")


@pytest.mark.parametrize("name", ["train.bin", "tokens.npy", "tokens.ds"])
def test_a_flat_file_of_tokens_is_refused_as_one(tmp_path, name):
    (tmp_path / name).write_bytes(bytes(64))
    with pytest.raises(UserError, match=f"{name} .*holds no document boundaries.*docs/records.md"):
        streamed(tmp_path / name)


def test_zstd_with_the_longest_window(tmp_path):
    options = {files.zstd.CompressionParameter.window_log: 31, files.zstd.CompressionParameter.hash_log: 10}
    with files.zstd.open(tmp_path / "a.jsonl.zst", "wb", options=options) as file:
        file.write(b'{"input_ids": [5, 6]}\n')
    assert targets(rows(streamed(tmp_path / "a.jsonl.zst"))) == [6]
