"""The loader for torchtitan 0.4 and 0.5. They need a newer torch, so `scripts/test_torch_range.sh` runs this."""

import json
import subprocess
import sys
from dataclasses import replace
from functools import partial
from itertools import islice

import pytest
import torch
import torch.distributed.checkpoint as dcp

from tests.titan.records import write_records
from tests.training.launch import ENVIRONMENT, ROOT
from torchtitan_packing import HuggingFaceTextDataset, HuggingFaceTokenizer, PackingConfig, UserError

pytest.importorskip("torchtitan", minversion="0.4")
from torchtitan.components import tokenizer as titan_tokenizer
from torchtitan.components.data.loader import BaseDataLoader
from torchtitan.models.common.attention import attention

from torchtitan_packing.titan import PackedDataLoader

TOKENIZER = HuggingFaceTokenizer("builtin")


@pytest.fixture
def file(tmp_path):
    write_records(tmp_path / "train.jsonl", 40, seed=0)
    return str(tmp_path / "train.jsonl")


def build(file, rank=0, ranks=1, tokens=64, **settings):
    return PackedDataLoader.Config(dataset=file, **settings).build(
        dp_world_size=ranks,
        dp_rank=rank,
        tokenizer=titan_tokenizer.HuggingFaceTokenizer.Config().build(tokenizer_path=str(TOKENIZER.folder)),
        max_context_length=32,
        num_tokens_per_microbatch=tokens,
    )


def test_its_masks_find_our_segments(file):
    rows = list(HuggingFaceTextDataset(file, None, TOKENIZER, 32))
    batches = list(build(file, tokens=32 * len(rows), repeat=False))
    lengths = torch.cat([row["seq_lens"][row["seq_lens"] > 0] for row, _ in rows])
    (batch,), labels = batches, torch.cat([labels for _, labels in rows])
    metadata = attention.create_varlen_metadata_for_document(batch.positions, padding_mask=batch.padding_mask)
    assert torch.equal(metadata.cu_seq_q.diff().long(), lengths)
    assert torch.equal(batch.labels, labels) and batch.loss_token_counts == (labels != -100).sum()
    assert (batch.labels[batch.padding_mask] == -100).all()
    assert batch.routing_token_counts.tolist() == [(~batch.padding_mask).sum()]


@pytest.mark.parametrize(("own_limit", "most"), [(0, 4), (3, 4), (1, 2)])
@pytest.mark.parametrize("order", ["stream", "global"])
def test_rows_are_packed_to_max_num_documents_and_lose_nothing(file, order, own_limit, most):
    def documents(batch):
        return int(((batch.positions == 0) & ~batch.padding_mask).sum())

    free = list(build(file, repeat=False))
    packing = PackingConfig(order=order, max_documents=own_limit)
    limited = list(build(file, repeat=False, max_num_documents=5, packing=packing))
    assert max(map(documents, free)) > 5 and max(map(documents, limited)) == most
    assert sum(batch.loss_token_counts for batch in limited) == sum(batch.loss_token_counts for batch in free)
    for batch in limited:  # It asserts that the documents and the padding fit its fixed shape.
        attention.create_varlen_metadata_for_document(
            batch.positions, padding_mask=batch.padding_mask, max_num_documents=5, max_context_length=32
        )


def test_replacing_keeps_what_the_model_needs_of_a_recipes_loader():
    old = BaseDataLoader.Config(max_num_documents=16, num_mtp_layers=2)
    new = PackedDataLoader.replacing(old, dataset="web")
    assert (new.dataset, new.max_num_documents, new.num_mtp_layers) == ("web", 16, 2)
    assert PackedDataLoader.replacing(old, max_num_documents=64).max_num_documents == 64


def test_the_validator_can_copy_its_config_and_the_trainer_log_it(file):
    config = replace(PackedDataLoader.Config(dataset=file, packing=PackingConfig(seed=3)), repeat=False)
    assert json.loads(json.dumps(config.to_dict()))["packing"]["seed"] == 3


def test_padding_is_marked(tmp_path):
    (tmp_path / "one.jsonl").write_text('{"input_ids": [5, 6, 7, 8]}')
    (batch,) = build(str(tmp_path / "one.jsonl"), repeat=False, num_mtp_layers=1)
    assert batch.padding_mask.tolist() == [False] * 3 + [True] * 61
    assert batch.positions.tolist() == [0, 1, 2, *range(29), *range(32)]
    assert batch.loss_token_counts.tolist() == [3, 2]


@torch.no_grad()
def test_its_llama_gives_per_document_logits(file):
    from torchtitan.config.parallelism import ParallelismConfig
    from torchtitan.models.llama3 import build_model_config

    config = build_model_config(
        "debugmodel", parallelism=ParallelismConfig(), seq_len=64, attn_backend="flex"
    )
    model, batch = config.build(), next(iter(build(file)))
    model.init_states()

    def logits(tokens, positions):
        return model(tokens, positions, model._get_attention_metadata(positions))

    starts = (batch.positions == 0).nonzero().flatten()[1:]
    with torch.compiler.set_stance("force_eager"):
        alone = torch.cat([logits(ids, torch.arange(len(ids))) for ids in batch.input.tensor_split(starts)])
        packed, leaking = logits(batch.input, batch.positions), logits(batch.input, torch.arange(64))
    assert (packed - alone).abs().max() < 1e-4 < (leaking - alone).abs().max()


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize("order", ["stream", "global"])
def test_a_checkpoint_resumes_at_another_degree(file, tmp_path, order):
    make = partial(build, file, packing=PackingConfig(order=order))

    def rows(loader, count):
        return [row.tolist() for batch in islice(loader, count) for row in batch.input.view(-1, 32)]

    first, unbroken = make(tokens=128), rows(make(tokens=128), 3)
    rows(first, 2)
    dcp.save({"dataloader": first}, checkpoint_id=tmp_path / "step-2")
    resumed = [make(rank, 2) for rank in range(2)]
    for loader in resumed:
        dcp.load({"dataloader": loader}, checkpoint_id=tmp_path / "step-2")
    assert sorted(rows(resumed[0], 1) + rows(resumed[1], 1)) == sorted(unbroken[8:])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"packing": PackingConfig(reset_positions=False)}, "packing.reset_positions is off"),
        ({"packing": PackingConfig(mask_documents=False)}, "packing.mask_documents is off"),
        ({"tokens": 48}, "multiple of model.max_context_length"),
        ({"max_num_documents": 1}, "max_num_documents is 1.*2 rows"),
    ],
)
def test_refusals(file, settings, message):
    with pytest.raises(UserError, match=message):
        next(iter(build(file, **settings)))


DENSE = {
    "fsdp": {"data": 2, "save": True},
    "tensor": {"tensor": 2},
    "pipeline": {"pipeline": 2},
    "context": {"context": 2},
    "resumed": {"resume": "fsdp"},
}
# torchtitan wants experts split wherever tensors are.
EXPERTS = DENSE | {"tensor": {"tensor": 2, "expert": 2}, "expert": {"data": 2, "expert": 2}}
JOBS = {
    "llama3": DENSE | {"resumed_as_pipeline": {"resume": "fsdp", "pipeline": 2}},
    "deepseek_v3": EXPERTS,
    "deepseek_v3_mtp": {"expert": EXPERTS["expert"]},
    "qwen3_5": EXPERTS,
}


@pytest.mark.parametrize("model", JOBS)
def test_its_trainer_gives_the_steps_of_one_rank_under_each_parallelism(tmp_path, subtests, model):
    write_records(tmp_path / "train.jsonl", 60, seed=0)
    jobs = json.dumps({"one": {}} | JOBS[model])
    command = [sys.executable, "-m", "tests.titan.on_cpu_flat", tmp_path, model, jobs]
    done = subprocess.run(command, cwd=ROOT, env=ENVIRONMENT, capture_output=True, text=True)

    def metrics(name):
        assert (tmp_path / f"{name}.json").exists(), done.stdout + done.stderr[-6000:]
        return json.loads((tmp_path / f"{name}.json").read_text())

    one = metrics("one")
    assert len(one["loss"]) == 3 and abs(one["loss"][1] - one["loss"][2]) > 0.01  # Another batch would show.
    for name, options in JOBS[model].items():
        with subtests.test(name):
            for key in ("loss", "grad_norm", "validation_metrics/loss"):
                wanted = one[key][int("resume" in options) :]
                assert metrics(name)[key] == pytest.approx(wanted, rel=1e-3), key
