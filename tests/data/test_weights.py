"""Loss weights, from a record to a batch. Every token id is unique, so a label names its weight."""

import pytest
import torch
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

from tests.data.streams import dataset, documents, write_jsonl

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
        assert ("loss_weights" in inputs) == bool((weights[is_target] != 1).any())
        found += zip(labels[is_target].tolist(), weights[is_target].tolist())
    return sorted(found)


@pytest.mark.parametrize("order", ["global", "stream"])
def test_every_piece_of_a_record_has_its_weight(tmp_path, order):
    assert trained(dataset(write_weighted(tmp_path / "a.jsonl"), order=order)) == expected()


@pytest.mark.parametrize("loader, workers", [(DataLoader, 0), (DataLoader, 1), (StatefulDataLoader, 1)])
def test_rows_with_and_without_weights_collate(tmp_path, loader, workers):
    docs = documents([8] * 6)
    weights = [1, 2, 2, 1, 1, 1]
    rows = dataset(write_weighted(tmp_path / "a.jsonl", weights, docs), strategy="none", shuffle=False)
    assert trained(loader(rows, batch_size=2, num_workers=workers)) == expected(weights, docs)


@pytest.mark.parametrize("order", ["global", "stream"])
@pytest.mark.parametrize("overflow", ["split", "truncate"])
def test_by_record_the_targets_of_a_record_share_its_weight(tmp_path, order, overflow):
    path = write_weighted(tmp_path / "a.jsonl")
    found = trained(dataset(path, order=order, overflow=overflow, loss_reduction="record"))
    docs = DOCS if overflow == "split" else [ids[:9] for ids in DOCS]
    wanted = expected([weight / (len(ids) - 1) for ids, weight in zip(docs, WEIGHTS)], docs)
    assert dict(found) == pytest.approx(dict(wanted))
