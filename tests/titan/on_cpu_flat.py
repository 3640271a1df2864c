"""Runs the real Trainer of torchtitan 0.4 or 0.5 on gloo, with plain torch in place of its CUDA kernels.

`python -m tests.titan.on_cpu_flat FOLDER MODEL JOBS` trains MODEL on `FOLDER/train.jsonl`. JOBS is JSON, with the
options of `recipe` for each job's name. A job writes its metrics to `FOLDER/NAME.json`.
"""

import json
import math
import multiprocessing
import os
import sys
from functools import partial, wraps
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torch.nn.functional as F
from torch.distributed._functional_collectives import all_gather_tensor_autograd
from torch.distributed.fsdp import FSDPModule
from torch.nn.attention import SDPBackend, sdpa_kernel

from tests.support.forked import free_port, wait_for
from torchtitan_packing import HuggingFaceTokenizer

vars(torch.cpu).update(
    get_device_name=lambda _: "CPU",
    get_device_properties=lambda _: SimpleNamespace(total_memory=1 << 30),
    memory_stats=lambda _: {},
    reset_peak_memory_stats=lambda: None,
    empty_cache=lambda: None,
)
with patch("torch._utils._get_available_device_type", lambda: "cpu"):  # torchtitan asks once, on import
    import torchtitan
    from torchtitan.components.checkpointer import CheckpointManager
    from torchtitan.components.validator import Validator
    from torchtitan.config.parallelism import ParallelismConfig
    from torchtitan.config.transform import ContextParallelTransform, apply_transforms
    from torchtitan.distributed import utils as distributed
    from torchtitan.distributed.spmd_types import spmd_mesh_group
    from torchtitan.models import qwen3_5
    from torchtitan.models.common.attention import attention, cp_attention, cp_gdn, cp_mla, gdn, mla
    from torchtitan_recipes.tests.models import deepseek_v3, llama3

    from torchtitan_packing.titan import PackedDataLoader

IS_04 = torchtitan.__version__.startswith("0.4.")
SEQ_LEN = 32
CONTEXT_PARALLEL = {
    attention.VarlenInnerAttention: cp_attention.UlyssesVarlenInnerAttention,
    mla.MLAAttention: cp_mla.UlyssesMLAAttention,
    gdn.InnerGDN: cp_gdn.ContextParallelInnerGDN,
}


def _segments(tensor, cu_seq, dim):
    return [part for part in tensor.split(cu_seq.diff().tolist(), dim) if part.numel()]


def _varlen(q, k, v, cu_seq, *_, scale=None, window_size, enable_gqa=False, num_splits=None):
    assert tuple(window_size) == (-1, 0)
    attend = partial(F.scaled_dot_product_attention, is_causal=True, scale=scale, enable_gqa=enable_gqa)
    parts = (_segments(x.float().transpose(0, 1), cu_seq, dim=1) for x in (q, k, v))
    with sdpa_kernel(SDPBackend.MATH):  # 0.5 allows only kernels that a CPU lacks for DeepSeek's heads.
        return torch.cat(list(map(attend, *parts)), dim=1).transpose(0, 1).to(q.dtype)


def _convolution(x_BTC, weight_CW, *, activation, cu_seqlens):
    channels, width = weight_CW.shape
    padded = (F.pad(part, (width - 1, 0)) for part in _segments(x_BTC.mT, cu_seqlens, dim=2))
    mixed = torch.cat([F.conv1d(part, weight_CW[:, None], groups=channels) for part in padded], dim=2)
    return getattr(F, activation)(mixed).mT


def _delta_rule(fused, *tensors, impl, kernel_options, **options):
    return fused(*tensors, impl="reference", **options)


@wraps(gdn.InnerGDN.forward)  # torchtitan reads the names of the arguments
def _delta_net_on_gathered_tokens(self, *tensors, **options):
    """The real layer hands its recurrent state from rank to rank, in a CUDA kernel."""
    group = spmd_mesh_group("cp")
    count = 5 if IS_04 else 3  # 0.5 passes the queries, keys and values as one tensor.
    tokens = [all_gather_tensor_autograd(part, 0, group) for part in tensors[:count]]
    return gdn.InnerGDN.forward(self, *tokens, *tensors[count:], **options).chunk(group.size())[group.rank()]


def _all_to_all(outputs, inputs, group):
    """Gloo exchanges parts of unequal sizes only as one flat tensor."""
    sent, received = ([part.numel() for part in parts] for parts in (inputs, outputs))
    flat = inputs[0].new_empty(sum(received))
    dist.all_to_all_single(flat, torch.cat([part.flatten() for part in inputs]), received, sent, group)
    for output, part in zip(outputs, flat.split(received)):
        output.copy_(part.view_as(output))


def _divide_gradients(self, factor, divide=FSDPModule.set_gradient_divide_factor):
    divide(self, factor)
    self.set_force_sum_reduction_for_comms(True)  # gloo has no pre-multiplied sum


def install_stand_ins():
    attention._varlen_attn = _varlen
    gdn.causal_conv1d, gdn.chunk_gdn = _convolution, partial(_delta_rule, gdn.chunk_gdn)
    gdn.l2norm = lambda x, cu_seqlens: F.normalize(x, dim=-1)
    split = cp_gdn.ContextParallelInnerGDN
    split.forward, split.prepare_cp_metadata = _delta_net_on_gathered_tokens, lambda whole, **_: whole
    split.short_convolution, split.gdn_core = gdn.InnerGDN.short_convolution, gdn.InnerGDN.gdn_core
    dist.all_to_all = _all_to_all
    FSDPModule.set_gradient_divide_factor = _divide_gradients
    distributed.set_pg_timeouts = lambda **_: None


def _qwen3_5(seq_len, parallelism):
    """torchtitan's own recipe is for images. This is its text model, with three delta-rule layers in four."""
    config = deepseek_v3.deepseek_v3_debugmodel(seq_len, parallelism=parallelism)
    model = qwen3_5.build_model_config("debugmodel_moe", seq_len=seq_len, parallelism=parallelism)
    model.vocab_size = model.tok_embeddings.num_embeddings = model.lm_head.out_features = 2048
    for layer in model.layers:  # Its balancing loss depends on which rows share a forward pass.
        layer.feed_forward.router.aux_loss = None
    if IS_04:
        model.vision_encoder = None
    config.model = model
    return config


# A recipe, and how many of its layers are kept.
MODELS = {
    "llama3": (llama3.llama3_debugmodel, 2),
    "deepseek_v3": (deepseek_v3.deepseek_v3_debugmodel, 2),
    "deepseek_v3_mtp": (deepseek_v3.deepseek_v3_debugmodel_mtp, 2),
    "qwen3_5": (_qwen3_5, 4),
}


def recipe(folder, model, name, data=1, tensor=1, pipeline=1, context=1, expert=1, resume=None, save=False):
    """Three steps of four rows. All jobs of a folder start from the weights of its first."""
    parallelism = ParallelismConfig(
        data_parallel_shard_degree=data,
        tensor_parallel_degree=tensor,
        pipeline_parallel_degree=pipeline,
        expert_parallel_degree=expert,
        num_pp_microbatches=2,
    )
    make, layers = MODELS[model]
    config = make(SEQ_LEN, parallelism=parallelism)
    config.model.layers = config.model.layers[:layers]
    if IS_04:
        config.model.local_compile_regions = []
        config.training.mixed_precision_param = "float32"
    else:
        config.model.local_compile.regions = []
        config.precision.param_dtype = "float32"
    config.hf_assets_path = str(HuggingFaceTokenizer("builtin").folder)
    config.dump_folder = f"{folder}/{name}"
    config.training.steps, config.debug.seed = 3, 0
    config.training.num_tokens_per_microbatch_per_dp_rank = 2 * SEQ_LEN
    config.training.num_tokens_per_train_step = 4 * SEQ_LEN
    config.dataloader.max_num_documents = 6
    config.dataloader = PackedDataLoader.replacing(config.dataloader, dataset=f"{folder}/train.jsonl")
    config.validator = Validator.Config(freq=3, steps=2 // (data * pipeline), dataloader=config.dataloader)
    start = folder / resume / "checkpoint/step-1" if resume else folder / "weights"
    config.checkpointer = CheckpointManager.Config(
        initial_load_path=str(start) if start.exists() else None,
        initial_load_model_only=not resume,
        load_only=not save,
        interval=1,
    )
    if context > 1:
        config.parallelism.context_parallel_degree = context
        config = apply_transforms(config, [ContextParallelTransform(inner_attention_map=CONTEXT_PARALLEL)])
    return config


def _rank(rank, folder, model, name, options):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank))
    trainer, logged = recipe(folder, model, name, **options).build(), {}
    if not (folder / "weights").exists():
        dcp.save(trainer.engine.model_parts[0].state_dict(), checkpoint_id=folder / "weights")

    def log(metrics, step):
        for key, value in metrics.items():
            logged.setdefault(key.removeprefix("loss_metrics/global_avg_"), []).append(value)

    if IS_04:
        trainer.metrics_processor.logger.log = log
    else:
        trainer.metrics_processor.loggers = [SimpleNamespace(log=log, close=lambda: None)]
    trainer.train()
    trainer.close()
    if rank == dist.get_world_size() - 1:  # Only the last stage of a pipeline has the loss.
        (folder / f"{name}.json").write_text(json.dumps(logged))
    dist.barrier()


def main(folder, model, jobs):
    install_stand_ins()
    fork = multiprocessing.get_context("fork").Process
    for name, options in json.loads(jobs).items():
        ranks = math.prod(options.get(kind, 1) for kind in ("data", "tensor", "pipeline", "context"))
        os.environ.update(WORLD_SIZE=str(ranks), MASTER_ADDR="127.0.0.1", MASTER_PORT=str(free_port()))
        processes = [
            fork(target=_rank, args=(rank, Path(folder), model, name, options)) for rank in range(ranks)
        ]
        for process in processes:
            process.start()
        print(f"{name} ended with {wait_for(processes, 180)}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
