"""What the trainer needs of a model. docs/extending.md shows how to write one."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn

from torchtitan_packing.errors import UserError
from torchtitan_packing.model.settings import LoRASettings
from torchtitan_packing.model.shards import fill

Attend = Callable[..., Tensor]
"""Attention proper: `(q_BTHD, k_BTHD, v_BTHD, ...)` to `[B, T, H, D]`."""


@dataclass(frozen=True, kw_only=True)
class ModelSettings:
    """The settings of a job that decide its model."""

    flavor: str
    vocab_size: int
    """The tokenizer's vocabulary size."""

    overrides: dict[str, Any] = field(default_factory=dict)
    """The table `model.overrides`, and the sizes that are set under `[model]`."""

    assets: str = "builtin"
    """`model.hf_assets_path`."""

    pretrained: str | None = None
    """The Hugging Face model or peft adapter that the run starts from."""

    new_tokenizer: bool = False
    """Whether the tokenizer is another than the pretrained model's, whose vocabulary then grows to fit it."""

    continued: dict[str, Any] | None = None
    """The description in the checkpoint that the run starts from, unless the config names another model."""

    lora: LoRASettings | None = None

    one_document_a_row: bool = False
    """Whether `packing.strategy` is "none"."""


@dataclass(frozen=True, kw_only=True)
class AddedTokens:
    """The ids that a pretrained model may never have learnt."""

    in_use: frozenset[int] = frozenset()
    """The special tokens that the training data uses, and the words that were added to the tokenizer."""

    new: frozenset[int] = frozenset()
    """The tokens that the model's own tokenizer lacks, or has under another id."""

    in_template: frozenset[int] = frozenset()
    """The special tokens of the model's own chat template."""

    turn_ends: frozenset[int] = frozenset()
    """The tokens with which that template ends an answer, if the model's config stops on them."""


@dataclass(frozen=True)
class RowSplit:
    """How context parallelism enters a model."""

    ranks: int
    cut: Callable[[Tensor], Tensor]
    """From `[B, T, ...]` to this rank's part of each row."""

    over_whole_rows: Callable[[Attend], Attend]
    """Makes an attention function work on such parts. `ranks` must divide its number of query heads."""


class ModelSpec(ABC):
    """An architecture at one size. Only `build` and `blocks` have no default.

    The module that it builds has `get_attention_masks(seq_lens)`, and a
    `forward(tokens, attention_masks, positions, head)` that ends in `head(hidden, output_matrix)`.
    A loss of the model's own, as a mean over the batch, goes to the head as `aux_loss=`.
    A `forward` that has a parameter `labels` gets those of the rows, and `loss_weights` likewise.
    """

    attn_type: str = "auto"
    """The attention backend, for the checks at the start and the log."""

    head_size: int | None = None
    """The width of the widest attention head, if known. It limits the kernels that CUDA can use."""

    max_seq_len: int | None = None
    """The longest row that the model can take."""

    context_length: int | None = None
    """The context that an export declares. None means the run's `seq_len`."""

    one_document_a_row: bool = False
    """If so, a row is one document and its padding, and the model need not keep documents apart."""

    pretrained: str | None = None
    """The base model, whose folder an export follows."""

    computed_in: torch.dtype | None = None
    """For an export: the precision to which the run rounded the exported weights in its forward pass."""

    aux_loss_weight: float = 1.0
    """The factor on the `aux_loss` that the model gives its head."""

    def __init__(self, settings: ModelSettings) -> None:
        self.settings = settings
        self.vocab_size = settings.vocab_size

    @classmethod
    def from_settings(cls, settings: ModelSettings) -> Self:
        return cls(settings)

    def attn_type_on(self, device_type: str) -> str:
        """`attn_type`, unless it is "auto" and the model needs a certain backend on this kind of device."""
        return self.attn_type

    def describe(self) -> dict[str, Any]:
        """The architecture as JSON, which checkpoints keep."""
        return {key: getattr(self.settings, key) for key in ("flavor", "vocab_size", "overrides")}

    @classmethod
    def from_description(cls, description: dict[str, Any]) -> Self:
        return cls(ModelSettings(**description))

    @abstractmethod
    def build(self) -> nn.Module:
        """The model. The trainer calls this on the meta device."""

    @abstractmethod
    def blocks(self, model: nn.Module) -> list[nn.Module]:
        """The repeated layers: each is checkpointed and compiled on its own."""

    def shard_groups(self, model: nn.Module) -> list[nn.Module]:
        """The modules whose weights are gathered one after another. Tied weights must not lie in two."""
        return self.blocks(model)

    def float32_weights(self, model: nn.Module) -> tuple[nn.Module, set[nn.Parameter]]:
        """Returns an inner module, and those of its weights that stay in float32 under mixed precision.

        The module must run once in each forward pass, and be no shard group.
        """
        return model, set()

    def stored_dtypes(self, model: nn.Module) -> dict[nn.Parameter, torch.dtype]:
        """The weights whose pretrained values have 16 bits, and their dtypes. Frozen ones can be held so."""
        return {}

    def init_weights(self, model: nn.Module, seed: int) -> None:
        """Fills the sharded model's weights and buffers, with values that do not depend on the ranks.

        By default each rank builds the whole model on the CPU, and keeps its own shards.
        """
        with torch.random.fork_rng(devices=[]), torch.device("cpu"):
            torch.default_generator.manual_seed(seed)
            whole = self.build()
        values = dict(whole.named_parameters()) | dict(whole.named_buffers())
        for name, tensor in [*model.named_parameters(), *model.named_buffers()]:
            fill(tensor, values[name].detach())

    def matched_to(self, path: str, added: AddedTokens) -> Self:
        """Returns the spec, adjusted to what only the weights of the pretrained model at `path` can tell."""
        return self

    def load_pretrained(self, model: nn.Module, path: str) -> None:
        """Overwrites the sharded model's weights with those of a Hugging Face model."""
        raise self._lacks(f"load the Hugging Face model {path}", "load_pretrained")

    def why_no_trees(self) -> str | None:
        """Why the model cannot take rows with `shared_lens`, as a clause, or None if it can.

        It can if tokens meet only in causal attention, and `get_attention_masks` takes `shared_lens`.
        """
        return f"{type(self).__name__} has no why_no_trees method that allows them"

    def merges_exactly(self) -> bool:
        """Whether a document trains alike when a longer one absorbs it.

        It does not if `forward` takes `labels` without `loss_weights`, which a loss of its own would ignore.
        """
        with torch.device("meta"):
            parameters = inspect.signature(self.build().forward).parameters
        return "loss_weights" in parameters or "labels" not in parameters

    def longest_exact_merge(self) -> int | None:
        """The length past which a document's first tokens depend on how long it is, if they ever do."""
        return None

    def thresholds(self) -> list[int] | None:
        """The windows and other lengths past which a document is treated otherwise. None if they are unknown."""
        return None

    def flops(self, seq_lens: Tensor, shared_lens: Tensor | None = None) -> float:
        """The FLOPs of the forward and backward pass over these rows: by default, 6 per weight and token."""
        return 6.0 * self._weight_count * int(seq_lens.sum())

    def position_encoder(self, model: nn.Module) -> nn.Module | None:
        """The module whose first argument is the positions. If there is one, the probe reads them there."""
        return None

    def compiles_whole(self, model: nn.Module) -> bool:
        """Whether a block compiles to one graph. Raises `UserError` if it should not be compiled at all."""
        return True

    def split_rows(self, model: nn.Module, split: RowSplit) -> None:
        """Makes `model` take whole rows, with their positions and masks, and give this rank's part."""
        raise self._lacks("run with parallelism.context_parallel_degree above 1", "split_rows")

    def miniature(self, attn_type: str) -> Self:
        """For `verify`: a model on this backend that runs the same code, and fits one device."""
        if attn_type != self.attn_type:
            raise self._lacks(f"change its backend to {attn_type}", "miniature")
        return self

    def export(
        self, weights: Mapping[str, Tensor], folder: Path, context_length: int, dtype: torch.dtype
    ) -> None:
        """Writes `weights` and a config.json into `folder`, which has the base model's side files, if any."""
        raise self._lacks("be exported", "export")

    def export_adapter(self, weights: Mapping[str, Tensor], folder: Path, dtype: torch.dtype) -> None:
        """Writes only the adapters among these weights, as peft loads them."""
        raise UserError("--adapter needs a run with lora.rank, and this checkpoint has no adapters.")

    @cached_property
    def _weight_count(self) -> int:
        with torch.device("meta"):
            return sum(weight.numel() for weight in self.build().parameters())

    def _lacks(self, ability: str, method: str) -> UserError:
        return UserError(f"This model cannot {ability}: {type(self).__name__} has no {method} method.")


MODELS: dict[str, type[ModelSpec]] = {}
BUILT_BY_TRANSFORMERS = ("transformers", "qwen3", "llama4", "deepseek_v3", "gpt_oss")
"""Values of `model.name`, torchtitan's among them, for which a config.json replaces the flavor."""


def register_model(name: str, spec: type[ModelSpec]) -> None:
    """Makes `model.name = name` train the model of `spec`. Registering a name again replaces it."""
    if not (isinstance(spec, type) and issubclass(spec, ModelSpec)):
        raise UserError(f"register_model takes a subclass of ModelSpec, not {spec!r}.")
    MODELS[name] = spec


def unknown_model(name: str, known: Iterable[str]) -> UserError:
    return UserError(
        f"model.name is {name!r}; choose one of {', '.join(known)}, or name the module that calls "
        "register_model in experimental.custom_import."
    )


def saved_tensors(model: nn.Module) -> tuple[dict[str, Tensor], dict[str, str]]:
    """Returns the weights and persistent buffers, each once, and a map from tied names to the name kept."""
    tensors = model.state_dict(keep_vars=True)
    first_names: dict[int, str] = {}
    for name, tensor in tensors.items():
        first_names.setdefault(id(tensor), name)
    tied = {name: first for name, tensor in tensors.items() if (first := first_names[id(tensor)]) != name}
    return {name: tensors[name].detach() for name in first_names.values()}, tied


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Dropout is off inside, and running statistics stand still."""
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        yield
    finally:
        for module, training in modes.items():
            module.training = training
