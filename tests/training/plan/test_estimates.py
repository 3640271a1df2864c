"""The steps that the plan gives a stream, against those that its loader then yields."""

import csv
import gzip
import json
import random
from itertools import takewhile
from pathlib import Path

import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet
import pytest

from tests.bucket import s3_server
from tests.training.plan.jobs import SHORT_ROWS, preview, refusal
from torchtitan_packing import HuggingFaceTextDataset, HuggingFaceTokenizer, PackingConfig
from torchtitan_packing.cli.main import main
from torchtitan_packing.data.loader import StepLoader
from torchtitan_packing.data.sources import samples
from torchtitan_packing.data.store import store
from torchtitan_packing.storage import upload
from torchtitan_packing.training.plan import measure

BATCH = 4
WORDS = ["the", "of", "and", "to", "in", "a", "is", "that", "for", "it", "as", "with", "was", "on", "be"]


@pytest.fixture(scope="module")
def server():
    with s3_server() as running:
        yield running


@pytest.fixture
def large(monkeypatch):
    """Makes a megabyte more than can be read."""
    budgets = {"_WHOLE_BYTES": 1, "_PROBE_BYTES": 1 << 11, "_PROBES": 64, "_HEAD_BYTES": 1 << 14, "_HEADS": 8}
    for name, value in (budgets | {"_DEEP_BYTES": 1 << 19}).items():
        monkeypatch.setattr(samples, name, value)


def by_length(count):
    """Records of rising length. The longer a text is, the less of its record is the id."""
    generator = random.Random(0)
    texts = (" ".join(generator.choices(WORDS, k=1 + 28 * n // count)) for n in range(count))
    return [{"id": generator.randbytes(16).hex(), "text": text} for text in texts]


def write(name, records):
    file = Path(name)
    file.parent.mkdir(exist_ok=True)
    if name.endswith(".parquet"):
        pages = {
            "compression": "none",
            "use_dictionary": False,
            "data_page_size": 2048,
            "write_batch_size": 32,
        }
        group = 500 if name.endswith(".groups.parquet") else None
        pa.parquet.write_table(pa.Table.from_pylist(records), file, group, **pages)
    elif name.endswith(".arrow"):
        pa.feather.write_feather(pa.Table.from_pylist(records), file, chunksize=32)
    elif name.endswith(".csv"):
        with file.open("w") as stream:
            csv.writer(stream).writerows([list(records[0]), *(record.values() for record in records)])
    elif name.endswith(".txt"):
        file.write_text("".join(record["text"] + "\n" for record in records))
    else:
        lines = "".join(json.dumps(record) + "\n" for record in records).encode()
        file.write_bytes(gzip.compress(lines, 1) if name.endswith(".gz") else lines)


def flags(location, epochs=1, **packing):
    settings = (f"--packing.{key} {value}" for key, value in packing.items())
    job = f"{SHORT_ROWS} --training.dataset {location} --training.global_batch_size {BATCH}"
    return " ".join([job, f"--training.epochs {epochs}", *settings])


def planned_and_real(location, epochs=1, **packing):
    packing = {"order": "stream", "window_rows": 64} | packing
    tokenizer = HuggingFaceTokenizer("builtin")
    dataset = HuggingFaceTextDataset(
        location, None, tokenizer, 32, epochs=epochs, packing=PackingConfig(**packing)
    )
    loader = StepLoader(dataset, BATCH)
    real = sum(1 for _ in takewhile(lambda step: step.filled_rows, loader))
    loader.close()
    return preview(flags(location, epochs, **packing)).steps, real


@pytest.mark.parametrize("packing", [{}, {"strategy": "none"}, {"max_documents": 2}])
def test_sorted_documents_are_counted_as_they_fill_their_rows(packing):
    write("a.jsonl", by_length(3000))
    planned, real = planned_and_real("a.jsonl", **packing)
    assert planned == pytest.approx(real, 0.05)


@pytest.mark.parametrize(
    ("ending", "sorted_across"),
    [
        *((ending, False) for ending in ["jsonl", "txt", "jsonl.gz", "csv", "parquet", "arrow"]),
        *((ending, True) for ending in ["jsonl", "jsonl.gz", "groups.parquet", "arrow"]),
    ],
)
def test_large_files_are_estimated_from_all_over(large, monkeypatch, ending, sorted_across):
    if ending == "groups.parquet":  # pyarrow looks 16 kB ahead, so a head is longer than that.
        monkeypatch.setattr(samples, "_HEAD_BYTES", 1 << 16)
    records = by_length(8000)
    for number in range(4):
        own = records[2000 * number : 2000 * (number + 1)] if sorted_across else records[number::4]
        write(f"web/{number}.{ending}", own)
    planned, real = planned_and_real("web")
    assert planned == pytest.approx(real, 0.1)


@pytest.mark.parametrize(
    ("ending", "is_large", "epochs"), [("jsonl", False, 1), ("jsonl", True, 1), ("arrow", True, 2)]
)
def test_the_run_is_planned_to_last_as_long_as_its_longest_lane(request, ending, is_large, epochs):
    """The files have one size, and rows hold one document of the first, but several of any other."""
    if is_large:
        request.getfixturevalue("large")
    for number, (count, length) in enumerate([(1200, 17), (1360, 15), (1360, 15), (1360, 15)]):
        write(f"web/{number}.{ending}", [{"input_ids": [100] * (length + 1)}] * count)
    planned, real = planned_and_real("web", epochs, lanes=4)
    assert planned == pytest.approx(real, 0.05)


def test_the_noise_in_the_samples_of_many_lanes_does_not_lengthen_the_plan(large):
    records = random.Random(0).sample(by_length(8000), 8000)
    for number in range(32):
        write(f"web/{number}.jsonl", records[number::32])
    planned, real = planned_and_real("web", lanes=32)
    assert planned == pytest.approx(real, 0.06)


@pytest.mark.parametrize("ending", ["jsonl", "jsonl.gz", "parquet"])
def test_the_estimate_reads_little_of_a_large_file_in_a_bucket(large, server, monkeypatch, ending):
    monkeypatch.setattr(samples, "_PROBES", 8)
    generator = random.Random(0)
    records = [{"text": generator.randbytes(100).hex()} for _ in range(2000)]
    write(f"one.{ending}", records)
    write(f"many.{ending}", records * 20)
    url = f"{server.new_bucket()}/many.{ending}"
    upload(Path(f"many.{ending}"), url)
    server.reset_counts()
    planned = preview(flags(url, order="stream")).steps
    assert server.bytes_sent < Path(f"many.{ending}").stat().st_size / 2
    assert planned == pytest.approx(20 * preview(flags(f"one.{ending}")).steps, 0.1)


def test_an_error_in_a_sample_says_where_its_lines_are_counted_from(large):
    write("a.jsonl", [{"input_ids": [5, 6, 7 if n < 4000 else 10**6]} for n in range(8000)])
    message = refusal(flags("a.jsonl", order="stream"))
    assert "outside the model's vocabulary" in message and "counted from byte" in message


def stored(records, server, monkeypatch):
    monkeypatch.setattr(store, "_CHUNK_TOKENS", 4000)
    write("a.jsonl", records)
    url = f"{server.new_bucket()}/store"
    assert main(["tokenize", "--training.dataset", "a.jsonl", "--output", url]) == 0
    return url


def test_the_steps_of_a_small_store_in_a_bucket_are_exact(server, monkeypatch):
    planned, real = planned_and_real(stored(by_length(1500), server, monkeypatch), epochs=2, lanes=2)
    assert planned == real


def test_a_large_store_in_a_bucket_is_estimated_from_a_few_chunks(large, server, monkeypatch):
    monkeypatch.setattr(measure, "_COUNTED_TOKENS", 1)
    monkeypatch.setattr(samples, "_HEADS", 3)
    url = stored(random.Random(0).sample(by_length(4000), 4000), server, monkeypatch)
    server.reset_counts()
    preview(flags(url))
    fetched = server.bytes_sent
    server.reset_counts()
    planned, real = planned_and_real(url, lanes=1)
    assert planned == pytest.approx(real, 0.03)
    assert fetched < (server.bytes_sent - fetched) * 0.7
