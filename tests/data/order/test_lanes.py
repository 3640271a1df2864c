"""How many lanes a stream gets, which of them a rank reads, and what one rank's state is worth."""

import gzip
import json
import random
from collections import Counter
from contextlib import closing

import pytest
from torchdata.stateful_dataloader import StatefulDataLoader

from tests.data.streams import (
    all_targets,
    dataset,
    documents,
    interleaved,
    rows,
    streamed,
    targets,
    through_json,
    unbatched,
    write_files,
    write_ids,
)
from torchtitan_packing import SourceConfig, merge_states, register_dataset
from torchtitan_packing.data.loader import StepLoader
from torchtitan_packing.errors import UserError

DOCS = documents([1 + n * n % 11 for n in range(640)])


@pytest.fixture(scope="module")
def web(tmp_path_factory):
    """Over 1 GiB in 128 files, which are all the same one."""
    root = tmp_path_factory.mktemp("web")
    (root / "one").write_text((json.dumps({"text": "some words " * 45}) + "\n") * 17_000)
    (root / "files").mkdir()
    for number in range(128):
        (root / f"files/{number}.jsonl").symlink_to(root / "one")
    return root / "files"


@pytest.fixture
def small_lanes(monkeypatch):
    """A few records are then worth a lane."""
    monkeypatch.setattr("torchtitan_packing.data.order.lanes.LEAST_LANE_SIZE", 200)


@pytest.fixture
def folder(tmp_path, small_lanes):
    return write_files(tmp_path / "data", DOCS, 8)


def lanes(data):
    return len(data.state_dict()["lanes"])


def step_rows(loader):
    return [row for batch in next(loader).batches for row in unbatched(batch)]


@pytest.mark.parametrize(
    ("ranks", "own_rows", "global_rows", "most"),
    [(64, 4, 256, 1.2), (24, 8, 192, 1.6), (48, 4, 192, 2.0), (7, 4, 28, 1.7), (7, 10, 64, 1.4)],
)
def test_a_rank_tokenizes_about_its_share_with_default_settings(web, ranks, own_rows, global_rows, most):
    data = dataset(web, 512, ranks // 2, ranks, True, window_rows=4)
    with closing(StepLoader(data, own_rows, global_rows=global_rows)) as loader:
        given = sum(next(loader).tokens for _ in range(64))
    assert sum(source.tokens for lane in loader.counts().values() for source in lane) < most * given


@pytest.mark.parametrize("infinite", [True, False])
def test_so_does_a_rank_of_the_dataset(web, infinite):
    data = dataset(web, 512, 0, 64, infinite, window_rows=4)
    given = len(targets(rows(data, 40)))
    assert data.counts()[0].tokens < 1.2 * given


def test_lanes_follow_from_the_size_and_the_files(web, tmp_path):
    assert [lanes(dataset(web, 512, 0, ranks)) for ranks in (1, 7, 1024)] == [128] * 3
    assert lanes(dataset(web, lanes=3)) == 3
    assert lanes(streamed(write_files(tmp_path, DOCS, 64))) == 1


def test_files_that_are_costly_to_split_get_few_lanes(tmp_path, small_lanes):
    plain = write_ids(tmp_path / "a.jsonl", DOCS)
    (packed := tmp_path / "a.jsonl.gz").write_bytes(gzip.compress(plain.read_bytes()))
    register_dataset("lanes_iterable", loader=lambda path: ({"input_ids": ids} for ids in DOCS))
    assert [lanes(streamed(source)) for source in (plain, packed, "lanes_iterable")] == [4, 1, 1]


def test_a_light_small_stream_does_not_hold_a_mix_back_and_many_sources_do(web, tmp_path):
    small = SourceConfig(dataset=str(write_ids(tmp_path / "a.jsonl", DOCS)))
    assert lanes(streamed("", mix=[SourceConfig(dataset=str(web), weight=99), small])) == 64
    assert lanes(streamed("", mix=[SourceConfig(dataset=str(web))] * 32)) == 16


def test_a_run_keeps_its_lanes_through_resumes_epochs_and_stages(folder, tmp_path):
    first = streamed(folder, lanes=3)
    seen = rows(first, 10)
    resumed = streamed(folder, state=through_json(first.state_dict()))
    assert rows(resumed, 10) == (more := rows(first, 10))
    other = streamed(
        write_ids(tmp_path / "b.jsonl", documents([3], 90_000)), stage=2, state=first.state_dict()
    )
    back = streamed(folder, stage=3, state=other.state_dict())
    assert sorted(targets(seen + more + rows(back))) == all_targets(DOCS)
    resumed.set_epoch(1)
    assert lanes(resumed) == lanes(back) == 3 < lanes(streamed(folder))
    with pytest.raises(UserError, match="packing.lanes was 32 and is 3"):
        streamed(folder, lanes=3, state=streamed(folder).state_dict())


def test_a_stream_that_joins_a_global_run_gets_its_own_lanes(web, tmp_path):
    small = SourceConfig(dataset=str(write_ids(tmp_path / "a.jsonl", DOCS)))
    first = dataset("", mix=[small], lanes=1)
    rows(first, 3)
    assert (
        lanes(dataset("", mix=[small, SourceConfig(dataset=str(web))], stage=2, state=first.state_dict()))
        == 128
    )


@pytest.mark.parametrize(("ranks", "own_rows"), [(3, 4), (4, 3), (5, 3), (7, 2), (16, 1)])
def test_steps_that_the_lanes_do_not_divide_are_the_same_on_any_ranks(folder, ranks, own_rows):
    options = {"infinite": True, "window_rows": 2}
    expected = rows(streamed(folder, **options), 12 * 8)
    state = None
    for first in (0, 4):
        loaders = [
            StepLoader(streamed(folder, 8, rank, ranks, state=state, **options), own_rows, global_rows=12)
            for rank in range(ranks)
        ]
        for step in range(first, first + 4):
            drawn = [row for loader in loaders for row in step_rows(loader)]
            assert sorted(targets(drawn)) == sorted(targets(expected[12 * step : 12 * step + 12]))
        for loader in loaders:
            loader.close()
        # Each lane has one rank that answers for it, and on that rank it is never behind.
        spoken = [lane for loader in loaders for lane in loader.own_part(loader.state_dict())]
        assert sorted(lane["lane"] for lane in spoken) == list(range(32))
        assert sum(lane.get("row", 0) for lane in spoken) == 12 * (first + 4)
        state = through_json(merge_states(loader.state_dict() for loader in loaders))


@pytest.mark.parametrize("ranks", [1, 3, 4])
def test_one_ranks_state_gives_the_right_rows_anywhere(folder, ranks, caplog):
    options = {"infinite": True, "window_rows": 1}
    expected = rows(streamed(folder, **options), 800 + 48)
    first = streamed(folder, 8, 1, 4, **options)
    rows(first, 200)
    state = through_json(first.state_dict())
    resumed = [streamed(folder, 8, rank, ranks, state=state, **options) for rank in range(ranks)]
    assert interleaved(rows(data, 48 // ranks) for data in resumed) == expected[800:]
    assert "merge_states" in caplog.text


def test_one_ranks_state_loses_no_target_at_a_new_stage(folder):
    ranks = [streamed(folder, 8, rank, 4, window_rows=2) for rank in range(4)]
    seen = interleaved(rows(data, 30) for data in ranks)
    seen += rows(streamed(folder, 16, stage=2, state=through_json(ranks[2].state_dict())))
    assert sorted(targets(seen)) == all_targets(DOCS)


def test_a_workers_state_resumes_on_another_rank(folder):
    def loader(rank):
        return StatefulDataLoader(streamed(folder, 8, rank, 2, True, window_rows=2), 5, num_workers=1)

    first, second = loader(0), loader(1)
    batches = iter(first)
    next(batches)
    second.load_state_dict(first.state_dict())
    assert unbatched(next(iter(second))) == rows(streamed(folder, infinite=True, window_rows=2), 20)[11::2]


def test_ranks_end_together_with_every_target_and_read_ahead_for_that(folder, monkeypatch):
    monkeypatch.setattr("torchtitan_packing.data.dataset.MOST_TOKENS_UNSEEN", 64)
    read = Counter()
    options = {"window_rows": 1, "epochs": 3}
    per_rank = [rows(streamed(folder, 8, rank, 4, **options)) for rank in range(4)]
    assert sorted(targets(interleaved(per_rank))) == sorted(all_targets(DOCS) * 3)

    # A rank that left the other lanes for the end would keep all ranks waiting there.
    def processor(record):
        read[record["input_ids"][0]] += 1
        return record

    register_dataset("lanes_counted", path=str(folder), sample_processor=processor)
    rows(streamed("lanes_counted", 8, 0, 4, **options), len(per_rank[0]) // 2)
    assert len(read) == len(DOCS)


def test_many_lanes_still_give_steps_of_like_cost(tmp_path):
    path = write_ids(tmp_path / "a.jsonl", [[5] * n for n in random.Random(0).choices(range(2, 65), k=1024)])
    found = rows(streamed(path, 64, infinite=True, strategy="none", lanes=16, group_rows=16), 1024)
    costs = [sum(n * n for n in seq_lens) for _, _, seq_lens in found]
    steps = [costs[at : at + 16] for at in range(0, 1024, 16)]
    assert sum(map(max, steps)) * 16 < 1.1 * sum(costs)
