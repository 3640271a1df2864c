"""Chooses the files of a folder that `datasets` would read, with `load_dataset` or `load_from_disk`.

A dataset card with configurations decides first, then the lists that `save_to_disk` writes, and then the names
of the files. `datasets` reads none of the files here, because its readers guess types, which changes text.
"""

import glob
import json
import logging
import re
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from posixpath import basename, dirname, join, normpath, splitext
from typing import Any

from fsspec.utils import glob_translate

from torchtitan_packing.data.sources.files import DECOMPRESSORS, FORMATS, MANIFEST
from torchtitan_packing.data.sources.settings import ReadOptions
from torchtitan_packing.errors import UserError

logger = logging.getLogger(__name__)

HUB_LIBRARIES = threading.RLock()
"""They import their parts lazily, which threads must not race to."""

_TRAINING_VARIANT = re.compile(r"(?<![a-z])train_[a-z]+")  # such as UltraChat's train_sft and train_gen
# What `datasets` passes over, and the files that its `map` and `shuffle` leave beside a saved dataset.
_IGNORED = re.compile(r"README\.md|(config|dataset_infos?|dataset_dict)\.json|cache-[0-9a-f]{16}\w*\.arrow")
_NOT_DATA = re.compile(r"(readme|licen[cs]e)(\.\w+)?|dataset_(infos?|dict)\.json|state\.json", re.IGNORECASE)
_OF_SPARK = re.compile(r"(^|/)_(temporary|delta_log|spark_metadata)/")
_METADATA = ("metadata.csv", "metadata.jsonl", "metadata.parquet")
_ENDINGS_IN_A_DRAW = (".csv", ".json", ".jsonl", ".arrow", ".parquet")  # The last one wins.
# With these keys a configuration has `datasets` read only some of the records, or other parts of a file.
_UNSUPPORTED_KEYS = ("filters", "field", "nrows", "skiprows", "skipfooter", "comment")


class NoSuchSplit(UserError):
    pass


@dataclass(frozen=True)
class Folder:
    """A local folder, or one in a bucket. Names are relative to it."""

    location: str
    """Without credentials."""

    names: Sequence[str]
    """Its files in natural order. Hidden ones may be missing."""

    matching: Callable[[str], list[str]]
    read: Callable[[str], bytes]

    @cached_property
    def present(self) -> frozenset[str]:
        return frozenset(self.names)


@dataclass(frozen=True)
class Choice:
    names: Sequence[str]
    settings: frozenset[str] = frozenset()
    """Those of `config` and `split` that the folder has a use for."""

    other_formats: Sequence[str] = ()
    """The files of the split that are left out for their format. No chosen file has the same stem."""


def first_few(names: Sequence[str]) -> str:
    """Lists names for a message, with a count in place of all but the first four."""
    return ", ".join(names[:4]) + (f" and {len(names) - 4:,} more" if len(names) > 4 else "")


def is_ignored(name: str, pattern: str = "**") -> bool:
    """Whether `datasets` passes over this match of `pattern`. It reads what the pattern itself spells out."""

    def hidden_parts(path: str) -> int:
        return len(re.findall(r"(?:^|/)(?:\.[^./]|__(?=[^/]*/))", path))

    is_named = basename(pattern) == basename(name) or basename(pattern).startswith("cache-")
    return bool(_IGNORED.fullmatch(basename(name)) and not is_named) or hidden_parts(name) > hidden_parts(
        pattern
    )


def choose(folder: Folder, options: ReadOptions) -> Choice:
    configs = _configurations(folder)
    if configs and (choice := _by_card(folder, configs, options)):
        return choice
    if (saved := _saved_files(folder, "")) is not None:
        is_its_split = options.split == json.loads(folder.read("state.json")).get("_split")
        return Choice(saved, frozenset({"split"} if is_its_split else ()))
    if "dataset_dict.json" in folder.names:
        return _by_dataset_dict(folder, options.split)
    return by_names(folder.location, _without_unsaved(folder), options)


def every_data_file(folder: Folder, options: ReadOptions) -> Choice:
    """All that a run may have begun with, whatever the folder says now."""
    return Choice([name for name in folder.names if _has_format(name, options) and not _is_about_data(name)])


def of_splits(splits: Mapping[str, Sequence[str]], split: str | None, location: str) -> list[str]:
    """The files of one split, of several that are joined by `+`, or of `all`."""
    wanted = list(splits) if split == "all" else _split_names(split or "train")
    for name in wanted:
        if name not in splits:
            raise NoSuchSplit(
                f"The dataset {location} has no split {name!r}. Set data.split: {', '.join(splits)}."
            )
    return [file for name in wanted for file in splits[name]]


def _split_names(split: str) -> list[str]:
    return [name.strip() for name in split.split("+")]


def _has_format(name: str, options: ReadOptions) -> bool:
    return options.format != "auto" or _ending(name) in FORMATS


def _is_about_data(name: str) -> bool:
    return bool(_NOT_DATA.fullmatch(basename(name)))


def _warn_of_unread(location: str, names: Iterable[str]) -> None:
    if unread := sorted(names):
        logger.warning(
            "%s: files of another format, or outside the split, are not read: %s.",
            location,
            first_few(unread),
        )


# Dataset cards


def _configurations(folder: Folder) -> Any:
    """The card's configurations by name, or None."""
    cards = [folder.read(name) for name in folder.matching("README.md")]
    cards += [b"---\n%b\n---\n" % folder.read(name) for name in folder.matching(".huggingface.yaml")]
    cards = [card for card in cards if re.search(rb"(?m)^configs:", card)]
    if not cards:
        return None
    with HUB_LIBRARIES:
        from datasets.utils.metadata import MetadataConfigs
        from huggingface_hub import DatasetCard

    try:
        configs = MetadataConfigs.from_dataset_card_data(DatasetCard(cards[-1].decode("utf-8-sig")).data)
        configs.get_default_config_name()  # It refuses several defaults.
        return configs
    except Exception as error:
        raise UserError(f"The dataset card of {folder.location} cannot be read: {error}") from None


def _by_card(folder: Folder, configs: Any, options: ReadOptions) -> Choice | None:
    """None if `all` is asked of a folder that has no default configuration."""
    from datasets.data_files import sanitize_patterns

    name = options.config or configs.get_default_config_name()
    if name is None and options.split == "all":
        return None
    if name not in configs:
        problem = f"has no configuration {name!r}" if name else "has several configurations"
        raise UserError(
            f"The dataset {folder.location} {problem}. Set data.config to {first_few(list(configs))}."
        )
    config = configs[name]
    check_configuration(config, options, folder.location)
    inside = config.get("data_dir") or ""
    if config.get("data_files") is None:
        choice = by_names(folder.location, _files_of(folder, join(inside, "**")), options, inside)
        if "split" not in choice.settings and options.split not in (None, "all"):
            of_splits({"train": choice.names}, options.split, folder.location)
        return replace(choice, settings=frozenset({"config", "split"}))
    patterns = of_splits(sanitize_patterns(config["data_files"]), options.split, folder.location)
    names = [name for pattern in patterns for name in _files_of(folder, join(inside, pattern))]
    _warn_of_unread(folder.location, (name for name in names if not _has_format(name, options)))
    return Choice([name for name in names if _has_format(name, options)], frozenset({"config", "split"}))


def _files_of(folder: Folder, pattern: str) -> list[str]:
    pattern = normpath(pattern)
    names = folder.matching(pattern)
    if not names and not glob.has_magic(pattern):
        raise UserError(f"The dataset card of {folder.location} lists {pattern}, which is not in the folder.")
    return sorted(name for name in names if not is_ignored(name, pattern))


def check_configuration(config: Mapping[str, Any], options: ReadOptions, location: str) -> None:
    """Refuses a card's configuration whose files `datasets` would read differently."""
    for key in _UNSUPPORTED_KEYS:
        if config.get(key) not in (None, 0):
            raise UserError(
                f"The dataset card of {location} sets {key} to {config[key]!r}, which is not supported. Load "
                "it with datasets and save it with save_to_disk, or name the files by a glob to read them whole."
            )
    unit = {"paragraph": "paragraph", "document": "file"}.get(config.get("sample_by", "line"))
    if unit and not options.text_unit:
        raise UserError(
            f"The dataset card of {location} sets sample_by to {config['sample_by']!r}. "
            f'Set data.text_unit = "{unit}".'
        )


# Saved datasets


def _saved_files(folder: Folder, inside: str) -> list[str] | None:
    """The files of the `Dataset` that is saved in the subfolder `inside`, or None if there is none."""
    state_file = join(inside, "state.json")
    if not {state_file, join(inside, "dataset_info.json")} <= folder.present:
        return None
    content = folder.read(state_file)
    try:
        names = [join(inside, entry["filename"]) for entry in json.loads(content)["_data_files"]]
    except (ValueError, KeyError, TypeError):
        raise UserError(f"{join(folder.location, state_file)} is damaged. Save the dataset again.") from None
    if missing := [name for name in names if name not in folder.present]:
        raise UserError(
            f"{join(folder.location, state_file)} lists files that are not there: {first_few(missing)}. Copy or "
            "save the dataset again."
        )
    return names


def _by_dataset_dict(folder: Folder, split: str | None) -> Choice:
    content = folder.read("dataset_dict.json")
    try:
        listed = list(json.loads(content)["splits"])
    except (ValueError, KeyError, TypeError):
        raise UserError(f"{folder.location}/dataset_dict.json is damaged. Save the dataset again.") from None
    if not split and len(listed) == 1:
        split = listed[0]
    if split != "all" and "+" not in (split or "") and (split or "train") not in listed:
        split = "+".join(_splits_like(listed, split)) or split
    splits = of_splits({name: [name] for name in listed}, split, folder.location)
    names = []
    for name in splits:
        if (files := _saved_files(folder, name)) is None:
            raise UserError(f"The split {name} of {folder.location} is not complete. Copy or save it again.")
        names += files
    return Choice(names, frozenset({"split"}))


def _splits_like(listed: list[str], split: str | None) -> list[str]:
    """The splits whose names mean `split`, as `dev` means `validation`."""
    try:
        chosen, split_of = _of_split([f"{name}/data" for name in listed], split, "")
    except NoSuchSplit:
        return []
    return [dirname(name) for name in chosen] if split_of else []


def _without_unsaved(folder: Folder) -> list[str]:
    """The names without those that lie beside a saved dataset in a subfolder, and are no part of it."""
    places = [dirname(name) for name in folder.names if basename(name) == "state.json"]
    saved = {place: set(files) for place in places if (files := _saved_files(folder, place)) is not None}
    return [name for name in folder.names if dirname(name) not in saved or name in saved[dirname(name)]]


# The names of files


def by_names(location: str, names: Sequence[str], options: ReadOptions, inside: str = "") -> Choice:
    """`names` are those in the subfolder `inside`, whose own name says nothing about their splits."""
    prefix = "" if normpath(inside) == "." else normpath(inside) + "/"
    names = [name.removeprefix(prefix) for name in names]
    names = [
        name for name in names if not (is_ignored(name) or _is_about_data(name) or _OF_SPARK.search(name))
    ]
    data = [name for name in names if _has_format(name, options)]
    if any(name.startswith("documents/") for name in data):  # Dolma keeps its tags beside them
        names = [name for name in names if not name.startswith("attributes/")]
        data = [name for name in data if not name.startswith("attributes/")]
    data = _without_markers(data)

    chosen: list[str] = []
    split_of: dict[str, str] = {}
    for split in _split_names(options.split) if options.split else [None]:
        own, split_of = _of_split(data, split, location)
        chosen += own
    if not split_of:
        chosen = list(dict.fromkeys(chosen))
    kept = chosen if options.split == "all" or options.format != "auto" else _of_main_format(chosen)

    known = {*kept, *(split_of.keys() - set(chosen))}
    unread = [name for name in names if name not in known and f"{name[:-4]}.idx" not in known]
    if kept:
        _warn_of_unread(
            location, (name for name in unread if not _is_marker(name) or _ending(name) in FORMATS)
        )
    others = [name for name in chosen if name not in known and basename(name) not in _METADATA]
    stems = set(map(_stem, kept)) if others else set()
    return Choice(
        [prefix + name for name in kept],
        frozenset({"split"} if split_of else ()),
        [prefix + name for name in others if _stem(name) not in stems],
    )


def _is_marker(name: str) -> bool:
    return basename(name).startswith("_")


def _without_markers(names: list[str]) -> list[str]:
    """Leaves out the likes of `_SUCCESS` and `_manifest.json`. A file that ends as the data files do is one."""
    endings = {_ending(name) for name in names if not _is_marker(name)} - {""}
    return [name for name in names if not _is_marker(name) or _ending(name) in (endings or FORMATS)]


def _unpacked(name: str) -> str:
    stem, ending = splitext(basename(name).lower())
    return stem if ending in DECOMPRESSORS else stem + ending


def _stem(name: str) -> str:
    return splitext(_unpacked(name))[0]


def _ending(name: str) -> str:
    return splitext(_unpacked(name))[1]


def _of_main_format(names: list[str]) -> list[str]:
    """`datasets` reads one format, which is that of the most frequent ending."""
    counts = Counter(_ending(name) for name in names if basename(name) not in _METADATA)
    holds_tokens = ".idx" in counts or any(basename(name) == MANIFEST for name in names)
    if holds_tokens or not counts:
        return names

    def rank(ending: str) -> tuple[int, int, str]:
        return (
            counts[ending],
            _ENDINGS_IN_A_DRAW.index(ending) if ending in _ENDINGS_IN_A_DRAW else -1,
            ending,
        )

    main = FORMATS[max(counts, key=rank)]
    formats = {"csv", "tsv"} if main in ("csv", "tsv") else {main}
    return [name for name in names if FORMATS[_ending(name)] in formats]


def _of_split(names: list[str], split: str | None, location: str) -> tuple[list[str], dict[str, str]]:
    """Returns the names of the split, and the split of each name that has one.

    Where `datasets` finds no training split, the files that belong to no split are the training data. A folder
    without any split gives all its files.
    """
    if split == "all" or not (split or len(names) > 1):
        return names, {}
    with HUB_LIBRARIES:
        from datasets import data_files as rules

    def matching(patterns: Iterable[str]) -> list[str]:
        pattern = re.compile("|".join(map(glob_translate, patterns)), re.IGNORECASE)
        return list(filter(pattern.match, names))

    wanted = split or "train"
    sharded = matching([rules.SPLIT_PATTERN_SHARDED.format(split="*")])
    split_of = {name: re.split(r"-\d{5}-of-", basename(name))[0] for name in sharded}
    keywords = {str(name): words for name, words in rules.SPLIT_KEYWORDS.items()}
    keywords = keywords if wanted in keywords else {wanted: [glob.escape(wanted)]} | keywords
    for forms in rules.KEYWORDS_IN_DIR_NAME_BASE_PATTERNS, rules.KEYWORDS_IN_FILENAME_BASE_PATTERNS:
        is_settled = (
            wanted in split_of.values()
        )  # Subfolders have named the split, so file names add nothing.
        for name, words in () if sharded else keywords.items():
            if not (is_settled and name == wanted):
                patterns = (
                    form.format(keyword=w, sep=rules.NON_WORDS_CHARS) for form in forms for w in words
                )
                split_of = dict.fromkeys(matching(patterns), name) | split_of
    splits = set(split_of.values())
    chosen = [name for name in names if split_of.get(name) == wanted]
    if not chosen and not sharded and (wanted == "train" or not splits):
        chosen = [name for name in names if name not in split_of]
    if not chosen and not split and len(splits) == 1:
        chosen = [name for name in names if name in split_of]
    variants = {found for name in chosen for found in _TRAINING_VARIANT.findall(name.lower())}
    if names and (not chosen or (not split and len(variants) > 1)):
        problem = f"has no split {split!r}" if split else "has no single training split"
        raise NoSuchSplit(
            f"{location} {problem}. Set data.split to {first_few(sorted(variants or splits))} or all, or "
            "name the files by a glob."
        )
    return chosen, split_of
