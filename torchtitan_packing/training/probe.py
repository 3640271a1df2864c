"""The isolation check on the trainer's sharded model, before step 1.

RoPE hides a constant shift of positions from that check, so the probe also reads the positions that reach RoPE.
"""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from torchtitan_packing import compat, isolation
from torchtitan_packing.batch import post_dataloading_process
from torchtitan_packing.errors import UserError
from torchtitan_packing.model.attention.backends import computing_dtype, default_attn_type
from torchtitan_packing.model.spec import ModelSpec, evaluating
from torchtitan_packing.training.distributed.mesh import Mesh, cut, join
from torchtitan_packing.training.distributed.parallelize import reshard

_PAST_THRESHOLDS = 512


def probe_isolation(
    spec: ModelSpec, model: nn.Module, mesh: Mesh, seq_len: int, batch_size: int = 1, trees: bool = False
) -> float:
    """The largest relative error of a packed document. Raises `UserError` on all ranks if it is too large.

    With the `batch_size` of training, training reuses the graphs that are compiled here. Weights, gradients
    and random generators are left unchanged. With `trees`, rows with branches are checked too.
    """
    attn_type = default_attn_type(
        spec.attn_type_on(mesh.device.type), mesh.device.type, computing_dtype(model), spec.head_size
    )
    compiled = attn_type == "flex" or any(compat.is_compiled(module.forward) for module in model.modules())
    # A graph compiled without gradients, or for another shape, would be of no use to training.
    with_graph = compiled and not (attn_type == "flex" and mesh.device.type == "cpu")
    width = seq_len if compiled or mesh.cp_size > 1 else None
    if width is None and mesh.device.type == "cpu":
        seq_len = _length_needed(spec, seq_len)

    def measure(check: Callable[..., isolation.Errors], **options: bool) -> tuple[float, str | None]:
        check = partial(check, seq_len=seq_len, rows=batch_size if compiled else 1, **options)
        with observing(model, with_graph), _refusing_mixed_dtypes(computing_dtype(model)):
            errors, fault = _measure(spec, model, mesh, width, check)
        return max(errors.leak, errors.alone), fault

    advice = "Try another model.attn_type, and check any get_attention_masks of your own."
    error, fault = measure(isolation.measure, padded=spec.one_document_a_row)
    if fault and not spec.one_document_a_row and measure(isolation.measure, padded=True)[1] is None:
        advice += ' Or set packing.strategy = "none", which is right for this model.'
    if trees and not fault:
        tree_error, fault = measure(isolation.measure_trees)
        error = max(error, tree_error)
        advice += ' Or set packing.share_prefixes = "merge", since only rows with branches fail.'
    if fault is None:
        return error
    raise UserError(
        f"The start-up probe found that a packed document is not isolated: {fault}. This is with "
        f"model.attn_type = {attn_type!r} on {mesh.device.type} and torch {torch.__version__}. {advice}"
    )


def _length_needed(spec: ModelSpec, seq_len: int) -> int:
    """A CPU has the same kernels at any length, so the row need only pass the thresholds within reach."""
    thresholds = spec.thresholds()
    if thresholds is None:
        return seq_len
    reached = [length for length in thresholds if length < seq_len]
    return min(max(reached, default=0) + _PAST_THRESHOLDS, seq_len)


@contextmanager
def _refusing_mixed_dtypes(dtype: torch.dtype) -> Iterator[None]:
    """Some models' code mixes their weights with float32 tensors of its own."""
    try:
        yield
    except RuntimeError as error:
        if dtype == torch.float32 or not re.search("scalar type|dtype", str(error)):
            raise
        raise UserError(
            f"The model's own code cannot compute in {dtype}: {error}. "
            'Set training.mixed_precision_param = "float32".'
        ) from error


@contextmanager
def observing(model: nn.Module, with_graph: bool = False) -> Iterator[None]:
    try:
        with torch.set_grad_enabled(with_graph), evaluating(model):
            yield
    finally:
        reshard(model)


def _measure(
    spec: ModelSpec,
    model: nn.Module,
    mesh: Mesh,
    width: int | None,
    check: Callable[[isolation.Subject], isolation.Errors],
) -> tuple[isolation.Errors, str | None]:
    """The worst errors of any rank, and the fault that they show."""
    wrong_positions = []

    def packed(
        tokens: Tensor, layouts: isolation.Layouts, shared_lens: isolation.Layouts | None = None
    ) -> Tensor:
        batch = {"input": tokens, "seq_lens": torch.tensor(layouts)}
        if shared_lens is not None:
            batch["shared_lens"] = torch.tensor(shared_lens)
        hidden, positions = observe(spec, model, mesh, batch)
        if spec.position_encoder(model) is not None:
            right = _right_positions(batch)
            wrong_positions.append(positions is None or not torch.equal(positions.cpu(), right))
        return hidden

    errors = check(subject_of(spec, model, mesh, packed, width))
    found = [errors.leak, errors.alone, errors.ignores_shared, any(wrong_positions)]
    worst = torch.tensor(found, device=mesh.device)
    dist.all_reduce(worst, op=dist.ReduceOp.MAX)
    leak, alone, ignores_shared, misplaced = worst.tolist()
    errors = errors._replace(leak=leak, alone=alone, ignores_shared=bool(ignores_shared))
    if misplaced and not errors.leaks:
        return errors, "the positions that reach RoPE do not count from the start of each document"
    return errors, errors.fault()


def _right_positions(batch: dict[str, Tensor]) -> Tensor:
    """[B, T], found without the code that the model's positions come from."""
    seq_lens = batch["seq_lens"].flatten()
    shared_lens = batch.get("shared_lens", torch.zeros_like(seq_lens)).flatten()
    segments = [shared + torch.arange(length) for length, shared in zip(seq_lens.tolist(), shared_lens)]
    return torch.cat(segments).view(batch["input"].shape)


def subject_of(
    spec: ModelSpec,
    model: nn.Module,
    mesh: Mesh,
    packed: Callable[[Tensor, isolation.Layouts], Tensor],
    width: int | None = None,
) -> isolation.Subject:
    """Describes the model to the isolation check. With `width`, every row is padded to that length."""

    def alone(documents: list[Tensor]) -> list[Tensor]:
        length = width or max(map(len, documents))
        tokens = torch.stack([F.pad(document, (0, length - len(document))) for document in documents])
        hidden = packed(tokens, [[len(document), length - len(document)] for document in documents])
        return [row[: len(document)] for row, document in zip(join(hidden.detach(), mesh), documents)]

    return isolation.Subject(
        model=model,
        token_ids=torch.arange(spec.vocab_size),
        packed=packed,
        alone=alone,
        cut=partial(cut, mesh=mesh),
        join=partial(join, mesh=mesh),
    )


def observe(
    spec: ModelSpec, model: nn.Module, mesh: Mesh, batch: dict[str, Tensor]
) -> tuple[Tensor, Tensor | None]:
    """The final hidden states of this rank's part of the rows, and all positions that reached RoPE."""
    inputs, _, extra_inputs, extra_kwargs = post_dataloading_process(
        batch, batch["input"], model, device=mesh.device
    )
    extra_inputs.pop("loss_weights", None)
    seen: list[Tensor] = []
    encoder = spec.position_encoder(model) or nn.Identity()
    with encoder.register_forward_hook(lambda _, args, __: seen.append(args[0])):
        # A copy, as FSDP warns of a result that is a view.
        hidden = model(inputs, **extra_inputs, **extra_kwargs, head=lambda hidden, *_, **__: hidden.clone())
    return hidden, join(seen[0], mesh) if seen else None
