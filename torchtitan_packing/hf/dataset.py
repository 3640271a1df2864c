"""Pack a `datasets.Dataset` of token ids into rows.

Rows are planned on lengths, a block of documents at a time, and Arrow then copies spans of each column.
No token passes through Python.
"""

import logging
from dataclasses import dataclass, field
from itertools import chain
from typing import Any, get_args

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from torchtitan_packing.data import unweighted
from torchtitan_packing.data.packing.layout import Layout, Spans, lay_out
from torchtitan_packing.data.packing.packer import pack
from torchtitan_packing.data.packing.settings import Strategy
from torchtitan_packing.data.sources.columns import TOKEN_MASKS
from torchtitan_packing.data.sources.settings import Overflow
from torchtitan_packing.errors import UserError
from torchtitan_packing.hf.rows import check_mask
from torchtitan_packing.segments import IGNORE_INDEX

logger = logging.getLogger(__name__)

# Documents packed together. Each block ends on at most one loose row, and must fit in memory.
_BLOCK_DOCUMENTS = 10_000


def pack_dataset(
    dataset: Any,
    seq_length: int,
    strategy: Strategy = "bfd",
    overflow: Overflow = "split",
    *,
    repeat_ends: bool = False,
    overlap: bool | None = None,
) -> Any:
    """Rows of at most `seq_length` tokens, with a `seq_lengths` column that lists each row's pieces.

    `dataset` is a `Dataset` or `DatasetDict` with `input_ids`. Columns with a value for each token, such as
    `labels`, are packed alike; the others are left out. `strategy` and `overflow` are those of `[packing]`.
    With `repeat_ends`, each piece of a cut document starts and ends with the document's own first and last
    token, which is how an encoder's pieces keep their CLS and SEP inside `seq_length`. With `overlap`, a piece
    starts with the last token of the one before, so that a causal model loses no target at the cut.
    Unset, `overlap` is on, except with `repeat_ends` or `wrapped`.
    Masks such as `completion_mask` and `assistant_masks` are applied to `labels`, which is added if need be.
    A column that weights whole documents is refused.
    """
    if isinstance(dataset, datasets.DatasetDict):
        splits = {
            key: pack_dataset(split, seq_length, strategy, overflow, repeat_ends=repeat_ends, overlap=overlap)
            for key, split in dataset.items()
        }
        return datasets.DatasetDict(splits)
    for name, value, kind in (("strategy", strategy, Strategy), ("overflow", overflow, Overflow)):
        if value not in get_args(kind):
            raise UserError(f"{name} is {value!r}; choose one of {', '.join(get_args(kind))}.")
    if overlap is None:
        overlap = not repeat_ends and strategy != "wrapped"
    if repeat_ends and overlap:
        raise UserError("repeat_ends is for encoders, and overlap for causal models. Unset one.")
    if seq_length < (least := 3 if repeat_ends else 2 if overlap else 1):
        raise UserError(f"seq_length is {seq_length}; it must be at least {least}.")
    if not isinstance(dataset, datasets.Dataset):
        raise UserError(f"pack_dataset takes a datasets.Dataset, not a {type(dataset).__name__}.")

    source = dataset.with_format("arrow")
    columns = _token_columns(source[:1000])
    _refuse_document_weights(source, columns)
    _report_losses(source, seq_length, overflow)
    packer = _BlockPacker(columns, seq_length, strategy, overflow, repeat_ends, overlap, len(source))
    packed = source.map(
        packer,
        batched=True,
        batch_size=_BLOCK_DOCUMENTS,
        with_indices=True,
        remove_columns=source.column_names,
        desc="Packing",
    )
    if not len(source):  # map is not called
        packed = datasets.Dataset.from_dict({name: [] for name in [*columns, "seq_lengths"]})
    shown = [name for name in packed.column_names if name in dataset.format["columns"] or name not in columns]
    return packed.with_format(dataset.format["type"], shown, **dataset.format["format_kwargs"])


def _is_list(kind: pa.DataType) -> bool:
    return pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind)


def _lengths(column: pa.ChunkedArray) -> np.ndarray:
    return pc.list_value_length(column).fill_null(0).to_numpy().astype(np.int64)


def _token_columns(sample: pa.Table) -> list[str]:
    """Returns the columns that have a value for each token in the first documents."""
    names = sample.column_names
    if "seq_lengths" in names:
        raise UserError("The dataset has a seq_lengths column, so it is packed already. Pack it only once.")
    if "input_ids" not in names or (len(sample) and not _is_list(sample["input_ids"].type)):
        raise UserError(
            f"The dataset needs lists of token ids in input_ids; it has {names}. Tokenize it first."
        )
    if not len(sample):
        return names
    lengths = _lengths(sample["input_ids"])
    for name in TOKEN_MASKS:
        if name in names and not _is_list(sample[name].type) and not pa.types.is_null(sample[name].type):
            check_mask(name, np.empty(()))
    needed = ("labels", *TOKEN_MASKS, *unweighted.weight_columns(names))
    kept = [
        name
        for name in names
        # Labels, masks and weights that do not line up are refused later, and must not vanish here.
        if _is_list(sample[name].type) and (name in needed or (_lengths(sample[name]) == lengths).all())
    ]
    if left_out := [name for name in names if name not in kept]:
        logger.info("Packing leaves out the columns that have no value for each token: %s.", left_out)
    return kept


def _refuse_document_weights(source: Any, token_columns: list[str]) -> None:
    for name in unweighted.weight_columns(source.column_names):
        if name in token_columns:
            continue
        for block in source.select_columns(name).iter(_BLOCK_DOCUMENTS):
            for value in block[name].to_pylist():
                if not unweighted.is_neutral(value):
                    raise unweighted.weights_refused(
                        f"The column {name} holds {value!r}", "remove the column"
                    )


def _report_losses(source: Any, seq_length: int, overflow: Overflow) -> None:
    """Runs apart from the packing, so that losses are also reported when the rows come from the cache."""
    if overflow == "split" or not len(source):
        return
    blocks = source.select_columns("input_ids").iter(_BLOCK_DOCUMENTS)
    lengths = np.concatenate([_lengths(block["input_ids"]) for block in blocks])
    long = np.flatnonzero(lengths > seq_length)
    if long.size and overflow == "error":
        raise UserError(
            f"Document {long[0]} has {lengths[long[0]]} tokens, and a row holds {seq_length}. "
            "Make rows longer, or set the overflow to split, truncate or drop."
        )
    if long.size:
        lost = (lengths[long] - seq_length * (overflow == "truncate")).sum()
        message = "Overflow %s loses %d of %d tokens, in %d documents longer than %d."
        logger.warning(message, overflow, lost, lengths.sum(), long.size, seq_length)


def _edges(sizes: Any) -> np.ndarray:
    return np.concatenate([[0], np.cumsum(sizes, dtype=np.int64)])


def _with_masks_applied(block: pa.Table) -> pa.Table:
    """The masks go into `labels`, as trainers drop other columns. A null mask, as tables have, is all ones."""
    masks = [name for name in TOKEN_MASKS if name in block.column_names]
    if not masks:
        return block
    lengths = _lengths(block["input_ids"])
    columns = dict(zip(block.column_names, block.columns))
    labels = pc.list_flatten(columns.get("labels", columns["input_ids"])).to_numpy().astype(np.int64)
    for name in masks:
        check_mask(name, given := pc.list_flatten(block[name]).to_numpy())
        mask = np.ones(len(labels), np.int8)
        mask[np.repeat(block[name].is_valid().to_numpy(), lengths)] = given
        labels[mask == 0] = IGNORE_INDEX
        columns[name] = pa.LargeListArray.from_arrays(_edges(lengths), mask)
    return pa.table(columns | {"labels": pa.LargeListArray.from_arrays(_edges(lengths), labels)})


@dataclass
class _BlockPacker:
    """Turns each block of documents into rows, in order."""

    columns: list[str]
    seq_length: int
    strategy: Strategy
    overflow: Overflow
    repeat_ends: bool
    overlap: bool
    documents: int
    # The pieces of the row that `wrapped` left unfinished: the first documents of the next block.
    unfinished: list[pa.Table] = field(default_factory=list)

    def __call__(self, block: pa.Table, indices: list[int]) -> pa.Table:
        block = block.select(self.columns)
        self._check(block, indices[0])
        # 64-bit offsets, as a block of long documents can pass 2**31 tokens.
        schema = pa.schema((column.name, pa.large_list(column.type.value_type)) for column in block.schema)
        block = pa.concat_tables([*self.unfinished, _with_masks_applied(block.cast(schema))])
        values = {name: pc.list_flatten(block[name]).combine_chunks() for name in block.column_names}

        lengths = kept = _lengths(block["input_ids"])
        if self.overflow != "split":
            kept = np.where(lengths > self.seq_length, self.seq_length * (self.overflow != "drop"), lengths)

        # A piece is three spans of the block's tokens: a repeated head, a body, and a repeated tail.
        head = (kept > 1) * int(self.repeat_ends or self.overlap)
        tail = (kept > 1) * int(self.repeat_ends)
        edges = _edges(lengths)
        document, bodies, row_edges = self._lay_out(Spans(edges[:-1], kept), head, tail)
        head = head[document]
        tail = tail[document]
        head_starts = bodies.starts - head if self.overlap else edges[document]
        starts = np.stack([head_starts, bodies.starts, edges[document + 1] - tail], axis=1).ravel()
        sizes = np.stack([head, bodies.lengths, tail], axis=1).ravel()
        tokens = {
            name: pa.LargeListViewArray.from_arrays(starts, sizes, column).flatten()
            for name, column in values.items()
        }

        def grouped(token_edges: np.ndarray) -> pa.Table:
            return pa.table(
                {name: pa.LargeListArray.from_arrays(token_edges, tokens[name]) for name in tokens}
            )

        piece_lengths = head + bodies.lengths + tail
        piece_edges = _edges(piece_lengths)
        if self.strategy == "wrapped" and indices[-1] + 1 < self.documents and len(row_edges) > 1:
            row_edges = row_edges[:-1]
            self.unfinished = [grouped(piece_edges[row_edges[-1] :])]
        seq_lengths = pa.ListArray.from_arrays(
            pa.array(row_edges, pa.int32()), pa.array(piece_lengths, pa.int32())
        )
        return grouped(piece_edges[row_edges]).append_column("seq_lengths", seq_lengths)

    def _lay_out(
        self, documents: Spans, head: np.ndarray, tail: np.ndarray
    ) -> tuple[np.ndarray, Spans, np.ndarray]:
        """Returns each piece's document and body, in row order, and each row's first piece."""
        first = documents.starts + head
        stop = documents.starts + documents.lengths - tail
        room = self.seq_length - self.overlap - 2 * self.repeat_ends  # leaves space for what a cut repeats
        wrapped = self.strategy == "wrapped"
        # An empty body gets a span of one token, so that its document keeps a piece.
        spans = documents if wrapped else Spans(first, np.maximum(stop - first, 1))
        layout = Layout(room, "wrapped" if wrapped else "none", "split")
        cut, row_edges = lay_out(spans.only(documents.lengths > 0), layout)
        document = documents.starts.searchsorted(cut.starts, "right") - 1
        starts, ends = np.clip([cut.starts, cut.starts + cut.lengths], first[document], stop[document])
        bodies = Spans(starts, ends - starts)
        if self.strategy != "bfd":
            return document, bodies, row_edges
        rows = pack(bodies.lengths + (head + tail)[document], self.seq_length)
        order = np.fromiter(chain.from_iterable(rows), np.int64)
        return document[order], bodies.only(order), _edges([len(row) for row in rows])

    def _check(self, block: pa.Table, first_index: int) -> None:
        lengths = _lengths(block["input_ids"])
        for name in self.columns:
            found = _lengths(block[name])
            given = block[name].is_valid().to_numpy() if name in TOKEN_MASKS else True
            wrong = np.flatnonzero((found != lengths) & given)
            if wrong.size:
                raise UserError(
                    f"Document {first_index + wrong[0]} has {lengths[wrong[0]]} input_ids but "
                    f"{found[wrong[0]]} {name}. Give one for each token, or remove the column."
                )
        if "attention_mask" in self.columns and pc.min(pc.list_flatten(block["attention_mask"])).as_py() == 0:
            raise UserError("attention_mask holds zeros, so documents are padded. Tokenize without padding.")
