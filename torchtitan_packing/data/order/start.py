"""The state in which a data stage starts, and the order that each source gets in it."""

from collections.abc import Sequence
from dataclasses import replace

from torchtitan_packing.data.documents.transforms import identify
from torchtitan_packing.data.order.lanes import choose_lanes
from torchtitan_packing.data.order.open_data import OpenData
from torchtitan_packing.data.order.state import VERSION, FeedState, LaneState, LoaderState, SourceState, Stage
from torchtitan_packing.data.packing.settings import Order, PackingConfig
from torchtitan_packing.data.sources.amounts import deal_of
from torchtitan_packing.data.sources.files import SMALL_SOURCE_BYTES
from torchtitan_packing.data.sources.source import Deal, LoaderShard, Source
from torchtitan_packing.data.store.corpus import MappedShard
from torchtitan_packing.errors import UserError


def choose_order(source: Source, packing: PackingConfig) -> Order:
    if source.stored and not isinstance(source.shards[0], MappedShard):
        if packing.order == "global":
            raise UserError(
                f"{source.name} is a token store in a bucket, where the global order would need a request for "
                'each document. Set packing.order to "auto", or copy the store to a local folder.'
            )
        return "stream"
    if packing.order != "auto":
        return packing.order
    if source.order:
        return source.order
    # An iterable may have no end, and cannot tell if it changed.
    if isinstance(source.shards[0], LoaderShard):
        return "global" if source.size else "stream"
    has_few_files = len(source.shards) <= packing.shuffle_files
    is_small = source.size is not None and source.size <= SMALL_SOURCE_BYTES
    return "global" if source.stored or is_small or has_few_files else "stream"


def describe(data: OpenData, source: Source, share: float, order: Order) -> SourceState:
    """The source at its beginning. A stream gets its feeds when its lanes are known."""
    identity = identify(source, data.tokenizer, data.packing.seed)
    folder = source.shards[0].name.removesuffix(identity.names[0])
    feeds = (FeedState(),) if order == "global" else ()
    return SourceState(
        source.config,
        identity,
        folder,
        source.commit,
        source.joined,
        order,
        share,
        data.layout(source),
        feeds,
        reads_weights=source.reads_weights,
        deal=deal_of(source) if order == "stream" else Deal(),
    )


def start_state(
    data: OpenData, sources: Sequence[SourceState] = (), parked: Sequence[SourceState] = ()
) -> LoaderState:
    """The start of a stage, at the `feeds` of `sources`. By default every source is at its beginning."""
    sources = sources or [
        describe(data, source, share, choose_order(source, data.packing))
        for source, share in zip(data.sources, data.shares)
    ]
    kept = tuple(source if source.order == "global" else replace(source, feeds=()) for source in sources)
    packing = replace(data.packing, lanes=data.packing.lanes or _unset_lanes(data, sources, parked))
    stage = Stage(data.stage, data.seq_len, data.epochs, data.repeat, packing, kept, tuple(parked), VERSION)
    beginning = (FeedState(),) * stage.lanes
    feeds = [None if source.order == "global" else source.feeds or beginning for source in sources]
    lanes = {
        lane: LaneState(lane, tuple(own[lane] if own else None for own in feeds))
        for lane in range(stage.lanes)
    }
    return LoaderState(stage, 0, lanes)


def _unset_lanes(data: OpenData, sources: Sequence[SourceState], parked: Sequence[SourceState]) -> int | None:
    """Streams that have begun keep their lanes. So do parked ones, since they may come back beside the others."""
    streams = [source for source, state in zip(data.sources, sources) if state.order == "stream"]
    if not streams:
        return None
    begun = (len(state.feeds) for state in (*sources, *parked) if state.order == "stream" and state.feeds)
    return next(begun, None) or choose_lanes(streams)
