"""transformers models behind the spec, on one rank. tests/training/test_any_model.py has whole runs."""

import json
from functools import partial

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch._dynamo.utils import counters
from torch.utils.flop_counter import FlopCounterMode

from tests.model.transformers.saved import assert_same_gradients, loss_alone, save, save_multimodal
from tests.support.memory import peak_megabytes
from tests.support.tiny_models import tiny_config
from tests.training.one_rank import gradients, one_rank, whole
from torchtitan_packing.batch import post_dataloading_process
from torchtitan_packing.errors import UserError
from torchtitan_packing.model.settings import LoRASettings
from torchtitan_packing.model.spec import ModelSettings, RowSplit
from torchtitan_packing.model.transformers.config import overridden
from torchtitan_packing.model.transformers.spec import TransformersSpec
from torchtitan_packing.training.distributed import parallelize
from torchtitan_packing.training.distributed.parallelize import build_model, clip_gradients
from torchtitan_packing.training.forward import make_loss
from torchtitan_packing.training.probe import observe, probe_isolation


@pytest.fixture
def mesh():
    with one_rank() as mesh:
        yield mesh


def spec_of(**settings):
    return TransformersSpec.from_settings(ModelSettings(**{"flavor": "", "vocab_size": 256} | settings))


def fresh(model_type, folder, fields=None, **settings):
    tiny_config(model_type, **fields or {}).save_pretrained(folder)
    return spec_of(assets=str(folder), **settings)


def loaded(folder, mesh, settings=None, **options):
    spec = spec_of(pretrained=str(folder), **settings or {})
    model = build_model(spec, mesh, mesh.device, seed=0, **options)
    spec.load_pretrained(model, str(folder))
    return model.eval()


def rows(seq_lens=((19, 3, 2), (7, 11, 6))):
    """The last segment of each row is padding."""
    tokens, labels = torch.randint(3, 256, (2, 2, 24), generator=torch.Generator().manual_seed(0))
    for row, lengths in enumerate(seq_lens):
        labels[row, 24 - lengths[-1] :] = -100
    return {"input": tokens, "seq_lens": torch.tensor(seq_lens)}, labels


def check_step(model, reference, mesh, batch, labels, compile_backend=None):
    right = loss_alone(reference, batch, labels)
    right.backward()
    total = make_loss(model, mesh, compile_backend)(batch, labels).total
    total.backward()
    assert total.item() == pytest.approx(right.item(), rel=1e-5)
    assert_same_gradients(gradients(model), reference)


@pytest.mark.parametrize(
    ("model_type", "fields", "checkpointing"),
    [
        ("phi", {}, "none"),  # a bias
        ("granite", {"logits_scaling": 4.0}, "selective"),
        ("gpt_neox", {}, "full"),  # stores its LM head under another name
        ("mamba2", {}, "full"),
        ("llama4_text", {}, "full"),  # names itself, with its head, as its decoder
    ],
)
def test_the_loss_and_gradients_are_the_models_own(tmp_path, mesh, model_type, fields, checkpointing):
    reference = save(model_type, tmp_path, **fields)
    check_step(loaded(tmp_path, mesh, ac_mode=checkpointing, ac_option="op"), reference, mesh, *rows())


@pytest.mark.parametrize("model_type", ["qwen3", "mixtral"])
def test_plain_attention_compiles_once(tmp_path, mesh, model_type):
    reference = save(
        model_type, tmp_path, num_hidden_layers=2, **({"layer_types": None} if model_type == "qwen3" else {})
    )
    model = loaded(tmp_path, mesh, ac_mode="full", compile_backend="aot_eager")
    counters.clear()
    check_step(model, reference, mesh, *rows())
    graphs = counters["stats"]["unique_graphs"]
    make_loss(model, mesh)(*rows(((1, 2, 3, 17, 1), (0, 0, 0, 20, 4)))).total.backward()
    assert counters["stats"]["unique_graphs"] == graphs > 0


@pytest.mark.parametrize("model_type", ["gpt2", "mamba2", "apertus"])
def test_fresh_weights_follow_the_models_own_rules_and_the_seed(tmp_path, mesh, model_type):
    spec = fresh(model_type, tmp_path)
    first, again, other = (
        whole(build_model(spec, mesh, mesh.device, seed=seed).lm.named_parameters()) for seed in (1, 1, 2)
    )
    torch.manual_seed(0)
    for name, right in transformers.AutoModelForCausalLM.from_config(spec.config).named_parameters():
        assert first[name].equal(again[name]), name
        if right.numel() > 1000:
            assert first[name].std().item() == pytest.approx(right.std().item(), rel=0.1), name
            assert not first[name].equal(other[name]), name
        elif name.endswith(("A_log", ".D", "norm.weight", "alpha_p")):
            assert first[name].equal(right), name
    matrices = [weight for weight in first.values() if weight.numel() > 1000]
    assert len({weight.flatten()[100].item() for weight in matrices}) == len(matrices)


def test_no_whole_model_is_held_while_drawing_or_loading(tmp_path, mesh):
    reference = save("mixtral", tmp_path, num_hidden_layers=8)
    # The allocator counts a mapped file whole, though only what is read takes memory.
    reference.save_pretrained(tmp_path, max_shard_size="40kB")
    (tmp_path / "model.safetensors").unlink(missing_ok=True)
    spec = spec_of(pretrained=str(tmp_path))
    model = build_model(spec, mesh, mesh.device, seed=0)
    megabytes = 4e-6 * reference.num_parameters()
    assert 0 < peak_megabytes(lambda: spec.init_weights(model, 0)) < megabytes / 2
    assert 0 < peak_megabytes(lambda: spec.load_pretrained(model, str(tmp_path))) < megabytes / 2


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            lambda stored: stored.pop("model.norm.weight"),
            "lacks 1 of the model's weights, such as 'model.norm.weight'",
        ),
        (
            lambda stored: stored.update({"model.norm.weight": torch.ones(3)}),
            r"is \[3\], but the model's is \[64\]",
        ),
        (
            lambda stored: stored.pop("model.layers.1.block_sparse_moe.experts.2.w1.weight"),
            "layers.1.mlp.experts",
        ),
    ],
)
def test_stored_weights_that_do_not_fit_are_refused(tmp_path, mesh, change, message):
    save("mixtral", tmp_path, num_hidden_layers=2, tie_word_embeddings=True)
    stored = {name: tensor.clone() for name, tensor in load_file(tmp_path / "model.safetensors").items()}
    change(stored)
    save_file(stored, tmp_path / "model.safetensors")
    with pytest.raises(UserError, match=message):
        loaded(tmp_path, mesh)


def test_stored_weights_with_no_place_are_named(tmp_path, mesh, caplog):
    save("gpt2", tmp_path)
    caplog.set_level("INFO")
    with pytest.raises(UserError, match="overrides adds weights .* 'transformer.h.4."):
        loaded(tmp_path, mesh, {"overrides": {"num_hidden_layers": 5}})
    loaded(tmp_path, mesh, {"overrides": {"num_hidden_layers": 3}})
    assert "no place for 12 stored tensors" in caplog.text and "transformer.h.3." in caplog.text


@pytest.mark.parametrize(
    ("fields", "overrides", "written"),
    [
        (
            {"rope_theta": 1e6, "rope_scaling": {"type": "yarn", "factor": 2.0}},
            {"rope_parameters": {"factor": 4.0, "rope_theta": 5.0}},
            {"rope_theta": 5.0, "rope_scaling": {"type": "yarn", "factor": 4.0}},
        ),
        (
            {"rope_scaling": {"type": "yarn", "factor": 2.0}},
            {"rope_scaling": {"type": "linear"}},
            {"rope_scaling": {"type": "linear", "rope_type": "linear", "factor": 2.0}},
        ),
        (
            {"rope_parameters": {"rope_type": "default", "rope_theta": 1e6}},
            {"rope_theta": 5.0},
            {"rope_parameters": {"rope_type": "default", "rope_theta": 5.0}},
        ),
        (
            {"model_type": "gpt_neox", "rotary_emb_base": 10000, "rotary_pct": 0.25},
            {"rope_theta": 5.0, "partial_rotary_factor": 0.5},
            {"rotary_emb_base": 5.0, "rotary_pct": 0.5},
        ),
        (
            {"model_type": "gemma3_text", "rope_theta": 1e6, "rope_local_base_freq": 1e4},
            {"rope_scaling": {"rope_type": "linear", "factor": 2.0}},
            {"rope_scaling": {"rope_type": "linear", "factor": 2.0}},
        ),
        (
            {"model_type": "gemma3_text", "rope_theta": 1e6, "rope_local_base_freq": 1e4},
            {"rope_parameters": {"sliding_attention": {"rope_theta": 5.0}}},
            {"rope_local_base_freq": 5.0},
        ),
        ({"model_type": "qwen3_moe", "num_experts": 8}, {"num_local_experts": 4}, {"num_experts": 4}),
        ({"model_type": "qwen2_5_vl", "hidden_size": 64}, {"hidden_size": 128}, {"hidden_size": 128}),
    ],
)
def test_an_override_of_any_spelling_is_written_in_the_files_spelling(fields, overrides, written):
    fields = {"model_type": "qwen2"} | fields
    assert overridden(fields, overrides) == fields | written


@pytest.mark.parametrize(
    ("model_type", "dtype", "checkpointing"),
    [
        ("deepseek_v3", torch.float32, "selective"),  # a router, which is a module of its own
        ("deepseek_v3", torch.bfloat16, "full"),
        ("kimi_linear", torch.float32, "full"),  # dt_bias, in a module with other weights
        ("flint", torch.bfloat16, "selective"),  # attention sinks
    ],
)
def test_each_weight_computes_in_the_dtype_that_transformers_gives_it(
    tmp_path, mesh, model_type, dtype, checkpointing
):
    save(model_type, tmp_path)
    right = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.bfloat16).state_dict()
    model = loaded(
        tmp_path, mesh, dtype=dtype, param_dtype=torch.bfloat16, ac_mode=checkpointing, ac_option="op"
    )
    seen = {}

    def look(name, module, *_):
        seen.update({n: w.detach().clone() for n, w in module.named_parameters(name, recurse=False)})

    for name, module in model.lm.model.named_modules(prefix="model"):
        module.register_forward_hook(partial(look, name), prepend=True)
    make_loss(model, mesh)(*rows()).total.backward()
    assert {weight.dtype for weight in seen.values()} == {torch.bfloat16, torch.float32}
    assert [
        name for name, w in seen.items() if w.dtype != right[name].dtype or not w.equal(right[name])
    ] == []
    in_float32 = [model.lm.get_parameter(name) for name in seen if right[name].dtype == torch.float32]
    assert all(weight.grad.full_tensor().any() for weight in in_float32)
    assert clip_gradients(model, 1.0) > 0


@pytest.mark.parametrize(
    "model_type",
    [
        "deepseek_v4",  # a linear layer that works on groups of heads
        "inkling_text",  # peft scales the adapter of a lone expert in place
    ],
)
def test_default_adapters_train_under_checkpointing_for_each_operator(tmp_path, mesh, model_type):
    right = loss_alone(save(model_type, tmp_path), *rows())
    model = loaded(tmp_path, mesh, {"lora": LoRASettings(rank=2)}, ac_mode="selective", ac_option="op")
    total = make_loss(model, mesh)(*rows()).total
    total.backward()
    assert total.item() == pytest.approx(right.item(), rel=1e-5) and clip_gradients(model, 1.0) > 0


def test_a_float32_tower_is_not_gathered_for_text(tmp_path, mesh, monkeypatch):
    kind = type(save_multimodal("gemma3", tmp_path))
    monkeypatch.setattr(kind, "_keep_in_fp32_modules_strict", ["vision_tower", "q_norm"])
    model = loaded(tmp_path, mesh, dtype=torch.bfloat16, param_dtype=torch.bfloat16)
    tower, seen = model.lm.model.vision_tower, set()
    model.lm.model.language_model.register_forward_pre_hook(
        lambda *_: seen.update((type(weight).__name__, weight.dtype) for weight in tower.parameters())
    )
    make_loss(model, mesh)(*rows()).total.backward()
    assert seen == {("DTensor", torch.float32)}


def test_cpu_offload_leaves_buffers_on_the_device(tmp_path, mesh, monkeypatch):
    """The meta device stands in for a GPU."""
    monkeypatch.setattr(
        parallelize, "CPUOffloadPolicy", partial(parallelize.CPUOffloadPolicy, pin_memory=False)
    )
    spec = fresh("deepseek_v3", tmp_path, {"num_hidden_layers": 2}, overrides={"attn_type": "sdpa"})
    router = (
        build_model(spec, mesh, torch.device("meta"), seed=0, cpu_offload=True).lm.model.layers[1].mlp.gate
    )
    assert router.e_score_correction_bias.is_meta and router.weight.to_local().is_cpu


def test_a_released_checkpoints_lora_has_no_adapters_on_experts(tmp_path):
    spec = fresh("qwen3_moe", tmp_path, lora=LoRASettings(rank=2))
    released = spec.describe() | {"lora": {"rank": 2, "alpha": None, "dropout": 0.0, "targets": ()}}
    resumed = spec_of(continued=released, lora=LoRASettings(rank=2))
    adapted = [
        {name.split(".")[4] for name in s.build().state_dict() if "lora_A" in name} for s in (spec, resumed)
    ]
    assert adapted == [{"self_attn", "mlp"}, {"self_attn"}] and resumed.describe() == released


def test_overrides_reach_nested_and_derived_fields(tmp_path):
    fields = {
        "model_type": "qwen3",
        "vocab_size": 100,
        "rope_parameters": {"rope_type": "linear", "factor": 2.0},
    }
    (tmp_path / "config.json").write_text(json.dumps(fields))
    overrides = {
        "num_hidden_layers": 1,
        "rope_parameters": {"factor": 4.0},
        "max_seq_len": 99,
        "attn_type": "sdpa",
    }
    spec = spec_of(assets=str(tmp_path / "config.json"), overrides=overrides)
    assert (spec.vocab_size, spec.max_seq_len, spec.attn_type) == (256, 99, "sdpa")
    assert spec.config.layer_types == ["full_attention"]
    assert spec.config.rope_parameters.items() >= {"rope_type": "linear", "factor": 4.0}.items()
    assert TransformersSpec.from_description(json.loads(json.dumps(spec.describe()))).config == spec.config
    grown = fresh("gemma4_text", tmp_path, vocab_size=300).config
    assert grown.vocab_size == grown.vocab_size_per_layer_input == 300
    assert fresh("gemma3", tmp_path, overrides={"sliding_window": 5}).config.text_config.sliding_window == 5


@pytest.mark.parametrize(
    ("fields", "settings", "message"),
    [
        ({"model_type": "qwen99"}, {}, "model_type = 'qwen99', which this release of transformers lacks"),
        ({"model_type": "t5"}, {}, "model_type = 't5', which is no causal language model"),
        ({"quantization_config": {"bits": 4}}, {}, "Give unquantized weights"),
        ({}, {"overrides": {"dim": 3}}, "dim is set .* but Qwen3Config has no such field"),
        ({}, {"overrides": {"hidden_size": "wide"}}, "cannot read the model's config: .*hidden_size"),
        ({"model_type": "bamba", "z_loss_coefficient": 0.1}, {}, "such as a z-loss"),
        ({"model_type": "dory"}, {}, "DoryForCausalLM has logit_scale beside its LM head"),
        ({}, {"lora": LoRASettings(rank=2, targets=("lm_head",))}, "names 'lm_head'; .* are q_proj, k_proj"),
        ({}, {"overrides": {"sliding_window": 9}}, "sliding_window = 9, but the model keeps it at None"),
        ({}, {"assets": "builtin"}, "needs a model"),
    ],
)
def test_what_cannot_be_trained_is_refused_by_name(tmp_path, fields, settings, message):
    (tmp_path / "config.json").write_text(
        json.dumps({"model_type": "qwen3", "num_hidden_layers": 1} | fields)
    )
    with pytest.raises(UserError, match=message):
        spec_of(**{"assets": str(tmp_path)} | settings).build()


def test_a_head_that_does_more_than_scale_and_cap_is_refused(tmp_path, monkeypatch):
    forward = transformers.Qwen3ForCausalLM.forward

    def clamped(self, **inputs):
        result = forward(self, **inputs)
        result.logits = result.logits.clamp(-9, 9)
        return result

    monkeypatch.setattr(transformers.Qwen3ForCausalLM, "forward", clamped)
    with pytest.raises(UserError, match="Qwen3ForCausalLM does more to its logits"):
        fresh("qwen3", tmp_path)


@pytest.mark.parametrize(
    ("model_type", "attn_type", "cause"),
    [
        ("lfm2", "auto", "Lfm2ShortConv layers"),
        ("gemma2", "sdpa", "attn_logit_softcapping = 50.* Use 'auto'"),
    ],
)
def test_context_parallelism_is_refused_beyond_our_attention(tmp_path, model_type, attn_type, cause):
    spec = fresh(model_type, tmp_path, overrides={"attn_type": attn_type})
    with pytest.raises(UserError, match=f"context_parallel_degree is 2, .* has {cause}"):
        spec.split_rows(spec.build(), RowSplit(2, None, None))


def test_split_rows_are_refused_where_a_model_lays_its_own_mask_over_ours(tmp_path):
    spec = fresh("falcon", tmp_path)
    with torch.device("meta"):
        model = spec.build()
    with pytest.raises(UserError, match="context_parallel_degree"):
        spec.split_rows(model, RowSplit(2, lambda x: x.chunk(2, 1)[0], partial))
        batch, _ = rows()
        inputs, _, extra_inputs, extra_kwargs = post_dataloading_process(batch, None, model)
        model(inputs, **extra_inputs, **extra_kwargs, head=None)


@pytest.mark.parametrize("model_type", ["qwen3", "granite_swa"])
def test_the_probe_reads_the_positions_that_reach_rope(tmp_path, mesh, model_type):
    spec = fresh(model_type, tmp_path)
    model = build_model(spec, mesh, mesh.device, seed=0)
    _, positions = observe(spec, model, mesh, rows([(20, 4), (1, 23)])[0])
    assert positions.tolist() == [[*range(20), *range(4)], [0, *range(23)]]


def test_a_model_that_cannot_compute_in_bfloat16_is_refused_by_name(tmp_path, mesh):
    spec = fresh("minimax", tmp_path)
    model = build_model(spec, mesh, mesh.device, seed=0, param_dtype=torch.bfloat16)
    with pytest.raises(UserError, match='mixed_precision_param = "float32"'):
        probe_isolation(spec, model, mesh, 32)


def test_flops_count_the_chosen_experts_and_the_pairs_that_masks_allow(tmp_path):
    spec = fresh("mixtral", tmp_path, {"sliding_window": 4})
    model = transformers.AutoModelForCausalLM.from_config(
        spec.config, attn_implementation="eager", experts_implementation="eager"
    )
    with FlopCounterMode(display=False) as counter:
        model(torch.arange(10)[None]).logits.sum().backward()
    products = counter.get_flop_counts()["Global"][torch.ops.aten.mm]
    pairs = (1 + 2 + 3) + (1 + 2 + 3 + 4 * 4)
    assert spec.flops(torch.tensor([[3, 7]])) == products + 4 * 12 * 64 * pairs


def test_a_miniature_keeps_every_kind_of_layer(tmp_path):
    kinds = ["conv", "conv", "full_attention"] * 3
    small = fresh("lfm2", tmp_path, {"num_hidden_layers": 9, "layer_types": kinds}).miniature("sdpa")
    assert (small.config.layer_types, small.attn_type) == (kinds[:3], "sdpa")


@pytest.mark.parametrize("compile_backend", [None, "aot_eager"])
def test_experts_of_any_width_train(tmp_path, mesh, compile_backend):
    reference = save("qwen3_moe", tmp_path, moe_intermediate_size=30, num_hidden_layers=1)
    reference.set_experts_implementation("eager")
    check_step(loaded(tmp_path, mesh, compile_backend=compile_backend), reference, mesh, *rows())
    model = loaded(tmp_path, mesh, param_dtype=torch.bfloat16, compile_backend=compile_backend)
    make_loss(model, mesh)(*rows()).total.backward()
    assert all(gradient.isfinite().all() for gradient in gradients(model).values())
