from itertools import pairwise

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.attention.flex_attention import create_block_mask, create_mask
from torch.utils._python_dispatch import TorchDispatchMode

from tests.model.reference import looped_mask
from torchtitan_packing.segments import mask_from_seq_lens

LISTS = [
    f"{full}{side}_{part}"
    for full in ("", "full_")
    for side in ("kv", "q")
    for part in ("num_blocks", "indices")
]


@st.composite
def cases(draw, lengths, sizes):
    length = draw(lengths)
    cuts = st.lists(st.integers(0, length) | sizes.map(lambda n: min(n, length)), max_size=4)
    rows = [[b - a for a, b in pairwise(sorted({0, length, *draw(cuts)}))] for _ in range(2)]
    options = {
        "causal": draw(st.booleans()),
        "window": draw(st.none() | sizes),
        "chunk": draw(st.none() | sizes),
    }
    return [row + [0] * (5 - len(row)) for row in rows], options


@given(cases(st.integers(1, 24), st.integers(1, 9)))
@settings(max_examples=60)
def test_every_form_equals_the_double_loop(case):
    rows, options = case
    seq_lens, expected, length = torch.tensor(rows), looped_mask(rows, **options), sum(rows[0])
    dense = mask_from_seq_lens(seq_lens, "sdpa", **options)
    assert dense.dtype == torch.bool and torch.equal(dense, expected)

    mask_mod = mask_from_seq_lens(seq_lens, "flex", **options).mask_mod
    assert torch.equal(create_mask(mask_mod, 2, 1, length, length, "cpu"), expected)

    varlen = mask_from_seq_lens(seq_lens, "varlen", **options)
    segments = varlen.cu_seq_q.diff().tolist()
    assert varlen.max_q == varlen.max_k == max(segments)
    flat = looped_mask([segments], varlen.causal, varlen.window)
    assert torch.equal(flat[0, 0], torch.block_diag(*expected[:, 0]))


EDGES = st.sampled_from([1, 127, 128, 129, 255, 256, 257, 384, 512, 640])


@given(cases(EDGES | st.integers(300, 700), EDGES | st.integers(1, 400)))
@settings(max_examples=60)
def test_block_lists_equal_create_block_masks(case):
    rows, options = case
    seq_lens, length = torch.tensor(rows), sum(rows[0])
    dense = mask_from_seq_lens(seq_lens, "sdpa", **options)
    expected = create_block_mask(lambda b, h, q, kv: dense[b, 0, q, kv], 2, None, length, length, "cpu")
    ours = mask_from_seq_lens(seq_lens, **options)
    assert ours.shape == expected.shape
    for name in LISTS:
        torch.testing.assert_close(getattr(ours, name), getattr(expected, name), msg=name)
        assert getattr(ours, name).is_contiguous()


def test_varlen_metadata():
    mask = mask_from_seq_lens(torch.tensor([[2, 1, 1, 3]]), "varlen")
    assert mask.cu_seq_q.dtype == mask.cu_seq_k.dtype == torch.int32
    assert mask.cu_seq_q.tolist() == mask.cu_seq_k.tolist() == [0, 2, 3, 4, 7]
    assert type(mask.max_q) is int and mask.max_q == 3


@pytest.mark.parametrize(
    ("options", "window_size"),
    [
        ({}, (-1, 0)),
        ({"window": 3}, (2, 0)),
        ({"causal": False}, (-1, -1)),
        ({"causal": False, "window": 3}, (2, 2)),
    ],
)
def test_the_kernels_window(options, window_size):
    assert mask_from_seq_lens(torch.tensor([[9]]), "varlen", **options).window_size == window_size


@pytest.mark.parametrize(
    ("options", "seen"),
    [
        ({"window": 3}, [[2], [2, 3], [2, 3, 4], [3, 4, 5], [4, 5, 6]]),
        ({"chunk": 3}, [[2], [2, 3], [2, 3, 4], [5], [5, 6]]),
    ],
)
def test_windows_and_chunks_count_from_the_documents_start(options, seen):
    mask = mask_from_seq_lens(torch.tensor([[2, 5]]), "sdpa", **options)[0, 0]
    assert [row.nonzero().flatten().tolist() for row in mask[2:]] == seen


@pytest.mark.parametrize("options", [{"attn_type": "flash"}, {"window": 0}, {"chunk": -1}])
def test_bad_options_are_refused(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        mask_from_seq_lens(torch.tensor([[2, 5]]), **options)


class LargestTensor(TorchDispatchMode):
    size = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor):
            self.size = max(self.size, result.numel())
        return result


@pytest.mark.parametrize(
    ("attn_type", "length", "most"), [("flex", 131072, 1024**2), ("varlen", 131072, 100)]
)
def test_a_long_row_needs_no_square_tensor(attn_type, length, most):
    with LargestTensor() as largest:
        mask_from_seq_lens(torch.tensor([[1000, length - 1000]]), attn_type, window=4096)
    assert 0 < largest.size <= most
