"""Loader states that rank 0 of 2 saved under 2f16523, unmerged, in a mix whose rows were grouped by cost.

To record them, run this file with that release first on PYTHONPATH.
"""

import json
import tempfile
from contextlib import chdir
from pathlib import Path

import pytest

from tests.data.streams import (
    all_targets,
    dataset,
    documents,
    interleaved,
    rows,
    targets,
    through_json,
    write_files,
)
from torchtitan_packing import SourceConfig

STATES = Path(__file__).resolve().parents[2] / "released/2f16523/lane_states.json"
SHORT = documents([1, 2, 1] * 30)
LONG = documents([8, 4, 5] * 8, 1000)
CASES = {
    "global": {"order": "global"},
    "one lane": {"order": "stream"},
    "four lanes": {"order": "stream", "lanes": 4},
}


def mixed(**options):
    mix = [
        SourceConfig(dataset=str(write_files(Path(n), docs, 3))) for n, docs in [("a", SHORT), ("b", LONG)]
    ]
    return dataset("", mix=mix, group_rows=4, window_rows=3, epochs=2, **options)


@pytest.mark.parametrize("new_stage", [{}, {"stage": 2, "seq_len": 12}])
@pytest.mark.parametrize("name", CASES)
def test_it_goes_on_in_its_lanes_with_no_target_lost_or_repeated(name, new_stage):
    saved = json.loads(STATES.read_text())[name]
    data = mixed(state=saved["state"], **new_stage)
    seen = rows(data, 3)
    state = through_json(data.state_dict())
    seen += rows(mixed(state=state, **new_stage))
    assert (saved["state"]["version"], state["version"]) == (3, 4)
    assert len(state["lanes"]) == len(saved["state"]["lanes"])
    assert sorted(saved["seen"] + targets(seen)) == sorted(all_targets(SHORT + LONG) * 2)


def record(options):
    ranks = [mixed(rank=rank, ranks=2, **options) for rank in range(2)]
    seen = targets(interleaved(rows(data, 11) for data in ranks))
    return {"state": ranks[0].state_dict(), "seen": seen}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        STATES.write_text(json.dumps({name: record(options) for name, options in CASES.items()}) + "\n")
