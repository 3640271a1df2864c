"""A row as a list of pieces of documents, and its conversion to tensors."""

from collections.abc import Iterator, Sequence
from itertools import repeat
from typing import NamedTuple, Protocol

import numpy as np
import torch

from torchtitan_packing.data.documents.encoder import check_ids
from torchtitan_packing.data.documents.tokenizer import HuggingFaceTokenizer
from torchtitan_packing.data.packing.collate import RowInputs
from torchtitan_packing.data.packing.settings import PackingConfig
from torchtitan_packing.data.sources.records import Tokens, place
from torchtitan_packing.segments import IGNORE_INDEX, positions_from_seq_lens

Tensors = tuple[dict[str, torch.Tensor], torch.Tensor]

# A token decodes differently after others: it may end a character that they began, or gain a space.
_CONTEXT_TOKENS = 8


class TokenShard(Protocol):
    """Records whose tokens lie one after another in an array: a block in memory, or a mapped file."""

    @property
    def count(self) -> int:
        """The number of records."""

    @property
    def size(self) -> int:
        """The number of tokens."""

    def arrays(self) -> tuple[np.ndarray, np.ndarray]:
        """The tokens and their unshifted labels. Plain text gives the same array twice."""

    def weights(self) -> np.ndarray | None:
        """The float32 weight of each label, or None if all are 1."""

    def extent(self, record: int) -> list[int]:
        """Where a record begins and ends in the arrays."""

    def record_offsets(self, start: int, stop: int) -> np.ndarray:
        """Where each of these records begins, and where the last one ends."""

    def inner_starts(self, begin: int, end: int) -> np.ndarray:
        """Where the documents begin that are not the first of their record, between these two places."""

    def origin(self, record: int) -> tuple[str, int, int]:
        """The file that a record came from, and its number and line there. The line is 0 if unknown."""

    def file_order(self, records: np.ndarray) -> np.ndarray:
        """The indices that sort these rising records as their files have them."""

    def text_size(self, begin: int) -> int:
        """The UTF-8 bytes of the plain text whose document begins there, or 0 if that is not known."""

    def check(self) -> None:
        """Raises if a mapped file has changed. Reading past a map's end would kill the process."""


Span = tuple[TokenShard, int, int, int]
"""A shard, a record in it, the first token counted from the record's start, and a length (0 for all of it)."""


class Piece(NamedTuple):
    """`length` input tokens of a document from `start` on, with the place that the document came from."""

    document: Tokens
    start: int
    length: int
    source: int
    epoch: int
    file: str
    record: int
    line: int
    scale: float = 1.0
    """What the loss reduction multiplies the document's weights by."""

    shared: int = 0
    """The leading tokens that an earlier piece of the row holds. All of them, for a twin or a prefix of it."""

    @property
    def is_target(self) -> np.ndarray:
        return self.document.labels[self.start + 1 : self.start + self.length + 1] != IGNORE_INDEX

    @property
    def targets(self) -> int:
        return int(self.is_target.sum())

    @property
    def weights(self) -> np.ndarray:
        """The loss weight at each input token, which is 0 where it has no target."""
        own = self.document.weights
        shifted = np.float32(1) if own is None else own[self.start + 1 : self.start + self.length + 1]
        return self.is_target * shifted * np.float32(self.scale)

    @property
    def weight(self) -> float:
        return float(self.weights.sum(dtype=np.float64))

    @property
    def cut_targets(self) -> int:
        """The targets of an answer that is trained without the start of its conversation."""
        return self.targets if self.start and self.document.has_labels else 0

    @property
    def place(self) -> str:
        return place(self.file, self.record, self.line)

    def target_bytes(self, tokenizer: HuggingFaceTokenizer) -> int:
        """The UTF-8 bytes that the targets add to the document's text. Special tokens add none.

        The pieces of a document add up to the same, wherever it is cut. A tokenizer may lose some of a text,
        such as its spaces, so the last piece makes up the text's own size where that is known.
        """
        document = self.document
        first = self.start + 1
        runs = first + np.flatnonzero(np.diff(self.is_target, prepend=False, append=False)).reshape(-1, 2)

        def size(start: int, end: int) -> int:
            ids = document.ids[max(start - _CONTEXT_TOKENS, 0) : end]
            return len(tokenizer.decode(ids.tolist()).encode())

        if document.text_bytes and first + self.length == len(document.ids):
            return document.text_bytes - size(
                1, first
            )  # Without a BOS, the first token is text, and no target.
        return sum(size(start, end) - size(start, start) for start, end in runs)


class Row:
    """Pieces of one source's documents. Iterating describes them, which training itself never needs.

    Each piece is a segment, unless pieces share tokens. The row's length is its number of segments.
    """

    # Most rows have no weights and share nothing. They leave these as they are, which costs them no time.
    weights: np.ndarray | None = None
    """The shifted, scaled weight of each token that is not padding. It counts only at the targets."""

    shared_targets = 0
    """How many more targets the separate documents have than the row has labels."""

    _scales: Sequence[float] = ()
    _shared: Sequence[int] = ()
    _shared_lens: Sequence[int] = ()

    def __init__(
        self,
        spans: Sequence[Span] = (),
        source: int = 0,
        epoch: int = 0,
        scales: Sequence[float] = (),
        shared: Sequence[int] = (),
    ) -> None:
        """`scales` has a factor for each span's weights, if the loss is reduced by record. `shared` has the
        `Piece.shared` of each span, if there are any."""
        self.source = source
        self.epoch = epoch
        self.spans = spans
        self.inputs: list[np.ndarray] = []
        self.labels: list[np.ndarray] = []
        """Joined, these are the row's inputs and shifted labels, without its padding."""

        self.lengths: list[int] = []
        weights: dict[int, np.ndarray] = {}  # of the pieces that have any
        last_shard = None
        for shard, record, start, length in spans:
            if shard is not last_shard:
                (tokens, labels) = shard.arrays()
                shard_weights = shard.weights()
                last_shard = shard
            (begin, end) = shard.extent(record)
            begin += start
            end = begin + length if length else end - 1
            if shard_weights is not None:
                weights[len(self.lengths)] = shard_weights[begin + 1 : end + 1]
            self.inputs.append(tokens[begin:end])
            self.labels.append(labels[begin + 1 : end + 1])
            self.lengths.append(end - begin)
        self._piece_lengths = self.lengths
        if weights or scales or any(shared):
            self._scales = scales
            self._shared = shared
            self._weigh_and_share(weights)

    def _weigh_and_share(self, given: dict[int, np.ndarray]) -> None:
        weights = [given.get(piece, np.ones(length, np.float32)) for piece, length in enumerate(self.lengths)]
        if self._scales:
            weights = [own * scale for own, scale in zip(weights, self._scales)]
        if any(self._shared):
            self._share_tokens(weights)
        else:
            self.weights = np.concatenate(weights)

    def _share_tokens(self, piece_weights: list[np.ndarray]) -> None:
        """Turns the pieces into segments. A token that several pieces hold gets the sum of their weights."""
        size = sum(self.lengths) - sum(self._shared)
        inputs = np.empty(size, np.int64)
        labels = np.full(size, IGNORE_INDEX, np.int64)
        weights = np.zeros(size, np.float32)
        self.lengths = []
        shared_lens = []
        held = 0  # the tokens of the last segment's document
        pieces = zip(self.inputs, self.labels, piece_weights, self._shared, self.piece_columns())
        for own_inputs, own_labels, own_weights, shared, columns in pieces:
            if new := len(own_inputs) - shared:
                if shared and shared == held:  # It continues that document.
                    self.lengths[-1] += new
                else:
                    self.lengths.append(new)
                    shared_lens.append(shared)
                held = len(columns)
                inputs[columns[shared:]] = own_inputs[shared:]
            targets = np.flatnonzero(own_labels != IGNORE_INDEX)
            labels[columns[targets]] = own_labels[targets]
            weights[columns[targets]] += own_weights[targets]
            self.shared_targets += len(targets)
        self.shared_targets -= int(np.count_nonzero(labels != IGNORE_INDEX))
        self.inputs = [inputs]
        self.labels = [labels]
        self.weights = weights
        self._shared_lens = shared_lens

    def piece_columns(self) -> Iterator[np.ndarray]:
        """For each piece, where the row holds each of its tokens."""
        columns = np.empty(0, np.int64)  # those of the last segment's document
        at = 0
        for length, shared in zip(self._piece_lengths, self._shared or repeat(0)):
            if new := length - shared:
                columns = np.append(columns[:shared], np.arange(at, at + new))
                at += new
            yield columns[:length]

    @property
    def shared_lens(self) -> Sequence[int]:
        return self._shared_lens or [0] * len(self.lengths)

    def __len__(self) -> int:
        return len(self.lengths)

    def __iter__(self) -> Iterator[Piece]:
        pieces = zip(self.spans, self._piece_lengths, self._scales or repeat(1.0), self._shared or repeat(0))
        for (shard, record, start, _), length, scale, shared in pieces:
            (first, last) = shard.extent(record)
            (tokens, labels) = shard.arrays()
            edges = [first, *shard.inner_starts(first + 1, last).tolist(), last]
            begin, end = next(pair for pair in zip(edges, edges[1:]) if first + start < pair[1])
            ids = tokens[begin:end]
            own = labels[begin:end]
            document = Tokens(ids, ids if np.array_equal(ids, own) else own, shard.text_size(begin))
            if (weights := shard.weights()) is not None:
                document = document._replace(weights=weights[begin:end])
            origin = shard.origin(record)
            yield Piece(
                document, first + start - begin, length, self.source, self.epoch, *origin, scale, shared
            )

    def attention_cost(self, seq_len: int) -> int:
        """About twice the pairs of tokens in attention, padding included. All other work is alike in all rows."""
        cost = sum(length * (length + 2 * shared) for length, shared in zip(self.lengths, self.shared_lens))
        return cost + (seq_len - sum(self.lengths)) ** 2


def batch_tensors(
    rows: Sequence[Row], seq_len: int, packing: PackingConfig, vocab_size: int | None
) -> Tensors:
    inputs_BT = np.empty((len(rows), seq_len), np.int64)
    labels_BT = np.empty((len(rows), seq_len), np.int64)
    seq_lens_BS = np.zeros((len(rows), max(map(len, rows)) + 1), np.int64)
    for row, inputs_T, labels_T, seq_lens_S in zip(rows, inputs_BT, labels_BT, seq_lens_BS):
        _fill(row, inputs_T, labels_T, seq_lens_S)
    return _tensors(rows, packing, vocab_size, inputs_BT, labels_BT, seq_lens_BS)


def row_tensors(
    row: Row, seq_len: int, packing: PackingConfig, vocab_size: int | None
) -> tuple[RowInputs, torch.Tensor]:
    """Here `seq_lens` is as wide as the row, so that any rows can be collated."""
    arrays = np.empty(seq_len, np.int64), np.empty(seq_len, np.int64), np.zeros(seq_len, np.int64)
    _fill(row, *arrays)
    tensors, labels = _tensors([row], packing, vocab_size, *arrays)
    inputs = RowInputs(tensors)
    inputs.labels = labels
    return inputs, labels


def _fill(row: Row, inputs: np.ndarray, labels: np.ndarray, seq_lens: np.ndarray) -> None:
    """Padding is token 0, in a segment of its own."""
    filled = sum(row.lengths)
    segments = len(row.lengths)
    if segments:
        np.concatenate(row.inputs, out=inputs[:filled], casting="unsafe")
        np.concatenate(row.labels, out=labels[:filled], casting="unsafe")
        seq_lens[:segments] = row.lengths
    if filled < len(inputs):
        inputs[filled:] = 0
        labels[filled:] = IGNORE_INDEX
        seq_lens[segments] = len(inputs) - filled


def _optional_tensors(
    rows: Sequence[Row], labels: np.ndarray, seq_lens: np.ndarray
) -> dict[str, torch.Tensor]:
    """`loss_weights` unless every target has the weight 1, and `shared_lens` if some row has branches."""
    found = {}
    is_target = labels != IGNORE_INDEX
    weights = is_target.astype(np.float32)
    for row, weights_T in zip(rows, weights.reshape(len(rows), -1)):
        if row.weights is not None:
            weights_T[: len(row.weights)] *= row.weights
    if not np.array_equal(weights, is_target):
        found["loss_weights"] = torch.from_numpy(weights)
    if any(any(row.shared_lens) for row in rows):
        shared_lens = np.zeros_like(seq_lens)
        for row, shared_lens_S in zip(rows, shared_lens.reshape(len(rows), -1)):
            shared_lens_S[: len(row)] = row.shared_lens
        found["shared_lens"] = torch.from_numpy(shared_lens)
    return found


def _tensors(
    rows: Sequence[Row],
    packing: PackingConfig,
    vocab_size: int | None,
    inputs: np.ndarray,
    labels: np.ndarray,
    seq_lens: np.ndarray,
) -> Tensors:
    """Takes the filled arrays of one row, or of a batch."""
    # Stored tokens meet the vocabulary only here. As unsigned numbers, negative ids are too large as well.
    if vocab_size and max(int(inputs.view(np.uint64).max()), labels.max()) >= vocab_size:
        for piece in (piece for row in rows for piece in row):
            check_ids(piece.document, vocab_size, piece.place)

    batch = {"input": torch.from_numpy(inputs), "seq_lens": torch.from_numpy(seq_lens)}
    for row in rows:
        if row.weights is not None:  # A row that shares tokens has them too.
            batch |= _optional_tensors(rows, labels, seq_lens)
            break
    if not packing.reset_positions:
        batch["positions"] = torch.arange(inputs.shape[-1]).expand(inputs.shape).contiguous()
    elif not packing.mask_documents:
        batch["positions"] = positions_from_seq_lens(batch["seq_lens"].view(len(rows), -1)).view(inputs.shape)
    if not packing.mask_documents:
        seq_lens[..., 0] = inputs.shape[-1]
        seq_lens[..., 1:] = 0
    return batch, torch.from_numpy(labels)
