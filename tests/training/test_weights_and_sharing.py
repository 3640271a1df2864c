"""Random documents with twins, prefixes and weights, in the real trainer, against each document alone.

Every step is an example. A run records its steps' records, weights and gradients, and plain code repeats them.
"""

import json
import os
import random
from functools import partial
from typing import NamedTuple

import pytest
import torch
import torch.nn.functional as F
from torch.nn.utils.rnn import pad_sequence

from tests.model.reference import looped_mask, small_config
from tests.model.transformers.saved import load, save
from tests.support.forked import free_port
from tests.training.launch import flags_for, metrics, train
from tests.training.one_rank import gradients, whole
from torchtitan_packing import Decoder
from torchtitan_packing.data.loader import StepLoader
from torchtitan_packing.train import main
from torchtitan_packing.training import job

SHARING = ["off"] + ["merge"] * 2 + ["tree"] * 3
Z_LOSS = 0.01
COMMON = f"""--training.global_batch_size 4 --training.local_batch_size 2 --training.max_norm inf
    --training.steps {len(SHARING)} --training.z_loss {Z_LOSS} --optimizer.lr 0.003 --model.hf_assets_path builtin
    --packing.share_prefixes off --validation.freq 100
    --training.stages [{{start_step=2,share_prefixes="merge"}},{{start_step=4,share_prefixes="tree"}}]"""
DECODER = "--model.flavor tiny_mixed --model.overrides {sliding_window=5,attention_chunk=7,vocab_size=900}"


class Case(NamedTuple):
    model: str
    backend: str
    ranks: int
    scale: float = 1.0
    """A factor on all weights. With a small one, a step's weights sum to less than 1."""
    reduction: str = "token"
    context: int = 1

    def __str__(self):
        return "-".join(map(str, self))


# FlexAttention has no backward pass on a CPU.
CASES = [
    Case("decoder", "sdpa", 1, scale=1e-4),
    Case("decoder", "varlen", 1, reduction="record"),
    Case("decoder", "sdpa", 2, context=2),
    Case("decoder", "varlen", 2),
    Case("qwen3", "sdpa", 1),
    Case("qwen3", "varlen", 1),
    Case("qwen3", "sdpa", 2, reduction="record"),
    Case("qwen3", "varlen", 2, scale=1e-4),
]


def random_records(rng, scale):
    """Each record is a twin, a prefix, a continuation or a branch of the one before, or a new document."""

    def tokens(least):
        return [rng.randrange(3, 250) for _ in range(rng.randint(least, 6))]

    records = []
    ids = tokens(3)
    for _ in range(40):
        start = ids[: rng.randint(2, len(ids))]
        ids = rng.choice([ids, start, ids + tokens(1), start + tokens(1), start + tokens(1), tokens(3)])[:20]
        first_target = rng.choice([1, rng.randrange(1, len(ids))])
        labels = [-100 if n < first_target or rng.random() < 0.1 else token for n, token in enumerate(ids)]
        labels[-1] = ids[-1]
        weight = scale * rng.choice([1, 1, 1, 2, 0, rng.uniform(0.1, 3)])
        records.append({"input_ids": ids, "labels": labels, "weight": weight})
    return records


def records_of(case):
    """Those of two sources, and of a validation set."""
    rng = random.Random(str(case))
    return [random_records(rng, case.scale) for _ in range(3)]


def flags_of(root, case):
    first, second, held_out = (root / f"{case}-{number}.jsonl" for number in range(3))
    data = [
        "--training.mix",
        f'[{{dataset="{first}"}},{{dataset="{second}"}}]',
        "--validation.dataset",
        held_out,
    ]
    model = DECODER if case.model == "decoder" else ["--checkpoint.initial_load_path", root / case.model]
    own = f"""--model.attn_type {case.backend} --training.loss_reduction {case.reduction}
        --parallelism.context_parallel_degree {case.context} --validation.local_batch_size 16"""
    return flags_for(root / str(case), [COMMON, model, own, data])


def record_run(root, case, patch):
    """Trains, and saves what this rank saw at each update."""
    build_optimizer = job.build_optimizer
    draw = StepLoader.__next__
    drawn = []
    updates = []

    def drawing(loader):
        drawn.append(draw(loader))
        return drawn[-1]

    def record(model, *_):
        step = drawn[-1]
        pieces = [piece for row in step.rows for piece in row]
        update = {
            "records": [(piece.epoch, piece.source, piece.record) for piece in pieces],
            "saved": sum(piece.length for piece in pieces) - step.tokens,
            "has_branches": any("shared_lens" in inputs for inputs, _ in step.batches),
            "weights": {
                name: value.detach().clone() for name, value in whole(model.named_parameters()).items()
            },
            "gradients": {name: value.clone() for name, value in gradients(model).items()},
        }
        updates.append(update)

    def building(model, *args):
        optimizer = build_optimizer(model, *args)
        optimizer.register_step_pre_hook(partial(record, model))
        return optimizer

    patch.setattr(StepLoader, "__next__", drawing)
    patch.setattr(job, "build_optimizer", building)
    assert main(flags_of(root, case)) == 0, case
    torch.save(updates, root / f"{case}-{os.environ.get('RANK', 0)}.pt")


def record_runs(root, cases, ports):
    """Importing transformers costs more than these runs, so one process makes them all."""
    for case, port in zip(cases, ports):
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("MASTER_PORT", str(port))
            record_run(root, case, patch)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("sharing")
    layers = ["full_attention", "sliding_attention"]
    save("qwen3", root / "qwen3", num_hidden_layers=2, layer_types=layers, sliding_window=5)
    for case in CASES:
        for number, records in enumerate(records_of(case)):
            (root / f"{case}-{number}.jsonl").write_text("".join(json.dumps(r) + "\n" for r in records))
    for ranks in (1, 2):
        cases = [case for case in CASES if case.ranks == ranks]
        runs = partial(record_runs, root, cases, [free_port() for _ in cases])
        train(root / f"on-{ranks}", "--training.steps 1", ranks=ranks, prepare=runs)
    return root


def updates_of(root, case):
    """For each step, what each data-parallel rank saw."""
    ranks = range(0, case.ranks, case.context)
    return list(zip(*(torch.load(root / f"{case}-{rank}.pt") for rank in ranks)))


def plain_model(root, case):
    return (
        Decoder(small_config(vocab_size=900, attn_type="sdpa"))
        if case.model == "decoder"
        else load(root / "qwen3")
    )


def plain_sums(model, weights, records):
    """Returns each record's summed loss, summed z-loss and targets. It has a padded row of its own."""
    model.load_state_dict({name.removeprefix("lm."): value for name, value in weights.items()})
    model.zero_grad()
    tokens = pad_sequence([torch.tensor(r["input_ids"][:-1]) for r in records], batch_first=True)
    labels = pad_sequence([torch.tensor(r["labels"][1:]) for r in records], True, -100)
    if isinstance(model, Decoder):
        config = model.config
        masks = {
            kind: looped_mask([[tokens.shape[1]]], True, *config.reach(kind)) for kind in config.layer_kinds
        }
        logits = model(tokens, {kind: mask.expand(len(tokens), -1, -1, -1) for kind, mask in masks.items()})
    else:
        logits = model(input_ids=tokens, use_cache=False).logits
    losses = F.cross_entropy(logits.double().mT, labels, reduction="none")
    z_losses = logits.double().logsumexp(-1).square() * (labels != -100)
    return losses.sum(1), z_losses.sum(1), (labels != -100).sum(1)


@pytest.mark.parametrize("case", CASES, ids=str)
def test_every_step_has_the_loss_and_gradients_of_separate_documents(root, case):
    model = plain_model(root, case)
    given = records_of(case)
    lines = [line for line in metrics(root / str(case)) if "loss" in line]
    for line, ranks in zip(lines, updates_of(root, case), strict=True):
        places = [place for rank in ranks for place in rank["records"]]
        records = [given[source][number] for _, source, number in places]
        losses, z_losses, targets = plain_sums(model, ranks[0]["weights"], records)
        weights = torch.tensor([record["weight"] for record in records], dtype=torch.float64)
        if case.reduction == "record":
            weights /= targets
        (weights @ (losses + Z_LOSS * z_losses) / (weights * targets).sum()).backward()

        for name, gradient in ranks[0]["gradients"].items():
            right = model.get_parameter(name.removeprefix("lm.")).grad
            assert (gradient - right).norm() <= 1e-5 * right.norm(), (line["step"], name)
        sources = torch.tensor([source for _, source, _ in places])
        parts = zip(
            [line, *line["sources"].values()], [sources >= 0, sources == 0, sources == 1], strict=True
        )
        for figures, own in parts:
            loss = (weights * losses)[own].sum() / (weights * targets)[own].sum()
            assert figures["loss"] == pytest.approx(loss.item(), rel=1e-5)
            assert figures["targets"] == targets[own].sum()
        assert line["z_loss"] == pytest.approx(
            (weights @ z_losses / (weights * targets).sum()).item(), rel=1e-5
        )


@pytest.mark.parametrize("case", CASES, ids=str)
def test_each_stage_shares_as_it_says_and_the_first_epoch_has_each_record_once(root, case):
    steps = updates_of(root, case)
    for sharing in dict.fromkeys(SHARING):
        seen = [rank for own, ranks in zip(SHARING, steps, strict=True) if own == sharing for rank in ranks]
        assert any(rank["saved"] for rank in seen) == (sharing != "off")
        assert any(rank["has_branches"] for rank in seen) == (sharing == "tree")
    trained = [place for ranks in steps for rank in ranks for place in rank["records"] if place[0] == 0]
    sources = enumerate(records_of(case)[:2])
    assert sorted(trained) == [
        (0, s, n) for s, own in sources for n, record in enumerate(own) if record["weight"]
    ]


@pytest.mark.parametrize("case", CASES, ids=str)
def test_validation_counts_each_target_once(root, case):
    line = next(line for line in metrics(root / str(case)) if "val_loss" in line)
    after_step_1 = updates_of(root, case)[1][0]["weights"]
    records = [record for record in records_of(case)[2] if record["weight"]]
    losses, _, targets = plain_sums(plain_model(root, case), after_step_1, records)
    assert line["val_targets"] == targets.sum()
    assert line["val_loss"] == pytest.approx((losses.sum() / targets.sum()).item(), rel=1e-5)
