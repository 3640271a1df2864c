"""From a file, folder, glob, URL or hub id to an ordered list of data files."""

import glob
import logging
import os
import re
import threading
from collections.abc import Iterable, Sequence
from pathlib import Path
from posixpath import basename, dirname, relpath

import fsspec
from fsspec.utils import glob_translate

from torchtitan_packing.data.sources.files import FORMATS, DataFile, local_file
from torchtitan_packing.data.sources.remote import FileStat, http_state, is_http, seen_in, with_retries
from torchtitan_packing.data.sources.settings import HUB_ID, ReadOptions
from torchtitan_packing.errors import UserError
from torchtitan_packing.quoting import shown
from torchtitan_packing.storage import is_url

logger = logging.getLogger(__name__)

MANIFEST = "store.json"
STORE_SOURCE = "store-source.json"
"""The files of a token store that are written last and first."""

_HUB_LIBRARIES = threading.Lock()  # they import their parts lazily, which threads must not race to
_TRAINING_VARIANT = re.compile(r"(?<![a-z])train_[a-z]+")  # such as UltraChat's train_sft and train_gen
_HIDDEN = re.compile(r"(^|/)[._]")
_NOT_DATA = re.compile(r"(readme|licen[cs]e)(\.\w+)?|dataset_(infos?|dict)\.json|state\.json", re.IGNORECASE)


class NoSuchSplit(UserError):
    pass


def list_files(location: str, options: ReadOptions, commit: str | None) -> tuple[list[DataFile], str | None]:
    """The files in reading order, and the commit of a hub dataset. A given `commit` is used as it is."""
    if is_http(location):
        return [DataFile(location, *http_state(location))], None
    if is_url(location):
        files = with_retries(lambda: _list_path(location, options), location, first_contact=True)
    elif _card_decides(Path(location, "README.md"), options):  # a clone of a hub dataset
        with _HUB_LIBRARIES:
            files = _list_by_dataset_card(os.path.abspath(location), options, None)
    elif _may_be_hub_id(location):
        with _HUB_LIBRARIES:
            commit = commit or _hub_commit(location, options.revision)
            return _list_by_dataset_card(location, options, commit), commit
    else:
        files = _list_path(location, options)
    if not files:
        raise UserError(
            f"There is no data file at {shown(location)}. Set training.dataset or training.dataset_path to a "
            f"file, folder or glob ({', '.join(FORMATS)}), a URL, a token store or a hub id."
        )
    return files, None


def relative_names(names: Sequence[str]) -> list[str]:
    """The names without the folder that they share."""
    shared = os.path.commonprefix(names).rfind("/") + 1
    return [name[shared:] for name in names]


def first_few(names: Sequence[str]) -> str:
    """Lists names for a message, with a count in place of all but the first four."""
    return ", ".join(names[:4]) + (f" and {len(names) - 4:,} more" if len(names) > 4 else "")


def is_store(location: str) -> bool:
    return any(
        os.path.isfile(os.path.join(location, name)) for name in (MANIFEST, STORE_SOURCE, "offsets.bin")
    )


def _with_manifests(paths: Iterable[str]) -> list[str]:
    """Local paths, with a store's manifest in place of its folder and of all its files."""
    paths = [path.rstrip("/") for path in paths]
    folders = {path: path if os.path.isdir(path) else os.path.dirname(path) for path in paths}
    stores = set(filter(is_store, set(folders.values())))
    files = [path for path, folder in folders.items() if path != folder and folder not in stores]
    return files + [os.path.join(store, MANIFEST) for store in stores]


def _card_decides(card: Path, options: ReadOptions) -> bool:
    if options.split == "all" or not card.is_file():
        return False
    return bool(options.config or re.search(rb"(?m)^configs:", card.read_bytes()))


def _may_be_hub_id(location: str) -> bool:
    local = os.path.exists(location.partition("/")[0]) or os.path.exists(location + ".idx")
    file = DataFile(location, 0)
    return bool(HUB_ID.fullmatch(location)) and not (local or file.format or file.compression)


def _list_path(location: str, options: ReadOptions) -> list[DataFile]:
    filesystem, path = fsspec.url_to_fs(location)
    local = "file" in filesystem.protocol

    def files_at(paths: Iterable[str]) -> list[DataFile]:
        ordered = sorted(paths, key=natural_order)
        return _sized([path if local else filesystem.unstrip_protocol(path) for path in ordered])

    if filesystem.isfile(path):
        return files_at([path])
    if local and os.path.isfile(path + ".idx"):  # Megatron names a pair by its prefix
        return files_at([path + ".idx"])
    if local:  # unlike fsspec's, this glob follows links to folders
        pattern = glob.escape(path) + "/**" if os.path.isdir(path) else path
        paths = _with_manifests(glob.glob(pattern, recursive=True))
    elif filesystem.isdir(path):
        paths = filesystem.find(path)
    else:
        paths = [p for p, info in filesystem.glob(path, detail=True).items() if info["type"] != "directory"]
    if not filesystem.isdir(path):
        return files_at(paths)

    names = {p: relpath(p, path) for p in paths}
    names = {p: n for p, n in names.items() if not (_HIDDEN.search(n) or _NOT_DATA.fullmatch(basename(n)))}
    data = {p: n for p, n in names.items() if options.format != "auto" or DataFile(p, 0).format}
    if any(name.startswith("documents/") for name in data.values()):  # Dolma keeps its tags beside them
        names = {p: n for p, n in names.items() if not n.startswith("attributes/")}
    chosen, other_splits = _of_split({p: names[p] for p in data if p in names}, options.split, location)
    known = {*chosen, *other_splits}
    if chosen and (left := [n for p, n in names.items() if p not in known and f"{p[:-4]}.idx" not in known]):
        logger.warning(
            "%s: files of no known format, or outside the split, are not read: %s.",
            shown(location),
            first_few(sorted(left)),
        )
    return files_at(chosen)


def natural_order(path: str) -> tuple[list[str | int], str]:
    """`part-2` comes before `part-10`."""
    return [int(part) if i % 2 else part for i, part in enumerate(re.split(r"([0-9]+)", path))], path


def _of_split(names: dict[str, str], split: str | None, location: str) -> tuple[list[str], list[str]]:
    """Returns the paths of the split, and those of the other splits, by the rules of the `datasets` library.

    Where that finds no training split, the files that belong to no split are the training data.
    """
    if split == "all" or not (split or len(names) > 1):
        return list(names), []
    with _HUB_LIBRARIES:
        from datasets import data_files as rules

    def matching(patterns: Iterable[str]) -> list[str]:
        pattern = re.compile("|".join(map(glob_translate, patterns)), re.IGNORECASE)
        return [path for path, name in names.items() if pattern.match(name)]

    sharded = matching([rules.SPLIT_PATTERN_SHARDED.format(split="*")])
    split_of = {path: re.split(r"-\d{5}-of-", basename(path))[0] for path in sharded}
    if not sharded:
        keywords = {str(name): words for name, words in rules.SPLIT_KEYWORDS.items()}
        keywords = keywords if not split or split in keywords else {split: [glob.escape(split)]} | keywords
        for forms in rules.KEYWORDS_IN_DIR_NAME_BASE_PATTERNS, rules.KEYWORDS_IN_FILENAME_BASE_PATTERNS:
            for name, words in keywords.items():
                patterns = (
                    form.format(keyword=w, sep=rules.NON_WORDS_CHARS) for form in forms for w in words
                )
                split_of = dict.fromkeys(matching(patterns), name) | split_of
    splits = set(split_of.values())
    chosen = [path for path, name in split_of.items() if name == (split or "train")]
    if not chosen and not sharded and (split in (None, "train") or not splits):
        chosen = [path for path in names if path not in split_of]
    if not chosen and not split and len(splits) == 1:
        chosen = list(split_of)
    variants = {found for path in chosen for found in _TRAINING_VARIANT.findall(names[path].lower())}
    if names and (not chosen or (not split and len(variants) > 1)):
        problem = f"has no split {split!r}" if split else "has no single training split"
        raise NoSuchSplit(
            f"{shown(location)} {problem}. Set data.split to {first_few(sorted(variants or splits))} or all, or "
            "name the files by a glob."
        )
    return chosen, list(split_of.keys() - set(chosen))


def _sized(urls: list[str]) -> list[DataFile]:
    """Asks a remote store once a folder, not once a file."""
    folders: dict[str, dict[str, FileStat]] = {}
    files = []
    for url in urls:
        if not is_url(url):
            files.append(local_file(url))
        elif is_http(url):
            files.append(DataFile(url, *http_state(url)))
        else:
            folder = dirname(url)
            if folder not in folders:
                filesystem, path = fsspec.url_to_fs(folder)
                entries = filesystem.ls(path, detail=True)
                folders[folder] = {basename(e["name"]): seen_in(e, e["size"]) for e in entries}
            files.append(DataFile(url, *folders[folder][basename(url)]))
    return files


def _hub_commit(name: str, revision: str | None) -> str:
    from huggingface_hub import HfApi

    try:
        info = with_retries(lambda: HfApi().dataset_info(name, revision=revision), name, first_contact=True)
    except UserError as error:
        raise UserError(
            f"The dataset {name} is not a registered name or a local path, and the hub did not give it. {error}"
        ) from error
    return str(info.sha)


def _list_by_dataset_card(name: str, options: ReadOptions, commit: str | None) -> list[DataFile]:
    """`datasets` only resolves the config and split: its own readers guess types, which changes text."""
    import datasets

    def resolve() -> list[DataFile]:
        splits = datasets.load_dataset_builder(name, options.config, revision=commit).config.data_files
        split = options.split or "train"
        if split not in splits:
            raise NoSuchSplit(
                f"The dataset {name} has no split {split!r}. Set data.split: {', '.join(splits)}."
            )
        return _sized([str(url) for url in splits[split]])

    return with_retries(resolve, name, first_contact=True)
