"""Validates `seq_lens` and `shared_lens` on the host, and computes positions from them."""

from dataclasses import dataclass

import torch
from torch import Tensor

_HOST_COPY = "_seq_lens_on_host"


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """Moves `tensor` to `device` without making the host wait for the GPU."""
    if tensor.is_cpu and device.type == "cuda":
        return tensor.contiguous().pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def seq_lens_to(seq_lens: Tensor, device: torch.device | str) -> Tensor:
    """Moves `seq_lens` or `shared_lens` to `device`, and attaches a host copy of its values to the result.

    Shapes and the longest segment are read from that copy, so computing positions and masks needs no
    device-to-host sync. A device tensor without the copy costs one sync per call.
    """
    # The version counter shows whether the host copy is stale, and inference tensors have no such counter.
    with torch.inference_mode(False):
        moved = upload(seq_lens, torch.device(device))
    if seq_lens.is_cpu and not moved.is_cpu:
        setattr(moved, _HOST_COPY, (seq_lens.clone(), moved._version))
    return moved


def _on_host(seq_lens: Tensor) -> Tensor:
    values, version = getattr(seq_lens, _HOST_COPY, (None, None))
    return values if values is not None and version == seq_lens._version else seq_lens.cpu()


def _check_integers(name: str, tensor: Tensor) -> None:
    if tensor.is_floating_point() or tensor.is_complex() or tensor.dtype == torch.bool:
        raise ValueError(f"{name} must hold integers, but its dtype is {tensor.dtype}.")


def _checked_shared(shared_lens: Tensor, lengths_BS: Tensor) -> Tensor | None:
    """Returns the shared length of each segment, or None if all are 0."""
    _check_integers("shared_lens", shared_lens)
    if shared_lens.shape != lengths_BS.shape:
        raise ValueError(
            f"shared_lens must have the shape of seq_lens, {list(lengths_BS.shape)}, "
            f"not {list(shared_lens.shape)}."
        )
    shared_BS = _on_host(shared_lens).long()
    is_segment = lengths_BS != 0
    most_BS = torch.zeros_like(shared_BS)
    most_BS[is_segment] = (shared_BS + lengths_BS)[is_segment].roll(1)
    most_BS[is_segment.cumsum(1) == 1] = 0
    wrong_BS = (shared_BS < 0) | (shared_BS > most_BS)
    if wrong_BS.any():
        row, index = wrong_BS.nonzero()[0].tolist()
        raise ValueError(
            f"shared_lens[{row}, {index}] is {int(shared_BS[row, index])}, but must be from 0 to "
            f"{int(most_BS[row, index])}. A segment shares at most the whole document before it in its row, "
            "and a length of 0 shares nothing."
        )
    return shared_BS[is_segment] if shared_BS.any() else None


@dataclass(frozen=True)
class Segments:
    """The segments of a batch, row after row."""

    lengths: Tensor
    """int64 on the host, all positive, summing to B * T."""
    shape: tuple[int, int]
    """(B, T)."""
    device: torch.device
    """The device on which results are returned."""
    shared: Tensor | None = None
    """int64 on the host: the tokens that each segment takes from the document before it. None if none does."""

    @classmethod
    def of(cls, seq_lens: Tensor, shared_lens: Tensor | None = None) -> "Segments":
        """Checks both, and drops the lengths that are 0."""
        _check_integers("seq_lens", seq_lens)
        if seq_lens.ndim != 2:
            raise ValueError(f"seq_lens must be [rows, segments], but its shape is {list(seq_lens.shape)}.")
        lengths_BS = _on_host(seq_lens).long()
        lengths = lengths_BS[lengths_BS != 0]
        if (lengths < 0).any():
            raise ValueError(f"seq_lens holds the negative length {int(lengths.min())}.")
        sums = lengths_BS.sum(1).tolist()
        for row, total in enumerate(sums):
            if total != sums[0]:
                raise ValueError(
                    f"Every row of seq_lens must sum to the row length, but row 0 sums to {sums[0]} and "
                    f"row {row} to {total}. List a row's padding as a segment of its own."
                )
        shared = None if shared_lens is None else _checked_shared(shared_lens, lengths_BS)
        return cls(lengths, (len(sums), sums[0] if sums else 0), seq_lens.device, shared)

    def in_chunks(self, chunk: int) -> "Segments":
        """Cuts each segment every `chunk` tokens, counted from the segment's start. Nothing may be shared."""
        assert self.shared is None
        counts = (self.lengths + chunk - 1) // chunk
        lengths = self.lengths.new_full((int(counts.sum()),), chunk)
        lengths[counts.cumsum(0) - 1] = self.lengths - (counts - 1) * chunk
        return Segments(lengths, self.shape, self.device)

    def starts(self) -> Tensor:
        """[B, T] int64: the column at which each token's segment starts."""
        return self._per_token(self._start_columns())

    def ends(self) -> Tensor:
        """[B, T] int64: the column after each token's segment."""
        return self._per_token(self._start_columns() + self.lengths)

    def positions(self) -> Tensor:
        """[B, T] int64: each token's index in its document."""
        origins = self._start_columns() if self.shared is None else self._start_columns() - self.shared
        return torch.arange(self.shape[1], device=self.device) - self._per_token(origins)

    def _start_columns(self) -> Tensor:
        return (self.lengths.cumsum(0) - self.lengths) % max(self.shape[1], 1)

    def _per_token(self, values: Tensor) -> Tensor:
        values, lengths = upload(torch.stack([values, self.lengths]), self.device)
        tokens = self.shape[0] * self.shape[1]
        return values.repeat_interleave(lengths, output_size=tokens).view(self.shape)


def positions_from_seq_lens(seq_lens: Tensor, shared_lens: Tensor | None = None) -> Tensor:
    """[B, T] int64 positions that restart in each segment: [[2, 1, 3, 0]] gives [[0, 1, 0, 0, 1, 2]].

    With `shared_lens`, a segment's positions start at its shared length.
    """
    return Segments.of(seq_lens, shared_lens).positions()


def positions_from_attention_mask(attention_mask: Tensor) -> Tensor:
    """[B, T] int64 positions that count only real tokens: [[0, 0, 1, 1, 1]] gives [[0, 0, 0, 1, 2]]."""
    real_BT = _real_tokens(attention_mask)
    return (real_BT.cumsum(1) - 1) * real_BT


def seq_lens_from_attention_mask(attention_mask: Tensor) -> Tensor:
    """Returns a padded batch's [B, 3] `seq_lens`: left padding, tokens and right padding, with zeros last."""
    if ((attention_mask != 0) & (attention_mask != 1)).any():
        raise ValueError("attention_mask must hold only 0 and 1. Give packed documents as seq_lens.")
    real_BT = _real_tokens(attention_mask)
    left = (real_BT.cumsum(1) == 0).sum(1)
    real = real_BT.sum(1)
    columns = torch.arange(real_BT.shape[1], device=real_BT.device)
    gaps = (real_BT & (columns >= (left + real)[:, None])).any(1)
    if gaps.any():
        raise ValueError(
            f"Row {int(gaps.nonzero()[0])} of attention_mask has padding between real tokens. "
            "Pad on the left or on the right, or give packed documents as seq_lens."
        )
    lengths = torch.stack([left, real, real_BT.shape[1] - left - real], dim=1)
    return lengths.gather(1, (lengths == 0).int().argsort(dim=1, stable=True))


def _real_tokens(attention_mask: Tensor) -> Tensor:
    if attention_mask.ndim != 2:
        raise ValueError(
            f"attention_mask must be [rows, tokens], but its shape is {list(attention_mask.shape)}."
        )
    return attention_mask != 0
