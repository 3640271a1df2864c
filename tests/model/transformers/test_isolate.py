import copy
import inspect
import sys
from itertools import pairwise

import pytest
import torch
from torch.distributed.fsdp import fully_shard

transformers = pytest.importorskip("transformers")

from tests.support.tiny_models import PAD, tiny_model  # noqa: E402
from tests.training.one_rank import one_rank  # noqa: E402
from torchtitan_packing.errors import UserError  # noqa: E402
from torchtitan_packing.hf import PackedCausalLMCollator, check_isolation, isolate  # noqa: E402
from torchtitan_packing.model.transformers import (  # noqa: E402
    anatomy,
    attention,
)

COLLATOR = PackedCausalLMCollator(PAD)
# Windows and other thresholds are 16. The second row is padded, and the last batch has the first one's shape.
LAYOUTS, OTHER_LAYOUTS = [[5, 23, 1, 8], [19, 2, 9]], [[20, 17], [3, 30, 4]]

# Each of these is wrong or fails under the collator alone.
LEAKY = [
    *("qwen3_5_text", "qwen3_next", "lfm2", "nemotron_h", "falcon_h1", "granitemoehybrid", "mamba2", "jamba"),
    *("minimax", "llama4_text", "phi3", "bloom"),
]
# A window, a soft cap, sinks, values narrower than keys with a scale of their own, and a multimodal wrapper.
SOUND = ["qwen3_moe", "gemma2", "gpt_oss", "deepseek_v3", "gemma3"]
SOUND += ["deepseek_v32"]  # Its sparse attention needs `isolate` only in some releases of transformers.


def rows_of(layouts):
    generator = torch.Generator().manual_seed(len(layouts[0]))
    return [
        {"input_ids": torch.randint(5, 200, (sum(layout),), generator=generator), "seq_lengths": layout}
        for layout in layouts
    ]


def alone(model, layouts=LAYOUTS):
    documents = [ids for row in rows_of(layouts) for ids in row["input_ids"].split(row["seq_lengths"])]
    return torch.cat([model(input_ids=ids[None], use_cache=False).logits[0] for ids in documents])


def packed(model, layouts=LAYOUTS):
    logits = model(**COLLATOR(rows_of(layouts))).logits
    return torch.cat([row[: sum(layout)] for row, layout in zip(logits, layouts)])


def error(found, right):
    """Of the worst token."""
    return float(((found - right).norm(dim=-1) / right.norm(dim=-1)).max().detach())


def gradient(model, logits):
    model.zero_grad()
    logits.backward(torch.randn(logits.shape, generator=torch.Generator().manual_seed(0)))
    return torch.cat([weight.grad.flatten() for weight in model.parameters() if weight.grad is not None])


@pytest.mark.parametrize("model_type", LEAKY + SOUND)
def test_a_packed_document_has_its_own_logits_and_gradients(model_type):
    model = tiny_model(model_type)
    right = alone(model)
    right_gradient = gradient(model, right)
    if model_type in LEAKY:
        with pytest.raises(UserError, match="hf.isolate"):
            check_isolation(model, COLLATOR, 40)
    isolate(model)
    found = packed(model)
    assert error(found, right) < 1e-4
    assert error(gradient(model, found), right_gradient) < 1e-4
    check_isolation(model, COLLATOR, 40)


def test_a_bias_that_a_mixer_returns_is_kept_in_a_batch_of_one_document():
    model = tiny_model("gpt_neox_japanese")
    right = alone(model, [[9]])
    isolate(model)
    assert error(packed(model, [[9]]), right) < 1e-4


@pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable`")
@pytest.mark.parametrize(("model_type", "reentrant"), [("lfm2", True), ("mamba", False), ("gemma2", False)])
def test_checkpointed_blocks_see_their_own_batch(model_type, reentrant):
    """Three calls wait for one backward pass, and a fourth comes between."""
    model = tiny_model(model_type, **{"num_hidden_layers": 1} if model_type == "mamba" else {}).train()
    whole = rows_of(LAYOUTS)[0]["input_ids"].expand(2, -1)

    def logits(way):
        first, unpacked = way(model, LAYOUTS), model(whole, use_cache=False).logits[0]
        return torch.cat([first, unpacked, way(model, OTHER_LAYOUTS)])

    right = gradient(model, logits(alone))
    isolate(model)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    found = logits(packed)
    with torch.no_grad():
        packed(model, [[2, 2]])
    assert error(gradient(model, found), right) < 1e-4


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
def test_plain_attention_runs_on_our_back_end_with_no_dense_mask(attention, monkeypatch):
    model, masks = tiny_model("qwen3", layer_types=["full_attention", "sliding_attention"] * 2), []
    model.set_attn_implementation(attention)
    right, handle = alone(model), isolate(model)
    attend = handle.attend
    handle.attend = lambda *arguments: masks.append(arguments[-1]) or attend(*arguments)
    monkeypatch.setattr(transformers.masking_utils, "_non_vmap_expansion_sdpa", None)
    assert error(packed(model), right) < 1e-4
    assert [mask.window for mask in masks] == [None, 16, None, 16]
    assert handle.beyond_plain_attention is None
    isolate(model, "sdpa")
    assert error(packed(model), right) < 1e-4 and len(masks) == 4


@torch.no_grad()
def test_a_shared_config_or_a_later_choice_of_attention_opens_no_leak():
    model = tiny_model("llama")
    right, twin = alone(model), type(model)(model.config)
    isolate(model)
    handle = isolate(twin)
    packed(twin)
    handle.remove()
    assert error(packed(model), right) < 1e-4
    model.set_attn_implementation("eager")
    assert error(packed(model), right) < 1e-4


def test_a_mask_follows_its_layer_to_another_device():
    model, masks = tiny_model("llama"), []
    isolate(model)
    model.model.layers[0].register_forward_pre_hook(
        lambda _, __, kwargs: masks.append(kwargs["attention_mask"].to("meta")), with_kwargs=True
    )
    packed(model)
    assert masks[0].ours.shape == (2, 37) and masks[0].ours.cu_seq_q.is_meta


def test_what_is_not_plain_is_named():
    def beyond(model_type):
        return isolate(tiny_model(model_type)).beyond_plain_attention

    assert [beyond(name) for name in ("lfm2", "gemma2", "gpt_oss", "gpt2", "bloom")] == [
        "Lfm2ShortConv layers",
        "attn_logit_softcapping = 50.0",
        "attention sinks",
        "attn_pdrop = 0.1",
        "layers that take no document boundaries",
    ]


def test_attention_dropout_still_drops():
    model = tiny_model("llama", attention_dropout=0.5)
    isolate(model)
    assert error(packed(model.train()), packed(model.eval())) > 0.01


def test_autocast():
    model = tiny_model("qwen3")
    right = alone(model)
    isolate(model)
    with torch.autocast("cpu", torch.bfloat16):
        assert 1e-4 < error(packed(model).float(), right) < 0.1
        check_isolation(model, COLLATOR)


@torch.no_grad()
def test_other_calls_and_the_state_dict_are_unchanged_and_remove_undoes_it():
    model, ids = tiny_model("lfm2"), torch.tensor([[PAD, PAD, 7, 8, 9], [10, 11, 12, 13, 14]])

    def facts():
        mask = (ids != PAD).long()
        tokens = model.generate(ids, attention_mask=mask, max_new_tokens=3, do_sample=False)
        logits = model(ids, mask).logits.tolist(), model(ids).logits.tolist()
        return tokens.tolist(), logits, list(model.state_dict()), inspect.signature(model.forward)

    def attributes():
        return [set(vars(module)) for module in model.modules()], model.config._attn_implementation

    before, untouched, leaky = facts(), attributes(), packed(model)
    isolate(model)
    handle = isolate(model)
    assert error(packed(model), leaky) > 0.01 and facts() == before
    handle.remove()
    assert torch.equal(packed(model), leaky) and attributes() == untouched


@torch.no_grad()
def test_copies_wrappers_and_adapters():
    peft = pytest.importorskip("peft")
    model = tiny_model("lfm2")
    handle = isolate(model)
    twin = copy.deepcopy(model)
    twin.model.layers[0].conv.in_proj.weight.mul_(2)
    assert error(packed(twin), alone(twin)) < 1e-4 < error(packed(twin), packed(model))

    inner = model.forward
    model.forward = outer = lambda **batch: inner(**batch)
    handle.remove()
    assert model.forward is outer and error(packed(model), alone(model)) > 0.01

    adapted = peft.get_peft_model(model, peft.LoraConfig(target_modules=["in_proj"], init_lora_weights=False))
    isolate(adapted)
    assert error(packed(adapted), alone(adapted)) < 1e-4
    check_isolation(adapted, COLLATOR, 40)


@torch.no_grad()
def test_every_form_of_boundaries():
    model = tiny_model("lfm2")
    isolate(model)
    batch = COLLATOR(rows_of(LAYOUTS))
    ids, seq_lens, right = batch["input_ids"], torch.tensor([LAYOUTS[0], [*LAYOUTS[1], 7]]), model(**batch)
    assert torch.equal(model(ids, seq_lens=seq_lens).logits, right.logits)
    assert torch.equal(model(ids, position_ids=batch["position_ids"]).logits, right.logits)
    hidden = model.model(inputs_embeds=model.model.embed_tokens(ids), seq_lens=seq_lens).last_hidden_state
    assert torch.equal(model.lm_head(hidden), right.logits)
    with pytest.raises(UserError, match="ends at 74, and does not fit this batch of 1 rows of 37"):
        model(**batch | {"input_ids": ids[:1]})
    with pytest.raises(UserError, match="images"):
        model(**batch, pixel_values=torch.zeros(1))
    with pytest.raises(UserError, match="not Linear"):
        isolate(model.lm_head)


def test_sharded_blocks_that_would_hang_are_refused(monkeypatch):
    model = tiny_model("bloom")
    isolate(model)
    with one_rank():
        fully_shard(model.transformer.h[0])
        monkeypatch.setattr(torch.distributed, "get_world_size", lambda: 2)
        with pytest.raises(UserError, match="BloomModel runs once for each document.*without packing"):
            packed(model)


@torch.no_grad()
def test_fused_kernels_get_the_boundaries_in_one_call(monkeypatch):
    """Stand-ins for the CUDA kernels, which restart where their own arguments say."""
    model, calls = tiny_model("qwen3_5_text"), []
    right, file = alone(model), transformers.models.qwen3_5.modeling_qwen3_5
    convolve, delta_rule = file.causal_conv1d_fn, file.torch_chunk_gated_delta_rule

    def fused_convolution(x, weight, bias, activation, seq_idx, **_):
        assert len(x) == 1 and seq_idx.dtype == torch.int32
        parts = x.split(seq_idx[0].bincount().tolist(), dim=2)
        return torch.cat([convolve(part, weight, bias, activation) for part in parts], dim=2)

    def fused_delta_rule(q, k, v, g, beta, cu_seqlens, **_):
        calls.append(cu_seqlens.tolist())
        parts = ([x[:, start:end] for x in (q, k, v, g, beta)] for start, end in pairwise(calls[-1]))
        return torch.cat([delta_rule(*part, use_qk_l2norm_in_kernel=True)[0] for part in parts], dim=1), None

    monkeypatch.setattr(file, "causal_conv1d_fn", fused_convolution)
    monkeypatch.setattr(file, "torch_chunk_gated_delta_rule", fused_delta_rule)
    monkeypatch.setattr(anatomy, "_runs_on", lambda package, device_type: True)
    isolate(model)
    assert error(packed(model), right) < 1e-4
    assert calls == [[0, 5, 28, 29, 37, 56, 58, 67, 74]] * 2
    # Mamba 1's fused scan takes no boundaries.
    assert not anatomy.has_fused_kernels(tiny_model("mamba").backbone.layers[0].mixer, "cuda")


def fuse_mamba2(monkeypatch, model, ignored_by=None):
    """Stand-ins for the CUDA kernels. Like the real scan, this one rounds a running sum over each chunk."""
    file, widths = sys.modules[type(model).__module__], []
    convolve, scan = file.causal_conv1d_fn, file.mamba2_chunk_scan

    def lengths(seq_idx, kernel):
        return 2**30 if seq_idx is None or kernel == ignored_by else seq_idx[0].bincount().tolist()

    def fused_convolution(x, weight, bias, activation, seq_idx=None, **_):
        parts = x.split(lengths(seq_idx, "convolution"), dim=2)
        return torch.cat([convolve(part, weight, bias, activation) for part in parts], dim=2)

    def fused_scan(x, dt, A, B, C, chunk_size, D, dt_bias, seq_idx=None, **_):
        widths.append(x.shape[1])
        dt = torch.nn.functional.softplus(dt + dt_bias).float()
        sums = (chunk.cumsum(1).half().float() for chunk in dt.split(chunk_size, dim=1))
        dt = torch.cat([total.diff(dim=1, prepend=0 * total[:, :1]) for total in sums], dim=1)
        parts = zip(*(each.split(lengths(seq_idx, "scan"), dim=1) for each in (x, dt, B, C)))
        return torch.cat([scan(x, dt, A, B, C, chunk_size, D) for x, dt, B, C in parts], dim=1)

    monkeypatch.setattr(file, "causal_conv1d_fn", fused_convolution)
    monkeypatch.setattr(file, "mamba2_chunk_scan", fused_scan)
    monkeypatch.setattr(file, "mamba2_split_conv1d_scan_combined", lambda *args, **_: None)
    monkeypatch.setattr(anatomy, "_runs_on", lambda package, device_type: True)
    return widths


@pytest.mark.parametrize("model_type", ["mamba2", "bamba", "falcon_h1", "nemotron_h"])
def test_the_rounding_of_mamba2s_kernel_is_not_taken_for_a_leak(monkeypatch, model_type):
    model = tiny_model(model_type)
    right, widths = alone(model), fuse_mamba2(monkeypatch, model)
    isolate(model)
    check_isolation(model.bfloat16(), COLLATOR, 64)
    assert error(packed(model.float()), right) < 0.05
    widths.clear()
    packed(model.train())
    assert set(widths) == {74}  # Training pays for no padding.


@pytest.mark.parametrize("kernel", ["convolution", "scan"])
def test_a_mamba2_kernel_that_ignores_the_boundaries_is_refused(monkeypatch, kernel):
    model = tiny_model("mamba2").bfloat16()
    fuse_mamba2(monkeypatch, model, ignored_by=kernel)
    isolate(model)
    with pytest.raises(UserError, match="depend on another's tokens"):
        check_isolation(model, COLLATOR, 64)


@pytest.mark.gpu
@pytest.mark.parametrize("model_type", ["qwen3", "qwen3_5_text", "lfm2", "nemotron_h", "deepseek_v3"])
def test_on_cuda_with_whatever_kernels_are_installed(model_type):
    model = tiny_model(model_type).to("cuda", torch.bfloat16)
    isolate(model)
    check_isolation(model, COLLATOR, 512)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "model_type",
    ["gemma2", "vaultgemma", "gpt_oss", "granite_swa", "granitemoe_swa", "mimo_v2_flash", "flint"],
)
def test_soft_caps_and_sinks_run_in_one_call_on_cuda_with_the_gradients_of_each_document_alone(
    model_type, monkeypatch
):
    capped = {"attn_logit_softcapping": 0.1} if "gemma" in model_type else {}
    alone = tiny_model(model_type, **capped).cuda()
    packed = copy.deepcopy(alone)
    isolate(packed)
    monkeypatch.setattr(attention, "once_a_segment", None)
    lengths = [200, 1, 55]
    tokens = torch.randint(3, 256, (1, sum(lengths)), device="cuda")
    ours = packed(input_ids=tokens, seq_lens=torch.tensor([lengths])).logits
    theirs = torch.cat([alone(input_ids=ids, use_cache=False).logits for ids in tokens.split(lengths, 1)], 1)
    direction = torch.randn_like(ours)
    results = [
        [logits, *torch.autograd.grad(logits, list(model.parameters()), direction, materialize_grads=True)]
        for model, logits in ((packed, ours), (alone, theirs))
    ]
    for found, right in zip(*results):
        assert (found - right).norm() <= 1e-3 * right.norm() + 1e-5
