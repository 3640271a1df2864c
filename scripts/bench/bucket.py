"""An epoch over a token store and over a Parquet file in a bucket, with 30 ms of latency a request.

The bucket is moto's S3 server in a process of its own. Both have the documents of the text, many times over.
"""

import gc
import multiprocessing
import os
import sys
import tempfile
import time
from multiprocessing.connection import Connection
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
from common import parser, texts
from gpt2_data import gpt2_folder
from loader import step_tokens

from torchtitan_packing import HuggingFaceTextDataset, HuggingFaceTokenizer
from torchtitan_packing.data.open import read_records
from torchtitan_packing.data.store.bucket import write_bucket_store
from torchtitan_packing.storage import filesystem_of


def serve(pipe: Connection) -> None:
    """Answers each message with the requests and bytes since the one before."""
    sys.path.append(str(Path(__file__).resolve().parents[2]))
    from tests.bucket import s3_server

    with s3_server(latency=0.03) as server:
        pipe.send((server.url, server.environment))
        while pipe.recv():
            pipe.send((len(server.requests), server.bytes_sent))
            server.reset_counts()


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--copies", type=int, default=30)
    options = arguments.parse_args()
    pipe, servers_end = multiprocessing.Pipe()
    multiprocessing.Process(target=serve, args=(servers_end,), daemon=True).start()
    url, environment = pipe.recv()
    os.environ.update(environment)
    files, path = filesystem_of(url)
    documents, tokenizer = texts(options), HuggingFaceTokenizer(options.tokenizer or gpt2_folder())

    def traffic() -> tuple[int, int]:
        pipe.send(True)
        return pipe.recv()

    with tempfile.TemporaryDirectory() as folder:
        pq.write_table(pa.table({"text": documents * 3}), f"{folder}/0.parquet", row_group_size=1000)
        for number in range(1, options.copies // 3):
            os.symlink(f"{folder}/0.parquet", f"{folder}/{number}.parquet")
        files.put_file(f"{folder}/0.parquet", f"{path}/web.parquet")
        write_bucket_store(
            HuggingFaceTextDataset(folder, None, tokenizer).data.sources[0],
            tokenizer,
            f"{url}/store",
            tokenizer.vocab_size,
        )

    gc.disable()
    size, _, started = files.du(f"{path}/store"), traffic(), time.perf_counter()
    tokens = step_tokens(HuggingFaceTextDataset(f"{url}/store", None, tokenizer))
    seconds, (requests, sent) = time.perf_counter() - started, traffic()
    print(
        f"store: {tokens:,} tokens at {tokens / seconds / 1e6:.1f}M/s, "
        f"in {requests} requests, {sent / size:.2f}× its bytes"
    )
    size, _ = files.size(f"{path}/web.parquet"), traffic()
    records = sum(1 for _ in read_records(f"{url}/web.parquet"))
    requests, sent = traffic()
    print(f"Parquet: {records:,} records in {requests} requests, {sent / size:.2f}× its {size / 1e6:.0f} MB")


if __name__ == "__main__":
    main()
