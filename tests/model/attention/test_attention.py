from itertools import pairwise

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.testing import CompileCounterWithBackend

from torchtitan_packing import compat
from torchtitan_packing.model.attention import backends as attention
from torchtitan_packing.model.attention import varlen_cpu
from torchtitan_packing.model.attention.backends import attend, prepare_mask
from torchtitan_packing.segments import mask_from_seq_lens, seq_lens_to

# Longer than a strip of keys, a window's tile and a flex block, and no multiple of them.
SEQ_LENS = torch.tensor([[1, 299, 130, 0], [400, 1, 1, 28]])
OPTIONS = [
    {},
    {"window": 1},
    {"window": 140},
    {"chunk": 150},
    {"causal": False},
    {"causal": False, "window": 20},
    {"window": 30, "chunk": 200},
]

SHARED_LENS = torch.tensor([[0, 1, 170, 0], [0, 390, 391, 200]])
TREES = [{"shared_lens": SHARED_LENS, **options} for options in OPTIONS if "causal" not in options]
OPTIONS += TREES


def named(options):
    return str(options | {"shared_lens": True} if "shared_lens" in options else options)


def heads(dtype=torch.float32, device="cpu", shape=(2, 430)):
    torch.manual_seed(0)
    return [torch.randn(*shape, n, 16).to(device, dtype).requires_grad_() for n in (4, 2, 2)]


def plain_attention(q, k, v, mask, soft_cap=None, sinks_H=None):
    q, k, v = (x.double().repeat_interleave(4 // x.shape[2], dim=2).transpose(1, 2) for x in (q, k, v))
    scores = q @ k.mT / q.shape[-1] ** 0.5
    if soft_cap is not None:
        scores = soft_cap * torch.tanh(scores / soft_cap)
    scores = scores.masked_fill(~mask, -torch.inf)
    if sinks_H is not None:
        scores = torch.cat([scores, sinks_H[:, None, None].expand(*scores.shape[:-1], 1)], dim=-1)
    return (scores.softmax(-1)[..., : v.shape[2]] @ v).transpose(1, 2)


def check_against_plain(attn_type, options, dtype, device, tolerance, soft_cap=None, has_sinks=False):
    qkv, seq_lens = heads(dtype, device), seq_lens_to(SEQ_LENS, device)
    sinks = torch.linspace(-1, 3, 4, device=device).requires_grad_() if has_sinks else None
    inputs = [*qkv, sinks] if has_sinks else qkv
    mask = prepare_mask(mask_from_seq_lens(seq_lens, attn_type, **options), attn_type, (2, 430), qkv[0])
    out = attend(*qkv, mask, soft_cap, sinks)
    expected = plain_attention(*qkv, mask_from_seq_lens(seq_lens, "sdpa", **options), soft_cap, sinks).to(
        dtype
    )
    grad = torch.randn_like(out)
    torch.testing.assert_close(
        [out, *torch.autograd.grad(out, inputs, grad)],
        [expected, *torch.autograd.grad(expected, inputs, grad)],
        atol=tolerance,
        rtol=tolerance,
    )


@pytest.mark.parametrize("options", OPTIONS, ids=named)
@pytest.mark.parametrize(
    ("attn_type", "dtype"), [("sdpa", "float32"), ("varlen", "float32"), ("varlen", "bfloat16")]
)
def test_outputs_and_gradients_equal_plain_attention(attn_type, dtype, options):
    check_against_plain(
        attn_type, options, getattr(torch, dtype), "cpu", 2e-5 if dtype == "float32" else 6e-2
    )


@pytest.mark.parametrize("options", [{}, {"window": 140}, {"causal": False}, TREES[0], TREES[2]], ids=named)
@pytest.mark.parametrize(("soft_cap", "has_sinks"), [(0.7, False), (None, True), (0.7, True)])
def test_a_soft_cap_and_sinks_give_the_gradients_of_plain_attention(soft_cap, has_sinks, options):
    check_against_plain("varlen", options, torch.float32, "cpu", 2e-5, soft_cap, has_sinks)


@pytest.mark.gpu
@pytest.mark.parametrize(("soft_cap", "has_sinks"), [(0.7, False), (None, True)])
@pytest.mark.parametrize("options", [{"window": 140}, TREES[2]], ids=named)
def test_a_soft_cap_and_sinks_on_cuda(soft_cap, has_sinks, options):
    check_against_plain("flex", options, torch.float32, "cuda", 1e-3, soft_cap, has_sinks)


@pytest.mark.gpu
@pytest.mark.parametrize("options", OPTIONS, ids=named)
@pytest.mark.parametrize("attn_type", ["sdpa", "flex", "varlen"])
def test_outputs_and_gradients_on_cuda(attn_type, options):
    check_against_plain(attn_type, options, torch.bfloat16, "cuda", 6e-2)


@torch.no_grad()
def test_compiled_flex_honours_the_block_lists_without_recompiling():
    torch.compiler.reset()
    qkv = [x.detach() for x in heads()]
    attend(*qkv, mask_from_seq_lens(SEQ_LENS))
    with torch.compiler.set_stance("fail_on_recompile"):
        for seq_lens in (SEQ_LENS, SEQ_LENS.flip(0), torch.full((2, 43), 10), torch.full((2, 1), 430)):
            for options in OPTIONS[:4]:
                expected = plain_attention(*qkv, mask_from_seq_lens(seq_lens, "sdpa", **options)).float()
                torch.testing.assert_close(attend(*qkv, mask_from_seq_lens(seq_lens, **options)), expected)
    attend(*qkv, mask_from_seq_lens(SEQ_LENS, shared_lens=SHARED_LENS // 2))
    with torch.compiler.set_stance("fail_on_recompile"):
        for options in (*TREES, {}):
            expected = plain_attention(*qkv, mask_from_seq_lens(SEQ_LENS, "sdpa", **options)).float()
            torch.testing.assert_close(attend(*qkv, mask_from_seq_lens(SEQ_LENS, **options)), expected)
    # Eager FlexAttention would not notice this.
    mask = mask_from_seq_lens(seq_lens)
    right = attend(*qkv, mask)
    mask.full_kv_num_blocks.zero_()
    assert not torch.allclose(attend(*qkv, mask), right, atol=1e-2)


def test_a_window_on_cpu_needs_no_mask_as_large_as_the_segment(monkeypatch):
    sizes = []
    kernel = compat.cpu_attention

    def spy(*args, attn_mask):
        sizes.append(attn_mask.untyped_storage().nbytes() // 4)
        return kernel(*args, attn_mask=attn_mask)

    monkeypatch.setattr(compat, "cpu_attention", spy)
    attend(*heads(shape=(1, 8192)), mask_from_seq_lens(torch.tensor([[8192]]), "varlen", window=64))
    assert max(sizes) < 8192 * 4


def test_the_cpu_operator_is_declared_rightly():
    q, k, v = (x[0].detach().requires_grad_() for x in heads(shape=(1, 9)))
    cu_seq = torch.tensor([0, 2, 9], dtype=torch.int32)
    sinks = torch.randn(4, requires_grad=True)
    results = torch.library.opcheck(
        varlen_cpu.varlen_cpu, (q, k, v, cu_seq, True, 3, None, sinks, None, None)
    )
    assert set(results.values()) == {"SUCCESS"}
    with pytest.raises(ValueError, match="from 0 to 2, not over 9"):
        varlen_cpu.varlen_cpu(q, k, v, cu_seq[:2], True, None, None, None, None, None)


def on_meta(seq_lens, **options):
    qkv = heads(torch.bfloat16, "meta")
    mask = mask_from_seq_lens(seq_lens_to(seq_lens, "meta"), "varlen", **options)
    return *qkv, prepare_mask(mask, "varlen", (2, 430), qkv[0])


@pytest.mark.parametrize(("options", "window_size"), [({}, (-1, 0)), ({"window": 9}, (8, 0))])
def test_what_the_cuda_varlen_kernel_is_given(monkeypatch, options, window_size):
    calls = []
    kernel = attention.varlen_attn
    monkeypatch.setattr(attention, "varlen_attn", lambda *a, **k: calls.append((a, k)) or kernel(*a, **k))
    q, k, v, mask = on_meta(SEQ_LENS, **options)
    attend(q, k, v, mask).sum().backward()
    ((args, keywords),) = calls
    assert [tuple(x.shape) for x in args[:5]] == [(860, 4, 16), (860, 2, 16), (860, 2, 16), (8,), (8,)]
    assert args[5:] == (400, 400) and keywords["window_size"] == window_size
    assert k.grad.shape == k.shape


def flash_scores(q, k, cu_seq_q, cu_seq_k, max_q, max_k, *, reach, scale):
    """FlashAttention as it is documented: the last query of a segment stands at its last key."""
    assert (cu_seq_q[0], cu_seq_q[-1], cu_seq_k[0], cu_seq_k[-1]) == (0, len(q), 0, len(k))
    assert max_q >= cu_seq_q.diff().max() and max_k >= cu_seq_k.diff().max()
    assert len(k) <= 2 * 860
    sees = torch.zeros(len(q), len(k), dtype=torch.bool)
    for (top, bottom), (left, right) in zip(pairwise(cu_seq_q), pairwise(cu_seq_k)):
        behind = (torch.arange(top, bottom) - bottom)[:, None] - (torch.arange(left, right) - right)
        sees[top:bottom, left:right] = (behind >= 0) & ((behind <= reach) | (reach == -1))
    scores = torch.einsum("qhd,khd->hqk", q, k.repeat_interleave(2, dim=1)) * (scale or q.shape[-1] ** -0.5)
    return scores.masked_fill(~sees, -torch.inf)


def flash_forward_on_cpu(q, k, v, *layout, **options):
    scores = flash_scores(q, k, *layout, **options)
    return torch.einsum("hqk,khd->qhd", scores.softmax(-1), v.repeat_interleave(2, dim=1)), scores.logsumexp(
        -1
    )


def flash_backward_on_cpu(grad, q, k, v, out, lse, *layout, **options):
    weights = (flash_scores(q, k, *layout, **options) - lse[..., None]).exp()
    along = (
        torch.einsum("qhd,khd->hqk", grad, v.repeat_interleave(2, dim=1)) - (grad * out).sum(-1).T[..., None]
    )
    grad_products = weights * along * (options["scale"] or q.shape[-1] ** -0.5)
    grad_q = torch.einsum("hqk,khd->qhd", grad_products, k.repeat_interleave(2, dim=1))
    grad_kv = torch.einsum("hqk,qhd->khd", grad_products, q), torch.einsum("hqk,qhd->khd", weights, grad)
    return grad_q, *(x.unflatten(1, (2, 2)).sum(2) for x in grad_kv)


@pytest.mark.parametrize("options", [TREES[0], TREES[2], TREES[4]], ids=named)
def test_the_cuda_path_gathers_keys_for_a_few_segments_at_a_time(monkeypatch, options):
    monkeypatch.setattr(compat, "flash_attention", flash_forward_on_cpu)
    monkeypatch.setattr(compat, "flash_attention_backward", flash_backward_on_cpu)
    monkeypatch.setattr(torch.Tensor, "is_cpu", False, raising=False)
    check_against_plain("varlen", options, torch.float32, "cpu", 2e-5)


def test_the_cuda_varlen_path_compiles_once():
    torch.compiler.reset()
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(attend, backend=counter, fullgraph=True)
    for length in (430, 215, 1, 2, 43):
        compiled(*on_meta(torch.full((2, 430 // length), length))).sum().backward()
    assert counter.frame_count == 1


def test_without_a_mask_attention_is_causal():
    q, k, v = heads(shape=(1, 9))
    expected = plain_attention(q, k, v, F.one_hot(torch.arange(9)).cumsum(0).bool())
    torch.testing.assert_close(attend(q, k, v, None), expected.float())


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_heads_too_narrow_for_a_kernel_are_widened_with_no_effect(monkeypatch):
    widths = []

    def flex(q, *args, **options):
        widths.append(q.shape[-1])
        return attention.flex_attention(q, *args, **options)

    monkeypatch.setattr(attention, "_compiled_flex", lambda: flex)
    qkv = [x.detach()[..., :6] for x in heads()]
    expected = plain_attention(*qkv, mask_from_seq_lens(SEQ_LENS, "sdpa")).float()
    torch.testing.assert_close(attend(*qkv, mask_from_seq_lens(SEQ_LENS, "flex")), expected)
    assert widths == [16]
