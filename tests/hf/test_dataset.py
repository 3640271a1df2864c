from itertools import accumulate, pairwise

import datasets
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from torchtitan_packing.errors import UserError
from torchtitan_packing.hf import dataset as module
from torchtitan_packing.hf import pack_dataset


def numbered(lengths, **columns):
    """Documents whose tokens count up through the dataset, with labels that are their negatives."""
    ids = [list(range(end - n + 1, end + 1)) for n, end in zip(lengths, accumulate(lengths))]
    return datasets.Dataset.from_dict({"input_ids": ids, "labels": [[-t for t in d] for d in ids], **columns})


def pieces(packed, column="input_ids"):
    return [
        row[column][end - n : end]
        for row in packed
        for n, end in zip(row["seq_lengths"], accumulate(row["seq_lengths"]))
    ]


@settings(max_examples=120)
@given(
    lengths=st.lists(st.integers(0, 20), min_size=1, max_size=12).filter(any),
    strategy=st.sampled_from(["bfd", "wrapped", "none"]),
    repeat_ends=st.booleans(),
    block=st.sampled_from([1, 3, 100]),
)
def test_every_token_is_kept_once_and_columns_stay_aligned(lengths, strategy, repeat_ends, block):
    source = numbered(lengths)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(module, "_BLOCK_DOCUMENTS", block)
        packed = pack_dataset(source, 8, strategy, repeat_ends=repeat_ends, overlap=False)
    assert all(0 < len(row["input_ids"]) == sum(row["seq_lengths"]) <= 8 for row in packed)
    assert pieces(packed, "labels") == [[-t for t in piece] for piece in pieces(packed)]
    inner = slice(1, -1) if repeat_ends else slice(None)
    for document in filter(None, source["input_ids"]):
        own = sorted(piece for piece in pieces(packed) if piece[0] in document)
        assert sum((piece[inner] for piece in own), []) == document[inner]
        assert not repeat_ends or {(p[0], p[-1]) for p in own} == {(document[0], document[-1])}
        assert len(own) == 1 or len(document) > 8 or strategy == "wrapped"


@settings(max_examples=40)
@given(
    lengths=st.lists(st.integers(0, 20), min_size=1, max_size=12).filter(any),
    strategy=st.sampled_from(["bfd", "wrapped", "none"]),
    block=st.sampled_from([1, 3, 100]),
)
def test_with_overlap_every_target_is_kept_once(lengths, strategy, block):
    source = numbered(lengths)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(module, "_BLOCK_DOCUMENTS", block)
        packed = pack_dataset(source, 8, strategy, **({"overlap": True} if strategy == "wrapped" else {}))
    assert max(map(len, packed["input_ids"])) <= 8
    found = sorted(pair for piece in pieces(packed) for pair in pairwise(piece))
    assert found == [pair for document in source["input_ids"] for pair in pairwise(document)]


@pytest.mark.parametrize("strategy", ["bfd", "wrapped", "none"])
@pytest.mark.parametrize("seq_length", [3, 4, 5])
def test_a_truncated_document_keeps_its_last_token_inside_the_row(strategy, seq_length):
    source = numbered([9, 1, 9, 2, 9, 9])
    packed = pack_dataset(source, seq_length, strategy, "truncate", repeat_ends=True)
    assert max(map(len, packed["input_ids"])) <= seq_length
    assert {(p[0], p[-1]) for p in pieces(packed)} == {(d[0], d[-1]) for d in source["input_ids"]}
    kept = [token for d in source["input_ids"] for token in d[1:-1][: seq_length - 2]]
    assert sorted(token for piece in pieces(packed) for token in piece[1:-1]) == kept


@pytest.mark.parametrize("strategy", ["bfd", "wrapped"])
def test_masks_go_into_the_labels_and_a_null_one_masks_nothing(strategy, monkeypatch):
    monkeypatch.setattr(module, "_BLOCK_DOCUMENTS", 2)
    masks = {
        "completion_mask": [[0, 0, 1], None, [0, 1, 1]],
        "assistant_masks": [None, [False, True, True], [True, True, False]],
    }
    packed = pack_dataset(numbered([3] * 3, **masks).remove_columns("labels"), 4, strategy)
    assert sum(pieces(packed, "labels"), []) == [-100, -100, 3, -100, 5, 6, -100, 8, -100]


@pytest.mark.parametrize("block", [2, 100])
def test_wrapped_gives_the_rows_of_group_texts_and_the_remainder(block, monkeypatch):
    monkeypatch.setattr(module, "_BLOCK_DOCUMENTS", block)
    packed = pack_dataset(numbered([3, 7, 0, 1, 9, 2]), 4, "wrapped")
    tokens = list(range(1, 23))
    assert list(packed["input_ids"]) == [tokens[start : start + 4] for start in range(0, 22, 4)]
    assert list(packed["seq_lengths"]) == [[3, 1], [4], [2, 1, 1], [4], [4], [2]]


def test_bfd_keeps_documents_whole():
    assert list(pack_dataset(numbered([4] * 6), 9)["seq_lengths"]) == [[4, 4]] * 3


@pytest.mark.parametrize(
    ("overflow", "repeat_ends", "expected", "message"),
    [
        ("truncate", False, [[1, 2], [3, 4, 5, 6]], "loses 3 of 9 tokens, in 1 documents"),
        ("truncate", True, [[1, 2], [3, 4, 5, 9]], "loses 3 of 9 tokens"),
        ("drop", False, [[1, 2]], "loses 7 of 9 tokens"),
    ],
)
def test_lost_tokens_are_counted(overflow, repeat_ends, expected, message, caplog):
    assert pieces(pack_dataset(numbered([2, 7]), 4, overflow=overflow, repeat_ends=repeat_ends)) == expected
    assert message in caplog.text


def test_other_columns_are_left_out(caplog):
    caplog.set_level("INFO")
    packed = pack_dataset(
        numbered([2, 3], text=["a", "b"], tags=[[1], [2]], weights=[[0.5] * 2, [1.0] * 3]), 8
    )
    assert packed.column_names == ["input_ids", "labels", "weights", "seq_lengths"]
    assert packed[0]["weights"] == [0.5, 0.5, 1, 1, 1]
    assert "['text', 'tags']" in caplog.text


def test_views_formats_and_files_are_honoured(tmp_path):
    numbered([2, 3, 1, 2]).save_to_disk(tmp_path)
    view = datasets.load_from_disk(tmp_path).select([3, 1]).with_format("torch")
    for _ in range(2):  # the second comes from the cache
        packed = pack_dataset(datasets.DatasetDict(train=view), 8)["train"]
        assert torch.equal(packed[0]["input_ids"], torch.tensor([7, 8, 3, 4, 5]))
        assert torch.equal(packed[0]["seq_lengths"], torch.tensor([2, 3]))
    assert len(pack_dataset(view, 3)) == 2


@pytest.mark.parametrize("strategy", ["bfd", "wrapped"])
@pytest.mark.parametrize("source", [numbered([2]).select([]), numbered([0, 0]), numbered([9])])
def test_nothing_to_pack_gives_no_rows(source, strategy):
    packed = pack_dataset(source, 4, strategy, "drop")
    assert len(packed) == 0 and "seq_lengths" in packed.column_names


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        (numbered([2, 7]), {"overflow": "error"}, "Document 1 has 7 tokens"),
        (numbered([2]), {"strategy": "ffd"}, "strategy is 'ffd'"),
        (numbered([2]), {"overflow": "cut"}, "overflow is 'cut'"),
        (numbered([2]), {"seq_length": 0}, "seq_length is 0"),
        (numbered([2], seq_lengths=[[2]]), {}, "packed already"),
        (numbered([2], labels=[[1]]), {}, "2 input_ids but 1 labels"),
        (numbered([2], completion_mask=[[1]]), {}, "2 input_ids but 1 completion_mask"),
        (numbered([2], assistant_masks=[[0.5, 1.0]]), {}, "assistant_masks must be a list with a 0 or a 1"),
        (numbered([2], completion_mask=["01"]), {}, "completion_mask must be a list"),
        (numbered([2]), {"overlap": True, "repeat_ends": True}, "Unset one"),
        (numbered([2], attention_mask=[[1, 0]]), {}, "without padding"),
        (numbered([2]).remove_columns("input_ids"), {}, "Tokenize it first"),
        (numbered([2]).to_iterable_dataset(), {}, "not a IterableDataset"),
    ],
)
def test_refusals(source, options, message):
    with pytest.raises(UserError, match=message):
        pack_dataset(source, **{"seq_length": 4} | options)


def test_weights_are_packed_or_refused_and_never_left_out():
    for_tokens = pack_dataset(numbered([2, 3], loss_weights=[[1, 0.5], [2, 2, 2]]), 8)
    assert sorted(pieces(for_tokens, "loss_weights")) == [[1, 0.5], [2, 2, 2]]
    assert len(pack_dataset(numbered([2, 3], weight=[1, None]), 8)) == 1
    with pytest.raises(UserError, match="weight holds 0.5"):
        pack_dataset(numbered([2] * 1001, weight=[1.0] * 1000 + [0.5]), 8)
    with pytest.raises(UserError, match="weights holds 2"):
        pack_dataset(numbered([2, 3], weights=[1, 2]), 8)
    with pytest.raises(UserError, match="3 input_ids but 1 loss_weights"):
        pack_dataset(numbered([2, 3], loss_weights=[[1, 0.5], [2]]), 8)
