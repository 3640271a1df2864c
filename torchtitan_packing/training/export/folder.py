"""Writes the folder of an export. The spec writes the model, and the other files follow the base model's."""

from collections.abc import Mapping

import torch
from torch import Tensor

from torchtitan_packing.data.documents.tokenizer import HuggingFaceTokenizer
from torchtitan_packing.data.documents.tokenizer_export import tokenizes_alike
from torchtitan_packing.data.documents.tokenizer_folder import chat_template_in
from torchtitan_packing.errors import UserError
from torchtitan_packing.model.hf_files import (
    ADAPTER_CONFIG,
    CONFIG,
    SIDE_FILES,
    StoredTensors,
    model_folder,
    write_json,
)
from torchtitan_packing.model.spec import ModelSpec
from torchtitan_packing.storage import PathLike, new_folder
from torchtitan_packing.training.checkpoint.folder import GenerationDefaults
from torchtitan_packing.training.export.tokenizer_files import (
    TEMPLATES,
    copy_files,
    extend_max_length,
    warn_of_other_ids,
    write_template,
    write_token_ids,
    write_tokenizer,
)

# These describe weights that an export does not have. params.json belongs to Mistral's consolidated files.
_OF_OTHER_WEIGHTS = ["*.index.json", "params.json", "adapter_config.json", "trainer_state.json"]
_OF_TOKENIZER = ["*token*", "vocab*", "merges.txt", "*.model", "tekken.json", "*.jinja", "chat_template.json"]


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
    keeps_tokenizer = bool(
        base and tokenizer and tokenizes_alike(model_folder(base), tokenizer, defaults.adds_bos)
    )
    try:
        with new_folder(output, last=(CONFIG, ADAPTER_CONFIG)) as folder:
            if adapter:
                spec.export_adapter(weights, folder, dtype)
            else:
                if base:
                    left_out = _OF_OTHER_WEIGHTS + ([] if keeps_tokenizer else _OF_TOKENIZER)
                    copy_files(model_folder(base), folder, [*SIDE_FILES, f"{TEMPLATES}/*"], left_out)
                for name, content in defaults.base_model.items():
                    write_json(folder / name, content)
                spec.export(weights, folder, context_length, dtype)
            if tokenizer is not None:
                if keeps_tokenizer:
                    extend_max_length(folder, defaults.base_model.get(CONFIG, {}), context_length)
                else:
                    write_tokenizer(folder, tokenizer, defaults.adds_bos, context_length)
                    warn_of_other_ids(folder, tokenizer)
                if chat_template and chat_template != chat_template_in(folder):
                    write_template(folder, chat_template)
                if not adapter:
                    write_token_ids(folder, tokenizer, defaults, keeps_tokenizer)
    except UserError:
        raise
    except OSError as error:
        raise UserError(f"Cannot write {output}: {error}") from None
