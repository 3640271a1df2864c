import pickle
import random
import shutil
from contextlib import closing

import numpy as np
import pytest

from tests.data.store.test_store import write_megatron
from tests.data.streams import (
    all_targets,
    dataset,
    documents,
    interleaved,
    rows,
    segments,
    streamed,
    targets,
    through_json,
    unbatched,
    write_files,
    write_ids,
    write_jsonl,
)
from torchtitan_packing import SourceConfig, UserError, merge_states
from torchtitan_packing.data.loader import StepLoader
from torchtitan_packing.data.order import schedule
from torchtitan_packing.data.packing import layout
from torchtitan_packing.data.sources.registry import register_transform
from torchtitan_packing.data.store import corpus


def shuffled(path, *arguments, **options):
    """With `cache_dir`, a block is too small for any source, so the cache is used."""
    small_blocks = {"window_rows": 1} if "cache_dir" in options else {}
    return dataset(path, *arguments, order="global", **small_blocks | options)


def some_documents(count, first=10, seed=0):
    rng = random.Random(seed)
    return documents([int(rng.lognormvariate(1.5, 1)) for _ in range(count)], first)


@pytest.fixture(autouse=True)
def small_parts(monkeypatch):
    monkeypatch.setattr(corpus, "_PART_RECORDS", 150)
    monkeypatch.setattr(layout, "_BLOCK_PIECES", 100)
    monkeypatch.setattr(schedule, "_STRIP_ROWS", 2)


DOCS = some_documents(200)


@pytest.fixture
def folder(tmp_path):
    return write_files(tmp_path / "text", DOCS, 3)


@pytest.mark.parametrize("group_rows", [0, 3])
@pytest.mark.parametrize("strategy", ["bfd", "wrapped", "none"])
def test_every_target_comes_once_an_epoch_in_another_order(folder, strategy, group_rows):
    seen = rows(shuffled(folder, strategy=strategy, epochs=2, group_rows=group_rows))
    first, second = seen[: len(seen) // 2], seen[len(seen) // 2 :]
    assert sorted(targets(first)) == sorted(targets(second)) == all_targets(DOCS)
    assert first != second
    assert all(labels == [token + 1 for token in inputs] for inputs, labels in segments(first))
    pieces = sum(-(-(len(ids) - 1) // 8) for ids in DOCS)
    assert (len(first) == pieces) if strategy == "none" else len(first) <= len(all_targets(DOCS)) / 8 + 4
    assert strategy == "wrapped" or len(segments(first)) == pieces


def test_a_sorted_file_is_shuffled_as_a_whole_unless_shuffle_is_off(tmp_path, monkeypatch):
    monkeypatch.undo()
    monkeypatch.chdir(tmp_path)
    path = write_ids(tmp_path / "sorted.jsonl", documents([2] * 4000))

    def places(**options):
        seen = [inputs[0] for inputs, _, _ in rows(shuffled(path, 2, cache_dir="cache", **options))]
        return [np.argsort(epoch) for epoch in np.reshape(seen, (-1, 4000))]

    assert np.abs(np.corrcoef([np.arange(4000), *places(epochs=2), *places(seed=1)]) - np.eye(4)).max() < 0.05
    assert places(shuffle=False)[0].tolist() == list(range(4000))


@pytest.mark.parametrize("overflow", ["split", "truncate", "drop"])
def test_the_pieces_and_counts_are_those_of_the_stream(tmp_path, overflow, caplog):
    records = [{"input_ids": ids, "labels": [-100, -100, *ids[2:]][: len(ids)]} for ids in DOCS]
    path = write_jsonl(tmp_path / "a.jsonl", [*records, {"text": 1}, {"text": "Some words."}])
    ours = shuffled(path, overflow=overflow, on_broken_record="skip")
    ours.prepare()
    assert ("tokens are lost" in caplog.text) == (overflow != "split")
    stream = streamed(path, overflow=overflow, on_broken_record="skip")
    assert sorted(segments(rows(ours))) == sorted(segments(rows(stream)))
    assert ours.counts() == stream.counts()


def test_a_record_may_give_several_documents_or_none(folder):
    def halves(record, rng):
        ids = record["input_ids"]
        return [{"input_ids": ids[:3]}, {"input_ids": ids[3:]}][: rng.randrange(3)]

    register_transform("halves", halves)
    for seed in range(2):
        ours, stream = (make(folder, transform="halves", seed=seed) for make in (shuffled, streamed))
        assert sorted(segments(rows(ours))) == sorted(segments(rows(stream)))


def test_megatron_pairs_give_the_rows_of_their_text(tmp_path):
    for file in range(3):
        write_megatron(tmp_path / f"pair{file}", DOCS[file::3], "<u2", 8)
    assert rows(shuffled(tmp_path / "pair*")) == rows(shuffled(write_files(tmp_path / "text", DOCS, 3)))


def test_refusals(tmp_path, folder):
    with pytest.raises(
        UserError, match=r"part-0.jsonl, line \d+: the document has \d+ tokens, and seq_len is 8"
    ):
        shuffled(folder, overflow="error").prepare()
    empty = write_jsonl(tmp_path / "empty.jsonl", [{"text": ""}])
    assert rows(shuffled(empty)) == []
    with pytest.raises(UserError, match="no document to train on: 1 records are empty"):
        shuffled(empty, infinite=True).prepare()
    with pytest.raises(UserError, match="data.cache_dir is memory://cache"):
        shuffled(folder, cache_dir="memory://cache", window_rows=1).prepare()
    with pytest.raises(UserError, match="packing.order was 'stream' and is 'global'"):
        shuffled(folder, stage=2).load_state_dict(streamed(folder).state_dict())
    with pytest.raises(UserError, match="seq_len was 8 and is 9.*data_stage = 2"):
        shuffled(folder, 9).load_state_dict(shuffled(folder).state_dict())


@pytest.mark.parametrize("strategy", ["bfd", "none"])
def test_a_mix_keeps_its_shares_of_the_tokens(tmp_path, strategy):
    short = write_ids(tmp_path / "short.jsonl", documents([2] * 50))
    long = write_ids(tmp_path / "long.jsonl", documents([40] * 50, 10_000))
    mix = [SourceConfig(dataset=str(short), weight=3), SourceConfig(dataset=str(long))]
    seen = targets(rows(shuffled("", 16, mix=mix, infinite=True, strategy=strategy), 1000))
    assert np.mean(np.array(seen) < 10_000) == pytest.approx(0.75, abs=0.01)


def test_ranks_share_the_rows_and_resume_at_any_world_size(folder):
    whole = rows(shuffled(folder, epochs=2, group_rows=2))
    ranks = [shuffled(folder, 8, rank, 3, epochs=2, group_rows=2, lanes=3) for rank in range(3)]
    seen = interleaved([rows(rank, 71) for rank in ranks])
    state = through_json(merge_states([rank.state_dict() for rank in ranks]))
    ranks = [shuffled(folder, 8, rank, 4, epochs=2, group_rows=2, lanes=3) for rank in range(4)]
    for rank in ranks:
        rank.load_state_dict(state)
        assert through_json(rank.state_dict()) == state
    seen += interleaved([rows(pickle.loads(pickle.dumps(rank))) for rank in ranks])
    assert seen[: len(whole)] == whole and not targets(seen[len(whole) :])


def cost(row):
    return sum(length**2 for length in row[2])


def test_balance_keeps_the_batch_and_evens_out_the_ranks(folder):
    def step(balance):
        loaders = [StepLoader(shuffled(folder, 16, r, 11, balance=balance), 2, 2) for r in range(11)]
        found = []
        for loader in loaders:
            with closing(loader):
                found.append([row for batch in next(loader).batches for row in unbatched(batch)])
        assert sorted(sum(found, [])) == sorted(rows(shuffled(folder, 16), 44))
        return np.ptp([sum(map(cost, own)) for own in found[:8]])

    assert step(True) < step(False) / 2


def test_group_rows_gives_steps_of_like_cost(folder):
    def spread(group_rows):
        costs = list(map(cost, rows(shuffled(folder, 16, group_rows=group_rows), 64)))
        return np.ptp(np.reshape(costs, (-1, 4)), axis=1).mean()

    assert spread(4) < spread(0) / 4


@pytest.mark.parametrize("overflow", ["split", "truncate"])
def test_a_longer_second_stage_gives_whole_documents_even_from_a_new_cache(tmp_path, overflow):
    docs = documents([30] * 20)
    path = write_ids(tmp_path / "long.jsonl", docs)
    first = shuffled(path, 8, overflow=overflow, cache_dir="cache")
    before = rows(first, 5)
    shutil.rmtree("cache")
    second = shuffled(path, 32, stage=2, cache_dir="cache")
    second.load_state_dict(first.state_dict())
    after = rows(second)
    untouched = [ids[:-1] for ids in docs if not set(ids) & set(targets(before))]
    assert len(untouched) >= 15 and all(ids in [inputs for inputs, _ in segments(after)] for ids in untouched)
    assert sorted(targets(before + after)) == all_targets(docs)


def test_a_stage_with_other_weights_goes_on_in_the_same_index(folder, tmp_path):
    whole, first = rows(shuffled(folder, cache_dir="cache")), shuffled(folder, cache_dir="cache")
    seen = rows(first, 50)
    new = SourceConfig(dataset=str(write_ids(tmp_path / "new.jsonl", documents([8] * 9, 50_000))))
    second = shuffled("", mix=[new, SourceConfig(dataset=str(folder), cache_dir="cache")], stage=2)
    second.load_state_dict(first.state_dict())
    later = rows(second)
    assert (
        seen + [row for row in later if row[0][0] < 50_000] == whole and len(seen + later) == len(whole) + 9
    )
