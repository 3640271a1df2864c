"""A checkpoint holds its model and tokenizer, so a run does not need the folder that it began with."""

import json
import shutil
from pathlib import Path

import pytest

from tests.model.transformers.saved import save
from tests.training.launch import flags_for, metrics
from torchtitan_packing.cli.main import main
from torchtitan_packing.data.documents.tokenizer import HuggingFaceTokenizer
from torchtitan_packing.train import main as train_main
from torchtitan_packing.training.checkpoint import folder as files
from torchtitan_packing.training.distributed.stopping import StopRequest

TEMPLATE = "{% for m in messages %}{{ m.role }} says {{ m.content }}{{ eos_token }}{% endfor %}"
RUN = "--checkpoint.enable --checkpoint.keep_latest_k 1 --lr_scheduler.total_steps 2"
RUN += " --training.dataset data.jsonl"


@pytest.fixture(autouse=True)
def chat_data(empty_working_folder, monkeypatch):
    monkeypatch.setattr(StopRequest, "listen", lambda _: None)
    turns = [{"role": "user", "content": "<new> word"}, {"role": "assistant", "content": "an answer"}]
    Path("data.jsonl").write_text(json.dumps({"messages": turns}) + "\n")


def save_base(folder, model_type="llama", token="<new>"):
    """A model whose tokenizer and chat template differ from the built-in ones."""
    save(model_type, folder, vocab_size=864, num_hidden_layers=1)
    shutil.copytree(HuggingFaceTokenizer("builtin").folder, folder, dirs_exist_ok=True)
    settings = json.loads(Path(folder, "tokenizer_config.json").read_text())
    settings["added_tokens_decoder"] = {"846": {"content": token}}
    Path(folder, "tokenizer_config.json").write_text(json.dumps(settings))
    Path(folder, "chat_template.jinja").write_text(TEMPLATE)


def train(steps, *flags):
    return train_main(flags_for("run", [RUN, f"--training.steps {steps}", *flags]))


@pytest.mark.parametrize(
    ("model_type", "flags"),
    [
        ("llama", "--checkpoint.initial_load_path models/base --model.flavor 8B"),
        ("llama", "--checkpoint.initial_load_in_hf --model.hf_assets_path models/base"),
        ("llama", "--checkpoint.initial_load_path models/base --lora.rank 2"),
        ("gpt2", "--checkpoint.initial_load_path models/base"),
        ("gpt2", "--model.name transformers --model.hf_assets_path models/base"),
    ],
)
def test_a_run_goes_on_after_its_base_model_is_deleted(model_type, flags):
    save_base("models/base", model_type)
    assert train(2, flags, "--job.dump_folder unbroken") == train(1, flags) == 0
    shutil.rmtree("models")  # The path now looks like a hub id.
    assert train(2, flags) == 0
    assert [line["loss"] for line in metrics(Path("run"))] == [
        line["loss"] for line in metrics(Path("unbroken"))
    ]
    ours, unbroken = (files.read_state(Path(run, "checkpoint/step-2")) for run in ("run", "unbroken"))
    assert ours == unbroken and list(files.checkpoints(Path("run/checkpoint"))) == [2]

    same_flags = flags_for(
        "run", [RUN, flags, "--validation.dataset builtin_validation --validation.steps 1"]
    )
    for command in ("export --output hf", "evaluate", "inspect"):
        assert main([*command.split(), *same_flags]) == 0
    exported = HuggingFaceTokenizer("hf")
    assert exported.encode("<new>") == [846] and exported.chat_template == TEMPLATE


def test_a_config_that_names_another_model_or_tokenizer_is_told_so(capsys):
    save_base("base")
    save_base("other", "gpt2")
    save_base("renamed", token="<old>")
    assert train(1, "--checkpoint.initial_load_path base") == 0
    for flags, message in [
        ("--checkpoint.initial_load_path other", "began with base, not with other"),
        ("--model.flavor tiny --model.vocab_size 864", "holds another model"),
        ("--model.hf_assets_path renamed", "tokenizer"),
    ]:
        assert train(2, flags) == 1
        assert message in capsys.readouterr().err
    assert train(2) == 0
