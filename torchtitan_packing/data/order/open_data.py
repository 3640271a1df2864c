"""The open sources of one data stage, with everything else that the row engine needs to make rows of them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import get_args

from torchtitan_packing.data.documents.encoder import Encoder
from torchtitan_packing.data.documents.tokenizer import HuggingFaceTokenizer
from torchtitan_packing.data.packing.layout import Layout
from torchtitan_packing.data.packing.rows import Row, Tensors, batch_tensors
from torchtitan_packing.data.packing.settings import LossReduction, PackingConfig
from torchtitan_packing.data.sources.source import Source
from torchtitan_packing.errors import UserError


@dataclass(frozen=True)
class OpenData:
    sources: Sequence[Source]
    tokenizer: HuggingFaceTokenizer
    seq_len: int
    packing: PackingConfig
    epochs: int | None
    """None repeats the data without end."""

    stage: int
    vocab_size: int | None
    repeat: int = 0
    """How often the user's own loop has gone through all the rows before, as `set_epoch` says."""

    is_preview: bool = False
    """Whether conversations that do not fit a row are only reported, as by `inspect`, and not refused."""

    loss_reduction: LossReduction = "token"
    """`record` divides each record's weights by its number of targets. It moves no token."""

    held_out: float = 0.0
    """The share of each source's records that is kept for validation."""

    def __post_init__(self) -> None:
        for key, value in (("seq_len", self.seq_len), ("epochs", self.epochs), ("data_stage", self.stage)):
            if value is not None and value < 1:
                raise UserError(f"training.{key} is {value}; it must be at least 1.")
        if self.loss_reduction not in get_args(LossReduction):
            raise UserError(f"training.loss_reduction is {self.loss_reduction!r}; choose token or record.")
        for source in self.sources:
            check_tokenizer(source, self.tokenizer)

    def encoder(self, source: Source) -> Encoder:
        return Encoder(source, self.tokenizer, self.vocab_size, self.packing.seed)

    def layout(self, source: Source) -> Layout:
        overflow = source.config.overflow or self.packing.overflow
        packing = self.packing
        # The end of a wrapped row cuts a document anywhere, so its beginning may lie in another row.
        sharing = "off" if packing.strategy == "wrapped" else packing.share_prefixes or "merge_unweighted"
        return Layout(self.seq_len, packing.strategy, overflow, packing.max_documents, sharing, self.held_out)

    def batch_tensors(self, rows: Sequence[Row]) -> Tensors:
        return batch_tensors(rows, self.seq_len, self.packing, self.vocab_size)

    @property
    def shares(self) -> list[float]:
        total = sum(source.config.weight for source in self.sources)
        return [source.config.weight / total for source in self.sources]


def check_tokenizer(source: Source, tokenizer: HuggingFaceTokenizer) -> None:
    # Stores of versions 1 and 2 record only the tokenizer's fingerprint.
    if source.tokenizer_digest not in (None, tokenizer.identity, tokenizer.fingerprint):
        raise UserError(
            f"The token store {source.name} was made with another tokenizer than {tokenizer.file}. "
            "Set model.hf_assets_path to that one, or tokenize again."
        )
