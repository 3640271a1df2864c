"""Loads the tensors of the checkpoint or the pretrained model that a run starts from."""

import json
import logging
from typing import Any

import torch
from torch import Tensor, nn

from torchtitan_packing.errors import UserError
from torchtitan_packing.model.shards import local_shard
from torchtitan_packing.model.spec import ModelSpec, saved_tensors
from torchtitan_packing.training.checkpoint.load import SavedWeights
from torchtitan_packing.training.plan.start import ALL_PARTS
from torchtitan_packing.training.plan.values import Start

logger = logging.getLogger(__name__)


def load_tensors(start: Start, spec: ModelSpec, model: nn.Module, optimizer_state: dict[str, Tensor]) -> None:
    if start.hf_model:
        spec.load_pretrained(model, start.hf_model)
        logger.info("Starting from the weights of %s.", start.hf_model)
    if start.checkpoint is None:
        return
    stored = SavedWeights(start.checkpoint)
    tensors = dict(optimizer_state) if "optimizer" in start.parts else {}
    weights, tied = saved_tensors(model)
    copies = {}
    if "model" in start.parts:
        # A plain state_dict() has a tied matrix under both of its names.
        copies = {name: torch.empty_like(weights[tied[name]]) for name in tied if name in stored}
        stored.check_fit(weights | copies)
        tensors |= weights | copies
    if missing := next((key for key in tensors if not stored.holds(key)), None):
        raise UserError(
            f"{start.checkpoint} lacks {missing}. Set optimizer.name as the run did, or start the "
            "optimizer afresh with --checkpoint.exclude_from_loading optimizer."
        )
    stored.load_into(tensors)
    for name, copy in copies.items():
        if not local_shard(copy).equal(local_shard(weights[tied[name]])):
            raise UserError(
                f"In {start.checkpoint}, {name} differs from {tied[name]}, to which the model ties it. "
                "Switch model.enable_weight_tying off."
            )
    if start.parts == ALL_PARTS:
        logger.info("Resuming from %s, after step %d.", start.checkpoint, start.state.step)
    else:
        logger.info("Loaded only %s from %s.", ", ".join(sorted(start.parts)), start.checkpoint)
    described = json.loads(json.dumps(spec.describe()))  # as it would be stored
    for key, saved in (start.state.model or {}).items():
        if key != "attn_type":
            _log_change(f"model.{key}", saved, described.get(key))


def _log_change(key: str, saved: Any, now: Any) -> None:
    if isinstance(saved, dict) and isinstance(now, dict):
        for inner in saved | now:
            _log_change(f"{key}.{inner}", saved.get(inner), now.get(inner))
    elif saved != now:
        logger.info("%s is %s, but the checkpoint was trained with %s.", key, now, saved)
