import json
import sys
from pathlib import Path

import pytest
import torch
from torch.nn.attention.flex_attention import create_block_mask, create_mask, flex_attention

from torchtitan_packing.model.attention import backends as attention
from torchtitan_packing.segments import mask_from_seq_lens


@pytest.fixture
def gpu(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "scripts" / "bench")
    return __import__("gpu")


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_the_cpu_mode_runs_every_back_end_and_baseline(gpu, tmp_path, monkeypatch):
    # The compiled kernel has a test of its own, and is slow to build.
    monkeypatch.setattr(attention, "_compiled_flex", lambda: flex_attention)
    flags = f"--cpu --no-compile --seq-len 128 --steps 2 --json {tmp_path / 'figures.json'}"
    monkeypatch.setattr(sys, "argv", ["gpu.py", *flags.split()])
    gpu.main()
    results = json.loads((tmp_path / "figures.json").read_text())["128"]
    assert list(results) == ["causal", "eos-scan", "sdpa", "flex", "varlen"]
    assert all(result["tokens_per_second"] > 0 and result["mfu"] > 0 for result in results.values())
    assert all(results[name]["probe_error"] < 0.05 for name in gpu.BACK_ENDS)


def test_the_eos_scan_baseline_finds_the_same_documents(gpu):
    documents = [[gpu.BOS, *range(length), gpu.EOS] for length in range(1, 20)]
    ((batch, labels),) = gpu.packed_batches(documents, 3, 32, 1)
    found = create_mask(gpu.eos_scan_mask(labels, create_block_mask).mask_mod, 3, 1, 32, 32, "cpu")
    assert torch.equal(found, mask_from_seq_lens(batch["seq_lens"], "sdpa"))
