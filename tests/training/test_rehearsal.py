"""The largest micro-batch runs before step 1."""

import json
from pathlib import Path

import pytest
import torch

from tests.training.launch import differing, metrics, tensors
from tests.training.plan.jobs import SHORT_ROWS, refusal, train
from tests.training.releases import GLM, SIZES
from torchtitan_packing.model.decoder.model import Decoder
from torchtitan_packing.training import job

STEPS = "--training.steps 4 --training.global_batch_size 4 --checkpoint.enable"
LONGER = "--training.stages [{start_step=3,seq_len=128,local_batch_size=1}]"


@pytest.fixture(autouse=True)
def in_this_process(monkeypatch):
    monkeypatch.setattr("signal.signal", lambda *_: None)
    yield
    if torch.distributed.is_initialized():  # A rank that fails alone does not wait for the others.
        torch.distributed.destroy_process_group()


def with_memory_for(monkeypatch, tokens):
    """Returns the shapes of the batches that have gradients. Larger ones than `tokens` run out of memory."""
    forward, shapes = Decoder.forward, []

    def limited(self, tokens_BT, *args, **kwargs):
        if torch.is_grad_enabled():
            shapes.append(tuple(tokens_BT.shape))
            if tokens_BT.numel() > tokens:
                raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 1 GiB.")
        return forward(self, tokens_BT, *args, **kwargs)

    monkeypatch.setattr(Decoder, "forward", limited)
    return shapes


def test_a_later_stage_that_does_not_fit_ends_the_run_before_step_1(monkeypatch):
    with_memory_for(monkeypatch, 64)
    message = refusal(SHORT_ROWS, STEPS, LONGER, "--training.local_batch_size 2")
    assert "ran out of memory" in message and "training.seq_len below 128" in message
    assert metrics(Path("outputs")) == []


def test_both_the_fullest_micro_batch_and_the_longest_row_are_tried(monkeypatch):
    shapes = with_memory_for(monkeypatch, 999)
    stages = "[{start_step=2,seq_len=64,local_batch_size=4},{start_step=3,seq_len=128,local_batch_size=1}]"
    assert train(SHORT_ROWS, STEPS, f"--training.local_batch_size 2 --training.stages {stages}") == 0
    assert shapes[:3] == [(4, 64), (1, 128), (2, 32)]


def test_a_stage_with_trees_also_tries_a_row_with_branches(monkeypatch):
    get_masks = Decoder.get_attention_masks

    def limited(self, seq_lens, shared_lens=None):
        if shared_lens is not None and int(seq_lens.sum()) == 128 and torch.is_grad_enabled():
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 1 GiB.")
        return get_masks(self, seq_lens, shared_lens=shared_lens)

    monkeypatch.setattr(Decoder, "get_attention_masks", limited)
    message = refusal(
        SHORT_ROWS, STEPS, LONGER, "--training.local_batch_size 2 --packing.share_prefixes tree"
    )
    assert "ran out of memory" in message and metrics(Path("outputs")) == []


def test_the_run_is_the_same_without_it(monkeypatch):
    """This model has dropout and a balancing bias."""
    fields = {"model_type": "glm4_moe", "attention_dropout": 0.1} | SIZES | GLM | {"vocab_size": 900}
    Path("config.json").write_text(json.dumps(fields))
    flags = f"""--model.name transformers --model.hf_assets_path config.json --debug.seed 0 {STEPS} {LONGER}
        --training.seq_len 32 --training.local_batch_size 2 --metrics.log_freq 1"""
    assert train(flags, "--job.dump_folder with") == 0
    assert "A micro-batch of 1 x 128 tokens fits" in Path("with/train.log").read_text()
    monkeypatch.setattr(job, "rehearse", lambda *_: None)
    assert train(flags, "--job.dump_folder without") == 0
    assert differing(*(tensors(Path(run, "checkpoint/step-4")) for run in ("with", "without"))) == []


def test_a_buffer_that_the_model_replaces_keeps_its_value(monkeypatch):
    build, forward = Decoder.__init__, Decoder.forward

    def with_counter(self, *args, **kwargs):
        build(self, *args, **kwargs)
        self.register_buffer("calls", torch.zeros(1))

    def counting(self, *args, **kwargs):
        self.calls = self.calls + 1 if torch.is_grad_enabled() else torch.zeros(1)
        return forward(self, *args, **kwargs)

    monkeypatch.setattr(Decoder, "__init__", with_counter)
    monkeypatch.setattr(Decoder, "forward", counting)
    assert train(SHORT_ROWS, STEPS, LONGER, "--training.local_batch_size 4") == 0
    assert tensors(Path("outputs/checkpoint/step-4"))["calls"] == 1 + 1 + 4 + 4
