"""Runs that meet every rule and constant of a packing version, with a digest of each one's rows.

`python -m tests.data.stream.golden` prints the digests of the code that it imports, at its newest version.
`released/v1/golden.json` has those of 9dee1dd, and `released/v2/golden.json` those of version 2.
"""

import hashlib
import json
import random
import tempfile
from pathlib import Path

import numpy as np

from tests.data.streams import dataset, documents, rows, write_files, write_megatron
from torchtitan_packing import SourceConfig

# The files of each source, and the lengths that its documents are drawn from.
SOURCES = {
    "web": (7, [1, 2, 3, 5, 8, 11, 13, 17, 19, 23, 24, 25, 31, 48, 60]),
    "odd": (1, [13, 14, 15, 17, 19, 22]),  # no two fit a row, so they are carried until they are overdue
    "chat": (3, [2, 3, 4, 7, 9]),
    "wide": (2, range(60, 700, 7)),
}
WEB, TINY = {"mix": {"web": 1}}, {"mix": {"tiny": 1}}
MIX = {"mix": {"web": 3, "odd": 1.5, "chat": 0.7}}
# Each run is a list of stages. A stage changes the settings of the one before it, and draws `rows` rows.
RUNS = {
    "bfd": [WEB],
    "in order": [WEB | {"shuffle": False}],
    "few files": [WEB | {"shuffle_files": 3, "seed": 2**32 + 5}],
    "wrapped": [WEB | {"strategy": "wrapped"}],
    "one a row": [WEB | {"strategy": "none", "overflow": "truncate"}],
    "dropped": [WEB | {"overflow": "drop", "infinite": False, "epochs": 2}],
    "overdue": [{"mix": {"odd": 1}, "window_rows": 12}],
    "slack": [{"mix": {"wide": 1}, "seq_len": 768, "window_rows": 40, "rows": 100}],
    "long rows": [{"mix": {"wide": 1}, "seq_len": 20_000, "window_rows": 4, "rows": 6}],
    "lanes": [WEB | {"lanes": 3}],
    "more lanes than files": [WEB | {"lanes": 10, "infinite": False, "epochs": 2}],
    "grouped": [WEB | {"group_rows": 4, "lanes": 2, "seed": 9}],
    "mix": [MIX | {"window_rows": 40}],
    "mix in order": [MIX | {"shuffle": False, "lanes": 2}],
    "mix wrapped": [MIX | {"shuffle": False, "strategy": "wrapped"}],
    "finite mix": [MIX | {"infinite": False, "epochs": 2, "rows": 900}],
    "many pieces": [TINY | {"seq_len": 2048, "window_rows": 300, "rows": 2}],
    "many pieces wrapped": [TINY | {"seq_len": 2048, "window_rows": 300, "rows": 2, "strategy": "wrapped"}],
    "many carried": [TINY | {"seq_len": 201, "window_rows": 96, "rows": 120}],  # 48 + 20 * 100 pieces
    "longer": [WEB | {"rows": 21, "overflow": "truncate"}, {"seq_len": 40, "overflow": "split", "rows": 90}],
    "shorter": [WEB | {"rows": 21, "lanes": 2}, {"seq_len": 10, "overflow": "drop", "rows": 90}],
    "at a window's end": [WEB | {"rows": 32, "strategy": "wrapped"}, {"strategy": "bfd", "rows": 90}],
    "new mixes": [
        MIX | {"rows": 37, "lanes": 2},
        {"mix": {"chat": 2, "wide": 1, "web": 1}, "rows": 5},
        {"mix": {"web": 1}, "strategy": "wrapped", "rows": 90},
        {"mix": {"odd": 1}, "seed": 4},
    ],
    "aged": [{"mix": {"odd": 1}, "window_rows": 12, "rows": 43}, {"rows": 100}],
    "after the end": [{"mix": {"chat": 1}, "infinite": False, "lanes": 2}, {"epochs": 2}],
}


def write_sources(folder):
    for number, (name, (files, lengths)) in enumerate(SOURCES.items(), 1):
        rng = random.Random(number)  # of its methods, only random() is promised never to change
        drawn = [lengths[int(rng.random() * len(lengths))] for _ in range(150)]
        write_files(folder / name, documents(drawn, 100_000 * number), files)
    write_megatron(folder / "tiny", np.arange(810_000).reshape(-1, 3).tolist(), "<i4", 4)


def digest(folder, stages, **settings):
    settings = {"seq_len": 24, "window_rows": 16, "infinite": True, "rows": 300} | settings
    seen, state = [], None
    for stage, changes in enumerate(stages, 1):
        settings |= changes
        mix = [SourceConfig(dataset=str(folder / name), weight=w) for name, w in settings["mix"].items()]
        data = dataset("", stage=stage, **{k: v for k, v in (settings | {"mix": mix}).items() if k != "rows"})
        if state:
            data.load_state_dict(state)
        seen += rows(data, settings["rows"])
        state = data.state_dict()
    return hashlib.sha256(json.dumps(seen).encode()).hexdigest()[:16]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        write_sources(Path(name))
        print(json.dumps({run: digest(Path(name), stages) for run, stages in RUNS.items()}, indent=1))
