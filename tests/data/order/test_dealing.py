"""Which records each lane reads in an epoch, and in which order."""

import csv
import gzip
import hashlib
import json
import random
from collections import Counter
from pathlib import Path

import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest

from tests.data.order.test_resume import resumed
from tests.data.streams import (
    all_targets,
    dataset,
    documents,
    interleaved,
    rows,
    streamed,
    targets,
    write_files,
    write_ids,
)
from tests.released import record_uneven
from torchtitan_packing import UserError
from torchtitan_packing.data.sources import amounts, source


def write_sizes(folder, counts, length=8):
    """Files with these numbers of documents. Every id has five digits, so that bytes stand for tokens."""
    docs = documents([length] * sum(counts), first=10_000)
    for number, count in enumerate(counts):
        first = sum(counts[:number])
        write_ids(folder / f"{number}.jsonl", docs[first : first + count])
    return docs


def write_deceptive_sizes(folder):
    """Two files of one size. The first is mostly blanks, so that its lane ends early."""
    docs = documents([8] * 16, first=10_000)
    size = write_ids(folder / "1.jsonl", docs[4:]).stat().st_size
    (folder / "0.jsonl").write_text(write_ids(folder / "0.jsonl", docs[:4]).read_text().ljust(size))
    return docs


def rows_of_lanes(found, lanes):
    return [sum(bool(targets([row])) for row in found[lane::lanes]) for lane in range(lanes)]


@pytest.mark.parametrize("lanes", [1, 2, 3, 7, 32])
def test_every_document_gets_its_share_from_files_of_very_uneven_size(tmp_path, lanes):
    rng = random.Random(lanes)
    docs = write_sizes(tmp_path, [160, *(int(2 ** rng.uniform(0, 6)) for _ in range(rng.randint(1, 12)))])
    seen = Counter(targets(rows(streamed(tmp_path, lanes=lanes, infinite=True), 20 * len(docs))))
    assert all(18 <= seen[ids[1]] <= 22 for ids in docs)


@pytest.mark.parametrize("shuffle", [True, False])
@pytest.mark.parametrize("lanes", [2, 7])
def test_lanes_end_together_whatever_the_files_are_packed_with(tmp_path, lanes, shuffle):
    docs = write_sizes(tmp_path, [500, 3, 200, 0, 300, 40, 357])
    for name in "0", "5":
        plain = tmp_path / f"{name}.jsonl"
        plain.with_suffix(".jsonl.gz").write_bytes(gzip.compress(plain.read_bytes()))
        plain.unlink()
    found = rows(streamed(tmp_path, lanes=lanes, shuffle=shuffle))
    assert sorted(targets(found)) == all_targets(docs)
    assert rows_of_lanes(found, lanes) == pytest.approx([len(docs) / lanes] * lanes, rel=0.05)


def test_large_files_are_judged_by_samples(tmp_path):
    rng, counts = random.Random(0), [20_000, 4_000, *[30] * 40]
    texts = [
        "".join(json.dumps({"text": rng.randbytes(rng.randrange(20, 60)).hex()}) + "\n" for _ in range(count))
        for count in counts
    ]
    (tmp_path / "0.jsonl.gz").write_bytes(gzip.compress(texts[0].encode(), 1))
    for number, text in enumerate(texts[1:], 1):
        (tmp_path / f"{number}.jsonl").write_text(text)
    deal = streamed(tmp_path).state_dict()["fingerprint"][0]["sources"][0]["deal"]
    assert deal["sizes"] == pytest.approx(list(map(len, texts)), rel=0.05)
    assert deal["records"] == pytest.approx(counts, rel=0.2)


def test_parquet_files_are_dealt_by_what_they_hold(tmp_path):
    for number, (count, packing) in enumerate([(900, "zstd"), (300, "none"), (200, "gzip")]):
        texts = [f"{n:04} barge" for n in range(count)]
        pq.write_table(pa.table({"text": texts}), tmp_path / f"{number}.parquet", compression=packing)
    found = rows(streamed(tmp_path, 32, lanes=2, strategy="none"))
    assert rows_of_lanes(found, 2) == pytest.approx([700, 700], rel=0.05)


def write_table(file, texts, compression="uncompressed", **other_columns):
    table = pa.table({"text": texts} | other_columns)
    if file.suffix == ".parquet":
        pq.write_table(table, file)
    elif file.suffix == ".arrow":
        pa.feather.write_feather(table, file, compression, chunksize=20)
    elif file.suffix == ".csv":
        with file.open("w") as stream:
            csv.writer(stream).writerows([["text"], *zip(texts)])
    elif file.suffix == ".txt":
        file.write_text("\n\n".join(texts))
    else:
        array = json.dumps(table.to_pylist()).encode()
        file.write_bytes(gzip.compress(array) if file.suffix == ".gz" else array)


@pytest.mark.parametrize("ending", ["arrow", "parquet"])
def test_tables_are_dealt_by_the_unpacked_columns_that_are_read(tmp_path, ending):
    texts = [f"{n:04} barge" * 4 for n in range(400)]
    write_table(tmp_path / f"0.{ending}", texts, "zstd")
    write_table(tmp_path / f"1.{ending}", texts[:200], page=[text * 10 for text in texts[:200]])
    found = rows(streamed(tmp_path, 64, lanes=2, strategy="none"))
    assert rows_of_lanes(found, 2) == pytest.approx([300, 300], rel=0.05)


@pytest.mark.parametrize("is_large", [False, True])
@pytest.mark.parametrize("ending", ["arrow", "csv", "json", "json.gz", "txt"])
def test_files_end_together_where_a_record_is_not_a_line(tmp_path, monkeypatch, ending, is_large):
    if is_large:
        monkeypatch.setattr(amounts, "_PACKED_BYTES" if ending == "arrow" else "_WINDOW_BYTES", 500)
    write_table(tmp_path / f"0.{ending}", ["7\n" * 20 + "7"] * 100)
    write_table(tmp_path / f"1.{ending}", ["barge " * 3] * 300)
    options = {"text_unit": "paragraph"} if ending == "txt" else {}
    found = rows(streamed(tmp_path, 64, strategy="none", window_rows=2, **options))
    is_long = [len(targets([row])) > 40 for row in found]
    assert [sum(is_long[at : at + 100]) for at in range(0, 400, 100)] == pytest.approx([25] * 4, abs=8)


def test_arrow_batches_that_are_too_large_for_a_sample_are_dealt_by_their_bytes(tmp_path, monkeypatch):
    monkeypatch.setattr(amounts, "_MOST_UNPACKED_BYTES", 800)
    for number, count in enumerate([400, 200]):
        write_table(tmp_path / f"{number}.arrow", ["barge " * 8] * count)
    found = rows(streamed(tmp_path, 64, lanes=2, strategy="none"))
    assert rows_of_lanes(found, 2) == pytest.approx([300, 300], rel=0.05)


@pytest.mark.parametrize(("counts", "most"), [([20] * 16, 0), ([20] * 17, 0.5), ([100] + [5] * 60, 0.5)])
def test_few_records_are_read_by_several_lanes(tmp_path, monkeypatch, counts, most):
    docs, read = write_sizes(tmp_path, counts), source._READERS["json"]

    def records_read(lanes):
        data, opened = streamed(tmp_path, lanes=lanes), []
        monkeypatch.setitem(
            source._READERS, "json", lambda file, *more: opened.append(file) or read(file, *more)
        )
        rows(data, lanes)  # A lane's first block is all of its epoch.
        return sum(counts[int(Path(file.name).stem)] for file in opened)

    assert records_read(8) - records_read(1) <= most * len(docs)


@pytest.mark.parametrize(
    ("order", "lanes", "length"), [("stream", 1, 1), ("stream", 1, 6), ("stream", 4, 1), ("global", 1, 6)]
)
def test_one_large_topic_and_eleven_small_ones_stay_mixed_to_the_end(tmp_path, order, lanes, length):
    write_ids(tmp_path / "0.jsonl", [[10] * (32 * length + 1)] * (660 // length))
    for topic in range(11, 22):
        write_ids(tmp_path / f"{topic}.jsonl", [[topic] * 33] * 60)
    seen = targets(rows(dataset(tmp_path, 32, order=order, lanes=lanes, window_rows=8)))
    for tenth in range(10):
        part = seen[len(seen) * tenth // 10 : len(seen) * (tenth + 1) // 10]
        assert part.count(10) / len(part) == pytest.approx(0.5, abs=0.1)


def test_the_deal_is_new_in_each_epoch_and_never_changes(tmp_path):
    docs = write_sizes(tmp_path, [70, 1, 9, 30, 12, 12, 5, 41])
    data = streamed(tmp_path, lanes=3, epochs=2, shuffle_files=2, window_rows=4, seed=1)
    found = rows(data)
    assert sorted(targets(found)) == all_targets(2 * docs)
    assert len(set(targets(found[::3]))) > 1.3 * 8 * len(docs) / 3
    assert hashlib.sha256(json.dumps(found).encode()).hexdigest()[:16] == "90f0628a72039e5f"


def test_the_place_of_a_lane_does_not_grow_with_the_files(tmp_path):
    docs = write_sizes(tmp_path, [1] * 600)
    data = streamed(tmp_path, window_rows=4)
    seen, state = rows(data, 300), data.state_dict()
    assert len(json.dumps(state["lanes"])) < 1500
    assert sorted(targets(seen + rows(resumed(state, tmp_path, window_rows=4)))) == all_targets(docs)


@pytest.mark.parametrize("stage", [1, 2])
@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("stop", [2, 8, 12])
@pytest.mark.parametrize("file", [0, 1])
def test_a_file_that_grew_is_trained_on_whole_or_refused(tmp_path, caplog, file, stop, ranks, stage):
    old = write_deceptive_sizes(tmp_path)
    options = {"lanes": 2, "window_rows": 1}
    before = [streamed(tmp_path, rank=rank, ranks=ranks, **options) for rank in range(ranks)]
    seen = interleaved([rows(data, stop // ranks) for data in before])
    new = documents([8] * 5, 30_000)
    with (tmp_path / f"{file}.jsonl").open("a") as stream:
        stream.writelines(json.dumps({"input_ids": ids}) + "\n" for ids in new)
    try:
        later = rows(resumed(before[0].state_dict(), tmp_path, stage=stage, **options))
    except UserError as error:
        assert "with other content" in str(error) and (stop > 2 or ranks > 1)
        return
    is_begun_again = "comes again" in caplog.text
    assert sorted(targets(later if is_begun_again else seen + later)) == all_targets(old + new)


def test_new_files_join_every_lane_when_the_lanes_are_in_different_epochs(tmp_path):
    old = write_deceptive_sizes(tmp_path)
    options = {"lanes": 2, "window_rows": 1, "epochs": 3}
    data = streamed(tmp_path, **options)
    seen, state = rows(data, 14), data.state_dict()
    assert len({lane["feeds"][0]["next_epoch"] for lane in state["lanes"]}) == 2
    write_files(tmp_path / "new", new := documents([8] * 10, 30_000), 2)
    seen += rows(resumed(state, tmp_path, stage=2, **options))
    assert sorted(targets(seen)) == all_targets(3 * (old + new))


@pytest.mark.parametrize("stage", [1, 2])
def test_a_released_state_ends_its_begun_epochs_as_they_were_dealt(tmp_path, stage):
    then = json.loads(record_uneven.FILE.read_text())["text"]
    options = record_uneven.SETTINGS | {"stage": stage}
    data = resumed(then["state"], record_uneven.write_text(tmp_path), **options)
    found = rows(data, 30) + rows(resumed(data.state_dict(), tmp_path, **options))
    assert sorted(then["seen"] + targets(found)) == all_targets(4 * record_uneven.DOCS)
    first, second = rows_of_lanes(found, 2)
    assert first - second < 100  # Only the first two epochs are uneven.


def test_a_released_state_that_lacks_a_lane_keeps_its_deal(tmp_path):
    """Such a state is one rank's, and the other lane may be in any epoch."""
    then = json.loads(record_uneven.FILE.read_text())["text"]
    then["state"]["lanes"][1] = {"lane": 1, "feeds": [{}]}
    found = rows(resumed(then["state"], record_uneven.write_text(tmp_path), **record_uneven.SETTINGS))
    assert sorted(then["seen"] + targets(found)) == all_targets(4 * record_uneven.DOCS)
    first, second = rows_of_lanes(found, 2)
    assert first - second > 120
