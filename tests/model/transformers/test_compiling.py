"""Compiled steps of models with more than plain attention."""

from pathlib import Path

import pytest
from torch._dynamo.utils import counters

pytest.importorskip("transformers")

from tests.support.tiny_models import tiny_model
from tests.training.one_rank import one_rank
from torchtitan_packing.model.settings import LoRASettings

FULL = {"ac_mode": "full"}
LORA = {"lora": LoRASettings(rank=2), "ac_mode": "selective", "ac_option": "op"}
# The type, the fields of its config, and how it is trained.
CASES = {
    "delta rule": (
        "qwen3_5_text",
        {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]},
        LORA,
    ),
    "sinks": ("gpt_oss", {"num_hidden_layers": 1, "layer_types": ["sliding_attention"]}, LORA),
    "Mamba 2 and experts": ("nemotron_h", {"layers_block_type": ["linear_attention", "moe"]}, FULL),
    "a soft cap": ("gemma2", {"num_hidden_layers": 1, "layer_types": ["full_attention"]}, FULL),
    "attention with dropout": ("gpt2", {"n_layer": 1}, FULL),
    "experts in a loop": ("jetmoe", {"num_hidden_layers": 1}, {}),
    "whole for each document": ("bloom", {"n_layer": 1}, FULL),
}


@pytest.mark.parametrize("case", CASES)
def test_compiled_steps_equal_eager_ones_and_only_the_first_compiles(monkeypatch, case):
    monkeypatch.syspath_prepend(Path(__file__).parents[3] / "scripts" / "bench")
    from trained import as_compiled

    model_type, fields, options = CASES[case]
    counters.clear()
    with one_rank():
        assert as_compiled(tiny_model(model_type, **fields), **options)
    assert bool(counters["stats"]["unique_graphs"]) == (model_type != "bloom")
