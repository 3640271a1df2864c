"""LoRA on stacked experts keeps no merged stack between a block's two passes, and has peft's gradients."""

import gc

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef

from tests.model.transformers.saved import loss_alone, save
from tests.model.transformers.test_spec import loaded, mesh, rows, spec_of  # noqa: F401
from torchtitan_packing.model.settings import LoRASettings
from torchtitan_packing.training.forward import make_loss

LORA = {"lora": LoRASettings(rank=2)}


@pytest.fixture
def merged(monkeypatch):
    """The memory of every merged stack. As in the trainer, no garbage collector frees it."""
    storages = []
    baddbmm = torch.baddbmm

    def watched(*args, **kwargs):
        stack = baddbmm(*args, **kwargs)
        storages.append(StorageWeakRef(stack.untyped_storage()))
        return stack

    monkeypatch.setattr(torch, "baddbmm", watched)
    gc.disable()
    yield storages
    gc.enable()


def alive(storages):
    return sum(not storage.expired() for storage in storages)


def pefts_gradients(folder, model):
    """Those of the same weights with peft's own forward pass."""
    lm, _ = spec_of(pretrained=str(folder), **LORA).adapted("cpu")
    for module in lm.modules():
        vars(module).pop("forward", None)
    lm.load_state_dict(
        {name: getattr(w, "full_tensor", w.clone)() for name, w in model.lm.state_dict().items()}
    )
    lm.set_attn_implementation("eager")
    loss_alone(lm.eval(), *rows()).backward()
    return {f"lm.{name}": weight.grad for name, weight in lm.named_parameters() if weight.requires_grad}


@pytest.mark.parametrize(
    ("model_type", "experts", "mode", "option"),
    [
        ("qwen3_moe", "grouped_mm", "none", "2"),
        ("qwen3_moe", "grouped_mm", "selective", "2"),
        ("qwen3_moe", "grouped_mm", "selective", "op"),
        ("qwen3_moe", "grouped_mm", "full", "2"),
        ("qwen3_moe", "eager", "none", "2"),  # a view of the stack for each expert
        ("gpt_oss", "grouped_mm", "none", "2"),  # transposed stacks
        ("inkling_text", "grouped_mm", "none", "2"),  # a stack of one expert
    ],
)
def test_no_merged_stack_outlives_its_block(tmp_path, mesh, merged, model_type, experts, mode, option):  # noqa: F811
    save(model_type, tmp_path)
    model = loaded(tmp_path, mesh, LORA, ac_mode=mode, ac_option=option, reshard_after_forward="always")
    model.lm.set_experts_implementation(experts)
    trained = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    for weight in trained.values():
        weight.detach().to_local().normal_(0, 0.1)
    expected = pefts_gradients(tmp_path, model)
    merged.clear()

    total = make_loss(model, mesh)(*rows()).total
    assert merged and alive(merged) == 0
    in_forward = len(merged)
    total.backward()
    assert alive(merged) == 0 and len(merged) <= 2 * in_forward
    found = {name: weight.grad.full_tensor() for name, weight in trained.items()}
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)
