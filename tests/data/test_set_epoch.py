import pytest
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

from tests.data.streams import all_targets, dataset, documents, rows, targets, through_json, write_ids
from torchtitan_packing import UserError

DOCS = documents([3, 9, 5, 1, 8] * 8)


@pytest.fixture(params=["stream", "global"])
def make(request, tmp_path):
    path = write_ids(tmp_path / "a.jsonl", DOCS)
    return lambda: dataset(path, order=request.param)


def passes(data, epochs, loader=None):
    found = []
    for epoch in epochs:
        data.set_epoch(epoch)
        found.append(rows(data if loader is None else loader))
    return found


def test_each_epoch_has_every_target_in_its_own_order(make):
    first, second, third, again = passes(make(), [0, 1, 2, 1])
    assert first == rows(make()) and second == again and first != second != third != first
    assert sorted(targets(second)) == all_targets(DOCS)
    with pytest.raises(UserError, match="count from 0"):
        make().set_epoch(-1)


def test_a_later_epoch_resumes_exactly(make):
    _, second, third = passes(make(), range(3))
    data = make()
    data.set_epoch(1)
    assert rows(data, 7) == second[:7]
    state, resumed = through_json(data.state_dict()), make()
    resumed.load_state_dict(state)
    assert passes(resumed, range(resumed.epoch, 3)) == [second[7:], third]
    resumed.load_state_dict(state)  # back, with no set_epoch
    assert rows(resumed) == second[7:]


@pytest.mark.parametrize("drawn", [7, None])
def test_a_loader_that_loads_the_state_after_set_epoch(make, drawn):
    _, second, third = passes(make(), range(3))
    loader = StatefulDataLoader(data := make(), batch_size=None)
    data.set_epoch(1)
    rows(loader, drawn)
    resumed = StatefulDataLoader(other := make(), batch_size=None)
    resumed.load_state_dict(loader.state_dict())
    assert passes(other, [1, 2] if drawn else [2], resumed) == ([second[7:], third] if drawn else [third])


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_persistent_worker_hears_of_the_epoch(make):
    loader = DataLoader(data := make(), batch_size=None, num_workers=1, persistent_workers=True)
    assert passes(data, range(2), loader) == passes(make(), range(2))


@pytest.mark.parametrize("context", ["fork", "spawn"])
def test_a_dataset_that_a_worker_reads_gives_no_stale_state(tmp_path, context):
    data = dataset(write_ids(tmp_path / "a.jsonl", DOCS))
    start = data.state_dict()
    next(iter(DataLoader(data, num_workers=1, multiprocessing_context=context)))
    with pytest.raises(UserError, match="StatefulDataLoader"):
        data.state_dict()
    data.load_state_dict(start)
    assert data.state_dict() == start
