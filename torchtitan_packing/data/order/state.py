"""The loader's state and its stored form, which `docs/formats.md` describes.

A state points into the data and holds no token. Everything in it is immutable, so a kept state stays as it was.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from pydantic import TypeAdapter

from torchtitan_packing.data.packing.layout import Layout
from torchtitan_packing.data.packing.settings import Order, PackingConfig
from torchtitan_packing.data.sources.reading import Cursor
from torchtitan_packing.data.sources.records import Counts, SourceWarnings
from torchtitan_packing.data.sources.settings import SourceConfig
from torchtitan_packing.data.sources.source import Deal, SourceIdentity
from torchtitan_packing.data.store.index import Consumed
from torchtitan_packing.errors import UserError

VERSION = 4
VERSIONS_READ_AS_THEY_ARE = (3, VERSION)

MANY_LANES = 16
"""More lanes than this have smaller blocks, because one rank may have to hold them all."""

START_AFRESH = (
    "keep the weights and start the data afresh with --checkpoint.exclude_from_loading dataloader (or, in a "
    "new job.dump_folder, with checkpoint.initial_load_path)"
)


@dataclass(frozen=True)
class BlockState:
    """A block that has been begun. In global order, a block is one epoch of the whole source."""

    epoch: int
    key: str | None
    """The key of the permutation that shuffles its rows."""

    consumed: tuple[Consumed, ...] = ()
    """What earlier data stages took of it."""

    rows: int | None = None
    """The rows that it gives in this stage, once the stage has opened it."""

    # A streamed block also says where it starts, how long it is, and what it must hold when it is read again.
    cursor: Cursor | None = None
    records: int = 0
    crc: int | None = None
    rules: int = 1
    """The `CONVERSATION_RULES` under which `crc` was taken."""

    counts: Counts = field(default_factory=Counts)


@dataclass(frozen=True)
class FeedState:
    """What one source has left to give one lane: the begun blocks, the queued passes, and then whole epochs.

    A streamed source first reads on behind the last begun block.
    """

    begun: tuple[BlockState, ...] = ()
    queued: tuple[Cursor, ...] = ()
    next_epoch: int = 0
    first_turn: int = 0
    """The source's rows in this stage that came before the begun blocks."""

    counts: Counts = field(default_factory=Counts)
    """What became of the records that came before the begun blocks."""

    @cached_property
    def stored(self) -> dict[str, Any]:
        """A cursor lists many files, and stays the same for many steps."""
        return _FEED.dump_python(self, mode="json", exclude_defaults=True)


@dataclass(frozen=True)
class LaneState:
    lane: int
    feeds: tuple[FeedState | None, ...]
    """One for each source. A source in global order belongs to no lane, and has None."""

    row: int = 0
    """The rows of this lane that have been consumed. A lane that is behind the run catches up."""

    turns: tuple[int, ...] = ()
    due: tuple[tuple[float, int], ...] = ()
    pending: tuple[tuple[int, int], ...] = ()
    """The mixer's state: each source's next turn, when it is due, and the turns picked for the next rows."""

    @cached_property
    def stored(self) -> dict[str, Any]:
        fields = _LANE.dump_python(self, mode="json", exclude={"feeds"}, exclude_defaults=True)
        return fields | {"feeds": [feed and feed.stored for feed in self.feeds]}


@dataclass(frozen=True)
class SourceState:
    config: SourceConfig
    identity: SourceIdentity
    folder: str
    """Where the identity's files were found."""

    commit: str | None
    joined: tuple[int, ...]
    order: Order
    share: float
    layout: Layout
    feeds: tuple[FeedState, ...] = ()
    """In global order, where the source stood when the stage began. A parked streamed source has one a lane."""

    tokens: int = 0
    """About how many of its tokens earlier stages consumed."""

    index_check: int | None = None
    token_sum: int | None = None
    """In global order, these two must come out the same whenever the source is tokenized again."""

    rules: int = 1
    """The `CONVERSATION_RULES` under which those two were taken."""

    reads_weights: bool = False
    """False if an earlier release began the source, which then goes on without its records' loss weights."""

    deal: Deal = Deal()
    """In stream order, what its files are dealt to the lanes by."""

    def __post_init__(self) -> None:
        dataset, path = self.config.location[:2]  # These hold no credentials.
        if (dataset, path) != (self.config.dataset, self.config.dataset_path):
            object.__setattr__(self, "config", replace(self.config, dataset=str(dataset), dataset_path=path))

    @property
    def paths(self) -> list[str]:
        return [self.folder + name for name in self.identity.names]


@dataclass(frozen=True)
class Stage:
    """Everything that decides the rows of one data stage."""

    number: int
    seq_len: int
    epochs: int | None
    repeat: int
    packing: PackingConfig
    """If a source is streamed, its `lanes` is set."""

    sources: tuple[SourceState, ...]
    parked: tuple[SourceState, ...] = ()
    """Sources that have left the mix. Each keeps its place, in case it comes back."""

    version: int = 3
    """The state version under which it began. A state names rows by number, so a stage keeps that one's rules."""

    @property
    def known_sources(self) -> tuple[SourceState, ...]:
        return self.sources + self.parked

    @cached_property
    def lanes(self) -> int:
        """0 if no source is streamed."""
        is_streamed = any(source.order == "stream" for source in self.sources)
        return (self.packing.lanes or 1) if is_streamed else 0

    @property
    def has_small_lanes(self) -> bool:
        return self.version > 3 and self.lanes > MANY_LANES

    @property
    def seed(self) -> int:
        """The seed of the shuffle, which is another in each repeat. The documents follow `packing.seed` alone."""
        return self.packing.seed + self.repeat * 0x9E3779B97F4A7C15

    @cached_property
    def stored(self) -> dict[str, Any]:
        return _STAGE.dump_python(self, mode="json")


@dataclass(frozen=True)
class LoaderState:
    stage: Stage
    row: int = 0
    """The rows of this stage that all ranks together have consumed."""

    lanes: Mapping[int, LaneState] = field(default_factory=dict)
    ended: bool = False
    """Whether an iteration has reached the end of finite data."""

    def lane(self, number: int) -> LaneState:
        if number not in self.lanes:
            raise missing_lane(number)
        return self.lanes[number]

    def consumed_tokens(self, source: SourceState) -> int:
        """An estimate for messages, which takes all rows to be full."""
        return source.tokens + round(self.row * self.stage.seq_len * source.share)

    def to_dict(self) -> dict[str, Any]:
        """A distributed checkpoint restores only the keys that its template has, and looks for keys inside
        dicts and lists. So the four keys never change, and tuples keep their content in one piece."""
        return {
            "version": VERSION,
            "fingerprint": (self.stage.stored | {"ended": self.ended},),
            "row": self.row,
            "lanes": tuple(self.lanes[lane].stored for lane in sorted(self.lanes)),
        }

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> "LoaderState":
        if stored.get("version", VERSION) not in VERSIONS_READ_AS_THEY_ARE:
            raise UserError(
                f"The loader state has format version {stored['version']}; this release reads up to {VERSION}."
            )
        try:
            [stage] = stored["fingerprint"]
            # Earlier releases shared no prefixes.
            stage = stage | {"packing": {"share_prefixes": "off"} | stage["packing"]}
            lanes = {lane.lane: lane for lane in map(_LANE.validate_python, stored["lanes"])}
            return cls(_STAGE.validate_python(stage), stored["row"], lanes, stage["ended"])
        except (KeyError, TypeError, ValueError) as error:
            raise incomplete(stored) from error


_STAGE = TypeAdapter(Stage)
_LANE = TypeAdapter(LaneState)
_FEED = TypeAdapter(FeedState)


def with_lanes(stored: Mapping[str, Any], parts: Iterable[Iterable[Mapping[str, Any]]]) -> dict[str, Any]:
    """A stored state with the `lanes` of several states. Of a lane that several have, the furthest counts."""
    lanes = [lane for part in parts for lane in part]
    lanes.sort(key=lambda lane: (lane["lane"], lane.get("row", 0)))
    return {**stored, "lanes": tuple({lane["lane"]: lane for lane in lanes}.values())}


def missing_lane(lane: int) -> UserError:
    return UserError(f"The loader state lacks lane {lane}. Join all ranks' states with merge_states.")


def incomplete(stored: Mapping[str, Any]) -> UserError:
    return UserError(f"This is not a complete loader state; its keys are {list(stored)}.")


def note_other_tokens(notes: SourceWarnings) -> None:
    notes.warn(
        "migration",
        "Some records give other tokens than in the release that saved the loader state. The data goes on from "
        "the same position, so documents of this epoch may come again or wait for the next one.",
    )


def data_changed(name: str) -> UserError:
    return UserError(
        f"{name} no longer gives the documents that it gave when the loader state was saved: the data, or the "
        f"code that reads it, has changed. Restore it, or {START_AFRESH}."
    )
