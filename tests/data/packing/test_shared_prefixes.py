"""Rows with shared prefixes give every target, after its own context, the weight of the separate documents."""

import random
import zlib
from collections import Counter
from itertools import islice, product

import pytest

from tests.data.streams import dataset, through_json, tokenizer, write_jsonl
from torchtitan_packing import PackingConfig
from torchtitan_packing.data.loader import StepLoader
from torchtitan_packing.data.order.sampling import estimate_epoch
from torchtitan_packing.data.store.bucket import write_bucket_store
from torchtitan_packing.data.store.store import write_store
from torchtitan_packing.errors import UserError

MODES = [None, "off", "merge", "tree"]


def chat(ids, prompt=2, **columns):
    return {"input_ids": ids, "labels": [-100] * prompt + ids[prompt:], **columns}


def random_chats(rng, count, longest, weights):
    """Each is a twin, a prefix, a continuation or a branch of the one before it, or a stranger."""
    ids = []
    for _ in range(count):
        kept = rng.choice([0, len(ids), len(ids), rng.randint(0, len(ids)), rng.randint(0, len(ids))])
        ids = ids[:kept] + [rng.randrange(10, 14) for _ in range(rng.choice([0, 0, 1, 3, 9]))]
        ids = (ids + [9] * (3 - len(ids)))[:longest]
        share = rng.choice([0, 0.5, 0.5, 1])  # With 1 it is plain text.
        labels = [token if rng.random() < share else -100 for token in ids[:-1]] + ids[-1:]
        if rng.random() < 0.05:
            labels[-1] = 77
        yield {"input_ids": ids, "labels": labels, "weight": rng.choice(weights)}


def separate(records, seq_len=10**6, overflow="split"):
    """The weight of each target after its context."""
    found = Counter()
    for record in records:
        ids = record["input_ids"]
        if overflow == "drop" and len(ids) - 1 > seq_len:
            continue
        for at, label in enumerate(record["labels"][1:]):
            if label != -100 and (at < seq_len or overflow == "split"):
                found[tuple(ids[at - at % seq_len : at + 1]), label] += record.get("weight", 1)
    return found


def trained(rows):
    """The same, as rows have it."""
    found = Counter()
    for inputs, labels in rows:
        inputs = {"loss_weights": (labels != -100).float(), "shared_lens": 0 * inputs["seq_lens"]} | inputs
        tokens = zip(inputs["input"].tolist(), labels.tolist(), inputs["loss_weights"].tolist())
        context = []
        for length, shared in zip(inputs["seq_lens"].tolist(), inputs["shared_lens"].tolist()):
            assert shared <= len(context)
            context = context[:shared]
            for token, label, weight in islice(tokens, length):
                context.append(token)
                assert (label == -100) == (weight == 0)
                if weight:
                    found[tuple(context), label] += weight
    return found


def lengths(inputs, key="seq_lens"):
    return inputs.get(key, 0 * inputs["seq_lens"]).tolist()[: int(inputs["seq_lens"].count_nonzero())]


@pytest.mark.parametrize("seed", range(24))
def test_stages_and_resumes_keep_every_targets_weight(tmp_path, seed):
    rng = random.Random(seed)
    records = list(random_chats(rng, 80, 25, rng.choice([[1], [1, 0.25, 3]])))
    for file in range(2):
        write_jsonl(tmp_path / "data" / f"{file}.jsonl", records[40 * file : 40 * file + 40])
    fixed = {
        "order": rng.choice(["global", "stream"]),
        "window_rows": rng.choice([4, 512]),
        "shuffle_files": rng.choice([1, 2]),
        "cache_dir": str(tmp_path / "cache"),
    }
    rows = []
    state = None
    for stage in range(1, 5):
        settings = {
            "seq_len": rng.choice([24, 31, 64]),
            "share_prefixes": rng.choice([*MODES, "tree"]),
            "max_documents": rng.choice([0, 0, 2, 3]),
        }
        for most in (rng.randint(0, 2), rng.randint(0, 2) if stage < 4 else None):
            data = dataset(tmp_path / "data", stage=stage, state=state, **fixed, **settings)
            # Reaching the end would start the next pass.
            own = [] if state and state["fingerprint"][0]["ended"] else list(islice(data, most))
            state = through_json(data.state_dict())
            rows += own
            for inputs, labels in own:
                filled = inputs["input"].count_nonzero() == len(labels)
                assert len(lengths(inputs)) - int(not filled) <= (settings["max_documents"] or 64)
    assert trained(rows) == separate(records)


@pytest.mark.parametrize(("mode", "overflow"), list(product(MODES, ["split", "truncate", "drop"])))
def test_long_documents_keep_what_their_policy_leaves(tmp_path, mode, overflow):
    records = list(random_chats(random.Random(0), 200, 40, [1]))
    path = write_jsonl(tmp_path / "a.jsonl", records)
    data = dataset(path, 12, share_prefixes=mode, overflow=overflow)
    rows = list(data)
    assert trained(rows) == separate(records, 12, overflow)
    assert any("loss_weights" in inputs for inputs, _ in rows) == (mode in ("merge", "tree"))
    assert any("shared_lens" in inputs for inputs, _ in rows) == (mode == "tree")
    [counts] = data.counts()
    [apart] = dataset(path, 12, share_prefixes="off", overflow=overflow).counts()
    assert counts.tokens == sum(inputs["input"].count_nonzero() for inputs, _ in rows)
    assert counts.tokens + counts.shared_tokens == apart.tokens
    assert (counts.shared_tokens > 0) == (mode != "off")


def test_a_row_with_a_branch(tmp_path):
    docs = [[1, 2, 3, 4], [1, 2, 3, 4, 5, 6], [1, 2, 3], [1, 2, 3, 7, 8, 6], [1, 9, 6]]
    path = write_jsonl(tmp_path / "a.jsonl", map(chat, docs))
    [(inputs, labels)] = dataset(path, 11, share_prefixes="tree")
    assert inputs["input"].tolist() == [1, 2, 3, 4, 5, 3, 7, 8, 1, 9, 0]
    assert labels.tolist() == [-100, 3, 4, 5, 6, 7, 8, 6, -100, 6, -100]
    assert inputs["loss_weights"].tolist() == [0, 4, 2, 1, 1, 1, 1, 1, 0, 1, 0]
    assert (lengths(inputs), lengths(inputs, "shared_lens")) == ([5, 3, 2, 1], [0, 2, 0, 0])

    loader = StepLoader(dataset(path, 11, share_prefixes="tree"), 1)
    step = next(loader)
    loader.close()
    assert (step.targets, step.weight, step.tokens) == (12, 12, 10)
    [row] = step.rows
    assert [(piece.document.ids.tolist(), piece.shared) for piece in row] == list(zip(docs, [0, 3, 2, 2, 0]))
    assert row.attention_cost(11) == 5**2 + (5**2 - 2**2) + 2**2 + 1


@pytest.mark.parametrize(
    "records",
    [
        [{"input_ids": [1, 2, 3, 4]}] * 9,
        [chat([1, 2, 3, 4, 5, *range(first, first + 30)]) for first in range(10, 40)],
    ],
    ids=["plain text", "a short system prompt"],
)
def test_what_shares_next_to_nothing_keeps_its_rows(tmp_path, records):
    path = write_jsonl(tmp_path / "a.jsonl", records)
    found = []
    for mode in ("off", "tree"):
        data = dataset(path, 128, share_prefixes=mode)
        rows = [inputs["input"].tolist() for inputs, _ in data]
        found.append((rows, data.state.stage.sources[0].index_check))
    assert found[0] == found[1]


def test_a_family_is_cut_where_that_loses_least(tmp_path):
    system = list(range(100, 140))
    prompts = [system + [first] * 60 for first in (10, 11)]
    docs = [prompt + [answer] * 20 for prompt in prompts for answer in (20, 21, 22)]
    data = dataset(write_jsonl(tmp_path / "a.jsonl", map(chat, docs)), 250, share_prefixes="tree")
    assert [lengths(inputs, "shared_lens") for inputs, _ in data] == [[0, 99, 99, 0]] * 2


def test_families_of_over_half_a_row_are_cut_to_fill_the_rows(tmp_path):
    docs = [[prompt] * 10 + [answer] * 10 for prompt in range(10, 30) for answer in range(30, 40)]
    data = dataset(write_jsonl(tmp_path / "a.jsonl", map(chat, docs)), 200, share_prefixes="tree")
    assert len(list(data)) <= 12


@pytest.mark.parametrize("strategy", ["none", "wrapped"])
def test_other_strategies_merge_only_whole_documents(tmp_path, strategy):
    path = write_jsonl(tmp_path / "a.jsonl", map(chat, [[1, 2, 3], [1, 2, 3, 4], [5, 6, 7]]))
    rows = dataset(path, 8, share_prefixes="merge", strategy=strategy, shuffle=False)
    expected = {"none": [[3, 5], [2, 6]], "wrapped": [[2, 3, 2, 1]]}
    assert [lengths(inputs) for inputs, _ in rows] == expected[strategy]


@pytest.mark.parametrize(
    "setting",
    [{"mask_documents": False}, {"reset_positions": False}, {"strategy": "wrapped"}, {"strategy": "none"}],
)
def test_settings_that_cannot_take_trees_refuse_them(setting):
    with pytest.raises(UserError, match=f"share_prefixes is 'tree', but packing.{next(iter(setting))}"):
        PackingConfig(share_prefixes="tree", **setting)


def test_another_setting_needs_a_new_stage(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [chat([1, 2, 3])])
    state = dataset(path, share_prefixes="tree").state_dict()
    with pytest.raises(UserError, match="packing.share_prefixes was 'tree' and is 'merge'"):
        dataset(path, share_prefixes="merge", state=state)


def answers(prompts):
    """Four answers to each prompt."""
    return [chat([prompt] * 40 + [answer] * 10) for prompt in prompts for answer in range(4)]


@pytest.mark.parametrize("place", ["text", "store", "bucket"])
def test_files_that_are_read_side_by_side_keep_their_neighbours(tmp_path, place):
    records = answers(range(10, 50))
    for file in range(4):
        write_jsonl(tmp_path / "text" / f"{file}.jsonl", records[40 * file : 40 * file + 40])
    path = {"bucket": f"memory://{tmp_path}/store"}.get(place, str(tmp_path / place))
    [source] = dataset(tmp_path / "text").data.sources
    if place == "store":
        write_store(source, tokenizer(), tmp_path / place, 1024)
    if place == "bucket":
        write_bucket_store(source, tokenizer(), path, 1024)
    found = []
    for order in ["stream"] if place == "bucket" else ["stream", "global"]:
        data = dataset(path, 200, share_prefixes="tree", order=order)
        assert trained(data) == separate(records)
        found.append(data.counts()[0].shared_tokens)
    assert set(found) == {40 * 3 * 39}


@pytest.mark.parametrize("place", ["a.jsonl", "store"])
def test_lanes_that_read_one_file_keep_most_neighbours(tmp_path, place):
    prompts = product(range(10, 60), range(10, 50))
    records = [chat([*prompt, *[9] * 6, answer, 9]) for prompt in prompts for answer in range(10, 14)]
    [source] = dataset(write_jsonl(tmp_path / "a.jsonl", records)).data.sources
    if place == "store":
        write_store(source, tokenizer(), tmp_path / place, 1024)
    data = dataset(tmp_path / place, 256, share_prefixes="tree", order="stream", lanes=4)
    rows = list(data)
    assert trained(rows) == separate(records)
    assert data.counts()[0].shared_tokens > 0.9 * 2000 * 3 * 7
    assert sum(not inputs["input"].any() for inputs, _ in rows) <= 3


def test_trees_never_take_more_rows_than_merging(tmp_path):
    docs = []
    for prompt in range(10, 40):
        docs += [[prompt] * 3 + [50] * 6, [prompt] * 3 + [51] * 6, [prompt + 100] * 13, [prompt + 200] * 13]
    path = write_jsonl(tmp_path / "a.jsonl", map(chat, docs))
    merged, trees = (list(dataset(path, 20, share_prefixes=mode)) for mode in ("merge", "tree"))
    assert len(trees) <= len(merged) == 60


def test_a_streams_estimate_knows_what_its_records_share(tmp_path, monkeypatch):
    monkeypatch.setattr("torchtitan_packing.data.sources.samples._KEPT_RECORDS", 100)
    path = write_jsonl(tmp_path / "a.jsonl", answers(range(10, 310)))
    data = dataset(path, 256, share_prefixes="tree", order="stream", window_rows=64)
    estimate = estimate_epoch(data.data, data.state.stage, 0)
    rows = len(list(data))
    [counts] = data.counts()
    assert estimate == pytest.approx((rows, counts.tokens, counts.shared_tokens), rel=0.05)


@pytest.mark.parametrize("stage", [1, 2])
def test_a_state_from_before_sharing_stays_without(tmp_path, stage):
    path = write_jsonl(tmp_path / "a.jsonl", [chat([1, 2, 3]), chat([1, 2, 3, 4], prompt=3)])
    state = through_json(dataset(path, share_prefixes="off").state_dict())
    [saved] = state["fingerprint"]
    del saved["packing"]["share_prefixes"]
    del saved["sources"][0]["layout"]["share_prefixes"]
    assert [lengths(inputs) for inputs, _ in dataset(path, stage=stage, state=state)] == [[2, 3, 3]]
    assert [lengths(inputs) for inputs, _ in dataset(path, stage=stage)] == [[3, 5]]


@pytest.mark.parametrize(
    ("mode", "seq_len", "check"),
    [(None, 32, 3988433320), ("merge", 32, 2521444412), ("tree", 32, 2506406628), ("tree", 128, 929737363)],
)
def test_shared_rows_never_change(tmp_path, mode, seq_len, check):
    """A loader state names rows by number, so another layout would make a resume lose and repeat targets."""
    path = write_jsonl(tmp_path / "a.jsonl", list(random_chats(random.Random(0), 600, 30, [1])))
    rows = dataset(path, seq_len=seq_len, share_prefixes=mode)
    described = [(inputs["input"].tolist(), lengths(inputs, "shared_lens")) for inputs, _ in rows]
    assert zlib.crc32(repr(described).encode()) == check
