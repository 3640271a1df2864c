"""Records `2f16523/uneven_states.json`. Run it with that release's package first on the path.

Each entry has a state in which the lanes are in different epochs, and the targets that came before it.
"""

import json
from pathlib import Path
from unittest import mock

from tests.data.streams import dataset, documents, rows, targets, tokenizer, write_ids
from torchtitan_packing.data.store import bucket, store

FILE = Path(__file__).parent / "2f16523/uneven_states.json"
DOCS = documents([3, 9, 1, 4, 8] * 24)
SETTINGS = {"order": "stream", "lanes": 2, "window_rows": 2, "shuffle_files": 2, "epochs": 4}
STORE = "memory://released/store"


def write_text(folder):
    """The release gave the first and the third file to one lane, and the two small ones to the other."""
    for number, span in enumerate([slice(50), slice(50, 65), slice(65, 105), slice(105, None)]):
        write_ids(folder / f"{number}.jsonl", DOCS[span])
    return folder


def write_store(source, url):
    with mock.patch.multiple(store, _CHUNK_TOKENS=40, _LEAST_PART_BYTES=1):
        bucket.write_bucket_store(source, tokenizer(), url, 65_536)
    return url


def main():
    text = write_text(Path("text"))
    bucket._MOST_SHARDS = 8  # so that a shard has several chunks, as in a large store
    write_store(dataset(text).plan.sources[0], STORE)
    found = {}
    for name, path in ("text", text), ("store", STORE):
        data = dataset(path, **SETTINGS)
        seen = rows(data, 2)
        while len({lane["feeds"][0]["next_epoch"] for lane in data.state_dict()["lanes"]}) == 1:
            seen += rows(data, 2)
        found[name] = {"seen": targets(seen), "state": data.state_dict()}
    stored = json.dumps(found).replace(str(text.resolve()), "text")
    FILE.write_text(stored + "\n")


if __name__ == "__main__":
    main()
