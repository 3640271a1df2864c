"""Runs drawn at random, each beside a lone rank that never stops and a count of every target."""

import os
from collections import Counter
from itertools import count

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from tests.data.streams import (
    dataset,
    documents,
    rows,
    segments,
    targets,
    through_json,
    unbatched,
    write_files,
    write_ids,
)
from torchtitan_packing import SourceConfig, merge_states
from torchtitan_packing.data.loader import StepLoader
from torchtitan_packing.data.order import start
from torchtitan_packing.data.sources.records import total_counts

BATCH = 6
SETTINGS = ("seq_len", "strategy", "overflow", "window_rows", "group_rows", "seed", "max_documents")
LENGTHS = st.lists(st.sampled_from([0, 1, 2, 3, 4, 5, 8, 9, 16, 30]), min_size=3, max_size=30)
SOURCES = st.lists(st.tuples(LENGTHS, st.integers(1, 4)), min_size=1, max_size=3)
STAGE = st.fixed_dictionaries(
    {
        "seq_len": st.sampled_from([2, 4, 8, 12]),
        "strategy": st.sampled_from(["bfd", "wrapped", "none"]),
        "overflow": st.sampled_from(["split", "split", "truncate", "drop"]),
        "window_rows": st.sampled_from([1, 2, 5, 12]),
        "weights": st.tuples(*[st.sampled_from([1, 3, 0.01])] * 3),
        "legs": st.lists(st.sampled_from([1, 2, 3]), max_size=2),  # the ranks that take each step
        "new_file": st.booleans(),
        "group_rows": st.sampled_from([0, 0, 2]),
        "seed": st.integers(0, 1),
        "max_documents": st.sampled_from([0, 0, 2]),
        "leaves_out_first": st.sampled_from([False, False, True]),
    }
)
RUN = st.fixed_dictionaries(
    {
        "lanes": st.sampled_from([1, 2, 3, 4, 8]),
        "epochs": st.sampled_from([1, 1, 2]),
        "shuffle": st.booleans(),
        "shuffle_files": st.sampled_from([1, 2, 4]),
        "order": st.sampled_from(["stream", "global", "auto", "auto"]),
    }
)


def steps(ranks, state, most, **options):
    """The global batches of that many ranks, their state and their counts. It stops at the end of the data."""
    loaders = [StepLoader(dataset("", rank=r, ranks=ranks, **options), BATCH // ranks) for r in range(ranks)]
    for loader in loaders if state else ():
        loader.load_state_dict(through_json(state))
    batches = []
    for _ in range(most) if most is not None else count():
        drawn = [next(loader) for loader in loaders]
        batches.append([row for step in drawn for row in unbatched(step.batches[0])])
        if not any(step.has_data for step in drawn):
            break
    for loader in loaders:
        loader.close()
    state = merge_states(loader.state_dict() for loader in loaders)
    return batches, state, total_counts(loader.counts() for loader in loaders)


def kept(length, stage):
    if length <= stage["seq_len"] or stage["overflow"] == "split":
        return length
    return stage["seq_len"] if stage["overflow"] == "truncate" else 0


@pytest.fixture(autouse=True, scope="module")
def no_source_is_small():
    """So `auto` streams the sources that have enough files, and a mix has both orders."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(start, "SMALL_SOURCE_BYTES", 0)
        yield


@settings(
    max_examples=int(os.environ.get("EXAMPLES", 60)), phases=[Phase.generate]
)  # shrinking would take minutes
@given(sources=SOURCES, stages=st.lists(STAGE, min_size=1, max_size=3), run=RUN, last=st.sampled_from([1, 2]))
def test_the_same_batches_at_any_world_size_and_every_target_once(
    tmp_path_factory, sources, stages, run, last
):
    root, docs = tmp_path_factory.mktemp("run"), []
    for number, (lengths, files) in enumerate(sources, 1):
        docs += (own := documents(lengths, 10_000 * number))
        write_files(root / str(number), own, files)

    state, lone_state, seen = None, None, []
    for number, stage in enumerate(stages, 1):
        if stage["new_file"] and run["epochs"] == 1:
            docs += (new := documents([3, 9, 1, 4], 100_000 * number))
            write_ids(root / "1" / f"more-{number}.jsonl", new)
        mix = [
            SourceConfig(dataset=str(root / str(i + 1)), weight=stage["weights"][i])
            for i in range(len(sources))
        ]
        options = run | {key: stage[key] for key in SETTINGS}
        is_parked = stage["leaves_out_first"] and len(mix) > 1 and number < len(stages)
        options |= {"mix": mix[is_parked:], "stage": number}
        batches, (_, state, _) = [], steps(1, state, 0, **options)
        for ranks, most in [(ranks, 1) for ranks in stage["legs"]] + [(last, None)] * (number == len(stages)):
            drawn, state, counts = steps(ranks, state, most, **options)
            batches += drawn

        lone = dataset("", **options)
        if lone_state:
            lone.load_state_dict(lone_state)
        expected = rows(lone, BATCH * len(batches))
        lone_state = lone.state_dict()
        for at, batch in enumerate(batches):
            assert sorted(segments(batch)) == sorted(segments(expected[BATCH * at : BATCH * (at + 1)]))
        for inputs, labels in segments(expected):  # ids count up inside a document only
            assert (
                inputs == list(range(inputs[0], inputs[0] + len(inputs))) == [label - 1 for label in labels]
            )
        assert all(len(segments([row])) <= (stage["max_documents"] or 99) for row in expected)
        seen.append(Counter(targets(expected)))

    total = sum(seen, Counter())
    if len(stages) == 1 and run["epochs"] == 1:
        assert sum(source.tokens for source in counts) == total.total()
    for _, *ids in docs:
        limits = [kept(len(ids), stage) for stage in stages]
        assert all(total[token] <= run["epochs"] for token in ids)
        assert all(total[token] == run["epochs"] for token in ids[: min(limits)])
        assert not any(drawn[token] for drawn, limit in zip(seen, limits) for token in ids[limit:])
        first = next((at for at, drawn in enumerate(seen) if any(drawn[token] for token in ids)), None)
        if run["epochs"] == 1 and first is not None:  # the stages before the one that began it do not count
            assert all(total[token] == 1 for token in ids[: min(limits[first:])])
        elif first is None:
            assert 0 in limits
