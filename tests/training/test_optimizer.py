from dataclasses import asdict
from itertools import product

import pytest
import torch

from torchtitan_packing.config.sections import LRScheduler, Optimizer
from torchtitan_packing.training.optimizer import build_optimizer
from torchtitan_packing.training.plan.schedule import lr_factor


def test_the_rate_rises_stays_and_decays():
    schedule = LRScheduler(warmup_steps=2, total_steps=8, decay_ratio=0.5, min_lr_factor=0.2)
    factors = [lr_factor(schedule, 99, step) for step in range(1, 12)]
    assert factors == pytest.approx([0.5, 1, 1, 1, 1, 0.8, 0.6, 0.4, 0.2, 0.2, 0.2])


def test_the_schedule_is_torchtitans():
    theirs = pytest.importorskip("torchtitan.components.lr_scheduler")
    for warmup, ratio, shape in product([0, 3, 30], [None, 0.0, 0.45, 1.0], ["linear", "sqrt", "cosine"]):
        ours = LRScheduler(warmup_steps=warmup, decay_ratio=ratio, decay_type=shape, min_lr_factor=0.1)
        optimizer = torch.optim.SGD([torch.zeros(1)], lr=1)
        [scheduler] = theirs.build_lr_schedulers([optimizer], theirs.LRSchedulerConfig(**asdict(ours)), 20)
        expected = [scheduler.lr_lambdas[0](done) for done in range(20)]
        assert [lr_factor(ours, 20, step) for step in range(1, 21)] == pytest.approx(expected, abs=1e-12)


@pytest.mark.parametrize("name", ["Adam", "AdamW"])
@pytest.mark.parametrize("implementation", ["fused", "foreach", "for-loop"])
def test_state_made_in_advance_changes_no_update(name, implementation):
    ours, plain = torch.nn.Parameter(torch.ones(3)), torch.ones(3, requires_grad=True)
    optimizers = [
        build_optimizer(
            torch.nn.ParameterList([ours]), Optimizer(name=name, lr=0.1, implementation=implementation)
        ),
        getattr(torch.optim, name)([plain], lr=0.1, betas=(0.9, 0.95), weight_decay=0.1),
    ]
    for step in range(3):
        for weight, optimizer in zip([ours, plain], optimizers):
            weight.grad = torch.tensor([1.0, -2.0, step])
            optimizer.step()
    torch.testing.assert_close(ours, plain)


@pytest.mark.parametrize(
    ("spared", "unchanged"),
    [((), []), (("norms",), ["2.weight"]), (("biases", "embeddings"), ["0.weight", "1.bias", "2.bias"])],
)
def test_weights_can_be_left_out_of_the_decay(spared, unchanged):
    model = torch.nn.Sequential(torch.nn.Embedding(3, 2), torch.nn.Linear(2, 2), torch.nn.LayerNorm(2))
    for weight in model.parameters():
        weight.data, weight.grad = torch.ones_like(weight), torch.zeros_like(weight)
    build_optimizer(model, Optimizer(no_weight_decay=spared)).step()
    assert [name for name, weight in model.named_parameters() if (weight == 1).all()] == unchanged
