import json
import runpy
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

import datasets
import pytest
import torch

from tests.hf.models import CHAT_TEMPLATE, SEP, document, tiny_model, tiny_tokenizer, transformers
from tests.training.launch import launcher
from torchtitan_packing import UserError
from torchtitan_packing.hf import PackedCausalLMCollator, trainer
from torchtitan_packing.hf import run as run_module
from torchtitan_packing.hf.arguments import CausalArguments, MaskedArguments
from torchtitan_packing.hf.run import main

SCRIPTS = Path(__file__).resolve().parents[2] / "scripts"
DOCUMENTS = [document(length, length) for length in (4, 30, 7, 12, 5, 21, 9, 3, 16, 6, 11)]
TARGETS = sum(len(ids) - 1 for ids in DOCUMENTS)
ENCODERS = ("bert", "roberta", "modernbert", "mpnet")
NO_DROPOUT = {
    "hidden_dropout_prob": 0,
    "attention_probs_dropout_prob": 0,
    "attn_pdrop": 0,
    "embd_pdrop": 0,
    "resid_pdrop": 0,
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hf")
    texts = [" ".join(f"w{token}" for token in ids[1:-1]) for ids in DOCUMENTS] + [" "]
    (folder / "text.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    router = {"num_local_experts": 4, "output_router_logits": True, "router_aux_loss_coef": 1.0}
    tiny_model("mixtral", **router).save_pretrained(folder / "mixtral")
    tiny_tokenizer().save_pretrained(folder / "mixtral")
    tiny_model("lfm2", layer_types=["conv", "full_attention"]).save_pretrained(folder / "lfm2")
    tiny_tokenizer().save_pretrained(folder / "lfm2")
    for name in ("llama", "gpt2", "bloom", *ENCODERS):
        tiny_model(name, causal=name not in ENCODERS, **NO_DROPOUT).save_pretrained(folder / name)
        tiny_tokenizer().save_pretrained(folder / name)
    return folder


@pytest.fixture
def run(folder, tmp_path, monkeypatch, capsys):
    """run(model, flags) gives the metrics, or the error's text."""
    monkeypatch.chdir(folder)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", folder / "cache")

    def call(
        model, flags, data="--train_file text.jsonl --validation_file text.jsonl", start="model_name_or_path"
    ):
        argv = f"{flags} --{start} {model} {data} --use_cpu --save_strategy no --disable_tqdm true".split()
        if main(
            MaskedArguments if model in ENCODERS else CausalArguments, [*argv, f"--output_dir={tmp_path}"]
        ):
            return capsys.readouterr().err
        return json.loads((tmp_path / "all_results.json").read_text())

    return call


def load(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder)


@torch.no_grad()
def loss_alone(model):
    losses = [
        model(ids, labels=ids).loss * (ids.numel() - 1) for ids in (torch.tensor([d]) for d in DOCUMENTS)
    ]
    return float(sum(losses)) / TARGETS


@pytest.mark.parametrize(
    ("model", "flags"),
    [
        ("llama", ""),
        ("llama", "--pad_to_max_length"),
        ("bloom", ""),
        ("llama", "--packing --gradient_checkpointing"),
        ("gpt2", "--packing --packing_strategy wrapped --packing_seq_length 16 --attn_implementation eager"),
        ("llama", "--packing --packing_mask_document_starts false --packing_overflow drop --block_size 16"),
        ("bert", ""),
        ("bert", "--packing --packing_strategy wrapped --packing_seq_length 16"),
        ("roberta", "--packing --packing_encoder_mode mask --packing_overflow truncate --max_seq_length 16"),
        ("modernbert", "--packing --bf16"),
        ("modernbert", "--packing --packing_encoder_mode unpad"),
        ("mpnet", "--packing --max_seq_length 32"),
    ],
)
def test_every_mode_trains_and_evaluates(run, model, flags):
    flags += " --mlm_probability 0.5" * (model in ENCODERS)
    before = run(model, f"{flags} --do_eval")
    after = run(model, f"{flags} --do_train --do_eval --max_steps 6 --learning_rate 3e-3")
    assert after["eval_loss"] < before["eval_loss"] - 0.02
    assert after["eval_targets"] == before["eval_targets"] > 0


@pytest.mark.parametrize("flags", ["", "--packing"])
@pytest.mark.parametrize("model", ["llama", "gpt2", "lfm2"])
def test_losses_are_the_mean_over_all_targets(run, folder, model, flags):
    """One step over the whole data, in micro-batches with unlike numbers of targets."""
    steps = "--per_device_train_batch_size 1 --gradient_accumulation_steps 11 --per_device_eval_batch_size 2"
    metrics = run(model, f"{flags} {steps} --do_train --do_eval --max_steps 1 --learning_rate 0")
    expected = loss_alone(load(folder / model))
    assert metrics["eval_targets"] == TARGETS
    assert (metrics["train_loss"], metrics["eval_loss"]) == pytest.approx((expected, expected), abs=1e-4)


@pytest.mark.parametrize("flags", ["", "--packing"])
def test_the_routers_loss_is_trained_on_without_the_padding(run, folder, flags):
    steps = "--do_train --max_steps 1 --learning_rate 0 --per_device_train_batch_size 11"
    ids = torch.nn.utils.rnn.pad_sequence([torch.tensor(d) for d in DOCUMENTS], True, -100)
    own = load(folder / "mixtral")(ids.clamp(min=0), attention_mask=ids >= 0, labels=ids)
    assert own.aux_loss > 1
    assert run("mixtral", f"{flags} {steps}")["train_loss"] == pytest.approx(own.loss.item(), abs=1e-4)


@pytest.mark.parametrize("flags", ["", "--packing --packing_strategy wrapped"])
def test_no_target_is_lost_where_a_document_is_cut(run, flags):
    assert run("llama", f"{flags} --block_size 8 --do_eval")["eval_targets"] == TARGETS


def test_rows_without_a_document_mask_are_those_of_group_texts(run):
    flags = "--packing --packing_strategy wrapped --packing_mask_documents false --block_size 31 --do_eval"
    blocks = torch.tensor(sum(DOCUMENTS, [])).view(-1, 31)
    wanted = tiny_model("bloom")(blocks, labels=blocks).loss.item()
    assert run("bloom", flags)["eval_loss"] == pytest.approx(wanted, abs=1e-4)


@pytest.mark.parametrize("flags", ["", "--packing"])
def test_chats_are_trained_on_their_answers(run, tmp_path, flags):
    turns = [{"role": "user", "content": "w7 w8 w9"}, {"role": "assistant", "content": "w10 w11"}]
    file, template = tmp_path / "chats.jsonl", tmp_path / "template.jinja"
    file.write_text(3 * (json.dumps({"messages": turns}) + "\n"))
    template.write_text(CHAT_TEMPLATE)
    ids = torch.tensor([[5, 7, 8, 9, SEP, 6, 10, 11, SEP]])
    wanted = tiny_model("llama")(ids, labels=ids.masked_fill(torch.arange(9) < 6, -100)).loss.item()
    flags, data = f"{flags} --do_train --do_eval --max_steps 1 --learning_rate 0", f"--train_file {file}"
    assert "has no chat template" in run("llama", flags, data)
    metrics = run("llama", f"{flags} --chat_template {template}", data)
    assert metrics["eval_targets"] == 3
    assert (metrics["train_loss"], metrics["eval_loss"]) == pytest.approx((wanted, wanted), abs=1e-4)
    assert transformers.AutoTokenizer.from_pretrained(tmp_path).chat_template == CHAT_TEMPLATE
    assert "The longest has 9 tokens" in run(
        "llama", f"{flags} --chat_template {template} --block_size 8", data
    )
    file.write_text(file.read_text() + '{"messages": 7}')
    assert f"Record 4 of {file}" in run("llama", f"{flags} --chat_template {template}", data)


def test_several_gpus_without_a_launcher_are_refused(run, monkeypatch):
    monkeypatch.setattr(transformers.TrainingArguments, "n_gpu", 2)
    assert "torchrun --nproc_per_node=2" in run("llama", "--packing --do_train")


@pytest.mark.parametrize("isolates", [True, False])
def test_a_model_that_waits_to_be_sharded_is_probed_by_a_stand_in(folder, monkeypatch, isolates):
    """Such a model may have no weights yet. Without `isolate`, LFM2's convolutions leak."""
    waiting = SimpleNamespace(
        model=load(folder / "lfm2").to("meta"),
        is_fsdp_enabled=True,
        args=SimpleNamespace(device=torch.device("cpu")),
        accelerator=SimpleNamespace(autocast=nullcontext),
    )
    if not isolates:
        monkeypatch.setattr(
            run_module, "isolate", lambda model: SimpleNamespace(whole_model_per_segment=False)
        )
    with (
        nullcontext() if isolates else pytest.raises(UserError, match="does not keep packed documents apart")
    ):
        run_module._keep_apart(waiting, PackedCausalLMCollator(0), 48, True)
    assert ("forward" in vars(waiting.model)) == isolates


@pytest.mark.parametrize("probability", [0, 1])
def test_an_encoder_is_weighted_by_targets_under_accumulation(run, probability, monkeypatch):
    monkeypatch.setattr(torch, "rand", lambda shape: torch.full(shape, 0.5))  # the same masking in any batch
    common = (
        f"--packing --mlm_probability {probability} --do_train --max_steps 1 --per_device_train_batch_size"
    )
    whole = run("bert", f"{common} 4")["train_loss"]
    assert run("bert", f"{common} 1 --gradient_accumulation_steps 4")["train_loss"] == pytest.approx(
        whole, abs=1e-4
    )
    assert (whole > 0) == bool(probability)


def test_a_fresh_model_from_a_config_is_saved_with_its_cache_on(run, tmp_path):
    flags = "--packing --do_train --do_eval --max_steps 1 --config_overrides num_hidden_layers=1"
    metrics = run("llama", flags, data="--train_file text.jsonl", start="config_name")
    assert metrics["eval_targets"] == len(DOCUMENTS[0]) - 1  # held out
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert model.config.use_cache and model.config.num_hidden_layers == 1
    widths = []
    model.model.embed_tokens.register_forward_pre_hook(lambda _, args: widths.append(args[0].shape[1]))
    model.generate(torch.tensor([[0, 7, 8]]), min_new_tokens=3, max_new_tokens=3)
    assert widths == [3, 1, 1]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        (
            "run.JSON",
            '{"packing": true, "packing_seq_length": 8, "packing_overflow": "error", "do_eval": true}',
        ),
        ("run.yaml", "packing: true\r\npacking_seq_length: 8\r\ndo_eval: true\r\neval_strategy: no\r\n"),
        ("run.toml", "packing = true\npacking_seq_length = 8\ndo_eval = true\nreport_to = ['none']\n"),
    ],
)
def test_flags_override_a_config_file(run, tmp_path, name, text):
    (tmp_path / name).write_bytes(text.encode("utf-8-sig"))
    kept = sum(len(ids) - 1 for ids in DOCUMENTS if len(ids) <= 8)
    assert run("llama", f"{tmp_path / name} --packing_overflow drop")["eval_targets"] == kept


def test_text_stays_text_and_an_edited_file_is_read_again(run, tmp_path):
    path = tmp_path / "notes.csv"
    for text, targets in (("text\n007\nNA\n", 4), ("text\n007\nw5\nw6 w7\n", 7)):
        path.write_text(text)
        assert run("llama", "--do_eval", data=f"--validation_file {path}")["eval_targets"] == targets


def test_a_tokenizer_that_is_written_in_python_gives_causal_documents(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    (tmp_path / "a.txt").write_text("ab\n")
    arguments = CausalArguments(model_name_or_path="unused", train_file=str(tmp_path / "a.txt"))
    tokenizer = transformers.ByT5Tokenizer()
    rows = run_module.load_rows(arguments, ["train"], tokenizer, 8, True)["train"]
    assert list(rows["input_ids"]) == [[*tokenizer.convert_tokens_to_ids(["a", "b"]), tokenizer.eos_token_id]]


def test_a_csv_column_of_another_name_and_letter_case(run, tmp_path):
    (tmp_path / "notes.csv").write_text("id;Body\n1;w5 w6\n")
    data = f"--validation_file {tmp_path / 'notes.csv'}"
    assert run("llama", "--do_eval --text_column_name body", data=data)["eval_targets"] == 3


@pytest.mark.parametrize("on_hub", [False, True])
def test_a_named_dataset(run, tmp_path, monkeypatch, on_hub):
    texts = datasets.Dataset.from_dict({"body": ["w5 w6", None, "w7"]})
    texts.to_json(tmp_path / "set/validation.jsonl")
    monkeypatch.setattr(datasets, "load_dataset", lambda *args, **kwargs: {"validation": texts})
    data = f"--dataset_name {'owner/name' if on_hub else tmp_path / 'set'}"
    assert run("llama", "--do_eval --packing --text_column_name body", data=data)["eval_targets"] == 5
    assert "Set text_column_name" in run("llama", "--do_eval", data=data)
    assert "no train data" in run("llama", "--do_train --text_column_name body", data=data)


@pytest.mark.parametrize(
    ("text", "message"),
    [('{"text": " "}', "has no text"), ('{"text": 7}', "Record 1"), (r'{"text": "\ud800"}', "surrogate")],
)
def test_a_file_without_usable_text_is_refused(run, tmp_path, text, message):
    (tmp_path / "bad.jsonl").write_text(text)
    assert message in run("llama", "--do_train", data=f"--train_file {tmp_path / 'bad.jsonl'}")


@pytest.mark.parametrize(
    ("model", "flags", "message"),
    [
        ("llama", "--packing --packing_seq_length 32 --max_seq_length 16", "32, above max_seq_length (16)"),
        ("bert", "--packing --packing_seq_length 32 --max_seq_length 16", "32, above max_seq_length (16)"),
        ("roberta", "--packing --packing_seq_length 48", "48, above max_seq_length (46)"),
        ("gpt2", "--max_seq_length 49", "at most 48"),
        ("llama", "--packing --pad_to_max_length", "pad_to_max_length"),
        ("bert", "--packing --pad_to_max_length", "pad_to_max_length"),
        ("mpnet", "--packing --packing_encoder_mode mask", "mpnet model cannot honour"),
        ("bloom", "--packing", "BloomForCausalLM with eager attention"),
        ("llama", "--packing --packing_overflow error --block_size 16", "Document 1 has 30 tokens"),
        ("llama", "--packing --packing_strategy ffd", "packing_strategy"),
        ("llama", "--packin", "--packin"),
        ("llama", "--text_column_name body", "Record 1 of text.jsonl"),
        ("llama", "--attn_implementation fast", "Cannot load the model llama"),
        ("llama", "missing.json", "Cannot read the config file missing.json"),
    ],
)
def test_refusals_come_before_the_first_step(run, model, flags, message, monkeypatch):
    monkeypatch.setattr(trainer.TargetWeightedTrainer, "train", None)
    assert message in run(model, f"{flags} --do_train")


def test_a_library_that_drops_the_boundaries_is_refused(run, monkeypatch):
    monkeypatch.setattr(run_module, "isolate", lambda model: SimpleNamespace(whole_model_per_segment=False))
    monkeypatch.setattr("transformers.masking_utils.find_packed_sequence_indices", lambda positions: None)
    assert f"transformers {transformers.__version__} does not keep" in run("llama", "--packing --do_train")


def test_an_attention_that_drops_the_mask_is_refused(run, monkeypatch):
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

    sdpa = ALL_ATTENTION_FUNCTIONS["sdpa"]
    monkeypatch.setitem(
        ALL_ATTENTION_FUNCTIONS._global_mapping,
        "sdpa",
        lambda m, q, k, v, mask, **kw: sdpa(m, q, k, v, None, **kw),
    )
    assert "with sdpa attention" in run("bert", "--packing --do_train")


# A thread of gloo's that outlives the script aborts the process now and then, on a busy machine.
WITHOUT_LEFT_THREADS = """
import datasets, pathlib, runpy, sys
datasets.config.HF_DATASETS_CACHE = sys.argv.pop(1)
try:
    runpy.run_path(sys.argv.pop(1), run_name="__main__")
finally:
    assert not any("gloo" in name.read_text() for name in pathlib.Path("/proc/self/task").glob("*/comm"))
"""


def test_the_script_on_two_ranks_counts_every_target_once(folder, tmp_path, python):
    flags = (
        "--model_name_or_path llama --train_file text.jsonl --validation_file text.jsonl --packing --use_cpu "
        "--do_train --do_eval --max_steps 1 --learning_rate 0 --packing_seq_length 40 "
        "--per_device_train_batch_size 1 --gradient_accumulation_steps 2 --per_device_eval_batch_size 3 "
        "--logging_steps 1"  # or train_loss is only the first rank's share
    )
    script = ["--no-python", python, "-c", WITHOUT_LEFT_THREADS, tmp_path / "cache", SCRIPTS / "run_clm.py"]
    command = [*launcher(python), *script, *flags.split(), "--output_dir", tmp_path]
    subprocess.run(command, cwd=folder, check=True, timeout=300)
    metrics = json.loads((tmp_path / "all_results.json").read_text())
    expected = loss_alone(tiny_model("llama"))
    assert metrics["eval_targets"] == TARGETS
    assert (metrics["train_loss"], metrics["eval_loss"]) == pytest.approx((expected, expected), abs=1e-4)


@pytest.mark.parametrize(
    ("script", "flag"),
    [("run_clm.py", "--packing_mask_document_starts"), ("run_mlm.py", "--packing_encoder_mode")],
)
def test_each_script_has_its_own_flags(script, flag, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [script, "--help"])
    with pytest.raises(SystemExit):
        runpy.run_path(str(SCRIPTS / script), run_name="__main__")
    assert flag in capsys.readouterr().out


def test_gpus_whose_driver_is_too_old_are_refused_unless_the_cpu_is_asked_for(run, monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 8)
    assert (
        main(CausalArguments, ["--model_name_or_path", "llama", "--train_file", "text.jsonl", "--do_train"])
        == 1
    )
    assert "driver" in capsys.readouterr().err
    assert run("llama", "--do_eval")["eval_targets"] == TARGETS


@pytest.mark.parametrize("content", [{"text": "w5 w6"}, {"input_ids": [5, 6, 7]}])
def test_a_weight_of_0_is_honoured_and_others_are_refused(run, tmp_path, content):
    def evaluate(weight, flags=""):
        file = tmp_path / "weighted.jsonl"
        file.write_text(json.dumps(content) + "\n" + json.dumps(content | {"weight": weight}) + "\n")
        return run("llama", f"--do_eval {flags}", f"--validation_file {file}")

    assert "Record 2 of" in (error := evaluate(0.5)) and "weight" in error
    assert 2 * evaluate(0)["eval_targets"] == evaluate(0.5, "--ignore_columns weight")["eval_targets"]
