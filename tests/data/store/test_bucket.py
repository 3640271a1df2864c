"""Token stores and Parquet files in a bucket, on a real S3 server."""

import hashlib
import json
import random
from collections import Counter

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.bucket import s3_server
from tests.data.streams import (
    all_targets,
    dataset,
    documents,
    interleaved,
    rows,
    segments,
    targets,
    tokenizer,
    write_files,
    write_jsonl,
)
from tests.released import record_uneven
from torchtitan_packing import UserError, merge_states, register_transform
from torchtitan_packing.cli.checks import check_targets, take_sample
from torchtitan_packing.cli.main import main
from torchtitan_packing.data.open import read_records
from torchtitan_packing.data.store import bucket, store
from torchtitan_packing.storage import filesystem_of

DOCS = documents([3, 9, 1, 4, 8] * 120)


@pytest.fixture(scope="module")
def server():
    with s3_server(retry_seconds=0.5) as running:
        yield running


@pytest.fixture
def upload(server, monkeypatch):
    monkeypatch.setattr(store, "_CHUNK_TOKENS", 300)
    monkeypatch.setattr(store, "_LEAST_PART_BYTES", 1)

    def write(path, url=None, **options):
        url = url or f"{server.new_bucket()}/store"
        bucket.write_bucket_store(dataset(path, **options).data.sources[0], tokenizer(), url, 65_536)
        return url

    return write


def test_every_target_comes_once_through_a_resume_with_few_requests(server, upload, tmp_path):
    url, options = upload(write_files(tmp_path, DOCS, 2)), {"window_rows": 16, "shuffle_files": 4, "lanes": 2}
    server.reset_counts()
    ranks = [dataset(url, rank=rank, ranks=2, **options) for rank in range(2)]
    assert not any(path.endswith(".bin") for _, path in server.requests)
    seen = interleaved([rows(rank, 40) for rank in ranks])
    assert max(targets(seen)) - min(targets(seen)) > DOCS[-1][0] / 3
    seen += rows(dataset(url, state=merge_states(rank.state_dict() for rank in ranks), **options))
    assert sorted(targets(seen)) == all_targets(DOCS) and len(server.requests) < len(DOCS) / 6


@pytest.mark.parametrize("lanes", [2, 3])
def test_short_last_chunks_starve_no_lane(upload, tmp_path, lanes):
    docs = documents([8] * 4 * 37)  # Each file has one chunk and a tenth.
    url = upload(write_files(tmp_path, docs, 4))
    seen = Counter(targets(rows(dataset(url, lanes=lanes, infinite=True, window_rows=4), len(docs))))
    assert len(seen) > 0.95 * 8 * len(docs) and max(seen.values()) <= 2


def test_the_order_of_the_chunks_never_changes(tmp_path, monkeypatch):
    monkeypatch.setattr("fsspec.implementations.memory.MemoryFileSystem.store", {})
    [text] = dataset(record_uneven.write_text(tmp_path)).data.sources
    found = rows(
        dataset(record_uneven.write_store(text, "memory://pinned"), lanes=3, epochs=2, window_rows=2)
    )
    assert sorted(targets(found)) == all_targets(2 * record_uneven.DOCS)
    assert hashlib.sha256(json.dumps(found).encode()).hexdigest()[:16] == "a1683c23f284e917"


@pytest.mark.parametrize(("name", "stage"), [("released/store", 1), ("moved", 1), ("released/store", 2)])
def test_a_released_state_goes_on_in_its_shards_of_several_chunks(tmp_path, monkeypatch, name, stage):
    monkeypatch.setattr("fsspec.implementations.memory.MemoryFileSystem.store", {})
    then = json.loads(record_uneven.FILE.read_text())["store"]
    [text] = dataset(record_uneven.write_text(tmp_path)).data.sources
    url = record_uneven.write_store(text, f"memory://{name}")
    options = record_uneven.SETTINGS | {"stage": stage}
    data = dataset(url, state=then["state"], **options)
    found = rows(data, 30) + rows(dataset(url, state=data.state_dict(), **options))
    assert sorted(then["seen"] + targets(found)) == all_targets(4 * record_uneven.DOCS)


def test_a_folder_of_stores_is_no_glob_and_a_failed_request_loses_no_store(server, upload, tmp_path):
    top = server.new_bucket()
    for number, name in enumerate(["stores[1]/a", "stores[1]/b", "stores1/a"]):
        upload(write_files(tmp_path / name, DOCS[number * 5 : number * 5 + 5], 1), f"{top}/{name}")
    assert sorted(targets(rows(dataset(f"{top}/stores[1]")))) == all_targets(DOCS[:10])
    assert sorted(targets(rows(dataset(f"{top}/stores*/a")))) == all_targets(DOCS[:5] + DOCS[10:15])
    fault = server.fail(lambda call: "/b/" in call.path, how=500, times=2)
    assert sorted(targets(rows(dataset(f"{top}/stores[1]")))) == all_targets(DOCS[:10]) and fault.hits == 2
    server.fail(lambda call: "/b/" in call.path, how=403)
    with pytest.raises(UserError, match="stores.1./b"):
        dataset(f"{top}/stores[1]")
    server.reset_counts()
    with pytest.raises(UserError, match="stores.1./b"):
        upload(tmp_path / "stores1/a", f"{top}/stores[1]/b")
    server.faults.clear()
    assert not any(call.is_write for call in server.log)


def test_labels_and_several_documents_a_record(upload, tmp_path):
    register_transform("twice", lambda record, rng: [record] * rng.randrange(3))
    path = write_jsonl(
        tmp_path / "a.jsonl", [{"input_ids": ids, "labels": [-100, -100, *ids[2:]]} for ids in DOCS[:99]]
    )
    url = upload(path, transform="twice")
    assert sorted(segments(rows(dataset(url)))) == sorted(segments(rows(dataset(path, transform="twice"))))


def test_refusals_and_an_upload_that_goes_on(server, upload, tmp_path):
    url = upload(write_files(tmp_path / "a", DOCS, 2))
    files, path = filesystem_of(url)
    with pytest.raises(UserError, match="a request for each document"):
        dataset(url, order="global")
    with pytest.raises(UserError, match="store of other data"):
        upload(write_files(tmp_path / "b", DOCS, 3), url)
    files.rm([f"{path}/store.json", f"{path}/1.json"])
    with pytest.raises(UserError, match="unfinished"):
        dataset(url)
    server.reset_counts()
    upload(tmp_path / "a", url)
    assert {
        name.rpartition("/")[2].partition(".")[0] for method, name in server.requests if method == "PUT"
    } == {"1", "store"}
    data = bytearray(files.cat_file(f"{path}/1.tokens.bin"))
    data[1000] ^= 1
    files.pipe_file(f"{path}/1.tokens.bin", bytes(data))
    with pytest.raises(UserError, match=r"1\.tokens\.bin, chunk 1 fails its checksum"):
        rows(dataset(url))


def test_tokenize_writes_to_a_bucket_and_nothing_local(server, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert main(["tokenize", "--output", f"{server.url}/stores/a"]) == 0 and not list(tmp_path.iterdir())
    assert sorted(targets(rows(dataset(f"{server.url}/stores", 64)))) == sorted(
        targets(rows(dataset("builtin", 64)))
    )


def test_verify_takes_its_sample_from_a_bucket(upload, tmp_path):
    sample = take_sample(dataset(upload(write_files(tmp_path, DOCS, 1))).data, 500)
    assert "targets in" in check_targets(sample)


def test_a_parquet_file_is_fetched_about_once(server, tmp_path):
    texts = [random.Random(i).randbytes(300).hex() for i in range(6000)]
    pq.write_table(pa.table({"id": range(6000), "text": texts}), tmp_path / "a.parquet", row_group_size=500)
    files, path = filesystem_of(f"{server.url}/a.parquet")
    files.put_file(str(tmp_path / "a.parquet"), path)
    server.reset_counts()
    assert [record["text"] for record in read_records(f"{server.url}/a.parquet")] == texts
    assert server.bytes_sent < 1.2 * (tmp_path / "a.parquet").stat().st_size
