import copy
import gzip
import json
import pickle
import random
import shutil

import pytest
from tokenizers import Tokenizer, models, pre_tokenizers, trainers

from tests.data.streams import dataset, rows, targets, tokenizer, write_jsonl
from torchtitan_packing import HuggingFaceTokenizer, UserError
from torchtitan_packing.data.documents import engine


def variant(folder, name="tokenizer_config.json", **settings):
    shutil.copy(tokenizer().file, folder)
    (folder / name).write_text(json.dumps(settings))
    return folder


def test_special_strings_stay_text_in_copies_too():
    for tok in (tokenizer(), copy.deepcopy(tokenizer()), pickle.loads(pickle.dumps(tokenizer()))):
        ids = tok.encode("a<|eos|>", add_bos=True, add_eos=True)
        assert (ids[0], ids[-1], ids.count(tok.eos_id)) == (tok.bos_id, tok.eos_id, 1)
        assert tok.decode(ids) == "a<|eos|>"


def test_stored_truncation_and_padding_are_ignored(tmp_path):
    stored = Tokenizer.from_file(str(tokenizer().file))
    stored.enable_truncation(4)
    stored.enable_padding(length=99)
    stored.save(str(variant(tmp_path, bos_token="<|bos|>", eos_token="<|eos|>") / "tokenizer.json"))
    loaded, text = HuggingFaceTokenizer(tmp_path / "tokenizer.json"), "The old barge left at dawn."
    assert loaded.encode(text) == tokenizer().encode(text)
    assert loaded.fingerprint == tokenizer().fingerprint


def test_no_eos_says_how_to_set_one(tmp_path):
    with pytest.raises(UserError, match="names no EOS token. Set model.eos_token"):
        HuggingFaceTokenizer(variant(tmp_path))
    with pytest.raises(UserError, match="model.eos_token is '<typo>'"):
        HuggingFaceTokenizer(tmp_path, eos_token="<typo>")
    tok = HuggingFaceTokenizer(tmp_path, eos_token="<|eos|>")
    assert tok.bos_id is None and tok.encode("a", True, True) == [*tok.encode("a"), 1]


def test_one_id_for_bos_eos_and_padding_from_the_model_config(tmp_path):
    tok = HuggingFaceTokenizer(variant(tmp_path, "config.json", bos_token_id=0, eos_token_id=[0, 1]))
    path = write_jsonl(tmp_path / "a.jsonl", [{"text": "a"}, {"text": "a"}])
    assert targets(rows(dataset(path, tok=tok))) == [*tok.encode("a"), 0] * 2


@pytest.mark.parametrize("content", [None, "{}", "not json"])
def test_a_missing_or_broken_file_is_named(tmp_path, content):
    if content:
        (tmp_path / "tokenizer.json").write_text(content)
    with pytest.raises(UserError, match="tokenizer.json"):
        HuggingFaceTokenizer(tmp_path)


def test_torchtitans_tokenizer_gives_torchtitans_ids(shared):
    theirs = pytest.importorskip("torchtitan.components.tokenizer").HuggingFaceTokenizer
    folder, text = str(shared / "torchtitan/tokenizer"), "Beginners BBQ class, 2020!"
    tok = HuggingFaceTokenizer(folder)
    assert (tok.bos_id, tok.eos_id, tok.vocab_size) == (2002, 2003, 2004)
    assert tok.encode(text, True, True) == theirs(folder).encode(text, add_bos=True, add_eos=True)


def test_a_hub_id(hub_model):
    hub_model("openai-community/gpt2")
    tok = HuggingFaceTokenizer("openai-community/gpt2")
    assert tok.encode("Hello world", True, True) == [50256, 15496, 995, 50256]


def test_offline_a_cache_with_only_the_needed_files_loads(tmp_path, monkeypatch):
    from huggingface_hub import constants
    from huggingface_hub._tree_cache import TreeCacheEntry, write_tree_cache

    repository, commit = tmp_path / "models--maker--model", "a" * 40
    shutil.copytree(tokenizer().folder, repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)
    listed = ["tokenizer.json", "tokenizer_config.json", "generation_config.json", "README.md"]
    write_tree_cache(str(repository), commit, {name: TreeCacheEntry(size=1, blob_id="b") for name in listed})
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert HuggingFaceTokenizer("maker/model").identity == tokenizer().identity


@pytest.mark.parametrize("kind", ["byte-level", "metaspace"])
def test_a_long_text_in_parts_gives_the_ids_of_the_whole(shared, hub_model, tmp_path, monkeypatch, kind):
    with gzip.open(shared / "data/peps_long.jsonl.gz") as lines:
        text = "".join(json.loads(next(lines))["text"] for _ in range(8)) + "x" * 400 + " end"
    if kind == "metaspace":
        trained = Tokenizer(models.BPE())
        trained.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
        trained.train_from_iterator(
            text.splitlines(), trainers.BpeTrainer(vocab_size=900, special_tokens=["</s>"])
        )
        trained.save(str(tmp_path / "tokenizer.json"))
        tok = HuggingFaceTokenizer(tmp_path, eos_token="</s>")
    else:
        tok = HuggingFaceTokenizer(hub_model("openai-community/gpt2"))
    monkeypatch.setattr(engine, "_PART_CHARS", 1000)
    longest = []
    monkeypatch.setattr(
        tok.engine, "ids", lambda texts, ids=tok.engine.ids: longest.extend(map(len, texts)) or ids(texts)
    )
    assert tok.encode(text) == Tokenizer.from_file(str(tok.file)).encode(text).ids
    assert max(longest) < len(text) / 10
    endless = "a " + "x" * 5000
    spelled = "".join(tok._plain.id_to_token(i) for i in tok.encode(endless))
    assert spelled.count("x") == 5000


@pytest.mark.parametrize("letters", ["a", "acgt", "0123456789", "中文字"])
def test_a_long_text_with_no_word_edge_is_cut_too(monkeypatch, letters):
    tok, text, sizes = (
        HuggingFaceTokenizer("builtin"),
        "".join(random.Random(0).choices(letters, k=20_001)),
        [],
    )
    whole = tok.encode(text)
    monkeypatch.setattr(engine, "_PART_CHARS", 1000)
    monkeypatch.setattr(
        tok.engine, "ids", lambda texts, ids=tok.engine.ids: sizes.extend(map(len, texts)) or ids(texts)
    )
    assert tok.encode(text) == whole
    assert max(sizes) < 2000
