"""The loader for torchtitan 0.4 and 0.5: rows laid end to end, with a document wherever a position is 0."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any

import torch
from torch import Tensor
from torchtitan.components.data.collators import get_mtp_token_counts  # 0.4 and 0.5 define it elsewhere
from torchtitan.components.data.loader import BaseDataLoader
from torchtitan.components.data.types import TokenizedTrainingMicrobatch
from torchtitan.components.loss import IGNORE_INDEX

from torchtitan_packing.data.dataset import HuggingFaceTextDataset, tokenizer_of_stores
from torchtitan_packing.data.documents.engine import EngineName
from torchtitan_packing.data.documents.tokenizer import HuggingFaceTokenizer
from torchtitan_packing.data.loader import StepLoader
from torchtitan_packing.data.objects import complete_mix
from torchtitan_packing.data.open import DataSettings
from torchtitan_packing.data.packing.settings import PackingConfig
from torchtitan_packing.data.sources.applying import refuse_idle_settings
from torchtitan_packing.data.sources.settings import ReadOptions, SourceConfig
from torchtitan_packing.errors import UserError
from torchtitan_packing.segments import positions_from_seq_lens
from torchtitan_packing.titan.microbatches import Microbatches, opener_of_ranks


class PackedDataLoader(Microbatches, BaseDataLoader):
    """Feeds packed rows to torchtitan's trainer or validator. docs/recipes/scale.md shows how."""

    @dataclass(kw_only=True, slots=True)
    class Config(BaseDataLoader.Config):
        dataset: str = "builtin"
        """A registered name, a file, folder, glob or URL, a token store, or a hub id."""
        dataset_path: str | None = None
        """Where the data lives, in place of the registered name's own path."""
        data: ReadOptions = field(default_factory=ReadOptions)
        """How `dataset` is read."""
        mix: tuple[SourceConfig, ...] = ()
        """Several sources, each with its own read options, in place of `dataset`."""
        packing: PackingConfig = field(default_factory=PackingConfig)
        """How documents become rows."""
        repeat: bool = True
        """Repeat the data without end. Otherwise all ranks stop together after one pass."""
        data_stage: int = 1
        """Raise it by one to go on from a checkpoint with other data or another context length."""
        bos_token: str | None = None
        """The token that starts a document, in place of the one that the tokenizer names."""
        eos_token: str | None = None
        """The token that ends a document, in place of the one that the tokenizer names."""
        tokenizer_engine: EngineName = "auto"
        """auto is fastokens where it takes the tokenizer; tokenizers turns it off."""

    @classmethod
    def replacing(cls, old: BaseDataLoader.Config, **settings: Any) -> Config:
        """Returns a `Config` with `settings`, which keeps `max_num_documents` and `num_mtp_layers` of `old`."""
        kept = {key.name: getattr(old, key.name) for key in fields(BaseDataLoader.Config)}
        return cls.Config(**kept | settings)

    def __init__(
        self,
        config: Config,
        *,
        dp_world_size: int,
        dp_rank: int,
        tokenizer: Any,
        max_context_length: int,
        num_tokens_per_microbatch: int,
        vision_processor: Any = None,
        dp_ranks: Sequence[int] | None = None,
    ) -> None:
        """torchtitan 0.5 passes the last two for images and for its own balancer, so neither is used."""
        for key in ("mask_documents", "reset_positions"):
            if not getattr(config.packing, key):
                raise UserError(
                    f"packing.{key} is off, but torchtitan builds its masks from the positions, so "
                    "neither can be switched off alone. Leave it on."
                )
        seq_len = min(max_context_length, num_tokens_per_microbatch)
        if num_tokens_per_microbatch % seq_len:
            raise UserError(
                f"training.num_tokens_per_microbatch_per_dp_rank is {num_tokens_per_microbatch}; make it a "
                f"multiple of model.max_context_length, {max_context_length}, which is the length of a row."
            )
        rows = num_tokens_per_microbatch // seq_len
        packing = config.packing
        if config.max_num_documents is not None:  # torchtitan's limit is for a micro-batch, without padding
            if not (share := config.max_num_documents // rows):
                raise UserError(
                    f"dataloader.max_num_documents is {config.max_num_documents}, but a micro-batch has "
                    f"{rows} rows. Raise it to at least {rows}."
                )
            packing = replace(packing, max_documents=min(share, packing.max_documents or share))
        only_source = SourceConfig(
            dataset=config.dataset, dataset_path=config.dataset_path, **vars(config.data)
        )
        settings = DataSettings(
            mix=complete_mix(config.mix or [only_source], config.data.cache_dir),
            epochs=None if config.repeat else 1,
            stage=config.data_stage,
            packing=packing,
            seq_len=seq_len,
        )
        own_tokenizer = HuggingFaceTokenizer(
            tokenizer.tokenizer_path,
            bos_token=config.bos_token,
            eos_token=config.eos_token,
            engine=config.tokenizer_engine,
            verbatim=True,
        )
        sources = opener_of_ranks(dp_world_size).open(settings.mix)
        refuse_idle_settings(sources)
        own_tokenizer = tokenizer_of_stores(own_tokenizer, sources)
        data = settings.with_sources(sources, own_tokenizer, vocab_size=None)  # torchtitan does not tell it
        dataset = HuggingFaceTextDataset.of(data, dp_rank, dp_world_size)
        super().__init__(StepLoader(dataset, rows))
        self.max_num_documents = config.max_num_documents
        self._mtp_layers = config.num_mtp_layers

    def __iter__(self) -> Iterator[TokenizedTrainingMicrobatch]:
        for batch, labels_BT in super().__iter__():
            yield self._flatten(batch["input"], labels_BT, positions_from_seq_lens(batch["seq_lens"]))

    def _flatten(self, tokens_BT: Tensor, labels_BT: Tensor, positions_BT: Tensor) -> Any:
        # A row's last segment counts as padding if it has no target: nothing is learnt from it.
        last_BT = torch.arange(tokens_BT.shape[1]) >= tokens_BT.shape[1] - 1 - positions_BT[:, -1:]
        targets_BT = labels_BT != IGNORE_INDEX
        padding = (last_BT & ~(last_BT & targets_BT).any(1, keepdim=True)).flatten()
        positions = positions_BT.flatten()
        losses, routed = get_mtp_token_counts(
            target_mask=targets_BT.flatten(),
            positions=positions,
            padding_mask=padding,
            num_mtp_layers=self._mtp_layers,
        )
        tensors = {
            "input": tokens_BT.flatten(),
            "labels": labels_BT.flatten(),
            "positions": positions,
            "padding_mask": padding,
        }
        if torch.accelerator.is_available():  # torchtitan copies them without waiting
            tensors = {key: tensor.pin_memory() for key, tensor in tensors.items()}
        return TokenizedTrainingMicrobatch(
            **tensors,
            loss_token_counts=losses if self._mtp_layers else losses[0],
            routing_token_counts=routed,
        )
