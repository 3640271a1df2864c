"""Balancing a mixture of experts: against each document alone, and through the real trainer."""

from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from tests.model.transformers.saved import assert_same_gradients, documents_of, save
from tests.model.transformers.test_spec import fresh, loaded, mesh, rows  # noqa: F401
from tests.support.tiny_models import tiny_config
from tests.training.launch import metrics, tensors
from tests.training.one_rank import gradients
from tests.training.releases import export, texts, train, weights  # noqa: F401
from torchtitan_packing.errors import UserError
from torchtitan_packing.model.settings import MoESettings
from torchtitan_packing.model.transformers.experts import build_balancer
from torchtitan_packing.training.distributed.parallelize import build_model
from torchtitan_packing.training.forward import LossSums, make_loss

TOKENS = 40  # in `rows()`, without padding


def step(model, balancer, mesh, micro_batches=(slice(0, 2),)):  # noqa: F811
    """Leaves the gradients of the balancing loss alone, and returns the step's figures."""
    (batch, labels), sums = rows(), LossSums(mesh, 1)
    model.zero_grad()
    for part in micro_batches:
        loss = make_loss(model, mesh)({key: value[part] for key, value in batch.items()}, labels[part])
        (0 * loss.total + balancer.loss(loss.sums) / TOKENS).backward()
        sums.add(loss, labels[part], None, None)
    stats = SimpleNamespace(divisor=TOKENS, weight=TOKENS, source_targets=[TOKENS])
    return balancer.update(sums.reduce(stats)[1], TOKENS)


def test_the_loss_is_each_layers_own_without_padding_or_recomputation(tmp_path, mesh):  # noqa: F811
    reference = save("mixtral", tmp_path, router_aux_loss_coef=0.25, num_hidden_layers=2)
    calls = [reference(tokens[None], output_router_logits=True) for tokens, _ in documents_of(*rows())]
    layers = [torch.cat(layer) for layer in zip(*(call.router_logits for call in calls))]
    counts = torch.stack([logits.topk(2).indices.flatten().bincount(minlength=4) for logits in layers])
    scores = torch.stack([logits.softmax(1).mean(0) for logits in layers])
    right = 4 * (counts / TOKENS * scores).sum(1).mean()
    (0.25 * right).backward()

    model = loaded(tmp_path, mesh, ac_mode="full")
    balancer = build_balancer(model, MoESettings(), False, 0, ())
    step(model, balancer, mesh)  # The same rows twice, so the step before has this step's load.
    figures = step(model, balancer, mesh, [slice(0, 1), slice(1, 2)])
    assert torch.tensor(balancer.counts).equal(counts)
    assert figures["aux_loss"] == pytest.approx(right.item(), rel=1e-5)
    assert figures["experts"]["max_load"] == pytest.approx(counts.max() / 20)
    assert_same_gradients(gradients(model), reference)


@pytest.mark.parametrize(
    ("model_type", "fields", "strengths"),
    [
        ("ernie4_5_moe", {}, (1e-3, 1e-3)),  # Its bias is a frozen weight.
        ("llama4_text", {}, (0, 1e-3)),  # Its router returns no choice.
        ("hunyuan_v1_moe", {}, (0, 1e-2)),  # It has no method of its own.
    ],
)
def test_fresh_weights_are_balanced_by_default(tmp_path, mesh, model_type, fields, strengths):  # noqa: F811
    spec = fresh(model_type, tmp_path, fields)
    model = build_model(spec, mesh, mesh.device, seed=0, dtype=torch.bfloat16, param_dtype=torch.bfloat16)
    balancer = build_balancer(model, MoESettings(), True, 0, ())
    assert (balancer.rate, balancer.weight) == strengths
    step(model, balancer, mesh)
    counts = torch.tensor(balancer.counts)
    assert (counts.sum(1) == 2 * TOKENS).all()
    if balancer.rate:
        assert torch.cat(model.routers.biases()).equal(1e-3 * (20 - counts).sign())
    assert build_balancer(model, MoESettings(), False, 0, ()).rate == 0


@pytest.mark.parametrize(
    ("model_type", "settings", "message"),
    [
        ("deepseek_v4", {}, "DeepseekV4HashRouter has no learned router"),
        ("mixtral", {"bias_update_rate": 0.1}, "no balancing bias"),
        ("llama", {"aux_loss_weight": 0.1}, "no routers"),
    ],
)
def test_what_cannot_be_balanced_is_refused(tmp_path, model_type, settings, message):
    with pytest.raises(UserError, match=message):
        build_balancer(fresh(model_type, tmp_path).build(), MoESettings(**settings), True, 0, ())


def test_a_resume_with_other_micro_batches_gives_the_same_run_and_exports_the_bias():
    tiny_config("deepseek_v3", num_hidden_layers=2).save_pretrained("bare")
    job = """--model.name transformers --model.hf_assets_path bare --moe.aux_loss_weight 1 --training.z_loss 0.01
        --training.global_batch_size 2 --lr_scheduler.total_steps 3 --metrics.log_freq 1"""
    train(job, "--training.steps 3 --job.dump_folder whole", start=None)
    train(job, "--training.steps 1", start=None)
    train(job, "--training.steps 3 --training.local_batch_size 1", start=None)
    for whole, resumed in zip(metrics(Path("whole")), metrics(Path("run")), strict=True):
        for key in ("loss", "aux_loss", "z_loss", "grad_norm", "experts"):
            assert resumed[key] == pytest.approx(whole[key], rel=1e-5)
    name = "model.layers.1.mlp.gate.e_score_correction_bias"
    bias = weights(export("--checkpoint.export_dtype", "bfloat16"))[name]
    assert bias.any() and bias.equal(tensors(Path("whole/checkpoint/step-3"))[f"lm.{name}"])

    train("--job.dump_folder tuned", start="run/checkpoint/step-3")
    train("--job.dump_folder tuned --training.steps 2", start=None)
    assert bias.equal(tensors(Path("tuned/checkpoint/step-2"))[f"lm.{name}"])
