"""Gathers what an export needs from a run: its weights, its base model and its generation defaults."""

import logging
from collections.abc import Sequence
from copy import copy
from pathlib import Path
from typing import cast

import torch
from torch import Tensor

from torchtitan_packing.data.open import DataSettings, SourceOpener
from torchtitan_packing.errors import UserError
from torchtitan_packing.model.hf_files import CONFIG, base_model
from torchtitan_packing.model.spec import ModelSpec
from torchtitan_packing.model.transformers.adapters import beyond_adapter
from torchtitan_packing.model.transformers.spec import TransformersSpec
from torchtitan_packing.storage import PathLike, is_outage, unless_gone
from torchtitan_packing.training.checkpoint.folder import GenerationDefaults
from torchtitan_packing.training.checkpoint.load import SavedWeights
from torchtitan_packing.training.export.folder import export_hf
from torchtitan_packing.training.generation import (
    base_configs,
    chat_template,
    find_generation_defaults,
    template_ends,
)
from torchtitan_packing.training.plan import Inputs, Plan

logger = logging.getLogger(__name__)


class _MeanWeights(SavedWeights):
    """The mean of several checkpoints' weights, one tensor at a time. Integers are the first checkpoint's."""

    def __init__(self, checkpoint: Path, others: Sequence[Path]) -> None:
        super().__init__(checkpoint)
        shapes = {name: torch.empty(entry.size, device="meta") for name, entry in self.entries.items()}
        self.others = [SavedWeights(other) for other in others]
        for other in self.others:
            other.check_fit(shapes)

    def __getitem__(self, name: str) -> Tensor:
        weight = super().__getitem__(name)
        if not self.others or not weight.is_floating_point():
            return weight
        total = weight.double()
        for other in self.others:
            total += other[name]
        return total.div_(1 + len(self.others)).to(weight.dtype)


def export_run(
    plan: Plan, inputs: Inputs, output: PathLike, adapter: bool = False, averaged_with: Sequence[Path] = ()
) -> None:
    """Exports the checkpoint of a plan from `plan_weights`, or its mean with other checkpoints of the run."""
    saved = plan.start.state
    spec = copy(inputs.spec)
    data = plan.stages[0].data
    if averaged_with and getattr(spec, "lora", None):
        raise UserError(
            "--average does not take a LoRA run, because the mean of adapters is not the mean of their models. "
            "Export one step with --step."
        )
    template = saved.chat_template or chat_template(data.mix, inputs.tokenizer)
    defaults = saved.generation_defaults or _defaults_from_data(data, inputs, plan.base_model, template)
    if adapter:
        _check_adapter_is_all(plan, spec, defaults)
    else:
        # The config can name the base model's new place.
        places = filter(None, (plan.base_model, spec.pretrained))
        spec.pretrained = next(filter(None, (_base_at(path, defaults) for path in places)), None)
        if defaults.base_model and not spec.pretrained:
            logger.warning(
                "The base model is gone or has changed, so the export lacks its other files and any tensors "
                "that were not trained. checkpoint.initial_load_path can name its new place."
            )
    # No run has computed with a mean of checkpoints, or with merged adapters.
    if not averaged_with and (adapter or not getattr(spec, "lora", None)):
        spec.computed_in = getattr(torch, saved.computed_in or plan.execution.compute_dtype("cpu"))
    export_hf(
        _MeanWeights(cast(Path, plan.start.checkpoint), averaged_with),
        spec,
        output,
        context_length=saved.context_length or spec.context_length or data.seq_len,
        tokenizer=inputs.tokenizer,
        defaults=defaults,
        chat_template=template,
        dtype=getattr(torch, plan.export_dtype) if plan.export_dtype else None,
        adapter=adapter,
    )


def export_last(plan: Plan, inputs: Inputs) -> None:
    """For `checkpoint.last_save_in_hf`: exports the newest checkpoint into its own folder, once."""
    output = cast(Path, plan.start.checkpoint) / "hf"
    if not (output / CONFIG).exists():
        export_run(plan, inputs, output)
        logger.info("Exported the model to %s.", output)


def _check_adapter_is_all(plan: Plan, spec: ModelSpec, defaults: GenerationDefaults) -> None:
    """Refuses to write an adapter that would compute something else on the base model than the run did."""
    if not isinstance(spec, TransformersSpec) or not spec.lora:
        return
    base_fields = defaults.base_model.get(CONFIG, spec.fields)
    changes = [f"{key} in the model's config" for key in beyond_adapter(base_fields, spec.fields)]
    if plan.moe.bias_update_rate:
        changes.append("the routers' biases (moe.bias_update_rate)")
    if changes:
        raise UserError(
            f"This run changed {' and '.join(changes)}, which an adapter cannot hold. "
            "Export the merged model, without --adapter."
        )


def _defaults_from_data(
    data: DataSettings, inputs: Inputs, pretrained: str | None, template: str | None
) -> GenerationDefaults:
    """For a checkpoint of format 1 or of torchtitan, which records none."""
    try:
        opened = data.with_sources(SourceOpener().open(data.mix), inputs.tokenizer, inputs.spec.vocab_size)
        return find_generation_defaults(opened, pretrained)
    except UserError as error:
        if is_outage(error):
            raise
        logger.warning("The data cannot be read, so stop tokens come from the chat template alone: %s", error)
        return GenerationDefaults(end_ids=tuple(template_ends(template, [], inputs.tokenizer)))


def _base_at(path: str, defaults: GenerationDefaults) -> str | None:
    """The base model that `path` leads to, if its config.json is still the one that the run started from."""
    with unless_gone():
        if base_configs(path).get(CONFIG, {}) == defaults.base_model.get(CONFIG):
            return base_model(path)
    return None
