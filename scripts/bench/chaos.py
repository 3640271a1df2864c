"""Kills a run with SIGKILL again and again, and checks that it ends as an unbroken run does.

Each life has 1 or 2 ranks and saves in the background or not. It is killed, one rank or all, at a seeded
random moment: while it starts, while it trains, or while it writes a checkpoint.

With --bucket, the token store and the dump folder are on an S3 server on loopback, and each life starts with an
empty disk. The server answers some requests with 500 or 503, fails listings and loses replies. In the last life,
jobs with mistakes start on the same folder, and the server is gone for --outage seconds in the middle of a save.
"""

import argparse
import json
import logging
import os
import random
import signal
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from multiprocessing.process import BaseProcess
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))  # for the helpers in tests/

from tests.bucket import Call, Fault, Server, s3_server, use
from tests.support.forked import start_ranks, wait_for
from torchtitan_packing.cli.main import main as command
from torchtitan_packing.storage import as_path
from torchtitan_packing.training.checkpoint.folder import step_folders

TOLERANCE = 1e-4
PATIENCE = 120
FLAGS = """--debug.seed 1 --training.seq_len 64 --training.local_batch_size 2 --training.global_batch_size 4
    --packing.window_rows 16 --packing.lanes 2 --checkpoint.enable --checkpoint.keep_latest_k 2
    --optimizer.lr 1e-3 --metrics.log_freq 1"""
# The flags of jobs that must be refused, and a part of each one's message.
MISTAKES = {"--training.dataset typo.jsonl": "typo.jsonl", "--model.n_layers 2": "holds another model"}


def inject_faults(server: Server, rng: random.Random) -> dict[str, Fault]:
    def some(share: float, kind: Callable[[Call], bool]) -> Callable[[Call], bool]:
        return lambda call: kind(call) and rng.random() < share

    return {
        "failed listings": server.fail(some(0.1, lambda call: call.is_listing), 500),
        "lost replies": server.fail(some(0.02, lambda call: call.is_write), "lost"),
        "500s": server.fail(some(0.02, lambda call: True), 500),
        "503s": server.fail(some(0.02, lambda call: True), 503),
    }


def is_uploading(server: Server) -> bool:
    return any(method == "PUT" and path.endswith(".distcp") for method, path in server.requests)


def metrics(folder: Path) -> list[dict]:
    file = folder / "metrics.jsonl"
    lines = file.read_text().splitlines(keepends=True) if file.exists() else []
    return [json.loads(line) for line in lines if line.endswith("\n")]


def newest_step(folder: Path) -> int:
    return max(step_folders(folder / "checkpoint")[0], default=0)


def start(flags: list[str], world: int, log: Path, server: Server | None) -> list[BaseProcess]:
    log.write_text("")
    disk = tempfile.mkdtemp(dir=log.parent)
    variables = {"TMPDIR": disk, "TORCHTITAN_PACKING_CACHE": disk} | (server.environment if server else {})
    return start_ranks(flags, world, log, partial(use, variables))


def wait_until(condition: Callable[[], bool], ranks: list[BaseProcess]) -> None:
    deadline = time.monotonic() + PATIENCE
    while not condition() and any(rank.is_alive() for rank in ranks):
        if time.monotonic() > deadline:
            raise SystemExit(f"The run made no progress in {PATIENCE} s.")
        time.sleep(0.001)


def one_life(
    flags: list[str],
    folder: Path,
    log: Path,
    server: Server | None,
    world: int,
    moment: str,
    rng: random.Random,
) -> bool:
    """Starts the run and kills it. Says whether the kill left a half-written checkpoint."""
    step, earlier = newest_step(folder) + rng.randint(1, 8), step_folders(folder / "checkpoint")[1]
    mode = rng.choice(["disabled", "async"])
    pause = rng.random() * {"start": 0.5, "step": 0.03, "save": 0.2 if server else 0.01}[moment]
    victims = rng.choice([[0], [world - 1], range(world)])

    def is_saving() -> bool:
        return is_uploading(server) if server else any(folder.glob("checkpoint/*.unfinished"))

    ranks = start([*flags, "--checkpoint.async_mode", mode], world, log, server)
    if moment != "start":
        wait_until(lambda: f"step: {step:2} " in log.read_text(), ranks)
    if moment == "save":
        if server:
            server.requests.clear()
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
    return bool(set(step_folders(folder / "checkpoint")[1]) - set(earlier))


def disturb(ranks: list[BaseProcess], flags: list[str], log: Path, server: Server, outage: float) -> Fault:
    """Starts the refused jobs beside `ranks`, and then the outage."""
    wait_until(lambda: "Saved " in log.read_text(), ranks)
    other_log = log.with_name("refused")
    with frozen(ranks):  # Otherwise the run could end before the others have started.
        for mistake, message in MISTAKES.items():
            statuses = wait_for(start([*flags, *mistake.split()], 1, other_log, server), PATIENCE)
            if statuses != [1] or message not in other_log.read_text():
                raise SystemExit(f"The job with {mistake} was not refused for that:\n{other_log.read_text()}")
        server.requests.clear()
    wait_until(partial(is_uploading, server), ranks)
    return server.outage(outage)


@contextmanager
def frozen(ranks: list[BaseProcess]) -> Iterator[None]:
    pids = [rank.pid for rank in ranks if rank.pid and rank.is_alive()]
    for pid in pids:
        os.kill(pid, signal.SIGSTOP)
    try:
        yield
    finally:
        for pid in pids:
            os.kill(pid, signal.SIGCONT)


def finish(ranks: list[BaseProcess], folder: Path, log: Path) -> list[dict]:
    if wait_for(ranks, 10 * PATIENCE) != [0, 0]:
        raise SystemExit(f"The run failed:\n{log.read_text()}")
    return metrics(folder)


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--bucket", action="store_true")
    parser.add_argument(
        "--outage", type=float, default=60, help="seconds; the retries last three times as long"
    )
    args = parser.parse_args(argv)
    rng, steps = random.Random(args.seed), 6 * args.kills + 15
    lives = [
        (2 - life % 2, ["save", "step", "save", "step", "start"][life % 5]) for life in range(args.kills)
    ]
    rng.shuffle(lives)

    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        server = stack.enter_context(s3_server(retry_seconds=3 * args.outage)) if args.bucket else None
        log, stormy = scratch / "log", as_path(server.url if server else scratch) / "stormy"
        flags = [*FLAGS.split(), "--training.steps", str(steps)]
        if server:
            command(["tokenize", "--output", f"{server.url}/store"])
            flags += ["--training.dataset", f"{server.url}/store", "--model.n_layers", "1"]
        calm = scratch / "calm"
        expected = finish(start([*flags, "--job.dump_folder", str(calm)], 2, log, server), calm, log)
        faults = inject_faults(server, random.Random(args.seed)) if server else {}
        logging.getLogger("torchtitan_packing").setLevel(logging.ERROR)  # This process meets the faults too.
        flags += ["--checkpoint.interval", "3", "--job.dump_folder", str(stormy)]
        in_mid_save = sum(one_life(flags, stormy, log, server, *life, rng) for life in lives)
        reached = newest_step(stormy)
        ranks = start(flags, 2, log, server)
        if server:
            faults["requests in the outage"] = disturb(ranks, flags, log, server, args.outage)
        found = finish(ranks, stormy, log)
        kept, leftovers = step_folders(stormy / "checkpoint")

    worlds = Counter(world for world, _ in lives)
    print(f"{args.kills} kills up to step {reached}: {worlds[2]} on 2 ranks, {worlds[1]} on 1.")
    print(
        f"{in_mid_save} left a new half-written checkpoint. At the end: {len(leftovers)} left, {len(kept)} whole."
    )
    if server:
        print("Injected:", ", ".join(f"{fault.hits} {name}" for name, fault in faults.items()))
        print(f"{len(MISTAKES)} jobs were refused beside the run, and the outage lasted {args.outage:g} s.")
    same = [(line["step"], line["targets"]) for line in found] == [
        (e["step"], e["targets"]) for e in expected
    ]
    error = max(abs(line["loss"] - e["loss"]) for line, e in zip(found, expected))
    print(f"Each of {steps} steps once, with the unbroken run's targets: {'yes' if same else 'NO'}.")
    print(f"Largest difference in loss: {error:.1e} (limit {TOLERANCE:.0e}).")
    return 0 if same and len(found) == steps and error <= TOLERANCE and not leftovers else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
