"""The scripts' records that are not plain text, such as chats, to tokens and labels."""

from collections.abc import Iterable
from functools import lru_cache
from typing import Any

from torchtitan_packing.data.documents.encoder import Encoder
from torchtitan_packing.data.given import as_tokenizer
from torchtitan_packing.data.sources.columns import content_columns
from torchtitan_packing.data.sources.records import BrokenRecord
from torchtitan_packing.data.sources.settings import ReadOptions, SourceConfig
from torchtitan_packing.data.sources.source import Source
from torchtitan_packing.errors import UserError


def holds_chats(columns: Iterable[str]) -> bool:
    """Whether records with these columns have no text, and have another shape that the stream reads."""
    known = content_columns(ReadOptions()) & {str(column).strip().casefold() for column in columns}
    return bool(known) and "text" not in known


def chat_documents(tokenizer: Any, records: list[str], places: list[str]) -> dict[str, Any]:
    """`records` are JSON objects. Each gives no, one or several documents, exactly as in the stream."""
    batch = [(0, (number, 0, 0, record.encode())) for number, record in enumerate(records)]
    documents: list[Any] = []
    for place, result in zip(places, _encoder(tokenizer).encode(batch)):
        if isinstance(result, BrokenRecord):
            raise UserError(f"{place}: {result}.")
        documents += result
    return {"input_ids": [d.ids for d in documents], "labels": [d.labels for d in documents]}


@lru_cache(1)
def _encoder(tokenizer: Any) -> Encoder:
    return Encoder(Source(SourceConfig(dataset="The data"), [], ""), as_tokenizer(tokenizer), None)
