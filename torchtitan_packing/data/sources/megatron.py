"""Reads Megatron's `.bin`/`.idx` pairs as they are.

An index holds a 34-byte header, then each sequence's length (int32), each sequence's byte offset
(int64), and each document's first sequence (int64) with one entry past the last.
"""

import os
import struct
from dataclasses import dataclass

import numpy as np

from torchtitan_packing.data.sources.files import DataFile, digest_files
from torchtitan_packing.data.sources.mapped import MappedArray, MappedShard
from torchtitan_packing.errors import UserError

_HEADER = struct.Struct("<9sQBQQ")
_DTYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}


@dataclass(frozen=True)
class _MegatronShard(MappedShard):
    pointers: MappedArray

    def bound(self, records: np.ndarray) -> np.ndarray:
        sequences, count = self.bounds.array[records], self.pointers.count
        starts = (
            self.pointers.array[sequences.clip(0, count - 1)] // self.tokens.array.itemsize if count else 0
        )
        return np.where(sequences < count, starts, self.tokens.count)


def is_megatron(file: DataFile) -> bool:
    return file.format == "megatron" or file.url.endswith(".bin")


def open_megatron(files: list[DataFile]) -> tuple[list[MappedShard], str]:
    """`files` may name a pair by either half, or by both."""
    for file in files:
        if not is_megatron(file) or "://" in file.url:
            raise UserError(f"{file.name}: Megatron pairs must be local, and a source of their own.")
    prefixes = list(dict.fromkeys(file.url[:-4] for file in files))
    paths = [prefix + suffix for suffix in (".idx", ".bin") for prefix in prefixes]
    digest = digest_files([DataFile(path, os.path.getsize(path)) for path in paths])
    return [_open_pair(prefix) for prefix in prefixes], digest


def _open_pair(prefix: str) -> MappedShard:
    index, data = prefix + ".idx", prefix + ".bin"
    with open(index, "rb") as file:
        magic, version, code, sequences, entries = _HEADER.unpack(file.read(_HEADER.size).ljust(_HEADER.size))
    if (magic, version) != (b"MMIDIDX\0\0", 1) or code not in _DTYPES:
        raise UserError(f"{index} is not a version 1 Megatron index of integer tokens.")
    if os.path.getsize(index) < _HEADER.size + 12 * sequences + 8 * entries or not entries:
        raise UserError(f"{index} is cut short.")
    lengths = MappedArray(index, "<i4", sequences, _HEADER.size)
    pointers = MappedArray(index, "<i8", sequences, _HEADER.size + 4 * sequences)
    documents = MappedArray(index, "<i8", entries, _HEADER.size + 12 * sequences)
    width = np.dtype(_DTYPES[code]).itemsize
    size = int(pointers.array[-1]) + int(lengths.array[-1]) * width if sequences else 0
    if (found := os.path.getsize(data)) != size:
        raise UserError(
            f"{data} has {found:,} bytes and its index needs {size:,}: it is cut short, or another's."
        )
    if documents.array[0] != 0 or documents.array[-1] != sequences:
        raise UserError(f"{index} is damaged: its documents do not cover its {sequences:,} sequences.")
    tokens = MappedArray(data, _DTYPES[code], size // width)
    return _MegatronShard(index, 0, entries - 1, tokens, None, documents, pointers)
