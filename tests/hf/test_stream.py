"""The stream in transformers' Trainer and TRL's SFTTrainer. `python -m` runs this file as one of two ranks."""

import gc
import json
import os
import subprocess
import sys
from pathlib import Path

import datasets
import pytest
import torch
import torch.nn.functional as F

from tests.data.streams import plain, rows
from tests.hf.models import CHAT_TEMPLATE, PAD, SEP, document, tiny_model, tiny_tokenizer, transformers
from tests.training.launch import launcher
from torchtitan_packing import HuggingFaceTextDataset, PackingConfig, SourceConfig, UserError
from torchtitan_packing.hf import PackedCausalLMCollator, StreamMixin, isolate

TEXTS = [" ".join(f"w{token}" for token in document(3 + n * 7 % 22, n)[1:-1]) for n in range(21)]


def stream(rank=0, ranks=1, data=None, **settings):
    data = datasets.Dataset.from_dict({"text": TEXTS}) if data is None else data
    return HuggingFaceTextDataset(data, None, tiny_tokenizer(), 16, rank, ranks, **settings)


@torch.no_grad()
def loss_alone(model, some_rows):
    total, targets = 0, 0
    for inputs, labels, lengths in some_rows:
        for ids, wanted in zip(torch.tensor(inputs).split(lengths), torch.tensor(labels).split(lengths)):
            total += F.cross_entropy(model(ids[None]).logits[0], wanted, reduction="sum")
            targets += (wanted != -100).sum()
    return float(total / targets)


def train(kind, data, folder, resume=None, batch=2, eval_data=None, **settings):
    """The inputs of the rows that reached the model, and the log. The weights stay as they are."""
    model, seen = tiny_model("llama"), []
    model.get_input_embeddings().register_forward_pre_hook(
        lambda module, args: seen.extend(args[0][:, :-1].tolist()) if module.training else None
    )
    settings = {
        "max_steps": 4,
        "save_strategy": "no",
        "accelerator_config": {"dispatch_batches": False} if kind == "stock" else None,
    } | settings
    settings |= {"use_cpu": True, "bf16": False, "learning_rate": 0, "logging_steps": 1, "disable_tqdm": True}
    base, config = transformers.Trainer, transformers.TrainingArguments
    if kind == "sft":
        from trl import SFTConfig as config
        from trl import SFTTrainer as base
    trainer = (base if kind == "stock" else type("Streamed", (StreamMixin, base), {}))(
        model,
        config(str(folder), per_device_train_batch_size=batch, **settings),
        PackedCausalLMCollator(PAD),
        data,
        eval_data,
        processing_class=tiny_tokenizer(),
    )
    trainer.train(resume)
    return seen, trainer


def losses(trainer):
    return [line["loss"] for line in trainer.state.log_history if "loss" in line]


def inputs_of(some_rows):
    return [inputs for inputs, _, _ in some_rows]


@pytest.mark.parametrize("name", ["llama", "gpt2", "bloom"])
def test_the_models_own_loss_is_the_mean_over_the_rows_targets(name):
    """Some rows are full, so their last column has a target."""
    model, batch = tiny_model(name), list(stream())[:6]
    assert any(labels[-1] != -100 for _, labels in batch)
    wanted = loss_alone(model, map(plain, batch))
    if name == "bloom":
        isolate(model)
    assert model(**PackedCausalLMCollator(PAD)(batch)).loss.item() == pytest.approx(wanted, abs=1e-4)


def test_rows_without_a_document_mask_are_one_sequence_or_refused():
    collator = PackedCausalLMCollator(PAD)
    row = next(iter(stream(packing=PackingConfig(mask_documents=False, reset_positions=False))))
    assert collator([row])["position_ids"].tolist() == [[*range(16), 0]]
    with pytest.raises(UserError, match="both on or both off"):
        collator(list(stream(packing=PackingConfig(reset_positions=False))))


def test_a_batch_of_ended_lanes_does_not_end_the_data(tmp_path):
    def data():
        texts = datasets.Dataset.from_dict({"text": [TEXTS[0], " ".join(TEXTS[:5])]})
        return stream(data=texts, packing=PackingConfig(order="stream", lanes=4))

    expected = [inputs for inputs, labels, _ in rows(data()) if set(labels) != {-100}]
    seen, _ = train("trainer", data(), tmp_path, batch=1, max_steps=len(expected))
    assert len(expected) > 3 and seen == expected


def test_a_transformers_tokenizer_brings_its_template_and_added_tokens():
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = CHAT_TEMPLATE
    tokenizer.add_tokens(["new"])
    chat = [{"role": "user", "content": "w7"}, {"role": "assistant", "content": "new w8"}]
    data = datasets.Dataset.from_list([{"messages": chat}])
    [(inputs, labels, _)] = rows(HuggingFaceTextDataset(data, None, tokenizer, 6))
    assert inputs == [5, 7, SEP, 6, 64, 8] and labels == [-100, -100, -100, 64, 8, SEP]


def test_a_datasets_dataset_resumes_mixes_and_is_told_from_an_edited_one():
    texts = TEXTS * 5
    data = datasets.Dataset.from_dict({"text": texts})
    first = stream(data=data.with_format("torch"))
    whole = rows(stream(data=data))
    assert sorted(rows(stream(data=data.to_iterable_dataset()))) == sorted(whole)
    assert rows(first, 3) == whole[:3]
    resumed = stream(data=datasets.Dataset.from_dict({"text": texts}))
    resumed.load_state_dict(first.state_dict())
    assert rows(resumed) == whole[3:]
    edited = datasets.Dataset.from_dict({"text": [*texts[:-1], "w9"]})
    with pytest.raises(UserError, match="other content"):
        stream(data=edited).load_state_dict(first.state_dict())
    assert len(set(stream(mix=[SourceConfig(dataset=d) for d in (data, edited)]).source_names)) == 2
    with pytest.raises(UserError, match="several splits"):
        stream(data=datasets.DatasetDict(train=data))


@pytest.mark.parametrize("kind", ["stock", "trainer", "sft"])
def test_steps_have_the_streams_rows_and_loss_and_resume_exactly(kind, tmp_path):
    wanted, model = rows(stream(infinite=True), 24), tiny_model("llama")
    settings = {"max_steps": 6, "gradient_accumulation_steps": 2, "save_strategy": "steps", "save_steps": 5}
    seen, trainer = train(kind, stream(infinite=True), tmp_path, **settings)
    assert seen == inputs_of(wanted)
    by_step = [loss_alone(model, wanted[at : at + 4]) for at in range(0, 24, 4)]
    assert losses(trainer) == pytest.approx(by_step, abs=1e-3)
    seen, _ = train(kind, stream(infinite=True), tmp_path, str(tmp_path / "checkpoint-5"), **settings)
    assert seen == inputs_of(wanted[20:])


def turns(**settings):
    """Each record continues the one before it with new targets, so the two can merge without weights."""
    records = []
    for number in range(12):
        ids = document(11, number)
        records.append({"input_ids": ids[:6], "labels": [-100] * 3 + ids[3:6]})
        records.append({"input_ids": ids, "labels": [-100] * 8 + ids[8:]})
    return stream(data=datasets.Dataset.from_list(records), **settings)


UNSHARED = PackingConfig(share_prefixes="off")


@pytest.mark.parametrize(("looked_at", "workers"), [(0, 0), (1, 0), (0, 1)])
def test_a_stock_trainer_replays_the_rows_that_an_earlier_release_made(tmp_path, looked_at, workers):
    wanted = rows(turns(packing=UNSHARED))[looked_at:]
    assert rows(turns())[looked_at:][2:4] != wanted[2:4]
    train("stock", turns(packing=UNSHARED), tmp_path, max_steps=1, save_strategy="steps", save_steps=1)
    data = turns()
    rows(data, looked_at)
    seen, _ = train("stock", data, tmp_path, True, max_steps=2, dataloader_num_workers=workers)
    assert seen == inputs_of(wanted[2:4])


def test_accelerate_goes_on_in_the_merged_rows_of_a_state():
    from accelerate.data_loader import prepare_data_loader

    first = turns()
    rows(first, 2)
    loader = torch.utils.data.DataLoader(turns(state=first.state_dict()))
    seen = [inputs["input"][0].tolist() for inputs, _ in prepare_data_loader(loader)]
    assert seen == inputs_of(rows(first))


@pytest.mark.parametrize(("switch", "packing"), [(8, UNSHARED), (16, PackingConfig())])
def test_the_mixin_merges_only_where_that_keeps_a_documents_frequencies(tmp_path, switch, packing):
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "original_max_position_embeddings": switch}
    rope |= {"factor": 2.0, "short_factor": [1.0] * 4, "long_factor": [2.0] * 4}
    model = tiny_model("llama", head_dim=8, rope_parameters=rope)
    arguments = transformers.TrainingArguments(str(tmp_path), max_steps=1, use_cpu=True)
    trainer = type("Streamed", (StreamMixin, transformers.Trainer), {})(model, arguments, None, turns())
    seen = [row for batch in trainer.get_train_dataloader() for row in batch["input_ids"][:, :-1].tolist()]
    assert list(filter(any, seen)) == inputs_of(rows(turns(packing=packing)))


def test_finite_data_ends_the_run_and_is_evaluated_whole(tmp_path):
    wanted = rows(stream())
    settings = {"max_steps": 99, "save_strategy": "steps", "save_steps": 99, "per_device_eval_batch_size": 99}
    seen, trainer = train("trainer", stream(), tmp_path, batch=1, eval_data=stream(), **settings)
    assert seen == inputs_of(wanted)
    for _ in range(2):
        assert trainer.evaluate()["eval_loss"] == pytest.approx(loss_alone(trainer.model, wanted), abs=1e-4)
    with pytest.raises(UserError, match="never end"):
        trainer.evaluate(stream(infinite=True))


def test_a_checkpoint_without_the_place_is_refused(tmp_path):
    train("stock", stream(), tmp_path, max_steps=1, save_strategy="steps", save_steps=1)
    with pytest.raises(UserError, match="loader_state.json.*ignore_data_skip"):
        train("trainer", stream(), tmp_path, True)
    assert train("trainer", stream(), tmp_path, True, ignore_data_skip=True)[0] == inputs_of(
        rows(stream(), 6)
    )


def test_data_parallel_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(transformers.TrainingArguments, "n_gpu", 2)
    with pytest.raises(UserError, match="torchrun --nproc_per_node=2"):
        train("trainer", stream(), tmp_path)


def test_a_stock_trainer_that_dispatches_its_batches_is_refused(tmp_path):
    with pytest.raises(UserError, match="StreamMixin"):
        train("stock", stream(), tmp_path, accelerator_config=None)


class Wrapped(torch.utils.data.IterableDataset):
    def __init__(self, inner):
        self.inner = inner

    def __iter__(self):
        return iter(self.inner)


@pytest.mark.parametrize(("wrap", "workers"), [(lambda data: data, 0), (lambda data: data, 1), (Wrapped, 0)])
def test_accelerate_shards_the_rows_once_and_leaves_other_datasets_alone(wrap, workers):
    from accelerate.data_loader import prepare_data_loader

    seen, other_rows = [], rows(stream(1, 2), 2)
    for rank in range(2):
        loader = torch.utils.data.DataLoader(wrap(stream(rank, 2)), batch_size=3, num_workers=workers)
        for inputs, _ in prepare_data_loader(loader, num_processes=2, process_index=rank):
            seen += inputs["input"].tolist()
            if wrap is not Wrapped:
                assert inputs_of(rows(stream(1, 2), 2)) == inputs_of(other_rows)
    assert sorted(filter(any, seen)) == sorted(inputs_of(rows(stream())))


LANES = {"infinite": True, "packing": PackingConfig(lanes=2)}


def one_of_two_ranks(folder):
    rank, results = int(os.environ["RANK"]), {}
    steps = -(-len(rows(stream())) // 6)
    results["stock"] = train("stock", stream(rank, 2), folder, batch=3, max_steps=steps)
    results["sft"] = train("sft", stream(**LANES), folder, save_strategy="steps", save_steps=2)
    results["finite"] = train("trainer", stream(), folder, batch=3, max_steps=99)
    found = {name: (seen, losses(trainer)) for name, (seen, trainer) in results.items()}
    (folder / f"{rank}.json").write_text(json.dumps(found))


def test_two_processes_see_each_row_once_and_resume_on_one(tmp_path, python):
    subprocess.run([*launcher(python), "-m", "tests.hf.test_stream", tmp_path], check=True, timeout=600)
    first, second = (json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2))
    model, finite, endless = tiny_model("llama"), rows(stream()), rows(stream(**LANES), 16)
    assert len(finite) % 6
    for name in first:
        wanted, batch = (endless, 4) if name == "sft" else (finite, 6)
        assert sorted(filter(any, first[name][0] + second[name][0])) == sorted(inputs_of(wanted)), name
        by_step = [loss_alone(model, wanted[at : at + batch]) for at in range(0, len(wanted), batch)]
        assert first[name][1] == pytest.approx(by_step, abs=1e-3), name
    seen, _ = train("sft", stream(**LANES), tmp_path, str(tmp_path / "checkpoint-2"), batch=4)
    assert sorted(seen) == sorted(inputs_of(endless[8:]))


if __name__ == "__main__":
    one_of_two_ranks(Path(sys.argv[1]))
    gc.collect()
    torch.distributed.destroy_process_group()


def weighted(*weights):
    return datasets.Dataset.from_dict({"text": TEXTS[: len(weights)], "weight": weights})


def test_the_collator_refuses_weights_and_branches_by_name():
    collator = PackedCausalLMCollator(PAD)
    with pytest.raises(UserError, match="has loss_weights"):
        collator(list(stream(data=weighted(1, 2))))
    [(inputs, labels)] = stream(data=weighted(1, 0))
    assert (collator([(inputs, labels)])["labels"] != -100).sum() == len(TEXTS[0].split()) + 1
    with pytest.raises(UserError, match="has shared_lens"):
        collator([(inputs | {"shared_lens": torch.eye(16, dtype=torch.int64)[1]}, labels)])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"packing": PackingConfig(share_prefixes="merge")}, "packing.share_prefixes is 'merge'"),
        ({"packing": PackingConfig(share_prefixes="tree")}, "packing.share_prefixes is 'tree'"),
        ({"loss_reduction": "record"}, "loss_reduction is 'record'"),
        ({"data": weighted(1, 0.5)}, "has loss_weights"),
    ],
)
def test_a_trainer_refuses_weights_whatever_its_collator(tmp_path, settings, message):
    def collate(rows):
        return {"input_ids": rows[0][0]["input"][None], "labels": rows[0][0]["input"][None]}

    arguments = transformers.TrainingArguments(str(tmp_path), max_steps=1, use_cpu=True, save_strategy="no")
    streamed = type("Streamed", (StreamMixin, transformers.Trainer), {})
    with pytest.raises(UserError, match=message):
        streamed(tiny_model("llama"), arguments, collate, stream(**settings)).train()
