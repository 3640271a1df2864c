"""The checks that `verify` runs on a sample of the user's data. Each returns a summary, or raises `UserError`."""

import json
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice, takewhile
from math import ceil
from tempfile import TemporaryDirectory

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn
from torch.utils.data import default_collate

from torchtitan_packing import isolation
from torchtitan_packing.data.dataset import HuggingFaceTextDataset
from torchtitan_packing.data.documents.blocks import Encoded
from torchtitan_packing.data.documents.held_out import is_held_out
from torchtitan_packing.data.order.open_data import OpenData
from torchtitan_packing.data.order.start import choose_order
from torchtitan_packing.data.packing.rows import Row, Tensors
from torchtitan_packing.data.sources.files import FileChecksum
from torchtitan_packing.data.sources.records import (
    ALL_RECORDS,
    FIRST_RECORD,
    BrokenRecord,
    Part,
    Record,
    RecordPosition,
    Shard,
    Tokens,
)
from torchtitan_packing.data.store.cache import check_checksums
from torchtitan_packing.data.store.corpus import MappedShard
from torchtitan_packing.errors import UserError
from torchtitan_packing.model.spec import ModelSpec
from torchtitan_packing.segments import IGNORE_INDEX
from torchtitan_packing.training.distributed.mesh import Mesh
from torchtitan_packing.training.probe import observe, observing, probe_isolation, subject_of

_FILES = 8
_COMPARED_ROWS = 16
# A shared token's weight is summed in float32.
_WEIGHT_ROUNDING = 1e-5

Targets = tuple[np.ndarray, np.ndarray]
"""(input, label) pairs, each as one integer, and their loss weights."""


@dataclass(frozen=True)
class _Head:
    """The first records of a shard."""

    shard: Shard
    count: int
    name: str
    size: int
    checksum: FileChecksum

    def records(self, start: RecordPosition = FIRST_RECORD, part: Part = ALL_RECORDS) -> Iterator[Record]:
        return takewhile(lambda record: record[0] < self.count, self.shard.records(start, part))


@dataclass(frozen=True)
class Sample:
    data: OpenData
    """One epoch of the sample, under the user's settings."""

    pairs: np.ndarray
    """Every (input, label) pair that the dataset should yield, found by encoding the records directly."""

    weights: np.ndarray
    """The loss weight of each pair."""

    cache: TemporaryDirectory[str]
    """A temporary token cache, so that a later run cannot mistake the sample for the whole source."""


def take_sample(data: OpenData, most_tokens: int) -> Sample:
    cache = TemporaryDirectory(prefix="verify-")
    sources = []
    targets = []
    for source, share in zip(data.sources, data.shares):
        shards = source.shards[:_FILES]
        encoder = data.encoder(source)
        overflow = data.layout(source).overflow
        heads = []
        for file, shard in enumerate(shards):
            records = shard.records()
            count = 0
            room = most_tokens * share / len(shards)
            while room > 0 and (batch := [(file, record) for record in islice(records, 64)]):
                count += len(batch)
                for result in encoder.encode(batch):
                    for document in _trained_documents(result, data.held_out):
                        targets.append(_kept_targets(document, data.seq_len, overflow))
                        room -= len(document.ids)
            heads.append(_head(shard, count))
        sources.append(replace(source, shards=heads, config=replace(source.config, cache_dir=cache.name)))
    # `auto` would choose by the sample's few files, and not by the run's.
    is_streamed = all(choose_order(source, data.packing) == "stream" for source in data.sources)
    packing = replace(data.packing, order="stream") if is_streamed else data.packing
    sampled = replace(
        data, sources=sources, packing=packing, epochs=1, is_preview=False, loss_reduction="token"
    )
    return Sample(sampled, *_joined(targets), cache)


def _trained_documents(record: Encoded, fraction: float) -> Sequence[Tokens]:
    if isinstance(record, BrokenRecord) or not record:
        return ()
    tokens = np.concatenate([document.ids for document in record])
    labels = np.concatenate([document.labels for document in record])
    return () if is_held_out(tokens, labels, fraction) else record


def _head(shard: Shard, count: int) -> Shard:
    if isinstance(shard, MappedShard):
        return replace(shard, count=count, token_sum=None)
    return _Head(shard, count, shard.name, shard.size, shard.checksum)


def _kept_targets(document: Tokens, seq_len: int, overflow: str) -> Targets:
    kept = len(document.ids) - 1
    if overflow == "auto" and IGNORE_INDEX in document.labels[1:]:
        overflow = "truncate"
    if kept > seq_len:
        kept = {"truncate": seq_len, "drop": 0}.get(overflow, kept)
    weights = None if document.weights is None else document.weights[1 : kept + 1]
    return _targets(document.ids[:kept], document.labels[1 : kept + 1], weights)


def _targets(inputs: ArrayLike, labels: ArrayLike, weights: ArrayLike | None) -> Targets:
    pairs = np.asarray(inputs).astype(np.int64) << 32 | np.asarray(labels).astype(np.int64)
    is_target = np.asarray(labels) != IGNORE_INDEX
    all_weights = np.ones(len(pairs), np.float32) if weights is None else np.asarray(weights)
    return pairs[is_target], all_weights[is_target]


def _joined(parts: list[Targets]) -> Targets:
    pairs = np.concatenate([np.empty(0, np.int64), *(pairs for pairs, _ in parts)])
    weights = np.concatenate([np.empty(0), *(weights for _, weights in parts)])
    return pairs, weights


def _summed(pairs: np.ndarray, weights: np.ndarray) -> Targets:
    """Each distinct pair with the sum of its weights, which sharing does not change."""
    distinct, inverse = np.unique(pairs, return_inverse=True)
    return distinct, np.bincount(inverse, weights)


def check_stored_tokens(data: OpenData) -> str:
    tokenizer = data.tokenizer
    seed = data.packing.seed
    tokens = sum(check_checksums(source, tokenizer, data.vocab_size, seed) for source in data.sources)
    return f"{tokens:,} tokens match their checksums" if tokens else "no tokens with checksums are stored yet"


def check_targets(sample: Sample) -> str:
    rows = HuggingFaceTextDataset.of(sample.data)
    found = [_targets(inputs["input"], labels, inputs.get("loss_weights")) for inputs, labels in rows]
    if not len(sample.pairs):
        raise UserError("the data has no target")
    pairs, weights = _summed(*_joined(found))
    right_pairs, right_weights = _summed(sample.pairs, sample.weights)
    is_weighted = (sample.weights != 1).any()
    # Counts are exact, so that one lost target among millions is found.
    tolerance = _WEIGHT_ROUNDING if is_weighted else 0
    if not np.isclose(weights.sum(), right_weights.sum(), rtol=tolerance, atol=0):
        raise UserError(
            f"the rows hold {weights.sum():,.10g} targets, and the records {right_weights.sum():,.10g}"
            + (", each counted by its weight" if is_weighted else "")
        )
    if not np.array_equal(pairs, right_pairs) or not np.allclose(weights, right_weights, tolerance, atol=0):
        raise UserError("some labels are not the next token of their document, or have another weight")
    return f"{len(sample.pairs):,} targets in {len(found):,} rows"


def check_resume(sample: Sample, ranks: int, new_ranks: int) -> str:
    """Stops two thirds into the sample, and resumes twice as the first and as the last of `new_ranks` ranks."""
    data = sample.data
    drawn = ceil(len(sample.pairs) / data.seq_len * 2 / 3 / ranks)
    stopped = HuggingFaceTextDataset.of(data, ranks - 1, ranks)
    at = ranks * sum(1 for _ in islice(stopped, drawn))
    expected = list(islice(HuggingFaceTextDataset.of(data), at, at + _COMPARED_ROWS * new_ranks))
    for rank in {0, new_ranks - 1}:
        state = stopped.state_dict()
        seen: list[Tensors] = []
        for _ in range(2):
            resumed = HuggingFaceTextDataset.of(data, rank, new_ranks)
            resumed.load_state_dict(json.loads(json.dumps(state)))
            seen += islice(resumed, _COMPARED_ROWS // 2)
            state = resumed.state_dict()
        wanted = expected[rank::new_ranks]
        if len(seen) < len(wanted) or not all(map(_equal, seen, wanted)):
            raise UserError(f"rank {rank} of {new_ranks} goes on with other rows after row {at:,}")
    return f"the same rows after row {at:,}"


def _equal(a: Tensors, b: Tensors) -> bool:
    if a[0].keys() != b[0].keys():
        return False
    return torch.equal(a[1], b[1]) and all(torch.equal(a[0][key], b[0][key]) for key in a[0])


def check_isolation(
    spec: ModelSpec, model: nn.Module, mesh: Mesh, row: Row, data: OpenData, trees: bool
) -> str:
    """Runs the trainer's isolation probe, and then looks for a leak in a real row of the dataset."""
    error = probe_isolation(spec, model, mesh, data.seq_len, trees=trees)
    if len(row) > 1:
        batch, _ = data.batch_tensors([row])
        tokens = batch["input"]
        layouts = batch["seq_lens"].tolist()
        subject = subject_of(
            spec, model, mesh, lambda x, _: observe(spec, model, mesh, batch | {"input": x})[0]
        )
        watched = torch.ones(tokens.shape, dtype=torch.bool)
        watched[0, row.shared_lens[1] : row.lengths[0]] = False  # what only the first document has
        with observing(model):
            leak = isolation.leak(subject, tokens, layouts, watched, subject.packed(tokens, layouts))
        if leak > isolation.LEAK:
            cause = "" if data.packing.mask_documents else " (packing.mask_documents is off)"
            raise UserError(f"changing a row's first document moves the logits of the others{cause}")
    return f"relative error {error:.1e}" + (", with branches" if trees else "")


def check_positions(spec: ModelSpec, model: nn.Module, mesh: Mesh, row: Row, data: OpenData) -> str:
    expected = [position for piece in row for position in range(piece.shared, piece.length)]
    with observing(model):
        seen = observe(spec, model, mesh, data.batch_tensors([row])[0])[1]
    if seen is None or seen[0, : len(expected)].tolist() != expected:
        cause = "" if data.packing.reset_positions else " (packing.reset_positions is off)"
        raise UserError(f"they do not count from 0 in each document{cause}")
    return f"from 0 in each of {len(row.spans)} documents"


_MOST_BATCHES = 8
_ENOUGH_SECONDS = 2.0
# A smaller speed-up may be noise, so it does not justify another backend.
_WORTH_A_CHANGE = 1.1


class BackendTimer:
    """Times every attention backend on the same batches, and recommends the fastest."""

    def __init__(self, rows: Iterable[tuple[dict[str, Tensor], Tensor]], batch_size: int) -> None:
        inputs = [row for row, _ in islice(rows, _MOST_BATCHES * batch_size)]
        starts = range(0, max(len(inputs) - batch_size + 1, 1), batch_size)
        self.batches = [default_collate(inputs[start : start + batch_size]) for start in starts if inputs]
        self.seconds: dict[str, float] = {}

    def run(self, backend: str, spec: ModelSpec, model: nn.Module, mesh: Mesh) -> str:
        """Times the forward and backward pass. The loss is left out, as it costs the same on every backend."""

        def timed(batch: dict[str, Tensor]) -> float:
            start = time.perf_counter()
            total = observe(spec, model, mesh, batch)[0].sum()
            total.backward()
            total.item()  # waits for all that the device has queued
            return time.perf_counter() - start

        if not self.batches:
            return "no row to time"
        timed(self.batches[0])  # compiles
        times = []
        for batch in self.batches:
            times.append(timed(batch))
            if not self.seconds and sum(times) > _ENOUGH_SECONDS:
                break
        del self.batches[len(times) :]
        self.seconds[backend] = sum(times) / len(times)
        return f"{1000 * self.seconds[backend]:,.1f} ms a batch"

    def advice(self, own: str) -> str:
        others = {backend: seconds for backend, seconds in self.seconds.items() if backend != own}
        if not others:
            return ""
        best = min(others, key=others.__getitem__)
        if own not in self.seconds:
            return f"Set model.attn_type = {best!r}."
        gain = self.seconds[own] / others[best]
        if gain > _WORTH_A_CHANGE:
            return f"Set model.attn_type = {best!r}: it is {gain:.1f} times as fast as {own}."
        return f"Keep model.attn_type: {own} is {1 / gain:.1f} times as fast as {best}."
