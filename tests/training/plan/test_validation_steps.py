"""`validation.steps` scores the same rows on any number of ranks."""

import shutil
from pathlib import Path

from tests.released import record
from tests.training import launch
from tests.training.plan.jobs import SMALL
from torchtitan_packing.config import parse_config
from torchtitan_packing.training.plan import plan_preview

RELEASED = Path(record.__file__).parent / "2f16523"


def test_the_same_targets_are_scored_after_a_change_of_ranks_and_batch(tmp_path):
    flags = f"{SMALL} --checkpoint.enable --checkpoint.keep_best --training.global_batch_size 4"
    flags += " --validation.enable --validation.steps 3"
    launch.train(tmp_path, flags, "--training.steps 1 --training.local_batch_size 4")
    run = launch.train(tmp_path, flags, "--training.steps 2 --training.local_batch_size 1", ranks=2)
    before, after = run.column("val_targets")
    assert before == after


def test_a_run_of_an_earlier_release_counts_on_each_rank(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(RELEASED, tmp_path / "released"))
    flags = [*record.RUNS["lora"].split(), "--validation.steps", "3", "--validation.local_batch_size", "2"]
    for folder, rows in ("runs/lora", 3 * 2 * 4), ("new", 3 * 2):
        plan, _ = plan_preview(parse_config([*flags, "--job.dump_folder", folder]), 4, reading="listing")
        assert plan.validation.most_rows(4) == rows
