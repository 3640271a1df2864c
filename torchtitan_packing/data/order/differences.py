"""Says in the user's terms how this start's data and settings differ from those of a saved state."""

from collections.abc import Iterable
from dataclasses import fields
from typing import Any

from torchtitan_packing.data.order.open_data import OpenData
from torchtitan_packing.data.order.state import START_AFRESH, SourceState, Stage
from torchtitan_packing.data.packing.settings import PackingConfig
from torchtitan_packing.data.sources.folders import first_few
from torchtitan_packing.data.sources.settings import ReadOptions
from torchtitan_packing.errors import UserError
from torchtitan_packing.storage import is_url

# Every other key of `[packing]` decides the rows. The order is compared for each source.
_KEYS_WITHOUT_EFFECT_ON_ROWS = {"order", "mask_documents", "reset_positions", "balance"}
_STREAM_KEYS = {"lanes", "window_rows", "shuffle_files"}


def check_fixed_settings(data: OpenData, before: Stage, staying: list[SourceState]) -> None:
    """Refuses the changes that not even a new stage can make."""
    found = []
    tokenizer = before.sources[0].identity.tokenizer
    if tokenizer != data.tokenizer.identity:
        found.append(f"the tokenizer was {tokenizer} and is {data.tokenizer.identity}")
    other_orders = {source.order for source in staying} - {data.packing.order}
    if data.packing.order != "auto" and other_orders:
        found.append(f"packing.order was {other_orders.pop()!r} and is {data.packing.order!r}")
    # A parked stream has a feed for each of the lanes that it last had.
    lanes = {len(source.feeds) or before.lanes for source in staying if source.order == "stream"}
    if data.packing.lanes and (other_lanes := lanes - {data.packing.lanes}):
        found.append(f"packing.lanes was {other_lanes.pop()} and is {data.packing.lanes}")
    elif len(lanes) > 1:
        found.append(f"packing.lanes was {' and '.join(map(str, sorted(lanes)))} for sources that now meet")
    if found:
        raise UserError(
            f"The loader state does not fit this run: {'; '.join(found)}. Restore that, or {START_AFRESH}."
        )


def _changed(prefix: str, then: dict[str, Any], now: dict[str, Any], keys: Iterable[str]) -> list[str]:
    return [f"{prefix}{key} was {then[key]!r} and is {now[key]!r}" for key in keys if then[key] != now[key]]


def differences(data: OpenData, before: Stage, now: list[SourceState], stays: dict[int, int]) -> list[str]:
    """The changes that need a new data stage."""
    ignored = _KEYS_WITHOUT_EFFECT_ON_ROWS | (set() if before.lanes else _STREAM_KEYS)
    keys = [field.name for field in fields(PackingConfig) if field.name not in ignored]
    found = _changed("training.", vars(before), vars(data), ["seq_len", "epochs"])
    found += _changed("packing.", vars(before.packing), vars(data.packing), keys)
    if (fraction := before.sources[0].layout.held_out) != data.held_out:
        found.append(f"validation.fraction was {fraction:g} and is {data.held_out:g}")
    if len(before.sources) != len(now) or any(new != old for new, old in stays.items()):
        then = [source.config.name for source in before.sources]
        names = [source.config.name for source in now]
        return [*found, f"the data sources were {then} and are {names}"]
    for number, (a, b) in enumerate(zip(before.sources, now)):
        prefix = f"for {b.config.name}, "
        if number not in stays:
            found += other_tokens(a, b)
        found += _changed(prefix + "data.", vars(a.config), vars(b.config), ["overflow"])
        if abs(a.share - b.share) > 1e-12:
            found.append(f"{prefix}the weight as a share was {a.share:.12g} and is {b.share:.12g}")
    return found


def other_tokens(a: SourceState, b: SourceState) -> list[str]:
    """Says why source `b` does not give the tokens of source `a`."""
    then = a.identity
    now = b.identity
    changed = then.changed_files(now, compare_tags=is_url(a.folder))
    if len(then.files) == len(now.files) and not changed:
        keys = sorted(then.reading.keys() | now.reading.keys())
        defaults = {key: getattr(ReadOptions, key, None) for key in keys}
        return _changed(f"for {b.config.name}, data.", defaults | then.reading, defaults | now.reading, keys)
    sizes = [
        f"{len(side.files)} files, size {sum(file.size for file in side.files):,}" for side in (then, now)
    ]
    text = (
        f"the data was {a.config.name} ({sizes[0]}) and is {b.config.name} ({sizes[1]}), with other content"
    )
    if a.config.name == b.config.name and (gone := sorted(set(then.names) - set(now.names))):
        return [
            f"{text}: {first_few(gone)} are gone (an empty file can stand in for one that was not yet read)"
        ]
    if then.names == now.names:
        return [f"{text} in {first_few([now.names[file] for file in changed])}"]
    return [text]
