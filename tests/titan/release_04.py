"""The tests that `test_flat_loader.py` runs in a process with torchtitan 0.4."""

import json
from dataclasses import replace
from functools import partial
from itertools import islice

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed import pipelining

from tests.titan.records import write_records
from torchtitan_packing import HuggingFaceTextDataset, HuggingFaceTokenizer, PackingConfig, UserError

# The release imports these from a newer torch, for pipelines of experts. Nothing here calls them.
for name in ("analyze_pipeline_activation_liveness", "PipelineStageInfo"):
    vars(pipelining).setdefault(name, type(name, (), {}))

from torchtitan.components import tokenizer as titan_tokenizer  # noqa: E402
from torchtitan.models.common.attention import attention  # noqa: E402

from torchtitan_packing.titan import PackedDataLoader  # noqa: E402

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
    from torchtitan.config import ParallelismConfig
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
        ({"tokens": 48}, "multiple of training.max_context_length"),
        ({"max_num_documents": 1}, "max_num_documents is 1"),
    ],
)
def test_refusals(file, settings, message):
    with pytest.raises(UserError, match=message):
        next(iter(build(file, **settings)))
