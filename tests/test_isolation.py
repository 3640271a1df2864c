"""The check on a model that is no class of ours: an embedding, and a running sum in each segment."""

import pytest
import torch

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
