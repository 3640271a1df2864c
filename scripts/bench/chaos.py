"""Kills a run with SIGKILL again and again, and checks that it ends as an unbroken run does.

Each life has 1 or 2 ranks and saves in the background or not. It is killed, one rank or all, at a seeded
random moment: while it starts, while it trains, or while it writes a checkpoint.
"""

import argparse
import json
import random
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from multiprocessing.process import BaseProcess
from pathlib import Path

from forked import start_ranks, wait_for

TOLERANCE = 1e-4
PATIENCE = 120
FLAGS = """--debug.seed 1 --training.seq_len 64 --training.local_batch_size 2 --training.global_batch_size 4
    --packing.window_rows 16 --packing.lanes 2 --checkpoint.enable --checkpoint.keep_latest_k 2
    --optimizer.lr 1e-3"""


def metrics(folder: Path) -> list[dict]:
    file = folder / "metrics.jsonl"
    lines = file.read_text().splitlines(keepends=True) if file.exists() else []
    return [json.loads(line) for line in lines if line.endswith("\n")]


def newest_step(folder: Path) -> int:
    return max((int(path.name[5:]) for path in folder.glob("checkpoint/step-*")), default=0)


def wait_until(condition: Callable[[], bool], ranks: list[BaseProcess]) -> None:
    deadline = time.monotonic() + PATIENCE
    while not condition() and any(rank.is_alive() for rank in ranks):
        if time.monotonic() > deadline:
            raise SystemExit(f"The run made no progress in {PATIENCE} s.")
        time.sleep(0.001)


def one_life(flags: list[str], folder: Path, world: int, moment: str, rng: random.Random) -> bool:
    """Starts the run and kills it. Says whether the kill left a half-written checkpoint."""
    log, draft = folder / "log", folder / "checkpoint" / ".saving"
    log.write_text("")
    began, step = time.time(), newest_step(folder) + rng.randint(1, 8)
    mode = rng.choice(["disabled", "async"])
    pause = rng.random() * {"start": 0.5, "step": 0.03, "save": 0.01}[moment]
    victims = rng.choice([[0], [world - 1], range(world)])

    def is_saving() -> bool:
        try:
            return draft.stat().st_mtime > began
        except FileNotFoundError:
            return False

    ranks = start_ranks([*flags, "--checkpoint.async_mode", mode], world, log)
    if moment != "start":
        wait_until(lambda: f"step: {step:2} " in log.read_text(), ranks)
    if moment == "save":
        wait_until(is_saving, ranks)
    time.sleep(pause)
    if not all(rank.is_alive() for rank in ranks):
        raise SystemExit(f"The run ended before it was killed:\n{log.read_text()}")
    for victim in victims:
        ranks[victim].kill()
    # A rank that is left must end by itself, unless it still waits for the other to connect.
    if None in wait_for(ranks, 0 if moment == "start" else PATIENCE) and moment != "start":
        raise SystemExit(f"A rank outlived the other by {PATIENCE} s:\n{log.read_text()}")
    if "damaged" in log.read_text():
        raise SystemExit(f"A kill left a damaged checkpoint:\n{log.read_text()}")
    return is_saving()


def finish(flags: list[str], folder: Path) -> list[dict]:
    if wait_for(start_ranks(flags, 2, folder / "log"), 10 * PATIENCE) != [0, 0]:
        raise SystemExit(f"The run failed:\n{(folder / 'log').read_text()}")
    return metrics(folder)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    rng, steps = random.Random(args.seed), 6 * args.kills + 12
    lives = [
        (2 - life % 2, ["save", "step", "save", "step", "start"][life % 5]) for life in range(args.kills)
    ]
    rng.shuffle(lives)

    with tempfile.TemporaryDirectory() as calm, tempfile.TemporaryDirectory() as stormy:
        flags = [*FLAGS.split(), "--training.steps", str(steps), "--job.dump_folder"]
        expected = finish([*flags, calm], Path(calm))
        flags += [stormy, "--checkpoint.interval", "3"]
        in_mid_save = sum(one_life(flags, Path(stormy), world, moment, rng) for world, moment in lives)
        reached = newest_step(Path(stormy))
        found = finish(flags, Path(stormy))

    worlds = Counter(world for world, _ in lives)
    print(f"{args.kills} kills up to step {reached}: {worlds[2]} on 2 ranks, {worlds[1]} on 1.")
    print(f"{in_mid_save} left a half-written checkpoint.")
    same = [(line["step"], line["targets"]) for line in found] == [
        (e["step"], e["targets"]) for e in expected
    ]
    error = max(abs(line["loss"] - e["loss"]) for line, e in zip(found, expected))
    print(f"Each of {steps} steps once, with the unbroken run's targets: {'yes' if same else 'NO'}.")
    print(f"Largest difference in loss: {error:.1e} (limit {TOLERANCE:.0e}).")
    return 0 if same and len(found) == steps and error <= TOLERANCE else 1


if __name__ == "__main__":
    sys.exit(main())
