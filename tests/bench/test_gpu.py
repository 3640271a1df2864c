import json
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch.nn.attention.flex_attention import create_block_mask, create_mask, flex_attention

from torchtitan_packing.config import parse_config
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
    flags = "--cpu --no-compile --seq-len 128 --steps 2 --data builtin --max-records 30"
    flags += f" --json {tmp_path / 'figures.json'}"
    monkeypatch.setattr(sys, "argv", ["gpu.py", *flags.split()])
    gpu.main()
    results = json.loads((tmp_path / "figures.json").read_text())["128"]
    assert list(results) == ["causal", "eos-scan", "sdpa", "flex", "varlen"]
    assert all(result["tokens_per_second"] > 0 and result["mfu"] > 0 for result in results.values())
    assert all(results[name]["probe_error"] < 0.05 for name in gpu.BACKENDS)


def test_the_eos_scan_baseline_finds_the_same_documents(gpu):
    documents = [[0, *range(length), gpu.EOS] for length in range(1, 20)]
    ((batch, labels),) = gpu.packed_batches(documents, 3, 32, 1)
    found = create_mask(gpu.eos_scan_mask(labels, create_block_mask).mask_mod, 3, 1, 32, 32, "cpu")
    assert torch.equal(found, mask_from_seq_lens(batch["seq_lens"], "sdpa"))


def test_the_report_keeps_every_part_whatever_becomes_of_it(gpu, tmp_path, monkeypatch):
    report = __import__("gpu_report")
    monkeypatch.setattr(report, "GRACE_SECONDS", 1000)  # so that each part has one second
    scripts = {"Good": "echo '# fine'", "Bad": "echo broke >&2; exit 3", "Slow": "echo begun; sleep 99"}
    parts = [report.Part(title, 1, ["sh", "-c", script]) for title, script in scripts.items()]
    parts.append(report.Part("Lacking", 1, ["true"], needs=("torch", "an_absent_package")))
    assert not report.write_report("A card", parts[-1:], 60, tmp_path / "lacking.md")
    assert report.write_report("A card", parts[:1], 60, file := tmp_path / "report.md")
    assert not report.write_report("A card", parts, 60, file)
    lines = file.read_text().splitlines()
    results = [line.split(" | ")[1] for line in lines[4:8]]
    assert results == ["pass", "FAIL", "out of time", "not run, as it needs an_absent_package"]
    assert {"    # fine", "    broke", "    begun"} <= set(lines)


@pytest.mark.parametrize(("gpus", "flavor", "compiles"), [(1, "1B", True), (8, "8B", True), (1, "1B", False)])
def test_the_commands_of_the_report_are_valid(gpu, tmp_path, monkeypatch, gpus, flavor, compiles):
    report = __import__("gpu_report")
    monkeypatch.setattr(report, "has_c_compiler", lambda: compiles)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(total_memory=80 << 30))
    args = gpu.parser(None).parse_args(["--shared", "absent"], SimpleNamespace(cpu=False))
    parts = report.parts(args, tmp_path)
    assert list(parts) == report.NAMES
    trainer = parts["trainer"].command
    config = parse_config(trainer[trainer.index("train") + 1 :])
    assert config.model.flavor == flavor and not config.checkpoint.enable
    assert config.compile.enable == compiles
    monkeypatch.setattr(sys, "argv", parts["step"].command[1:])
    step = gpu.parse_arguments()
    assert step.seq_len == list(gpu.GOALS) and ("flex" in step.only) == compiles
    # With no files, pytest would collect the whole suite.
    files = [[word for word in parts[name].command if word.endswith(".py")] for name in report.TESTS]
    assert all(files) and len(set().union(*files)) == sum(map(len, files))
