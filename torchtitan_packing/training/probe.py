"""The start-up proof that, on this device, dtype and back end, a packed document gives its own logits.

It compares final hidden states, which decide the logits, in three passes of one shape:

1. Rows of several documents, in each of which one is watched.
2. The same rows with every token changed that the watched tokens must not see. Shapes and kernels are
   the same, so nothing may move, even in bfloat16, where a leak can be as small as rounding.
3. The watched document alone at the start of its row, which may differ from pass 1 by rounding.

RoPE hides a constant shift of positions from all three, so those are read where they reach it.
"""

import torch
import torch.distributed as dist
from torch import Tensor, nn

from torchtitan_packing import compat
from torchtitan_packing.batch import post_dataloading_process
from torchtitan_packing.errors import UserError
from torchtitan_packing.model.attention.choice import computing_dtype, default_attn_type
from torchtitan_packing.model.spec import ModelSpec
from torchtitan_packing.training.distributed.context_parallel import join
from torchtitan_packing.training.distributed.mesh import Mesh
from torchtitan_packing.training.distributed.parallelize import reshard
from torchtitan_packing.training.forward import evaluating

# Limits on the error relative to the norm of the watched hidden states.
_LEAK = 1e-6
_ROUNDING = 1e-4
_LOW_PRECISION_ROUNDING = 0.25


def probe_isolation(
    spec: ModelSpec, model: nn.Module, mesh: Mesh, seq_len: int, batch_size: int = 1
) -> float:
    """The largest relative error of a packed document. Raises `UserError` on all ranks if it is too large.

    Give the `batch_size` of training, and what is compiled here serves training too. Weights, gradients
    and random generators are left as they were.
    """
    attn_type = default_attn_type(spec.attn_type, mesh.device.type, computing_dtype(model), spec.head_size)
    compiled = attn_type == "flex" or any(compat.is_compiled(block.forward) for block in spec.blocks(model))
    with_graph = compiled and not (attn_type == "flex" and mesh.device.type == "cpu")
    try:
        # A graph compiled without gradients would be of no use to training.
        with torch.set_grad_enabled(with_graph), evaluating(model):
            errors, rounding = _measure(spec, model, mesh, seq_len, batch_size if compiled else 1)
    finally:
        reshard(model)

    errors = errors.nan_to_num(nan=torch.inf, posinf=torch.inf)
    dist.all_reduce(errors, op=dist.ReduceOp.MAX)
    wrong_positions, leak, alone = errors.tolist()
    if torch.inf in (leak, alone):
        raise UserError(
            f"The start-up probe got values that are not finite from the model with model.attn_type = "
            f"{attn_type!r}. Check the weights that were loaded, or try another back end."
        )
    if leak > _LEAK:
        fault = f"its logits move with tokens of other documents or later ones (relative error {leak:.1e})"
    elif wrong_positions:
        fault = "the positions that reach RoPE do not restart with each document"
    elif alone > rounding:
        fault = f"its logits differ from those that it gives alone (relative error {alone:.1e})"
    else:
        return max(leak, alone)
    raise UserError(
        f"The start-up probe found that a packed document is not isolated: {fault}. This is with "
        f"model.attn_type = {attn_type!r} on {mesh.device.type} and torch {torch.__version__}. "
        "Try another model.attn_type, and check any get_attention_masks of your own."
    )


def _measure(spec: ModelSpec, model: nn.Module, mesh: Mesh, seq_len: int, rows: int) -> tuple[Tensor, float]:
    """The errors (wrong positions, leak, against alone), and what rounding may explain of the last."""
    vocab_size = spec.vocab_size
    tokens = torch.randint(vocab_size, (rows, seq_len), generator=torch.Generator().manual_seed(0))
    changed, alone = (tokens + 1) % vocab_size, tokens.clone()
    layouts = [_layout(seq_len, row, spec.attention_chunk) for row in range(rows)]
    spans = []
    for row, (first, second, length, _) in enumerate(layouts):
        start = first + second
        # The document's last token is changed too, and not watched: no earlier one may see it.
        watched = slice(start, start + max(length - 1, 1))
        changed[row, watched] = tokens[row, watched]
        alone[row] = tokens[row].roll(-start)
        spans.append(watched)

    packed_BTC, positions = _run(spec, model, mesh, tokens, layouts)
    changed_BTC, _ = _run(spec, model, mesh, changed, layouts)
    alone_BTC, _ = _run(spec, model, mesh, alone, [[length, seq_len - length] for _, _, length, _ in layouts])

    expected = torch.stack([torch.cat([torch.arange(n) for n in layout]) for layout in layouts])
    wrong_positions = spec.position_encoder(model) is not None and (
        positions is None or not torch.equal(positions.cpu(), expected)
    )
    errors = []
    for row, span in enumerate(spans):
        packed = packed_BTC[row, span].float()
        others = torch.stack([changed_BTC[row, span], alone_BTC[row, : len(packed)]]).float()
        errors.append((others - packed).norm(dim=(1, 2)) / packed.norm().clamp(min=1e-30))
    worst = torch.stack(errors).amax(0)
    exact = torch.finfo(packed_BTC.dtype).bits >= 32 and torch.get_float32_matmul_precision() == "highest"
    rounding = _ROUNDING if exact else _LOW_PRECISION_ROUNDING
    return torch.cat([worst.new_tensor([wrong_positions]), worst]), rounding


def _layout(seq_len: int, row: int, chunk: int | None) -> list[int]:
    """Four segments, of which the third is watched."""
    # On the edge of a kernel's block, or of a chunk counted from the row, a leak would be hidden.
    start = (seq_len // 4 + 2 * row) % max(seq_len // 2, 1) | 1
    if chunk is not None and start % chunk == 0:
        start += 2
    start = min(start, seq_len - 1)
    length = max(min(seq_len // 2, seq_len - start), 1)
    if chunk is not None and length > 2 and (length - 1) % chunk == 0:
        length -= 1  # so that the last token, which none may see, shares its chunk
    return [start // 3, start - start // 3, length, seq_len - start - length]


def _run(
    spec: ModelSpec, model: nn.Module, mesh: Mesh, tokens: Tensor, layouts: list[list[int]]
) -> tuple[Tensor, Tensor | None]:
    return observe(spec, model, mesh, {"input": tokens, "seq_lens": torch.tensor(layouts)})


def observe(
    spec: ModelSpec, model: nn.Module, mesh: Mesh, batch: dict[str, Tensor]
) -> tuple[Tensor, Tensor | None]:
    """The final hidden states of whole rows, and the positions that reached RoPE."""
    inputs, _, extra_inputs, extra_kwargs = post_dataloading_process(
        batch, batch["input"], model, device=mesh.device
    )
    seen: list[Tensor] = []
    encoder = spec.position_encoder(model) or nn.Identity()
    with encoder.register_forward_hook(lambda _, args, __: seen.append(args[0])):
        hidden = model(inputs, **extra_inputs, **extra_kwargs, head=lambda hidden, *_, **__: hidden.detach())
    return join(hidden, mesh), join(seen[0], mesh) if seen else None
