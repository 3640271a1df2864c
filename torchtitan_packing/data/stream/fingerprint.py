"""A record of everything that decides the stream, and the differences between two of them.

A new key that changes the rows goes into `_PACKING` or `_READING`. Its default must be what runs did before
it existed, because an older fingerprint takes the default.
"""

import base64
import hashlib
import json
import logging
import zlib
from dataclasses import asdict
from typing import Any

from torchtitan_packing.data.documents.template import template_text
from torchtitan_packing.data.documents.tokenizer import HuggingFaceTokenizer
from torchtitan_packing.data.documents.transforms import behaviour
from torchtitan_packing.data.packing.recipe import Recipe
from torchtitan_packing.data.packing.settings import PackingConfig
from torchtitan_packing.data.sources.settings import ReadOptions, SourceConfig
from torchtitan_packing.data.sources.source import Source, open_source

logger = logging.getLogger(__name__)

Fingerprint = dict[str, Any]

# These find the data, whose digest stands for them.
_LOCATION = ("dataset", "dataset_path", "config", "split", "revision")
# These decide the rows. The other keys of the two sections change nothing that has been drawn.
_PACKING = (
    "order",
    "strategy",
    "overflow",
    "shuffle",
    "seed",
    "shuffle_files",
    "window_rows",
    "lanes",
    "group_rows",
)
_FIRST_READING = (
    "text_unit",
    "csv_quotes",
    *(f"{role}_column" for role in ("text", "input_ids", "labels", "messages", "prompt", "completion")),
    "chat_template",
)
_READING = (*_FIRST_READING, "special_tokens", "transform")


def fingerprint(recipe: Recipe) -> Fingerprint:
    return {
        "stage": recipe.stage,
        "tokenizer": recipe.tokenizer and recipe.tokenizer.fingerprint,
        "seq_len": recipe.seq_len,
        "epochs": recipe.epochs,
        "repeat": recipe.repeat,
        "packing": {key: getattr(recipe.packing, key) for key in _PACKING} | {"version": recipe.version},
        "sources": [
            describe_source(source, recipe.tokenizer, recipe.packing.seed) | {"share": round(share, 12)}
            for source, share in zip(recipe.sources, recipe.shares)
        ],
    }


def describe_source(source: Source, tokenizer: HuggingFaceTokenizer, seed: int) -> dict[str, Any]:
    template = None if source.stored else template_text(source.config.chat_template, tokenizer)
    reading = {key: getattr(ReadOptions if source.stored else source.config, key, None) for key in _READING}
    return {
        "name": source.name,
        "config": asdict(source.config),
        "reading": reading
        | {"chat_template": template and hashlib.sha256(template.encode()).hexdigest()[:16]}
        # The user's code counts by what it does, under any name.
        | {"transform": None, "sample_processor": None}
        | {"transform" if source.transform else "sample_processor": behaviour(source, seed)},
        "digest": source.digest,
        "commit": source.commit,
        "files": len(source.shards),
        "size": sum(shard.size for shard in source.shards),
        # Numbered names compress to a few bytes each.
        "names": base64.b64encode(zlib.compress(json.dumps(source.file_names).encode(), 9)).decode(),
    }


def with_defaults(saved: Fingerprint) -> Fingerprint:
    """A fingerprint of any age, with the defaults of the keys that are newer."""
    packing = {key: getattr(PackingConfig, key) for key in _PACKING} | {"version": 1} | saved["packing"]
    sources = [source | {"reading": _reading(source)} for source in saved["sources"]]
    return {"repeat": 0} | saved | {"packing": packing, "sources": sources}


def _reading(described: dict[str, Any]) -> dict[str, Any]:
    return {key: getattr(ReadOptions, key, None) for key in _READING} | described["reading"]


def tokens_digest(described: dict[str, Any]) -> str:
    """Stands for a source's data and how it is read. A newer key at its default leaves it as it was."""
    reading = {
        key: value
        for key, value in described["reading"].items()
        if key in _FIRST_READING or value != getattr(ReadOptions, key, None)
    }
    return hashlib.sha256(json.dumps([described["digest"], reading]).encode()).hexdigest()[:16]


def _names(described: dict[str, Any]) -> list[str]:
    return json.loads(zlib.decompress(base64.b64decode(described["names"])))


def reopen(described: dict[str, Any], config: SourceConfig | None = None) -> Source:
    """Opens a source with the commit and the file list that it had."""
    config = config or SourceConfig(**described["config"])
    return open_source(config, described["commit"], _names(described))


def pin(source: Source, saved: Fingerprint) -> Source:
    """`source` as the saved run had it, if the hub or the folder has moved on since."""
    for described in saved["sources"]:
        same_place = all(described["config"][key] == getattr(source.config, key) for key in _LOCATION)
        if same_place and (described["digest"], described["commit"]) != (source.digest, source.commit):
            pinned = reopen(described, source.config)
            if (newer := len(source.shards) - len(pinned.shards)) > 0:
                logger.warning(
                    "%s has %d files that are newer than this run, and they are not read.", source.name, newer
                )
            return pinned
    return source


def same_data(saved: dict[str, Any], now: dict[str, Any]) -> bool:
    """A state of version 1 does not say what its sample processor did, so that is not compared."""
    return saved["digest"] == now["digest"] and saved["reading"].items() <= now["reading"].items()


def differences(saved: Fingerprint, now: Fingerprint) -> list[str]:
    def changed(prefix: str, a: dict[str, Any], b: dict[str, Any], keys: Any) -> list[str]:
        return [f"{prefix}{k} was {a[k]!r} and is {b[k]!r}" for k in keys if a[k] != b[k]]

    found = changed("the fingerprint of the ", saved, now, ["tokenizer"])
    found += changed("training.", saved, now, ["seq_len", "epochs"])
    found += changed("packing.", saved["packing"], now["packing"], saved["packing"])
    if len(saved["sources"]) != len(now["sources"]):
        before, after = ([source["name"] for source in side["sources"]] for side in (saved, now))
        return [*found, f"the data sources were {before} and are {after}"]
    for a, b in zip(saved["sources"], now["sources"]):
        if a["digest"] != b["digest"]:
            gone = sorted(set(_names(a)) - set(_names(b)))[:3] if a["name"] == b["name"] else []
            found.append(
                f"the data was {a['name']} ({a['files']} files, size {a['size']:,}) and is {b['name']} "
                f"({b['files']} files, size {b['size']:,}), with other content"
                + f"; {gone} are gone"
                * bool(gone)
            )
        else:
            found += changed(f"for {b['name']}, data.", a["reading"], b["reading"], a["reading"])
        found += changed(
            f"for {b['name']}, data.", {"overflow": None} | a["config"], b["config"], ["overflow"]
        )
        found += changed(f"for {b['name']}, the weight as a ", a, b, ["share"])
    return found
