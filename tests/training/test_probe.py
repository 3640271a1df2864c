from dataclasses import replace
from functools import partial

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from tests.model.reference import plain_config, small_config
from tests.training.one_rank import build_model, one_rank, probe_isolation, whole
from torchtitan_packing.errors import UserError
from torchtitan_packing.model.decoder import model as decoder
from torchtitan_packing.model.decoder.hf_weights import config_from_hf, load_hf_weights
from torchtitan_packing.segments import mask_from_seq_lens
from torchtitan_packing.segments.lengths import Segments
from torchtitan_packing.training import probe

both_precisions = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])


@pytest.fixture
def mesh():
    with one_rank() as mesh:
        yield mesh


def build(mesh, dtype=torch.float32, config=None):
    return build_model(config or small_config(), mesh, mesh.device, seed=0, param_dtype=dtype)


@both_precisions
@pytest.mark.parametrize("attn_type", ["sdpa", "varlen"])
def test_a_sound_model_passes_untouched(mesh, attn_type, dtype):
    model = build(mesh, dtype, small_config(attn_type=attn_type))
    weights, random_state = whole(model.named_parameters()), torch.get_rng_state()
    for seq_len in (1, 2, 3, 4, 5, 64, 301):
        assert probe_isolation(model, mesh, seq_len) < (1e-5 if dtype == torch.float32 else 0.02)
    torch.testing.assert_close(whole(model.named_parameters()), weights, atol=0, rtol=0)
    assert all(weight.grad is None for weight in model.parameters())
    assert torch.equal(torch.get_rng_state(), random_state)


@both_precisions
def test_rounding_in_a_pretrained_model_raises_no_false_alarm(mesh, hub_model, monkeypatch, dtype):
    """On a GPU, rounding depends on where a document lies. Here another kernel for the lone one stands in."""
    run = probe.observe

    def run_with_two_kernels(spec, model, mesh, batch):
        with sdpa_kernel(SDPBackend.MATH if len(batch["seq_lens"][0]) == 2 else SDPBackend.FLASH_ATTENTION):
            return run(spec, model, mesh, batch)

    monkeypatch.setattr(probe, "observe", run_with_two_kernels)
    folder = hub_model("HuggingFaceTB/SmolLM2-135M", weights=True)
    model = build(mesh, dtype, replace(config_from_hf(folder), attn_type="sdpa"))
    load_hf_weights(model, folder)
    error = probe_isolation(model, mesh, 32)
    assert 0 < error < (3e-5 if dtype == torch.float32 else 0.1)


@pytest.mark.gpu
@pytest.mark.parametrize("attn_type", ["sdpa", "flex", "varlen"])
def test_on_cuda_it_passes_and_can_fail(hub_model, monkeypatch, attn_type):
    folder = hub_model("HuggingFaceTB/SmolLM2-135M", weights=True)
    with one_rank("cuda") as mesh:
        model = build(mesh, torch.bfloat16, replace(config_from_hf(folder), attn_type=attn_type))
        assert probe_isolation(model, mesh, 2048, 2) < 0.1
        load_hf_weights(model, folder)
        assert probe_isolation(model, mesh, 2048, 2, trees=True) < 0.1
        plant(monkeypatch, "full", whole_rows)
        with pytest.raises(UserError, match="other documents"):
            probe_isolation(model, mesh, 2048, 2)


def whole_rows(seq_lens, attn_type, **options):
    return mask_from_seq_lens(seq_lens.sum(1, keepdim=True), attn_type, **options)


def bidirectional(seq_lens, attn_type, **options):
    return mask_from_seq_lens(seq_lens, attn_type, causal=False, **options)


def plant(monkeypatch, kind, faulty):
    def mask(seq_lens, attn_type, window, chunk, shared_lens):
        this_kind = "sliding" if window else "chunked" if chunk else "full"
        build = faulty if this_kind == kind else mask_from_seq_lens
        return build(seq_lens, attn_type, window=window, chunk=chunk)

    monkeypatch.setattr(decoder, "mask_from_seq_lens", mask)


@both_precisions
@pytest.mark.parametrize("faulty", [whole_rows, bidirectional])
@pytest.mark.parametrize("kind", ["full", "sliding", "chunked"])
def test_a_leak_in_one_layer_is_caught(mesh, monkeypatch, kind, faulty, dtype):
    model = build(mesh, dtype)
    plant(monkeypatch, kind, faulty)
    # At some of these lengths, a document starts on the edge of a chunk counted from the row.
    for seq_len in (16, 28, 56, 64, 84):
        with pytest.raises(UserError, match="other documents or later ones"):
            probe_isolation(model, mesh, seq_len)


def test_chunks_counted_from_the_row_are_caught(mesh, monkeypatch):
    def misaligned(seq_lens, attn_type, **options):
        return mask_from_seq_lens(seq_lens, "sdpa") & whole_rows(seq_lens, "sdpa", **options)

    plant(monkeypatch, "chunked", misaligned)
    with pytest.raises(UserError, match="gives alone"):
        probe_isolation(build(mesh), mesh, 64)


def test_on_a_cpu_a_long_row_is_probed_only_as_far_as_the_widest_window(mesh, monkeypatch):
    widths = []

    def without_windows(seq_lens, attn_type, **options):
        widths.append(int(seq_lens.sum(1)[0]))
        return mask_from_seq_lens(seq_lens, attn_type) if len(seq_lens[0]) > 2 else right(seq_lens, **options)

    right = partial(mask_from_seq_lens, attn_type="sdpa")
    model = build(
        mesh, config=replace(small_config(attn_type="sdpa"), sliding_window=600, attention_chunk=9999)
    )
    monkeypatch.setattr(decoder, "mask_from_seq_lens", without_windows)
    with pytest.raises(UserError, match="gives alone"):
        probe_isolation(model, mesh, 2048)
    assert 600 < max(widths) < 1200


def test_running_positions_are_caught(mesh, monkeypatch):
    monkeypatch.setattr(Segments, "positions", lambda self: torch.arange(self.shape[1]).expand(self.shape))
    with pytest.raises(UserError, match="positions that reach RoPE"):
        probe_isolation(build(mesh), mesh, 64)


def test_broken_weights_are_named(mesh):
    model = build(mesh, config=plain_config())
    with torch.no_grad():
        model.norm.weight.fill_(torch.nan)
    with pytest.raises(UserError, match="not finite"):
        probe_isolation(model, mesh, 64)


@both_precisions
@pytest.mark.parametrize("attn_type", ["sdpa", "varlen"])
def test_a_sound_model_passes_with_branches(mesh, attn_type, dtype):
    model = build(mesh, dtype, small_config(attn_type=attn_type))
    for seq_len in (3, 7, 64, 301):
        assert probe_isolation(model, mesh, seq_len, trees=True) < (1e-5 if dtype == torch.float32 else 0.02)


def without_shared_lens(seq_lens, attn_type, shared_lens=None, **options):
    return mask_from_seq_lens(seq_lens, attn_type, **options)


def window_of_columns(seq_lens, attn_type, window, **options):
    return mask_from_seq_lens(seq_lens, "sdpa", **options) & whole_rows(seq_lens, "sdpa", window=window)


@pytest.mark.parametrize(
    ("faulty", "dtype", "message"),
    [
        (without_shared_lens, torch.float32, "does not see"),
        (without_shared_lens, torch.bfloat16, "does not see"),
        (window_of_columns, torch.float32, "gives alone"),
    ],
)
def test_a_fault_in_branches_is_caught_if_the_run_has_them(mesh, monkeypatch, faulty, dtype, message):
    model = build(mesh, dtype, small_config(attn_type="sdpa"))
    monkeypatch.setattr(decoder, "mask_from_seq_lens", faulty)
    probe_isolation(model, mesh, 64)
    with pytest.raises(UserError, match=f'{message}.*share_prefixes = "merge"'):
        probe_isolation(model, mesh, 64, trees=True)


def test_positions_that_restart_in_a_branch_are_caught(mesh, monkeypatch):
    monkeypatch.setattr(Segments, "positions", lambda self: torch.arange(self.shape[1]) - self.starts())
    with pytest.raises(UserError, match="positions that reach RoPE"):
        probe_isolation(build(mesh), mesh, 64, trees=True)
