"""The settings, the loader and the refusals of the plug-in for torchtitan 0.2.2."""

import json
from itertools import islice

import pytest

from torchtitan_packing import HuggingFaceTokenizer, UserError

pytest.importorskip("torchtitan")
from torchtitan.config import ConfigManager
from torchtitan.hf_datasets import DatasetConfig, text_datasets

from tests.titan.jobs import build_loader, job
from torchtitan_packing.data.sources import registry
from torchtitan_packing.titan.config import data_config


def inputs(loader, count):
    return [batch["input"].tolist() for batch, _ in islice(loader, count)]


@pytest.mark.parametrize(
    ("sections", "message"),
    [
        ({"parallelism": {"pipeline_parallel_degree": 2}}, "parallelism.pipeline_parallel_degree is 2"),
        ({"parallelism": {"context_parallel_degree": 2}}, "parallelism.context_parallel_degree is 2"),
        ({"model": {"name": "qwen3"}}, "model.name is 'qwen3'"),
        ({"model": {"name": "simple_fsdp.llama3"}}, "model.name is 'simple_fsdp.llama3'"),
        ({"model": {"flavor": "9B"}}, "model.flavor is '9B'"),
        ({"packing": {"mask_documents": "false"}}, "packing.mask_documents is 'false'"),
        ({"packing": {"share_prefixes": "merge"}}, "packing.share_prefixes is 'merge'"),
        ({"packing": {"share_prefixes": "tree"}}, "packing.share_prefixes is 'tree'"),
        ({"training": {"global_batch_size": 3}}, "training.global_batch_size is 3"),
        ({"training": {"mix": [{"dataset": "builtin", "wieght": 2}]}}, "Source 1 of training.mix.*wieght: "),
    ],
)
def test_refusals(tmp_path, sections, message):
    with pytest.raises(UserError, match=message):
        build_loader(job(tmp_path, **sections))


def test_torchtitan_parses_the_added_tables_and_flags(tmp_path):
    (tmp_path / "job.toml").write_text(
        """
        job.custom_config_module = "torchtitan_packing.titan"
        packing = {strategy = "wrapped", seed = 1}
        data = {text_column = "body", split = "train"}
        validation.split = "test"
        training.mix = [{dataset = "a", weight = 3}, {dataset = "b", text_column = "code"}]
        """
    )
    flags = ["--job.config_file", str(tmp_path / "job.toml"), "--packing.seed", "7"]
    config = data_config(ConfigManager().parse_args(flags), 2048)
    assert (config.packing.strategy, config.packing.seed) == ("wrapped", 7)
    assert [(s.dataset, s.weight, s.text_column) for s in config.training.mix] == [
        ("a", 3, "body"),
        ("b", 1, "code"),
    ]
    assert (config.data.split, config.validation.overrides) == ("train", {"split": "test"})


def test_a_dataset_in_torchtitans_own_table_is_read(tmp_path, monkeypatch):
    entry = DatasetConfig("nowhere", lambda path: [{"body": f"From {path}."}], lambda record: record["body"])
    monkeypatch.setitem(text_datasets.DATASETS, "own", entry)
    try:
        loader = build_loader(job(tmp_path, training={"dataset": "own", "epochs": 1}))
        (batch, _), *others = loader
    finally:
        del registry.DATASETS["own"]
    ids = batch["input"][0, : batch["seq_lens"][0, 0]]
    assert HuggingFaceTokenizer("builtin").decode(ids) == "From nowhere." and not others


def test_a_batch_of_ended_lanes_does_not_end_the_data(tmp_path):
    (path := tmp_path / "a.jsonl").write_text(json.dumps({"input_ids": [7] * 1001}) + "\n")
    config = job(
        tmp_path, training={"dataset": str(path), "epochs": 1}, packing={"order": "stream", "lanes": 8}
    )
    assert sum(int((labels == 7).sum()) for _, labels in build_loader(config)) == 1000


def test_the_state_is_that_of_the_last_whole_step(tmp_path):
    config = job(tmp_path, training={"global_batch_size": 4}, packing={"window_rows": 4})
    unbroken, loader, resumed = inputs(build_loader(config), 12), build_loader(config), build_loader(config)
    assert inputs(loader, 5) == unbroken[:5]
    with pytest.raises(UserError, match="between steps"):
        loader.state_dict()
    inputs(loader, 1)
    resumed.load_state_dict(loader.state_dict())
    assert inputs(resumed, 6) == unbroken[6:]


def test_a_step_with_no_target_is_passed_over(tmp_path):
    ids = list(range(10, 139))
    (tmp_path / "long.jsonl").write_text(json.dumps({"input_ids": ids, "labels": [-100] * 120 + ids[120:]}))
    training = {"dataset": str(tmp_path / "long.jsonl"), "local_batch_size": 1, "epochs": 1}
    batches = build_loader(job(tmp_path, training=training, packing={"overflow": "split"}))
    assert [int((labels != -100).sum()) for _, labels in batches] == [9]


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.filterwarnings("ignore:This process")
def test_the_state_of_torchtitans_own_loader_is_taken_up(tmp_path, monkeypatch, workers):
    from datasets import Dataset

    tokenizer = HuggingFaceTokenizer("builtin")
    texts = [f"This is record {number} of the set." for number in range(40)]
    entry = DatasetConfig("", lambda _: Dataset.from_dict({"text": texts}), lambda record: record["text"])
    monkeypatch.setitem(text_datasets.DATASETS, "builtin", entry)
    (tmp_path / "text.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    training = {"dataset": "builtin", "dataset_path": str(tmp_path / "text.jsonl")}
    config = job(
        tmp_path,
        training=training | {"dataloader": {"num_workers": workers}},
        packing={"strategy": "wrapped", "shuffle": False},
    )
    stock, packed = text_datasets.build_text_dataloader(1, 0, tokenizer, config), build_loader(config)
    batches = iter(stock)
    next(batches)
    packed.load_state_dict(stock.state_dict())
    expected = [token for token in next(batches)[0]["input"][0].tolist() if token != tokenizer.eos_id]
    (rows,) = inputs(packed, 1)
    assert [rows] != inputs(build_loader(config), 1)
    if not workers:  # a worker of torchtitan's goes on filling the buffer that its state refers to
        # The rest of the document that torchtitan had begun has a row of its own.
        rest = expected.index(tokenizer.bos_id)
        assert rows[0][:rest] + rows[1][: len(expected) - rest] == expected


def test_weights_are_refused_and_a_twin_needs_none(tmp_path):
    def loader(weight):
        file = tmp_path / f"{weight}.jsonl"
        record = {"input_ids": [5, 6, 7], "labels": [-100, 6, 7]}
        file.write_text(json.dumps(record) + "\n" + json.dumps(record | {"weight": weight}) + "\n")
        return build_loader(job(tmp_path, training={"dataset": str(file), "epochs": 1}))

    [(batch, labels)] = loader(1)
    assert batch.keys() == {"input", "seq_lens"} and (labels != -100).sum() == 4
    with pytest.raises(UserError, match="has loss_weights"):
        list(loader(2))
