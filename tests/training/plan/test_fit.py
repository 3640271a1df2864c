"""Fitting a run to its card runs the model's own code, which must leave no trace."""

import torch

from tests.training.plan.jobs import SHORT_ROWS, words
from torchtitan_packing.config import parse_config
from torchtitan_packing.model.decoder.layers import RMSNorm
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
