import pytest
import torch

from torchtitan_packing.segments import (
    mask_from_seq_lens,
    positions_from_attention_mask,
    positions_from_seq_lens,
    seq_lens_from_attention_mask,
    seq_lens_to,
)


@pytest.mark.parametrize(
    ("seq_lens", "positions"),
    [
        ([[2, 1, 3, 0]], [[0, 1, 0, 0, 1, 2]]),
        ([[2, 1, 1, 3]], [[0, 1, 0, 0, 0, 1, 2]]),
        ([[3, 0, 0, 0, 0, 0], [1, 2, 0, 0, 0, 0]], [[0, 1, 2], [0, 0, 1]]),
        ([[0, 2, 0, 1]], [[0, 1, 0]]),
        ([[0], [0]], [[], []]),
    ],
)
def test_positions_restart_in_each_segment(seq_lens, positions):
    result = positions_from_seq_lens(torch.tensor(seq_lens))
    assert result.dtype == torch.int64
    assert result.tolist() == positions


@pytest.mark.parametrize("dtype", [torch.int8, torch.uint8, torch.int16, torch.uint16, torch.int32])
def test_narrow_integers_do_not_overflow(dtype):
    seq_lens = torch.tensor([[100, 100, 100]]).to(dtype)
    assert positions_from_seq_lens(seq_lens).tolist() == [list(range(100)) * 3]
    assert mask_from_seq_lens(seq_lens, "varlen").cu_seq_q.tolist() == [0, 100, 200, 300]


@pytest.mark.parametrize("function", [positions_from_seq_lens, mask_from_seq_lens])
@pytest.mark.parametrize(
    ("seq_lens", "message"),
    [
        ([[2, 2], [2, 1]], "row 0 sums to 4 and row 1 to 3"),
        ([[5, -1]], "negative length -1"),
        ([2, 2], "shape"),
        ([[2.0, 2.0]], "integers"),
        ([[True, True]], "integers"),
    ],
)
def test_bad_seq_lens_are_refused(function, seq_lens, message):
    with pytest.raises(ValueError, match=message):
        function(torch.tensor(seq_lens))


@pytest.mark.parametrize("dtype", [torch.int64, torch.bool, torch.float32])
def test_padded_rows(dtype):
    mask = torch.tensor([[0, 0, 1, 1, 1], [1, 1, 1, 0, 0], [0, 1, 1, 0, 0], [0] * 5, [1] * 5]).to(dtype)
    positions = positions_from_attention_mask(mask)
    assert positions.dtype == torch.int64
    assert positions.tolist() == [[0, 0, 0, 1, 2], [0, 1, 2, 0, 0], [0, 0, 1, 0, 0], [0] * 5, [0, 1, 2, 3, 4]]
    assert seq_lens_from_attention_mask(mask).tolist() == [
        [2, 3, 0],
        [3, 2, 0],
        [1, 2, 2],
        [5, 0, 0],
        [5, 0, 0],
    ]


@pytest.mark.parametrize(
    ("mask", "message"), [([[1, 1, 1], [1, 0, 1]], "Row 1"), ([[1, 1, 2]], "only 0 and 1"), ([1, 1], "shape")]
)
def test_masks_that_are_not_padding_are_refused(mask, message):
    with pytest.raises(ValueError, match=message):
        seq_lens_from_attention_mask(torch.tensor(mask))


def test_nothing_is_read_back_from_the_device():
    """A meta tensor has no values, so any device-to-host copy raises."""
    host = torch.tensor([[100, 200, 0], [1, 2, 297]])
    seq_lens = seq_lens_to(host, "meta")
    assert positions_from_seq_lens(seq_lens).shape == (2, 300)
    assert mask_from_seq_lens(seq_lens, "sdpa", window=3).is_meta
    assert mask_from_seq_lens(seq_lens, "flex", chunk=64).kv_indices.is_meta
    varlen = mask_from_seq_lens(seq_lens, "varlen")
    assert varlen.cu_seq_q.is_meta and varlen.max_q == 297
    with pytest.raises(NotImplementedError, match="meta"):
        positions_from_seq_lens(host.to("meta"))


@pytest.mark.parametrize("inference", [False, True])
def test_the_host_copy_is_not_used_after_a_change_in_place(inference):
    with torch.inference_mode(inference):
        seq_lens = seq_lens_to(torch.tensor([[2, 2]]), "meta")
        assert positions_from_seq_lens(seq_lens).shape == (1, 4)
        with pytest.raises(NotImplementedError, match="meta"):
            positions_from_seq_lens(seq_lens.mul_(2))
