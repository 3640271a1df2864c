"""The flags of `run_clm.py` and `run_mlm.py`, beside transformers' `TrainingArguments`."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NoReturn

import tomli
import yaml
from transformers import HfArgumentParser, TrainingArguments
from transformers.hf_argparser import HfArg

from torchtitan_packing.data.sources.settings import Overflow
from torchtitan_packing.errors import UserError
from torchtitan_packing.hf.collators import EncoderMode
from torchtitan_packing.training.distributed.ranks import usable_gpus

_CONFIG_READERS: dict[str, Any] = {
    ".json": json.loads,
    ".toml": tomli.loads,
    ".yaml": yaml.safe_load,
    ".yml": yaml.safe_load,
}


def _flag(default: Any, text: str, *aliases: str) -> Any:
    return HfArg(default=default, help=text, aliases=list(aliases) or None)


@dataclass
class Arguments:
    """The flags of both scripts."""

    model_name_or_path: str | None = _flag(None, "The pretrained model. Unset trains from scratch.")
    config_name: str | None = _flag(None, "The model's config: a hub id, a folder or a JSON file.")
    config_overrides: str | None = _flag(None, "Changes to the config, such as n_layer=2,n_embd=64.")
    tokenizer_name: str | None = _flag(None, "The tokenizer, if not the model's.")
    model_revision: str = _flag("main", "The branch, tag or commit of the model.")
    cache_dir: str | None = _flag(None, "Where downloads and tokenized data are kept.")
    trust_remote_code: bool = _flag(False, "Run the code that a model's repository brings.")
    dtype: Literal["float32", "bfloat16", "float16", "auto"] = _flag("float32", "The dtype of the weights.")
    attn_implementation: str | None = _flag(None, "eager, sdpa, flash_attention_2, ...")

    dataset_name: str | None = _flag(None, "A dataset on the hub.")
    dataset_config_name: str | None = _flag(None, "The configuration of that dataset.")
    train_file: str | None = _flag(None, "A local file of training text: JSON Lines, CSV, Parquet, text, ...")
    validation_file: str | None = _flag(None, "A local file of evaluation text.")
    validation_split_percentage: float = _flag(
        5, "Without evaluation data, the share of training data held out."
    )
    text_column_name: str = _flag("text", "The column of text.")
    text_unit: Literal["line", "paragraph", "file"] | None = _flag(
        None, "What a document of a plain text file is. Unset is a line, and refuses wrapped lines."
    )
    max_train_samples: int | None = _flag(None, "Train on the first N documents only.")
    max_eval_samples: int | None = _flag(None, "Evaluate on the first N documents only.")
    preprocessing_num_workers: int | None = _flag(None, "Processes that tokenize.")
    overwrite_cache: bool = _flag(False, "Tokenize again, even if the result is cached.")
    max_seq_length: int | None = _flag(
        None, "The longest input. Unset is the model's limit, and rows are at most 1024.", "--block_size"
    )
    pad_to_max_length: bool = _flag(
        False, "Without packing, pad to max_seq_length, not to a batch's longest."
    )

    packing: bool = _flag(False, "Put several documents in a row. A batch then counts rows, not documents.")
    packing_strategy: Literal["bfd", "wrapped"] = _flag("bfd", "Whole documents, or concatenate and cut.")
    packing_seq_length: int | None = _flag(None, "The length of a packed row. Unset is max_seq_length.")
    packing_overflow: Overflow = _flag("split", "What happens to a document that is longer than a row.")

    def __post_init__(self) -> None:
        if not (self.model_name_or_path or self.config_name):
            raise UserError("Set model_name_or_path to start from a model, or config_name to start afresh.")
        if bool(self.dataset_name) == bool(self.train_file or self.validation_file):
            raise UserError("Set either dataset_name, or train_file and validation_file.")
        for name in ("max_seq_length", "packing_seq_length", "max_train_samples", "max_eval_samples"):
            value = getattr(self, name)
            least = 3 if name.endswith("length") else 1
            if value is not None and value < least:
                raise UserError(f"{name} is {value}; it must be at least {least}.")
        if not 0 < self.validation_split_percentage < 100:
            raise UserError(
                f"validation_split_percentage is {self.validation_split_percentage}; "
                "it must be above 0 and below 100."
            )
        if self.packing and self.pad_to_max_length:
            raise UserError(
                "packing fills rows with documents, and pad_to_max_length with padding. Unset one."
            )
        self.row_length(None)

    @property
    def keeps_documents_apart(self) -> bool:
        return True

    def row_length(self, model_limit: int | None) -> int:
        """Returns the row length in tokens. `model_limit` is the model's position limit, if it has one."""
        if model_limit and (self.max_seq_length or 0) > model_limit:
            raise UserError(
                f"max_seq_length is {self.max_seq_length}; the model takes at most {model_limit}."
            )
        limit = self.max_seq_length or model_limit
        if limit and (self.packing_seq_length or 0) > limit:
            raise UserError(
                f"packing_seq_length is {self.packing_seq_length}, above max_seq_length ({limit}). Lower it."
            )
        packed = self.packing_seq_length if self.packing else None
        return packed or self.max_seq_length or min(model_limit or 1024, 1024)


@dataclass
class CausalArguments(Arguments):
    """The flags of `run_clm.py`."""

    packing_mask_document_starts: bool = _flag(True, "Ignore the label of each document's first token.")
    packing_mask_documents: bool = _flag(
        True,
        "Off makes a row one sequence. With packing_strategy wrapped, those are the rows of group_texts.",
    )
    chat_template: str | None = _flag(None, "A Jinja template or its file, in place of the tokenizer's.")
    special_tokens: str | None = _flag(None, "As data.special_tokens: text, or ids for templated data.")
    ignore_columns: str = _flag("", "As data.ignore_columns, with commas between the names.")

    @property
    def keeps_documents_apart(self) -> bool:
        return self.packing_mask_documents or not self.packing


@dataclass
class MaskedArguments(Arguments):
    """The flags of `run_mlm.py`."""

    mlm_probability: float = _flag(0.15, "The share of tokens to predict.")
    line_by_line: bool = _flag(False, "Has no effect: a record is always a document of its own.")
    packing_encoder_mode: EncoderMode = _flag("auto", "mask keeps rows packed; unpad splits them again.")


class _Parser(HfArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. See --help.")  # argparse would print the usage of 200 flags


def parse_arguments(kind: type[Arguments], argv: list[str]) -> tuple[Any, Any]:
    """Parses `argv`: an optional config file, followed by flags that override its values."""
    if argv and not argv[0].startswith("-"):
        argv = _flags_from_file(Path(argv[0])) + argv[1:]
    parser = _Parser((kind, TrainingArguments), allow_abbrev=False)
    try:
        if not parser.parse_args(argv).use_cpu:  # This names an unknown flag before any other mistake.
            usable_gpus()
        arguments, training = parser.parse_args_into_dataclasses(argv, look_for_args_file=False)
    except ValueError as error:
        raise UserError(str(error)) from error
    if not (training.do_train or training.do_eval):
        raise UserError("There is nothing to do. Set do_train, do_eval or both.")
    if training.label_smoothing_factor:
        raise UserError("label_smoothing_factor is not supported, as the loss is the plain one. Unset it.")
    training.remove_unused_columns = False  # the collators need seq_lengths
    return arguments, training


def _flags_from_file(path: Path) -> list[str]:
    """Converts a config file to flags, so that its values go through the same checks."""
    read = _CONFIG_READERS.get(path.suffix.lower())
    if read is None:
        raise UserError(f"{path} is neither a flag nor a config file ({', '.join(_CONFIG_READERS)}).")
    try:
        values = read(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError, yaml.YAMLError) as error:
        raise UserError(f"Cannot read the config file {path}: {error}") from error
    if not isinstance(values, dict):
        raise UserError(f"The config file {path} must map flag names to values.")
    flags = []
    for name, value in values.items():
        if isinstance(value, list):
            flags += [f"--{name}", *map(str, value)] if value else []
        elif value is False and str(name).endswith("_strategy"):  # YAML reads a bare `no` as False
            flags.append(f"--{name}=no")
        elif value is not None:
            flags.append(f"--{name}={json.dumps(value) if isinstance(value, dict) else value}")
    return flags
