"""Positions and masks of rows whose documents share prefixes."""

from itertools import pairwise

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.attention.flex_attention import create_block_mask, create_mask

from tests.model.reference import tree_mask
from tests.segments.test_masks import LargestTensor
from tests.support.trees import columns_of_documents
from torchtitan_packing import mask_from_seq_lens, positions_from_seq_lens
from torchtitan_packing.model.decoder.flops import attended_pairs
from torchtitan_packing.segments import seq_lens_to

SEQ_LENS = torch.tensor([[5, 3, 2, 0]])
SHARED_LENS = torch.tensor([[0, 2, 0, 0]])


@st.composite
def trees(draw, lengths, sizes):
    length = draw(lengths)
    seq_lens, shared_lens = [], []
    for _ in range(2):
        cuts = draw(st.lists(st.integers(1, length - 1), min_size=1, max_size=5))
        row = [b - a for a, b in pairwise(sorted({0, length, *cuts}))]
        shared = [0]
        for before in row[:-1]:
            most = shared[-1] + before
            shared.append(most - draw(st.integers(0, most)))
        seq_lens.append(row + [0] * (6 - len(row)))
        shared_lens.append(shared + [0] * (6 - len(row)))
    return seq_lens, shared_lens, {"window": draw(st.none() | sizes), "chunk": draw(st.none() | sizes)}


def test_the_example():
    assert positions_from_seq_lens(SEQ_LENS, SHARED_LENS).tolist() == [[0, 1, 2, 3, 4, 2, 3, 4, 0, 1]]
    mask = mask_from_seq_lens(SEQ_LENS, "varlen", shared_lens=SHARED_LENS)
    assert mask.cu_seq_q.tolist() == [0, 5, 8, 10] and mask.cu_seq_k.tolist() == [0, 5, 10, 12]
    assert mask.gathered.tokens.tolist() == [0, 1, 2, 3, 4, 0, 1, 5, 6, 7, 8, 9]
    assert mask_from_seq_lens(SEQ_LENS, "varlen", shared_lens=0 * SHARED_LENS).gathered is None


@given(trees(st.integers(2, 24), st.integers(1, 9)))
@settings(max_examples=60)
def test_every_form_equals_the_masks_of_the_documents(case):
    rows, shared, options = case
    seq_lens, shared_lens, length = torch.tensor(rows), torch.tensor(shared), sum(rows[0])
    expected = tree_mask(rows, shared, **options)
    for positions, *row in zip(positions_from_seq_lens(seq_lens, shared_lens), rows, shared):
        for columns in columns_of_documents(*row):
            assert positions[columns].tolist() == list(range(len(columns)))
    assert attended_pairs(seq_lens, **options, shared_lens=shared_lens) == expected.sum()

    dense, flex, varlen = (
        mask_from_seq_lens(seq_lens, attn_type, shared_lens=shared_lens, **options)
        for attn_type in ("sdpa", "flex", "varlen")
    )
    assert torch.equal(dense, expected)
    assert torch.equal(create_mask(flex.mask_mod, 2, 1, length, length, "cpu"), expected)

    tokens = varlen.gathered.tokens if varlen.gathered else torch.arange(2 * length)
    assert (varlen.max_q, varlen.max_k) == (varlen.cu_seq_q.diff().max(), varlen.cu_seq_k.diff().max())
    flat = torch.zeros(2 * length, 2 * length, dtype=torch.bool)
    for (start, end), keys in zip(pairwise(varlen.cu_seq_q), tokens.split(varlen.cu_seq_k.diff().tolist())):
        for query in range(start, end):
            up_to_itself = keys[: len(keys) - (end - 1 - query)]
            flat[query, up_to_itself[-(varlen.window or length) :]] = True
    assert torch.equal(flat, torch.block_diag(*expected[:, 0]))


def blocks(mask, name):
    """The block list of this name as a bool tensor."""
    counts, indices = getattr(mask, f"{name}_num_blocks"), getattr(mask, f"{name}_indices")
    listed = torch.arange(indices.shape[-1]) < counts[..., None]
    return torch.zeros_like(listed).scatter(-1, indices.long(), listed)


@given(trees(st.sampled_from([128, 129, 512, 640]) | st.integers(300, 700), st.integers(1, 400)))
@settings(max_examples=40)
def test_no_needed_block_is_missing_and_no_partial_block_is_called_full(case):
    rows, shared, options = case
    dense, length = tree_mask(rows, shared, **options), sum(rows[0])
    expected = create_block_mask(lambda b, h, q, kv: dense[b, 0, q, kv], 2, None, length, length, "cpu")
    ours = mask_from_seq_lens(torch.tensor(rows), shared_lens=torch.tensor(shared), **options)
    for side in ("kv", "q"):
        assert torch.equal(blocks(ours, f"full_{side}"), blocks(expected, f"full_{side}"))
        assert (blocks(ours, side) >= blocks(expected, side)).all()
        assert not (blocks(ours, side) & blocks(ours, f"full_{side}")).any()
        if not any(options.values()):
            assert torch.equal(blocks(ours, side), blocks(expected, side))


@pytest.mark.parametrize("attn_type", ["flex", "varlen"])
def test_a_long_row_needs_no_square_tensor_and_nothing_from_the_device(attn_type):
    seq_lens, shared_lens = (seq_lens_to(torch.tensor([x]), "meta") for x in ([65536] * 2, [0, 60000]))
    with LargestTensor() as largest:
        mask_from_seq_lens(seq_lens, attn_type, shared_lens=shared_lens, window=4096)
        assert positions_from_seq_lens(seq_lens, shared_lens).is_meta
    assert 0 < largest.size <= 1024**2


@pytest.mark.parametrize(
    ("shared_lens", "message"),
    [
        ([[0, 2], [0, 0]], r"shape of seq_lens, \[2, 3\]"),
        ([[0, 2.0, 0], [0, 0, 0]], "integers"),
        ([[0, -1, 0], [0, 0, 0]], r"shared_lens\[0, 1\] is -1"),
        ([[0, 2, 6], [0, 0, 0]], r"shared_lens\[0, 2\] is 6.* 0 to 5"),
        ([[0, 0, 0], [1, 0, 0]], r"shared_lens\[1, 0\] is 1"),
        ([[0, 0, 0], [0, 0, 1]], r"shared_lens\[1, 2\] is 1"),
    ],
)
def test_impossible_shared_lens_are_refused(shared_lens, message):
    with pytest.raises(ValueError, match=message):
        positions_from_seq_lens(torch.tensor([[5, 3, 2], [6, 4, 0]]), torch.tensor(shared_lens))


def test_a_mask_that_is_not_causal_refuses_shared_lens():
    with pytest.raises(ValueError, match="shared_lens needs causal"):
        mask_from_seq_lens(SEQ_LENS, shared_lens=SHARED_LENS, causal=False)
