"""Made-up token stores, for benchmarks that need more tokens than they can afford to tokenize."""

import os
import re
import threading
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from unittest import mock

import numpy as np

from torchtitan_packing import HuggingFaceTokenizer
from torchtitan_packing.data.sources.listing import MANIFEST
from torchtitan_packing.data.sources.records import Counts
from torchtitan_packing.data.sources.source import SourceIdentity
from torchtitan_packing.data.store.sharing import json_bytes, write_json
from torchtitan_packing.data.store.store import MANIFEST_JSON, Manifest, StorePart


def made_up_store(
    folder: Path, tokenizer: HuggingFaceTokenizer, lengths: np.ndarray, tokens: np.ndarray | None = None
) -> Path:
    """It has no checksums. Without `tokens`, they are zeros in a sparse file."""
    folder.mkdir()
    offsets = np.cumsum(np.append(0, lengths))
    offsets.tofile(folder / "0.offsets.bin")
    with (folder / "0.tokens.bin").open("wb") as file:
        file.write(b"" if tokens is None else tokens.astype("<u2").data)
        file.truncate(2 * offsets[-1])
    identity = SourceIdentity(tokenizer.identity, {}, ("web",), ())
    write_json(
        folder / MANIFEST,
        Manifest(identity, "<u2", (StorePart([len(lengths)], tokens=int(offsets[-1])),)),
        MANIFEST_JSON,
    )
    return folder


class ComputedStore(ThreadingHTTPServer):
    """An S3 server on loopback whose one store is computed as it is read. All its chunks hold the same tokens."""

    url = "s3://made-up/store"
    record_tokens = 1024

    def __init__(self, tokenizer: HuggingFaceTokenizer, parts: int, chunks: int, chunk_records: int) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.bytes_sent = 0
        self.lock = threading.Lock()
        self._chunk = (np.arange(chunk_records * self.record_tokens) % 997).astype("<u2")
        tokens_crc = zlib.crc32(self._chunk.data)
        table = []
        for end in range(chunk_records, (chunks + 1) * chunk_records, chunk_records):
            offsets = self._offsets(end - chunk_records, end + 1)
            table.append([end, offsets[-1], 0, zlib.crc32(offsets.data, tokens_crc)])
        self._table = np.array(table, "<i8").tobytes()
        records, tokens = map(int, table[-1][:2])
        counts = Counts(records, tokens - records)
        part = StorePart([records], tokens=tokens, chunks=chunks, crc=zlib.crc32(self._table), counts=counts)
        identity = SourceIdentity(tokenizer.identity, {}, tuple(f"{n}.jsonl" for n in range(parts)), ())
        self._manifest = json_bytes(Manifest(identity, "<u2", (part,) * parts), MANIFEST_JSON)

    def _offsets(self, first: int, stop: int) -> np.ndarray:
        return np.arange(first, stop, dtype="<i8") * self.record_tokens

    def content(self, name: str, start: int, end: int | None) -> bytes:
        """The arrays are only ever asked for by the chunk."""
        if name.endswith(".tokens.bin"):
            return self._chunk.tobytes()
        if name.endswith(".offsets.bin") and end:
            return self._offsets(start // 8, end // 8).tobytes()
        return (self._manifest if name.endswith(MANIFEST) else self._table)[start:end]

    @contextmanager
    def serving(self) -> Iterator[None]:
        """In the block, s3fs talks to this server alone, in this process and in those that it starts."""
        from s3fs import S3FileSystem

        address = f"http://127.0.0.1:{self.server_port}"
        environment = {
            "AWS_ENDPOINT_URL": address,
            "AWS_ENDPOINT_URL_S3": address,
            "AWS_ACCESS_KEY_ID": "dummy",
            "AWS_SECRET_ACCESS_KEY": "dummy",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            "no_proxy": "127.0.0.1",
        }
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()
        S3FileSystem.clear_instance_cache()
        try:
            with mock.patch.dict(os.environ, environment):
                yield
        finally:
            self.shutdown()
            self.server_close()
            S3FileSystem.clear_instance_cache()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: ComputedStore

    def do_HEAD(self) -> bytes:
        span = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers["Range"] or "bytes=0-")
        assert span
        data = self.server.content(self.path, int(span[1]), int(span[2]) + 1 if span[2] else None)
        self.send_response(200)
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        return data

    def do_GET(self) -> None:
        data = self.do_HEAD()
        with self.server.lock:
            self.server.bytes_sent += len(data)
        self.wfile.write(data)

    def log_message(self, *_: object) -> None:
        """Prints nothing."""
