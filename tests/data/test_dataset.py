import os
import pickle
import random
import subprocess
import sys
from collections import Counter

import numpy as np
import pytest
from torch.utils.data import DataLoader

from tests.data.streams import (
    all_targets,
    dataset,
    documents,
    interleaved,
    rows,
    segments,
    streamed,
    targets,
    tokenizer,
    unbatched,
    write_files,
    write_ids,
    write_jsonl,
)
from torchtitan_packing import PackingConfig, SourceConfig, UserError, positions_from_seq_lens

B, E = 0, 1
STRATEGIES = ["bfd", "wrapped", "none"]


def test_labels_are_shifted_before_packing(tmp_path):
    path = write_ids(tmp_path / "a.jsonl", [[B, 11, 12, E], [B, 13, E]])
    [(inputs, labels, seq_lens)] = rows(dataset(path, shuffle=False))
    assert inputs[:5] == [B, 11, 12, B, 13]
    assert labels == [11, 12, E, 13, E, -100, -100, -100]
    assert seq_lens == [3, 2, 3]


def test_an_eos_inside_a_record_is_no_boundary(tmp_path):
    path = write_ids(tmp_path / "a.jsonl", [[5, 6, E, 7, 8, E]])
    assert rows(dataset(path, 5)) == [([5, 6, E, 7, 8], [6, E, 7, 8, E], [5])]


def test_the_padding_id_is_a_target_like_any_other(tmp_path):
    path = write_ids(tmp_path / "a.jsonl", [[0, 5, 0], [0, 0]])
    assert rows(dataset(path, 4)) == [([0, 5, 0, 0], [5, 0, 0, -100], [2, 1, 1])]


def test_the_eos_string_in_a_text_is_text(tmp_path):
    text = "one <|eos|> two <|bos|>"
    [(inputs, labels)] = segments(rows(dataset(write_jsonl(tmp_path / "a.jsonl", [{"text": text}]), 64)))
    assert (inputs.count(B), labels.count(E), labels[-1]) == (1, 1, E)
    assert tokenizer().decode(labels) == text


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_each_piece_of_a_split_document_starts_at_position_0(tmp_path, strategy):
    data = list(dataset(write_ids(tmp_path / "a.jsonl", documents([20])), strategy=strategy, shuffle=False))
    positions = [positions_from_seq_lens(row["seq_lens"][None])[0].tolist() for row, _ in data]
    assert positions == [list(range(8)), list(range(8)), [0, 1, 2, 3, 0, 1, 2, 3]]


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_lengths_at_the_edges_lose_no_target(tmp_path, strategy):
    docs = documents([7, 8, 9, 16, 1, 0])
    records = [{"input_ids": ids} for ids in docs]
    records += [{"text": ""}, {"input_ids": []}, {"input_ids": [3, 4], "labels": [3, -100]}]
    data = dataset(write_jsonl(tmp_path / "a.jsonl", records), strategy=strategy)
    assert sorted(targets(rows(data))) == all_targets(docs)
    [counts] = data.counts()
    assert (counts.documents, counts.empty, counts.split, counts.tokens) == (5, 4, 2, 41)


def test_strategies_differ_as_they_say(tmp_path):
    path = write_ids(tmp_path / "a.jsonl", documents([4] * 6))
    lengths = {s: [row[2] for row in rows(dataset(path, 9, strategy=s, shuffle=False))] for s in STRATEGIES}
    assert lengths == {
        "bfd": [[4, 4, 1]] * 3,
        "wrapped": [[4, 4, 1], [3, 4, 2], [2, 4, 3]],
        "none": [[4, 5]] * 6,
    }


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_overflow_policies_count_what_they_lose(tmp_path, strategy, caplog):
    short, long, exact = docs = documents([3, 13, 8])
    path = write_ids(tmp_path / "a.jsonl", docs)
    for policy, kept, losses in [("truncate", [long[:9]], (1, 0, 5)), ("drop", [], (0, 1, 13))]:
        data = dataset(path, strategy=strategy, overflow=policy)
        assert sorted(targets(rows(data))) == all_targets([short, exact, *kept])
        [counts] = data.counts()
        assert (counts.truncated, counts.dropped, counts.lost_tokens) == losses
        assert f"overflow is {policy}" in caplog.text
    with pytest.raises(UserError, match=r"a\.jsonl, line 2: the document has 13 tokens.*packing\.overflow"):
        rows(dataset(path, strategy=strategy, overflow="error"))


def test_given_labels_and_padding_are_honoured(tmp_path):
    record = {
        "input_ids": [9, 5, 6, 7, 8],
        "labels": [9, -100, -100, 7, 3],
        "attention_mask": [0, 1, 1, 1, 1],
    }
    assert rows(dataset(write_jsonl(tmp_path / "a.jsonl", [record]), 3)) == [([5, 6, 7], [-100, 7, 3], [3])]


def test_switching_off_the_mask_or_the_reset(tmp_path):
    path = write_ids(tmp_path / "a.jsonl", documents([2, 3]))

    def first(**settings):
        row = next(iter(dataset(path, 6, **settings)))[0]
        return {key: row[key].tolist() for key in row if key != "input"}

    packed, whole = [2, 3, 1, 0, 0, 0], [6, 0, 0, 0, 0, 0]
    assert first() == {"seq_lens": packed}
    assert first(mask_documents=False) == {"seq_lens": whole, "positions": [0, 1, 0, 1, 2, 0]}
    assert first(reset_positions=False) == {"seq_lens": packed, "positions": [0, 1, 2, 3, 4, 5]}
    assert first(mask_documents=False, reset_positions=False) == {"seq_lens": whole, "positions": [*range(6)]}


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_two_epochs_have_the_same_targets_in_other_orders(tmp_path, strategy):
    docs = documents([random.Random(i).randint(1, 12) for i in range(60)])
    seen = targets(
        rows(dataset(write_ids(tmp_path / "a.jsonl", docs), infinite=True, strategy=strategy), 250)
    )
    n = len(all_targets(docs))
    assert sorted(seen[:n]) == sorted(seen[n : 2 * n]) == all_targets(docs)
    assert seen[:n] != seen[n : 2 * n]


def test_the_seed_decides_the_order_and_iterating_again_repeats_it(tmp_path):
    path = write_ids(tmp_path / "a.jsonl", documents([8] * 30))
    data = dataset(path)
    assert rows(data) == rows(data) != rows(dataset(path, seed=1))
    assert targets(rows(dataset(path, shuffle=False))) == all_targets(documents([8] * 30))


def test_shuffling_mixes_files_from_the_first_block(tmp_path):
    for file in range(20):
        write_ids(tmp_path / f"{file}.jsonl", [[file] * 9] * 50)
    seen = [row[0][0] for row in rows(streamed(tmp_path, window_rows=16), 16)]
    assert len(set(seen)) == 8 and set(seen) != set(range(8))
    assert [row[0][0] for row in rows(dataset(tmp_path, shuffle=False))][::50] == list(range(20))


@pytest.mark.parametrize("lanes", [1, 2, 3])
def test_more_ranks_than_documents(tmp_path, lanes):
    docs = documents([8, 7])
    path = write_ids(tmp_path / "a.jsonl", docs)
    per_rank = [rows(dataset(path, rank=rank, ranks=3, lanes=lanes)) for rank in range(3)]
    assert [len(own) for own in per_rank] == [1, 1, 1]
    assert sorted(targets(interleaved(per_rank))) == all_targets(docs)
    assert per_rank[2] == [([0] * 8, [-100] * 8, [8])]


@pytest.mark.parametrize("records", [[], [{"text": ""}], [{"input_ids": list(range(99))}]])
def test_an_empty_source_does_not_loop(tmp_path, records):
    with pytest.raises(UserError, match="no document to train on"):
        rows(dataset(write_jsonl(tmp_path / "a.jsonl", records), infinite=True, overflow="drop"), 1)


def test_a_rank_opens_only_its_own_lanes(tmp_path):
    write_files(tmp_path, documents([8] * 400, first=1000), 4)
    data = streamed(tmp_path, rank=1, ranks=2, lanes=4)
    for other in (0, 2):
        (tmp_path / f"part-{other}.jsonl").unlink()
    assert len(rows(data, 50)) == 50


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("order", ["stream", "global"])
@pytest.mark.parametrize("weights", [(1, 1), (1, 3, 6)])
def test_weights_are_shares_of_tokens_in_any_1000_rows(tmp_path, strategy, order, weights):
    mix = [
        SourceConfig(dataset=str(write_ids(tmp_path / f"{i}.jsonl", [[i] * (length + 1)] * 9)), weight=weight)
        for i, (weight, length) in enumerate(zip(weights, (20, 500, 3000)))
    ]
    data = rows(dataset("", 128, infinite=True, mix=mix, strategy=strategy, order=order), 2000)
    tokens = np.array([[labels.count(i) for i in range(len(mix))] for _, labels, _ in data])
    for start in range(0, 1001, 50):
        taken = tokens[start : start + 1000].sum(0)
        assert np.abs(taken / taken.sum() - np.array(weights) / sum(weights)).max() < 0.01


def test_a_finite_mix_gives_each_source_its_epochs(tmp_path):
    a, b = documents([3] * 5), documents([11] * 20, first=500)
    mix = [
        SourceConfig(dataset=str(write_ids(tmp_path / f"{i}.jsonl", docs))) for i, docs in enumerate((a, b))
    ]
    assert sorted(targets(rows(dataset("", mix=mix, epochs=2)))) == all_targets(2 * (a + b))


@pytest.mark.parametrize("lanes", [1, 2])
def test_group_rows_gives_runs_of_like_cost(tmp_path, lanes):
    rng = random.Random(0)
    docs = documents([min(64, int(rng.lognormvariate(2.8, 1)) + 1) for _ in range(3000)])
    path = write_ids(tmp_path / "a.jsonl", docs)

    def imbalance(data):
        costs = np.array([sum(n * n for n in row[2]) for row in data[:960]]).reshape(-1, 8)
        assert abs(np.corrcoef(np.arange(len(costs)), costs.mean(1))[0, 1]) < 0.2
        return costs.max(1).sum() / costs.mean(1).sum()

    grouped = rows(streamed(path, 64, group_rows=8, lanes=lanes))
    assert imbalance(grouped) < 1.1 < 1.4 < imbalance(rows(streamed(path, 64, lanes=lanes)))
    assert sorted(targets(grouped)) == all_targets(docs)


def test_the_default_collate_works_and_a_copy_goes_on_alike(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [{"text": f"text <|eos|> {i}"} for i in range(40)])
    data = dataset(path, 32)
    expected = rows(dataset(path, 32))
    assert unbatched(next(iter(DataLoader(data, batch_size=3)))) == expected[:3]
    assert rows(pickle.loads(pickle.dumps(data))) == expected[3:]


def test_ids_beyond_the_vocabulary_name_their_line(tmp_path):
    path = write_jsonl(
        tmp_path / "a.jsonl", [{"input_ids": [1, 2]}, {"input_ids": [1, 2], "labels": [1, 50]}]
    )
    assert Counter(targets(rows(dataset(path, vocab_size=51)))) == {2: 1, 50: 1}
    with pytest.raises(UserError, match="line 2: the token id 50 is outside the model's vocabulary of 50"):
        rows(dataset(path, vocab_size=50, on_broken_record="skip"))


@pytest.mark.parametrize(
    "setting", [{"strategy": "ffd"}, {"overflow": "cut"}, {"lanes": 0}, {"window_rows": 0}]
)
def test_bad_packing_settings_are_named(setting):
    with pytest.raises(UserError, match=f"packing.{next(iter(setting))}"):
        PackingConfig(**setting)


def test_reading_rows_loads_neither_datasets_nor_transformers():
    program = (
        "import sys, torchtitan_packing as p\n"
        "next(iter(p.HuggingFaceTextDataset('builtin', None, p.HuggingFaceTokenizer('builtin'), 64)))\n"
        "print(sorted({'datasets', 'transformers', 'torch'} & set(sys.modules)))"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "['torch']\n"


def test_forked_workers_do_not_wait_for_the_parents_threads(monkeypatch):
    monkeypatch.setenv("TOKENIZERS_PARALLELISM", "true")
    expected, data = rows(streamed("builtin", 64, window_rows=4), 5), streamed("builtin", 64, window_rows=4)
    rows(data, 2)
    loader = DataLoader(data, batch_size=3, num_workers=1, timeout=20, multiprocessing_context="fork")
    assert unbatched(next(iter(loader))) == expected[2:]
    assert os.environ["TOKENIZERS_PARALLELISM"] == "true"
