import json
import re
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from tests.support.tiny_models import tiny_config
from torchtitan_packing import Decoder
from torchtitan_packing.cli import checks
from torchtitan_packing.cli.main import main
from torchtitan_packing.data import dataset
from torchtitan_packing.data.packing import rows, sharing
from torchtitan_packing.segments import VarlenMetadata

FLAGS = "--packing.window_rows 8 --training.seq_len 128 --ranks 2"


def verify(capsys, flags="--backends sdpa"):
    status = main(["verify", *FLAGS.split(), *flags.split()])
    lines = [re.split(r"\s{2,}", line) for line in capsys.readouterr().out.splitlines()[2:]]
    return status, {name.removesuffix(" (in use)"): result for name, result, *_ in lines}


def test_a_sound_config_passes(capsys):
    status, results = verify(capsys, "--backends sdpa --model.flavor tiny_mixed --packing.lanes 2")
    assert status == 0 and len(results) == 7 and set(results.values()) == {"pass"}


def test_a_model_with_fewer_layers_than_its_pattern_passes(capsys):
    status, results = verify(capsys, "--backends varlen --model.flavor tiny_mixed --model.n_layers 1")
    assert status == 0 and set(results.values()) == {"pass"}


@pytest.mark.parametrize(
    ("slow", "advice"),
    [
        (torch.Tensor, "Keep model.attn_type: varlen is 3.0"),
        (VarlenMetadata, "Set model.attn_type = 'sdpa': it is 3.0"),
    ],
)
def test_each_back_end_is_timed_on_the_same_rows_and_the_fastest_is_named(capsys, monkeypatch, slow, advice):
    clock, rows, observe = [0.0], {}, checks.observe

    def observe_slowly(spec, model, mesh, batch):
        mask = model.get_attention_masks(batch["seq_lens"])
        clock[0] += 0.75 if isinstance(mask, slow) else 0.25
        if len(batch["seq_lens"]) == 2:  # The other checks look at one row.
            rows.setdefault(type(mask), []).append(batch["seq_lens"].tolist())
        return observe(spec, model, mesh, batch)

    monkeypatch.setattr(checks, "observe", observe_slowly)
    monkeypatch.setattr(checks, "time", SimpleNamespace(perf_counter=lambda: clock[0]))
    assert main(["verify", *FLAGS.split(), "--backends", "sdpa", "--training.local_batch_size", "2"]) == 0
    output = capsys.readouterr().out
    assert advice in output.splitlines()[0] and "750.0 ms a batch" in output and "250.0 ms a batch" in output
    assert rows[torch.Tensor] == rows[VarlenMetadata] and len(rows[VarlenMetadata]) > 2


@pytest.mark.gpu
def test_every_back_end_passes_on_a_gpu(capsys):
    status, results = verify(capsys, "--model.flavor debugmodel")
    assert status == 0 and len(results) == 8 and set(results.values()) == {"pass"}


def mask_ignored(patch):
    patch.setattr(
        Decoder, "_masks_by_kind", lambda self, masks, *_: {"full": None if torch.is_tensor(masks) else masks}
    )


def positions_shifted(patch):
    forward = Decoder.forward
    patch.setattr(
        Decoder, "forward", lambda *args, positions, **rest: forward(*args, positions=positions + 1, **rest)
    )


def piece_lost(patch):
    lay_out = sharing.lay_out
    patch.setattr(sharing, "lay_out", lambda spans, layout: lay_out(spans.only(slice(1, None)), layout))


def labels_unshifted(patch):
    fill = rows._fill

    def faulty(row, inputs, labels, seq_lens):
        fill(row, inputs, labels, seq_lens)
        labels[labels >= 0] = inputs[labels >= 0]

    patch.setattr(rows, "_fill", faulty)


def row_skipped_on_resume(patch):
    resume = dataset.resume

    def faulty(*args):
        plan, state = resume(*args)
        return plan, replace(state, row=state.row + 1)

    patch.setattr(dataset, "resume", faulty)


ALONE = ["packed equals alone: varlen", "packed equals alone: sdpa"]


@pytest.mark.parametrize(
    ("fault", "failing"),
    [
        (mask_ignored, ALONE[1:]),
        ("--packing.no_mask_documents", ALONE),
        (positions_shifted, [*ALONE, "positions reach RoPE"]),
        ("--packing.no_reset_positions", ["positions reach RoPE"]),
        (piece_lost, ["every target comes once"]),
        (labels_unshifted, ["every target comes once"]),
        (row_skipped_on_resume, ["resume is exact, 2 to 2 ranks", "resume is exact, 2 to 3 ranks"]),
    ],
)
def test_a_planted_fault_is_caught(capsys, monkeypatch, fault, failing):
    if callable(fault):
        fault(monkeypatch)
    status, results = verify(capsys, "--backends sdpa " + ("" if callable(fault) else fault))
    assert status == 1
    assert {name for name, result in results.items() if result != "pass"} == set(failing)


@pytest.fixture
def branching(tmp_path):
    """Flags for weighted records, of which every four share a prompt."""
    records = [
        {
            "prompt": f"Is {n // 4} a number that you like?",
            "completion": f"It is {n % 3}.",
            "weight": 1 + n / 8,
        }
        for n in range(48)
    ]
    (tmp_path / "answers.jsonl").write_text("\n".join(map(json.dumps, records)))
    return f"--backends sdpa --training.dataset {tmp_path}/answers.jsonl --packing.share_prefixes tree"


def shared_lens_ignored(patch):
    masks = Decoder.get_attention_masks
    patch.setattr(
        Decoder, "get_attention_masks", lambda self, seq_lens, shared_lens=None: masks(self, seq_lens)
    )


def weights_lost(patch):
    optional = rows._optional_tensors
    patch.setattr(
        rows,
        "_optional_tensors",
        lambda *args: {k: v for k, v in optional(*args).items() if k != "loss_weights"},
    )


@pytest.mark.parametrize(
    ("fault", "failing"),
    [(lambda _: None, []), (shared_lens_ignored, ALONE), (weights_lost, ["every target comes once"])],
)
def test_rows_with_branches_and_weights_are_checked(capsys, monkeypatch, branching, fault, failing):
    fault(monkeypatch)
    status, results = verify(capsys, branching + " --training.loss_reduction record")
    assert status == bool(failing) and len(results) == 7
    assert {name for name, result in results.items() if result != "pass"} == set(failing)


def test_another_backend_that_takes_no_trees_is_not_run(capsys, tmp_path, branching):
    tiny_config("gemma2", vocab_size=2048).save_pretrained(tmp_path / "model")
    status, results = verify(
        capsys, f"{branching} --model.name transformers --model.hf_assets_path {tmp_path}/model"
    )
    assert status == 0 and [results[name] for name in ALONE] == ["pass", "not run"]
