"""torchtitan 0.2.2's Llama 3 with its positions and masks from `seq_lens`. The parameters are unchanged."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torchtitan.models.llama3 import Transformer, TransformerModelArgs
from torchtitan.models.llama3.model.model import Attention, apply_rotary_emb
from torchtitan.tools import utils
from torchtitan.tools.logging import logger

from torchtitan_packing.errors import UserError
from torchtitan_packing.model.attention.backends import attend, default_attn_type, prepare_mask
from torchtitan_packing.model.attention.kernels import use_fastest_kernel
from torchtitan_packing.segments import Mask, mask_from_seq_lens, positions_from_seq_lens
from torchtitan_packing.titan import config


@dataclass
class PackedArgs(TransformerModelArgs):
    def update_from_config(self, job_config: Any, **kwargs: Any) -> None:
        super().update_from_config(job_config, **kwargs)
        self.max_seq_len = config.longest_row(job_config)  # the length of the RoPE table
        device = torch.device(utils.device_type)
        dtype = _dtype(job_config)
        head_size = self.dim // self.n_heads
        chosen = config.attn_type(job_config) or self.attn_type
        self.attn_type: str = default_attn_type(chosen, device.type, dtype, head_size)
        logger.info("Attention runs on %s.", use_fastest_kernel(self.attn_type, device, dtype, head_size))


def _dtype(job: Any) -> torch.dtype:
    """What the job computes in. torchtitan turns mixed precision off under tensor parallelism without FSDP."""
    degrees = job.parallelism
    world = torch.distributed.get_world_size() if torch.distributed.is_initialized() else 1
    shards = world // (degrees.data_parallel_replicate_degree * degrees.tensor_parallel_degree)
    mixed = shards > 1 or degrees.tensor_parallel_degree == 1
    return getattr(torch, job.training.mixed_precision_param if mixed else job.training.dtype)


class MaskedAttention(Attention):
    """torchtitan's own takes no mask on sdpa, and its varlen call does not declare grouped heads."""

    def forward(
        self, x: Tensor, freqs_cis: Tensor, attention_masks: Mask, positions: Tensor | None = None
    ) -> Tensor:
        q, k, v = (project(x).unflatten(-1, (-1, self.head_dim)) for project in (self.wq, self.wk, self.wv))
        q, k = apply_rotary_emb(q, k, freqs_cis, positions)
        return self.wo(attend(q, k, v, attention_masks).flatten(2))


class PackedLlama(Transformer):
    def __init__(self, model_args: TransformerModelArgs) -> None:
        super().__init__(model_args)
        if model_args.attn_type != "flex":
            for block in self.layers.values():
                block.attention = MaskedAttention(model_args)

    def get_attention_masks(
        self, input_batch: Tensor, tokenizer: Any, extra_inputs: Mapping[str, Tensor] | None = None
    ) -> Mask:
        """torchtitan's hook. Neither the tokens nor the flavor's `attn_mask_type` have a say."""
        if not extra_inputs or "seq_lens" not in extra_inputs:
            raise UserError(
                "This batch has no seq_lens, so its documents cannot be kept apart. Use the plug-in's loader "
                "and validator with its model."
            )
        return mask_from_seq_lens(extra_inputs["seq_lens"], self.model_args.attn_type)

    def forward(
        self,
        tokens: Tensor,
        attention_masks: Mask | None = None,
        positions: Tensor | None = None,
        seq_lens: Tensor | None = None,
    ) -> Tensor:
        """What is not given comes from `seq_lens`; without that, a row is one document.

        The trainer passes on the batch's own keys, and asks for a mask only on flex and varlen.
        """
        if seq_lens is None:
            seq_lens = torch.full((len(tokens), 1), tokens.shape[1], device=tokens.device)
        if positions is None:
            positions = positions_from_seq_lens(seq_lens)
        if attention_masks is None:
            attention_masks = self.get_attention_masks(tokens, None, {"seq_lens": seq_lens})
        x_BTC = self.tok_embeddings(tokens)
        mask = prepare_mask(attention_masks, self.model_args.attn_type, tokens.shape, x_BTC)
        for block in self.layers.values():
            x_BTC = block(x_BTC, self.freqs_cis, attention_masks=mask, positions=positions)
        return self.output(self.norm(x_BTC))
