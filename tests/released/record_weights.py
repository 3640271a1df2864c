"""Records `2f16523/weight_states.json`. Run it with that release's package first on the path.

Each entry has a state in data whose weights that release ignored or skipped, and the rows that came after it.
"""

import json
from pathlib import Path

from tests.data.streams import dataset, documents, rows, targets, write_jsonl

FILE = Path(__file__).parent / "2f16523/weight_states.json"
WEIGHTS = [1, 0, 0.5, "12 kg"] * 3
DOCS = documents([3, 9, 5] * 4)


def chat(number, **fields):
    answer = {"role": "assistant", "content": f"At {number}."}
    return {"messages": [{"role": "user", "content": "When?"}, answer | fields]}


RECORDS = {
    "ids": [{"input_ids": ids, "weight": weight} for ids, weight in zip(DOCS, WEIGHTS)],
    "masks": [{"input_ids": ids, "loss_mask": [(n % 3 + 1) / 2] * len(ids)} for n, ids in enumerate(DOCS)],
    "turns": [chat(n, **{["weight", "loss_scale"][n // 4 % 2]: w}) for n, w in enumerate(WEIGHTS)],
    "chats": [chat(n) | {["weight", "loss_scale"][n // 4 % 2]: w} for n, w in enumerate(WEIGHTS)],
}
CASES = [f"{name} {order}" for name in RECORDS for order in ("global", "stream")]


def open_case(case, seq_len=8, **settings):
    name, order = case.split()
    path = write_jsonl(Path(f"{name}.jsonl"), RECORDS[name])
    return dataset(path, seq_len, order=order, window_rows=2, on_broken_record="skip", **settings)


def main():
    found = {}
    for case in CASES:
        data = open_case(case)
        rows(data, 2)
        found[case] = {"state": data.state_dict(), "targets": targets(rows(data))}
    FILE.write_text(json.dumps(found) + "\n")


if __name__ == "__main__":
    main()
