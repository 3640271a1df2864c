"""Training has the ids that transformers' AutoTokenizer gives for the export, whatever the folder holds."""

import base64
import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers
from tokenizers.processors import TemplateProcessing
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from tests.data.streams import dataset, plain, rows, segments
from tests.training.launch import planned_rows
from tests.training.releases import (
    END,
    SIZES,
    YARN,
    attempt,
    export,
    overrides,
    read,
    release,
    texts,  # noqa: F401 (a fixture)
    train,
    words,
    write_data,
    write_tokenizer,
)
from torchtitan_packing import HuggingFaceTokenizer, UserError
from torchtitan_packing.cli.main import main

TEXT = "'The barge' left in  1984 <new>"
CHAT = [{"role": "user", "content": "The quay"}, {"role": "assistant", "content": "At dawn"}]
INST = (
    "{% for m in messages %}{% if m.role == 'user' %}{{ bos_token }}[INST] {{ m.content }} [/INST]"
    "{% else %} {{ m.content }}{{ eos_token }}{% endif %}{% endfor %}"
)
BYTES = [END, *sorted(pre_tokenizers.ByteLevel.alphabet())]
TEKKEN_PATTERN = r"[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+|\s+"


def write(file, content):
    Path(file).parent.mkdir(exist_ok=True)
    Path(file).write_text(json.dumps(content))


def sentencepiece_style(folder, **settings):
    """Its tokenizer.json puts a space after every special token, and `LlamaTokenizer` may put none."""
    pieces = ["<unk>", "<s>", "</s>", "▁", *map(chr, range(33, 127)), "▁[", "▁'"]
    merges = [("▁", "["), ("▁", "'")]
    made = Tokenizer(models.BPE({piece: i for i, piece in enumerate(pieces)}, merges, unk_token="<unk>"))
    made.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    made.decoder = decoders.Metaspace()
    made.add_special_tokens(pieces[:3])
    made.post_processor = TemplateProcessing("<s> $A", None, [("<s>", 1)])
    names = {"tokenizer_class": "LlamaTokenizer", "bos_token": "<s>", "eos_token": "</s>"}
    write(f"{folder}/tokenizer_config.json", names | {"chat_template": INST} | settings)
    made.save(f"{folder}/tokenizer.json")


def byte_level(folder, split=None, prefix=(), **settings):
    """Has tokens for `19`, for two spaces and for `'T`, so the pre-tokenizer decides the ids."""
    merges = [("1", "9"), ("Ġ", "Ġ"), ("'", "T")]
    made = write_tokenizer(folder, **settings)
    made.model = models.BPE({t: i for i, t in enumerate([*BYTES, *map("".join, merges)])}, merges)
    if split:
        made.pre_tokenizer = pre_tokenizers.Sequence([split, pre_tokenizers.ByteLevel(False)])
    if prefix:
        made.add_special_tokens(list(prefix))
        named = [(token, made.token_to_id(token)) for token in prefix]
        made.post_processor = TemplateProcessing([*prefix, "$A"], None, named)
    made.save(f"{folder}/tokenizer.json")


def split_at_digits(folder):
    """As SmolLM2's: `GPT2Tokenizer` drops the step that splits at digits."""
    byte_level(folder, pre_tokenizers.Digits(True), tokenizer_class="GPT2Tokenizer")


def with_added_tokens_file(folder):
    byte_level(folder)
    write(f"{folder}/added_tokens.json", {"<new>": len(BYTES) + 3})


def trained_ids(*flags, start="base"):
    [(inputs, labels), *_] = segments([plain(next(iter(planned_rows(words(flags, start)))))])
    return inputs + labels[-1:]


def exported_ids(record, folder="out"):
    theirs = AutoTokenizer.from_pretrained(folder)
    if "messages" in record:
        return theirs.apply_chat_template(record["messages"])["input_ids"]
    return [*theirs(record["text"]).input_ids, theirs.eos_token_id]


FOLDERS = {
    "legacy off": lambda folder: sentencepiece_style(folder, legacy=False),
    "no prefix space": lambda folder: sentencepiece_style(folder, add_prefix_space=False),
    "a class that drops a step": split_at_digits,
    "a prefix space": lambda folder: byte_level(
        folder, tokenizer_class="GPT2Tokenizer", add_prefix_space=True
    ),
    "a BOS that is not put first": byte_level,
    "add_bos_token alone": lambda folder: byte_level(folder, add_bos_token=True),
    "a prefix of two tokens": lambda folder: byte_level(folder, prefix=("[gMASK]", "<sop>"), bos_token=None),
    "added_tokens.json": with_added_tokens_file,
}


@pytest.mark.parametrize("text", ["Barge", "[gMASK]<sop>Barge"])
def test_templated_text_gets_the_whole_prefix_once(text):
    release("llama", vocab_size=270)
    FOLDERS["a prefix of two tokens"]("base")
    write_data([{"text": text}] * 4)
    assert trained_ids("--data.special_tokens ids") == exported_ids({"text": "Barge"}, "base")


@pytest.mark.parametrize("kind", FOLDERS)
def test_a_fine_tune_has_the_ids_of_its_base_model_and_of_its_export(kind):
    release("llama", vocab_size=270)
    FOLDERS[kind]("base")
    record = {"messages": CHAT} if kind == "legacy off" else {"text": TEXT}
    write_data([record] * 4)
    ids = trained_ids()
    train()
    assert ids == exported_ids(record, "base") == exported_ids(record, export())
    for file in Path("base").glob("*token*"):
        assert file.read_bytes() == Path("out", file.name).read_bytes()


@pytest.mark.parametrize("kind", ["a class that drops a step", "a prefix of two tokens", "added_tokens.json"])
def test_fresh_weights_resume_and_export_without_the_tokenizers_folder(kind):
    FOLDERS[kind]("own")
    write_data([{"text": TEXT}] * 4)
    flags = "--model.hf_assets_path own --model.flavor tiny --lr_scheduler.total_steps 3"
    ids = trained_ids(flags, start=None)
    assert ids[-10:] == exported_ids({"text": TEXT}, "own")[-10:]
    train(flags, start=None)
    train(flags, "--training.steps 2", start=None)
    shutil.rmtree("own")
    train(flags, "--training.steps 3", start=None)
    assert ids == exported_ids({"text": TEXT}, export())


@pytest.mark.parametrize("place", ["model", "apart"])
def test_a_model_type_that_imposes_its_tokenizer_class(place):
    byte_level(place)
    write("model/config.json", SIZES | {"model_type": "qwen2", "vocab_size": 270})
    write_data([{"text": TEXT}] * 4)
    flags = f"--model.name transformers --model.hf_assets_path model --model.tokenizer_path {place}"
    ids = trained_ids(flags, start=None)
    train(flags, start=None)
    assert ids == exported_ids({"text": TEXT}, export())


def test_an_imposed_class_that_would_lose_text_is_refused(capsys):
    sentencepiece_style("apart")
    write("model/config.json", SIZES | {"model_type": "qwen2"})
    flags = "--model.name transformers --model.hf_assets_path model --model.tokenizer_path apart"
    assert attempt(flags, start=None) == 1
    assert "Qwen2Tokenizer" in capsys.readouterr().err


def test_a_difference_on_the_users_records_is_refused_before_step_1(capsys, monkeypatch):
    release("llama", vocab_size=270)
    split_at_digits("base")
    theirs = type(AutoTokenizer.from_pretrained("base"))
    encode = theirs.__call__

    def call(self, text, **options):  # Some classes change a text in Python, as Code Llama's does.
        return encode(self, text.replace("Barge", "Boat"), **options)

    monkeypatch.setattr(theirs, "__call__", call)
    assert attempt() == 1
    assert "Barge 0 left" in capsys.readouterr().err and not Path("run/checkpoint").exists()


def test_a_tokenizer_with_code_of_its_own_is_refused_by_name():
    byte_level("own", tokenizer_class="OwnTokenizer", auto_map={"AutoTokenizer": ["own.OwnTokenizer", None]})
    with pytest.raises(UserError, match="auto_map"):
        HuggingFaceTokenizer("own")


def write_tekken(folder):
    tokens = [*(bytes([byte]) for byte in range(256)), b"he", b"The", b"'T", b" '"]
    vocab = [
        {"rank": rank, "token_bytes": base64.b64encode(token).decode(), "token_str": None}
        for rank, token in enumerate(tokens)
    ]
    sizes = {"num_vocab_tokens": 260, "default_vocab_size": 280, "default_num_special_tokens": 20}
    config = {"pattern": TEKKEN_PATTERN, "version": "v3"} | sizes
    write(f"{folder}/tekken.json", {"config": config, "vocab": vocab})


def test_a_tokenizer_that_is_only_a_tekken_json():
    tekken = pytest.importorskip("mistral_common.tokens.tokenizers.tekken")
    release("mistral", vocab_size=280, bos_token_id=1, eos_token_id=2)
    for file in Path("base").glob("tokenizer*"):
        file.unlink()
    write_tekken("base")
    write_data([{"text": TEXT}] * 4)
    ids = trained_ids()
    assert ids == tekken.Tekkenizer.from_file("base/tekken.json").encode(TEXT, bos=True, eos=True)
    train()
    assert ids == exported_ids({"text": TEXT}, export())


def test_the_pattern_of_tekken_json_corrects_that_of_tokenizer_json():
    release("mistral", vocab_size=280)
    byte_level("right", pre_tokenizers.Split(Regex(TEKKEN_PATTERN), "isolated"))
    byte_level("base", pre_tokenizers.Split(Regex(r"\p{N}+"), "isolated"))
    write_tekken("base")
    write_data([{"text": TEXT}] * 4)
    ids = trained_ids()
    train()
    assert ids == exported_ids({"text": TEXT}, "right") == exported_ids({"text": TEXT}, export())


def test_plain_tokenizers_import_no_transformers_and_others_work_without_it():
    split_at_digits("own")
    program = f"""
import sys
from torchtitan_packing.data.documents.tokenizer import HuggingFaceTokenizer
HuggingFaceTokenizer("builtin")
assert "transformers" not in sys.modules
sys.modules["transformers"] = None
print(HuggingFaceTokenizer("own").encode({TEXT!r}))
"""
    printed = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True)
    assert json.loads(printed.stdout) == Tokenizer.from_file("own/tokenizer.json").encode(TEXT).ids


# What was made of tokenizer.json alone, as every earlier release did, keeps its ids.


def ids_of_the_file():
    return [0, *Tokenizer.from_file("base/tokenizer.json").encode(TEXT).ids, 0]


@pytest.fixture
def base_and_its_file():
    release("llama", vocab_size=270)
    split_at_digits("base")
    byte_level("file", pre_tokenizers.Digits(True))
    write_data([{"text": TEXT}] * 12)
    assert ids_of_the_file()[1:] != exported_ids({"text": TEXT}, "base")


@pytest.mark.parametrize("flags", ["", "--model.hf_assets_path base"])
def test_a_run_keeps_its_ids_and_exports_them(base_and_its_file, flags):
    train("--model.hf_assets_path file --lr_scheduler.total_steps 2")
    shutil.copy("base/tokenizer_config.json", "file")
    train("--training.steps 2 --lr_scheduler.total_steps 2", flags)
    assert exported_ids({"text": TEXT}, export(*flags.split())) == ids_of_the_file()


def test_a_loader_state_keeps_its_ids(base_and_its_file):
    before = dataset("data.jsonl", tok=HuggingFaceTokenizer("file"))
    next(iter(before))
    after = dataset("data.jsonl", tok=HuggingFaceTokenizer("base"))
    after.load_state_dict(before.state_dict())
    assert segments(rows(after)) == segments(rows(before))


def test_a_store_keeps_its_ids_and_the_export_follows(base_and_its_file):
    flags = "--model.hf_assets_path file --training.dataset data.jsonl"
    assert main(["tokenize", "--output", "store", *flags.split()]) == 0
    assert rows(dataset("store", tok=HuggingFaceTokenizer("base")))
    train("--training.dataset store")
    assert exported_ids({"text": TEXT}, export()) == ids_of_the_file()


QWEN2 = "--model.name transformers --model.hf_assets_path model --lr_scheduler.total_steps 2"


@pytest.fixture
def store_for_another_model():
    """Its ids have a token for `19`, which the class that `qwen2` imposes never gives."""
    byte_level("model")
    write_data([{"text": TEXT}] * 12)
    flags = "--model.hf_assets_path model --training.dataset data.jsonl"
    assert main(["tokenize", "--output", "store", *flags.split()]) == 0
    write("model/config.json", SIZES | {"model_type": "qwen2", "vocab_size": 270})


def test_a_store_whose_ids_the_export_would_not_give_is_refused(store_for_another_model, capsys):
    assert attempt(QWEN2, "--training.dataset store", start=None) == 1
    assert "Qwen2Tokenizer" in capsys.readouterr().err and not Path("run/checkpoint").exists()

    assert main(["tokenize", "--output", "again", *words([QWEN2], None)]) == 0
    ids = trained_ids(QWEN2, "--training.dataset again", start=None)
    train(QWEN2, "--training.dataset again", start=None)
    assert ids == exported_ids({"text": TEXT}, export())

    assert (
        attempt(QWEN2, "--training.dataset store --training.steps 2 --training.data_stage 2", start=None) == 1
    )
    assert "Qwen2Tokenizer" in capsys.readouterr().err and not Path("run/checkpoint/step-2").exists()


def test_a_run_that_began_on_such_a_store_resumes_and_exports(store_for_another_model, monkeypatch, capsys):
    with monkeypatch.context() as earlier_release:
        earlier_release.setattr("torchtitan_packing.training.plan.check_exported_ids", lambda *_: None)
        train(QWEN2, "--training.dataset store", start=None)
    train(QWEN2, "--training.dataset store --training.steps 2", start=None)
    generic = PreTrainedTokenizerFast.from_pretrained(export())
    assert generic(TEXT).input_ids == [0, *Tokenizer.from_file("model/tokenizer.json").encode(TEXT).ids]
    printed = capsys.readouterr()
    assert "PreTrainedTokenizerFast" in printed.out + printed.err


# The context length


def test_an_export_declares_the_longest_rows_that_the_weights_were_trained_on():
    train("--model.flavor tiny --training.seq_len 96 --job.dump_folder first", start=None)
    train(start="first/checkpoint/step-1")
    export()
    assert read("out/config.json")["max_position_embeddings"] == 96
    assert read("out/tokenizer_config.json")["model_max_length"] == 96


def test_the_tokenizers_length_follows_a_longer_context():
    release("llama", max_position_embeddings=128)
    write_tokenizer("base", model_max_length=128)
    yarn = ", ".join(f"{key} = {value!r}" for key, value in YARN.items())
    train(overrides(f"{{max_position_embeddings = 512, rope_scaling = {{{yarn}}}}}"))
    assert AutoTokenizer.from_pretrained(export()).model_max_length == 512
