"""What an unset `packing.share_prefixes` becomes, and how much room an unset row length leaves for trees.

Both follow from trials, in which a sample of the data is laid out in rows. On a GPU, `fit.py` leaves out those
that would not fit the card. `inspect` knows no card before the run's first start, and so keeps them all.
"""

from collections.abc import Callable, Sequence

from torchtitan_packing.config.sections import JobConfig
from torchtitan_packing.data.packing.settings import SharePrefixes
from torchtitan_packing.training.plan.forecast import DataFacts, TreeTrial
from torchtitan_packing.training.plan.kept import SHARE_PREFIXES, Unset

_WORTH_A_CHANGE = 0.9
"""Trees, and longer rows for them, must each save a tenth."""

_NEARLY_THE_LEAST = 1.05


def why_no_trees(config: JobConfig, of_model: Callable[[], str | None]) -> str | None:
    return config.packing.why_no_trees() or of_model()


def choose_sharing(
    unset: Unset, facts: DataFacts, of_model: Callable[[], str | None], merges_exactly: Callable[[], bool]
) -> None:
    """A value that the user has set is recorded too, so that a resume need not repeat it."""
    kept = unset.kept
    value: SharePrefixes | None
    if SHARE_PREFIXES in unset.config.given:
        value = unset.config.packing.share_prefixes
    elif SHARE_PREFIXES in kept.values:
        value = kept.values[SHARE_PREFIXES]
    elif kept.has_begun:
        value = facts.saved_sharing
    elif not merges_exactly():
        value = "off"
    elif facts.tree_trials and best_trial(facts.tree_trials).tokens <= _WORTH_A_CHANGE:
        value = "tree"
    else:
        value = "merge"
    if value == "tree" and why_no_trees(unset.config, of_model):
        # `checks` refuses this if the user asked for trees, or in the middle of a data stage.
        value = "merge"
    unset.record(SHARE_PREFIXES, value)


def best_trial(trials: Sequence[TreeTrial]) -> TreeTrial:
    """A tree that is cut repeats its trunk, so longer rows can save much. They also need more memory."""
    shortest, *longer = trials
    better = [
        trial
        for trial in longer
        if trial.tokens <= _WORTH_A_CHANGE * shortest.tokens
        and trial.padded <= _WORTH_A_CHANGE * shortest.padded
    ]
    if not better:
        return shortest
    least = min(trial.padded for trial in better)
    return next(trial for trial in better if trial.padded <= _NEARLY_THE_LEAST * least)
