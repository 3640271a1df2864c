"""What a sample of a source's records tells about a source that has not been tokenized."""

from collections import defaultdict
from collections.abc import Iterator

from torchtitan_packing.data.documents.blocks import Block
from torchtitan_packing.data.order.open_data import OpenData
from torchtitan_packing.data.sources.reading import payload_size
from torchtitan_packing.data.sources.records import Batch, first_records
from torchtitan_packing.data.sources.source import FileShard, LoaderShard, Source
from torchtitan_packing.data.store.corpus import Corpus
from torchtitan_packing.data.store.index import IndexedCorpus

_FIRST_RECORDS = 256
_SAMPLE_RECORDS = 4096
_SAMPLE_BYTES = 8 << 20
_READ_BYTES = 16 << 20
_READ_FILES = 8


def longest_of_first_chats(data: OpenData, source: Source) -> int:
    """In tokens. 0 if the source begins with plain text."""
    return _tokenized(
        data, source, first_records(source.shards, _FIRST_RECORDS)
    ).corpus.longest_conversation()


def first_lengths(data: OpenData, source: Source) -> list[int]:
    """The input tokens of the first documents, which are cut to the length of a row."""
    records = first_records(source.shards, _FIRST_RECORDS)
    lengths = Block.of(source, records, data.encoder(source).encode(records)).lengths
    pieces = []
    for length in lengths.tolist():
        whole_rows, rest = divmod(length - 1, data.seq_len)
        pieces += [data.seq_len] * whole_rows + [rest]
    return [length for length in pieces if length]


def estimate_epoch(data: OpenData, source: Source) -> tuple[float, float] | None:
    """The rows and the input tokens of one pass, scaled up from a few files. None if the size is unknown."""
    if source.size is None or (isinstance(source.shards[0], LoaderShard) and not source.size):
        return None
    rows = tokens = 0.0
    for files in _files_by_kind(source):
        read = _typical_files(source, files)
        sample, records = _even_sample(source, read)
        index = _tokenized(data, source, sample).index(data.layout(source))
        scale = records / max(len(sample), 1) * _size(source, files) / _size(source, read)
        # The sample's last row is partly empty, which must not be scaled up.
        full_rows = max(index.rows - 1, index.counts.tokens / data.seq_len)
        rows += max(full_rows * scale, index.rows)
        tokens += index.counts.tokens * scale
    return rows, tokens


def _size(source: Source, files: list[int]) -> int:
    return sum(source.shards[file].size for file in files)


def _files_by_kind(source: Source) -> Iterator[list[int]]:
    """Files of one format and compression hold about equally many tokens in a byte."""
    kinds = defaultdict(list)
    for file, shard in enumerate(source.shards):
        if shard.size:
            kind = (shard.format, shard.file.compression) if isinstance(shard, FileShard) else None
            kinds[kind].append(file)
    return iter(kinds.values())


def _typical_files(source: Source, files: list[int]) -> list[int]:
    """A few files from all over the source if they are small, and otherwise the one of median size."""
    count = min(len(files), _READ_FILES)
    spread = [files[(2 * n + 1) * len(files) // (2 * count)] for n in range(count)]
    if _size(source, spread) <= _READ_BYTES:
        return spread
    return [sorted(files, key=lambda file: source.shards[file].size)[len(files) // 2]]


def _even_sample(source: Source, files: list[int]) -> tuple[Batch, int]:
    """Every n-th record of the files, with n doubled until the sample is small. Also counts all their records."""
    sample: Batch = []
    stride = 1
    size = count = 0
    for file in files:
        for record in source.shards[file].records():
            if count % stride == 0:
                sample.append((file, record))
                size += payload_size(record[3])
            count += 1
            if len(sample) > _SAMPLE_RECORDS or (size > _SAMPLE_BYTES and len(sample) > 1):
                sample = sample[::2]
                stride *= 2
                size = sum(payload_size(record[3]) for _, record in sample)
    return sample, count


def _tokenized(data: OpenData, source: Source, records: Batch) -> IndexedCorpus:
    block = Block.of(source, records, data.encoder(source).encode(records))
    return IndexedCorpus(source, Corpus([block]), [range(1)], block.broken, None)
