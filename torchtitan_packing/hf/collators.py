"""Turn packed rows into batches that keep a transformers model's attention inside each document."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from importlib import import_module
from typing import Any, Literal, get_args

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from torchtitan_packing.data.dataset import accelerate_loader, may_wrap
from torchtitan_packing.errors import UserError
from torchtitan_packing.hf.rows import (
    StreamRow,
    TokenizedRow,
    label_pieces,
    masked_pieces,
    pieces_of,
    unshifted,
)
from torchtitan_packing.segments import IGNORE_INDEX, mask_from_seq_lens, positions_from_seq_lens

EncoderMode = Literal["auto", "mask", "unpad"]

# These model types start their position ids at pad_token_id + 1.
_ROBERTAS = ("camembert", "roberta", "roberta-prelayernorm", "xlm-roberta")
# These encoders are tested to honour our position ids and a 4-D mask.
_PACKED_ENCODERS = ("albert", "bert", "distilbert", "electra", "modernbert", *_ROBERTAS)


def first_position(config: Any) -> int:
    """The position id that the model gives a document's first token."""
    return config.pad_token_id + 1 if config.model_type in _ROBERTAS else 0


def longest_document(config: Any) -> int | None:
    """How many tokens the model has positions for, if it has a limit."""
    positions = getattr(config.get_text_config(), "max_position_embeddings", None)
    return positions - first_position(config) if positions and positions > 0 else None


def _seq_lens(rows: list[list[Tensor]], multiple: int | None) -> Tensor:
    """Returns `seq_lens` for the rows, padded to the longest row. The padding is a segment of its own."""
    lengths = [[len(piece) for piece in row] for row in rows]
    width = max(1, *map(sum, lengths))
    width += -width % (multiple or 1)
    return pad_sequence([torch.tensor([*row, width - sum(row)]) for row in lengths], batch_first=True)


def _stacked(rows: list[list[Tensor]], seq_lens: Tensor, padding: int) -> Tensor:
    batch = torch.full((len(rows), int(seq_lens[0].sum())), padding)
    for number, row in enumerate(rows):
        if row:
            batch[number, : sum(map(len, row))] = torch.cat(row)
    return batch


def _is_real(rows: list[list[Tensor]], seq_lens: Tensor) -> Tensor:
    return _stacked([[torch.ones_like(piece) for piece in row] for row in rows], seq_lens, 0)


def refuse_data_parallel(gpus: int, advice: str = "") -> None:
    if gpus > 1:
        raise UserError(
            f"This process sees {gpus} GPUs, so the Trainer would use nn.DataParallel, which slices the "
            f"documents' boundaries like a batch. Start it with torchrun --nproc_per_node={gpus}, or set "
            f"CUDA_VISIBLE_DEVICES to one GPU.{advice}"
        )


def _refuse_slicing(collator: object, model_spans_gpus: bool) -> None:
    """Refuses a loader of accelerate whose batches get sliced, as that would slice the boundaries like rows."""
    loader = accelerate_loader()
    if loader is None or not may_wrap(loader.collate_fn, collator, "data_collator"):
        return
    from accelerate.data_loader import DataLoaderDispatcher
    from accelerate.state import PartialState

    if isinstance(loader, DataLoaderDispatcher):
        raise UserError(
            "accelerate dispatches these batches, which cuts off their documents' boundaries. Use "
            "hf.StreamMixin, as in `class MyTrainer(hf.StreamMixin, Trainer)`, or set "
            'accelerator_config={"dispatch_batches": False}.'
        )
    # A collator cannot ask the Trainer, so it takes a lone process with several GPUs for nn.DataParallel.
    state = PartialState()
    if state.num_processes == 1 and state.device.type == "cuda" and not model_spans_gpus:
        refuse_data_parallel(
            torch.cuda.device_count(),
            " If a device_map spreads the model over them, pass model_spans_gpus=True.",
        )


def _flash_boundaries(seq_lens: Tensor) -> dict[str, Any]:
    varlen: Any = mask_from_seq_lens(seq_lens, "varlen")
    longest = int(seq_lens.max())
    return {
        "cu_seq_lens_q": varlen.cu_seq_q,
        "cu_seq_lens_k": varlen.cu_seq_k,
        "max_length_q": longest,
        "max_length_k": longest,
    }


@dataclass
class PackedCausalLMCollator:
    """Batches rows of `pack_dataset` or `HuggingFaceTextDataset`: `model(**batch)` keeps the documents apart.

    transformers finds documents in restarting `position_ids` only if there is no `attention_mask` and no
    cache, so the batch has no mask and holds `use_cache=False`. Labels are unshifted, as models expect.
    """

    pad_token_id: int
    mask_document_starts: bool = True
    """Ignore each document's first label, which only the previous document's last token could predict.

    Rows of `HuggingFaceTextDataset` never have such a label, so this does not affect them."""
    _: KW_ONLY
    pad_to_multiple_of: int | None = None
    """Round the batch's width up to a multiple of this. Pass the row length to get one fixed shape."""
    model_spans_gpus: bool = False
    """Whether a `device_map` spreads the model over this process's GPUs, so that no batch is sliced."""

    def __post_init__(self) -> None:
        if self.pad_token_id is None:
            raise UserError(
                "pad_token_id is None. Pass any id, such as the EOS id: padding is never a target."
            )

    def __call__(self, rows: Sequence[TokenizedRow | StreamRow]) -> dict[str, Any]:
        _refuse_slicing(self, self.model_spans_gpus)
        packed = [row if isinstance(row, Mapping) else unshifted(row) for row in rows]
        pieces = [pieces_of(row) for row in packed]
        seq_lens = _seq_lens(pieces, self.pad_to_multiple_of)
        positions = positions_from_seq_lens(seq_lens)
        batch = {
            "input_ids": _stacked(pieces, seq_lens, self.pad_token_id),
            "labels": _stacked([label_pieces(row) for row in packed], seq_lens, IGNORE_INDEX),
            "position_ids": positions,
        }
        for row, labels, places in zip(rows, batch["labels"], positions):
            if self.mask_document_starts and isinstance(row, Mapping):
                labels[places == 0] = IGNORE_INDEX
        return batch | _flash_boundaries(seq_lens) | {"use_cache": False}


def padded_causal_batch(
    rows: Sequence[TokenizedRow], pad_token_id: int, multiple: int | None = None
) -> dict[str, Any]:
    """Returns an ordinary right-padded batch without document boundaries, which any causal model takes."""
    pieces = [pieces_of(row) for row in rows]
    seq_lens = _seq_lens(pieces, multiple)
    return {
        "input_ids": _stacked(pieces, seq_lens, pad_token_id),
        "labels": _stacked([label_pieces(row) for row in rows], seq_lens, IGNORE_INDEX),
        "attention_mask": _is_real(pieces, seq_lens),
        "use_cache": False,
    }


def with_padding_mask(
    collator: Callable[[Any], dict[str, Any]], rows: Sequence[TokenizedRow]
) -> dict[str, Any]:
    """Adds an `attention_mask` that keeps padding out of an MoE router's loss. The model must be isolated."""
    batch = collator(rows)
    lengths = torch.tensor([len(row["input_ids"]) for row in rows])
    return batch | {"attention_mask": torch.arange(batch["input_ids"].shape[1]) < lengths[:, None]}


def _takes_packed_rows(config: Any) -> bool:
    if config.model_type == "modernbert":
        # transformers releases without this function do not accept a separate mask for each layer type.
        module = import_module("transformers.models.modernbert.modeling_modernbert")
        return hasattr(module, "create_bidirectional_sliding_window_mask")
    return config.model_type in _PACKED_ENCODERS and not getattr(config, "is_decoder", False)


class PackedMLMCollator:
    """Batches rows of `pack_dataset` for masked language modelling, and masks tokens as BERT does.

    Mode `mask` keeps rows packed, with a block-diagonal mask and positions for each document. `unpad` splits
    them back into padded documents, which any model takes. `auto` is `mask` where the model can honour it.
    Pass the loaded model's own `config`: it names the attention implementation and the dtype of the mask.
    """

    def __init__(
        self,
        tokenizer: Any,
        config: Any,
        mode: EncoderMode = "auto",
        mlm_probability: float = 0.15,
        *,
        pad_to_multiple_of: int | None = None,
        model_spans_gpus: bool = False,
    ) -> None:
        if mode not in get_args(EncoderMode):
            raise UserError(
                f"The encoder mode is {mode!r}; choose one of {', '.join(get_args(EncoderMode))}."
            )
        if mode == "mask" and not _takes_packed_rows(config):
            raise UserError(
                f"The encoder mode is mask, which this {config.model_type} model cannot honour. "
                f"Use unpad or auto. Packed rows work for the encoders {', '.join(sorted(_PACKED_ENCODERS))}."
            )
        if not 0 <= mlm_probability <= 1:
            raise UserError(f"mlm_probability is {mlm_probability}; it must be from 0 to 1.")
        for name in ("mask_token", "pad_token"):
            if getattr(tokenizer, f"{name}_id") is None:
                raise UserError(f"The tokenizer has no {name}. Use an encoder's tokenizer, or add one.")
        if mode == "auto":
            mode = "mask" if _takes_packed_rows(config) else "unpad"
        self.tokenizer = tokenizer
        self.config = config
        self.mode = mode
        self.mlm_probability = mlm_probability
        self.pad_to_multiple_of = pad_to_multiple_of
        self.model_spans_gpus = model_spans_gpus
        added = [index for index, token in tokenizer.added_tokens_decoder.items() if token.special]
        self._special = torch.tensor([*tokenizer.all_special_ids, *added])
        ids = torch.arange(len(tokenizer))
        self.ordinary_ids = ids[~torch.isin(ids, self._special)]

    def __call__(self, rows: Sequence[TokenizedRow]) -> dict[str, Any]:
        # A piece is [tokens, 2]: each token beside its label.
        pairs = [zip(pieces_of(row), masked_pieces(row, "input_ids")) for row in rows]
        both = [[part for pair in row for part in self._framed(torch.stack(pair, 1))] for row in pairs]
        if self.mode == "unpad":
            both = [[piece] for row in both for piece in row] or [[]]
        pieces, labels = ([[piece[:, column] for piece in row] for row in both] for column in range(2))
        seq_lens = _seq_lens(pieces, self.pad_to_multiple_of)
        batch = self._masked(
            _stacked(pieces, seq_lens, self.tokenizer.pad_token_id),
            _stacked(labels, seq_lens, IGNORE_INDEX) != IGNORE_INDEX,
        )
        if self.mode == "unpad":
            return batch | {"attention_mask": _is_real(pieces, seq_lens)}
        # Padding gets position 0, because it may be longer than the model's position limit.
        positions = positions_from_seq_lens(seq_lens) * _is_real(pieces, seq_lens)
        return batch | {"position_ids": positions + first_position(self.config)} | self._boundaries(seq_lens)

    def framed(self, piece: Tensor) -> list[Tensor]:
        """Splits `piece` into parts that fit the model's position limit, each between CLS and SEP."""
        return [part[:, 0] for part in self._framed(piece[:, None])]

    def _framed(self, piece: Tensor) -> list[Tensor]:
        """Like `framed`, for a [tokens, columns] piece whose first column holds the token ids."""
        cls, sep = (
            torch.tensor([] if index is None else [index], dtype=torch.int64)[:, None].expand(
                -1, piece.shape[1]
            )
            for index in (self.tokenizer.cls_token_id, self.tokenizer.sep_token_id)
        )
        body = piece[len(cls) :] if torch.equal(piece[: len(cls), 0], cls[:, 0]) else piece
        body = body[:-1] if torch.equal(body[-1:, 0], sep[:, 0]) else body
        limit = longest_document(self.config)
        parts = body.split(limit - len(cls) - len(sep)) if limit else [body]
        return [torch.cat([cls, part, sep]) for part in parts]

    def _masked(self, ids: Tensor, counts: Tensor) -> dict[str, Any]:
        """Of the tokens to predict, 80% become the mask token, 10% a random one, and 10% stay."""
        chosen = (torch.rand(ids.shape) < self.mlm_probability) & counts & ~torch.isin(ids, self._special)
        draw = torch.rand(ids.shape)
        random_ids = self.ordinary_ids[torch.randint(len(self.ordinary_ids), ids.shape)]
        hidden = torch.where(
            draw < 0.8, self.tokenizer.mask_token_id, torch.where(draw < 0.9, random_ids, ids)
        )
        return {
            "input_ids": torch.where(chosen, hidden, ids),
            "labels": torch.where(chosen, ids, IGNORE_INDEX),
        }

    def _boundaries(self, seq_lens: Tensor) -> dict[str, Any]:
        if "flash" in (self.config._attn_implementation or ""):
            _refuse_slicing(self, self.model_spans_gpus)
            return _flash_boundaries(seq_lens)
        dtype = self.config.dtype if isinstance(self.config.dtype, torch.dtype) else torch.float32

        def additive(window: int | None = None) -> Tensor:
            # Eager attention adds the mask to the scores, so a boolean one would leak.
            allowed: Any = mask_from_seq_lens(seq_lens, "sdpa", causal=False, window=window)
            return torch.where(allowed, torch.zeros((), dtype=dtype), torch.finfo(dtype).min)

        if self.config.model_type != "modernbert":
            return {"attention_mask": additive()}
        local = additive(self.config.local_attention // 2 + 1)
        return {"attention_mask": {"full_attention": additive(), "sliding_attention": local}}
