"""How sources are read: the `[data]` section, and `[[training.mix]]` entries."""

import math
import re
from dataclasses import dataclass, fields, replace
from pathlib import Path
from types import NoneType
from typing import Any, Literal, get_args, get_origin

from torchtitan_packing.errors import UserError
from torchtitan_packing.quoting import shown

ASSETS = Path(__file__).resolve().parents[2] / "assets"
HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


Format = Literal["auto", "json", "parquet", "arrow", "csv", "tsv", "text"]
Overflow = Literal["split", "truncate", "drop", "error"]


def check_settings(settings: Any, section: str, **minimums: int) -> None:
    """Checks the keys whose type is a `Literal`, alone or with None, and those that have a minimum."""
    for field in fields(settings):
        key = field.name
        kind = field.type
        value = getattr(settings, key)
        if value is not None and NoneType in get_args(kind):
            kind = get_args(kind)[0]
        if get_origin(kind) is Literal and value not in get_args(kind):
            raise UserError(f"{section}.{key} is {value!r}; choose one of {', '.join(get_args(kind))}.")
    for key, minimum in minimums.items():
        if (value := getattr(settings, key)) < minimum:
            raise UserError(f"{section}.{key} is {value}; it must be at least {minimum}.")


@dataclass(frozen=True, kw_only=True)
class ReadOptions:
    """How a source's records are found and read."""

    config: str | None = None
    """The configuration of a hub dataset or of a folder's dataset card, such as `en`."""

    split: str | None = None
    """The split of a hub dataset, or folder, several joined by `+`, or `all`. Unset means `train`."""

    revision: str | None = None
    """The branch, tag or commit of a hub dataset. The first start pins the commit."""

    format: Format = "auto"
    """The file format, where the file's ending does not tell it. `json` is JSON Lines or an array."""

    text_column: str | None = None
    """The column of plain text, if not `text`."""

    input_ids_column: str | None = None
    """The column of token ids, if not `input_ids`."""

    labels_column: str | None = None
    """The column of unshifted labels for the token ids, if not `labels`."""

    messages_column: str | None = None
    """The column of chat messages, if not `messages`."""

    prompt_column: str | None = None
    """The column of prompts, if not `prompt`."""

    completion_column: str | None = None
    """The column of completions, if not `completion`."""

    ignore_columns: tuple[str, ...] = ()
    """Columns that are not read, and fields of messages that the chat template may leave out."""

    chat_template: str | None = None
    """A Jinja template or its file, in place of the tokenizer's. `none` joins prompt and completion bare."""

    special_tokens: Literal["text", "ids"] | None = None
    """What a special token's string in a text becomes. Unset is `text`, and refuses templated data."""

    transform: str | None = None
    """The name given to `register_transform`: a function that turns a record into none, one or several."""

    overflow: Overflow | None = None
    """What happens to this source's documents that are longer than a row, if not `packing.overflow`."""

    text_unit: Literal["line", "paragraph", "file"] | None = None
    """What one record of a plain text file is. Unset is `line`, and refuses text whose lines are wrapped."""

    csv_quotes: bool = True
    """Whether double quotes enclose fields in CSV and TSV files. Off keeps every quote as text."""

    on_broken_record: Literal["error", "skip"] = "error"
    """Stop at a record that cannot be read, or skip and count it."""

    max_record_mb: int = 64
    """The largest record, in MiB. A larger one stops the run."""

    cache_dir: str | None = None
    """The cache of tokens. Unset means `$TORCHTITAN_PACKING_CACHE`, or `~/.cache/torchtitan_packing`."""

    def __post_init__(self) -> None:
        check_settings(self, "data", max_record_mb=1)
        names = self.ignore_columns
        object.__setattr__(self, "ignore_columns", (names,) if isinstance(names, str) else tuple(names))


OPTIONS_WITHOUT_EFFECT_ON_TOKENS = {
    "config",
    "split",
    "revision",
    "overflow",
    "on_broken_record",
    "max_record_mb",
    "cache_dir",
}
"""Every other field of `ReadOptions` is part of a source's identity, so a new field counts by default."""

OPTIONS_OF_FORMATS = {"text_unit": ("text",), "csv_quotes": ("csv", "tsv")}
"""The options that only some formats have, and those formats."""


@dataclass(frozen=True, kw_only=True)
class SourceConfig(ReadOptions):
    """One source of a mix."""

    dataset: str
    """A registered name, a file, folder, glob or URL, a token store, or a hub id."""

    dataset_path: str | None = None
    """Where the data lives, in place of the registered name's own path."""

    weight: float = 1.0
    """This source's share of the tokens, relative to the other weights."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if not (math.isfinite(self.weight) and self.weight > 0):
            raise UserError(
                f"training.mix: the weight of {self.dataset} is {self.weight}; it must be above 0."
            )

    @property
    def name(self) -> str:
        return shown(self.dataset_path or self.dataset)

    @property
    def unweighted(self) -> "SourceConfig":
        """What stays the same when a source comes again in another mix."""
        return replace(self, weight=1.0)

    @property
    def selection(self) -> dict[str, str]:
        """Those of `config`, `split` and `revision` that are set."""
        values = {"config": self.config, "split": self.split, "revision": self.revision}
        return {key: value for key, value in values.items() if value}

    @property
    def location(self) -> tuple[str | None, ...]:
        """The keys that say where the data is. A URL whose signature was renewed names the same place."""
        path = self.dataset_path and shown(self.dataset_path)
        return shown(self.dataset), path, self.config, self.split, self.revision
