"""Several processes build one store or one cache, with nothing between them but file locks."""

import errno
import fcntl
import multiprocessing
import os
import signal
import socket
from itertools import count
from pathlib import Path

import pytest
from filelock import FileLock

from tests.data.store.test_store import contents, text, write  # noqa: F401 (a fixture)
from tests.data.streams import dataset, documents, rows, tokenizer, write_files, write_jsonl
from torchtitan_packing import HuggingFaceTokenizer, SourceConfig, UserError
from torchtitan_packing.data.open import open_source
from torchtitan_packing.data.sources.registry import register_transform
from torchtitan_packing.data.store import corpus, index, sharing, store
from torchtitan_packing.storage import locked

FORK = multiprocessing.get_context("fork")
pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")


@pytest.fixture(autouse=True)
def a_task_for_each_file(monkeypatch):
    monkeypatch.setattr(store, "_LEAST_PART_BYTES", 1)
    monkeypatch.setattr(store, "_CHUNK_TOKENS", 20)
    monkeypatch.setattr(corpus, "_PART_RECORDS", 10)


@pytest.fixture
def ids(tmp_path):
    """Only the last file has labels, and some records give two documents."""
    register_transform("twice", lambda record, rng: [record] * rng.randrange(3))
    write_files(tmp_path / "ids", documents([3, 9, 1, 4] * 10), 4)
    (tmp_path / "ids/part-4.jsonl").touch()
    write_jsonl(tmp_path / "ids/part-5.jsonl", [{"input_ids": [1, 2, 3], "labels": [-100, -100, 3]}] * 9)
    return open_source(SourceConfig(dataset=str(tmp_path / "ids"), transform="twice"))


def statuses(*actions):
    processes = [FORK.Process(target=action) for action in actions]
    for process in processes:
        process.start()
    for process in processes:
        process.join(120)
    return [process.exitcode for process in processes]


def dying_at(call, owner, name):
    """Kills the process at that call of a function."""
    function, calls = getattr(owner, name), count()

    def watched(*arguments):
        if next(calls) == call:
            os.kill(os.getpid(), signal.SIGKILL)
        return function(*arguments)

    setattr(owner, name, watched)


@pytest.mark.parametrize("death", [None, (5, "write_json"), (2, "_append")])
def test_ranks_write_the_store_of_a_lone_process_even_if_killed(ids, tmp_path, death):
    def write_to(name, progress=lambda part: None):
        return store.write_store(ids, tokenizer(), tmp_path / name, 1024, progress)

    manifest, together = write_to("alone"), FORK.Barrier(3)
    assert manifest.parts[-1].has_labels and manifest.parts[0].starts

    def rank():
        calls = count()

        def progress(_):
            if next(calls) == 0:
                together.wait(60)  # each rank now holds a file, so they write side by side

        if death:
            dying_at(death[0], store, death[1])
        write_to("shared", progress)

    ends = statuses(rank, rank, rank)
    assert set(ends) <= {0, -signal.SIGKILL} and (death or ends == [0, 0, 0])
    if death:
        assert write_to("shared") == manifest
    assert contents(tmp_path / "shared") == contents(tmp_path / "alone")


def test_ranks_that_only_construct_the_dataset_build_each_part_once(ids, tmp_path, monkeypatch):
    options = {"window_rows": 1, "transform": "twice"}
    whole = rows(dataset(ids.name, cache_dir="alone", **options))
    built, write_part, together = FORK.Value("i"), index._index_part, FORK.Barrier(3)

    def counted(*arguments):
        with built.get_lock():
            built.value += 1
        return write_part(*arguments)

    def killed():
        dying_at(2, index, "_index_part")
        dataset(ids.name, cache_dir="shared", **options).prepare()

    def rank(number):
        together.wait(60)
        own = rows(dataset(ids.name, 8, number, 3, cache_dir="shared", **options))
        assert own[: len(whole[number::3])] == whole[number::3]

    monkeypatch.setattr(index, "_index_part", counted)
    assert statuses(killed) == [-signal.SIGKILL] and built.value == 2
    assert statuses(*(lambda number=number: rank(number) for number in range(3))) == [0, 0, 0]
    assert built.value == 5


def on_another_machine(name, action):
    """Its `flock` keeps out no process of any other machine, as on GPFS."""

    def run():
        fcntl.flock = lambda *arguments: None
        socket.gethostname = lambda: name
        action()

    return run


def test_machines_whose_flock_is_their_own_share_a_cache_and_outlast_a_killed_one(ids, monkeypatch):
    monkeypatch.setattr("torchtitan_packing.storage.locks.LEASE_SECONDS", 3.0)
    options = {"window_rows": 1, "transform": "twice"}
    appended, append, together = FORK.Value("i"), store._append, FORK.Barrier(3)

    def counted(*arguments):
        with appended.get_lock():
            appended.value += 1
        return append(*arguments)

    def killed():
        dying_at(2, store, "_append")
        dataset(ids.name, cache_dir="shared", **options).prepare()

    def rank():
        together.wait(60)
        assert rows(dataset(ids.name, cache_dir="shared", **options)) == whole

    monkeypatch.setattr(store, "_append", counted)
    whole, chunks = rows(dataset(ids.name, cache_dir="alone", **options)), appended.value
    assert statuses(on_another_machine("killed", killed)) == [-signal.SIGKILL]
    assert statuses(*(on_another_machine(name, rank) for name in "abc")) == [0, 0, 0]
    assert appended.value == 2 * chunks


def test_an_entry_that_a_job_on_such_a_machine_uses_is_not_replaced(ids):
    def opened(seed):
        (data := dataset(ids.name, window_rows=1, transform="twice", cache_dir="cache", seed=seed)).prepare()
        return data

    in_use = opened(1)
    assert statuses(on_another_machine("b", lambda: opened(2))) == [0]
    assert len(list(Path("cache").glob("*/store"))) == 2 and rows(in_use)


def files_in(folder):
    return {file: file.stat().st_mtime_ns for file in folder.rglob("*") if ".users" not in file.parts}


def test_a_whole_cache_is_only_read_and_a_missing_part_is_built_again(text, tmp_path, capsys):  # noqa: F811
    def read():
        return rows(dataset(text, window_rows=1, cache_dir=str(tmp_path / "cache"), on_broken_record="skip"))

    data = files_in(text)
    whole, everything = read(), files_in(tmp_path)
    assert {"Tokenizing", "Indexing"} <= set(capsys.readouterr().err.split()) and files_in(text) == data
    assert read() == whole and files_in(tmp_path) == everything and not capsys.readouterr().err
    next(tmp_path.glob("cache/*/rows-*/1.bin")).unlink()
    assert read() == whole
    next(tmp_path.glob("cache/*/rows-*/1.bin")).write_bytes(b"")
    with pytest.raises(UserError, match="row index .* is damaged"):
        read()


def test_a_run_from_the_cache_gives_the_warnings_of_tokenizing(tmp_path, caplog):
    record = {"input_ids": [1] * 20, "positions": [1] * 20}
    path = write_jsonl(tmp_path / "a.jsonl", [record])
    stream = dataset(path, order="stream")
    rows(stream)
    expected = stream.data.sources[0].notes
    assert expected.unused
    for _ in range(2):
        (data := dataset(path, window_rows=1, cache_dir="cache")).prepare()
        assert data.data.sources[0].notes == expected
    next(Path("cache").glob("*/store/0.tokens.bin")).write_bytes(b"")
    with pytest.raises(UserError, match="is damaged. Delete cache/"):
        dataset(path, window_rows=1, cache_dir="cache").prepare()


def test_a_folder_or_glob_of_stores_is_one_source(text, tmp_path):  # noqa: F811
    for file in range(5):
        write(text / f"{file}.jsonl", tmp_path / f"stores/web/part-{file * 3}")
    for order in ("stream", "global"):
        whole = rows(dataset(text, order=order, on_broken_record="skip"))
        assert rows(dataset(tmp_path / "stores", order=order)) == whole
        assert rows(dataset(tmp_path / "stores/*/part-*", order=order)) == whole
    first = dataset(tmp_path / "stores", order="global")
    seen = rows(first, 5)
    write(text / "0.jsonl", tmp_path / "stores/newer")
    later = dataset(tmp_path / "stores", order="global")
    later.load_state_dict(first.state_dict())
    assert seen + rows(later) == whole

    write(text / "0.jsonl", tmp_path / "stores/other", tok=HuggingFaceTokenizer("builtin", bos_token="a"))
    with pytest.raises(UserError, match="other were made with different tokenizers"):
        dataset(tmp_path / "stores")
    write(text / "0.jsonl", text / "store")
    with pytest.raises(UserError, match="holds both token stores and other data, such as .*0.jsonl"):
        dataset(text)


def test_a_run_goes_on_from_its_texts_own_store_and_notices_a_cut_file(text, tmp_path):  # noqa: F811
    write(text, tmp_path / "store")
    whole, first = (dataset(text, order="global", on_broken_record="skip") for _ in range(2))
    seen, later = rows(first, 5), dataset(tmp_path / "store", order="global")
    later.load_state_dict(first.state_dict())
    assert seen + rows(later) == rows(whole)
    (tmp_path / "store/0.offsets.bin").write_bytes(b"")
    with pytest.raises(UserError, match="offsets.bin has changed under the run"):
        rows(later)


def test_a_failed_write_names_its_place_and_goes_on(text, tmp_path, monkeypatch):  # noqa: F811
    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    for owner, name, named in [(os, "fsync", "store/store-source.json"), (store, "_append", "store")]:
        with (
            monkeypatch.context() as patch,
            pytest.raises(UserError, match=f"Cannot write .*{named}: No space"),
        ):
            patch.setattr(owner, name, full)
            write(text, tmp_path / "store")
    assert write(text, tmp_path / "store") == write(text, tmp_path / "whole")


def test_a_process_goes_on_if_another_finishes_while_it_makes_the_locks_folder(tmp_path, monkeypatch):
    done = set()

    def losing_the_race(lock, blocking):
        """`mkdir(exist_ok=True)` raises this if the folder that it met is gone by the time it looks again."""
        done.add(0)
        raise FileExistsError(errno.EEXIST, "File exists")

    monkeypatch.setattr(FileLock, "acquire", losing_the_race)
    assert list(sharing.share_out(tmp_path, 1, done.__contains__, pytest.fail)) == [0]
    with pytest.raises(FileExistsError):  # Otherwise something else is in the folder's way.
        list(sharing.share_out(tmp_path, 1, lambda task: False, pytest.fail))


def test_machines_whose_flock_is_their_own_do_not_share_a_dump_folder(tmp_path, monkeypatch):
    monkeypatch.setattr("torchtitan_packing.storage.locks.LEASE_SECONDS", 1.0)
    is_running, may_end = FORK.Event(), FORK.Event()

    def first():
        with locked(tmp_path / ".lock", tmp_path, "choose another"):
            is_running.set()
            may_end.wait(60)
            os.kill(os.getpid(), signal.SIGKILL)

    def later():
        with locked(tmp_path / ".lock", tmp_path, "choose another"):
            pass

    def refused():
        is_running.wait(60)
        try:
            with pytest.raises(UserError, match="Another job .* is using"):
                later()
        finally:
            may_end.set()

    assert statuses(on_another_machine("a", first), on_another_machine("b", refused)) == [-signal.SIGKILL, 0]
    assert statuses(on_another_machine("b", later)) == [0]
