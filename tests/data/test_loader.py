import random
import time
from contextlib import closing

import pytest

from tests.data.streams import (
    documents,
    rows,
    streamed,
    targets,
    unbatched,
    write_files,
    write_ids,
    write_jsonl,
)
from torchtitan_packing import SourceConfig, UserError, merge_states
from torchtitan_packing.data.loader import StepLoader
from torchtitan_packing.data.sources import reading
from torchtitan_packing.data.sources.records import total_counts


@pytest.fixture
def folder(tmp_path):
    rng = random.Random(0)
    return write_files(tmp_path, documents([int(rng.lognormvariate(2, 1)) + 1 for _ in range(500)]), 4)


def loaders(folder, ranks, batch, passes=1, state=None, **settings):
    made = [
        StepLoader(streamed(folder, 32, r, ranks, window_rows=8, **settings), batch, passes)
        for r in range(ranks)
    ]
    for loader in made if state else ():
        loader.load_state_dict(state)
    return made


def step_rows(step):
    return [row for batch in step.batches for row in unbatched(batch)]


@pytest.mark.parametrize("lanes", [1, 2, 4, 6])
@pytest.mark.parametrize("balance", [True, False])
def test_global_batches_are_the_same_at_any_shape(folder, lanes, balance):
    expected = rows(streamed(folder, 32, window_rows=8, lanes=lanes, infinite=True), 12 * 10)
    state = None
    for leg, shape in enumerate([(2, 3, 2), (1, 12, 1), (3, 2, 2), (4, 1, 3), (6, 2, 1)]):
        ranks = loaders(folder, *shape, state, lanes=lanes, balance=balance, infinite=True)
        for step in (2 * leg, 2 * leg + 1):
            seen = [row for loader in ranks for row in step_rows(next(loader))]
            assert sorted(seen) == sorted(expected[12 * step : 12 * step + 12])
        state = merge_states([loader.state_dict() for loader in ranks])


def test_a_changed_batch_size_goes_on_at_the_next_row(folder):
    expected = rows(streamed(folder, 32, window_rows=8, lanes=2), 10)
    [first] = loaders(folder, 1, 2, lanes=2)
    next(first)
    seen = [
        row for rank in loaders(folder, 4, 2, 1, first.state_dict(), lanes=2) for row in step_rows(next(rank))
    ]
    assert sorted(seen) == sorted(expected[2:])


def test_balance_evens_the_work(folder):
    def slowest(balance):
        ranks = loaders(folder, 4, 4, balance=balance)
        costs = [[sum(n * n for row in step_rows(next(r)) for n in row[2]) for r in ranks] for _ in range(10)]
        return sum(map(max, costs))

    assert slowest(True) < 0.92 * slowest(False)


def test_the_state_is_that_of_the_last_step_taken(folder):
    [loader] = loaders(folder, 1, 8)
    next(loader)
    time.sleep(0.1)  # lets the threads get ahead
    [other] = loaders(folder, 1, 8, 1, loader.state_dict())
    assert other.state_dict() == loader.state_dict()
    assert step_rows(next(other)) == step_rows(next(loader))


def test_finite_data_ends_in_empty_steps_and_the_figures_add_up(folder):
    ranks, total = loaders(folder, 2, 5, lanes=2), 0
    while steps := [step for step in map(next, ranks) if step.filled_rows]:
        for step in steps:
            assert step.targets == step.tokens == sum(step.source_tokens) == len(targets(step_rows(step)))
            total += step.targets
    [counts] = total_counts([loader.counts() for loader in ranks] * 2)
    assert (counts.documents, counts.tokens) == (500, total)
    assert total == len(targets(rows(streamed(folder, 32))))


def test_refusals(folder):
    with pytest.raises(UserError, match="lacks lane 1"):
        loaders(folder, 1, 2, 1, loaders(folder, 2, 1, lanes=2)[0].state_dict(), lanes=2)


def test_an_error_comes_again_and_is_never_taken_for_the_end(tmp_path, monkeypatch):
    path = write_jsonl(tmp_path / "a.jsonl", [{"input_ids": [1] * 33}] * 8 + [{"text": 5}])
    monkeypatch.setattr(reading, "_BATCH_RECORDS", 8)
    [loader], data = loaders(path, 1, 8), streamed(path, 32, window_rows=8)
    assert next(loader).filled_rows == len(rows(data, 8)) == 8
    for _ in range(2):
        with pytest.raises(UserError, match="line 9"):
            next(loader)
        with pytest.raises(UserError, match="line 9"):
            rows(data)


def test_a_step_names_its_epoch(tmp_path):
    [loader] = loaders(write_jsonl(tmp_path / "a.jsonl", [{"input_ids": [1] * 33}] * 2), 1, 2, epochs=2)
    assert [next(loader).source_epochs for _ in range(3)] == [[1], [2], [0]]


def test_a_step_of_a_mix_names_each_tokens_source(tmp_path):
    paths = [write_ids(tmp_path / f"{n}.jsonl", documents([3, 2, 6, 1], 1000 * n + 10)) for n in range(3)]
    mix = [SourceConfig(dataset=str(path)) for path in paths]
    with closing(StepLoader(streamed("", mix=mix), 4, 2)) as loader:
        step = next(loader)
    assert step.tokens == 36
    for (inputs, _), sources in zip(step.batches, step.token_sources, strict=True):
        assert (sources == inputs["input"] // 1000)[inputs["input"] > 0].all()
    with closing(StepLoader(streamed(paths[1]), 3)) as loader:
        assert next(loader).token_sources is None
