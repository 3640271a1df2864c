"""Loss weights, from a record to a batch. Every token id is unique, so a label names its weight."""

import json
from itertools import islice
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset
from torchdata.stateful_dataloader import StatefulDataLoader

from tests.data.documents.test_shapes import ANSWER, ASK, save
from tests.data.migrate.test_released_chats import FORGETFUL
from tests.data.streams import dataset, documents, rows, targets, through_json, tokenizer, write_jsonl
from tests.released import record_weights
from tests.training.plan.jobs import SHORT_ROWS, column, train
from torchtitan_packing import SourceConfig, UserError, register_transform
from torchtitan_packing.data.store import bucket, store

DOCS = documents([3, 20, 5, 7, 2, 6, 11, 4])
WEIGHTS = [1, 0.5, 0, 2, 1, 1, 3, 1]


def write_weighted(path, weights=WEIGHTS, docs=DOCS):
    return write_jsonl(path, [{"input_ids": ids, "weight": weight} for ids, weight in zip(docs, weights)])


def expected(weights=WEIGHTS, docs=DOCS):
    return sorted((token, weight) for ids, weight in zip(docs, weights) if weight for token in ids[1:])


def trained(rows_or_batches):
    """Each target with its weight."""
    found = []
    for inputs, labels in rows_or_batches:
        is_target = labels != -100
        weights = inputs.get("loss_weights", is_target.float())
        assert weights.dtype == torch.float32 and not weights[~is_target].any()
        found += zip(labels[is_target].tolist(), weights[is_target].tolist())
    return sorted(found)


@pytest.mark.parametrize("order", ["global", "stream"])
def test_every_piece_of_a_record_has_its_weight(tmp_path, order):
    assert trained(dataset(write_weighted(tmp_path / "a.jsonl"), order=order)) == expected()


@pytest.mark.parametrize("name", [" Weight", "Sample Weight", "lossWeight", "loss-weights"])
def test_a_weight_column_as_people_spell_it(tmp_path, name):
    cells = ["", "5e-1", "-0", " 2", "TRUE", "1e0", "+3", [1] * len(DOCS[-1])]
    lines = [f'"{ids}","{cell}"' for ids, cell in zip(DOCS, cells)]
    (tmp_path / "a.csv").write_text("\n".join([f"input_ids,{name}", *lines]))
    assert trained(dataset(tmp_path / "a.csv")) == expected()


@pytest.mark.parametrize(
    "record",
    [{"text": "a", "weight": "0,5"}, {"messages": [ASK, ANSWER | {"weight": "0,5"}]}],
    ids=["column", "turn"],
)
def test_a_decimal_comma_is_refused_with_an_example(tmp_path, record):
    with pytest.raises(UserError, match=r"line 1: .* '0,5'.* such as 0\.5"):
        list(dataset(write_jsonl(tmp_path / "a.jsonl", [record]), chat_template=FORGETFUL))


def test_each_token_of_a_split_record_keeps_its_own_weight(tmp_path):
    record = {"input_ids": DOCS[1], "loss_weights": DOCS[1]}
    assert trained(dataset(write_jsonl(tmp_path / "a.jsonl", [record]))) == [(n, n) for n in DOCS[1][1:]]


@pytest.mark.parametrize("loader, workers", [(DataLoader, 0), (DataLoader, 1), (StatefulDataLoader, 1)])
def test_rows_with_and_without_weights_collate(tmp_path, loader, workers):
    docs = documents([8] * 6)
    weights = [1, 2, 2, 1, 1, 1]
    data = dataset(write_weighted(tmp_path / "a.jsonl", weights, docs), strategy="none", shuffle=False)
    batches = list(loader(data, batch_size=2, num_workers=workers))
    assert trained(batches) == expected(weights, docs)
    assert ["loss_weights" in inputs for inputs, _ in batches] == [True, True, False]


def by_first_keys(rows):
    inputs, labels = zip(*rows)
    return {key: torch.stack([own[key] for own in inputs]) for key in inputs[0]}, torch.stack(labels)


def if_the_first_has_it(rows):
    inputs, labels = zip(*rows)
    keys = [key for key in ("loss_weights", "shared_lens") if key in inputs[0]]
    return {key: torch.stack([own[key] for own in inputs]) for key in keys}, torch.stack(labels)


class Copying(IterableDataset):
    def __init__(self, inner):
        self.inner = inner

    def __iter__(self):
        return (({**inputs}, labels) for inputs, labels in self.inner)


OWN_BATCHING = {
    "first keys": lambda data: DataLoader(data, 2, collate_fn=by_first_keys),
    "if the first has it": lambda data: DataLoader(data, 2, collate_fn=if_the_first_has_it),
    "wrapper": lambda data: DataLoader(Copying(data), 2),
}


@pytest.mark.parametrize("order", ["global", "stream"])
@pytest.mark.parametrize("batching", OWN_BATCHING.values(), ids=OWN_BATCHING)
def test_batching_of_ones_own_keeps_weights_and_branches(tmp_path, batching, order):
    docs = documents([8] * 4)
    path = write_weighted(tmp_path / "a.jsonl", [1, 1, 1, 2], docs)
    data = dataset(path, strategy="none", shuffle=False, order=order)
    assert trained(batching(data)) == expected([1, 1, 1, 2], docs)

    answers = [docs[0], docs[1][:6], [*docs[1][:4], 5, 6]]
    path = write_jsonl(
        tmp_path / "b.jsonl", [{"input_ids": a, "labels": [-100] * 2 + a[2:]} for a in answers]
    )
    [(inputs, labels)] = batching(dataset(path, shuffle=False, order=order, share_prefixes="tree"))
    assert inputs["shared_lens"].sum(1).tolist() == [0, 3]
    assert inputs["loss_weights"].sum() == sum(len(ids) - 2 for ids in answers)


def test_a_weight_that_comes_late_in_a_stream_is_kept_or_refused(tmp_path):
    docs = documents([8] * 4)
    weights = [1, 1, 1, 2]
    plain = write_weighted(tmp_path / "a.jsonl", weights[:3], docs[:3])
    late = write_weighted(tmp_path / "b.jsonl", weights[3:], docs[3:])
    mix = [SourceConfig(dataset=str(plain), weight=9), SourceConfig(dataset=str(late))]

    def data():
        return dataset(None, mix=mix, strategy="none", order="stream")

    assert "loss_weights" not in next(iter(data()))[0]
    for collate in None, by_first_keys, if_the_first_has_it:
        assert trained(DataLoader(data(), 4, collate_fn=collate)) == expected(weights, docs)
    with pytest.raises(UserError, match="loss_weights.*default_collate"):
        list(DataLoader(Copying(data()), 4))


@pytest.mark.parametrize("order", ["global", "stream"])
@pytest.mark.parametrize("overflow", ["split", "truncate"])
def test_by_record_the_targets_of_a_record_share_its_weight(tmp_path, order, overflow):
    path = write_weighted(tmp_path / "a.jsonl")
    found = trained(dataset(path, order=order, overflow=overflow, loss_reduction="record"))
    docs = DOCS if overflow == "split" else [ids[:9] for ids in DOCS]
    wanted = expected([weight / (len(ids) - 1) for ids, weight in zip(docs, WEIGHTS)], docs)
    assert dict(found) == pytest.approx(dict(wanted))


def test_the_trainer_reduces_by_record_and_validates_by_token():
    """By record, weights in proportion to the records' targets give the loss by token."""
    write_weighted(Path("even.jsonl"), [1] * 8)
    write_weighted(Path("by_length.jsonl"), [len(ids) - 1 for ids in DOCS])
    write_weighted(Path("held_out.jsonl"), [1] * 8, documents([3, 20], 500))
    for name, reduction in ("even", "token"), ("by_length", "record"):
        flags = (
            f"--training.dataset {name}.jsonl --training.loss_reduction {reduction} --job.dump_folder {name}"
        )
        assert train(SHORT_ROWS, flags, "--training.steps 2 --validation.dataset held_out.jsonl") == 0
    for key in "loss", "val_loss":
        assert column(key, "even") and column(key, "by_length") == pytest.approx(column(key, "even"), 1e-5)


def test_the_batches_that_accelerate_joins_have_the_same_keys(tmp_path, monkeypatch):
    from accelerate.utils import concatenate

    monkeypatch.setattr("torchtitan_packing.data.dataset._rows_shared_out", lambda _: 2)
    docs = documents([8] * 6)
    weights = [1, 2, 2, 1, 1, 1]
    data = dataset(write_weighted(tmp_path / "a.jsonl", weights, docs), strategy="none", shuffle=False)
    batches = list(DataLoader(data))
    assert trained(map(concatenate, zip(batches[::2], batches[1::2]))) == expected(weights, docs)


# Records


def text_by_weight(data):
    found = {}
    for inputs, labels in data:
        for label, weight in zip(labels.tolist(), inputs["loss_weights"].tolist()):
            if weight:
                found.setdefault(round(weight, 5), []).append(label)
    return {weight: tokenizer().decode(ids) for weight, ids in found.items()}


KINDS = {
    "text": {"text": "Yes."},
    "ids": {"input_ids": [5, *tokenizer().encode("Yes.", add_bos=False, add_eos=False)]},
    "chat": {"messages": [ASK, ANSWER]},
    "completion": {"prompt": "Open?", "completion": "Yes."},
    "preference": {"prompt": "Open?", "chosen": "Yes.", "rejected": "No."},
}


@pytest.mark.parametrize("kind", KINDS)
def test_any_record_in_any_format_takes_a_weight_and_the_log_says_so_once(tmp_path, caplog, kind):
    for name, key in ("a.jsonl", "weight"), ("a.csv", "Loss_Weight"), ("a.parquet", "loss_scale"):
        caplog.clear()
        path = save(tmp_path / name, *(KINDS[kind] | {key: weight} for weight in (0.25, 0.0, 3.0)))
        assert text_by_weight(dataset(path, 64)) == {0.25: "Yes.", 3: "Yes."}
        assert caplog.text.count(f"{key!r} weights the loss") == 1


def test_an_ignored_column_weights_nothing(tmp_path, caplog):
    path = write_weighted(tmp_path / "a.jsonl", ["12 kg", 0, *WEIGHTS[2:]])
    assert trained(dataset(path, ignore_columns=["weight"])) == expected([1] * 8) and not caplog.text


def test_a_transform_can_give_each_of_its_records_a_weight(tmp_path):
    halves = [{"text": "Yes.", "weight": torch.tensor(0.5)}, {"text": "No.", "weight": None}]
    register_transform("halves", lambda record, rng: halves)
    path = write_jsonl(tmp_path / "a.jsonl", [{"weight": "unread"}])
    assert text_by_weight(dataset(path, 64, transform="halves")) == {0.5: "Yes.", 1: "No."}


@pytest.mark.parametrize("template", [None, FORGETFUL], ids=["one document", "several"])
def test_the_weights_of_a_record_and_its_turn_multiply(tmp_path, template):
    answers = [{"weight": 0.5}, {"loss_scale": "3", "train": True}, {"weight": 0}, {}]
    turns = [m for n, own in enumerate(answers) for m in (ASK, ANSWER | {"content": f"{n}"} | own)]
    path = write_jsonl(tmp_path / "a.jsonl", [{"messages": turns, "weight": 2}])
    found = text_by_weight(dataset(path, 256, chat_template=template))
    assert {weight: text[-1] for weight, text in found.items()} == {1: "0", 6: "1", 2: "3"}

    by_token = trained(dataset(path, 256, chat_template=template))
    by_record = trained(dataset(path, 256, chat_template=template, loss_reduction="record"))
    assert [w * len(by_token) for _, w in by_record] == pytest.approx([w for _, w in by_token])


@pytest.mark.parametrize("key", ["loss_weights", "weights", "loss_scale", "loss_mask"])
@pytest.mark.parametrize("name", ["a.jsonl", "a.csv", "a.parquet"])
def test_each_token_can_have_a_weight(tmp_path, name, key):
    record = {"input_ids": [9, 10, 11, 12, 13, 14], "attention_mask": [0, 1, 1, 1, 1, 1], "weight": 2}
    record |= {"labels": [9, 10, 11, 12, 13, -100], key: [7.0, 7.0, 0.5, 0.0, 2.0, 7.0]}
    assert trained(dataset(save(tmp_path / name, record))) == [(11, 1), (13, 4)]


REFUSED = [
    *(({"text": "a", "weight": bad}, "'weight' is") for bad in (-1, float("nan"), "inf", "12 kg", [1, 2])),
    ({"text": "a", "weight": 1e30, "loss_scale": 1e30}, "float32"),
    ({"input_ids": [5, 6], "loss_weights": [1, -1]}, "loss_weights are not all"),
    ({"input_ids": [5, 6], "loss_weights": [1, None]}, "loss_weights are not all"),
    ({"input_ids": [5, 6], "loss_weights": [1]}, "2 input_ids and 1 loss_weights"),
    ({"messages": [ASK, ANSWER | {"weight": float("nan")}]}, "weight nan"),
    ({"messages": [ASK, ANSWER | {"masked": 0.5}]}, "masked 0.5"),
    ({"messages": [ASK, ANSWER], "loss": 2.3}, "'loss' is '2.3'"),
]


@pytest.mark.parametrize(("record", "message"), REFUSED)
def test_what_is_no_weight_is_refused_by_name(tmp_path, record, message):
    with pytest.raises(UserError, match=f"line 1: .*{message}"):
        rows(dataset(write_jsonl(tmp_path / "a.jsonl", [record])))


# Stores, caches and states

LATE = [1] * 7 + [0.5]


@pytest.fixture
def parts(tmp_path, monkeypatch):
    """A source whose store has a part without weights, and one whose last chunk has the first weight."""
    monkeypatch.setattr(store, "_CHUNK_TOKENS", 8)
    monkeypatch.setattr(store, "_LEAST_PART_BYTES", 1)
    write_weighted(tmp_path / "text/0.jsonl", LATE[:2], DOCS[:2])
    write_weighted(tmp_path / "text/1.jsonl", LATE[2:], DOCS[2:])
    return dataset(tmp_path / "text").data.sources[0]


def write(source, folder, **options):
    return store.write_store(source, tokenizer(), Path(folder), 1024, **options)


def test_stores_and_the_cache_keep_weights(parts, monkeypatch):
    monkeypatch.setattr("fsspec.implementations.memory.MemoryFileSystem.store", {})
    assert write(parts, "store").version == 4
    assert [file.name for file in Path("store").glob("*weights*")] == ["1.weights.bin"]
    bucket.write_bucket_store(parts, tokenizer(), "memory://weights/store", 1024)
    for path, order in ("store", "global"), ("store", "stream"), ("memory://weights/store", "stream"):
        assert trained(dataset(path, order=order)) == expected(LATE)
    assert trained(dataset(parts.name, window_rows=1)) == expected(LATE)

    file = Path("store/1.weights.bin")
    file.write_bytes(file.read_bytes()[::-1])
    with pytest.raises(UserError, match="fail their checksum"):
        store.check_store(Path("store"))


def test_a_store_without_weights_names_none(tmp_path):
    source = dataset(write_weighted(tmp_path / "a.jsonl", [1, 0] * 4)).data.sources[0]
    assert write(source, "store").version == 3
    assert not any("has_weights" in file.read_text() for file in Path("store").glob("*.json"))


def test_a_writer_that_is_killed_at_any_chunk_writes_the_same_bytes(parts):
    chunks = []
    write(parts, "whole", progress=chunks.append)
    for last in range(len(chunks)):
        with pytest.raises(IndexError):
            write(parts, f"{last}", progress=lambda _, left=[0] * last: left.pop())
        write(parts, f"{last}")
        assert all(f.read_bytes() == Path(f"{last}/{f.name}").read_bytes() for f in Path("whole").iterdir())


def test_tokenize_does_not_pass_off_a_store_whose_weights_were_ignored(parts):
    write(parts, "store")
    begun = store.Manifest(store.read_manifest(Path("store")).identity, "<u2")  # as releases wrote it
    store.write_json(Path("store/store-source.json"), begun, store.MANIFEST_JSON)
    with pytest.raises(UserError, match="earlier release.*weights"):
        write(parts, "store")


@pytest.mark.parametrize("order", ["global", "stream"])
def test_a_new_stage_keeps_the_weights_of_what_is_left(tmp_path, order):
    path = write_weighted(tmp_path / "a.jsonl")
    first = dataset(path, order=order)
    seen = list(islice(first, 3))
    seen += dataset(path, 5, order=order, stage=2, state=through_json(first.state_dict()))
    assert trained(seen) == expected()


@pytest.mark.parametrize("case", record_weights.CASES)
def test_a_run_of_an_earlier_release_goes_on_without_weights(case):
    saved = json.loads(record_weights.FILE.read_text())[case]
    data = record_weights.open_case(case, state=saved["state"])
    state = through_json(data.state_dict())
    assert targets(rows(data)) == saved["targets"]
    later = record_weights.open_case(case, 5, stage=2, state=state)
    assert trained(later) == sorted((token, 1) for token in saved["targets"])


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet"])
@pytest.mark.parametrize("weights", [None, LATE])
def test_a_cache_entry_of_an_earlier_release_serves_a_new_run_only_without_weights(tmp_path, name, weights):
    save(tmp_path / f"0{name}", *({"input_ids": ids} for ids in DOCS[:7]))
    save(tmp_path / f"1{name}", {"input_ids": DOCS[7]} | ({"weight": 0.5} if weights else {}))
    settings = {"window_rows": 1, "cache_dir": "cache"}
    state = through_json(dataset(tmp_path, **settings).state_dict())
    del state["fingerprint"][0]["sources"][0]["reads_weights"]  # This makes the entry that a release made.
    old = dataset(tmp_path, state=state, **settings)
    assert trained(old) == expected([1] * 8)
    assert trained(dataset(tmp_path, **settings)) == expected(weights or [1] * 8)
    assert len(list(Path("cache").glob("*/store"))) == (2 if weights else 1)
