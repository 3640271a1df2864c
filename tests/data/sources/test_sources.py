import datasets
import fsspec
import pytest

from tests.data.streams import (
    all_targets,
    dataset,
    documents,
    rows,
    segments,
    targets,
    tokenizer,
    write_files,
    write_jsonl,
)
from torchtitan_packing import HuggingFaceTextDataset, SourceConfig, UserError, register_dataset
from torchtitan_packing.data.open import read_records
from torchtitan_packing.data.sources import registry
from torchtitan_packing.data.sources.records import SourceWarnings

RECORDS = [{"title": f"number {i}", "body": "the barge left " * (i % 5)} for i in range(40)]


@pytest.fixture(autouse=True)
def clean_registry():
    before = dict(registry.DATASETS)
    yield
    registry.DATASETS.clear()
    registry.DATASETS.update(before)


def names(path, **options):
    return [record["text"] for record in read_records(path, **options)]


def tree(folder, *files):
    for file in files:
        write_jsonl(folder / file, [{"text": file}])
    return folder


def test_a_folder_gives_its_data_files_in_natural_order(tmp_path, caplog):
    folder = tree(
        tmp_path / "d[1]",
        "10.jsonl",
        "2.jsonl",
        "sub/1.jsonl",
        "README.txt",
        ".a/b.jsonl",
        "_x.json",
        "a.png",
    )
    (folder / "empty.parquet").touch()
    (folder / "z").symlink_to(tree(tmp_path / "elsewhere", "linked.jsonl"))
    assert names(folder) == ["2.jsonl", "10.jsonl", "sub/1.jsonl", "linked.jsonl"]
    assert "are not read: _x.json, a.png, empty.parquet." in caplog.text


def test_a_glob(tmp_path):
    tree(tmp_path, "a/1.jsonl", "b/c/2.jsonl", "b/3.json")
    assert names(f"{tmp_path}/**/*.jsonl") == ["a/1.jsonl", "b/c/2.jsonl"]


@pytest.mark.parametrize(
    "files",
    [
        ["c4-train.0.json", "c4-validation.0.json", "eval.json", "wiki.json"],
        ["train/a.json", "train/test_1.json", "dev/a.json"],
        ["data/train-00000-of-00001.json", "data/train_more-00000-of-00001.json", "extra/train.json"],
        ["contest.json", "pretrain.json"],
    ],
    ids=str,
)
def test_a_folder_gives_the_training_split_of_datasets(tmp_path, files):
    import datasets

    folder = tree(tmp_path / "corpus", *files)
    theirs = datasets.load_dataset_builder(str(folder), cache_dir=str(tmp_path)).config.data_files["train"]
    assert sorted(str(folder / name) for name in names(folder)) == sorted(theirs)
    assert sorted(names(folder, split="all")) == sorted(files)


def test_held_out_files_stay_out_of_training(tmp_path):
    tree(tmp_path, "data.jsonl", "Validation.jsonl", "test/a.jsonl", "test/b.jsonl")
    assert names(tmp_path) == names(tmp_path, split="train") == ["data.jsonl"]
    assert names(tmp_path, split="validation") == ["Validation.jsonl"]
    assert names(tmp_path / "test") == ["test/a.jsonl", "test/b.jsonl"]
    with pytest.raises(UserError, match="has no split 'extra'"):
        names(tmp_path, split="extra")


@pytest.mark.parametrize("form", ["{}.jsonl", "data/{}-00000-of-00001.jsonl"])
def test_two_training_splits_are_ambiguous(tmp_path, form):
    tree(tmp_path, *map(form.format, ["train_sft", "train_gen", "test_sft"]))
    with pytest.raises(UserError, match="Set data.split to .*train_gen, train_sft"):
        names(tmp_path)
    assert names(tmp_path, split="train_sft") == [form.format("train_sft")]


def test_a_dataset_card_chooses_the_files(tmp_path):
    tree(tmp_path, "data/a/0.jsonl", "sample/0.jsonl")
    configs = "- {config_name: default, data_files: data/*/*}\n- {config_name: small, data_files: sample/*}"
    (tmp_path / "README.md").write_text(f"---\nconfigs:\n{configs}\n---\n")
    assert (names(tmp_path), names(tmp_path, config="small")) == (["data/a/0.jsonl"], ["sample/0.jsonl"])


def test_dolmas_attributes_are_left_out(tmp_path, caplog):
    assert names(tree(tmp_path, "documents/a.jsonl", "attributes/en/a.jsonl")) == ["documents/a.jsonl"]
    assert not caplog.text


def test_a_resumed_run_keeps_files_that_the_split_now_leaves_out(tmp_path):
    data = dataset(tree(tmp_path, "a.jsonl", "b.jsonl"), 4)
    rows(data, 1)
    state, rest = data.state_dict(), rows(data)
    assert rows(dataset(tree(tmp_path, "train.jsonl"), 4, state=state)) == rest


@pytest.mark.parametrize("name", ["missing.jsonl", "missing", "*.jsonl", "."])
def test_no_data_names_the_path(tmp_path, name):
    with pytest.raises(UserError, match=f"no data file at {tmp_path}"):
        dataset(f"{tmp_path}/{name}")


def test_an_fsspec_url_resumes_a_run_from_local_files(tmp_path):
    folder = write_files(tmp_path, documents(range(30)), 3)
    fsspec.filesystem("memory").put(f"{folder}/", "/bucket/", recursive=True)
    local = dataset(folder, window_rows=4)
    rows(local, 11)
    state, rest = local.state_dict(), rows(local)
    for url in ("memory://bucket", "memory://bucket/*.jsonl", f"file://{folder}"):
        remote = dataset(url, window_rows=4)
        remote.load_state_dict(state)
        assert rows(remote) == rest


@pytest.mark.parametrize("name", ["c4_test", "C4", "c4_validation"])
def test_dataset_path_overrides_a_registered_name(tmp_path, name):
    [(ids, _)] = segments(
        rows(HuggingFaceTextDataset(name, str(tree(tmp_path, "data.json")), tokenizer(), 32))
    )
    assert tokenizer().decode(ids) == "data.json"


@pytest.mark.parametrize("kind", ["jsonl", "csv", "list", "generator", "table", "stream", "saved"])
def test_registered_datasets_resume(tmp_path, kind):
    import datasets

    table = datasets.Dataset.from_list(RECORDS)
    loader = {
        "list": lambda path: RECORDS,
        "generator": lambda path: iter(RECORDS),
        "table": lambda path: table,
        "stream": lambda path: table.to_iterable_dataset(num_shards=3),
    }.get(kind)
    path = tmp_path / f"a.{kind}"
    {"jsonl": table.to_json, "csv": table.to_csv, "saved": table.save_to_disk}.get(kind, str)(path)
    register_dataset("Mine", path, loader, lambda record: f"{record['title']}: {record['body']}")
    clean = write_jsonl(tmp_path / "clean.jsonl", [{"text": f"{r['title']}: {r['body']}"} for r in RECORDS])
    options = {"seq_len": 32, "shuffle": False, "window_rows": 4, "epochs": 2}
    data, other = dataset("mine", **options), dataset("mine", **options)
    seen = rows(data, 14)
    other.load_state_dict(data.state_dict())
    assert seen + rows(other) == rows(dataset(clean, order=other.state.stage.sources[0].order, **options))


def test_a_registered_loader_with_other_records_is_refused():
    register_dataset("mine", loader=lambda path: RECORDS, text_column="title")
    state = dataset("mine").state_dict()
    register_dataset("mine", loader=lambda path: RECORDS[::-1], text_column="title")
    with pytest.raises(UserError, match="with other content"):
        dataset("mine").load_state_dict(state)


def test_a_failing_sample_processor_names_the_record():
    register_dataset("mine", loader=lambda path: RECORDS, sample_processor=lambda record: record["text"])
    with pytest.raises(UserError, match=r"record 1: its sample_processor raised KeyError\('text'\)"):
        rows(dataset("mine"))


def test_a_loader_that_returns_no_records_is_refused():
    import pandas

    for wrong in (None, "a.jsonl", pandas.DataFrame(RECORDS)):
        register_dataset("mine", loader=lambda path, wrong=wrong: wrong)
        with pytest.raises(UserError, match=f"returned a {type(wrong).__name__}"):
            dataset("mine")


def test_a_warning_with_a_constant_message_is_logged_once(caplog):
    notes = SourceWarnings()
    for _ in range(3):
        notes.warn("topic", "Something happened.")
    assert caplog.messages == ["Something happened."]


def test_an_iterable_and_its_own_first_records_are_two_sources():
    docs = documents([3] * 100)
    whole = datasets.Dataset.from_dict({"input_ids": docs}).to_iterable_dataset()
    both = [SourceConfig(dataset=whole), SourceConfig(dataset=whole.take(64))]
    first = dataset("", mix=both)
    seen = rows(first, 20)
    seen += rows(dataset("", mix=both, state=first.state_dict()))
    assert sorted(targets(seen)) == all_targets(docs + docs[:64])
