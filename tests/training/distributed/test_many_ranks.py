"""FSDP, HSDP and context parallelism on real ranks, against one plain model with each document alone."""

import subprocess

import pytest
import torch

from tests.model.reference import lively, logits_alone, loss_and_gradients, plain_config, small_config
from tests.training.many_ranks import BLOCK, CASES, global_batch
from torchtitan_packing import DecoderSpec
from torchtitan_packing.model import shards
from torchtitan_packing.model.decoder.model import Decoder
from torchtitan_packing.training.export.folder import export_hf


def check_step(name, results):
    size, degrees, overrides, _ = CASES[name]
    model, (batch, labels) = Decoder(small_config(**overrides)), global_batch()
    model.init_weights(seed=5)
    loss, gradients = loss_and_gradients(model, logits_alone(model, batch), labels)
    weights = dict(model.named_parameters())
    norm = torch.cat([gradient.flatten() for gradient in gradients.values()]).norm()
    share = sum(weight.numel() for weight in weights.values()) * degrees.get("replicate", 1) / size
    for found in results:
        torch.testing.assert_close(found["weights"], weights, atol=0, rtol=0)
        torch.testing.assert_close([found["loss"], found["norm"]], [loss, norm], atol=1e-4, rtol=0)
        torch.testing.assert_close(found["gradients"], gradients, atol=1e-6, rtol=1e-4)
        assert found["held"] == pytest.approx(share, rel=0.02)
    if degrees.get("context") == 2:
        assert results[1]["positions"] == [*range(6, 17), *range(11, 16)]


def test_every_arrangement_equals_one_plain_model(tmp_path, monkeypatch, subtests, python):
    # With 3 heads, the shards of 4 ranks end inside a head.
    pretrained = lively(plain_config(dim=48, n_heads=3, n_kv_heads=1))
    export_hf(pretrained.state_dict(), DecoderSpec(pretrained.config), tmp_path / "hf", context_length=64)
    subprocess.run([python, "-m", "tests.training.many_ranks", tmp_path], check=True, timeout=600)
    ranks = {size: [torch.load(tmp_path / f"{size}-{rank}.pt") for rank in range(size)] for size in (2, 4)}

    monkeypatch.setattr(shards, "_BLOCK", BLOCK)
    for name, (size, *_) in CASES.items():
        with subtests.test(name):
            check_step(name, [results[name] for results in ranks[size]])
    for results in ranks[4]:
        torch.testing.assert_close(results["pretrained"], pretrained.state_dict(), atol=0, rtol=0)
        assert "positions that reach RoPE" in results["fault on one rank"]
        assert "model.n_heads = 3" in results["heads"]
        assert "must divide the row length" in results["length"]
