"""The one check that a packed document gives what it gives alone, on this device, dtype and backend.

Each row holds a few tokens, a long document and a short one. The long one passes every window, chunk or other
threshold that the row can reach. The short one lies in the last columns, where a leak or a count from the row's
start weighs most. Each of the two is watched in turn:

1. Every token that it must not see is changed. Shapes and kernels stay the same, so nothing may move, even in
   bfloat16, where a leak can be as small as rounding. Experts are the exception, as their shapes follow the
   tokens. For them the gradient towards those tokens must be zero, which it is exactly in any dtype.
2. It is run alone, which may differ by rounding.

A row with branches gets both tests, and a third: a branch must move when the tokens that it shares change.

The check runs in `eval()` mode, in which Mamba 2's fused scan starts a new chunk for each document. In training,
documents share chunks, which changes only the rounding.
"""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

# Limits on the error, relative to the norm of a document's hidden states.
LEAK = 1e-6
_ROUNDING = 1e-4
_LOW_PRECISION_ROUNDING = 0.25

Layouts = list[list[int]]
"""For each row, the lengths of its segments."""


@dataclass(frozen=True, kw_only=True)
class Subject:
    """A model in `eval()` mode, as the check sees it."""

    model: nn.Module
    token_ids: Tensor
    """The ids that documents are drawn from."""

    packed: Callable[..., Tensor]
    """From tokens `[B, T]` and `Layouts` to what decides their logits, such as the final hidden states
    `[B, T, C]`. `measure_trees` also passes `shared_lens`, in the form of the layouts."""

    alone: Callable[[list[Tensor]], list[Tensor]]
    """Gives the same outputs for documents that are run one by one."""

    causal: bool = True
    cut: Callable[[Tensor], Tensor] = nn.Identity()
    join: Callable[[Tensor], Tensor] = nn.Identity()
    """Under context parallelism, `packed` gives this rank's `cut` of the rows, and `join` makes them whole."""

    @cached_property
    def has_experts(self) -> bool:
        names = (f"{name} {type(module).__name__}" for name, module in self.model.named_modules())
        return any(re.search("expert|moe", name, re.IGNORECASE) for name in names)


class Errors(NamedTuple):
    """The largest relative errors of a watched document. One that is not finite is `inf`."""

    leak: float
    alone: float
    rounding: float
    """The largest value of `alone` that rounding can explain."""
    ignores_shared: bool = False

    @property
    def leaks(self) -> bool:
        return self.leak > LEAK

    @property
    def low_precision(self) -> bool:
        return self.rounding > _ROUNDING

    def fault(self) -> str | None:
        if math.inf in (self.leak, self.alone):
            return "the model gives values that are not finite, so check the weights that were loaded"
        if self.leaks:
            return (
                "one document's logits depend on another's tokens: they move with those of other documents "
                f"or later ones (relative error {self.leak:.1e})"
            )
        if self.ignores_shared:
            return "a branch does not see the tokens that it shares with the document before it"
        if self.alone > self.rounding:
            return (
                f"a document's logits differ from those that it gives alone (relative error {self.alone:.1e}), "
                "so they depend on its padding, or its positions or window are wrong"
            )
        return None


def measure(
    subject: Subject, seq_len: int, rows: int = 1, *, padded: bool = False, leaks: bool = True
) -> Errors:
    """Runs the check, or without `leaks` only its second part. With `padded`, a row has one document."""
    layouts = [[(seq_len + 1) // 2, seq_len // 2] if padded else _layout(seq_len, row) for row in range(rows)]
    tokens = _random_tokens(subject, rows, seq_len)
    packed_BTC = subject.join(subject.packed(tokens, layouts).detach())

    moves = [0.0]
    differences = []
    for segment in [0] if padded else [1, 2]:
        spans = [slice(sum(layout[:segment]), sum(layout[: segment + 1])) for layout in layouts]
        if any(span.start == span.stop for span in spans):
            continue
        watched_BT = torch.zeros(tokens.shape, dtype=torch.bool)
        for row, span in enumerate(spans):
            # A causal document's last token is changed too: no earlier one may see it.
            watched_BT[row, span.start : max(span.stop - subject.causal, span.start + 1)] = True
        if leaks:
            moves.append(leak(subject, tokens, layouts, watched_BT, packed_BTC))
        alone = subject.alone([tokens[row, span] for row, span in enumerate(spans)])
        differences += [_error(subject, packed_BTC[row, spans[row]], alone[row]) for row in range(rows)]
    return Errors(max(moves), max(differences), _rounding(subject, packed_BTC))


def measure_trees(subject: Subject, seq_len: int, rows: int = 1) -> Errors:
    """Runs the check on rows with branches. Below 7 tokens, a row has no room for them, and passes.

    A row holds a few tokens, a trunk and three short branches. The first leaves the trunk near its end, beyond
    any window, and the second leaves the first. The last goes back to the trunk's first tokens.
    """
    short = min(13, seq_len // 7)
    if not short:
        return Errors(0.0, 0.0, _ROUNDING)
    trunk = seq_len - 4 * short
    lengths = [short, trunk, short, short, short]
    shared = [0, 0, trunk - short, trunk - short // 2, short]
    layouts = [lengths] * rows
    branched = replace(subject, packed=partial(subject.packed, shared_lens=[shared] * rows))
    tokens = _random_tokens(subject, rows, seq_len)
    packed_BTC = subject.join(branched.packed(tokens, layouts).detach())

    documents = document_columns(lengths, shared)
    differences = []
    for columns, length in zip(documents[1:], lengths[1:]):
        alone = subject.alone(list(tokens[:, columns]))
        # Only the segment is compared, since a long shared part would drown its error.
        own = columns[-length:]
        differences += [_error(subject, packed_BTC[row, own], alone[row][-length:]) for row in range(rows)]
    moves = []
    for columns in documents[-2:]:
        watched_BT = torch.zeros(tokens.shape, dtype=torch.bool)
        watched_BT[:, columns[:-1]] = True
        moves.append(leak(branched, tokens, layouts, watched_BT, packed_BTC))

    last = documents[-1]
    changed = torch.cat([_other_tokens(subject, tokens[:, :-short]), tokens[:, -short:]], dim=1)
    changed_BTC = subject.join(branched.packed(changed, layouts).detach())
    changed_alone = subject.alone(list(changed[:, last]))
    moves_packed = _error(subject, changed_BTC[0, -short:], packed_BTC[0, -short:])
    # Fresh weights may start with no attention at all, and then nothing moves alone either.
    moves_alone = _error(subject, changed_alone[0][-short:], alone[0][-short:])
    ignores_shared = moves_packed <= LEAK and moves_alone > _ROUNDING
    return Errors(max(moves), max(differences), _rounding(subject, packed_BTC), ignores_shared)


def document_columns(lengths: list[int], shared_lens: list[int]) -> list[Tensor]:
    """For each segment of a row, the columns of its whole document."""
    documents = [torch.arange(0)]
    for own, shared in zip(torch.arange(sum(lengths)).split(lengths), shared_lens):
        documents.append(torch.cat([documents[-1][:shared], own]))
    return documents[1:]


def _random_tokens(subject: Subject, rows: int, seq_len: int) -> Tensor:
    draws = torch.randint(len(subject.token_ids), (rows, seq_len), generator=torch.Generator().manual_seed(0))
    return subject.token_ids[draws]


def _other_tokens(subject: Subject, tokens: Tensor) -> Tensor:
    ids = subject.token_ids
    return ids[(torch.searchsorted(ids, tokens.contiguous()) + 1) % len(ids)]


def _rounding(subject: Subject, packed_BTC: Tensor) -> float:
    dtypes = {packed_BTC.dtype, *(w.dtype for w in subject.model.parameters() if w.is_floating_point())}
    exact = min(torch.finfo(dtype).bits for dtype in dtypes) >= 32
    exact &= torch.get_float32_matmul_precision() == "highest"
    exact &= not torch.is_autocast_enabled(packed_BTC.device.type)
    return _ROUNDING if exact else _LOW_PRECISION_ROUNDING


def leak(subject: Subject, tokens: Tensor, layouts: Layouts, watched_BT: Tensor, packed_BTC: Tensor) -> float:
    """Measures how much the watched tokens' outputs, in `packed_BTC`, depend on the other tokens."""
    if subject.has_experts:
        return _foreign_gradient(subject, tokens, layouts, watched_BT)
    others = _other_tokens(subject, tokens)
    changed_BTC = subject.join(subject.packed(torch.where(watched_BT, tokens, others), layouts).detach())
    return max(_error(subject, a[seen], b[seen]) for a, b, seen in zip(packed_BTC, changed_BTC, watched_BT))


def _layout(seq_len: int, row: int) -> list[int]:
    """Returns the lengths of a row's segments: a few tokens, the long document and the short document."""
    few = min(3 + 2 * (row % 8), seq_len // 3)

    def off_every_edge(short: int) -> bool:
        # A chunk that began with each document, or with each one's last token, would hide a leak.
        return math.gcd(few, seq_len - short) == math.gcd(short - 1, seq_len - few - short - 1) == 1

    short = max((min(length, seq_len // 3) for length in range(8, 32)), key=off_every_edge)
    return [few, seq_len - few - short, short]


def _error(subject: Subject, found_TC: Tensor, right_TC: Tensor) -> float:
    errors_T = (found_TC.detach().float() - right_TC.detach().float()).norm(dim=-1)
    if not errors_T.isfinite().all():
        return math.inf
    if subject.has_experts:
        # Rounding can tip a router's near tie, and send the odd token to another expert.
        errors_T = errors_T.sort().values[: len(errors_T) * 99 // 100]
    return float(errors_T.norm() / right_TC.detach().float().norm().clamp(min=1e-30))


@torch.enable_grad()
def _foreign_gradient(subject: Subject, tokens: Tensor, layouts: Layouts, watched_BT: Tensor) -> float:
    """The share of the watched tokens' gradient that reaches the other tokens' embeddings."""
    embedded: list[Tensor] = []

    def watch(module: nn.Module, args: tuple, output: Tensor) -> Tensor:
        embedded.append(output.detach().requires_grad_())
        return embedded[-1].clone()

    with _token_embedding(subject).register_forward_hook(watch):
        hidden_BTC = subject.packed(tokens, layouts)
    watched_BT = subject.cut(watched_BT).to(hidden_BTC.device)
    direction = torch.randn(hidden_BTC.shape[-1], generator=torch.Generator().manual_seed(0)).to(hidden_BTC)
    gradients = torch.autograd.grad(hidden_BTC, embedded, watched_BT[..., None] * direction)
    sizes = torch.cat([gradient.float().norm(dim=-1).flatten() for gradient in gradients])
    sizes_BT = sizes.view(len(watched_BT), -1)[:, : watched_BT.shape[1]]  # a collator may have added padding
    foreign = float(sizes_BT[~watched_BT].norm())
    total = float(sizes_BT.norm())
    # Any gradient at all is a leak, however faint.
    return math.inf if math.isnan(total) else foreign and max(foreign / total, 2 * LEAK)


def _token_embedding(subject: Subject) -> nn.Module:
    model = subject.model
    owner = next((m for m in model.modules() if hasattr(m, "get_input_embeddings")), None)
    if owner is not None:
        return owner.get_input_embeddings()  # type: ignore[operator]
    return next(m for m in model.modules() if isinstance(m, nn.Embedding))
