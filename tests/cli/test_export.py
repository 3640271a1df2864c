import json
import logging
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from tests.cli.commands import export
from tests.training.launch import train, write_records
from torchtitan_packing.errors import UserError
from torchtitan_packing.model.decoder.spec import DecoderSpec
from torchtitan_packing.training.checkpoint.folder import read_state

transformers = pytest.importorskip("transformers")
TOKENS = torch.arange(5, 25)[None]


def wholly_in_float64(llama):
    """Its norms and RoPE compute in float32 whatever the dtype, and 30 layers blow that rounding up to 1e-3."""

    def exact_norm(norm, inputs, output):
        return torch.rms_norm(inputs[0], norm.weight.shape, norm.weight, norm.variance_epsilon)

    def exact_rotation(rope, inputs, output):
        angles = (torch.arange(TOKENS.shape[1])[None, :, None] * rope.inv_freq).repeat(1, 1, 2)
        return angles.cos(), angles.sin()

    for name, module in llama.double().named_modules():
        if name.endswith("norm"):
            module.register_forward_hook(exact_norm)
    llama.model.rotary_emb.register_forward_hook(exact_rotation)
    return llama


@torch.no_grad()
def logit_error(run, step, exported):
    ours = DecoderSpec.from_description(read_state(run.folder / f"checkpoint/step-{step}").model).build()
    saved = run.tensors(step)
    ours.load_state_dict(
        {name: saved.get(name, saved["tok_embeddings.weight"]) for name in ours.state_dict()}
    )
    ours.double()
    ours.rope.frequencies = ours.rope.frequencies.double()
    theirs = wholly_in_float64(transformers.AutoModelForCausalLM.from_pretrained(exported))
    return (ours(TOKENS) - theirs(TOKENS).logits).abs().max()


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    flags = "--checkpoint.enable --checkpoint.interval 3 --model.n_layers 1 --model.enable_weight_tying"
    flags += " --data.chat_template {{messages}}"
    return train(tmp_path_factory.mktemp("run"), flags, ranks=2)


@pytest.mark.parametrize(("option", "step", "other"), [([], 6, 3), (["--step", "3"], 3, 6)])
def test_any_step_gives_its_logits_in_transformers(tmp_path, run, option, step, other):
    assert export(["--output", str(tmp_path / "hf"), *option, "--job.dump_folder", str(run.folder)]) == 0
    assert logit_error(run, step, tmp_path / "hf") < 1e-4 < logit_error(run, other, tmp_path / "hf")
    assert json.loads((tmp_path / "hf/config.json").read_text())["max_position_embeddings"] == 32
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "hf").chat_template == "{{messages}}"


def test_an_average_is_the_mean_of_the_checkpoints(tmp_path, run):
    exports = {}
    for option in "--step=3", "--step=6", "--average=6, 3,3":
        export(["--output", str(tmp_path / option), option, "--job.dump_folder", str(run.folder)])
        exports[option] = load_file(tmp_path / option / "model.safetensors")
    early, late, mean = exports.values()
    torch.testing.assert_close(
        mean, {name: (early[name] + late[name]) / 2 for name in late}, rtol=0, atol=1e-7
    )
    assert not any(mean[name].equal(late[name]) for name in late)
    with pytest.raises(UserError, match="no checkpoint step-4"):
        export(["--output", "hf", "--average", "4,6", "--job.dump_folder", str(run.folder)])


def test_transformers_loads_it_with_no_warning(tmp_path, run, caplog, monkeypatch):
    export(["--output", str(tmp_path / "hf"), "--job.dump_folder", str(run.folder)])
    monkeypatch.setattr(logging.getLogger("transformers"), "propagate", True)
    caplog.clear()
    transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "hf")
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "hf")("a").input_ids[0] == 0
    assert not caplog.text


def test_mistakes_are_named(tmp_path, run):
    output = ["--output", str(tmp_path / "hf"), "--job.dump_folder"]
    with pytest.raises(UserError, match="holds no checkpoint"):
        export([*output, str(tmp_path)])
    with pytest.raises(UserError, match="no checkpoint step-4. The steps that are saved: 3, 6"):
        export([*output, str(run.folder), "--step", "4"])
    with pytest.raises(UserError, match="trained with the tokenizer builtin"):
        export([*output, str(run.folder), "--model.eos_token", "a"])


@pytest.mark.parametrize(
    "flag", ["--checkpoint.initial_load_path", "--checkpoint.initial_load_in_hf --model.hf_assets_path"]
)
def test_the_trainer_starts_from_a_transformers_folder(tmp_path, run, flag):
    export(["--output", str(tmp_path / "hf"), "--job.dump_folder", str(run.folder)])
    data = write_records(tmp_path / "data.jsonl", TOKENS.tolist())
    flags = (
        f"{flag} {tmp_path}/hf --training.dataset {data} --training.epochs 1 --training.local_batch_size 1"
    )
    tuned = train(tmp_path, flags, ranks=2)
    expected = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "hf")(TOKENS, labels=TOKENS).loss
    assert tuned.column("loss") == pytest.approx([expected.item()], abs=1e-4)


def test_smollm2_trains_and_is_exported(tmp_path, hub_model):
    folder = hub_model("HuggingFaceTB/SmolLM2-135M", weights=True)
    flags = f"""--checkpoint.initial_load_path {folder} --checkpoint.enable --checkpoint.last_save_model_only
        --training.steps 2 --training.seq_len 128 --training.global_batch_size 2 --optimizer.lr 1e-4"""
    run = train(tmp_path, flags, "--model.n_layers 2")
    export(["--output", "hf", "--job.dump_folder", str(tmp_path), "--checkpoint.export_dtype", "float32"])
    assert logit_error(run, 2, "hf") < 1e-8
    base, tuned = (load_file(Path(own, "model.safetensors"))["model.norm.weight"] for own in (folder, "hf"))
    assert 1e-5 < (tuned - base).abs().max() < 1e-3
    assert json.loads((Path("hf/config.json")).read_text())["max_position_embeddings"] == 8192
    assert len(transformers.AutoTokenizer.from_pretrained("hf")) == 49152
