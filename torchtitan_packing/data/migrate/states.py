"""Converts a loader state of version 1 or 2 into the current form. No target is lost or repeated."""

import base64
import hashlib
import json
import zlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import fields, replace
from typing import Any

from torchtitan_packing.data.migrate.windows import migrated_lanes
from torchtitan_packing.data.order.matching import in_saved_order
from torchtitan_packing.data.order.open_data import OpenData
from torchtitan_packing.data.order.start import describe, start_state
from torchtitan_packing.data.order.state import (
    START_AFRESH,
    BlockState,
    FeedState,
    LoaderState,
    incomplete,
    missing_lane,
)
from torchtitan_packing.data.packing.layout import Layout
from torchtitan_packing.data.packing.settings import PackingConfig
from torchtitan_packing.data.sources.files import DataFile
from torchtitan_packing.data.sources.settings import SourceConfig
from torchtitan_packing.data.sources.source import FileShard, LoaderShard, Pins, Reopen, Source
from torchtitan_packing.data.store.corpus import MappedShard
from torchtitan_packing.data.store.index import Consumed
from torchtitan_packing.data.store.megatron import MegatronShard
from torchtitan_packing.errors import UserError
from torchtitan_packing.storage import unless_gone

Described = dict[str, Any]
"""One source in an older state's fingerprint."""

_LOCATION = ("dataset", "dataset_path", "config", "split", "revision")
_MAY_CHANGE = ("cache_dir", "on_broken_record", "max_record_mb", "ignore_columns")
_DIGESTED_BY_EFFECT = ("chat_template", "transform", "sample_processor")


def is_older(stored: Mapping[str, Any]) -> bool:
    return stored.get("version") in (1, 2)


def migrated(listed: OpenData, stored: Mapping[str, Any], reopen: Reopen) -> LoaderState:
    """The same place in the current form. `listed` is the data of this start."""
    try:
        saved = json.loads(stored["fingerprint"])
        lanes = json.loads(stored["lanes"])
        row = int(stored["row"])
    except (KeyError, TypeError, ValueError) as error:
        raise incomplete(stored) from error
    if saved["tokenizer"] != listed.tokenizer.fingerprint:
        raise UserError(
            f"The loader state does not fit this run: the tokenizer was {saved['tokenizer']} and is "
            f"{listed.tokenizer.fingerprint}. Restore that, or {START_AFRESH}."
        )
    settings = {"order": "stream", "version": 1, "lanes": 1, "share_prefixes": "off"} | saved["packing"]
    rules = settings.pop("version")
    order = settings["order"]
    sources = [_reopened(described, listed, saved["sources"], reopen) for described in saved["sources"]]
    data = replace(
        listed,
        sources=sources,
        packing=PackingConfig(**settings),
        repeat=saved.get("repeat", 0),
        **{key: saved[key] for key in ("seq_len", "epochs", "stage")},
    )
    states = [describe(data, source, share, order) for source, share in zip(sources, data.shares)]
    for number, (state, described) in enumerate(zip(states, saved["sources"])):
        if not sources[number].stored:  # These digests have not changed their form, so a change still shows.
            digests = {k: v for k, v in described["reading"].items() if k in _DIGESTED_BY_EFFECT}
            reading = {k: v for k, v in (state.identity.reading | digests).items() if v is not None}
            states[number] = replace(state, identity=replace(state.identity, reading=reading))

    if order == "global":
        index = saved["index"]
        pairs = zip(states, index["starts"], index["checks"])
        states = [
            replace(s, feeds=(_global_feed(start, s.layout),), index_check=check) for s, start, check in pairs
        ]
        stage = replace(start_state(data, states).stage, version=stored["version"])
        return LoaderState(stage, row, ended=saved.get("ended", False))
    stage = start_state(data, states).stage
    if missing := [lane for lane in range(stage.lanes) if str(lane) not in lanes]:
        raise missing_lane(missing[0])
    feeds = migrated_lanes(data, stage, rules, [lanes[str(lane)] for lane in range(stage.lanes)], row)
    states = [
        replace(s, feeds=own, tokens=round(row * data.seq_len * s.share)) for s, own in zip(states, feeds)
    ]
    return replace(start_state(data, states), ended=saved.get("ended", False))


def merged(states: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """`merge_states` for older states. The newest window of each lane counts."""
    lanes = [entry for state in states for entry in json.loads(state["lanes"]).items()]
    lanes.sort(key=lambda entry: (entry[1].get("first_row", 0), entry[1].get("check") is not None))
    return {**states[0], "lanes": json.dumps(dict(lanes))}


def _global_feed(start: dict[str, Any], layout: Layout) -> FeedState:
    begun = []
    for epoch in start["begun"]:
        earlier = [
            Consumed(Layout(**old["layout"]), old["rows"], tuple(old["others"])) for old in epoch["drawn"]
        ]
        begun.append(BlockState(epoch["number"], epoch["key"], (*earlier, Consumed(layout, epoch["skip"]))))
    return FeedState(tuple(begun), next_epoch=start["next_epoch"])


def _reopened(
    described: Described, listed: OpenData, all_described: list[Described], reopen: Reopen
) -> Source:
    """The saved source, with its saved options and files. The data may have moved, or have become a store."""
    saved = {"special_tokens": "text"} | described["config"]
    config = SourceConfig(**{f.name: saved[f.name] for f in fields(SourceConfig) if f.name in saved})
    names = json.loads(zlib.decompress(base64.b64decode(described["names"])))
    paths = [described.get("folder", "") + name for name in names]
    saved_places = [
        SourceConfig(**{key: other["config"][key] for key in _LOCATION}).location for other in all_described
    ]

    def candidates() -> Iterator[Source]:
        in_place = [s for s in listed.sources if s.config.location == config.location]
        yield from (s for s in in_place if s.commit == described["commit"])
        yield from (s for s in listed.sources if s.config.location not in saved_places)
        with unless_gone():
            yield reopen(config, Pins({config.location: described["commit"]}))

    for source in candidates():
        ordered = in_saved_order(source, paths, config, reopen) or source.shards
        source = replace(source, shards=ordered, joined=tuple(described.get("joined", ())))
        is_its_store = source.origin and source.origin.reading.get("digest") == _tokens_digest(described)
        if is_its_store or (len(ordered) == described["files"] and _digest(source) == described["digest"]):
            changes = {key: getattr(source.config, key) for key in (*_LOCATION, *_MAY_CHANGE)}
            moved = replace(config, **changes)
            shards = [replace(s, options=moved) if isinstance(s, FileShard) else s for s in source.shards]
            return replace(source, config=moved, shards=shards, reads_weights=False)
    raise UserError(
        f"The loader state is of an earlier release, and converting it must read {described['name']} as it "
        f"was then ({described['files']} files, size {described['size']:,}). Restore it, or {START_AFRESH}."
    )


def _digest(source: Source) -> str:
    """What older states kept of a source's data."""
    first = source.shards[0]
    if isinstance(first, LoaderShard):
        return f"{first.checksum.head:016x}"
    if isinstance(first, FileShard):
        return _files_digest([shard.file for shard in source.shards if isinstance(shard, FileShard)])
    shards = [shard for shard in source.shards if isinstance(shard, MappedShard)]
    if isinstance(first, MegatronShard):
        return _files_digest(
            [shard.offsets.file for shard in shards] + [shard.tokens.file for shard in shards]
        )
    stores = {
        shard.tokens: filter(None, [shard.tokens, shard.offsets, shard.labels, shard.starts])
        for shard in shards
    }
    digests = [_files_digest([mapped.file for mapped in arrays]) for arrays in stores.values()]
    return hashlib.sha256(" ".join(digests).encode()).hexdigest()[:16] if len(digests) != 1 else digests[0]


def _files_digest(files: list[DataFile]) -> str:
    """Of every file's size, and of 512 KiB at both ends of up to 16 files."""
    digest = hashlib.sha256(repr([file.size for file in files]).encode())
    end = 1 << 19
    for file in files[:: -(-len(files) // 16)]:
        with file.open_raw() as stream:
            digest.update(stream.read(end))
            if file.size > end:
                stream.seek(max(end, file.size - end))
                digest.update(stream.read(end))
    return digest.hexdigest()[:16]


def _tokens_digest(described: Described) -> str:
    """What older token stores kept of the text that they were made of."""
    newer = {"special_tokens": "text", "transform": None, "sample_processor": None}
    reading = {
        key: value for key, value in described["reading"].items() if key not in newer or value != newer[key]
    }
    return hashlib.sha256(json.dumps([described["digest"], reading]).encode()).hexdigest()[:16]
