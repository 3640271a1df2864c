"""Which source of a saved run each source now is: the same, moved, grown, its own store, or begun again."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from torchtitan_packing.data.packing.recipe import Recipe
from torchtitan_packing.data.sources.settings import SourceConfig
from torchtitan_packing.data.sources.source import Source, in_pinned_order, open_sources
from torchtitan_packing.data.stream.fingerprint import (
    Described,
    Fingerprint,
    describe_source,
    facts_of,
    location,
    names_of,
    paths_of,
    same_data,
    same_file,
    tokens_digest,
)
from torchtitan_packing.errors import UserError

AFRESH = (
    "keep the weights and start the data afresh with --checkpoint.exclude_from_loading dataloader (or, in a "
    "new job.dump_folder, with checkpoint.initial_load_path)"
)
_DATA_KEYS = ("digest", "commit", "files", "size", "folder", "names", "facts", "origin")


def _reopen(described: Described, config: SourceConfig, commit: str | None) -> Source:
    [source] = open_sources([config], commit, paths_of(described))
    is_whole = len(source.shards) == described["files"]
    return replace(source, joined=tuple(described["joined"])) if is_whole else source


def pin(sources: Sequence[Source], saved: Fingerprint, may_grow: bool) -> list[Source]:
    """The sources with the commits and files that the saved run had, in its order."""
    places = [location(vars(source.config)) for source in sources]
    at = {location(described["config"]): described for described in reversed(saved["sources"])}
    elsewhere = [described for place, described in at.items() if place not in places]

    def pinned(source: Source, described: Described | None) -> Source:
        if described and (described["digest"], described["commit"]) != (source.digest, source.commit):
            return _reopen(described, source.config, described["commit"])
        for other in [described] if described else elsewhere:
            if other["digest"] == source.digest or source.origin == tokens_digest(other):
                return replace(source, joined=tuple(other["joined"]))
            if (may_grow or other["files"] == len(source.shards)) and _holds(source, other):
                return _reopen(other, source.config, source.commit)
        return source

    return [pinned(source, at.get(place)) for source, place in zip(sources, places)]


def _holds(source: Source, described: Described) -> bool:
    """Whether all the described files are among the source's."""
    shards = in_pinned_order(source.shards, [shard.name for shard in source.shards], paths_of(described))
    known = facts_of(described)
    return bool(shards and known) and all(same_file(a, b.facts, False) for a, b in zip(known, shards))


def newer_files(listed: Sequence[Source], pinned: Sequence[Source]) -> list[list[str]]:
    """For each source, the files that its pin keeps out. Not those that another source of the mix reads."""
    read = {shard.name for source in pinned for shard in source.shards}
    return [
        [shard.name for shard in now.shards if shard.name not in read] if now.commit == then.commit else []
        for now, then in zip(listed, pinned)
    ]


def grown(source: Source, newer: list[str]) -> Source:
    """The newer files come last, so that the others keep their numbers."""
    paths = [*(shard.name for shard in source.shards), *newer]
    [larger] = open_sources([source.config], source.commit, paths)
    return replace(larger, joined=(*source.joined, len(source.shards)))


def as_if(saved: Fingerprint, now: Fingerprint, successors: dict[int, int]) -> Fingerprint:
    """`saved`, had some of its sources always had the data of their successors in `now`."""
    sources = list(saved["sources"])
    for old, new in successors.items():
        sources[old] = sources[old] | {key: now["sources"][new][key] for key in (*_DATA_KEYS, "reading")}
    return saved | {"sources": sources}


def own_stores(saved: Fingerprint, now: Fingerprint) -> dict[int, int]:
    """The texts whose place a store of them has taken. It has the same documents at the same numbers."""
    stays = matches(saved, now)
    stores = {s["origin"]: new for new, s in enumerate(now["sources"]) if new not in stays.values()}
    texts = {old: tokens_digest(s) for old, s in enumerate(saved["sources"]) if old not in stays}
    return {old: stores[digest] for old, digest in texts.items() if digest in stores}


def matches(saved: Fingerprint, now: Fingerprint) -> dict[int, int]:
    """From the old number of each source that is still there to its new one."""
    stays: dict[int, int] = {}
    for new, source in enumerate(now["sources"]):
        same = (i for i, old in enumerate(saved["sources"]) if i not in stays and same_data(old, source))
        if (old := next(same, None)) is not None:
            stays[old] = new
    return stays


def left_behind(saved: Fingerprint, now: Fingerprint) -> tuple[dict[str, Any], ...]:
    """What a run remembers of the sources that it no longer reads, to say so should one come back."""
    stays = matches(saved, now)
    leaving = (source for old, source in enumerate(saved["sources"]) if old not in stays)
    return *saved["left"], *({"marks": _marks(source), "drawn": source["drawn"]} for source in leaving)


def _marks(described: Described) -> list[str]:
    """Two sources that share one of these have data in common, or had."""
    marks = [repr(location(described["config"])), described["digest"], tokens_digest(described)]
    return [*marks, described["origin"]] if described["origin"] else marks


def restarts(saved: Fingerprint, now: Fingerprint) -> dict[int, str]:
    """For each source of `now` whose data the run has seen and would see again, why and how much."""

    def marks(described: Described) -> set[Any]:
        return {*_marks(described), *(facts for facts in facts_of(described) if facts.size and facts.head)}

    def text_and_store(a: Described, b: Described) -> bool:
        return bool(a["origin"]) != bool(b["origin"]) and not set(names_of(a)).isdisjoint(names_of(b))

    stays, found = matches(saved, now), {}
    if len(stays) == len(now["sources"]):
        return {}
    leaving = [source for old, source in enumerate(saved["sources"]) if old not in stays]
    earlier = [(source, marks(source)) for source in saved["sources"]]
    earlier += [(source, set(source["marks"])) for source in reversed(saved["left"])]
    for new, source in enumerate(now["sources"]):
        own = set() if new in stays.values() else marks(source)
        twins = [other for other, others in earlier if own & others]
        if twins := twins or [other for other in leaving if own and text_and_store(other, source)]:
            found[new] = _comes_again(source, twins[0])
    return found


def _comes_again(source: Described, twin: dict[str, Any]) -> str:
    other = [key for key, value in twin.get("reading", {}).items() if source["reading"].get(key) != value]
    advice = ""
    if "name" not in twin:
        cause = "was left out of an earlier stage"
    elif twin["digest"] == source["digest"] and other:
        cause = f"is read with another data.{other[0]}"
        advice = " If that setting is meant for another source, put it in that [[training.mix]] entry."
    else:
        cause = f"does not hold the files of {twin['name']} as they were read"
    return (
        f"{source['name']} {cause}, so it is a new source and its data comes again: about {twin['drawn']:,} "
        f"tokens of it have been trained on.{advice}"
    )


def earlier_recipe(recipe: Recipe, saved: Fingerprint, stays: dict[int, int]) -> Recipe:
    """The saved stage, with the sources that have left opened once more."""
    sources = []
    for old, described in enumerate(saved["sources"]):
        config = SourceConfig(**described["config"])
        try:
            source = (
                recipe.sources[stays[old]]
                if old in stays
                else _reopen(described, config, described["commit"])
            )
            if not same_data(described, describe_source(source, recipe.tokenizer, saved["packing"]["seed"])):
                raise UserError("Its content has changed.")
        except UserError as error:
            raise UserError(
                f"The change of stage must read {described['name']} once more, to find where the other "
                f"sources stand. {error} Restore it, or {AFRESH}."
            ) from error
        sources.append(
            replace(source, config=replace(source.config, weight=config.weight, overflow=config.overflow))
        )
    return replace(
        recipe,
        sources=sources,
        packing=replace(recipe.packing, **saved["packing"]),
        **{key: saved[key] for key in ("seq_len", "epochs", "stage")},
    )
