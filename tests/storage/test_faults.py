"""What users get from a bucket that fails, or whose objects change, or whose names look like globs."""

import gzip
import json
import random
import time
from contextlib import suppress
from pathlib import Path

import fsspec
import pytest
from fsspec.implementations.memory import MemoryFileSystem

from tests.bucket import s3_server
from tests.data.server import Files, serve
from tests.data.streams import dataset, rows, streamed, tokenizer
from torchtitan_packing import HuggingFaceTokenizer, SourceConfig, UserError, storage
from torchtitan_packing.data.open import open_source
from torchtitan_packing.storage import as_path, names_in, new_folder


@pytest.fixture(scope="module")
def server():
    with s3_server(retry_seconds=0.1) as server:
        yield server


@pytest.fixture
def s3(server):
    server.faults.clear()
    server.url = server.new_bucket()
    server.reset_counts()
    return server


def put(url, content):
    filesystem, path = fsspec.url_to_fs(url)
    filesystem.pipe_file(path, content)


def records(*ids):
    return b"".join(json.dumps({"input_ids": [number] * 4}).encode() + b"\n" for number in ids)


def first_ids(location):
    return sorted(inputs[0] for inputs, _, _ in rows(dataset(location, strategy="none")))


# Listings


@pytest.mark.parametrize("status", [403, 500])
@pytest.mark.parametrize("pattern", ["*/*.jsonl", "[ab]/part.jsonl", "*/**/*.jsonl", "b"])
def test_a_failed_listing_is_repeated_and_then_an_error(s3, status, pattern):
    put(f"{s3.url}/data/a/part.jsonl", records(10))
    put(f"{s3.url}/data/b/part.jsonl", records(11))
    put(f"{s3.url}/data/a", b"")  # as some tools mark a folder
    expected = [11] if pattern == "b" else [10, 11]

    def asks_about_b(call):
        return "/data/b" in call.path and (call.is_listing or call.method == "HEAD")

    s3.fail(asks_about_b, status, times=2)
    assert first_ids(f"{s3.url}/data/{pattern}") == expected
    fault = s3.fail(asks_about_b, status)
    with pytest.raises(UserError, match="Cannot .*data/b"):
        open_source(SourceConfig(dataset=f"{s3.url}/data/{pattern}"))
    assert fault.hits >= 3


def test_a_tokenizer_does_not_lose_the_subfolder_whose_listing_fails(s3):
    for file in tokenizer().folder.iterdir():
        put(f"{s3.url}/tok/{file.name}", file.read_bytes())
    put(f"{s3.url}/tok/additional_chat_templates/tools.jinja", b"tools")
    fault = s3.fail(lambda call: call.is_listing and "additional" in call.path, times=2)
    s3.fail(lambda call: call.method == "GET" and call.path.endswith("tokenizer.json"), times=2)
    folder = HuggingFaceTokenizer(f"{s3.url}/tok").folder
    assert (folder / "additional_chat_templates/tools.jinja").read_text() == "tools" and fault.hits == 2


def test_a_long_listing_repeats_only_the_page_that_fails(s3, monkeypatch):
    monkeypatch.setenv("MOTO_S3_DEFAULT_MAX_KEYS", "2")
    for number in range(5):
        put(f"{s3.url}/data/{number}.jsonl", records(10 + number))
    fsspec.filesystem("s3").call_s3(
        "put_object", Bucket=s3.url[5:], Key="data/"
    )  # as a console marks a folder
    s3.reset_counts()
    fault = s3.fail(lambda call: "continuation-token" in call.query, times=2)
    assert list(storage.files_under(f"{s3.url}/data")) == [f"{number}.jsonl" for number in range(5)]
    assert fault.hits == 2 and len(s3.log) == 3 + 2
    storage.remove(as_path(f"{s3.url}/data"))
    assert not names_in(s3.url)


def test_a_glob_needs_only_the_right_to_list_its_own_prefix(s3):
    """Under such a policy, S3 denies a HEAD of a missing key."""
    put(f"{s3.url}/mine/a.jsonl", records(10))
    s3.fail(lambda call: "/mine/" not in call.path or (call.method == "HEAD" and "*" in call.path), 403)
    assert first_ids(f"{s3.url}/mine/*.jsonl") == first_ids(f"{s3.url}/mine") == [10]


def test_a_tokenizer_is_read_over_http():
    with serve({"/t/tokenizer.json": (content := tokenizer().file.read_bytes())}) as server:
        server.faults += [None, 500]
        assert storage.downloaded(f"{server.url}/t/tokenizer.json").read_bytes() == content


# Objects that change


class Gcs(MemoryFileSystem):
    """Stands in for gcsfs. GCS lists a gzip-encoded object's stored size, and sends it whole and unpacked."""

    protocol = "standin"
    store = {}
    pseudo_dirs = [""]

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(str(path).removeprefix("standin://"))

    def _is_encoded(self, path):
        return path in self.store and self.store[path].getvalue().startswith(b"\x1f\x8b")

    def _described(self, info):
        return info | {"contentEncoding": "gzip"} if self._is_encoded(info["name"]) else info

    def info(self, path, **options):
        return self._described(super().info(path, **options))

    def ls(self, path, detail=True, **options):
        entries = super().ls(path, detail, **options)
        return list(map(self._described, entries)) if detail else entries

    def cat_file(self, path, start=None, end=None, **options):
        if self._is_encoded(self._strip_protocol(path)):
            return gzip.decompress(super().cat_file(path))
        return super().cat_file(path, start, end)

    def get_file(self, path, local, **options):
        Path(local).write_bytes(self.cat_file(path))


@pytest.fixture
def gcs():
    fsspec.register_implementation("standin", Gcs, clobber=True)
    Gcs.store.clear()
    return "standin:///bucket"


class Tagged(Files):
    def send_file(self, body, **headers):
        super().send_file(body, ETag=f'"{hash(body)}"')


@pytest.fixture(params=["s3", "gcs", "http"])
def place(request):
    """The URL of a file, a function that replaces the file, and one that breaks the next download."""
    if request.param == "http":
        with serve({}, Tagged) as server:
            url = f"{server.url}/a.jsonl"
            yield (
                url,
                lambda body: server.files.update({"/a.jsonl": body}),
                lambda: server.faults.append("drop"),
            )
    else:
        store = request.getfixturevalue(request.param)
        url = f"{getattr(store, 'url', store)}/a.jsonl"
        yield url, lambda body: put(url, body), lambda: None


@pytest.mark.parametrize("bytes_read", [0, 100_000])
def test_an_object_that_is_replaced_is_refused_even_with_the_same_size_and_ends(place, bytes_read):
    url, replace, drop = place
    old, new = (records(*[10] * 3000, *[middle] * 20_000, *[10] * 3000) for middle in (11, 12))
    replace(old)
    file = open_source(SourceConfig(dataset=url)).shards[0].file
    drop()
    with file.open() as stream:
        assert stream.read(bytes_read) == old[:bytes_read]
        replace(new)
        with pytest.raises(UserError, match=r"a\.jsonl has changed under the run"):
            stream.read()


def test_a_server_without_tags_is_checked_again_after_a_dropped_connection():
    old, new = (records(*[number] * 20_000) for number in (10, 11))
    with serve({"/a.jsonl": old}) as server:
        file = open_source(SourceConfig(dataset=f"{server.url}/a.jsonl")).shards[0].file
        server.faults.append("drop")
        with file.open() as stream:
            stream.read(100)
            server.files["/a.jsonl"] = new
            with pytest.raises(UserError, match="has changed under the run"):
                stream.read()


def test_an_object_that_is_written_again_with_the_same_bytes_is_read_on(gcs):
    put(url := f"{gcs}/a.jsonl", body := records(*range(10, 500)))
    with open_source(SourceConfig(dataset=url)).shards[0].file.open_raw() as stream:
        start = stream.raw.read(100)
        put(url, body)
        assert start + stream.read() == body


def test_data_that_gcs_unpacks_on_the_way_is_refused_at_the_start_and_a_tokenizer_is_read_whole(gcs):
    ids = random.Random(0).choices(range(10, 1000), k=400)
    for number in range(40):
        put(f"{gcs}/data/{number}.jsonl", gzip.compress(records(*ids)) if number == 37 else records(10))
    for location in ["data", "data/*.jsonl", "data/37.jsonl"]:
        with pytest.raises(UserError, match=r"37\.jsonl .*Content-Encoding"):
            streamed(f"{gcs}/{location}")
    assert first_ids(f"{gcs}/data/1?.jsonl") == [10] * 10
    for file in tokenizer().folder.iterdir():
        put(f"{gcs}/tok/{file.name}", gzip.compress(file.read_bytes()))
    assert HuggingFaceTokenizer(f"{gcs}/tok").identity == tokenizer().identity


# Names that look like globs


def export(url, text):
    with new_folder(url, last=("config.json",)) as folder:
        for name in ("config.json", "weights[0].bin"):
            (folder / name).write_text(text)


def contents(url):
    return {name: (as_path(url) / name).read_text() for name in names_in(as_path(url))}


@pytest.mark.parametrize("name", ["model[1]", "model?", "mod*"])
def test_a_folder_whose_name_looks_like_a_glob_is_that_folder(s3, name):
    export(f"{s3.url}/model1", "other")
    export(f"{s3.url}/{name}", "own")
    assert contents(f"{s3.url}/{name}") == {"config.json": "own", "weights[0].bin": "own"}
    storage.move(as_path(f"{s3.url}/{name}"), as_path(f"{s3.url}/old/{name}"))
    assert storage.downloaded(f"{s3.url}/old/{name}", "*.bin").joinpath("weights[0].bin").read_text() == "own"
    storage.remove(as_path(f"{s3.url}/old/{name}"))
    assert names_in(as_path(s3.url)) == {"model1"}
    assert contents(f"{s3.url}/model1") == {"config.json": "other", "weights[0].bin": "other"}


def test_a_local_folder_whose_name_looks_like_a_glob_is_deleted_alone():
    export("run1", "other")
    export("run[1]", "own")
    storage.remove(Path("run[1]"))
    assert names_in(Path()) == {"run1"}


def test_data_whose_name_looks_like_a_glob_is_that_data(s3):
    for name, number in {"v1/a.jsonl": 10, "v[1]/a.jsonl": 11, "v[1]/b[2].jsonl": 12}.items():
        put(f"{s3.url}/{name}", records(number))
    assert first_ids(f"{s3.url}/v[1]") == [11, 12] and first_ids(f"{s3.url}/v[1]/b[2].jsonl") == [12]
    assert first_ids(f"{s3.url}/v[0-9]/a.jsonl") == [10]


# Exports that overlap


@pytest.fixture
def short_lease(monkeypatch):
    monkeypatch.setattr("torchtitan_packing.storage.locks.LEASE_SECONDS", 1.0)


def test_of_two_exports_to_one_url_the_later_is_refused(s3, short_lease):
    with new_folder(f"{s3.url}/hf", last=("config.json",)) as folder:
        (folder / "config.json").write_text("first")
        with pytest.raises(UserError, match="Another job .* is using .*/hf"):
            export(f"{s3.url}/hf", "second")
    assert contents(f"{s3.url}/hf") == {"config.json": "first"} and names_in(as_path(s3.url)) == {"hf"}


@pytest.mark.parametrize("cut_off_at", ["config.json", "the end"])
def test_what_a_killed_export_left_is_replaced_unless_it_is_complete(s3, short_lease, cut_off_at):
    def is_cut_off(call):
        return fault.hits or call.path.endswith(cut_off_at) or call.method == "DELETE"

    fault = s3.fail(is_cut_off)
    with suppress(UserError):
        export(f"{s3.url}/hf", "first")
    assert fault.hits
    s3.faults.clear()
    if cut_off_at == "the end":
        with pytest.raises(UserError, match="already exists"):
            export(f"{s3.url}/hf", "second")
    else:
        put(f"{s3.url}/hf/left over", b"first")
        export(f"{s3.url}/hf", "second")
    text = "first" if cut_off_at == "the end" else "second"
    assert contents(f"{s3.url}/hf") == {"config.json": text, "weights[0].bin": text}


def test_an_export_that_was_taken_for_dead_leaves_its_successor_alone(s3, short_lease):
    with (
        pytest.raises(UserError, match="Another job|already exists"),
        new_folder(f"{s3.url}/hf", ("config.json",)) as folder,
    ):
        (folder / "config.json").write_text("first")
        put(f"{s3.url}/hf/config.json", b"second")
        put(f"{s3.url}/hf.unfinished", b"a successor")
    assert contents(f"{s3.url}/hf") == {"config.json": "second"}


# Writes


@pytest.mark.parametrize("megabytes", [0, 12])
def test_a_new_file_outlasts_failures_and_lost_replies_and_has_equal_parts(s3, monkeypatch, megabytes):
    monkeypatch.setattr("torchtitan_packing.storage.writing.PART_BYTES", 5 << 20)
    file = as_path(s3.url) / "shard"
    pieces = [random.Random(size).randbytes(size * megabytes + 1) for size in (600_000, 100, 448_000)]
    s3.fail(lambda call: call.method == "PUT", times=3)
    lost = s3.fail(lambda call: "If-None-Match" in call.headers, "lost", times=1)
    with storage.create(file) as stream:
        for piece in pieces:
            stream.write(piece)
    assert lost.hits and file.read_bytes() == b"".join(pieces)
    parts = {call.query["partNumber"]: call.size for call in s3.log if "partNumber" in call.query}
    assert [size for _, size in sorted(parts.items())][:-1] == [5 << 20] * (megabytes // 5)
    with pytest.raises(FileExistsError), storage.create(file) as stream:
        stream.write(b"".join(reversed(pieces)))
    assert file.read_bytes() == b"".join(pieces)


def test_a_large_file_in_another_cloud_is_created_once(gcs, monkeypatch):
    monkeypatch.setattr("torchtitan_packing.storage.writing.PART_BYTES", 4)
    file = as_path(f"{gcs}/shard")
    with storage.create(file) as stream:
        stream.write(b"0123456789")
    with pytest.raises(FileExistsError), storage.create(file) as stream:
        stream.write(b"9876543210")
    assert file.read_bytes() == b"0123456789"


def test_a_request_outlasts_an_outage_of_two_minutes_unless_it_can_be_left_for_later(s3, monkeypatch):
    waited = []
    monkeypatch.delenv("TORCHTITAN_PACKING_RETRY_SECONDS")
    monkeypatch.setattr(storage.retries, "_sleep", lambda wait: waited.append(wait) or True)
    file = as_path(s3.url) / "a"
    for action in [lambda: file.write_text("a"), file.read_text, file.exists, lambda: names_in(file.parent)]:
        waited.clear()
        s3.fail(lambda call: sum(waited) < 120)
        assert action() in (None, "a", True, {"a"}) and sum(waited) >= 120
    waited.clear()
    with pytest.raises(storage.StorageError, match="Cannot read s3://.*/a"), storage.briefly():
        file.exists()
    assert sum(waited) < 2


def test_missing_credentials_and_a_missing_bucket_fail_quickly(s3, monkeypatch):
    from s3fs import S3FileSystem

    monkeypatch.delenv("TORCHTITAN_PACKING_RETRY_SECONDS")
    started = time.monotonic()
    with pytest.raises(UserError, match="s3://typo/a.*bucket does not exist"):
        dataset("s3://typo/a")
    with monkeypatch.context() as patch:
        patch.delenv("AWS_ACCESS_KEY_ID")
        patch.delenv("AWS_SECRET_ACCESS_KEY")
        S3FileSystem.clear_instance_cache()
        with pytest.raises(UserError, match="Unable to locate credentials"):
            dataset(f"{s3.url}/a")
    S3FileSystem.clear_instance_cache()
    assert time.monotonic() - started < 60


def test_ranges_and_an_open_file_are_of_one_version(s3):
    file = as_path(s3.url) / "a"
    file.write_bytes(content := bytes(range(200)))
    version = storage.stat(file)
    assert storage.read_ranges(file, [(5, 9), (0, 0), (190, 200)]) == [content[5:9], b"", content[190:]]
    with file.open("rb") as stream:
        file.write_bytes(content[::-1])
        for read in [stream.read, lambda: storage.read_ranges(file, [(0, 1), (3, 4)], version)]:
            with pytest.raises(storage.FileChanged):
                read()
