"""The body of `scripts/run_clm.py` and `scripts/run_mlm.py`."""

import copy
import gc
import logging
import re
import sys
from functools import partial
from typing import Any

import torch
import transformers
from accelerate import init_empty_weights
from torch import nn

from torchtitan_packing.data.documents.template import template_text
from torchtitan_packing.errors import UserError
from torchtitan_packing.hf.arguments import Arguments, CausalArguments, MaskedArguments, parse_arguments
from torchtitan_packing.hf.collators import (
    PackedCausalLMCollator,
    PackedMLMCollator,
    longest_document,
    padded_causal_batch,
    refuse_data_parallel,
    with_padding_mask,
)
from torchtitan_packing.hf.corpus import load_rows
from torchtitan_packing.hf.probe import check_isolation
from torchtitan_packing.hf.trainer import TargetWeightedTrainer
from torchtitan_packing.model.transformers.isolate import isolate
from torchtitan_packing.model.transformers.module import router_loss_weight
from torchtitan_packing.quoting import printable

logger = logging.getLogger(__name__)


def stand_in(model: Any, device: torch.device) -> Any:
    """Builds `model`'s architecture on `device`. Its layers share random weights, so it takes little memory."""
    with init_empty_weights(include_buffers=False):
        twin = type(model)(copy.deepcopy(model.config))
    shared: dict[tuple[str, torch.Size], nn.Parameter] = {}
    generator = torch.Generator(device).manual_seed(0)
    for name, empty in list(twin.named_parameters(remove_duplicate=False)):
        key = re.sub(r"\.\d+\.", ".", name), empty.shape
        if key not in shared:
            values = torch.ones(empty.shape, dtype=model.dtype, device=device)
            if empty.ndim > 1:
                values.normal_(0, empty.shape[-1] ** -0.5, generator=generator)
            shared[key] = nn.Parameter(values, requires_grad=False)
        owner, _, attribute = name.rpartition(".")
        setattr(twin.get_submodule(owner), attribute, shared[key])
    return twin.to(device)


def main(kind: type[Arguments], argv: list[str]) -> int:
    """Run a script on its command line. The result is the exit status."""
    logging.basicConfig(format="%(levelname)s %(message)s")
    try:
        arguments, training = parse_arguments(kind, argv)
        logging.getLogger("torchtitan_packing").setLevel("INFO" if training.should_log else "ERROR")
        _run(arguments, training)
    except UserError as error:
        print(f"error: {printable(str(error))}", file=sys.stderr)
        return 1
    if torch.distributed.is_initialized():
        # A gloo thread that frees a tensor while Python exits aborts the process. These lines end the threads.
        gc.collect()
        torch.distributed.destroy_process_group()
    return 0


def _run(arguments: Arguments, training: Any) -> None:
    if not arguments.packing:
        for name, value in vars(arguments).items():
            if name.startswith("packing_") and value != getattr(type(arguments), name):
                logger.info("%s has no effect, as packing is off.", name)
    causal = isinstance(arguments, CausalArguments)
    packed = arguments.packing and arguments.keeps_documents_apart
    if causal and packed:
        refuse_data_parallel(training.n_gpu)
    transformers.set_seed(training.seed)
    model, tokenizer = _load(arguments, causal)
    row_length = arguments.row_length(longest_document(model.config))
    collator = _collator(arguments, model.config, tokenizer, row_length)
    trainer = TargetWeightedTrainer(
        model, training, collator, causal=causal, processing_class=tokenizer, eval_dataset=[]
    )
    # After the Trainer has put the model on its device; before the tokenizing, so that a refusal is quick.
    if packed:
        _keep_apart(trainer, collator, row_length, causal)

    evaluates = training.do_eval or training.eval_strategy != "no"
    splits = [split for split, wanted in (("train", training.do_train), ("validation", evaluates)) if wanted]
    with training.main_process_first(desc="tokenizing and packing"):
        rows = load_rows(arguments, splits, tokenizer, row_length, causal)
    trainer.train_dataset = rows.get("train")
    trainer.eval_dataset = rows.get("validation")

    if training.do_train:
        _report(trainer, "train", trainer.train(training.resume_from_checkpoint).metrics)
        trainer.save_model()
        trainer.save_state()
    if training.do_eval:
        _report(trainer, "eval", trainer.evaluate())


def _keep_apart(trainer: Any, collator: Any, row_length: int, causal: bool) -> None:
    """Isolates the trainer's model, and probes it on the run's device."""
    model = probed = trainer.model
    # These leave the model on the CPU, or without its weights, until training starts.
    if trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled:
        probed = stand_in(model, trainer.args.device)
    if causal:
        handles = [isolate(each) for each in dict.fromkeys([model, probed])]
        if handles[0].whole_model_per_segment:  # padded batches suit it better, and the probe will say so
            for handle in handles:
                handle.remove()
        elif router_loss_weight(model):
            trainer.data_collator = partial(with_padding_mask, trainer.data_collator)
    with trainer.accelerator.autocast():
        check_isolation(probed, collator, row_length)


def _report(trainer: Any, name: str, metrics: dict[str, float]) -> None:
    trainer.log_metrics(name, metrics)
    trainer.save_metrics(name, metrics)


def _load(arguments: Arguments, causal: bool) -> tuple[Any, Any]:
    auto = transformers.AutoModelForCausalLM if causal else transformers.AutoModelForMaskedLM
    weights = arguments.model_name_or_path
    config_name = arguments.config_name or weights
    trust = {"trust_remote_code": arguments.trust_remote_code}
    hub = {"cache_dir": arguments.cache_dir, "revision": arguments.model_revision, **trust}
    step = f"the config {config_name}"
    try:
        config = transformers.AutoConfig.from_pretrained(config_name, **hub)
        if arguments.config_overrides:
            config.update_from_string(arguments.config_overrides)
        tokenizer_name = arguments.tokenizer_name or weights or config_name
        step = f"the tokenizer {tokenizer_name} (tokenizer_name sets another)"
        tokenizer = transformers.AutoTokenizer.from_pretrained(tokenizer_name, **hub)
        if len(tokenizer) <= len(tokenizer.all_special_ids):  # what a folder with only a config gives
            raise ValueError("it has no vocabulary.")
        step = f"the model {weights or config_name}"
        dtype = config.dtype if arguments.dtype == "auto" and not weights else arguments.dtype
        options = {"attn_implementation": arguments.attn_implementation, "dtype": dtype}
        if weights:
            model = auto.from_pretrained(weights, config=config, **options, **hub)
        else:
            model = auto.from_config(config, **options, **trust)
    except (ImportError, OSError, ValueError) as error:
        raise UserError(f"Cannot load {step}: {error}") from error
    if isinstance(arguments, CausalArguments) and arguments.chat_template:
        tokenizer.chat_template = template_text(arguments.chat_template, None)
    if len(tokenizer) > model.get_input_embeddings().num_embeddings:
        logger.info("The embeddings grow to the tokenizer's %d tokens.", len(tokenizer))
        model.resize_token_embeddings(len(tokenizer))
    return model, tokenizer


def _collator(arguments: Arguments, config: Any, tokenizer: Any, row_length: int) -> Any:
    multiple = row_length if arguments.pad_to_max_length else None
    if isinstance(arguments, MaskedArguments):
        mode: Any = arguments.packing_encoder_mode if arguments.packing else "unpad"
        return PackedMLMCollator(
            tokenizer, config, mode, arguments.mlm_probability, pad_to_multiple_of=multiple
        )
    assert isinstance(arguments, CausalArguments)
    padding = tokenizer.pad_token_id or tokenizer.eos_token_id or 0  # never a target, so any id will do
    if arguments.packing and arguments.keeps_documents_apart:
        return PackedCausalLMCollator(padding, arguments.packing_mask_document_starts)
    return partial(padded_causal_batch, pad_token_id=padding, multiple=multiple)
