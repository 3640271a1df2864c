"""An export in 16 bits computes what the run scored."""

import json
import shutil
from pathlib import Path

import pytest
import torch

from tests.training.launch import tensors
from tests.training.releases import edit_weights, export, release, texts, train, weights  # noqa: F401
from torchtitan_packing.cli.main import main
from torchtitan_packing.model.rounding import rounded

SMALL_UPDATES = "--training.steps 8 --lr_scheduler.warmup_steps 0"


def loss_of(model, capsys):
    capsys.readouterr()
    flags = f"--checkpoint.initial_load_path {model} --validation.dataset data.jsonl --validation.seq_len 48"
    assert main(["evaluate", "--json", *flags.split()]) == 0
    return json.loads(capsys.readouterr().out)["val_loss"]


def kept_share(found, exact):
    """The part of the update from the base model to `exact` that `found` has, measured along that update."""
    base = weights("base")
    updates = {name: exact[name] - base[name].float() for name in base}
    along = sum((updates[name] * (found[name].float() - base[name].float())).sum() for name in base)
    return along / sum(update.square().sum() for update in updates.values())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("value", [1.0003, -1.0003, 0.99995, 2.1e-4, 1000.3])
def test_the_mean_of_rounded_values_is_the_value(dtype, value):
    results = rounded(torch.full((50_000,), value), dtype, torch.float32)
    below, above = results.unique().tolist()
    assert below < value < above
    assert results.double().mean().item() == pytest.approx(value, abs=0.01 * (above - below))
    assert torch.nextafter(torch.tensor(below, dtype=dtype), torch.tensor(above, dtype=dtype)) == above


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_every_value_of_the_narrow_type_keeps_its_bits(dtype):
    values = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype)
    values = values[~values.isnan()]
    assert rounded(values.float(), dtype, None).view(torch.int16).equal(values.view(torch.int16))
    assert (
        rounded(torch.full((9,), 2**31 - 1, dtype=torch.int32).view(torch.float32), dtype, None).isnan().all()
    )


@pytest.mark.parametrize(
    ("model_type", "flags"),
    [
        ("llama", "--optimizer.lr 3e-5"),
        ("qwen2", "--optimizer.lr 3e-5"),
        ("llama", "--optimizer.lr 1e-4 --lora.rank 4"),
        ("llama", "--optimizer.lr 1e-4 --lora.rank 4 --training.mixed_precision_param bfloat16"),
    ],
)
def test_updates_below_half_a_step_of_bfloat16_reach_the_export(model_type, flags):
    release(model_type, torch.bfloat16)
    train(SMALL_UPDATES, flags)
    default = weights(export())
    exact = weights(export("--checkpoint.export_dtype", "float32", output="exact"))
    assert {value.dtype for value in default.values()} == {torch.bfloat16}
    assert kept_share(default, exact) == pytest.approx(1, abs=0.1)
    assert kept_share({name: value.bfloat16() for name, value in exact.items()}, exact) < 0.8
    again = Path(export(output="again"), "model.safetensors")
    assert again.read_bytes() == Path("out/model.safetensors").read_bytes()


def test_the_export_scores_what_the_run_learnt(capsys):
    release("llama", torch.bfloat16, hidden_size=64)
    train(SMALL_UPDATES, "--optimizer.lr 3e-5")
    before = loss_of("base", capsys)
    trained = loss_of("run/checkpoint/step-8", capsys)
    assert (before - loss_of(export(), capsys)) / (before - trained) == pytest.approx(1, abs=0.2)


def test_a_run_that_computed_in_bfloat16_exports_the_weights_that_it_computed_with():
    release("qwen2", torch.bfloat16)
    train(SMALL_UPDATES, "--training.mixed_precision_param bfloat16 --checkpoint.interval 4")
    trained = tensors(Path("run/checkpoint/step-8"))
    exported = weights(export("--training.mixed_precision_param", "auto"))  # The checkpoint knows.
    assert all(value.equal(trained[f"lm.{name}"].bfloat16()) for name, value in exported.items())

    # No run has computed with a mean.
    mean = weights(export("--average", "4,8", "--checkpoint.export_dtype", "float32", output="mean"))
    halved = weights(export("--average", "4,8", output="halved"))
    assert not halved["lm_head.weight"].equal(mean["lm_head.weight"].bfloat16())


def test_a_tied_matrix_that_is_stored_twice_is_rounded_alike():
    release("llama", torch.bfloat16, tie_word_embeddings=True)
    edit_weights({"lm_head.weight": weights("base")["model.embed_tokens.weight"]})
    train(SMALL_UPDATES)
    exported = weights(export())
    assert exported["lm_head.weight"].equal(exported["model.embed_tokens.weight"])
    assert not exported["lm_head.weight"].equal(weights("base")["lm_head.weight"])


def test_a_weights_only_checkpoint_in_bfloat16_keeps_the_updates_too():
    release("llama", torch.bfloat16)
    train(SMALL_UPDATES, "--optimizer.lr 3e-5")
    exact = weights(export("--checkpoint.export_dtype", "float32", output="exact"))
    shutil.rmtree("run")
    train(
        SMALL_UPDATES,
        "--optimizer.lr 3e-5 --checkpoint.last_save_model_only --checkpoint.export_dtype bfloat16",
    )
    assert kept_share(weights(export()), exact) == pytest.approx(1, abs=0.1)
