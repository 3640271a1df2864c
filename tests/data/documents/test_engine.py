import gzip
import json
import logging
import pickle
import random
import re
import threading
from array import array
from itertools import product

import fastokens
import pytest
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

from tests.data.streams import dataset, rows, tokenizer, write_jsonl
from torchtitan_packing import HuggingFaceTokenizer, UserError
from torchtitan_packing.config.sections import JobConfig, Model
from torchtitan_packing.data.documents import engine as engine_module
from torchtitan_packing.data.documents.engine import Engine
from torchtitan_packing.data.documents.tokenizer import ESCAPE
from torchtitan_packing.training.plan import plan_preview

PARTS = [
    *"ab'sStT 1\n\r\t./_ſ\x00\x1c\x85\xa0\u180e\u2028\u3000\u0301\u0327é中²٣İ🙂",
    *["  ", "<|eos|>", "'ll", "'RE", " the", "2024", "it'", "\u212a", "\U00011de0"],
]
WORDS = r"[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,%d}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
CONTRACTIONS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
UPPER, LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
O200K = (
    rf"[^\r\n\p{{L}}\p{{N}}]?{UPPER}*{LOWER}+{CONTRACTIONS}?|[^\r\n\p{{L}}\p{{N}}]?{UPPER}+{LOWER}*{CONTRACTIONS}?"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
DIGITS = pre_tokenizers.Sequence([pre_tokenizers.Digits(True), pre_tokenizers.ByteLevel(False)])


def split(pattern):
    bytes_only = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    return pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(pattern), "isolated"), bytes_only])


def reference(**parts):
    result = Tokenizer.from_file(str(tokenizer().file))
    for name, part in parts.items():
        setattr(result, name, part)
    return result


def saved(folder, made):
    made.save(str(folder / "tokenizer.json"))
    return HuggingFaceTokenizer(folder, eos_token="<|eos|>")


def plant(monkeypatch, change):
    """Makes the fast engine read `change(text)` for each text."""
    real = fastokens.Tokenizer

    class Wrong:
        def __init__(self, text):
            self.real = real.from_json_str(text)

        def encode_batch_flat(self, texts, **options):
            return self.real.encode_batch_flat([change(text) for text in texts], **options)

    Wrong.from_json_str = Wrong
    monkeypatch.setattr(fastokens, "Tokenizer", Wrong)


@pytest.mark.parametrize(
    "parts",
    [
        {},
        {"pre_tokenizer": split(f"{CONTRACTIONS}|" + WORDS % 3)},
        {"pre_tokenizer": split(O200K)},
        {"pre_tokenizer": split(WORDS % 2), "normalizer": normalizers.NFC()},
        {"pre_tokenizer": pre_tokenizers.Sequence([pre_tokenizers.Digits(True), pre_tokenizers.ByteLevel()])},
        {"pre_tokenizer": DIGITS},
    ],
    ids=["gpt2", "llama3", "o200k", "own-regex", "digits", "smollm2"],
)
def test_odd_strings_get_the_ids_of_the_reference(parts):
    """Any two bytes of the strings can merge, so that the ids show where a text was split."""
    rng = random.Random(0)
    [(spelt, _)] = pre_tokenizers.ByteLevel(False, use_regex=False).pre_tokenize_str("".join(PARTS))
    merges = list(product(sorted(set(spelt)), repeat=2))
    rng.shuffle(merges)
    pieces = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    slow = reference(model=models.BPE({piece: i for i, piece in enumerate(pieces)}, merges), **parts)
    texts = ["it'ſa", *("".join(rng.choices(PARTS, k=rng.randrange(12))) for _ in range(2000))]
    engine = Engine(slow, "auto")
    assert engine.name == "fastokens"
    assert [array("I", ids).tolist() for ids in engine.ids(texts)] == [
        e.ids for e in slow.encode_batch(texts)
    ]


@pytest.mark.parametrize("name", ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M", "torchtitan"])
def test_real_text_gets_the_ids_of_the_reference(shared, hub_model, name):
    """torchtitan's tokenizer lacks some bytes, so the engine refuses some of its texts."""
    folder = shared / "torchtitan/tokenizer" if name == "torchtitan" else hub_model(name)
    fast = HuggingFaceTokenizer(folder, verbatim=True)
    with gzip.open(shared / "data/c4_web.jsonl.gz") as lines:
        texts = [json.loads(next(lines))["text"] for _ in range(200)]
    wanted = Tokenizer.from_file(str(fast.file)).encode_batch(texts, add_special_tokens=False)
    assert fast.engine.name == "fastokens"
    assert [ids.tolist() for ids in fast.encode_batch(texts)] == [encoding.ids for encoding in wanted]


def test_a_numeral_is_no_word_edge_for_an_added_token():
    slow = reference(pre_tokenizer=DIGITS)
    slow.add_tokens([AddedToken("zebu", single_word=True)])
    texts = ["½  zebu٣", "zebu1", "a zebu ٣"]
    assert [array("I", ids).tolist() for ids in Engine(slow, "auto").ids(texts)] == [
        encoding.ids for encoding in slow.encode_batch(texts)
    ]


def test_the_log_names_the_engine(caplog):
    caplog.set_level(logging.INFO)
    refused = Engine(reference(normalizer=normalizers.BertNormalizer()), "auto")
    assert refused.name == "tokenizers" and refused.ids(["The"]) == refused.ids(["the"]) != [b""]
    assert "engine: tokenizers, as fastokens refuses this tokenizer (" in caplog.text
    assert pickle.loads(pickle.dumps(tokenizer())).encode("a") == tokenizer().encode("a")
    assert "engine: fastokens" in caplog.text


@pytest.mark.parametrize(
    ("parts", "used"), [({}, "fastokens"), ({"pre_tokenizer": pre_tokenizers.ByteLevel(True)}, "tokenizers")]
)
def test_the_log_names_the_engine_that_tokenizes_chats(tmp_path, monkeypatch, caplog, parts, used):
    caplog.set_level(logging.INFO)
    seen = []
    plant(monkeypatch, lambda text: seen.append(text) or text)
    path = write_jsonl(tmp_path / "a.jsonl", [{"prompt": "Why?", "completion": "zebu"}])
    rows(dataset(path, tok=saved(tmp_path, reference(**parts)), chat_template=tokenizer().chat_template))
    assert any("zebu" in text for text in seen) == (used == "fastokens")
    assert re.findall(r"engine: (\w+)", caplog.text) == [used]


@pytest.mark.parametrize(
    ("parts", "added"),
    [
        ({}, ["<think>", "\n<", AddedToken("  ", normalized=True), "é中"]),
        ({"pre_tokenizer": split(O200K), "normalizer": normalizers.NFC()}, ["<think>"]),
        ({"pre_tokenizer": DIGITS}, [AddedToken("\n<", normalized=False)]),
        ({}, [AddedToken("<think>", rstrip=True)]),
        ({}, [AddedToken("<think>", single_word=True)]),
    ],
)
def test_ids_and_offsets_of_markup_are_those_of_the_reference(tmp_path, parts, added):
    rng, made = random.Random(0), reference(**parts)
    made.add_tokens(added)
    fast = saved(tmp_path, made)
    slow = HuggingFaceTokenizer(tmp_path, eos_token="<|eos|>", engine="tokenizers")
    choices = [*PARTS, "<think>", "<|eos|>", "<|bos|>", f"<{ESCAPE}|eos|>", "\u2126", "\u0344"]
    texts = ["".join(rng.choices(choices, k=rng.randrange(12))) for _ in range(1000)]
    found, wanted = (
        [(ids.tolist(), offsets.tolist()) for ids, offsets in tok.encode_markup(texts)]
        for tok in (fast, slow)
    )
    assert found == wanted


def test_an_engine_that_differs_at_start_up_is_not_used(monkeypatch, caplog):
    caplog.set_level(logging.INFO)
    wanted = tokenizer().encode("a\r\nb")
    plant(monkeypatch, lambda text: text.replace("\r\n", "\n"))
    assert HuggingFaceTokenizer("builtin").encode("a\r\nb") == wanted
    assert "engine: tokenizers, as fastokens and tokenizers give different ids" in caplog.text


@pytest.mark.parametrize("size", [320, 20_000])
def test_a_sentencepiece_vocabulary_on_which_fastokens_differs(tmp_path, size):
    """fastokens reads the text "<0x0A>" as that byte's token. In a large vocabulary, a sample misses that."""
    pieces = ["<unk>", "<|eos|>", *"▁a<>0x|eosunk", "▁a", *(f"<0x{byte:02X}>" for byte in range(256))]
    pieces += [chr(0x4E00 + i) for i in range(size - len(pieces))]
    vocabulary = {piece: i for i, piece in enumerate(pieces)}
    made = Tokenizer(models.BPE(vocabulary, [("▁", "a")], unk_token="<unk>", byte_fallback=True))
    made.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    made.decoder = decoders.ByteFallback()
    tok = saved(tmp_path, made)
    tok.encode("a " * 5000)  # the first texts are all checked
    assert tok.encode("a <0x0A>") == made.encode("a <0x0A>").ids


def test_the_engine_can_be_turned_off():
    _, inputs = plan_preview(JobConfig(model=Model(tokenizer_engine="tokenizers")))
    assert inputs.tokenizer.engine.name == "tokenizers"
    with pytest.raises(UserError, match="choose auto or tokenizers"):
        HuggingFaceTokenizer("builtin", engine="off")


def test_an_engine_that_goes_wrong_late_in_the_data_stops_the_stream_for_good(monkeypatch, tmp_path):
    plant(monkeypatch, lambda text: text.replace("zebu", "zebra"))
    texts = ["The old barge left at dawn. " * 4] * 1000 + ["The old zebu left at dawn. " * 4] * 2000
    tok = HuggingFaceTokenizer("builtin")
    data = dataset(write_jsonl(tmp_path / "a.jsonl", [{"text": text} for text in texts]), 256, tok=tok)
    with pytest.raises(
        UserError, match="different ids for the text that starts 'The old zebu.*tokenizer_engine"
    ):
        rows(data)
    with pytest.raises(UserError, match="different ids"):
        tok.encode("a")


def test_threads_that_check_at_the_same_time_leave_no_gap_in_the_sample(monkeypatch):
    plant(monkeypatch, lambda text: text.replace("zebu", "zebra"))
    engine = Engine(reference(), "auto")
    right = ["The old barge left at dawn. " * 4] * 100

    class Overtaken(list):
        """Another batch is encoded in the middle of this one's first check."""

        def encode_batch_fast(self, texts, **options):
            while self:
                engine.ids(self.pop())
            return reference().encode_batch_fast(texts, **options)

    engine._reference = Overtaken([right])
    engine.ids(right)
    with pytest.raises(UserError, match="different ids"):
        engine.ids(["The old zebu left at dawn. " * 4] * 2000)


def test_the_threads_that_hold_the_word_caches_are_replaced(monkeypatch):
    threads = set()
    plant(monkeypatch, lambda text: threads.add(threading.current_thread()) or text)
    monkeypatch.setattr(engine_module, "_THREAD_LIFE_CHARS", 10_000)
    engine = Engine(reference(), "auto")
    threads.clear()
    for _ in range(10):
        engine.ids(["word " * 1000])
    assert len(threads) >= 5
    current = threads & set(engine._fast._threads._threads)
    for thread in threads - current:
        thread.join(10)
        assert not thread.is_alive()
