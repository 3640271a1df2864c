"""Mixes of many sources, over many lanes."""

import random
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

from tests.data.order.test_resume import resumed
from tests.data.streams import (
    dataset,
    documents,
    rows,
    segments,
    streamed,
    targets,
    write_ids,
    write_megatron,
)
from torchtitan_packing import HuggingFaceTextDataset, SourceConfig, UserError
from torchtitan_packing.data.documents.encoder import Encoder


@pytest.fixture(scope="module")
def many(tmp_path_factory):
    """200 sources, each of its own token and length."""
    folder, rng = tmp_path_factory.mktemp("many"), random.Random(0)
    paths = [write_ids(folder / f"{i}.jsonl", [[i] * rng.choice([9, 33, 70])] * 600) for i in range(200)]
    return streamed("", 32, mix=[SourceConfig(dataset=str(path)) for path in paths], infinite=True)


def weighted(data, weights, **packing):
    opened = data.data
    sources = [source.with_weight(weight) for source, weight in zip(opened.sources, weights)]
    return HuggingFaceTextDataset.of(
        replace(opened, sources=sources, packing=replace(opened.packing, **packing))
    )


WEIGHTS = {
    "one heavy": [1] + [1e-4] * 199,
    "falling": [1 / n**1.5 for n in range(1, 201)],
    "two kinds": [1e-9] * 190 + [1] * 10,
}


@pytest.mark.parametrize("weights", WEIGHTS)
@pytest.mark.parametrize("packing", [{"lanes": 8}, {"strategy": "wrapped", "shuffle": False}])
def test_shares_hold_within_1_percent_from_the_first_1000_rows(many, weights, packing):
    shares = np.array(WEIGHTS[weights]) / sum(WEIGHTS[weights])
    drawn = rows(weighted(many, WEIGHTS[weights], window_rows=256, **packing), 1500)
    for start in (0, 500):
        tokens = np.array([label for _, labels, _ in drawn[start : start + 1000] for label in labels])
        found = np.bincount(tokens[tokens >= 0], minlength=200)
        assert np.abs(found / found.sum() - shares).max() < 0.01


def test_a_source_is_not_read_before_its_turn(many, monkeypatch):
    read, encode = Counter(), Encoder.block

    def counting(self, batch):
        read[self._source.name] += len(batch)
        return encode(self, batch)

    monkeypatch.setattr(Encoder, "block", counting)
    rows(weighted(many, WEIGHTS["one heavy"]), 1)
    assert list(read) == many.source_names[:1]


def test_a_source_that_ends_leaves_its_share_to_the_others_by_their_weights(tmp_path):
    sizes = {5: (10, 6), 6: (900, 1), 7: (900, 3)}
    mix = [
        SourceConfig(dataset=str(write_ids(tmp_path / f"{i}.jsonl", [[i] * 9] * count)), weight=weight)
        for i, (count, weight) in sizes.items()
    ]
    seen = Counter(inputs[0] for inputs, _, _ in rows(streamed("", mix=mix, window_rows=16), 410))
    assert seen[5] == 10 and abs(seen[6] - 100) < 5


def test_a_small_source_is_even_across_lanes(tmp_path):
    rng = random.Random(0)
    docs = [[i] * (min(int(rng.lognormvariate(2, 1.1)), 62) + 2) for i in range(96)]
    write_megatron(tmp_path / "small", docs, "<i4", 4)
    data = streamed(tmp_path / "small", 64, infinite=True, lanes=32, window_rows=4, strategy="wrapped")
    tokens = Counter(label for _, labels, _ in rows(data, 32 * 24) for label in labels)
    times = [tokens[i] / (len(ids) - 1) for i, ids in enumerate(docs)]
    assert max(times) < 2 * min(times)


@pytest.mark.parametrize("files", [1, 8])
def test_a_source_with_fewer_records_than_lanes_trains(tmp_path, files):
    for file in range(files):
        write_ids(tmp_path / f"few/{file}.jsonl", [[i] * 9 for i in (5, 6, 7)] if file == 0 else [])
    other = write_ids(tmp_path / "other.jsonl", [[9] * 9] * 80)
    mix = [SourceConfig(dataset=str(path)) for path in (tmp_path / "few", other)]
    options = {"mix": mix, "infinite": True, "lanes": 8, "window_rows": 4}
    data = streamed("", **options)
    seen, state = rows(data, 40), data.state_dict()
    assert rows(resumed(state, "", **options), 360) == (rest := rows(data, 360))
    times = Counter(inputs[0] for inputs, _ in segments(seen + rest))
    assert abs(times[9] - 200) <= 8 and all(50 < times[i] < 84 for i in (5, 6, 7))


def test_a_source_with_no_document_in_any_lane_is_an_error(tmp_path):
    with pytest.raises(UserError, match="has no document to train on: "):
        rows(streamed(write_ids(tmp_path / "a.jsonl", [[5]] * 3), infinite=True, lanes=6), 1)


@pytest.mark.parametrize("seq_len", [8192, 131_072])
def test_a_block_is_bounded_in_tokens(tmp_path, seq_len):
    data = streamed(write_ids(tmp_path / "a.jsonl", [[5] * 4097] * 200), seq_len, window_rows=32)
    next(iter(data))
    assert data.counts()[0].tokens == 32 * 8192


def test_lanes_do_not_move_in_step(tmp_path):
    """Otherwise each step would be of one source."""
    mix = [
        SourceConfig(dataset=str(write_ids(tmp_path / f"{i}.jsonl", [[i] * 9] * 80)), weight=i)
        for i in (1, 3)
    ]
    sources = [inputs[0] for inputs, _, _ in rows(streamed("", mix=mix, infinite=True, lanes=8), 160)]
    assert {step.tolist().count(1) for step in np.reshape(sources, (-1, 8))} <= {1, 2, 3}


@pytest.mark.parametrize(
    "packing", [{"order": "global"}, {"order": "stream"}, {"order": "stream", "lanes": 4}]
)
def test_shares_hold_where_rows_are_grouped_by_cost(tmp_path, packing):
    short = write_ids(tmp_path / "short.jsonl", documents([2, 4, 2] * 400))
    long = write_ids(tmp_path / "long.jsonl", documents([16, 8, 8] * 400, 10_000))
    mix = [SourceConfig(dataset=str(path)) for path in (short, long)]
    found = rows(dataset("", 16, mix=mix, infinite=True, group_rows=256, **packing), 4000)
    for first in range(0, 4000, 1000):
        tokens = targets(found[first : first + 1000])
        assert sum(token < 10_000 for token in tokens) / len(tokens) == pytest.approx(0.5, abs=0.01)


def test_a_step_with_fewer_rows_than_lanes_is_mixed_too(tmp_path):
    mix = [SourceConfig(dataset=str(write_ids(tmp_path / f"{n}.jsonl", [[n] * 9] * 64))) for n in (1, 2)]
    sources = [inputs[0] for inputs, _, _ in rows(streamed("", mix=mix, infinite=True, lanes=64), 128)]
    assert all(3 <= sources[at : at + 8].count(1) <= 5 for at in range(0, 128, 8))
