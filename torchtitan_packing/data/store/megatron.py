"""Reads Megatron's `.bin`/`.idx` pairs as they are.

An index holds a 34-byte header, then each sequence's length (int32), each sequence's byte offset
(int64), and each document's first sequence (int64) with one entry past the last.
"""

import os
import struct
import zlib
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from torchtitan_packing.data.sources.files import DataFile, FileChecksum, local_file, pin_files
from torchtitan_packing.data.store.corpus import MappedArray, MappedShard
from torchtitan_packing.errors import UserError

_HEADER = struct.Struct("<9sQBQQ")
_DTYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}


@dataclass(frozen=True, eq=False)
class MegatronShard(MappedShard):
    pointers: MappedArray

    def offsets_at(self, records: np.ndarray) -> np.ndarray:
        sequences = self.offsets.array[records]
        count = self.pointers.count
        width = np.dtype(self.tokens.dtype).itemsize
        starts = self.pointers.array[sequences.clip(0, count - 1)] // width if count else 0
        return np.where(sequences < count, starts, self.tokens.count)

    def extent(self, record: int) -> list[int]:
        pointers = self.pointers.array
        width = self.tokens.array.itemsize
        sequences = super().extent(record)
        return [pointers.item(n) // width if n < len(pointers) else self.tokens.count for n in sequences]


def is_megatron(file: DataFile) -> bool:
    return file.format == "megatron" or file.url.endswith(".bin")


def refuse_flat_tokens(file: DataFile) -> None:
    stem, suffix = os.path.splitext(file.name)
    unpaired = suffix == ".bin" and file.is_local and not os.path.exists(stem + ".idx")
    if unpaired or suffix in (".npy", ".ds"):
        raise UserError(
            f"{file.name} looks like a flat file of tokens, which holds no document boundaries"
            + (f" (a Megatron pair has them in {stem}.idx)" if unpaired else "")
            + ". docs/records.md#flat-token-files has a short recipe that reads it."
        )


def open_megatron(files: list[DataFile], known: Mapping[str, FileChecksum]) -> list[MappedShard]:
    """`files` may name a pair by either half, or by both."""
    for file in files:
        if not is_megatron(file) or not file.is_local:
            raise UserError(f"{file.name}: Megatron pairs must be local, and a source of their own.")
    prefixes = list(dict.fromkeys(file.url[:-4] for file in files))
    halves = pin_files([local_file(prefix + end) for end in (".idx", ".bin") for prefix in prefixes], known)
    return list(map(_open_pair, halves, halves[len(prefixes) :]))


def _open_pair(index_file: DataFile, data_file: DataFile) -> MappedShard:
    index = index_file.url
    data = data_file.url
    with open(index, "rb") as file:
        magic, version, code, sequences, entries = _HEADER.unpack(file.read(_HEADER.size).ljust(_HEADER.size))
    if (magic, version) != (b"MMIDIDX\0\0", 1) or code not in _DTYPES:
        raise UserError(f"{index} is not a version 1 Megatron index of integer tokens.")
    if index_file.size < _HEADER.size + 12 * sequences + 8 * entries or not entries:
        raise UserError(f"{index} is cut short.")
    lengths = MappedArray(index_file, "<i4", sequences, _HEADER.size)
    pointers = MappedArray(index_file, "<i8", sequences, _HEADER.size + 4 * sequences)
    documents = MappedArray(index_file, "<i8", entries, _HEADER.size + 12 * sequences)
    width = np.dtype(_DTYPES[code]).itemsize
    size = int(pointers.array[-1]) + int(lengths.array[-1]) * width if sequences else 0
    if (found := data_file.size) != size:
        raise UserError(
            f"{data} has {found:,} bytes and its index needs {size:,}: it is cut short, or another's."
        )
    if documents.array[0] != 0 or documents.array[-1] != sequences:
        raise UserError(f"{index} is damaged: its documents do not cover its {sequences:,} sequences.")
    tokens = MappedArray(data_file, _DTYPES[code], size // width)
    checksum = data_file.checksum._replace(
        tail=zlib.crc32(repr([data_file.checksum.tail, *index_file.checksum[:3]]).encode())
    )
    return MegatronShard(index, 0, entries - 1, checksum, tokens, documents, pointers)
