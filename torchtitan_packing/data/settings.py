"""The settings of the data path: the `[packing]` and `[data]` sections, and `[[training.mix]]` entries."""

import math
from dataclasses import dataclass
from typing import Any, Literal, get_args, get_origin, get_type_hints

from torchtitan_packing.errors import UserError

Strategy = Literal["bfd", "wrapped", "none"]
Overflow = Literal["split", "truncate", "drop", "error"]
Format = Literal["auto", "json", "parquet", "arrow", "csv", "tsv", "text"]


def _check(settings: Any, section: str, **minimums: int) -> None:
    for key, kind in get_type_hints(type(settings)).items():
        value = getattr(settings, key)
        if get_origin(kind) is Literal and value not in get_args(kind):
            raise UserError(f"{section}.{key} is {value!r}; choose one of {', '.join(get_args(kind))}.")
        if key in minimums and value < minimums[key]:
            raise UserError(f"{section}.{key} is {value}; it must be at least {minimums[key]}.")


@dataclass(frozen=True, kw_only=True)
class PackingConfig:
    """How documents become rows."""

    strategy: Strategy = "bfd"
    """`bfd` packs whole documents by best fit, `wrapped` concatenates and cuts, `none` gives each a row."""

    overflow: Overflow = "split"
    """What happens to a document that is longer than a row."""

    mask_documents: bool = True
    """Keep attention inside each document. Off gives plain causal attention over the row."""

    reset_positions: bool = True
    """Start each document at position 0. Off lets positions run on through the row."""

    shuffle: bool = True
    """Shuffle the files of each epoch, read several in turn, and shuffle the rows of each window."""

    seed: int = 0
    """The seed of the shuffle."""

    shuffle_files: int = 8
    """How many files of a source are read in turn when shuffling."""

    window_rows: int = 512
    """Rows that a lane packs at a time. More fill rows better; fewer start and resume sooner."""

    lanes: int = 1
    """Independent streams over disjoint parts of the data, so that ranks share the tokenizing."""

    group_rows: int = 0
    """With N, rows of like attention cost come in runs of N. Set it to the global batch size."""

    balance: bool = True
    """Deal the rows of a global batch to the ranks by attention cost. The batch stays the same."""

    def __post_init__(self) -> None:
        _check(self, "packing", seed=0, shuffle_files=1, window_rows=1, lanes=1, group_rows=0)


@dataclass(frozen=True, kw_only=True)
class ReadOptions:
    """How a source's records are found and read."""

    config: str | None = None
    """The configuration of a hub dataset, such as `en`."""

    split: str | None = None
    """The split of a hub dataset, or of a folder whose file names carry splits. Unset means `train`."""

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

    chat_template: str | None = None
    """A Jinja template or its file, in place of the tokenizer's. `none` joins prompt and completion bare."""

    text_unit: Literal["line", "paragraph", "file"] = "line"
    """What one record of a plain text file is."""

    csv_quotes: bool = True
    """Whether double quotes enclose fields in CSV and TSV files. Off keeps every quote as text."""

    on_broken_record: Literal["error", "skip"] = "error"
    """Stop at a record that cannot be read, or skip and count it."""

    max_record_mb: int = 64
    """The largest record, in MiB. A larger one stops the run."""

    def __post_init__(self) -> None:
        _check(self, "data", max_record_mb=1)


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
