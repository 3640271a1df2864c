"""A folder gives the records that `datasets` gives for it, on disk and in a bucket."""

import json
import subprocess
import sys

import datasets
import fsspec
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.data.streams import dataset, rows, write_jsonl
from torchtitan_packing import UserError
from torchtitan_packing.data.open import read_records

TEXTS = [f"the text with number {i}" for i in range(6)]


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)


def texts(path, **options):
    return [record["text"] for record in read_records(path, **options)]


def make(folder, files, card=None):
    """Each file holds one record, which is the file's name."""
    for name in files.split():
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if name.endswith(".parquet"):
            pq.write_table(pa.table({"text": [name]}), path)
        else:
            forms = {".txt": f"{name}\n", ".csv": f"text\n{name}\n"}
            path.write_text(forms.get(path.suffix, json.dumps({"text": name}) + "\n"))
    if card:
        (folder / "README.md").write_text(f"---\nconfigs: [{card}]\n---\n# A data set\n")
    return folder


def in_bucket(folder):
    url = f"memory://{folder.parent.name}/{folder.name}"
    for path in folder.rglob("*"):
        if path.is_file():
            fsspec.filesystem("memory").pipe(f"{url}/{path.relative_to(folder)}", path.read_bytes())
    return url


SPLITS = "train.jsonl dev.jsonl test.jsonl"
LANGUAGES = "en/train.jsonl en/test.jsonl fr/train.jsonl fr/test.jsonl"
BY_FOLDER = "{config_name: en, data_dir: en}, {config_name: fr, data_dir: fr, default: true}"
BY_SPLIT = "{config_name: main, data_files: [{split: train, path: [b/*, a/*]}, {split: held, path: c.jsonl}]}"
LAYOUTS = [
    # the files, the card's configurations, data.config and data.split
    ("a.jsonl b.json sub/c.ndjson", None, None, None),
    ("a.jsonl config.json dataset_info.json sub/config.json", None, None, None),
    ("a.jsonl .b.jsonl .cache/c.jsonl __pycache__/d.jsonl", None, None, None),
    ("a.txt _b.txt _more/c.txt", None, None, None),
    ("a.jsonl b.jsonl notes.txt", None, None, None),
    ("a.parquet b.parquet stats.json", None, None, None),
    ("jsonl/a.jsonl parquet/a.parquet", None, None, None),
    ("train.csv train.jsonl test.csv test.jsonl", None, None, None),
    ("a.txt metadata.csv", None, None, None),
    ("train/a.jsonl train_log.jsonl test/a.jsonl", None, None, None),
    ("data/train-00000-of-00001.parquet data/other-00000-of-00001.parquet train.parquet", None, None, None),
    (
        "data/a-00000-of-00001.jsonl data/b-00000-of-00001.jsonl data/c-00000-of-00001.jsonl",
        None,
        None,
        "c+a",
    ),
    (SPLITS, None, None, "validation"),
    (SPLITS, None, None, "train+test"),
    (SPLITS, None, "default", "test+validation"),
    (SPLITS, None, None, "all"),
    (LANGUAGES, None, None, None),
    (LANGUAGES, BY_FOLDER, None, None),
    (LANGUAGES, BY_FOLDER, "en", "test"),
    (LANGUAGES, BY_FOLDER, "en", "all"),
    (f"{SPLITS} {LANGUAGES}", "{config_name: x, data_dir: en, data_files: test.jsonl}", None, None),
    (
        LANGUAGES,
        "{config_name: x, data_files: en/*}, {config_name: default, data_files: ./fr/**}",
        None,
        None,
    ),
    (LANGUAGES, "{config_name: x, data_files: '**/t[e]st.*'}", "x", "train"),
    ("a/1.jsonl a/.2.jsonl a/config.json a/x.py b/1.jsonl c.jsonl d.jsonl", BY_SPLIT, None, None),
    ("a/1.jsonl b/1.jsonl c.jsonl d.jsonl", BY_SPLIT, "main", "held+train"),
    ("a/1.jsonl b/1.jsonl c.jsonl d.jsonl", BY_SPLIT, None, "all"),
    ("a/1.jsonl a/2.jsonl", "{config_name: x, data_files: [a/2.jsonl, a/*]}", None, None),
    (".data/a.jsonl b.jsonl", "{config_name: x, data_files: .data/*}", None, None),
]


@pytest.mark.parametrize(("files", "card", "config", "split"), LAYOUTS, ids=str)
def test_a_folder_gives_what_load_dataset_gives(tmp_path, files, card, config, split):
    folder = make(tmp_path / "corpus", files, card)
    theirs = datasets.load_dataset(
        str(folder), config, split=split or "train", cache_dir=str(tmp_path / "hf")
    )
    # Where neither a card nor the split gives an order, ours is the natural one.
    ordered = list if "data_files" in (card or "") or "+" in (split or "") else sorted
    for location in (folder, in_bucket(folder)):
        assert ordered(texts(location, config=config, split=split)) == ordered(theirs["text"])


def test_the_configurations_may_have_a_file_of_their_own(tmp_path):
    folder = make(tmp_path / "corpus", LANGUAGES)
    (folder / ".huggingface.yaml").write_text(f"configs: [{BY_FOLDER}]\n")
    theirs = datasets.load_dataset(str(folder), split="train", cache_dir=str(tmp_path / "hf"))
    assert texts(folder) == list(theirs["text"]) == ["fr/train.jsonl"]


@pytest.mark.parametrize(
    ("card", "options", "message"),
    [
        ("{config_name: en, data_dir: en}, {config_name: fr, data_dir: fr}", {}, "Set data.config to en, fr"),
        (BY_FOLDER, {"config": "de"}, "no configuration 'de'"),
        (BY_FOLDER, {"split": "train+extra"}, "no split 'extra'"),
        ("{config_name: x, data_files: [en/*, de/a.jsonl]}", {}, "de/a.jsonl"),
        ("{config_name: x, data_files: en/*, filters: [[lang, '==', en]]}", {}, "sets filters"),
        ("{config_name: x, data_files: en/*, sample_by: document}", {}, 'data.text_unit = "file"'),
        ("{data_files: en/*}", {}, "card of .* cannot be read"),
    ],
)
def test_a_card_that_cannot_be_followed_is_refused(tmp_path, card, options, message):
    with pytest.raises(UserError, match=message):
        texts(make(tmp_path, LANGUAGES, card), **options)


def test_a_glob_leaves_out_what_datasets_leaves_out(tmp_path):
    folder = make(tmp_path / "corpus", "a.json test.json .b.json config.json dataset_info.json README.md")
    files = datasets.data_files.resolve_pattern("*", str(folder))
    for location in (folder, in_bucket(folder)):
        assert [f"{folder}/{name}" for name in texts(f"{location}/*")] == sorted(files)
    assert texts(folder / "config.json") == ["config.json"]


def test_data_of_a_second_format_is_not_dropped_for_a_few_notes(tmp_path):
    write_jsonl(make(tmp_path, "notes.txt todo.txt") / "corpus.jsonl", [{"text": text} for text in TEXTS])
    with pytest.raises(UserError, match="several formats.*corpus.jsonl.*glob"):
        texts(tmp_path)
    assert texts(tmp_path, split="all") == [*TEXTS, "notes.txt", "todo.txt"]


def test_a_clone_without_its_large_files_is_refused(tmp_path):
    (tmp_path / "a.txt").write_text(
        f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 9\n"
    )
    with pytest.raises(UserError, match="a.txt.*git lfs pull"):
        texts(tmp_path)


def save(folder, content=TEXTS, **options):
    datasets.Dataset.from_dict({"text": content}).save_to_disk(folder, **options)
    return folder


def leave_cache_files(data):
    data.map(lambda record: {"text": record["text"].upper()})
    data.shuffle(seed=1)


def test_a_saved_dataset_gives_what_load_from_disk_gives(tmp_path):
    folder = save(tmp_path / "saved", ["of an earlier save"] * 2, num_shards=2)
    save(folder, num_shards=3)
    save(folder / "train", ["of a copy inside it"])
    state = json.loads((folder / "state.json").read_text())
    (folder / "state.json").write_text(json.dumps(state | {"_data_files": state["_data_files"][::-1]}))
    theirs = datasets.load_from_disk(folder)
    leave_cache_files(theirs)
    assert len(list(folder.glob("cache-*.arrow"))) == 2
    for location in (folder, in_bucket(folder)):
        assert texts(location) == texts(location, split="all") == list(theirs["text"])
    (folder / "data-00001-of-00003.arrow").unlink()
    with pytest.raises(UserError, match="data-00001-of-00003.arrow"):
        texts(folder)


def test_a_saved_dataset_dict_gives_what_load_from_disk_gives(tmp_path):
    folder = tmp_path / "saved"
    save(folder / "validation", ["of an earlier save"])
    parts = {name: datasets.Dataset.from_dict({"text": [name] * 2}) for name in ("train", "train_2", "held")}
    datasets.DatasetDict(parts).save_to_disk(folder)
    theirs = datasets.load_from_disk(folder)
    leave_cache_files(theirs)
    for location in (folder, in_bucket(folder)):
        assert texts(location) == list(theirs["train"]["text"])
        assert texts(location, split="held+train_2") == ["held", "held", "train_2", "train_2"]
        assert texts(location, split="all") == [text for part in theirs.values() for text in part["text"]]
        with pytest.raises(UserError, match="no split 'validation'.*train, train_2, held"):
            texts(location, split="validation")


def test_a_folder_or_glob_of_saved_datasets_leaves_out_their_cache_files(tmp_path):
    for number in range(2):
        leave_cache_files(datasets.load_from_disk(save(tmp_path / f"part-{number}")))
    assert texts(tmp_path) == texts(tmp_path / "*/*.arrow") == TEXTS * 2
    save(tmp_path / "part-0", num_shards=2)
    assert texts(tmp_path) == TEXTS * 2


def test_a_saved_dataset_is_read_without_importing_datasets(tmp_path):
    program = (
        "import sys; from torchtitan_packing.data.sources import listing, settings;"
        "listing.list_files(sys.argv[1], settings.ReadOptions(), None); assert 'datasets' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", program, save(tmp_path, num_shards=2)], check=True)


@pytest.mark.parametrize("split", [None, "all"])
def test_a_resumed_run_keeps_the_files_that_its_folder_no_longer_gives(tmp_path, split):
    folder = save(tmp_path / "saved", ["of an earlier save"] * 2, num_shards=2)
    state_file = save(folder) / "state.json"
    listed = state_file.read_text()
    state_file.unlink()
    data = dataset(folder, split=split)
    rows(data, 1)
    state = data.state_dict()
    rest = rows(data)
    state_file.write_text(listed)
    assert texts(folder) == TEXTS
    assert rows(dataset(folder, split=split, state=state)) == rest
