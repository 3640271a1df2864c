"""Data that is repaired, added to, tokenized or begun again between two starts of a run."""

import cProfile
import gzip
import pstats
import shutil

import pytest

from tests.data.order.test_resume import resumed, some_documents
from tests.data.streams import (
    all_targets,
    documents,
    interleaved,
    rows,
    segments,
    streamed,
    targets,
    tokenizer,
    write_files,
    write_ids,
    write_jsonl,
)
from torchtitan_packing import SourceConfig, UserError, merge_states
from torchtitan_packing.data.sources import reading
from torchtitan_packing.data.store.store import write_store


@pytest.mark.parametrize("stage", [1, 2])
@pytest.mark.parametrize("options", [{"shuffle": False}, {"lanes": 2}])
def test_a_file_that_was_cut_short_is_made_whole(tmp_path, monkeypatch, caplog, options, stage):
    monkeypatch.setattr(reading, "_BATCH_RECORDS", 5)
    docs, options = some_documents(800), options | {"window_rows": 4}
    for file in write_files(tmp_path, docs, 40).iterdir():
        if file.suffix == ".jsonl":
            file.with_suffix(".jsonl.gz").write_bytes(gzip.compress(file.read_bytes()))
            file.unlink()
    whole = (damaged := tmp_path / "part-33.jsonl.gz").read_bytes()
    damaged.write_bytes(whole[: len(whole) * 2 // 3])
    data, seen = streamed(tmp_path, **options), []
    with pytest.raises(UserError, match=r"part-33\.jsonl\.gz is damaged, cut short"):
        seen.extend(row for _ in docs for row in rows(data, 1))
    damaged.write_bytes(whole)
    later = resumed(data.state_dict(), tmp_path, stage=stage, **options)
    seen += rows(later, 3) + rows(resumed(later.state_dict(), tmp_path, stage=stage, **options))
    assert sorted(targets(seen)) == all_targets(docs)
    assert caplog.text.count("part-33.jsonl.gz changed before it was read to its end") == 1


@pytest.fixture
def begun(tmp_path):
    """18 files, of which the digest samples the even ones. The run stands in the third."""
    docs = documents([8] * 360, first=1000)
    data = streamed(write_files(tmp_path, docs, 18), shuffle=False, window_rows=4)
    return docs, rows(data, 50), data.state_dict()


@pytest.mark.parametrize("lengths", [[], [8] * 20])
def test_any_other_change_of_an_unread_file_waits_for_a_new_stage(tmp_path, begun, lengths):
    docs, seen, state = begun
    write_ids(tmp_path / "part-5.jsonl", new := documents(lengths, first=9000))
    with pytest.raises(UserError, match=r"other content in part-5\.jsonl.*go on where they were\.$"):
        resumed(state, tmp_path, shuffle=False, window_rows=4)
    seen += rows(resumed(state, tmp_path, shuffle=False, window_rows=4, stage=2))
    assert sorted(targets(seen)) == all_targets([d for i, d in enumerate(docs) if i % 18 != 5] + new)


@pytest.mark.parametrize(("file", "lengths"), [(1, [8] * 20), (1, [8] * 30), (2, [3] * 70)])
def test_a_change_in_what_was_read_starts_again_and_says_how_much(tmp_path, caplog, begun, file, lengths):
    write_ids(tmp_path / f"part-{file}.jsonl", documents(lengths, first=9000))
    with pytest.raises(UserError, match="comes again: about 400 tokens"):
        resumed(begun[2], tmp_path, shuffle=False, window_rows=4)
    assert rows(resumed(begun[2], tmp_path, shuffle=False, window_rows=4, stage=2), 5) == begun[1][:5]
    assert "comes again: about 400 tokens" in caplog.text


@pytest.mark.parametrize("lanes", [1, 3])
@pytest.mark.parametrize("first", ["data", "data/b/*.jsonl"])
def test_files_join_at_a_new_stage_and_nothing_is_read_twice(tmp_path, caplog, lanes, first):
    old, new, options = some_documents(60), some_documents(40, 5000), {"lanes": lanes, "window_rows": 3}
    write_files(tmp_path / "data/b", old, 4)
    data = streamed(tmp_path / first, **options)
    seen = rows(data, 21)
    write_files(tmp_path / "data/a", new, 5)
    later = resumed(data.state_dict(), tmp_path / "data", stage=2, **options)
    seen += rows(later, 20)
    moved = (tmp_path / "data").rename(tmp_path / "moved")
    seen += rows(resumed(later.state_dict(), moved, stage=2, **options))
    assert sorted(targets(seen)) == all_targets(old + new)
    assert "newer than this run" not in caplog.text and "comes again" not in caplog.text
    shutil.move(moved / "a", tmp_path / "data")  # of the files that it had, the first ones are gone
    seen = rows(resumed(later.state_dict(), tmp_path / "data", stage=3, **options))
    assert sorted(targets(seen)) == all_targets(new) and "comes again" in caplog.text


def test_later_epochs_have_all_files_and_one_that_is_a_source_of_its_own_does_not_join(tmp_path):
    old, new, own = some_documents(30), some_documents(20, 5000), some_documents(5, 9000)
    data = streamed(write_files(tmp_path, old, 3), epochs=2, window_rows=3)
    seen = rows(data, 9)
    write_files(tmp_path / "new", new, 2)
    mix = [SourceConfig(dataset=str(path)) for path in (tmp_path, write_ids(tmp_path / "own.jsonl", own))]
    seen += rows(resumed(data.state_dict(), "", mix=mix, epochs=2, stage=2))
    assert sorted(targets(seen)) == all_targets(2 * (old + new + own))


@pytest.mark.parametrize("stage", [1, 2])
def test_a_run_goes_on_from_its_texts_own_store(tmp_path, caplog, stage):
    for file in range(3):
        write_jsonl(
            tmp_path / f"text/{file}.jsonl", [{"text": f"barge {file} " * (i % 9)} for i in range(30)]
        )
    options = {"seq_len": 16, "window_rows": 4, "lanes": 2, "epochs": 2}
    data = streamed(tmp_path / "text", **options)
    rows(data, 31)
    write_store(data.data.sources[0], tokenizer(), tmp_path / "store", 1024)
    expected = rows(resumed(data.state_dict(), tmp_path / "text", stage=stage, **options))
    away = shutil.move(tmp_path / "text", tmp_path / "away")
    later = resumed(data.state_dict(), tmp_path / "store", stage=stage, **options)
    assert (
        rows(later, 5) + rows(resumed(later.state_dict(), tmp_path / "store", stage=stage, **options))
        == expected
    )
    assert "comes again" not in caplog.text
    resumed(later.state_dict(), away, stage=3, **options)  # a store does not know the text's byte offsets
    assert "comes again" in caplog.text


@pytest.mark.parametrize("order", ["stream", "global"])
def test_a_source_that_comes_back_goes_on_where_it_was(tmp_path, order):
    docs = documents([8] * 50)
    a, b = write_ids(tmp_path / "a.jsonl", docs), write_ids(tmp_path / "b.jsonl", documents([8] * 50, 5000))
    seen = rows(data := streamed(a, order=order), 30)
    state = resumed(
        resumed(data.state_dict(), b, stage=2, order=order).state_dict(), b, stage=2, order=order
    ).state_dict()
    assert sorted(targets(seen + rows(resumed(state, a, 5, stage=3, order=order)))) == all_targets(docs)


@pytest.mark.parametrize("policy", ["truncate", "split"])
def test_documents_that_were_not_begun_come_whole_in_a_longer_stage(tmp_path, policy):
    docs = documents([80] * 60)
    data = streamed(path := write_ids(tmp_path / "a.jsonl", docs), 10, overflow=policy)
    begun = set(targets(rows(data, 8)))
    later = resumed(data.state_dict(), path, 82, stage=2)
    whole = [labels for _, labels in segments(rows(later)) if len(labels) == 80]
    assert sorted(whole) == [ids[1:] for ids in docs if begun.isdisjoint(ids)]


def test_documents_that_were_not_drawn_meet_a_stricter_policy(tmp_path):
    data = streamed(path := write_ids(tmp_path / "a.jsonl", documents([16] * 9)), 16)
    rows(data, 2)
    assert len(targets(rows(resumed(data.state_dict(), path, 5, stage=2, overflow="truncate")))) == 7 * 5
    with pytest.raises(UserError, match="the document has 16 tokens, and seq_len is 5"):
        rows(resumed(data.state_dict(), path, 5, stage=2, overflow="error"))


def test_a_begun_document_is_not_taken_for_a_truncated_one_two_stages_on(tmp_path):
    docs = documents([16] * 12)
    data = streamed(path := write_ids(tmp_path / "a.jsonl", docs))
    seen = rows(data, 12)
    cut = resumed(data.state_dict(), path, stage=2, overflow="truncate")
    seen = targets(seen + rows(resumed(cut.state_dict(), path, stage=3)))
    assert len(set(seen)) == len(seen) and {token for ids in docs for token in ids[1:9]} <= set(seen)


@pytest.mark.parametrize("drawn", range(3, 40, 3))
def test_a_new_stage_of_finite_data_is_the_same_after_any_world_size(tmp_path, drawn):
    write_ids(tmp_path / "0.jsonl", some_documents(5))
    write_ids(tmp_path / "1.jsonl", some_documents(50, 5000))
    options, orders = {"lanes": 2, "window_rows": 3, "strategy": "wrapped"}, []
    for ranks in (1, 3):
        datasets = [streamed(tmp_path, rank=rank, ranks=ranks, **options) for rank in range(ranks)]
        seen = interleaved([rows(data, drawn // ranks) for data in datasets])
        for state in (merge_states(data.state_dict() for data in datasets), datasets[0].state_dict()):
            orders.append(seen + rows(resumed(state, tmp_path, 11, stage=2, **options)))
    assert all(order == orders[0] for order in orders)


def test_new_weights_and_epochs_hold_for_what_was_read_ahead(tmp_path):
    paths = [str(write_ids(tmp_path / f"{i}.jsonl", [[i] * 9] * count)) for i, count in ((5, 900), (6, 10))]

    def mix(weight):
        return [SourceConfig(dataset=paths[0]), SourceConfig(dataset=paths[1], weight=weight)]

    data = streamed("", mix=mix(1), infinite=True)
    assert targets(rows(data, 2)).count(6) == 8
    light = targets(rows(resumed(data.state_dict(), "", mix=mix(0.01), infinite=True, stage=2), 200))
    assert light.count(6) <= 3 * 8
    assert targets(rows(resumed(data.state_dict(), "", mix=mix(1), epochs=1, stage=2))).count(6) in (72, 80)


def test_a_stream_that_left_for_a_stage_with_other_lanes_goes_on_where_it_was(tmp_path):
    docs = documents([4] * 100)
    web = write_files(tmp_path / "web", docs, 4)
    other = write_ids(tmp_path / "other.jsonl", documents([4] * 10, first=5000))
    first = streamed(web, lanes=2)
    seen = rows(first, 30)
    second = streamed(other, lanes=1, stage=2, state=first.state_dict())
    rows(second, 2)
    seen += rows(streamed(web, lanes=2, stage=3, state=second.state_dict()))
    assert sorted(targets(seen)) == all_targets(docs)
    with pytest.raises(UserError, match="packing.lanes was 2 and is 1"):
        streamed(web, lanes=1, stage=3, state=second.state_dict())


@pytest.mark.parametrize("change", ["none", "moved", "replaced"])
def test_the_work_of_a_resume_is_linear_in_the_sources(tmp_path, change):
    def calls_to_resume(count):
        def sources(folder, first):
            files = (write_ids(tmp_path / folder / f"{n}.jsonl", [[first + n] * 2]) for n in range(count))
            return [SourceConfig(dataset=str(file)) for file in files]

        state = streamed("", mix=sources("old", 1000)).state_dict()
        now = sources("old" if change == "none" else "new", 2000 if change == "replaced" else 1000)
        data = streamed("", mix=now, stage=2 if change == "replaced" else 1)
        with cProfile.Profile() as profile:
            data.load_state_dict(state)
        return pstats.Stats(profile).total_calls

    assert calls_to_resume(200) < 11 * calls_to_resume(20)
