"""Runs the trainer and the commands in this process, in the test's working folder."""

import contextlib
import io
import json
import shlex
from pathlib import Path

from tests.training.launch import documents, metrics, write_records
from torchtitan_packing.cli.main import main
from torchtitan_packing.config import parse_config
from torchtitan_packing.train import main as train_main
from torchtitan_packing.training.plan import plan_preview
from torchtitan_packing.training.trainer import Trainer

SMALL = "--model.dim 8 --model.n_heads 1 --model.n_kv_heads 1 --model.n_layers 1 --debug.seed 0"
SHORT_ROWS = f"{SMALL} --training.seq_len 32"


def words(flags):
    """Words are split at spaces, and keep their quotes, which TOML needs."""
    return " ".join(flags).split()


def train(*flags):
    return train_main(words(flags))


def refusal(*flags, command=train_main):
    with contextlib.redirect_stderr(io.StringIO()) as errors:
        assert command(words(flags)) == 1
    return errors.getvalue().partition("error: ")[2]


def report(command, *flags):
    """What a command prints with --json."""
    with contextlib.redirect_stdout(io.StringIO()) as output:
        assert main([command, "--json", *words(flags)]) == 0, shlex.join(words(flags))
    return json.loads(output.getvalue())


def preview(*flags, ranks=1):
    return plan_preview(parse_config(words(flags)), ranks)[0]


def column(key, folder="outputs"):
    return [line[key] for line in metrics(Path(folder)) if key in line]


def setting(key, folder="outputs"):
    section, name = key.split(".")
    return json.loads(Path(folder, "job_config.json").read_text())[section][name]


def write(name, count, first_id=10):
    """Writes `count` documents, and returns their number of targets."""
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    written = documents(count, first_id)
    write_records(Path(name), written)
    return sum(len(ids) - 1 for ids in written)


def mix(**weights):
    """A TOML array of the files `NAME.jsonl`. A weight of None is left unset."""
    tables = (
        f"{{dataset='{name}.jsonl'{'' if weight is None else f',weight={weight}'}}}"
        for name, weight in weights.items()
    )
    return f"[{','.join(tables)}]"


def stop_after(monkeypatch, step):
    """Tells the trainer to stop once it has finished `step`."""
    after_step = Trainer._after_step

    def then_stop(self, done):
        after_step(self, done)
        self.stop._signalled = done == step

    monkeypatch.setattr(Trainer, "_after_step", then_stop)
