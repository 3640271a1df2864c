"""Where the versions of the stream differ. What a released version does never changes."""

from dataclasses import dataclass

from torchtitan_packing.data.packing.recipe import Recipe


@dataclass(frozen=True)
class Rules:
    window_seq_len: int | None = None
    """A window holds no more tokens than `packing.window_rows` rows of this length."""

    mix_by_tokens_owed: bool = False
    """The source that is owed most tokens gives the next piece, not the one that is behind by most time."""

    lanes_take_turns: bool = False
    """Each epoch gives a lane other records of the shared files, and more of them if it found none."""

    stages_read_again: bool = False
    """A new stage applies its own rules to what was read and not drawn, and takes in newer files."""

    check_covers_records: bool = False
    """A window's checksum covers the places of its pieces, beside their lengths."""


_VERSIONS = {
    1: Rules(),
    2: Rules(
        window_seq_len=8192,
        mix_by_tokens_owed=True,
        lanes_take_turns=True,
        stages_read_again=True,
        check_covers_records=True,
    ),
}


def rules(recipe: Recipe) -> Rules:
    return _VERSIONS[recipe.version]
