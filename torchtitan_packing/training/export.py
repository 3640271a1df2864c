"""Exports a run as its base model's folder with new values. The spec writes the model, and this the rest."""

import logging
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from copy import copy
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
from tokenizers import Tokenizer
from tokenizers.processors import TemplateProcessing
from torch import Tensor

from torchtitan_packing.data.documents.template import Template, template_text
from torchtitan_packing.data.documents.tokenizer import HuggingFaceTokenizer, chat_template_in
from torchtitan_packing.data.documents.turns import TurnFinder
from torchtitan_packing.data.order.sources import DataPlan
from torchtitan_packing.data.sources.records import BrokenRecord, Tokens
from torchtitan_packing.data.sources.source import Source
from torchtitan_packing.errors import UserError
from torchtitan_packing.model.hf_files import (
    ADAPTER_CONFIG,
    CONFIG,
    SIDE_FILES,
    StoredTensors,
    base_model,
    model_folder,
    read_json,
    write_json,
)
from torchtitan_packing.model.spec import ModelSpec
from torchtitan_packing.segments import IGNORE_INDEX
from torchtitan_packing.storage import PathLike, new_folder
from torchtitan_packing.training.checkpoint.folder import GenerationDefaults, RunState
from torchtitan_packing.training.checkpoint.load import SavedWeights, check_weights_fit
from torchtitan_packing.training.distributed.ranks import Ranks
from torchtitan_packing.training.plan import Plan

logger = logging.getLogger(__name__)

_SOURCES, _RECORDS = 8, 16
_GENERATION, _TOKENIZER_CONFIG = "generation_config.json", "tokenizer_config.json"
_TEMPLATES = "additional_chat_templates"
# These describe weights that an export does not have. params.json belongs to Mistral's consolidated files.
_OF_OTHER_WEIGHTS = ["*.index.json", "params.json", "adapter_config.json", "trainer_state.json"]
_OF_TOKENIZER = ["*token*", "vocab*", "merges.txt", "*.model", "tekken.json", "*.jinja", "chat_template.json"]


def with_generation_defaults(state: RunState, plan: Plan, data_plan: DataPlan, ranks: Ranks) -> RunState:
    """Adds what an export must know of this stage's data, if the run saves checkpoints."""
    if not plan.checkpoint.enable:
        return state
    defaults = ranks.from_first(lambda: find_generation_defaults(data_plan, plan.base_model, state.habits))
    return replace(state, habits=defaults)


def find_generation_defaults(
    data_plan: DataPlan, pretrained: str | None, earlier: GenerationDefaults | None = None
) -> GenerationDefaults:
    """Finds whether documents begin with BOS, and which tokens end an answer.

    It reads every source's template and the first documents of the largest sources. The result includes
    `earlier`, which is what the run's earlier stages found.
    """
    tokenizer = data_plan.tokenizer
    earlier = earlier or GenerationDefaults(False, (), _base_configs(pretrained))
    ends, bos = [*earlier.end_ids], {earlier.adds_bos}
    for template, documents in _samples(data_plan):
        ends += _template_ends(template, documents, tokenizer)
        for document in documents:
            if document.ids[0] == tokenizer.bos_id:
                bos.add(None if document.has_labels and template else True)
            if not template:
                ends += _last_targets(document, tokenizer)
    adds_bos = next(choice for choice in (True, None, False) if choice in bos)
    return GenerationDefaults(adds_bos, tuple(dict.fromkeys(ends)), earlier.first_model)


def special_ids_in_use(data_plan: DataPlan) -> set[int]:
    """The special tokens of the first documents, and all that the chat templates in use can write."""
    markup, used = data_plan.tokenizer.markup_tokens, set()
    for template, documents in _samples(data_plan):
        used |= {i for document in documents for i in document.ids.tolist()}
        if template and _template_ends(template, documents, data_plan.tokenizer):
            used |= {i for name, i in markup.items() if name in template}
    return used & set(markup.values())


def _samples(data_plan: DataPlan) -> Iterator[tuple[str | None, list[Tokens]]]:
    """Each source's chat template, and the first documents of the largest sources."""
    for number, source in enumerate(sorted(data_plan.sources, key=lambda source: -source.config.weight)):
        documents = list(_first_documents(source, data_plan)) if number < _SOURCES else []
        yield template_text(source.config.chat_template, data_plan.tokenizer), documents


def _template_ends(
    template: str | None, documents: list[Tokens], tokenizer: HuggingFaceTokenizer
) -> list[int]:
    """The tokens in which `template` ends an answer, unless the documents show that it is not in use."""
    ends = []
    if template:
        with suppress(UserError):  # a template that is not valid has rendered nothing
            names = TurnFinder(Template(template, tokenizer), tokenizer).end_tokens()
            ends = [tokenizer.markup_tokens[name] for name in names]
    return ends if not documents or any(np.isin(ends, document.ids).any() for document in documents) else []


def _base_configs(pretrained: str | None) -> dict[str, dict[str, Any]]:
    files = (
        [model_folder(base_model(pretrained)) / name for name in (CONFIG, _GENERATION)] if pretrained else []
    )
    return {file.name: read_json(file) for file in files if file.is_file()}


def _first_documents(source: Source, data_plan: DataPlan) -> Iterator[Tokens]:
    records = ((file, record) for file, shard in enumerate(source.shards) for record in shard.records())
    for result in data_plan.encoder(source).encode(list(islice(records, _RECORDS))):
        yield from () if isinstance(result, BrokenRecord) else result


def _last_targets(document: Tokens, tokenizer: HuggingFaceTokenizer) -> list[int]:
    """The special tokens that end the document's runs of targets, for chats that were tokenized elsewhere."""
    is_target = document.labels != IGNORE_INDEX
    last = document.labels[is_target & ~np.append(is_target[1:], False)]
    return [i for i in last.tolist() if i in tokenizer.special_ids]


class _MeanWeights(SavedWeights):
    """The mean of several checkpoints' weights, one tensor at a time. Integers are the first checkpoint's."""

    def __init__(self, checkpoint: Path, others: Sequence[Path]) -> None:
        super().__init__(checkpoint)
        shapes = {name: torch.empty(entry.size, device="meta") for name, entry in self.entries.items()}
        for other in others:
            check_weights_fit(other, shapes)
        self.others = [SavedWeights(other) for other in others]

    def __getitem__(self, name: str) -> Tensor:
        weight = super().__getitem__(name)
        if not self.others or not weight.is_floating_point():
            return weight
        total = weight.double()
        for other in self.others:
            total += other[name]
        return total.div_(1 + len(self.others)).to(weight.dtype)


def export_run(
    plan: Plan, output: PathLike, adapter: bool = False, averaged_with: Sequence[Path] = ()
) -> None:
    """Exports the checkpoint of a plan from `plan_weights`, or its mean with other checkpoints of the run."""
    saved, spec = plan.start.state, copy(plan.spec)
    if averaged_with and getattr(spec, "lora", None):
        raise UserError(
            "--average does not take a LoRA run, because the mean of adapters is not the mean of their models. "
            "Export one step with --step."
        )
    template = saved.chat_template or plan.state.chat_template
    defaults = saved.habits or _defaults_from_data(plan, template or plan.tokenizer.chat_template)
    if not adapter:
        # The config can name the base model's new place.
        places = filter(None, (plan.base_model, spec.pretrained))
        spec.pretrained = next(filter(None, (_base_at(path, defaults) for path in places)), None)
        if defaults.first_model and not spec.pretrained:
            logger.warning(
                "The base model is gone or has changed, so the export lacks its other files and any tensors "
                "that were not trained. checkpoint.initial_load_path can name its new place."
            )
    is_set = "checkpoint.export_dtype" in plan.given
    export_hf(
        _MeanWeights(cast(Path, plan.start.checkpoint), averaged_with),
        spec,
        output,
        context_length=saved.context_length or spec.context_length or plan.training.seq_len,
        tokenizer=plan.tokenizer,
        defaults=defaults,
        chat_template=template,
        dtype=getattr(torch, plan.checkpoint.export_dtype) if is_set else None,
        adapter=adapter,
    )


def export_last(plan: Plan) -> None:
    """For `checkpoint.last_save_in_hf`: exports the newest checkpoint into its own folder, once."""
    if not ((output := cast(Path, plan.start.checkpoint) / "hf") / CONFIG).exists():
        export_run(plan, output)
        logger.info("Exported the model to %s.", output)


def _defaults_from_data(plan: Plan, template: str | None) -> GenerationDefaults:
    """For a checkpoint of format 1 or of torchtitan, which records none."""
    try:
        return find_generation_defaults(plan.open_dataset().plan, plan.base_model)
    except UserError as error:
        logger.warning("The data cannot be read, so stop tokens come from the chat template alone: %s", error)
        return GenerationDefaults(end_ids=tuple(_template_ends(template, [], plan.tokenizer)))


def _base_at(path: str, defaults: GenerationDefaults) -> str | None:
    """The base model that `path` leads to, if its config.json is still the one that the run started from."""
    with suppress(UserError):
        if _base_configs(path).get(CONFIG, {}) == defaults.first_model.get(CONFIG):
            return base_model(path)
    return None


def export_hf(
    weights: Mapping[str, Tensor],
    spec: ModelSpec,
    output: PathLike,
    *,
    context_length: int,
    tokenizer: HuggingFaceTokenizer | None = None,
    defaults: GenerationDefaults = GenerationDefaults(),  # noqa: B008 (it is frozen)
    chat_template: str | None = None,
    dtype: torch.dtype | None = None,
    adapter: bool = False,
) -> None:
    """Writes the new or empty folder `output`, which has no config file until it is complete.

    `dtype` defaults to the base model's, and to float32 for an adapter or with no base model.
    """
    base = None if adapter else spec.pretrained
    dtype = dtype or (StoredTensors(base).dtype if base else torch.float32)
    keeps_tokenizer = bool(base and tokenizer and _tokenizes_alike(model_folder(base), tokenizer))
    try:
        with new_folder(output, last=(CONFIG, ADAPTER_CONFIG)) as folder:
            if adapter:
                spec.export_adapter(weights, folder, dtype)
            else:
                if base:
                    left_out = _OF_OTHER_WEIGHTS + ([] if keeps_tokenizer else _OF_TOKENIZER)
                    _copy(model_folder(base), folder, [*SIDE_FILES, f"{_TEMPLATES}/*"], left_out)
                for name, content in defaults.first_model.items():
                    write_json(folder / name, content)
                spec.export(weights, folder, context_length, dtype)
            if tokenizer is not None:
                if not keeps_tokenizer:
                    _write_tokenizer(folder, tokenizer, defaults.adds_bos, context_length)
                if chat_template and chat_template != chat_template_in(folder):
                    _write_template(folder, chat_template)
                if not adapter:
                    _write_token_ids(folder, tokenizer, defaults, keeps_tokenizer)
    except OSError as error:
        raise UserError(f"Cannot write {output}: {error}") from None


def _copy(source: Path, folder: Path, patterns: list[str], left_out: list[str]) -> None:
    for file in {file for pattern in patterns for file in source.glob(pattern) if file.is_file()}:
        if not any(map(file.match, left_out)):
            (target := folder / file.relative_to(source)).parent.mkdir(exist_ok=True)
            shutil.copyfile(file, target)


def _tokenizes_alike(base: Path, tokenizer: HuggingFaceTokenizer) -> bool:
    """Whether the base model's tokenizer files give the ids that training used, for chat markup too."""
    try:
        own = HuggingFaceTokenizer(base, engine="tokenizers")
    except UserError:
        return False
    stored = Tokenizer.from_str(own.file.read_text(encoding="utf-8-sig"))
    texts = [f"a{name}b" for name in tokenizer.markup_tokens if stored.token_to_id(name) is not None]
    theirs, ours = (t.encode_batch(texts, add_special_tokens=False) for t in (stored, tokenizer.repaired()))
    return own.fingerprint == tokenizer.fingerprint and all(a.ids == b.ids for a, b in zip(theirs, ours))


def _write_token_ids(
    folder: Path, tokenizer: HuggingFaceTokenizer, defaults: GenerationDefaults, keeps_tokenizer: bool
) -> None:
    """Adds the tokens that training taught the model to stop on. With none, the base model's files stay."""
    config = read_json(folder / CONFIG)
    generation = defaults.first_model.get(_GENERATION, {})
    known = generation.get("eos_token_id", config.get("text_config", config).get("eos_token_id"))
    known = known if isinstance(known, list) else [known]
    ends = [i for i in dict.fromkeys([tokenizer.eos_id, *defaults.end_ids, *known]) if i is not None]
    if keeps_tokenizer and set(ends) <= set(known):
        return
    ids = {"bos_token_id": tokenizer.bos_id, "eos_token_id": ends if len(ends) > 1 else ends[0]}
    write_json(folder / CONFIG, config | ids)
    # Without a padding id, `generate` takes EOS for it and says so at every call.
    own_pad = tokenizer.markup_tokens.get(tokenizer.named_tokens.get("pad_token", ""))
    pads = generation.get("pad_token_id"), config.get("pad_token_id"), own_pad, tokenizer.eos_id
    kept = {key: value for key, value in generation.items() if not key.startswith("_")}
    write_json(
        folder / _GENERATION, kept | ids | {"pad_token_id": next(i for i in pads if i is not None and i >= 0)}
    )


def _write_tokenizer(
    folder: Path, tokenizer: HuggingFaceTokenizer, adds_bos: bool | None, length: int
) -> None:
    """Writes the tokenizer as training used it: tokenizer.json decides the ids, and nothing is cut or padded."""
    settings: dict[str, Any] = {}
    for file in tokenizer.folder / "special_tokens_map.json", tokenizer.folder / _TOKENIZER_CONFIG:
        settings |= read_json(file) if file.is_file() else {}
    if adds_bos is None:
        first = Tokenizer.from_str(tokenizer.file.read_text(encoding="utf-8-sig"))
        adds_bos = settings.get("add_bos_token") or first.encode("").ids[:1] == [tokenizer.bos_id]
    repaired = tokenizer.repaired()
    if adds_bos and tokenizer.bos_token:
        bos = {"id": "bos", "ids": [tokenizer.bos_id], "tokens": [tokenizer.bos_token]}
        repaired.post_processor = TemplateProcessing("bos $A", "bos $A bos:1 $B:1", [bos])
    repaired.save(str(folder / "tokenizer.json"))

    # These, and a class made for one model, would rebuild what tokenizer.json says in their own way.
    for key in "added_tokens_decoder", "add_bos_token", "add_eos_token", "auto_map":
        settings.pop(key, None)
    settings |= tokenizer.named_tokens | {"bos_token": tokenizer.bos_token}
    settings.update(tokenizer_class="PreTrainedTokenizerFast", model_max_length=length)
    write_json(folder / _TOKENIZER_CONFIG, settings)
    _copy(tokenizer.folder, folder, ["chat_template.*", f"{_TEMPLATES}/*"], [])


def _write_template(folder: Path, template: str) -> None:
    """Replaces the default chat template in every file that holds it. Templates of other names stay."""
    if (folder / "chat_template.jinja").is_file():
        (folder / "chat_template.jinja").write_text(template, encoding="utf-8")
    for file in folder / _TOKENIZER_CONFIG, *folder.glob("chat_template.json"):
        settings = read_json(file) if file.is_file() else {}
        old = settings.get("chat_template")
        others = [entry for entry in old if entry["name"] != "default"] if isinstance(old, list) else []
        new = [{"name": "default", "template": template}, *others] if others else template
        write_json(file, settings | {"chat_template": new})
