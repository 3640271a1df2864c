"""Runs the real trainer for tests: forked, which costs little, or under torchrun where that is the point."""

import json
import os
import subprocess
import sys
import time
import warnings
from dataclasses import dataclass, replace
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp

from tests.support.forked import start_ranks, wait_for
from torchtitan_packing import HuggingFaceTextDataset
from torchtitan_packing.config import parse_config
from torchtitan_packing.training.plan import plan_preview

ROOT = Path(__file__).resolve().parents[2]
PATIENCE = 240
SMALL = "--debug.seed 1 --training.seq_len 32 --training.steps 6 --packing.window_rows 8"
# These hold whatever the data and the model.
AS_IN_THE_DEMO = "--checkpoint.no_enable --lr_scheduler.warmup_steps 5 --metrics.log_freq 1"
TWO_RANKS = "--standalone --nproc_per_node=2"
ENVIRONMENT = os.environ | {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}


@dataclass
class Run:
    folder: Path
    statuses: list
    output: str
    lines: list

    def column(self, key):
        return [line[key] for line in self.lines if key in line]

    @property
    def exact(self):
        """What must come out the same, bit for bit, however the run was stopped."""
        keys = ("step", "loss", "grad_norm", "lr", "targets", "fill", "tokens_seen", "val_loss", "skipped")
        return [{key: line[key] for key in keys if key in line} for line in self.lines]

    @property
    def saved(self):
        return sorted(os.listdir(self.folder / "checkpoint"))

    def tensors(self, step):
        return tensors(self.folder / "checkpoint" / f"step-{step}")


def flags_for(folder, flags):
    """Words are split at spaces, bar those in a list."""
    words = [word for part in (SMALL, *flags) for word in (part.split() if isinstance(part, str) else part)]
    demo = [] if "--job.config_file" in words else AS_IN_THE_DEMO.split()
    return ["--job.dump_folder", str(folder), *demo, *map(str, words)]


def metrics(folder):
    file = folder / "metrics.jsonl"
    return [json.loads(line) for line in file.read_text().splitlines()] if file.exists() else []


def start(folder, *flags, ranks=1, prepare=None):
    folder.mkdir(exist_ok=True)
    log = folder / f"{time.monotonic_ns()}.log"
    log.touch()
    return start_ranks(flags_for(folder, flags), ranks, log, prepare), log


def attempt(folder, *flags, ranks=1, prepare=None):
    processes, log = start(folder, *flags, ranks=ranks, prepare=prepare)
    return Run(folder, wait_for(processes, PATIENCE), log.read_text(), metrics(folder))


def train(folder, *flags, ranks=1, prepare=None):
    run = attempt(folder, *flags, ranks=ranks, prepare=prepare)
    assert run.statuses == [0] * ranks, run.output
    return run


def refusal(folder, *flags, ranks=1, prepare=None):
    """The one message with which every rank ends."""
    run = attempt(folder, *flags, ranks=ranks, prepare=prepare)
    assert run.statuses == [1] * ranks, run.output
    return only_error(run.output)


def planned_rows(words, state=None):
    """The rows that a job with these flags trains on in its first stage."""
    plan, inputs = plan_preview(parse_config(words))
    dataset = HuggingFaceTextDataset.of(replace(inputs.listed(plan.stages[0]), is_preview=False))
    if state:
        dataset.load_state_dict(state)
    return dataset


def only_error(output):
    assert "Traceback" not in output and output.count("error: ") == 1, output
    return output.partition("error: ")[2].strip()


def spawn(command, log, **variables):
    with log.open("w") as file:
        return subprocess.Popen(command, stdout=file, stderr=file, cwd=ROOT, env=ENVIRONMENT | variables)


def launcher(python=sys.executable, options=TWO_RANKS):
    """The start of a torchrun command, in which `python` runs both torchrun and its ranks."""
    return ["env", f"PYTHON_EXEC={python}", python, "-m", "torch.distributed.run", *options.split()]


def torchrun(folder, *flags, python=sys.executable, options=TWO_RANKS):
    return [*launcher(python, options), "-m", "torchtitan_packing.train", *flags_for(folder, flags)]


def wait_for_text(log, text):
    deadline = time.monotonic() + PATIENCE
    while text not in log.read_text():
        assert time.monotonic() < deadline and "rror: " not in log.read_text(), log.read_text()
        time.sleep(0.01)


def tensors(checkpoint):
    """All tensors of a checkpoint, read by PyTorch alone."""
    entries = dcp.FileSystemReader(checkpoint).read_metadata().state_dict_metadata
    result = {
        name: torch.empty(entry.size, dtype=entry.properties.dtype)
        for name, entry in entries.items()
        if isinstance(entry, dcp.TensorStorageMetadata)
    }
    with warnings.catch_warnings(action="ignore"):
        dcp.load(result, checkpoint_id=checkpoint, no_dist=True)
    return result


def differing(ours, theirs):
    return [name for name in theirs if not torch.equal(ours[name], theirs[name])]


def write_records(file, documents):
    file.write_text("".join(json.dumps({"input_ids": ids}) + "\n" for ids in documents))
    return file


def documents(count, first_id=10, ids=400):
    """Documents of 3 to 25 tokens, all different."""
    return [[first_id + (7 * n + i) % ids for i in range(3 + 5 * n % 23)] for n in range(count)]
