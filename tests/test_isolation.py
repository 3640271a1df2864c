"""The check on a model that is no class of ours: an embedding, and a running sum in each segment."""

import pytest
import torch

from tests.support.trees import columns_of_documents
from torchtitan_packing import isolation


def errors_of(seq_len, fault=lambda hidden: hidden, name="table"):
    model = torch.nn.ModuleDict({name: torch.nn.Embedding(50, 4)})

    def sums(ids):
        return model[name](ids).cumsum(0)

    def packed(tokens, layouts):
        rows = [torch.cat([sums(ids) for ids in row.split(layout)]) for row, layout in zip(tokens, layouts)]
        return fault(torch.stack(rows))

    subject = isolation.Subject(
        model=model,
        token_ids=torch.arange(50),
        packed=packed,
        alone=lambda documents: list(map(sums, documents)),
    )
    return isolation.measure(subject, seq_len, rows=2)


@pytest.mark.parametrize("name", ["table", "experts"])
def test_a_faint_leak_from_either_side_is_found(name):
    torch.manual_seed(0)
    assert errors_of(64, name=name).fault() is None
    for shift in (1, -1):
        errors = errors_of(64, lambda hidden, shift=shift: hidden + 5e-5 * hidden.roll(shift, 1), name)
        assert errors.leaks and errors.alone < errors.rounding


def test_a_fault_in_only_the_last_columns_is_found():
    errors = errors_of(1000, lambda hidden: hidden * (1 + 1e-3 * (torch.arange(1000) >= 996))[:, None])
    assert not errors.leaks and "gives alone" in errors.fault()


def test_no_size_of_chunk_begins_with_both_watched_documents():
    for seq_len in range(96, 2000):
        few, long, short = isolation._layout(seq_len, row=0)
        assert few + long + short == seq_len and long > seq_len - 36
        for size in range(2, 16):
            assert few % size or (few + long) % size
            assert (long - 1) % size or (short - 1) % size


def errors_of_trees(
    seq_len, read=lambda shared_lens: shared_lens, name="table", dtype=torch.float32, weight=1
):
    """`read` gives the model's view of a row's shared_lens."""
    model = torch.nn.ModuleDict({name: torch.nn.Embedding(50, 4, dtype=dtype)})

    def mixed(embedded):
        return embedded + weight * embedded.cumsum(0) / torch.arange(1, len(embedded) + 1)[:, None]

    def packed(tokens, layouts, shared_lens):
        parts = []
        for row, lengths, shared in zip(model[name](tokens), layouts, shared_lens):
            documents = columns_of_documents(lengths, read(shared))
            parts += [mixed(row[columns])[-length:] for columns, length in zip(documents, lengths)]
        return torch.cat(parts).unflatten(0, tokens.shape)

    subject = isolation.Subject(
        model=model,
        token_ids=torch.arange(50),
        packed=packed,
        alone=lambda documents: [mixed(model[name](ids)) for ids in documents],
    )
    return isolation.measure_trees(subject, seq_len, rows=2)


@pytest.mark.parametrize("name", ["table", "experts"])
def test_branches_pass_only_if_each_sees_its_own_document(name):
    torch.manual_seed(0)
    for seq_len in (*range(1, 30), 300):
        assert errors_of_trees(seq_len, name=name).fault() is None
    assert errors_of_trees(300, lambda shared: [n and n + 1 for n in shared], name).leaks
    assert "gives alone" in errors_of_trees(300, lambda shared: [n and n - 1 for n in shared], name).fault()
    # A branch of a branch takes the trunk's tokens in place of its parent's.
    assert "alone" in errors_of_trees(300, lambda s: [*s[:3], s[2], s[4]], name).fault()


def test_a_model_that_ignores_shared_lens_is_found_though_rounding_could_explain_its_error():
    torch.manual_seed(0)
    errors = errors_of_trees(300, lambda shared: [0] * len(shared), dtype=torch.bfloat16, weight=0.1)
    assert errors.alone < errors.rounding and "does not see" in errors.fault()
    assert errors_of_trees(300, dtype=torch.bfloat16, weight=0.1).fault() is None
    assert errors_of_trees(300, weight=0).fault() is None  # as where attention's output starts at zero
