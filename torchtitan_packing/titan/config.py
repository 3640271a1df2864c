"""The keys that the plug-in adds to a torchtitan 0.2.2 job, and that job's data settings in our form."""

from dataclasses import asdict, dataclass, field, make_dataclass
from typing import Any

import tyro

from torchtitan_packing.config import sections
from torchtitan_packing.config.schema import checked, field_types
from torchtitan_packing.data.documents.engine import EngineName
from torchtitan_packing.data.packing.settings import PackingConfig
from torchtitan_packing.data.sources.settings import ReadOptions, SourceConfig
from torchtitan_packing.model.decoder.config import AttnType


@dataclass
class Model:
    attn_type: AttnType | None = None
    """The attention backend, in place of the flavor's. auto is varlen wherever that can run, or else flex."""

    bos_token: str | None = None
    """The token that starts a document, in place of the one that the tokenizer names."""

    eos_token: str | None = None
    """The token that ends a document, in place of the one that the tokenizer names."""

    tokenizer_engine: EngineName = "auto"
    """auto is fastokens where it takes the tokenizer; tokenizers turns it off."""


@dataclass
class Training:
    mix: tyro.conf.Suppress[Any] = ()
    """Several sources, as `[[training.mix]]` tables of the config file, in place of `dataset`."""

    epochs: int | None = None
    """Stop after this many passes over the data. Unset repeats the data."""

    data_stage: int = 1
    """Raise it by one to go on from a checkpoint with other data or another `seq_len`."""


# Any key of [data] can have another value for the validation set.
Validation: Any = make_dataclass(
    "Validation", [(name, kind | None, None) for name, kind in field_types(ReadOptions).items()]
)


@dataclass
class JobConfig:
    """torchtitan merges these sections into its own."""

    model: Model = field(default_factory=Model)
    training: Training = field(default_factory=Training)
    validation: Validation = field(default_factory=Validation)
    packing: PackingConfig = field(default_factory=PackingConfig)
    data: ReadOptions = field(default_factory=ReadOptions)


def attn_type(job: Any) -> AttnType | None:
    return _values(job, "model", Model, "attn_type").get("attn_type")


def longest_row(job: Any) -> int:
    return max(job.training.seq_len, job.validation.seq_len if job.validation.enable else 0)


def data_config(job: Any, vocab_size: int) -> sections.JobConfig:
    """What our builders of the tokenizer and the datasets read. The job may lack the added keys."""

    def section(name: str, kind: type, *keys: str, **more: Any) -> Any:
        return kind(**_values(job, name, kind, *(keys or field_types(kind))), **more)

    data = section("data", ReadOptions)
    tokenizer = ("hf_assets_path", "bos_token", "eos_token", "tokenizer_engine")
    rows = ("dataset", "dataset_path", "seq_len", "local_batch_size")
    mix = _mix(getattr(job.training, "mix", ()), data)
    limits = {"vocab_size": vocab_size, "max_seq_len": longest_row(job)}
    own_options = _values(job, "validation", ReadOptions, *field_types(ReadOptions))
    return sections.JobConfig(
        model=section("model", sections.Model, *tokenizer, overrides=limits),
        training=section(
            "training", sections.Training, *rows, "global_batch_size", "epochs", "data_stage", mix=mix
        ),
        validation=section("validation", sections.Validation, *rows, "enable", overrides=own_options),
        packing=section("packing", PackingConfig),
        data=data,
    )


def _values(job: Any, section: str, owner: type, *keys: str) -> dict[str, Any]:
    """Those of `keys` that are set, with the types of `owner`. torchtitan takes "false" for a true value."""
    given = {key: getattr(getattr(job, section, None), key, None) for key in keys}
    kinds = field_types(owner)
    return {key: checked(f"{section}.{key}", kinds[key], v) for key, v in given.items() if v is not None}


def _mix(entries: Any, data: ReadOptions) -> tuple[SourceConfig, ...]:
    entries = checked("training.mix", tuple[dict[str, Any], ...], entries)
    return tuple(
        checked(f"Source {number} of training.mix", SourceConfig, asdict(data) | entry)
        for number, entry in enumerate(entries, 1)
    )
