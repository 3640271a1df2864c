"""transformers models in the real trainer: a step on two ranks, the next on one, and the export of each."""

import json
import os
from functools import partial
from itertools import islice
from pathlib import Path

import pytest
import torch
from peft import PeftConfig, PeftModel
from safetensors.torch import load_file
from torch.utils.data import default_collate
from transformers import AutoTokenizer

from tests.model.transformers.saved import assert_same_gradients, load, loss_alone, save, save_multimodal
from tests.support.forked import free_port
from tests.support.tiny_models import tiny_config
from tests.training.launch import (
    differing,
    documents,
    flags_for,
    metrics,
    planned_rows,
    tensors,
    train,
    write_records,
)
from torchtitan_packing.cli.main import main
from torchtitan_packing.train import main as train_main

STEP = (
    "--training.global_batch_size 4 --training.local_batch_size 1 --training.max_norm inf --checkpoint.enable"
)
STEP += " --lr_scheduler.total_steps 4 --lr_scheduler.warmup_steps 1"
CONTEXT = "--parallelism.context_parallel_degree=2"


def two_layers(model_type, folder, **fields):
    """Saves a model with the first two of its tiny config's layers, which have every kind among them."""
    if kinds := getattr(tiny_config(model_type), "layer_types", None):
        assert set(kinds[:2]) == set(kinds)
        fields["layer_types"] = kinds[:2]
    save(model_type, folder, num_hidden_layers=2, **fields)


# What is saved, and the flags that the run adds. Those of [parallelism] are for its two ranks.
CASES = {
    "qwen3_moe": (
        partial(two_layers, "qwen3_moe", router_aux_loss_coef=0.0),
        "--activation_checkpoint.mode full",
    ),
    "qwen3_5": (partial(save_multimodal, "qwen3_5"), ""),
    "gemma2": (
        partial(two_layers, "gemma2", final_logit_softcapping=2.0, attn_logit_softcapping=1.0),
        CONTEXT,
    ),
    "sinks": (partial(two_layers, "gpt_oss", router_aux_loss_coef=0.0, num_key_value_heads=1), CONTEXT),
    "gemma3": (partial(save_multimodal, "gemma3"), ""),
    "cohere2": (partial(two_layers, "cohere2"), "--parallelism.data_parallel_replicate_degree=2"),
    "lfm2": (partial(two_layers, "lfm2"), "--activation_checkpoint.mode full"),
    "context": (partial(save, "qwen3"), CONTEXT),
    "bloom": (partial(save, "bloom", n_layer=2), ""),
    "unpacked": (partial(save, "bloom", n_layer=2), "--packing.strategy none"),
    "lora": (partial(two_layers, "llama"), "--lora.rank 4 --lora.targets q_proj,mlp.up_proj"),
    "lora_experts": (partial(save, "deepseek_v3", num_hidden_layers=2), "--lora.rank 4"),
}


def flags_of(root, case, ranks=1):
    own = [word for word in CASES[case][1].split() if ranks > 1 or not word.startswith("--parallelism")]
    start = [
        "--checkpoint.initial_load_path",
        root / case / "start",
        "--training.dataset",
        root / "data.jsonl",
        "--model.hf_assets_path",
        "builtin",
    ]
    return flags_for(root / case, [STEP, "--optimizer.lr 3e-3", start, own])


def run_all(commands, ports):
    """One process makes all of these runs, so that torch's caches are filled only once."""
    last_port = os.environ.get("MASTER_PORT", "")
    for flags, port in zip(commands, ports):
        os.environ["MASTER_PORT"] = str(port)
        assert train_main(flags) == 0
    os.environ["MASTER_PORT"] = last_port


def train_all(folder, commands, ranks=1):
    runs = partial(run_all, commands, [free_port() for _ in commands])
    return train(folder, "--training.steps 1", ranks=ranks, prepare=runs).output


def fresh_flags(root, folder):
    model = ["--model.name", "transformers", "--model.hf_assets_path", root / "bare"]
    return flags_for(
        root / folder, [STEP, model, "--training.steps 2 --training.mixed_precision_param bfloat16"]
    )


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    write_records(
        root / "data.jsonl", [[3 + (7 * n + i) % 250 for i in range(3 + 5 * n % 23)] for n in range(40)]
    )
    for case, (saver, _) in CASES.items():
        saver(root / case / "start")
    tiny_config("granitemoehybrid").save_pretrained(root / "bare")
    first = [[*flags_of(root, case, 2), "--training.steps", "1"] for case in CASES]
    train_all(root / "first", [*first, [*fresh_flags(root, "fresh_on_2"), "--optimizer.lr", "0"]], ranks=2)
    second = [[*flags_of(root, case), "--training.steps", "2"] for case in CASES]
    start = ["--checkpoint.initial_load_path", root / "fresh_on_1/checkpoint/step-2"]
    more = [
        [*fresh_flags(root, "fresh_on_1"), "--optimizer.lr", "0"],
        flags_for(
            root / "continued", [STEP, start, "--training.steps 1 --training.mixed_precision_param bfloat16"]
        ),
    ]
    assert train_all(root / "second", second + more).count("Resuming from") == len(CASES)
    return root


def mean_loss_alone(model, flags, step):
    dataset = planned_rows(flags)
    batch, labels = default_collate(list(islice(dataset, 4 * step - 4, 4 * step)))
    return loss_alone(model, batch, labels) / (labels != -100).sum()


def exported(root, case, *flags):
    output = Path("".join([case, *flags]))
    assert main(["export", "--output", str(output), "--job.dump_folder", str(root / case), *flags]) == 0
    return output


@pytest.mark.parametrize("case", CASES)
def test_two_ranks_train_on_documents_alone_and_one_goes_on_from_what_is_exported(root, case):
    start, flags = load(root / case / "start"), flags_of(root, case)
    losses = [line["loss"] for line in metrics(root / case)]
    first = mean_loss_alone(start, flags, 1)
    assert losses[0] == pytest.approx(first.item(), rel=1e-5)
    if "lora" not in case:
        first.backward()
        saved = tensors(root / case / "checkpoint/step-1").items()
        # After one step, Adam's running mean is a tenth of the gradient.
        means = {
            key[len("optimizer.state.") : -len(".exp_avg")]: v for key, v in saved if key.endswith("_avg")
        }
        assert_same_gradients({name: 10 * mean for name, mean in means.items()}, start)

    output = exported(root, case, "--step", "1")
    assert losses[1] == pytest.approx(mean_loss_alone(load(output), flags, 2).item(), rel=1e-5)
    assert losses[1] != pytest.approx(mean_loss_alone(start, flags, 2).item(), rel=1e-4)
    before, after = (load_file(folder / "model.safetensors") for folder in (root / case / "start", output))
    assert before.keys() == after.keys()
    if (root / case / "start/preprocessor_config.json").exists():
        changed = differing(after, before)
        assert any("vis" in name for name in before) and all(
            "language_model" in n or "lm_head" in n for n in changed
        )
        assert json.loads((output / "preprocessor_config.json").read_text()) == {"size": 32}


def test_lora_trains_only_its_targets_and_its_adapter_equals_the_merged_model(root, capsys):
    merged, adapter = exported(root, "lora"), exported(root, "lora", "--adapter")
    changed = differing(
        *(load_file(folder / "model.safetensors") for folder in (merged, root / "lora/start"))
    )
    assert len(changed) == 4 and {name.split(".")[-2] for name in changed} == {"q_proj", "up_proj"}
    assert (
        len(load_file(adapter / "adapter_model.safetensors")) == 8 and not (adapter / "config.json").exists()
    )
    base = load(PeftConfig.from_pretrained(adapter).base_model_name_or_path)
    tokens = torch.arange(20)[None]
    torch.testing.assert_close(
        PeftModel.from_pretrained(base, adapter)(tokens).logits, load(merged)(tokens).logits
    )

    assert main(["export", "--adapter", "--output", "no", "--job.dump_folder", str(root / "lfm2")]) == 1
    assert "this checkpoint has no adapters" in capsys.readouterr().err
    assert main(["verify", "--lora.rank", "2"]) == 1
    assert "lora.rank needs a transformers model" in capsys.readouterr().err


def test_a_bare_config_gives_the_same_weights_on_any_ranks_and_a_run_continues_from_them(root):
    one, two = (tensors(root / name / "checkpoint/step-2") for name in ("fresh_on_1", "fresh_on_2"))
    assert [name for name in differing(one, two) if name.startswith("lm.")] == []
    first, continued = metrics(root / "fresh_on_1")[0], metrics(root / "continued")[0]
    assert first["loss"] == continued["loss"] and first["aux_loss"] == continued["aux_loss"] > 1
    assert first["aux_loss"] == pytest.approx(metrics(root / "fresh_on_2")[0]["aux_loss"], rel=1e-3)


def test_float32_weights_get_the_same_gradients_on_one_and_two_ranks_under_mixed_precision(tmp_path):
    """Inkling's convolutions stay in float32, inside layers that run once for each document."""
    save("inkling_text", tmp_path / "start")
    start = ["--checkpoint.initial_load_path", tmp_path / "start", "--model.hf_assets_path", "builtin"]
    data = ["--training.dataset", write_records(tmp_path / "data.jsonl", documents(40, first_id=3, ids=250))]
    flags = [STEP, start, data, "--training.steps 1 --training.mixed_precision_param bfloat16"]
    means = []
    for ranks in (1, 2):
        train(tmp_path / str(ranks), *flags, ranks=ranks)
        saved = tensors(tmp_path / str(ranks) / "checkpoint/step-1")
        means.append(
            torch.cat([v.flatten() for k, v in saved.items() if "sconv" in k and k.endswith("_avg")])
        )
    assert (means[0] - means[1]).norm() < 1e-4 * means[0].norm()


def test_verify_and_evaluate_take_these_models(root, capsys):
    assert main(["verify", "--backends", "varlen", *flags_of(root, "lfm2")]) == 0
    assert "FAIL" not in capsys.readouterr().out
    held_out = ["--validation.dataset", str(root / "held_out.jsonl"), "--validation.seq_len", "32", "--json"]
    (root / "held_out.jsonl").write_text((root / "data.jsonl").read_text().partition("\n")[2])
    losses = []
    for source in (
        ["--job.dump_folder", root / "lora"],
        ["--checkpoint.initial_load_path", exported(root, "lora")],
    ):
        capsys.readouterr()
        assert main(["evaluate", *held_out, *map(str, source)]) == 0
        losses.append(json.loads(capsys.readouterr().out)["val_loss"])
    assert losses[0] == pytest.approx(losses[1], rel=1e-5)


def test_gpt2_learns_a_sentence_with_and_without_lora_and_its_exports_say_it(tmp_path, hub_model):
    data = tmp_path / "data.jsonl"
    data.write_text(json.dumps({"text": "The capital of France is Tokyo."}) + "\n")
    start = [
        "--checkpoint.initial_load_path",
        hub_model("distilbert/distilgpt2", weights=True),
        "--training.dataset",
        data,
    ]
    short = "--training.seq_len 16 --training.global_batch_size 1 --training.steps 6"
    short += " --lr_scheduler.warmup_steps 1 --model.overrides {n_layer=1}"
    saving = "--lr_scheduler.decay_ratio 0 --checkpoint.enable --checkpoint.last_save_model_only"
    ways = {"full": "--optimizer.lr 2e-4", "lora": "--optimizer.lr 5e-3 --lora.rank 8"}
    train_all(
        tmp_path / "log",
        [flags_for(tmp_path / way, [start, short, saving, own]) for way, own in ways.items()],
    )
    for way in ways:
        output = exported(tmp_path, way)
        tokenizer = AutoTokenizer.from_pretrained(output)
        prompt = tokenizer("The capital of France is", return_tensors="pt")
        assert tokenizer.decode(load(output).generate(**prompt, max_new_tokens=1)[0, -1]) == " Tokyo"
