"""Sharding, checkpointing and compiling on one rank. `test_many_ranks.py` has the rest."""

import pytest
import torch
from torch._dynamo.utils import counters

from tests.model.reference import logits_alone, loss_and_gradients, plain_config, random_batch, small_config
from tests.support.memory import peak_megabytes
from tests.training.one_rank import build_model, gradients, make_loss, one_rank, probe_isolation, whole
from torchtitan_packing.errors import UserError
from torchtitan_packing.model.decoder.config import FLAVORS
from torchtitan_packing.model.decoder.model import Decoder
from torchtitan_packing.training.distributed import blocks
from torchtitan_packing.training.distributed.mesh import build_mesh
from torchtitan_packing.training.distributed.parallelize import clip_gradients

ROWS = [[9, 1, 17, 5], [2, 30, 0, 0]]
CHECKPOINTING = [("none", "2"), ("full", "2"), ("selective", "2"), ("selective", "op")]


@pytest.fixture
def mesh():
    with one_rank() as mesh:
        yield mesh


def check_step(mesh, config, rows=ROWS, tolerance=1e-4, **options):
    """Builds a model, and compares a step of it with each document alone in a plain float32 one."""
    model = build_model(config, mesh, mesh.device, seed=3, **options)
    plain = Decoder(config)
    plain.load_state_dict(whole(model.state_dict().items()))
    batch, labels = random_batch(rows)
    expected_loss, expected = loss_and_gradients(plain, logits_alone(plain, batch), labels)

    assert probe_isolation(model, mesh, labels.shape[1], len(labels)) < tolerance
    loss = make_loss(model, mesh, options.get("compile_backend"))
    mean = loss(batch, labels) / labels.numel()
    mean.backward()
    assert mean.item() == pytest.approx(expected_loss.item(), rel=tolerance)
    found = gradients(model)
    assert found.keys() == expected.keys()
    for name, right in expected.items():
        assert (found[name].cpu() - right).norm() < tolerance * right.norm(), name
    return model, loss


@pytest.mark.parametrize(("mode", "option"), CHECKPOINTING)
@pytest.mark.parametrize("attn_type", ["sdpa", "varlen"])
def test_checkpointing_keeps_documents_apart(mesh, attn_type, mode, option):
    config = small_config(attn_type=attn_type, enable_weight_tying=attn_type == "varlen")
    check_step(mesh, config, ac_mode=mode, ac_option=option)


@pytest.mark.parametrize(
    ("attn_type", "mode", "option"), [("sdpa", "full", "2"), ("varlen", "selective", "op")]
)
def test_compiled_blocks_are_right_and_compile_once(mesh, attn_type, mode, option):
    counters.clear()
    config = small_config(attn_type=attn_type, layer_kinds=("full", "chunked"))
    _, loss = check_step(mesh, config, ac_mode=mode, ac_option=option, compile_backend="aot_eager")
    # One graph serves the blocks, in the probe and in training, and one the loss.
    assert counters["stats"]["unique_graphs"] == 2
    with torch.compiler.set_stance("fail_on_recompile"):
        for count in range(20):
            loss(*random_batch([[1] * count + [32 - count], [32] + [0] * count])).backward()


def test_a_batch_of_another_shape_gets_static_kernels_of_its_own(mesh):
    varying = []

    def backend(graph, inputs):
        shapes = (node.meta["example_value"] for node in graph.graph.find_nodes(op="placeholder"))
        floats = (x for x in shapes if torch.is_tensor(x) and x.is_floating_point())
        varying.append(any(not isinstance(size, int) for x in floats for size in x.shape))
        return graph

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(blocks, "check_compile_backend", lambda _: None)
        model = build_model(plain_config(n_layers=1), mesh, mesh.device, seed=0, compile_backend=backend)
    loss = make_loss(model, mesh, backend)
    loss(*random_batch(ROWS)).backward()
    with torch.no_grad():
        loss(*random_batch([[5, 19]] * 3))
    assert varying == [False] * 4  # a block and the loss, for each shape


@pytest.mark.gpu
@pytest.mark.parametrize("compile_backend", [None, "inductor"])
@pytest.mark.parametrize(("mode", "option"), CHECKPOINTING)
@pytest.mark.parametrize("attn_type", ["sdpa", "flex", "varlen"])
def test_a_step_on_cuda(attn_type, mode, option, compile_backend):
    options = {"ac_mode": mode, "ac_option": option, "compile_backend": compile_backend}
    with one_rank("cuda") as mesh:
        config, rows = small_config(attn_type=attn_type), [[100, 1, 155], [200, 56, 0]]
        _, loss = check_step(mesh, config, rows, 0.05, param_dtype=torch.bfloat16, **options)
        torch.cuda.set_sync_debug_mode("error")
        try:
            with torch.compiler.set_stance("fail_on_recompile"):
                for count in range(20):
                    loss(*random_batch([[1] * count + [256 - count]] * 2)).backward()
        finally:
            torch.cuda.set_sync_debug_mode("default")


@pytest.mark.gpu
@pytest.mark.parametrize("compile_backend", [None, "inductor"])
@pytest.mark.parametrize("attn_type", ["flex", "varlen"])
def test_shared_prefixes_on_cuda_need_no_sync_and_no_new_graph(attn_type, compile_backend):
    options = {"ac_mode": "selective", "ac_option": "op", "compile_backend": compile_backend}

    def branches(count):
        batch, labels = random_batch([[256 - count] + [1] * count])
        return batch | {"shared_lens": torch.tensor([[0] + [200] * count])}, labels

    with one_rank("cuda") as mesh:
        config = small_config(attn_type=attn_type)
        _, loss = check_step(mesh, config, [[100, 156]], 0.05, param_dtype=torch.bfloat16, **options)
        loss(*branches(3)).backward()
        torch.cuda.set_sync_debug_mode("error")
        try:
            with torch.compiler.set_stance("fail_on_recompile"):
                for count in range(1, 20):
                    loss(*branches(count)).backward()
                    loss(*random_batch([[count, 256 - count]])).backward()
        finally:
            torch.cuda.set_sync_debug_mode("default")


@pytest.mark.gpu
def test_cpu_offload_on_cuda():
    with one_rank("cuda") as mesh:
        check_step(mesh, small_config(attn_type="sdpa"), cpu_offload=True)


def test_mixed_precision_keeps_weights_and_rope_in_float32(mesh):
    model, loss = check_step(mesh, small_config(), tolerance=0.05, param_dtype=torch.bfloat16)
    seen = []
    model.layers["0"].attention.register_forward_pre_hook(lambda _, args: seen.extend(args[:2]))
    loss(*random_batch(ROWS)).backward()
    assert [x.dtype for x in seen] == [torch.bfloat16, torch.float32]
    assert {weight.grad.dtype for weight in model.parameters()} == {torch.float32}


def test_more_checkpointing_takes_less_memory(mesh):
    peaks, batch = {}, random_batch([[64] * 8])
    for mode, option in CHECKPOINTING:
        model = build_model(
            plain_config(n_layers=6), mesh, mesh.device, seed=0, ac_mode=mode, ac_option=option
        )
        loss = make_loss(model, mesh)
        peaks[mode, option] = peak_megabytes(lambda loss=loss: loss(*batch).backward())
    none, full, layers, op = peaks.values()
    assert full < min(layers, op) <= max(layers, op) < 0.8 * none


def test_validation_leaves_no_stale_weights(mesh):
    model = build_model(plain_config(), mesh, mesh.device, seed=0)
    loss, batch, weights = make_loss(model, mesh), random_batch(ROWS), list(model.parameters())
    with torch.no_grad():
        loss(*batch)
        weights[-1].zero_()
        assert loss(*batch).item() == pytest.approx(64 * torch.tensor(97).log().item())


def test_clipping(mesh):
    model, _ = check_step(mesh, plain_config())
    norm = torch.cat([g.flatten() for g in gradients(model).values()]).norm().item()
    norms = [clip_gradients(model, limit).item() for limit in (0, 100, norm / 2, 100)]
    assert norms == pytest.approx([norm, norm, norm, norm / 2], rel=1e-4)


def test_8b_shards_on_meta(mesh):
    model = build_model(
        FLAVORS["8B"], mesh, torch.device("meta"), seed=0, ac_mode="selective", ac_option="op"
    )
    assert sum(weight.to_local().numel() for weight in model.parameters()) == 8_030_261_248


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"ac_mode": "memory_budget"}, "activation_checkpoint.mode"),
        ({"ac_mode": "selective", "ac_option": "-1"}, "selective_ac_option"),
        ({"reshard_after_forward": "yes"}, "fsdp_reshard_after_forward"),
        ({"compile_backend": "induction"}, "compile.backend"),
    ],
)
def test_bad_options_are_refused(mesh, options, message):
    with pytest.raises(UserError, match=message):
        build_model(plain_config(), mesh, mesh.device, seed=0, **options)


@pytest.mark.parametrize(
    "degrees", [{"replicate": 2}, {"shard": 2}, {"context": 2}, {"context": 0}, {"shard": -2}]
)
def test_degrees_that_do_not_fit_are_refused(mesh, degrees):
    with pytest.raises(UserError, match="data_parallel_shard_degree"):
        build_mesh("cpu", **degrees)
