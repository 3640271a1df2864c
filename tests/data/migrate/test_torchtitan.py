import copy
import re
from itertools import islice

import pytest

from tests.data.streams import dataset, rows, targets, tokenizer, write_jsonl

titan = pytest.importorskip("torchtitan.hf_datasets.text_datasets")

TEXTS = [f"Barge {i} left" + " at dawn" * (i * 7 % 23) if i % 11 else "" for i in range(1, 61)]


@pytest.fixture
def folder(tmp_path):
    for file in range(3):
        write_jsonl(
            tmp_path / f"text/{file}.jsonl", [{"text": text} for text in TEXTS[20 * file : 20 * file + 20]]
        )
    return tmp_path / "text"


@pytest.fixture
def titan_state(folder, tmp_path, monkeypatch):
    """The state of torchtitan's own dataset after some rows, and the tokens that it would go on with."""
    import datasets

    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)

    def make(streaming, drawn, rank=0, ranks=1):
        def load(path):
            return datasets.load_dataset(
                path, split="train", streaming=streaming, cache_dir=str(tmp_path / "cache")
            )

        monkeypatch.setitem(
            titan.DATASETS, "mine", titan.DatasetConfig(str(folder), load, lambda r: r["text"])
        )
        theirs = titan.HuggingFaceTextDataset("mine", None, tokenizer(), 15, rank, ranks)
        stream = iter(theirs)
        list(islice(stream, drawn))
        state = copy.deepcopy(theirs.state_dict())
        rest = [t for inputs, labels in stream for t in [int(inputs["input"][0]), *labels.tolist()]]
        return state, rest + theirs.state_dict()["token_buffer"]

    return make


@pytest.mark.parametrize("streaming", [False, True])
@pytest.mark.parametrize("drawn", [0, 1, 9, 37, 38, 39, 40, 41, 90])
def test_one_unshuffled_rank_goes_on_exactly(folder, titan_state, streaming, drawn, caplog):
    state, rest = titan_state(streaming, drawn)
    bos, eos = tokenizer().bos_id, tokenizer().eos_id
    expected = [b for a, b in zip(rest, rest[1:]) if b != bos and (a, b) != (bos, eos)]
    for extra in ({}, {"position_buffer": list(range(len(state["token_buffer"])))}):
        data, again = (dataset(folder, 15, strategy="wrapped", shuffle=False) for _ in range(2))
        data.load_state_dict(state | extra)
        again.load_state_dict(data.state_dict())
        assert targets(rows(data)) == targets(rows(again)) == expected
    assert "passed over" not in caplog.text


@pytest.mark.parametrize("streaming", [False, True])
def test_two_ranks_are_told_where_the_data_goes_on(folder, titan_state, streaming, caplog):
    states = [titan_state(streaming, 9, rank, 2)[0] for rank in range(2)]
    data = dataset(folder, 99, strategy="none", shuffle=False)
    data.load_torchtitan_state(states)
    read = int(re.search(r"cannot be taken up exactly.* 0 files and (\d+) records", caplog.text)[1])
    assert 8 <= read <= 16
    assert tokenizer().decode(targets(rows(data, 1))) == next(filter(None, TEXTS[read:]))


@pytest.mark.parametrize(("ranks", "wanted"), [(2, "2 files and 6 records"), (3, "0 files and 18 records")])
def test_ranks_that_each_count_all_records_are_not_added_up(folder, ranks, wanted, caplog):
    """As under datasets 4.7. Two ranks take turns at three files' records, and three have a file each."""
    place = {"shard_idx": 2 if ranks == 2 else 0, "shard_example_idx": 6}
    state = {"token_buffer": [], "data": {"examples_iterable": place, "epoch": 0}}
    dataset(folder, 99, strategy="none", shuffle=False).load_torchtitan_state([state] * ranks)
    assert wanted in caplog.text


def test_a_buffer_that_is_not_from_the_data_is_reported(folder, caplog):
    data = dataset(folder, 99, strategy="none", shuffle=False)
    data.load_state_dict({"token_buffer": [5, 6, 7], "sample_idx": 4})
    assert tokenizer().decode(targets(rows(data, 1))) == TEXTS[4]
    assert "The 3 tokens in torchtitan's buffer" in caplog.text
