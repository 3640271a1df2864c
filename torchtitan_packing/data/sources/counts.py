"""What became of a source's records."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, fields
from operator import add, attrgetter, sub


@dataclass(slots=True)
class Counts:
    documents: int = 0
    """Documents that went on to be packed."""

    tokens: int = 0
    """Their input tokens."""

    empty: int = 0
    """Records skipped because they are empty or have no target."""

    broken: int = 0
    """Records skipped because they cannot be read."""

    split: int = 0
    """Documents longer than a row that were split."""

    truncated: int = 0
    dropped: int = 0
    lost_tokens: int = 0
    """Input tokens lost to `truncate` and `drop`."""

    def __add__(self, other: "Counts") -> "Counts":
        return Counts(*map(add, as_numbers(self), as_numbers(other)))

    def __sub__(self, other: "Counts") -> "Counts":
        return Counts(*map(sub, as_numbers(self), as_numbers(other)))


as_numbers = attrgetter(*(field.name for field in fields(Counts)))  # without the deep copies of `astuple`


def total_counts(ranks: Iterable[Mapping[int, Sequence[Counts]]]) -> list[Counts]:
    """Each source's counts over all lanes. Of the ranks that share a lane, the one furthest on counts."""
    lanes: dict[int, Sequence[Counts]] = {}
    for rank in ranks:
        for lane, counts in rank.items():
            if lane not in lanes or as_numbers(_sum(counts)) > as_numbers(_sum(lanes[lane])):
                lanes[lane] = counts
    return [_sum(source) for source in zip(*lanes.values())]


def _sum(counts: Iterable[Counts]) -> Counts:
    return Counts(*map(sum, zip(*map(as_numbers, counts))))
