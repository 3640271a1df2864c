"""Two experts on three ranks, whose stacks are cut by rows and by columns, against one rank."""

from pathlib import Path

import torch

from tests.training.launch import flags_for, metrics, tensors
from tests.training.releases import attempt, export, release, texts, weights  # noqa: F401
from tests.training.test_any_model import train_all
from torchtitan_packing.training.checkpoint.folder import read_metadata

JOB = """--training.dataset {root}/data.jsonl --training.global_batch_size 3 --training.local_batch_size 1
    --training.max_norm 0.1 --lr_scheduler.total_steps 4 --lr_scheduler.warmup_steps 1 --optimizer.lr 1e-3
    --optimizer.eps 1e-4 --checkpoint.enable --checkpoint.interval 1"""
PRETRAINED = "--checkpoint.initial_load_path {root}/base --optimizer.name Muon"
FRESH = "--model.name transformers --model.hf_assets_path {root}/base"
STACK = "lm.model.layers.0.mlp.experts.{}_proj"


def job(folder, start, steps, more=""):
    flags = f"{JOB} {start} --training.steps {steps} {more}"
    return flags_for(Path(folder).resolve(), [flags.format(root=Path.cwd())])


def saved(folder, step):
    found = tensors(Path(folder, f"checkpoint/step-{step}"))
    return {name: tensor for name, tensor in found.items() if name.startswith(("lm.", "optimizer."))}


def test_a_run_equals_that_of_one_rank_and_resumes_on_any_number():
    release("mixtral", num_local_experts=2, num_experts_per_tok=2, num_hidden_layers=1)
    for flags in (job("one", PRETRAINED, 2), job("grows", PRETRAINED, 1), job("fresh_on_1", FRESH, 1)):
        assert attempt(flags, start=None) == 0
    weights_only = "--checkpoint.last_save_model_only --checkpoint.export_dtype bfloat16"
    on_three = [
        job("run", PRETRAINED, 1),
        job("grows", PRETRAINED, 2, weights_only),
        job("fresh_on_3", FRESH, 1),
    ]
    train_all(Path("log").resolve(), on_three, ranks=3)
    assert attempt(job("run", PRETRAINED, 2), start=None) == 0

    entries = read_metadata(Path("run/checkpoint/step-1")).state_dict_metadata
    for name, shard in [("gate_up", (2, 32, 32)), ("down", (2, 32, 16))]:
        assert [chunk.sizes for chunk in entries[STACK.format(name)].chunks] == [shard] * 3
    for key in ("loss", "grad_norm"):
        one, *others = ([line[key] for line in metrics(Path(run))] for run in ("one", "run", "grows"))
        torch.testing.assert_close(others, [one, one], atol=0, rtol=1e-4)
    expected = saved("one", 2)
    torch.testing.assert_close(saved("run", 2), expected, atol=2e-5, rtol=0)
    torch.testing.assert_close(saved("fresh_on_3", 1), saved("fresh_on_1", 1), atol=2e-5, rtol=0)
    for name, rounded in saved("grows", 2).items():
        torch.testing.assert_close(rounded.float(), expected[name], atol=2e-5, rtol=2**-7)
    exported = weights(export())["model.layers.0.block_sparse_moe.experts.1.w2.weight"]
    torch.testing.assert_close(exported, expected[STACK.format("down")][1], atol=2e-5, rtol=0)
