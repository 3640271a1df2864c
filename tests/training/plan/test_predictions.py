"""For random configs, the plan's steps, shares, epochs and learning rates are those of the run, on any ranks."""

import os
import random
import sys
from collections import Counter
from functools import partial
from pathlib import Path

import pytest

from tests.support.forked import free_port
from tests.training.launch import attempt, metrics, write_records
from tests.training.plan.jobs import SMALL, preview, words
from tests.training.releases import release
from torchtitan_packing.errors import UserError
from torchtitan_packing.train import main as train_main

CONFIGS = 20
SEQ_LENS = (16, 24, 48)


def random_job(rng, root):
    def mix():
        weights = rng.choice([None, (1, 9), (1, 2, 3)])
        tables = (
            f"{{dataset='{root}/{name}.jsonl'{f',weight={rng.choice(weights)}' if weights else ''}}}"
            for name in rng.sample("abc", rng.randint(1, 3))
        )
        return f"[{','.join(tables)}]"

    def some(*choices):
        return [choice for choice in choices if rng.random() < 0.4]

    is_fine_tune = rng.random() < 0.5
    flags = [f"--checkpoint.initial_load_path {root}/base --debug.seed 0" if is_fine_tune else SMALL]
    flags += [f"--training.mix {mix()} --training.seq_len {rng.choice(SEQ_LENS)}"]
    flags += some(
        f"--training.epochs {rng.randint(1, 2)}",
        f"--training.local_batch_size {rng.randint(1, 5)}",
        "--lr_scheduler.decay_type cosine",
        "--lr_scheduler.decay_ratio 0.5",
        "--packing.strategy none",
        "--packing.overflow truncate",
    )
    starts = sorted(rng.sample(range(2, 7), rng.choice([0, 0, 1, 2])))
    if starts or not is_fine_tune or rng.random() < 0.3:
        flags += [f"--training.global_batch_size {rng.randint(2, 7)}"]
    is_counted = any("epochs" in flag for flag in flags)
    if starts or not (is_fine_tune or is_counted) or rng.random() < 0.3:
        flags += [f"--training.steps {rng.choice([8, 10_000 if is_counted else 12])}"]
    stages = (
        [
            f"start_step={start}",
            *some(f"mix={mix()}", f"seq_len={rng.choice(SEQ_LENS)}", "global_batch_size=5"),
        ]
        for start in starts
    )
    flags += [f"--training.stages [{','.join('{' + ','.join(stage) + '}' for stage in stages)}]"]
    return [*flags, "--metrics.log_freq 1 --checkpoint.no_enable"]


def train_all(jobs):
    """One start of the ranks serves all jobs."""
    for port, flags in jobs:
        os.environ["MASTER_PORT"] = str(port)
        assert train_main(flags) == 0
    sys.exit(0)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("predictions")
    rng = random.Random(0)
    for name, count, longest in ("a", 12, 12), ("b", 20, 30), ("c", 8, 70):
        write_records(root / f"{name}.jsonl", [[ord(name)] * rng.randint(3, longest) for _ in range(count)])
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(root)
        release("llama", num_hidden_layers=1, hidden_size=8, intermediate_size=8)
    return root


@pytest.fixture(scope="module")
def jobs(root):
    """Those whose stages can all be reached."""
    found = []
    rng = random.Random(1)
    while len(found) < CONFIGS:
        flags = random_job(rng, root)
        try:
            preview(*flags)
            found.append(flags)
        except UserError as error:
            assert "the data ends" in str(error)
    return found


def tokens_of_an_epoch(name, stage):
    lengths = [line.count(",") for line in Path(name).read_text().splitlines()]
    is_cut = stage.data.packing.overflow == "truncate"
    return sum(min(length, stage.data.seq_len) if is_cut else length for length in lengths)


def check_stage(stage, lines):
    assert {line["global_batch_size"] for line in lines} == {stage.batch.global_rows}
    tokens = Counter()
    for line in lines:
        tokens.update({name: source["targets"] for name, source in line["sources"].items()})
    # A source gives whole rows, and those that a stage happens to get are fuller or emptier than the mean.
    rows = len(lines) * stage.batch.global_rows
    margin = stage.data.seq_len * (1.5 + rows**0.5 / 3)
    for source in stage.sources:
        assert source.share == pytest.approx(
            tokens[source.name] / tokens.total(), abs=margin / tokens.total()
        )
        epoch = tokens_of_an_epoch(source.name, stage)
        assert source.epochs == pytest.approx(tokens[source.name] / epoch, abs=margin / epoch)


@pytest.mark.parametrize("ranks", [1, 2, 3])
def test_the_plan_predicts_the_run(jobs, ranks, tmp_path):
    runs = [
        (free_port(), [*words(flags), "--job.dump_folder", f"{tmp_path}/{n}"]) for n, flags in enumerate(jobs)
    ]
    started = attempt(tmp_path, ranks=ranks, prepare=partial(train_all, runs))
    assert started.statuses == [0] * ranks, started.output[-3000:]
    for number, flags in enumerate(jobs):
        print(*flags)
        plan = preview(*flags, ranks=ranks)
        lines = metrics(tmp_path / str(number))
        assert plan.steps == preview(*flags, ranks=1).steps
        assert [line["step"] for line in lines] == list(range(1, plan.steps + 1))
        assert [line["lr"] for line in lines] == [plan.learning_rate.at(line["step"]) for line in lines]
        assert lines[-1]["lr"] < plan.learning_rate.peak or plan.steps < 4
        for stage in plan.stages:
            check_stage(stage, lines[stage.start_step - 1 : stage.last_step])
