"""A record gives no, one or several documents, the same in every stream, state and store."""

import random
from dataclasses import replace
from itertools import count

import pytest

from tests.data.streams import (
    all_targets,
    dataset,
    documents,
    rows,
    targets,
    through_json,
    tokenizer,
    write_jsonl,
)
from torchtitan_packing import SourceConfig, UserError, register_dataset, register_transform
from torchtitan_packing.data.store.store import write_store

DOCS = documents([3, 11, 2, 5, 1, 7, 20, 4, 4, 6, 2, 9])
GROUPS = [DOCS[:1], [], DOCS[1:5], DOCS[5:7], [], DOCS[7:8], DOCS[8:]]


@pytest.fixture
def path(tmp_path):
    register_transform("Ungroup", lambda record, rng: [{"input_ids": ids} for ids in record["docs"]] or None)
    return write_jsonl(tmp_path / "a.jsonl", [{"docs": group} for group in GROUPS])


def fill_in_the_middle(record, rng):
    cut = rng.randrange(len(record["text"]))
    return {"text": f"{record['text'][cut:]}|{record['text'][:cut]}"}


@pytest.fixture
def texts(tmp_path):
    register_transform("fim", fill_in_the_middle)
    return write_jsonl(tmp_path / "a.jsonl", [{"text": "The old barge left at dawn."}] * 30)


def write(data, folder):
    return write_store(data.data.sources[0], tokenizer(), folder, 2000, seed=data.data.packing.seed)


@pytest.mark.parametrize("strategy", ["bfd", "wrapped"])
def test_every_target_comes_once_and_a_resume_is_exact_inside_a_record(path, strategy):
    data = dataset(path, transform="ungroup", strategy=strategy, window_rows=2)
    whole = rows(data)
    assert sorted(targets(whole)) == all_targets(DOCS)
    assert (data.counts()[0].documents, data.counts()[0].empty) == (12, 2)
    for drawn in range(len(whole)):
        stopped, resumed = (
            dataset(path, transform="ungroup", strategy=strategy, window_rows=2) for _ in range(2)
        )
        rows(stopped, drawn)
        resumed.load_state_dict(through_json(stopped.state_dict()))
        assert rows(resumed) == whole[drawn:]


def test_a_store_gives_the_rows_of_its_records(path, tmp_path):
    data = dataset(path, transform="ungroup", window_rows=2)
    assert write(data, tmp_path / "store").parts[0].starts == 7
    assert rows(dataset(tmp_path / "store", window_rows=2)) == rows(data)


def test_randomness_follows_the_seed_and_the_records_place(texts, tmp_path):
    def read(**options):
        return dataset(texts, 64, transform="fim", strategy="none", shuffle=False, **options)

    first = rows(read(seed=1))
    assert len({str(row) for row in first}) > 10
    assert rows(read(seed=1, rank=1, ranks=3)) == first[1::3]
    assert rows(read(seed=1, epochs=2)) == first * 2 != rows(read(seed=2, epochs=2))
    write(read(seed=1), tmp_path / "store")
    assert rows(dataset(tmp_path / "store", 64, strategy="none", shuffle=False)) == first
    with pytest.raises(UserError, match="other data"):
        write(read(seed=2), tmp_path / "store")


@pytest.mark.parametrize("kind", ["transform", "sample_processor"])
def test_the_users_code_counts_by_what_it_does(texts, tmp_path, kind):
    def read(function):
        if kind == "transform":
            register_transform("mine", lambda record, rng: function(record))
            return dataset(texts, transform="mine")
        register_dataset("mine", texts, sample_processor=function)
        return dataset("mine")

    state = (data := read(lambda record: record["text"].upper())).state_dict()
    write(data, tmp_path / "store")
    same, edited = read(lambda r: {"text": str.upper(r["text"])}), read(lambda record: record["text"].lower())
    same.load_state_dict(state)
    write(same, tmp_path / "store")
    with pytest.raises(UserError, match=f"{kind} was"):
        edited.load_state_dict(state)
    with pytest.raises(UserError, match="other data"):
        write(edited, tmp_path / "store")
    numbers = count()
    for unrepeatable in lambda record: f"{random.random()}", lambda record: f"{next(numbers)}":
        with pytest.raises(UserError, match=f"The {kind} of .* is not repeatable.*line 30"):
            read(unrepeatable)


def test_a_transform_may_change_a_loaders_record_in_place():
    records = [{"text": "a"}]
    register_dataset("mine", loader=lambda path: records, transform="grow")
    register_transform("grow", lambda record, rng: record.update(text=record["text"] + "!") or record)
    assert tokenizer().decode(targets(rows(dataset("mine", epochs=2)))) == "a!a!"


def test_an_unknown_or_failing_transform_is_named(texts):
    with pytest.raises(UserError, match="data.transform is 'typo'.*'fim'"):
        dataset(texts, transform="typo")
    register_transform("fails", lambda record, rng: record["body"])
    with pytest.raises(UserError, match="line 1: its transform raised KeyError"):
        rows(dataset(texts, transform="fails"))


@pytest.mark.parametrize("order", ["stream", "global"])
def test_each_source_has_its_own_overflow(tmp_path, order):
    long, other = documents([20, 20])
    mix = [
        SourceConfig(
            dataset=str(write_jsonl(tmp_path / "a.jsonl", [{"input_ids": long}])), overflow="truncate"
        ),
        SourceConfig(dataset=str(write_jsonl(tmp_path / "b.jsonl", [{"input_ids": other}]))),
    ]
    data = dataset("", mix=mix, order=order)
    assert sorted(targets(rows(data))) == long[1:9] + other[1:]
    with pytest.raises(UserError, match="overflow was 'truncate' and is 'drop'"):
        dataset("", mix=[replace(mix[0], overflow="drop"), mix[1]], order=order).load_state_dict(
            data.state_dict()
        )
