"""On one GPU: checks isolation in bfloat16, then measures training of the `1B` flavor on each backend.

A step is forward, backward and AdamW under FSDP2 with compiled blocks, on packed web text, or yours. The
baselines run in the same model on the same rows:

  causal    plain causal SDPA, which leaks across documents
  eos-scan  FlexAttention, with documents found by scanning for EOS and a compiled `create_block_mask`

MFU counts only the attention inside documents, for the baselines too. `--cpu` is a small run of the
same code that says nothing about speed. FlexAttention cannot train there, so it times forward passes.
"""

import argparse
import gc
import json
import time
import traceback
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from common import parser
from measure import EOS, Batch, packed_batches, web_documents
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, create_block_mask

from torchtitan_packing import DecoderSpec
from torchtitan_packing.errors import UserError
from torchtitan_packing.model.attention.kernels import use_fastest_kernel
from torchtitan_packing.model.decoder.config import FLAVORS, DecoderConfig
from torchtitan_packing.model.decoder.flops import training_flops
from torchtitan_packing.model.decoder.model import Decoder
from torchtitan_packing.model.loss import chunk_loss, chunked_cross_entropy, compiled_chunk_loss
from torchtitan_packing.model.settings import BACKENDS
from torchtitan_packing.segments.lengths import upload
from torchtitan_packing.training.distributed.mesh import Mesh, build_mesh
from torchtitan_packing.training.distributed.parallelize import build_model
from torchtitan_packing.training.forward import Loss, LossFunction, make_loss
from torchtitan_packing.training.probe import probe_isolation
from torchtitan_packing.training.reporting.metrics import known_peak

BASELINES = {"causal": "sdpa", "eos-scan": "flex"}
WAYS = [*BASELINES, "sdpa", "flex", "varlen"]
GOALS = {8192: 1.15, 32768: 1.8}
WARM_UP = 3
H100_TFLOPS = 989


def eos_scan_mask(labels_BT: Tensor, create: Callable[..., BlockMask]) -> BlockMask:
    # Rows are shifted before packing, so a document's EOS is its last label.
    is_end = (labels_BT == EOS).int()
    document_BT = is_end.cumsum(1) - is_end

    def same_document(b: Tensor, h: Tensor, q: Tensor, kv: Tensor) -> Tensor:
        return (document_BT[b, q] == document_BT[b, kv]) & (kv <= q)

    rows, length = labels_BT.shape
    return create(same_document, rows, None, length, length, device=labels_BT.device)


def baseline_loss(name: str, model: Decoder, mesh: Mesh, backend: str | None) -> LossFunction:
    create = torch.compile(create_block_mask) if mesh.device.type == "cuda" else create_block_mask
    loss_of_chunk = compiled_chunk_loss(backend) if backend else chunk_loss

    def loss(input_dict: dict[str, Tensor], labels: Tensor) -> Loss:
        inputs = upload(input_dict["input"], mesh.device)
        mask = eos_scan_mask(upload(labels, mesh.device), create) if name == "eos-scan" else None
        head = partial(chunked_cross_entropy, labels=labels, loss_of_chunk=loss_of_chunk)
        return Loss(model(inputs, mask, head=head))

    return loss


def measure(
    name: str, config: DecoderConfig, mesh: Mesh, batches: list[Batch], args: argparse.Namespace
) -> dict:
    """Tokens/s, MFU and peak memory of one backend or baseline."""
    backend = None if args.no_compile else "aot_eager" if args.cpu else "inductor"
    config = replace(config, attn_type=BASELINES.get(name, name))
    model = build_model(
        DecoderSpec(config),
        mesh,
        mesh.device,
        seed=0,
        param_dtype=torch.bfloat16,
        ac_mode=args.ac_mode,
        compile_backend=backend,
    )
    rows, seq_len = batches[0][1].shape
    error = probe_isolation(DecoderSpec(config), model, mesh, seq_len, rows) if name in BACKENDS else None
    loss = make_loss(model, mesh, backend) if name in BACKENDS else baseline_loss(name, model, mesh, backend)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)

    def train(batches: list[Batch]) -> float:
        start = time.perf_counter()
        for input_dict, labels in batches:
            with torch.set_grad_enabled(not args.cpu or config.attn_type != "flex"):
                total = loss(input_dict, labels).total
            if total.requires_grad:
                (total / labels.numel()).backward()
                optimizer.step()
                optimizer.zero_grad()
        # Reading the loss waits for all that the device has queued.
        if not total.isfinite():
            raise RuntimeError(f"the loss is {total.item()}")
        return time.perf_counter() - start

    train(batches[:WARM_UP])
    if not args.cpu:
        torch.cuda.reset_peak_memory_stats()
    seconds = train(batches)
    flops = sum(training_flops(config, input_dict["seq_lens"]) for input_dict, _ in batches)
    return {
        "tokens_per_second": len(batches) * rows * seq_len / seconds,
        "mfu": flops / seconds / ((args.peak_tflops or known_peak(mesh.device) or H100_TFLOPS) * 1e12),
        "peak_gib": None if args.cpu else torch.cuda.max_memory_allocated() / 2**30,
        "probe_error": error,
    }


def attempt(name: str, *args: Any) -> dict | str:
    """`measure`'s figures, or why there are none: one way's failure must not cost those of the others."""
    torch.compiler.reset()
    gc.collect()
    torch.cuda.empty_cache()
    try:
        return measure(name, *args)
    except torch.OutOfMemoryError:
        return "out of memory"
    except (UserError, RuntimeError) as error:
        traceback.print_exc()
        return f"FAIL: {str(error).strip().splitlines()[0]}"


def report(seq_len: int, results: dict[str, dict | str]) -> None:
    goal = f" (goal: {GOALS[seq_len]}x causal, 1x eos-scan)" if seq_len in GOALS else ""
    print(f"\nrows of {seq_len}{goal}")
    print(f"{'':>9} {'tokens/s':>9} {'MFU':>6} {'GiB':>6} {'causal':>8} {'eos-scan':>8}  probe error")
    for name, result in results.items():
        if isinstance(result, str):
            print(f"{name:>9} {result}")
            continue
        speed, memory, error = result["tokens_per_second"], result["peak_gib"], result["probe_error"]
        peers = [results.get(baseline) for baseline in BASELINES]
        ratios = " ".join(
            f"{speed / p['tokens_per_second']:7.2f}x" if isinstance(p, dict) else f"{'-':>8}" for p in peers
        )
        print(
            f"{name:>9} {speed:9.0f} {result['mfu']:6.1%} {'-' if memory is None else f'{memory:.1f}':>6} "
            f"{ratios}  {'-' if error is None else f'{error:.1e}'}",
            flush=True,
        )


def parse_arguments() -> argparse.Namespace:
    options = parser(__doc__)
    options.add_argument("--cpu", action="store_true", help="a tiny model on short rows")
    options.add_argument("--seq-len", type=int, nargs="+", help="default: 2048 8192 32768")
    options.add_argument("--only", nargs="+", choices=WAYS, default=WAYS)
    options.add_argument(
        "--tokens", type=int, default=16384, help="tokens a step, or one row if that is longer"
    )
    options.add_argument("--steps", type=int, default=10)
    options.add_argument("--ac-mode", choices=["none", "selective", "full"], default="none")
    options.add_argument("--no-compile", action="store_true")
    options.add_argument(
        "--peak-tflops", type=float, help="in bfloat16; default: the card's if known, or an H100's"
    )
    options.add_argument("--json", type=Path, help="also write the figures to this file")
    args = options.parse_args()
    if not args.cpu and not torch.cuda.is_available():
        options.error("no CUDA device was found. Pass --cpu for a small run without one.")
    return args


def main() -> None:
    args = parse_arguments()
    documents = web_documents(args)
    if args.cpu:
        config, seq_lens, tokens = FLAVORS["tiny"], args.seq_len or [256], 512
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    else:
        config, seq_lens, tokens = FLAVORS["1B"], args.seq_len or [2048, 8192, 32768], args.tokens
        torch.cuda.set_device(0)
        dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    mesh = build_mesh("cpu" if args.cpu else "cuda")
    # First, so that the causal baseline has the same FlashAttention.
    kernel = use_fastest_kernel("varlen", mesh.device, torch.bfloat16, config.head_size)
    device = "CPU" if args.cpu else torch.cuda.get_device_name()
    print(f"torch {torch.__version__} on {device}; varlen is {kernel}", flush=True)

    figures: dict[int, dict[str, dict | str]] = {}
    for seq_len in seq_lens:
        batches = packed_batches(documents, max(tokens // seq_len, 1), seq_len, args.steps)
        results = figures[seq_len] = {}
        try:
            for name in args.only:
                results[name] = attempt(name, config, mesh, batches, args)
        finally:  # An interrupted run shows what it has.
            report(seq_len, results)
        if args.json:
            args.json.write_text(json.dumps(figures, indent=2) + "\n")
    dist.destroy_process_group()
    if any(str(result).startswith("FAIL") for results in figures.values() for result in results.values()):
        raise SystemExit(1)


if __name__ == "__main__":
    main()
