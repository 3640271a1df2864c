"""A Llama 3 decoder that takes its positions and masks from outside."""

import os
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, Self

import torch
from torch import Tensor, nn

from torchtitan_packing.errors import UserError
from torchtitan_packing.model.attention.backends import (
    computing_dtype,
    default_attn_type,
    prepare_mask,
    resolve_attn_type,
)
from torchtitan_packing.model.decoder.config import AttnType, DecoderConfig
from torchtitan_packing.model.decoder.hf_weights import load_hf_weights, starting_config, tied_as_stored
from torchtitan_packing.model.decoder.layers import RMSNorm, RotaryEmbedding, TransformerBlock
from torchtitan_packing.model.shards import fill_normal, local_shard
from torchtitan_packing.segments import Mask, mask_from_seq_lens, seq_lens_to

Masks = Mask | Mapping[str, Mask]


class Decoder(nn.Module):
    """Llama 3, with the parameter names and the RoPE convention of torchtitan's."""

    def __init__(self, config: DecoderConfig) -> None:
        super().__init__()
        self.config = config
        self.tok_embeddings = nn.Embedding(config.vocab_size, config.dim)
        self.rope = RotaryEmbedding(config)
        self.layers = nn.ModuleDict(
            {str(index): TransformerBlock(config) for index in range(config.n_layers)}
        )
        self.norm = RMSNorm(config.dim, eps=config.norm_eps)
        self.output = nn.Linear(config.dim, config.vocab_size, bias=False)
        self._tie_weights()

    @classmethod
    def from_pretrained(
        cls,
        path: str | os.PathLike[str],
        attn_type: AttnType = "auto",
        *,
        dtype: torch.dtype = torch.float32,
        device: torch.device | str = "cpu",
    ) -> Self:
        """The Llama-family model in a Hugging Face folder or under a hub id."""
        config = tied_as_stored(starting_config(path), path)
        with torch.device("meta"):
            model = cls(replace(config, attn_type=attn_type))
        load_hf_weights(model.to(dtype).to_empty(device=device), path)
        return model

    def init_weights(self, *, seed: int | None = None) -> None:
        """Draws the same weights however they are sharded. By default `seed` comes from torch's RNG."""
        if seed is None:
            seed = int(torch.randint(1 << 62, (), device="cpu"))
        config = self.config
        for name, weight in self.named_parameters():
            key = f"{seed}/{name}"
            if weight.ndim == 1:
                local_shard(weight).fill_(0 if name.endswith("bias") else 1)
            elif name == "output.weight":
                fill_normal(weight, config.dim**-0.5, key, cutoff=3)
            elif name == "tok_embeddings.weight" and not config.enable_weight_tying:
                fill_normal(weight, 1.0, key)
            elif name.endswith((".wo.weight", ".w2.weight", ".w3.weight")):
                depth = int(name.split(".")[1]) + 1 if config.depth_init else config.n_layers
                fill_normal(weight, 0.02 / (2 * depth) ** 0.5, key)
            else:
                fill_normal(weight, 0.02, key)

    def get_attention_masks(self, seq_lens: Tensor, shared_lens: Tensor | None = None) -> Masks:
        """The mask for these segments, or one for each layer kind if the model has several.

        This is the hook for a subclass with masks of its own.
        """
        if seq_lens.is_cpu:
            seq_lens = seq_lens_to(seq_lens, self.norm.weight.device)
        config = self.config
        attn_type = default_attn_type(
            config.attn_type, seq_lens.device.type, computing_dtype(self), config.head_size
        )
        masks: dict[str, Mask] = {}
        for kind in dict.fromkeys(config.kind_of_layer):
            window, chunk = config.reach(kind)
            masks[kind] = mask_from_seq_lens(
                seq_lens, attn_type, shared_lens=shared_lens, window=window, chunk=chunk
            )
        return masks if len(masks) > 1 else masks[kind]

    def forward(
        self,
        tokens: Tensor,
        attention_masks: Masks | None = None,
        positions: Tensor | None = None,
        *,
        head: Callable[[Tensor, Tensor], Tensor] | None = None,
        **others: Any,
    ) -> Tensor:
        """Logits [B, T, V] of `tokens` [B, T]. By default a row is one document, with positions from 0.

        With `head`, returns `head(hidden [B, T, C], LM head [V, C])` in place of the logits.
        It runs inside this call, where a sharded model has that matrix whole.
        """
        # It is no named parameter, because the trainer gives the weights to a model that names them.
        if "loss_weights" in others:
            raise UserError(
                "This batch has loss_weights, which are for the loss and not for the model. Take them out with "
                "extra_inputs.pop('loss_weights', None), multiply each target's loss by its weight, and "
                "divide by the sum of the weights."
            )
        if others:
            raise TypeError(f"Decoder.forward got unexpected keyword arguments: {', '.join(others)}.")
        if tokens.ndim != 2:
            raise UserError(f"tokens must be [rows, tokens], but its shape is {list(tokens.shape)}.")
        if positions is None:
            positions = torch.arange(tokens.shape[1], device=tokens.device)[None]
        if positions.shape not in (tokens.shape, (1, tokens.shape[1])):
            raise UserError(f"positions is {list(positions.shape)}, but tokens is {list(tokens.shape)}.")

        x_BTC = self.tok_embeddings(tokens)
        rotation = self.rope(positions)
        masks = self._masks_by_kind(attention_masks, tokens.shape, x_BTC)
        for block, kind in zip(self.layers.values(), self.config.kind_of_layer):
            x_BTC = block(x_BTC, rotation, masks[kind])
        x_BTC = self.norm(x_BTC)
        return self.output(x_BTC) if head is None else head(x_BTC, self.output.weight)

    def _masks_by_kind(self, masks: Masks | None, shape: torch.Size, x: Tensor) -> dict[str, Mask | None]:
        kinds = list(dict.fromkeys(self.config.kind_of_layer))
        attn_type = self.config.attn_type
        if masks is None:
            own_hook = getattr(self.get_attention_masks, "__func__", None) is Decoder.get_attention_masks
            if kinds == ["full"] and own_hook:
                # Every backend gives the same here, and the plain causal kernel needs no mask.
                if attn_type == "flex":
                    resolve_attn_type(attn_type, x.device.type, x.dtype, training=x.requires_grad)
                return {"full": None}
            masks = self.get_attention_masks(seq_lens_to(torch.full((shape[0], 1), shape[1]), x.device))
        if not isinstance(masks, Mapping):
            masks = {kinds[0]: masks}
        if not set(kinds) <= set(masks):
            raise UserError(
                f"This model needs a dict with a mask for each of its layer kinds {kinds}. "
                "Pass the result of model.get_attention_masks(seq_lens)."
            )
        return {kind: prepare_mask(masks[kind], attn_type, shape, x) for kind in kinds}

    def _tie_weights(self) -> None:
        if self.config.enable_weight_tying:
            self.tok_embeddings.weight = self.output.weight

    def _apply(self, *args: Any, **kwargs: Any) -> Self:
        # Leaving the meta device gives each module a new parameter, which unties them.
        super()._apply(*args, **kwargs)
        self._tie_weights()
        return self
