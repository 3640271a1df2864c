"""A setting that no source can follow is refused, and so is wrapped text without its unit."""

import json
import textwrap

import fsspec
import pytest

from tests.data.server import serve
from tests.data.streams import (
    all_targets,
    dataset,
    documents,
    rows,
    targets,
    through_json,
    tokenizer,
    write_ids,
    write_jsonl,
    write_megatron,
)
from torchtitan_packing import SourceConfig, UserError, register_dataset
from torchtitan_packing.cli.main import main
from torchtitan_packing.data.open import open_source, read_records
from torchtitan_packing.data.sources import registry
from torchtitan_packing.data.sources.settings import ASSETS
from torchtitan_packing.data.store.store import write_store

RECORDS = [{"text": f"the barge left at {i}", "body": f"number {i}"} for i in range(10)]


@pytest.fixture
def places(tmp_path, monkeypatch):
    """The same records as every kind of source that has no configurations, splits or revisions."""
    file = write_jsonl(tmp_path / "corpus/part-0.jsonl", RECORDS)
    write_jsonl(tmp_path / "corpus/part-1.jsonl", RECORDS[::-1])
    (tmp_path / "corpus/README.md").write_text("# A card without configurations\n")
    write_megatron(tmp_path / "pair", documents([5, 6]), "<u2", 8)
    monkeypatch.setitem(registry.DATASETS, "mine", None)
    register_dataset("mine", loader=lambda path: RECORDS)
    with serve({"/a.jsonl": file.read_bytes()}) as server:
        yield [file, file.parent, file.parent / "*.jsonl", f"{server.url}/a.jsonl", tmp_path / "pair", "mine"]


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("split", "train[:20%]"),
        ("split", "train[2:]+test"),
        ("split", "train+test"),
        ("split", "test"),
        ("config", "en"),
        ("revision", "v1"),
        ("text_unit", "file"),
        ("csv_quotes", False),
    ],
)
def test_a_setting_that_cannot_apply_is_refused(places, key, value):
    for place in [*places, "builtin"]:
        with pytest.raises(UserError, match=f"data.{key} is") as refusal:
            open_source(SourceConfig(dataset=str(place), **{key: value}))
        assert repr(value) in str(refusal.value)


def test_the_names_that_datasets_gives_to_plain_files_apply(places):
    for place in places:
        assert rows(dataset(place, split="train", config="default", text_unit="line")) == rows(dataset(place))


def test_a_default_of_a_mix_has_to_apply_to_one_source(tmp_path):
    file = write_jsonl(tmp_path / "a.jsonl", RECORDS)
    (tmp_path / "b.txt").write_text("one\ntwo\n")

    def mix(first, second):
        sources = [SourceConfig(dataset=file, **first), SourceConfig(dataset=tmp_path / "b.txt", **second)]
        return rows(dataset(None, mix=sources))

    whole = {"text_unit": "file"}
    assert mix(whole, whole) == mix({}, whole)
    with pytest.raises(UserError, match="data.text_unit is 'paragraph'.*a.jsonl"):
        mix({"text_unit": "paragraph"}, whole)


def test_a_default_format_does_not_turn_records_into_plain_text(tmp_path):
    (tmp_path / "notes.md").write_text("one\ntwo\n")
    paths = [tmp_path / "notes.md", write_jsonl(tmp_path / "a.jsonl", RECORDS)]
    with pytest.raises(UserError, match="data.format is 'text'.*a.jsonl"):
        dataset(None, mix=[SourceConfig(dataset=path, format="text") for path in paths])


def test_the_trainer_refuses_a_default_that_neither_a_stage_nor_a_validation_set_needs(tmp_path, capsys):
    text = tmp_path / "b.txt"
    text.write_text("one\ntwo\n")
    words = ["inspect", "--training.dataset", str(write_jsonl(tmp_path / "a.jsonl", RECORDS))]
    words += ["--training.steps", "4", "--data.text_unit", "file"]
    assert main(words) == 1
    assert "data.text_unit is 'file'" in capsys.readouterr().err
    assert main([*words, "--validation.dataset", str(text)]) == 0
    config = tmp_path / "job.toml"
    config.write_text(f'[[training.stages]]\nstart_step = 3\nmix = [{{dataset = "{text}"}}]\n')
    assert main([*words, "--job.config_file", str(config), "--training.global_batch_size", "8"]) == 0


def test_tokens_take_only_the_settings_that_made_them(tmp_path, places):
    write_jsonl(tmp_path / "splits/test.jsonl", RECORDS)
    made_with = {"text_column": "body", "split": "test"}
    source = open_source(SourceConfig(dataset=str(tmp_path / "splits"), **made_with))
    write_store(source, tokenizer(), tmp_path / "store", 2**16)
    assert rows(dataset(tmp_path / "store", format="json", **made_with)) == rows(dataset(tmp_path / "store"))
    for place in (tmp_path / "store", tmp_path / "pair"):
        for key, value in {
            "text_column": "title",
            "format": "csv",
            "transform": "upper",
            "split": "dev",
        }.items():
            with pytest.raises(UserError, match=f"data.{key} is '{value}'"):
                open_source(SourceConfig(dataset=str(place), **{key: value}))


def test_a_folder_of_stores_has_splits_in_a_bucket_as_on_disk(tmp_path):
    docs = {"train": documents([5, 6]), "validation": documents([7], first=99)}
    for split, own in docs.items():
        source = open_source(SourceConfig(dataset=str(write_ids(tmp_path / f"{split}.jsonl", own))))
        write_store(source, tokenizer(), tmp_path / "stores" / split, 2**16)
    bucket = f"memory://{tmp_path.name}"
    fsspec.filesystem("memory").put(f"{tmp_path}/stores/", f"{bucket}/", recursive=True)
    for place in (tmp_path / "stores", bucket):
        assert sorted(targets(rows(dataset(place)))) == all_targets(docs["train"])
        for held_out in (dataset(place, split="validation"), dataset(f"{place}/validation")):
            assert sorted(targets(rows(held_out))) == all_targets(docs["validation"])


def test_a_run_goes_on_without_a_setting_that_had_no_effect(tmp_path):
    file = write_jsonl(tmp_path / "a.jsonl", RECORDS)
    data = dataset(file)
    rows(data, 2)
    state = through_json(data.state_dict())
    [saved] = state["fingerprint"][0]["sources"]
    saved["config"] |= {"split": "train[:20%]", "text_unit": "file"}
    saved["identity"]["reading"]["text_unit"] = "file"
    assert rows(dataset(file, state=state)) == rows(data)


def prose():
    """The paragraphs of the built-in text."""
    lines = (ASSETS / "corpus/train.jsonl").read_text().splitlines()[:60]
    return [part for line in lines for part in json.loads(line)["text"].split("\n") if part]


def write_books(folder, width=70, between="\n\n"):
    folder.mkdir()
    for number in range(3):
        paragraphs = [textwrap.fill(paragraph, width) for paragraph in prose()[number::3]]
        (folder / f"{number}.txt").write_text(between.join(paragraphs))
    return folder


@pytest.mark.parametrize(("width", "between"), [(60, "\n\n"), (80, "\n"), (120, "\r\n\r\n")])
def test_wrapped_text_needs_its_unit(tmp_path, width, between):
    folder = write_books(tmp_path / "books", width, between)
    for place in (folder, folder / "1.txt"):
        with pytest.raises(UserError, match='wrapped.*data.text_unit.*"file".*"paragraph".*"line"'):
            dataset(place)
    assert len(list(read_records(folder, text_unit="file"))) == 3


ONE_A_LINE = {
    "paragraphs": prose,
    "with empty lines": lambda: [line for paragraph in prose() for line in (paragraph, "")],
    "sentences": lambda: [f"{sentence}." for paragraph in prose() for sentence in paragraph.split(". ")],
    "bare sentences": lambda: [part.lower() for paragraph in prose() for part in paragraph.split(". ")],
    "of one length": lambda: [
        f"the barge with number {i} left the harbour in the early morning" for i in range(99)
    ],
    "short, in lower case": lambda: [paragraph.lower()[: 40 + i % 99] for i, paragraph in enumerate(prose())],
    "cut off": lambda: [paragraph[:100] for paragraph in prose()],
}


@pytest.mark.parametrize("kind", ONE_A_LINE)
def test_one_document_a_line_needs_no_setting(tmp_path, kind):
    lines = ONE_A_LINE[kind]()
    (tmp_path / "a.txt").write_text("\n".join(lines))
    assert [record["text"] for record in read_records(tmp_path)] == [line for line in lines if line]


def test_a_run_on_the_lines_of_wrapped_text_goes_on_from_its_cache(tmp_path):
    folder = write_books(tmp_path / "books")
    cache = tmp_path / "cache"
    data = dataset(folder, 64, text_unit="line", window_rows=2, cache_dir=str(cache))
    rows(data, 2)
    state = through_json(data.state_dict())
    entries = sorted(cache.iterdir())
    assert "text_unit" not in state["fingerprint"][0]["sources"][0]["identity"]["reading"]
    assert rows(dataset(folder, 64, state=state, window_rows=2, cache_dir=str(cache)), 9) == rows(data, 9)
    assert sorted(cache.iterdir()) == entries
