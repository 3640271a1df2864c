"""Encodes texts with fastokens. `tokenizers` is the reference that checks it, and encodes what it cannot."""

import json
import logging
import math
import os
import re
import threading
import unicodedata
from array import array
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from itertools import chain, islice, pairwise
from string import digits
from typing import Any, Literal, cast

import fastokens
from tokenizers import AddedToken, Tokenizer

from torchtitan_packing.errors import UserError

logger = logging.getLogger(__name__)


EngineName = Literal["auto", "tokenizers"]

# The reference is some 50 times as slow, so checking one character in 1,000 costs 5%.
_CHECK_EVERY = 1000
_CHECK_FIRST_CHARS = 1 << 12
_VOCABULARY_SAMPLE = 256
_ASCII = bytes(range(128))
HARD_STRINGS = [
    "",
    " ",
    "I'M sure they'Re HelloWorld's, y'all'll 'S don’t",
    "a  b   c \n \n\n\td\r\n\r\n e\x0b\x0c\x1c\x85\xa0f\u2028\u3000g\u200b\ufeffh  ",
    "1 12 123 1234567 3.14 1,000 x²½ ٣٤٥٦ Ⅻ a1b22",
    "def f(x):\n        return {'k': [x_y, *z]}  # //...\n/path/\n",
    "Élan e\u0301 a\u0301\u0327 ﬁne \u212b İß ǅ 한글 \u1112\u1161\u11ab",
    "中文。かなカナ Привет ภาษาไทย हिन्दी العربية",
    "🙂👩\u200d👩\u200d👧🇫🇷 \x00\x04\x7f\ufffd\U0010fffd",
    " " * 70 + "a" * 300 + "=" * 130 + "\n" * 40,
]

# fastokens keeps a cache of words for each thread, which grows to over 100 MB and goes only with its thread.
# So it runs in our threads, not in its own, and new ones take over after this many characters.
os.environ.setdefault("FASTOKENS_BPE_THREADS", "1")
_THREAD_LIFE_CHARS = 1 << 24
_THREADS = min(max((os.cpu_count() or 1) - 1, 1), 8)  # parsing and packing need a core
_SMALL_CHARS = 1 << 12  # less is not worth a hand-over


def pre_tokenizer_steps(tokenizer: Tokenizer) -> list[dict[str, Any]]:
    """Returns the settings of each step of the pre-tokenizer, as tokenizer.json spells them."""
    if tokenizer.pre_tokenizer is None:
        return []
    settings = json.loads(tokenizer.pre_tokenizer.__getstate__())
    return settings.get("pretokenizers", [settings])


def _digits_as_added_tokens(reference: Tokenizer) -> str | None:
    """Returns a faster tokenizer.json for a tokenizer that splits at digits and then by GPT-2's pattern.

    SmolLM2's does that. fastokens is fast for GPT-2's pattern alone, and splits a text at each added token, so
    the digits become added tokens. Returns None for any other tokenizer.
    """
    added = reference.get_added_tokens_decoder().values()
    if reference.normalizer is not None or any(token.single_word for token in added):
        return None  # Cutting a text at digits could change what these match.
    match pre_tokenizer_steps(reference):
        case [{"individual_digits": True}, {"use_regex": True, "add_prefix_space": False} as gpt2]:
            fields = json.loads(reference.to_str()) | {"pre_tokenizer": gpt2}
            plain = AddedToken().__getstate__()
            for digit in digits:
                fields["added_tokens"].append(plain | {"id": reference.token_to_id(digit), "content": digit})
            return json.dumps(fields)
    return None


@lru_cache(1 << 16)
def _is_doubtful(character: str) -> bool:
    """Whether the two engines' regex libraries may put a non-ASCII character in different classes."""
    category = unicodedata.category(character)
    folded = character.casefold()
    return (
        character == "\u180e"  # white space in old versions of Unicode
        or (len(folded) == 1 and folded.isascii())  # such as "ſ", which a case-insensitive "'s" matches
        or category == "Cn"  # unassigned here, but perhaps not in an engine's newer Unicode tables
        or (category[0] == "N" and character > "\uffff")  # where each version of Unicode adds numerals
    )


def _is_numeral(character: str) -> bool:
    return unicodedata.category(character)[0] == "N"


def _beyond_ascii(texts: list[str]) -> set[str]:
    utf8 = b"".join([text.encode() for text in texts if not text.isascii()])
    return set(utf8.translate(None, _ASCII).decode())


class _Fast:
    """Owns a fastokens tokenizer and its threads, in one process."""

    def __init__(self, reference: Tokenizer) -> None:
        self.process = os.getpid()
        restated = _digits_as_added_tokens(reference)
        self._tokenizer = fastokens.Tokenizer.from_json_str(restated or reference.to_str())
        self._splits_at_numerals = restated is not None
        self._chars_left = 0
        self._chars_to_check = float(_CHECK_FIRST_CHARS)
        self._sampling = threading.Lock()

    def sample(self, texts: list[str]) -> list[int]:
        """The numbers of the texts to check. Threads take turns, or each would spend the whole allowance."""
        numbers = []
        with self._sampling:
            due = self._chars_to_check
            for number, size in enumerate(map(len, texts)):
                due += size / _CHECK_EVERY
                if due > 0:
                    due -= size
                    numbers.append(number)
            self._chars_to_check = due
        return numbers

    def ids(self, texts: list[str]) -> list[bytes | None]:
        """None for a text that is left to the reference."""
        found = self._start_encoding(texts)
        characters = _beyond_ascii(texts)  # while fastokens works
        rare = [c for c in characters if _is_doubtful(c) or (self._splits_at_numerals and _is_numeral(c))]
        if not rare:
            return list(found)
        return [
            ids if text.isascii() else self._corrected(text, rare, ids) for text, ids in zip(texts, found)
        ]

    def _corrected(self, text: str, rare: list[str], ids: bytes | None) -> bytes | None:
        """`rare` has the doubtful characters and the numerals of the whole batch."""
        own = "".join(character for character in rare if character in text)
        if any(map(_is_doubtful, own)):
            return None
        if own:
            # Only ASCII's digits are added tokens, so the text is cut at its other numerals here.
            parts = list(self._start_encoding(re.split(f"([{own}])", text)))
            return None if None in parts else b"".join(filter(None, parts))
        return ids

    def _start_encoding(self, texts: list[str]) -> Iterable[bytes | None]:
        chars = sum(map(len, texts))
        if chars < _SMALL_CHARS:
            return self._encode(texts)
        if self._chars_left <= 0:
            self._threads = ThreadPoolExecutor(_THREADS, "engine")
            self._chars_left = _THREAD_LIFE_CHARS
        self._chars_left -= chars
        size = math.ceil(len(texts) / max(_THREADS // 2, 1))  # the loader has a few batches under way
        parts = self._threads.map(self._encode, [texts[at : at + size] for at in range(0, len(texts), size)])
        return chain.from_iterable(parts)

    def _encode(self, texts: list[str]) -> list[bytes | None]:
        try:
            flat, offsets = self._tokenizer.encode_batch_flat(texts, split_special_tokens=True)
        except ValueError:  # a text has a byte that the vocabulary lacks
            return [self._encode([text])[0] for text in texts] if len(texts) > 1 else [None]
        return [flat[4 * start : 4 * end] for start, end in pairwise(array("Q", offsets))]


class Engine:
    """Owns a fast copy of `reference`, which must not change any more, and checks it. It is thread-safe."""

    def __init__(self, reference: Tokenizer, choice: EngineName) -> None:
        if choice not in ("auto", "tokenizers"):
            raise UserError(f"model.tokenizer_engine is {choice!r}; choose auto or tokenizers.")
        reference.encode_special_tokens = True  # pickling drops it
        self._reference = reference
        self._choice = choice
        self._fast: _Fast | None = None
        self._difference: str | None = None
        self._logged: set[str] = set()
        self._why_not_fast = "model.tokenizer_engine says" if choice == "tokenizers" else self._start_fast()

    def __reduce__(self) -> tuple[type, tuple[Tokenizer, EngineName]]:
        return Engine, (self._reference, self._choice)

    @property
    def name(self) -> str:
        return "fastokens" if self._fast else "tokenizers"

    def ids(self, texts: list[str]) -> list[bytes]:
        """Each text's ids as 32-bit integers. Special tokens' strings are encoded as text."""
        if self._difference:  # the sample would not meet it again
            raise UserError(self._difference)
        found = self._fast_ids(texts)
        if any(found):
            self._log("fastokens, checked against tokenizers")
        self._check_some(texts, found)
        if None not in found:
            return cast(list[bytes], found)
        self.log_reference("for texts with a character that fastokens refuses or may split otherwise")
        encoded = iter(self._reference_ids([text for text, ids in zip(texts, found) if ids is None]))
        return [next(encoded) if ids is None else ids for ids in found]

    def log_reference(self, purpose: str) -> None:
        """Logs that `tokenizers` is encoding data: for `purpose`, or because fastokens is not used at all."""
        self._log(f"tokenizers, as {self._why_not_fast}" if self._why_not_fast else f"tokenizers, {purpose}")

    def _log(self, engine: str) -> None:
        if engine not in self._logged:
            self._logged.add(engine)
            logger.info("Tokenizer engine: %s.", engine)

    def _start_fast(self) -> str | None:
        """Loads fastokens and tries it on hard strings. Returns the reason if it cannot be used."""
        try:
            fast = _Fast(self._reference)
        except ValueError as error:
            return f"fastokens refuses this tokenizer ({error})"
        texts = _hard_strings(self._reference)
        if difference := next(filter(None, map(self._compare, texts, fast.ids(texts))), None):
            return difference
        self._fast = fast
        return None

    def _fast_ids(self, texts: list[str]) -> list[bytes | None]:
        if self._fast is None:
            return [None] * len(texts)
        if self._fast.process != os.getpid():  # after a fork its threads are gone, and its locks may be held
            self._fast = _Fast(self._reference)
        return self._fast.ids(texts)

    def _reference_ids(self, texts: list[str]) -> list[bytes]:
        if not texts:
            return []
        encodings = self._reference.encode_batch_fast(texts, add_special_tokens=False)
        return [array("I", encoding.ids).tobytes() for encoding in encodings]

    def _compare(self, text: str, ids: bytes | None) -> str | None:
        """Describes how `ids` differ from the reference's, if they do."""
        if ids is None or ids == (wanted := self._reference_ids([text])[0]):
            return None
        at = len(os.path.commonprefix([ids, wanted])) // 4
        theirs, right = (array("I", packed)[at : at + 4].tolist() for packed in (ids, wanted))
        return (
            f"fastokens and tokenizers give different ids for the text that starts {text[:60]!r}: from token "
            f"{at} on, {theirs} and {right}"
        )

    def _check_some(self, texts: list[str], found: list[bytes | None]) -> None:
        if self._fast:
            for number in self._fast.sample(texts):
                self._check(texts[number], found[number])

    def _check(self, text: str, ids: bytes | None) -> None:
        if difference := self._compare(text, ids):
            self._difference = (
                f'{difference}. Set model.tokenizer_engine = "tokenizers" (in Python, engine=). Only a sample '
                "is compared, so tokens that fastokens has already made of this data may be wrong."
            )
            raise UserError(self._difference)


def _hard_strings(reference: Tokenizer) -> list[str]:
    """Returns texts that engines tend to get wrong, this tokenizer's added tokens, and some of its words."""
    added = [token.content for token in reference.get_added_tokens_decoder().values()]
    vocabulary = reference.get_vocab(with_added_tokens=False)
    words = [
        reference.decode([i]) for i in range(0, len(vocabulary), len(vocabulary) // _VOCABULARY_SAMPLE + 1)
    ]
    # No merge can make a token that holds an unknown character, but fastokens may give it for its spelling.
    characters = {token for token in vocabulary if len(token) == 1}
    unreachable = sorted(token for token in vocabulary if not characters.issuperset(token))
    with_added = (f"{token}a {token} \n{token}" for token in added)
    return [*HARD_STRINGS, *words, "".join(words), *unreachable, *with_added]


# The library needs over 100 bytes a character, so a longer text is encoded in parts.
_PART_CHARS = 1 << 18
_CONTEXT_CHARS = 256
_WORD_EDGE = re.compile(r"(?<=\w)[\s,.;，。]")


def is_short(text: str) -> bool:
    return len(text) <= _PART_CHARS


def parts_of(tokenizer: Tokenizer, text: str) -> Iterator[tuple[int, int, int]]:
    """Each part's start and end. It begins with a little left context, whose tokens the third number counts."""
    start = 0
    context = 0
    for near in range(_PART_CHARS, len(text), _PART_CHARS):
        edges = islice(_WORD_EDGE.finditer(text, near, near + _PART_CHARS // 2), 8)
        cuts = [(edge.start() - _CONTEXT_CHARS, edge.start()) for edge in edges]
        # A text with no words, such as DNA, is cut between any two tokens.
        cuts += [(near - _CONTEXT_CHARS, cut) for cut in range(near, min(near + _CONTEXT_CHARS, len(text)))]
        for left, cut in cuts:
            before, across = (
                tokenizer.encode(text[left:end], add_special_tokens=False).ids
                for end in (cut, cut + _CONTEXT_CHARS)
            )
            if across[: len(before)] == before:  # no token reaches over the cut
                yield start, cut, context
                start = left
                context = len(before)
                break
    yield start, len(text), context
