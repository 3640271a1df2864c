"""The model of docs/extending.md in the real trainer, and variants of it with what the Decoder lacks."""

import json
import re

import pytest
import torch
from torch.distributed.fsdp import FSDPModule

from tests.training.launch import ROOT, differing, refusal, train
from torchtitan_packing.cli.main import main

EXAMPLE = re.search(r"```python\n(.*?)```", (ROOT / "docs" / "extending.md").read_text(), re.DOTALL)[1]
VARIANTS = """
import torch
from torchtitan_packing import Decoder, DecoderSpec

class Noisy(Spec):
    aux_loss_weight = 0.5

    def build(self):
        model = super().build()
        model.gain = nn.Parameter(torch.ones(1, 32), requires_grad=False)
        model.register_buffer("calls", torch.zeros(()))
        model.register_buffer("scale", torch.full((32,), 2.0), persistent=False)
        model.unused = nn.Parameter(torch.ones(2))
        for block in model.blocks:
            block.out = nn.Sequential(nn.Dropout(0.5), block.out)
        forward = model.forward

        def noisy(*args, head, **inputs):
            model.calls = model.calls + model.training
            aux = model.unused.square().sum()
            scale = model.scale * model.gain
            return forward(*args, head=lambda x, weight: head(x * scale, weight, aux_loss=aux), **inputs)

        model.forward = noisy
        return model

class Routed(Spec):
    def build(self):
        model = super().build()
        model.expert = nn.Parameter(torch.ones(32))

        def route(_, args, x):
            chosen = args[0][..., None] % 37 == 5
            return x + chosen * model.expert if chosen.any() else x

        model.tokens.register_forward_hook(route)
        return model

class Labelled(Spec):
    def build(self):
        model = super().build()
        forward = model.forward

        def labelled(*args, head, labels=None, **inputs):
            aux = torch.ones(())
            return forward(*args, head=lambda x, weight: head(x, weight, aux_loss=aux), **inputs)

        model.forward = labelled
        return model

class Weighted(Spec):
    def build(self):
        model = super().build()
        forward = model.forward

        def weighted(*args, head, labels=None, loss_weights=None, **inputs):
            aux = torch.ones(()) if loss_weights is None else loss_weights.max()
            return forward(*args, head=lambda x, weight: head(x, weight, aux_loss=aux), **inputs)

        model.forward = weighted
        return model

class Leaky(Spec):
    def build(self):
        model = super().build()
        model.get_attention_masks = lambda seq_lens: None
        return model

class LocalDecoder(Decoder):
    def get_attention_masks(self, seq_lens):
        return mask_from_seq_lens(seq_lens, "varlen", window=2)

class Local(DecoderSpec):
    def build(self):
        return LocalDecoder(self.config)

for spec in (Noisy, Routed, Labelled, Weighted, Leaky, Local):
    register_model(spec.__name__, spec)
"""
OWN = ["--experimental.custom_import", "my_model", "--model.overrides", "{dim = 32}", "--checkpoint.enable"]
OWN += ["--optimizer.lr", "3e-3"]


@pytest.fixture(autouse=True)
def my_model(tmp_path, monkeypatch):
    (tmp_path / "my_model.py").write_text(EXAMPLE + VARIANTS)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)


def test_the_example_trains_on_two_ranks_is_probed_and_resumes_on_one(tmp_path, capsys):
    flags = OWN, "--model.name mine --training.global_batch_size 8 --lr_scheduler.total_steps 6"
    unbroken = train(tmp_path / "unbroken", *flags)
    first = train(tmp_path / "run", *flags, "--training.steps 3", ranks=2)
    resumed = train(tmp_path / "run", *flags)
    assert "Probe: a packed document gives its own logits" in first.output and "Warning" not in resumed.output
    assert resumed.column("loss") == pytest.approx(unbroken.column("loss"), rel=1e-5)
    assert resumed.column("loss")[-1] < resumed.column("loss")[0]
    assert resumed.tensors(6)["tokens.weight"].shape[1] == 32

    assert main(["export", "--output", "hf", "--job.dump_folder", "run", *OWN]) == 1
    assert "cannot be exported: Spec has no export method" in capsys.readouterr().err


def test_dropout_buffers_frozen_weights_and_an_auxiliary_loss(tmp_path):
    flags = OWN, "--model.name Noisy --lr_scheduler.total_steps 6 --optimizer.no_weight_decay norms,biases"
    flags += ("--checkpoint.enable_first_step_checkpoint --lr_scheduler.warmup_steps 6",)
    plain = train(tmp_path / "plain", *flags)
    flags += (
        "--activation_checkpoint.mode full --validation.steps 1 --validation.freq 2",
        "--validation.dataset builtin_validation",
    )
    train(tmp_path / "run", *flags, "--training.steps 3")
    run = train(tmp_path / "run", *flags)
    first, last = run.tensors(1), run.tensors(6)
    # Neither recomputing, validating nor resuming changes what dropout draws.
    assert differing(last, plain.tensors(6)) == []
    assert last["calls"] == 6 and "scale" not in last
    assert last["gain"].eq(1).all() and [name for name in last if "gain" in name] == ["gain"]
    assert run.column("aux_loss")[0] == pytest.approx(2)
    # Adam's first update is the rate itself: the warm-up reaches this group too, and no decay does.
    assert first["unused"].tolist() == pytest.approx([1 - 3e-3 / 6] * 2, abs=1e-6)


def twins(file, weight):
    record = {"input_ids": [5, 6, 7, 8], "labels": [-100, -100, 7, 8], "weight": weight}
    file.write_text(f"{json.dumps(record)}\n" * 8)
    return f"--training.dataset {file} --training.steps 1"


def test_a_models_own_loss_gets_the_weights_or_is_refused(tmp_path):
    flags = OWN, twins(tmp_path / "data.jsonl", 0.001), "--packing.share_prefixes off"
    run = train(tmp_path / "run", *flags, "--model.name Weighted")
    assert run.column("aux_loss") == pytest.approx([0.001])
    assert "parameter `loss_weights=None`" in refusal(tmp_path / "refused", *flags, "--model.name Labelled")


def test_a_model_that_takes_no_weights_gets_none_from_sharing(tmp_path):
    run = train(tmp_path / "run", OWN, twins(tmp_path / "data.jsonl", 1), "--model.name Labelled")
    assert run.column("aux_loss") == [1]


def test_a_model_that_leaks_is_refused(tmp_path):
    assert "not isolated" in refusal(tmp_path / "run", OWN, "--model.name Leaky")


def test_a_subclass_of_the_decoder_trains_with_its_own_masks(tmp_path):
    flags = (
        "--experimental.custom_import my_model --checkpoint.enable --model.flavor tiny --optimizer.lr 3e-3"
    )
    local, stock = (train(tmp_path / name, flags, f"--model.name {name}") for name in ("Local", "llama3"))
    assert local.column("loss") != stock.column("loss") and local.tensors(6).keys() == stock.tensors(6).keys()


@pytest.mark.skipif(not hasattr(FSDPModule, "set_reduce_scatter_unused_params"), reason="needs torch 2.13")
def test_a_weight_that_only_some_ranks_use_trains_as_on_one(tmp_path):
    flags = OWN, "--model.name Routed --training.local_batch_size 1 --training.global_batch_size 2"
    one, two = (train(tmp_path / str(ranks), *flags, ranks=ranks).tensors(6)["expert"] for ranks in (1, 2))
    assert (one != 1).all() and torch.allclose(one, two, atol=1e-5)
