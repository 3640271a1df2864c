"""Models that are released in MXFP4 or FP8 train on their unpacked weights, and are exported in bfloat16."""

import json
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import transformers
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from tests.model.test_shards import as_rank
from tests.model.transformers.saved import load, save
from tests.model.transformers.test_spec import spec_of
from tests.support.memory import peak_megabytes
from tests.support.quantized import quantize
from tests.support.tiny_models import tiny_model
from tests.training.launch import documents, flags_for, metrics, write_records
from tests.training.test_any_model import STEP, mean_loss_alone, train_all
from torchtitan_packing.cli.main import main
from torchtitan_packing.errors import UserError
from torchtitan_packing.model.hf_files import StoredTensors
from torchtitan_packing.training.distributed.parallelize import build_model

MXFP4 = {"quant_method": "mxfp4"}
FP8 = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [8, 16]}
RUNS = {
    "gpt_oss": (MXFP4, "--checkpoint.initial_load_in_hf_quantized"),
    "deepseek_v3": (FP8, "--lora.rank 4"),
}
MULTI_TOKEN = "model.layers.61.eh_proj.weight"


def edit_tensors(folder, change):
    stored = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    save_file(change(stored), folder / "model.safetensors", {"format": "pt"})


def flags_of(root, model_type):
    start = [
        "--checkpoint.initial_load_path",
        root / model_type / "start",
        "--model.hf_assets_path",
        "builtin",
    ]
    data = ["--training.dataset", root / "data.jsonl"]
    return flags_for(root / model_type, [STEP, start, data, "--optimizer.lr 3e-3", RUNS[model_type][1]])


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A step on two ranks, and the next on one. Returns the folder, and each model's unpacked tensors."""
    root = tmp_path_factory.mktemp("quantized")
    write_records(root / "data.jsonl", documents(40, first_id=3, ids=250))
    unpacked = {}
    for model_type, (settings, _) in RUNS.items():
        start = root / model_type / "start"
        tiny_model(model_type, num_hidden_layers=4).bfloat16().save_pretrained(start)
        if model_type == "deepseek_v3":
            edit_tensors(start, lambda stored: stored | {MULTI_TOKEN: torch.ones(64, 128)})
        unpacked[model_type] = quantize(start, settings)
    for step, ranks in (1, 2), (2, 1):
        commands = [[*flags_of(root, model_type), "--training.steps", str(step)] for model_type in RUNS]
        train_all(root / f"log{step}", commands, ranks=ranks)
    return root, unpacked


def dequantized(folder):
    settings = json.loads((folder / "config.json").read_text())["quantization_config"]
    kind = transformers.Mxfp4Config if settings == MXFP4 else transformers.FineGrainedFP8Config
    return transformers.AutoModelForCausalLM.from_pretrained(
        folder, quantization_config=kind(dequantize=True), dtype=torch.float32, attn_implementation="eager"
    )


@pytest.mark.parametrize("model_type", RUNS)
def test_a_run_starts_from_the_unpacked_weights_and_exports_bfloat16(trained, model_type):
    root, unpacked = trained
    flags = flags_of(root, model_type)
    first, second = (line["loss"] for line in metrics(root / model_type))
    start = dequantized(root / model_type / "start")
    assert first == pytest.approx(mean_loss_alone(start, flags, 1).item(), rel=1e-5)

    export = ["export", "--step", "1", "--job.dump_folder", str(root / model_type)]
    assert main([*export, "--output", "out"]) == 0
    assert "quant" not in Path("out/config.json").read_text()
    exported = load_file("out/model.safetensors")
    assert exported.keys() == unpacked[model_type].keys()
    assert {tensor.dtype for tensor in exported.values()} == {torch.bfloat16}
    if model_type == "deepseek_v3":
        torch.testing.assert_close(exported[MULTI_TOKEN], unpacked[model_type][MULTI_TOKEN].bfloat16())
    assert main([*export, "--output", "exact", "--checkpoint.export_dtype", "float32"]) == 0
    exact = load("exact")
    assert second == pytest.approx(mean_loss_alone(exact, flags, 2).item(), rel=1e-4)
    torch.testing.assert_close(load("out").float().state_dict(), exact.state_dict(), rtol=2**-7, atol=0)


def test_evaluate_scores_the_unpacked_weights(trained, tmp_path, capsys):
    root, _ = trained
    plain = tmp_path / "plain"
    tiny_model("gpt_oss").save_pretrained(plain)
    edit_tensors(plain, lambda _: trained[1]["gpt_oss"])
    flags = (
        f"--validation.dataset {root / 'data.jsonl'} --validation.seq_len 32 --model.hf_assets_path builtin"
    )
    losses = []
    for folder in root / "gpt_oss/start", plain:
        capsys.readouterr()
        assert (
            main(["evaluate", "--json", *flags.split(), "--checkpoint.initial_load_path", str(folder)]) == 0
        )
        losses.append(json.loads(capsys.readouterr().out)["val_loss"])
    assert losses[0] == losses[1]


@contextmanager
def loader_of_rank_2_of_8(folder):
    """Gives an empty share of the model, and the function that loads it."""
    with as_rank(2, 8) as mesh:
        spec = spec_of(pretrained=str(folder))
        model = build_model(spec, mesh, mesh.device, seed=0)
        yield model, partial(spec.load_pretrained, model, str(folder))


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("gpt_oss", MXFP4),
        # The last blocks are cut off, as in DeepSeek-V3's kv_a_proj_with_mqa of 576 rows.
        ("deepseek_v3", FP8 | {"weight_block_size": [24, 48]}),
        ("llama", FP8 | {"weight_block_size": None, "activation_scheme": "static"}),
    ],
)
def test_a_rank_gets_its_shard_of_every_weight(tmp_path, model_type, settings):
    save(model_type, tmp_path)
    save(model_type, tmp_path / "plain")
    unpacked = quantize(tmp_path, settings)
    edit_tensors(tmp_path / "plain", lambda _: unpacked)
    with loader_of_rank_2_of_8(tmp_path) as (model, load_share):
        load_share()
    for name, right in load(tmp_path / "plain").named_parameters():
        weight = model.lm.get_parameter(name)
        assert weight.to_local().equal(right.chunk(8, weight.placements[0].dim)[2]), name
        assert right.ndim < 3 or len(weight.to_local()) == 4  # It has a part of every expert.


@pytest.mark.parametrize(
    ("model_type", "settings", "fields"),
    [("gpt_oss", MXFP4, {"num_local_experts": 64}), ("qwen3_moe", FP8, {"num_experts": 64})],
)
def test_a_rank_unpacks_only_its_own_experts(tmp_path, monkeypatch, model_type, settings, fields):
    stack = save(model_type, tmp_path, **fields).model.layers[0].mlp.experts.gate_up_proj
    quantize(tmp_path, settings)
    # The allocator counts a mapped file whole, though only what is read takes memory.
    mapped = load_file(tmp_path / "model.safetensors")
    opened = safe_open(tmp_path / "model.safetensors", "pt")
    in_memory = SimpleNamespace(keys=opened.keys, get_slice=opened.get_slice, get_tensor=mapped.__getitem__)
    monkeypatch.setattr("torchtitan_packing.model.hf_files.safe_open", lambda *_, **__: in_memory)
    with loader_of_rank_2_of_8(tmp_path) as (_, load_share):
        assert 0 < peak_megabytes(load_share) < 0.5e-6 * stack.nbytes


@pytest.mark.parametrize(
    ("settings", "change", "message"),
    [
        (MXFP4, lambda stored: stored.pop("model.layers.1.mlp.experts.down_proj_scales"), "down_proj_blocks"),
        (FP8, lambda stored: stored.pop("model.layers.1.self_attn.q_proj.weight_scale_inv"), "q_proj.weight"),
        (
            FP8,
            lambda stored: stored.update(
                {"model.layers.1.self_attn.q_proj.weight_scale_inv": torch.ones(3, 3)}
            ),
            r"q_proj.weight .*\[3, 3\]",
        ),
    ],
)
def test_a_packed_tensor_without_fitting_scales_is_refused(tmp_path, settings, change, message):
    save("gpt_oss", tmp_path)
    quantize(tmp_path, settings)
    edit_tensors(tmp_path, lambda stored: (change(stored), stored)[1])
    with loader_of_rank_2_of_8(tmp_path) as (_, load_share), pytest.raises(UserError, match=message):
        load_share()


@pytest.mark.parametrize(
    "fields",
    [
        {"quantization_config": {"quant_method": "gptq", "bits": 4}},
        {"text_config": {"quantization_config": {"quant_method": "compressed-tensors"}}},
        {"quantization_config": {"load_in_4bit": True}},
    ],
)
def test_other_methods_are_refused_with_a_way_forward(tmp_path, fields):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "gemma3"} | fields))
    with pytest.raises(UserError, match="(gptq|compressed-tensors|load_in_4bit).* that it was made from"):
        spec_of(pretrained=str(tmp_path))


def test_other_layouts_of_fp8_are_unpacked(tmp_path):
    """Stacked experts, as in Qwen3-VL, and the FP4 experts and exponents of DeepSeek-V4."""
    stack = torch.arange(2 * 12 * 20).view(2, 12, 20).remainder(7).float()
    scales = torch.arange(1.0, 9).view(2, 2, 2)
    stored = {
        "norm.weight": torch.ones(4),
        "norm.scale": torch.ones(4),
        "experts.down_proj": stack.to(torch.float8_e4m3fn),
        "experts.down_proj_scale_inv": scales,
        "w1.weight": torch.full((2, 32), 0x52, dtype=torch.int8),  # 1 and 3
        "w1.scale": torch.tensor([[1.0, 2], [4, 8]]).to(torch.float8_e8m0fnu),
    }
    save_file(stored, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text(json.dumps({"quantization_config": FP8}))
    right = {
        "norm.weight": torch.ones(4),
        "norm.scale": torch.ones(4),
        "experts.down_proj": stack * torch.kron(scales, torch.ones(1, 8, 16))[:, :12, :20],
        "w1.weight": torch.kron(stored["w1.scale"].float(), torch.tensor([[1.0, 3] * 16])),
    }
    found = StoredTensors(tmp_path)
    torch.testing.assert_close(dict(found), right, atol=0, rtol=0)
    assert found.unpack("experts.down_proj", slice(1, 2)).equal(right["experts.down_proj"][1:])
    assert found.on_meta["w1.weight"].shape == (2, 64)
