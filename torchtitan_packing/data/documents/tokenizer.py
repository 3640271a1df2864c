"""A `tokenizers` tokenizer that treats users' text as text, and knows its BOS and EOS."""

import hashlib
import json
import os
import re
import unicodedata
from array import array
from collections.abc import Iterable, Iterator, Sequence
from copy import copy
from functools import cache, cached_property
from itertools import islice, pairwise
from pathlib import Path
from typing import Any, Self, cast

import numpy as np
from tokenizers import Encoding, Regex, Tokenizer, normalizers, pre_tokenizers

from torchtitan_packing.data.documents.auto_tokenizer import converted, rebuilt_pipeline
from torchtitan_packing.data.documents.engine import (
    Engine,
    EngineName,
    is_short,
    parts_of,
    pre_tokenizer_steps,
)
from torchtitan_packing.data.documents.tokenizer_folder import (
    SETTINGS_FILES,
    chat_template_in,
    find_file,
    read_settings,
    side_files,
    token_text,
)
from torchtitan_packing.errors import UserError

WithOffsets = tuple[np.ndarray, np.ndarray]
"""A text's ids `[N]`, and their spans of characters `[N, 2]`."""

PIPELINE_FILE = "tokenizer_as_trained.json"
"""In a checkpoint, what transformers made of tokenizer.json when the run began."""

_NO_ID = (1 << 32) - 1
_PROBE = " The 1234567 Élan's\tﬁne  x_y(z)\r\n\n中文 🙂 e\u0301. "

# Inside a special token's string, this noncharacter keeps it text even in markup. It gives no token itself.
ESCAPE = "\ufdd2"
_LOOKS_LIKE_MARKUP = re.compile(r"[<\[].+[>\]]")


class HuggingFaceTokenizer:
    """Loads a folder, a `tokenizer.json`, a hub id, or `builtin`.

    The ids are those of transformers' `AutoTokenizer`. A document begins with the tokens that it puts before a
    text, or with the BOS if it puts none. With `verbatim`, they are the ids of tokenizer.json after the BOS,
    as in torchtitan.

    A special token's string inside a text is encoded as ordinary text, and truncation or padding
    stored in the file is ignored. `bos_token` and `eos_token` override the ones that the files name,
    and `bos_token="none"` means no BOS. `engine="tokenizers"` turns the fast engine off.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        bos_token: str | None = None,
        eos_token: str | None = None,
        engine: EngineName = "auto",
        verbatim: bool = False,
    ) -> None:
        self.file = find_file(os.fspath(path))
        is_older_format = not self.file.is_file()
        if is_older_format:
            self.file = Path(converted(self.file.parent).name, "tokenizer.json")
        self.folder = self.file.parent
        _guard_forks()
        self._settings = [read_settings(self.folder / name) for name in SETTINGS_FILES]
        self._given_bos = bos_token
        self._given_eos = eos_token
        self._engine_name = engine
        self._may_be_rebuilt = verbatim and not is_older_format
        self._build(None if verbatim or is_older_format else rebuilt_pipeline(self.file))
        if verbatim:
            self.prefix_ids = self._bos_ids

    def _build(self, rebuilt: str | None) -> None:
        self._rebuilt = rebuilt
        plain = self._plain = self._load()
        self.own_prefix_ids = _prefix_of(plain)
        """What the tokenizer itself puts before a text."""
        plain.post_processor = None  # it would only add tokens or trim offsets
        self._add_listed_tokens(plain)
        no_bos = (self._given_bos or "").lower() == "none"
        self.bos_token = None if no_bos else self._find_token(plain, "bos", self._given_bos)
        eos = self._find_token(plain, "eos", self._given_eos)
        if eos is None:
            raise UserError(
                f"The tokenizer at {self.folder} names no EOS token. Set model.eos_token (in Python, "
                f'eos_token=), or add "eos_token" to {self.folder / "tokenizer_config.json"}.'
            )
        self.eos_token = eos
        self.bos_id: int | None = plain.token_to_id(self.bos_token) if self.bos_token else None
        self.eos_id = cast(int, plain.token_to_id(eos))
        self._bos_ids: tuple[int, ...] = () if self.bos_id is None else (self.bos_id,)
        self.prefix_ids = self._bos_ids if self._given_bos else self.own_prefix_ids or self._bos_ids
        """What a document begins with."""
        plain.encode_special_tokens = True
        self._keep_text_as_text(plain)
        self.vocab_size: int = max(plain.get_vocab().values()) + 1  # ids may have gaps
        self.engine = Engine(plain, self._engine_name)  # last: it copies the tokenizer as it now is
        self._token_bytes = self._byte_lengths()

    @property
    def pipeline(self) -> str:
        """The text of a tokenizer.json that gives this tokenizer's ids."""
        return self._rebuilt or self.file.read_text(encoding="utf-8-sig")

    @property
    def prefix(self) -> str:
        """The text of `prefix_ids`."""
        return "".join(self.special_ids.get(i) or self.decode([i]) for i in self.prefix_ids)

    def files(self) -> dict[str, bytes]:
        """The files that a checkpoint needs to load this tokenizer again, by their relative paths."""
        files = side_files(self.folder) | {"tokenizer.json": self.file.read_bytes()}
        return files | ({PIPELINE_FILE: self._rebuilt.encode()} if self._rebuilt else {})

    def with_pipeline(self, pipeline: str | None) -> Self:
        """A copy that has another pipeline. None stands for that of tokenizer.json."""
        other = self._uncached_copy()
        other._build(pipeline)
        return other

    def with_prefix(self, ids: tuple[int, ...]) -> Self:
        if ids == self.prefix_ids:
            return self
        other = self._uncached_copy()
        other.prefix_ids = ids
        return other

    def with_digest(self, digest: str) -> Self | None:
        """This tokenizer with the prefix that gives it this `identity` or `fingerprint`, if one does."""
        prefixes = [self.prefix_ids] + ([] if self._given_bos else [self._bos_ids, self.own_prefix_ids])
        candidates = map(self.with_prefix, dict.fromkeys(prefixes))
        return next((one for one in candidates if digest == one.fingerprint or digest == one.identity), None)

    def as_verbatim(self) -> Self:
        """These files as `verbatim` reads them."""
        stored = self.with_pipeline(None) if self._rebuilt else self
        return stored.with_prefix(stored._bos_ids)

    def as_recorded(self, digest: str | None) -> Self:
        """The reading of these files that a store or a loader state was made with, or else this one.

        Earlier releases read tokenizer.json verbatim, and so does a machine without transformers.
        """
        if digest is None or digest == self.identity:
            return self
        readings = [self.with_pipeline(None), self] if self._rebuilt else [self]
        if self._may_be_rebuilt and not self._rebuilt and (rebuilt := rebuilt_pipeline(self.file)):
            readings.append(self.with_pipeline(rebuilt))
        return next(filter(None, (reading.with_digest(digest) for reading in readings)), self)

    def _uncached_copy(self) -> Self:
        other = copy(self)
        for name in list(vars(other)):
            if isinstance(getattr(type(self), name, None), cached_property):
                delattr(other, name)
        return other

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        self._plain.encode_special_tokens = True  # pickling drops it

    def encode(self, text: str, add_bos: bool = False, add_eos: bool = False) -> list[int]:
        return self.encode_batch([text], add_bos, add_eos)[0].tolist()

    def encode_batch(
        self, texts: Sequence[str], add_bos: bool = False, add_eos: bool = False
    ) -> list[np.ndarray]:
        """Read-only int32 arrays, encoded on all cores. `add_bos` adds `prefix_ids`."""
        bos = _packed(self.prefix_ids if add_bos else [])
        eos = _packed([self.eos_id] if add_eos else [])
        return [np.frombuffer(bos + body + eos, np.int32) for body in self._bodies(texts)]

    def encode_documents(self, texts: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
        """The texts' ids in one int32 array, each text between the prefix and EOS, and their lengths."""
        bos = _packed(self.prefix_ids)
        eos = _packed([self.eos_id])
        bodies = self._bodies(texts)
        lengths = (np.fromiter(map(len, bodies), np.int64, len(bodies)) + len(bos + eos)) // 4
        return np.frombuffer(bos + (eos + bos).join(bodies) + eos if bodies else b"", np.int32), lengths

    def _bodies(self, texts: Sequence[str]) -> list[bytes]:
        if is_short(max(texts, key=len, default="")):
            return self.engine.ids(list(texts))
        short = iter(self.engine.ids([text for text in texts if is_short(text)]))
        return [next(short) if is_short(text) else self._encode_long(text) for text in texts]

    def encode_markup(self, texts: Sequence[str]) -> list[WithOffsets]:
        """Encodes texts with their offsets. Special tokens' strings become their ids, as in a chat template."""
        found = self._encode_markup_fast(texts)
        left = [text for text, result in zip(texts, found) if result is None]
        if left:
            self.engine.log_reference("for chats and markup whose offsets do not follow from their tokens")
        encoded = iter(_reference_offsets(self._markup, left) if left else ())
        return [result or next(encoded) for result in found]

    def decode(self, ids: Iterable[int], skip_special_tokens: bool = True) -> str:
        skipped = self.special_ids if skip_special_tokens else {}  # the library misses normalized ones
        return self._plain.decode([i for i in map(int, ids) if i not in skipped], skip_special_tokens=False)

    def vocabulary(self) -> dict[str, int]:
        return self._plain.get_vocab()

    @cached_property
    def added_tokens(self) -> dict[str, int]:
        return {t.content: i for i, t in self._plain.get_added_tokens_decoder().items()}

    @cached_property
    def special_tokens(self) -> dict[str, int]:
        return {t.content: i for i, t in self._plain.get_added_tokens_decoder().items() if t.special}

    @cached_property
    def special_ids(self) -> dict[int, str]:
        return {i: name for name, i in self.special_tokens.items()}

    @cached_property
    def markup_tokens(self) -> dict[str, int]:
        """The special tokens, and added ones such as `<think>` that a template writes though they are not."""
        added = self._plain.get_added_tokens_decoder().items()
        return {t.content: i for i, t in added if t.special or _LOOKS_LIKE_MARKUP.fullmatch(t.content)}

    @cached_property
    def special_pattern(self) -> re.Pattern[str]:
        return any_of(self.special_tokens)

    def find_special(self, text: str) -> str | None:
        """The first special token's string in the text."""
        for initial in self._special_initials:
            if initial in text:  # a hundred times as fast as the pattern
                return (found := self.special_pattern.search(text)) and found[0]
        return None

    def that_may_hold_special(self, texts: Sequence[str]) -> Iterator[str]:
        """Leaves out most of the texts in which `find_special` would find nothing."""
        return (text for initial in sorted(self._special_initials) for text in texts if initial in text)

    def repaired(self) -> Tokenizer:
        """With every listed token, and with markup tokens that match wherever their strings stand.

        A normalized one is looked for as the normalizer leaves it, which may be only after a space.
        """
        fields = json.loads(self._plain.to_str())
        for token in fields["added_tokens"]:
            if token["content"] in self.markup_tokens:
                token.update(normalized=False, single_word=False)
        return Tokenizer.from_str(json.dumps(fields))

    @cached_property
    def named_tokens(self) -> dict[str, str]:
        """`bos_token`, `pad_token` and the like, as a chat template knows them."""
        names = {k: token_text(v) for k, v in self._settings[0].items() if k.endswith("_token")}
        names |= {"bos_token": self.bos_token or "", "eos_token": self.eos_token}
        return {key: value for key, value in names.items() if isinstance(value, str)}

    @cached_property
    def chat_template(self) -> str | None:
        return chat_template_in(self.folder)

    @cached_property
    def identity(self) -> str:
        """A digest of everything that decides the ids. Moving the files, or saving them again, keeps it."""
        fields = json.loads(self._plain.to_str())
        fields["model"] |= {"vocab": None, "merges": None} if fields["model"]["type"] != "Unigram" else {}
        steps = [
            _without_defaults(fields[key]) for key in ("added_tokens", "normalizer", "pre_tokenizer", "model")
        ]
        text = json.dumps([self.fingerprint, steps], sort_keys=True)
        return hashlib.sha256(text.encode()).hexdigest()[:16]

    @cached_property
    def fingerprint(self) -> str:
        """A digest of the vocabulary, the merges, the prefix and EOS: what the ids mean to a trained model."""
        merges = json.loads(self._plain.to_str())["model"].get("merges", [])
        facts: list[Any] = [
            sorted(self._plain.get_vocab().items()),
            [merge if isinstance(merge, str) else " ".join(merge) for merge in merges],
            [*self.prefix_ids, *self._plain.encode(_PROBE).ids, self.eos_id],
        ]
        if self.prefix_ids != self._bos_ids:  # A chat template can still write the BOS.
            facts.append(self._bos_ids)
        return hashlib.sha256(json.dumps(facts).encode()).hexdigest()[:16]

    @cached_property
    def _markup(self) -> Tokenizer:
        markup = self.repaired()
        unescape = normalizers.Replace(ESCAPE, "")
        markup.normalizer = normalizers.Sequence([unescape, *filter(None, [markup.normalizer])])
        return markup

    @cached_property
    def _special_initials(self) -> set[str]:
        return {name[0] for name in self.special_tokens}

    def _load(self) -> Tokenizer:
        try:
            tokenizer = Tokenizer.from_str(self.pipeline)
        except Exception as error:  # the library raises nothing narrower
            raise UserError(f"{self.file} is not a tokenizer.json that can be read: {error}") from error
        tokenizer.no_truncation()
        tokenizer.no_padding()
        if getattr(tokenizer.model, "dropout", None):
            tokenizer.model.dropout = None  # random merges cannot be resumed
        return tokenizer

    def _add_listed_tokens(self, tokenizer: Tokenizer) -> None:
        """Tokens that only `tokenizer_config.json` lists get the next free ids, as in torchtitan and
        transformers. The ids that it states are not used: they can be stale."""
        listed = self._settings[0].get("added_tokens_decoder", {})
        tokens = [(listed[i]["content"], bool(listed[i].get("special"))) for i in sorted(listed, key=int)]
        known = {token.content for token in tokenizer.get_added_tokens_decoder().values()}
        for name, special in tokens:
            if name not in known:
                (tokenizer.add_special_tokens if special else tokenizer.add_tokens)([name])

    def _keep_text_as_text(self, tokenizer: Tokenizer) -> None:
        """A model can have a special token among its own pieces, as Unigram does. Such a string is cut in two."""
        known = {name: i for name, i in self.special_tokens.items() if tokenizer.model.token_to_id(name) == i}
        spelt = tokenizer.encode_batch_fast([f"{name} {name}" for name in known], add_special_tokens=False)
        if whole := [name for (name, i), found in zip(known.items(), spelt) if i in found.ids and name[1:]]:
            initials = "|".join(f"{re.escape(name[0])}(?={re.escape(name[1:])})" for name in whole)
            cut = pre_tokenizers.Split(Regex(initials), "merged_with_previous")
            tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*filter(None, [tokenizer.pre_tokenizer]), cut])

    def _find_token(self, tokenizer: Tokenizer, kind: str, given: str | None) -> str | None:
        key = f"{kind}_token"
        if given and tokenizer.token_to_id(given) is None:
            raise UserError(f"model.{key} is {given!r}, which is not a token of {self.file}.")
        for settings in [{key: given} if given else {}, *self._settings]:
            number = settings.get(f"{key}_id")
            number = number[0] if isinstance(number, list) and number else number
            by_id = tokenizer.id_to_token(number) if isinstance(number, int) and number >= 0 else None
            if name := token_text(settings.get(key)) or by_id:
                if not any(
                    t.content == name and t.special for t in tokenizer.get_added_tokens_decoder().values()
                ):
                    tokenizer.add_special_tokens([name])
                return name
            if key in settings and kind == "bos":
                return None  # stated as null: the model has no BOS
        return None

    def _byte_lengths(self) -> np.ndarray | None:
        """Returns each id's length in bytes, if the fast engine runs and the tokenizer is a byte-level BPE."""
        steps = pre_tokenizer_steps(self._plain)
        added = self._plain.get_added_tokens_decoder()
        if (
            self.engine.name != "fastokens"
            or not any(step["type"] == "ByteLevel" and not step["add_prefix_space"] for step in steps)
            or str(self._plain.normalizer) not in ("None", "NFC()", "Sequence(normalizers=[])")
            or any(token.lstrip or token.rstrip or token.single_word for token in added.values())
        ):
            return None
        lengths = np.array([len(self._plain.id_to_token(i) or "") for i in range(self.vocab_size)])
        lengths[list(added)] = [len(token.content.encode()) for token in added.values()]
        return lengths

    @cached_property
    def _cutting_tokens(self) -> dict[str, bytes]:
        """The added tokens at which the reference cuts a text before it does anything else, with their ids."""
        added = self._plain.get_added_tokens_decoder().items()
        return {
            t.content: _packed([i]) for i, t in added if t.content in self.markup_tokens or not t.normalized
        }

    def _encode_markup_fast(self, texts: Sequence[str]) -> list[WithOffsets | None]:
        """Encodes what lies between markup tokens as plain text. A text that needs the reference gets None."""
        if (lengths := self._token_bytes) is None:
            return [None] * len(texts)
        tokens = self._cutting_tokens
        normalizes = self._plain.normalizer is not None
        cut = re.compile(f"({any_of(tokens).pattern})").split
        splits = [cut(text) for text in texts]
        plain = list(dict.fromkeys(piece for pieces in splits for piece in pieces[::2]))
        ids_of = dict(zip(plain, self._bodies(plain))) | tokens
        packed = [b"".join(map(ids_of.__getitem__, pieces)) for pieces in splits]
        return [
            None if ESCAPE in text or (normalizes and not unicodedata.is_normalized("NFC", text)) else found
            for text, found in zip(texts, _with_offsets(texts, packed, lengths))
        ]

    def _encode_long(self, text: str) -> bytes:
        parts = parts_of(self._plain, text)
        ids = []
        while group := list(islice(parts, 8)):
            encoded = self.engine.ids([text[start:end] for start, end, _ in group])
            ids += [part[4 * drop :] for (_, _, drop), part in zip(group, encoded)]
        return b"".join(ids)


def _prefix_of(tokenizer: Tokenizer) -> tuple[int, ...]:
    """The ids that the post-processor puts before a text."""
    text = Encoding.merge([])
    text.pad(1, pad_id=_NO_ID)
    ids = tokenizer.post_process(text).ids
    return tuple(ids[: ids.index(_NO_ID)])


def any_of(names: Iterable[str]) -> re.Pattern[str]:
    """Matches the longest of them."""
    return re.compile("|".join(map(re.escape, sorted(names, key=len, reverse=True))))


def _with_offsets(
    texts: Sequence[str], packed: list[bytes], token_bytes: np.ndarray
) -> Iterator[WithOffsets | None]:
    """Derives the offsets from the tokens' lengths. Gives None for a text of which bytes were dropped.

    All texts are taken as one, because a small numpy call costs a hand-over between the loader's threads.
    """
    ids = np.frombuffer(b"".join(packed), np.int32)
    encoded = [text.encode() for text in texts]
    # Where each text begins, and the last ends: in tokens, in bytes and in characters.
    at_token, at_byte, at_char = (np.cumsum([0, *map(len, each)]) for each in (packed, encoded, texts))
    at_token //= 4
    edges = np.append(0, token_bytes.take(ids).cumsum())
    counts = np.diff(at_token)
    dropped = at_byte - edges[at_token]
    starts, ends = np.array([edges[:-1], edges[1:]]) + dropped[:-1].repeat(counts)
    # A token that holds part of a character spans all of it.
    inner = np.flatnonzero((np.frombuffer(b"".join(encoded), np.uint8) & 0xC0) == 0x80)  # continuation bytes
    offsets = np.array([starts - inner.searchsorted(starts, "right"), ends - inner.searchsorted(ends)])
    offsets -= at_char[:-1].repeat(counts)
    for (first, last), lost in zip(pairwise(at_token.tolist()), np.diff(dropped).tolist()):
        yield None if lost else (ids[first:last], offsets[:, first:last].T)


def _reference_offsets(tokenizer: Tokenizer, texts: list[str]) -> list[WithOffsets]:
    def encode_long(text: str) -> WithOffsets:
        parts = []
        for start, end, drop in parts_of(tokenizer, text):
            ids, offsets = _arrays(tokenizer.encode_batch([text[start:end]], add_special_tokens=False)[0])
            parts.append((ids[drop:], offsets[drop:] + start))
        return np.concatenate([ids for ids, _ in parts]), np.concatenate([spans for _, spans in parts])

    short = iter(tokenizer.encode_batch([text for text in texts if is_short(text)], add_special_tokens=False))
    return [_arrays(next(short)) if is_short(text) else encode_long(text) for text in texts]


def _arrays(encoding: Encoding) -> WithOffsets:
    return np.array(encoding.ids, np.int32), np.array(encoding.offsets, np.int64).reshape(-1, 2)


@cache
def _guard_forks() -> None:
    """The library's threads do not survive a fork, and with this variable on, the child would wait for them."""
    os.register_at_fork(after_in_child=lambda: os.environ.update(TOKENIZERS_PARALLELISM="false"))


def _without_defaults(value: Any) -> Any:
    """Newer releases of `tokenizers` write further fields, which are empty or off unless they matter."""
    if isinstance(value, dict):
        return {key: _without_defaults(item) for key, item in value.items() if item}
    return list(map(_without_defaults, value)) if isinstance(value, list) else value


def _packed(ids: Sequence[int]) -> bytes:
    return array("I", ids).tobytes()  # three times as fast as numpy, or as a signed array
