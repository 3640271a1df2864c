"""Fitting a run to its card runs the model's own code, which must leave no trace."""

import pytest
import torch

from tests.support.tiny_models import tiny_config
from tests.training.plan.jobs import SHORT_ROWS, words
from torchtitan_packing.config import parse_config
from torchtitan_packing.model.decoder.layers import RMSNorm
from torchtitan_packing.model.transformers import anatomy
from torchtitan_packing.training.plan import plan_preview


def planned_peak(*flags):
    plan, _ = plan_preview(parse_config(words([SHORT_ROWS, *flags])), card_bytes=80 << 30)
    return plan.stages[0].peak_bytes


def test_a_function_that_the_model_compiles_is_still_compiled_afterwards(monkeypatch):
    graphs = []

    @torch.compile(backend=lambda graph, _: graphs.append(graph) or graph)
    def norm(x):
        return x / x.norm(dim=-1, keepdim=True)

    monkeypatch.setattr(RMSNorm, "forward", lambda _, x: norm(x))
    assert planned_peak()
    norm(torch.ones(2))
    assert len(graphs) == 1


def test_no_kernel_gets_the_address_of_a_tensor_that_has_no_memory(monkeypatch):
    """Triton would launch its kernel on a null pointer, after which every call of CUDA fails."""
    addresses = []
    monkeypatch.setattr(RMSNorm, "forward", lambda _, x: addresses.append(x.data_ptr()) or x)
    assert planned_peak() is None
    assert addresses == [] and torch.ones(1).data_ptr()


def test_flex_attention_is_counted_as_the_fused_kernel_that_it_is():
    flex, varlen = (
        planned_peak("--training.seq_len 2048 --model.attn_type", backend) for backend in ("flex", "varlen")
    )
    assert flex and abs(flex / varlen - 1) < 0.05


@pytest.mark.parametrize(("model_type", "package"), [("mamba", "mamba_ssm"), ("qwen3_next", "fla")])
def test_a_model_whose_fused_scan_is_installed_keeps_its_settings(model_type, package, monkeypatch):
    """The meta device runs the plain scan, which needs many times the memory."""
    tiny_config(model_type, vocab_size=1000).save_pretrained("base")
    flags = "--model.name transformers --model.hf_assets_path base --training.seq_len 8 --training.steps 2"

    def rows_on_a_tiny_card():
        plan, _ = plan_preview(parse_config(words([flags])), card_bytes=1)
        return plan.stages[0].batch.rows

    assert rows_on_a_tiny_card() == 1
    monkeypatch.setattr(anatomy, "find_spec", lambda name: name == package or None)
    assert rows_on_a_tiny_card() == 8
