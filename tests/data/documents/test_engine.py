import gzip
import json
import logging
import pickle
import random
import threading
from array import array

import fastokens
import pytest
from tokenizers import Regex, Tokenizer, normalizers, pre_tokenizers

from tests.data.streams import dataset, rows, tokenizer, write_jsonl
from torchtitan_packing import HuggingFaceTokenizer, UserError
from torchtitan_packing.config.sections import JobConfig, Model
from torchtitan_packing.data.documents import engine as engine_module
from torchtitan_packing.data.documents.engine import Engine
from torchtitan_packing.training.build import build_tokenizer

PARTS = [
    *"ab'sStT 1\n\r\t./_ſ\x00\x1c\x85\xa0\u180e\u2028\u3000\u0301\u0327é中²٣İ🙂",
    *["  ", "<|eos|>", "'ll", "'RE", " the", "2024"],
]
WORDS = r"[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,%d}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"


def split(pattern):
    bytes_only = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    return pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(pattern), "isolated"), bytes_only])


def reference(**parts):
    result = Tokenizer.from_file(str(tokenizer().file))
    for name, part in parts.items():
        setattr(result, name, part)
    return result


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
        {"pre_tokenizer": split(r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|" + WORDS % 3)},
        {"pre_tokenizer": split(WORDS % 2), "normalizer": normalizers.NFC()},
        {"pre_tokenizer": pre_tokenizers.Sequence([pre_tokenizers.Digits(True), pre_tokenizers.ByteLevel()])},
    ],
    ids=["gpt2", "llama3", "own-regex", "digits"],
)
def test_odd_strings_get_the_ids_of_the_reference(parts):
    rng, slow = random.Random(0), reference(**parts)
    texts = ["".join(rng.choices(PARTS, k=rng.randrange(12))) for _ in range(2000)]
    engine = Engine(slow, "auto")
    assert engine.name == "fastokens"
    assert [array("I", ids).tolist() for ids in engine.ids(texts)] == [
        e.ids for e in slow.encode_batch(texts)
    ]


@pytest.mark.parametrize("name", ["openai-community/gpt2", "torchtitan"])
def test_real_text_gets_the_ids_of_the_reference(shared, hub_model, name):
    """torchtitan's tokenizer lacks some bytes, so the engine refuses some of its texts."""
    fast = HuggingFaceTokenizer(shared / "torchtitan/tokenizer" if name == "torchtitan" else hub_model(name))
    with gzip.open(shared / "data/c4_web.jsonl.gz") as lines:
        texts = [json.loads(next(lines))["text"] for _ in range(200)]
    wanted = Tokenizer.from_file(str(fast.file)).encode_batch(texts, add_special_tokens=False)
    assert fast.engine.name == "fastokens"
    assert [ids.tolist() for ids in fast.encode_batch(texts)] == [encoding.ids for encoding in wanted]


def test_the_log_names_the_engine(caplog):
    caplog.set_level(logging.INFO)
    refused = Engine(reference(normalizer=normalizers.BertNormalizer()), "auto")
    assert refused.name == "tokenizers" and refused.ids(["The"]) == refused.ids(["the"]) != [b""]
    assert "engine: tokenizers, as fastokens refuses this tokenizer (" in caplog.text
    assert pickle.loads(pickle.dumps(tokenizer())).encode("a") == tokenizer().encode("a")
    assert "engine: fastokens" in caplog.text


def test_a_wrong_engine_is_caught_at_start_up_and_can_be_turned_off(monkeypatch):
    wanted = tokenizer().encode("a\r\nb")
    plant(monkeypatch, lambda text: text.replace("\r\n", "\n"))
    with pytest.raises(UserError, match='different ids .* model.tokenizer_engine = "tokenizers"'):
        HuggingFaceTokenizer("builtin")
    assert build_tokenizer(JobConfig(model=Model(tokenizer_engine="tokenizers"))).encode("a\r\nb") == wanted
    with pytest.raises(UserError, match="choose auto or tokenizers"):
        HuggingFaceTokenizer("builtin", engine="off")


def test_an_engine_that_goes_wrong_late_in_the_data_stops_the_stream_for_good(monkeypatch, tmp_path):
    plant(monkeypatch, lambda text: text.replace("zebu", "zebra"))
    texts = ["The old barge left at dawn. " * 4] * 1000 + ["The old zebu left at dawn. " * 4] * 2000
    tok = HuggingFaceTokenizer("builtin")
    data = dataset(write_jsonl(tmp_path / "a.jsonl", [{"text": text} for text in texts]), 256, tok=tok)
    with pytest.raises(UserError, match="different ids for the text that starts 'The old zebu"):
        rows(data)
    with pytest.raises(UserError, match="different ids"):
        tok.encode("a")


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
