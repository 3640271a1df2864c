import bz2
import csv
import gzip
import io
import json
import lzma
import re

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.data.streams import dataset, rows, segments, through_json, tokenizer, write_jsonl
from torchtitan_packing import UserError
from torchtitan_packing.data.open import read_records
from torchtitan_packing.data.sources import reading

LINES = [
    "2020-01-01",
    "007",
    "NA",
    "null",
    "1e5",
    " padded ",
    'a "quoted", text; with\ttabs',
    "é 中文\u2028\x85x",
] * 3
TEXTS = [*LINES, "two\n\nparagraphs", 'ends with a quote"']


def jsonl(texts, key="text", **options):
    return "".join(json.dumps({"id": i, key: t}, **options) + "\n" for i, t in enumerate(texts)).encode()


def table(texts, header=("id", "text"), **options):
    out = io.StringIO()
    writer = csv.writer(out, lineterminator="\n", **options)
    writer.writerows([header, *([i, text][-len(header) :] for i, text in enumerate(texts))])
    return out.getvalue().encode()


def columnar(write):
    def make(texts):
        sink = pa.BufferOutputStream()
        write(pa.table({"id": range(len(texts)), "text": texts}), sink)
        return sink.getvalue().to_pybytes()

    return make


def arrow(new):
    def write(data, sink):
        with new(sink, data.schema) as writer:
            writer.write_table(data, max_chunksize=4)

    return columnar(write)


def windows(data):
    return b"\xef\xbb\xbf" + data.replace(b"\n", b"\r\n")


def array(texts, **options):
    return json.dumps([{"text": text} for text in texts], ensure_ascii=False, **options).encode()


FORMS = {
    "a.jsonl": lambda t: jsonl(t, ensure_ascii=False),
    "windows.JSONL": lambda t: windows(b"\n" + jsonl(t).replace(b"\n", b"\n \n")),
    "mac.jsonl": lambda t: jsonl(t).replace(b"\n", b"\r")[:-1],
    "case [1].ndjson": lambda t: jsonl(t, "Text"),
    "a.json.gz": lambda t: gzip.compress(jsonl(t)[:99]) + gzip.compress(jsonl(t)[99:]),
    "a.jsonl.zst": lambda t: pa.compress(windows(jsonl(t)), "zstd", asbytes=True),
    "a.jsonl.bz2": lambda t: bz2.compress(jsonl(t)),
    "a.jsonl.xz": lambda t: lzma.compress(jsonl(t)),
    "array.json": array,
    "pretty.json": lambda t: windows(b"\n" + array(t, indent=2) + b"\n"),
    "a.parquet": columnar(lambda data, sink: pq.write_table(data, sink, row_group_size=5)),
    "file.arrow": arrow(pa.ipc.new_file),
    "stream.arrow": arrow(pa.ipc.new_stream),
    "a.csv": table,
    "excel.csv": lambda t: windows(
        b"sep=;\nMy data;\n;\n" + table(t, ("ID", "Text "), delimiter=";") + b";\n\n"
    ),
    "quoted.csv.gz": lambda t: gzip.compress(windows(table(t, ("text",), quoting=csv.QUOTE_ALL))),
    "single.csv": lambda t: table(t, ("text",), delimiter=";"),
    "spaced.csv": lambda t: table(t, quoting=csv.QUOTE_ALL).replace(b'","', b'", "'),
    "a.tsv": lambda t: table(t, delimiter="\t"),
    "tabs.csv": lambda t: table(t, delimiter="\t"),
    "a.txt": lambda t: "\n".join(t).encode(),
    "windows.txt": lambda t: windows(("\n\n".join(t) + "\n\n").encode()),
}


@pytest.mark.parametrize("name", FORMS)
def test_the_same_texts_give_the_same_rows_and_resume(tmp_path, monkeypatch, name):
    monkeypatch.setattr(reading, "_BATCH_RECORDS", 3)
    texts = LINES if name.endswith(".txt") else TEXTS
    clean, path = write_jsonl(tmp_path / "clean/a.jsonl", [{"text": t} for t in texts]), tmp_path / name
    path.write_bytes(FORMS[name](texts))
    assert [
        tokenizer().decode(ids)
        for ids, _ in segments(rows(dataset(path, 99, strategy="none", shuffle=False)))
    ] == texts
    expected = rows(dataset(clean, 24, window_rows=4, lanes=2))
    for stop in (0, 9, len(expected) - 2):
        data, other = (dataset(path, 24, window_rows=4, lanes=2) for _ in range(2))
        seen = rows(data, stop)
        other.load_state_dict(through_json(data.state_dict()))
        assert seen + rows(other) == expected


def texts_of(path, **options):
    return [record["text"] for record in read_records(path, **options)]


def test_a_json_array_larger_than_its_buffer(tmp_path):
    texts = [f'{i} é"\\' * (i % 7 * 9000) for i in range(30)]
    (tmp_path / "a.json").write_bytes(
        json.dumps([{"n": 1.5e10, "ok": True, "text": t} for t in texts]).encode()
    )
    assert texts_of(tmp_path / "a.json") == texts


def test_units_of_plain_text(tmp_path):
    path = tmp_path / "book.md"
    path.write_bytes(windows(b"\none\ntwo\n\n\nthree\n"))
    assert texts_of(path, format="text", text_unit="paragraph") == ["one\ntwo", "three"]
    assert texts_of(path, format="text", text_unit="file") == ["one\ntwo\n\n\nthree"]
    with pytest.raises(UserError, match="does not tell its format. Set data.format"):
        texts_of(path)


def test_quotes_that_are_text(tmp_path):
    path = tmp_path / "a.tsv"
    path.write_text('id\ttext\n1\t"Go" she said\n2\tnext\n')
    with pytest.raises(UserError, match="line 2: the quotes do not pair up.*data.csv_quotes"):
        texts_of(path, on_broken_record="skip")
    assert texts_of(path, csv_quotes=False) == ['"Go" she said', "next"]


BROKEN = {
    b'{"text": "cut': "not valid JSON",
    b'{"text": "caf\xe9"}': "not UTF-8",
    b'{"text": "\\ud800"}': "half a surrogate pair",
    b'{"text": 5}': "text is int, not a string",
    b'{"body": "x"}': "no column .*'text'; its columns are 'body'.*data.text_column",
    b'["x"]': "must be an object",
    b'{"input_ids": [1, 2.5]}': "not all 32-bit integers",
    b'{"input_ids": [1, -2]}': "negative token id",
    b'{"input_ids": [1, 2], "labels": [1]}': "2 input_ids and 1 labels",
    b'{"input_ids": [1, 2, 3, 4], "seq_lengths": [2, 2]}': "a packed row",
    b'{"text": "x", "a": ' + b"[" * 101 + b"]" * 101 + b"}": "nested deeper than the limit of 100",
    b'{"text": "x", "a": ' + b"[" * 100_000: "nested deeper than the limit of 100",
}


@pytest.mark.parametrize("line", BROKEN, ids=list(BROKEN.values()))
def test_a_broken_record_names_its_line_or_is_counted(tmp_path, caplog, line):
    path = tmp_path / "a.jsonl"
    path.write_bytes(b'{"text": "a"}\n\n' + line + b'\n{"text": "b"}\n')
    with pytest.raises(UserError, match=rf"a\.jsonl, line 3: .*{BROKEN[line]}.*on_broken_record"):
        rows(dataset(path))
    data = dataset(path, on_broken_record="skip")
    assert [tokenizer().decode(ids) for ids, _ in segments(rows(data))] == ["a", "b"]
    assert data.counts()[0].broken == 1 and "line 3" in caplog.text


DAMAGED = {
    "a.jsonl.gz": (gzip.compress(jsonl(TEXTS))[:-20], "cut short"),
    "a.jsonl.zst": (pa.compress(jsonl(TEXTS), "zstd", asbytes=True)[:-20], "cut short"),
    "a.parquet": (FORMS["a.parquet"](TEXTS)[:-20], "cut short"),
    "a.arrow": (FORMS["stream.arrow"](TEXTS)[:-30], "cut short"),
    "a.json": (array(TEXTS, indent=1)[:-1], "line 80: the JSON array is broken or cut short"),
    "two.json": (array(TEXTS) * 2, "more follows the end"),
    "a.csv": (b"id,text\n1,a\n2,b,c\n", "line 3: it has 3 fields, and the header has 2"),
    "b.csv": (b"id,body\n1,a\n", "no header names a column.*'id,body'.*data.text_column"),
    "typed.csv": (b"id,type,body\n1,text,a\n2,code,b\n", "no header names a column.*'id,type,body'"),
    "c.csv": (b"text,text\na,b\n", "names a column twice"),
    "d.csv": ("text\nb\n".encode("utf-16"), "is UTF-16; save it as UTF-8"),
    "a.txt": (b"a\ncaf\xe9\n", "line 2: it is not UTF-8"),
}


@pytest.mark.parametrize("name", DAMAGED)
def test_a_damaged_file_is_named(tmp_path, name):
    (tmp_path / name).write_bytes(DAMAGED[name][0])
    with pytest.raises(UserError, match=f"{re.escape(name)}.*{DAMAGED[name][1]}"):
        rows(dataset(tmp_path / name))


@pytest.mark.parametrize("name", ["a.json.gz", "array.json", "a.csv", "a.txt", "a.parquet", "file.arrow"])
def test_the_limit_on_a_record_can_be_raised(tmp_path, name):
    texts = ["a", "b" * 2_500_000]
    (tmp_path / name).write_bytes(FORMS[name](texts))
    with pytest.raises(UserError, match="larger than the limit of 1 MiB.*data.max_record_mb"):
        texts_of(tmp_path / name, max_record_mb=1, on_broken_record="skip")
    assert texts_of(tmp_path / name, max_record_mb=3) == texts


def test_named_columns_rule_out_the_others(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [{"text": "no", "input_ids": [1, 2], "Body": "yes"}])
    [(ids, _)] = segments(rows(dataset(path, text_column="body")))
    assert tokenizer().decode(ids) == "yes"


def test_token_ids_in_a_csv_cell(tmp_path):
    (tmp_path / "a.csv").write_text('input_ids\n"[5, 6, 7]"\n')
    assert segments(rows(dataset(tmp_path / "a.csv"))) == [([5, 6], [6, 7])]


def test_the_limit_holds_for_an_array_item_that_fits_the_buffer(tmp_path):
    (tmp_path / "a.json").write_bytes(array(["b" * 1_100_000]))
    with pytest.raises(UserError, match="larger than the limit of 1 MiB"):
        texts_of(tmp_path / "a.json", max_record_mb=1)


@pytest.mark.parametrize("kind", [pa.string_view(), pa.dictionary(pa.int32(), pa.string())], ids=str)
def test_arrow_rows_that_share_buffers_are_measured_alone(tmp_path, kind):
    def read(texts):
        data = pa.table({"text": pa.array(texts, kind)})
        with pa.ipc.new_file(tmp_path / "a.arrow", data.schema) as writer:
            writer.write_table(data)
        return texts_of(tmp_path / "a.arrow", max_record_mb=1)

    texts = [letter * 400_000 for letter in "abc"]
    assert read(texts) == texts
    with pytest.raises(UserError, match="record 4: the record is larger"):
        read([*texts, "d" * 1_100_000])


def test_a_huge_parquet_record_is_refused_unread(tmp_path, monkeypatch):
    def exhausted(*args, **kwargs):
        raise pa.ArrowMemoryError("malloc failed")

    pq.write_table(pa.table({"text": ["a" * 2**22]}), tmp_path / "a.parquet", compression="zstd")
    monkeypatch.setattr(pq.ParquetFile, "iter_batches", exhausted)
    with pytest.raises(UserError, match="among records 1 to 1: the record is larger"):
        texts_of(tmp_path / "a.parquet", max_record_mb=1)
    with pytest.raises(UserError, match="a.parquet unpacks to more than fits in memory"):
        texts_of(tmp_path / "a.parquet")
