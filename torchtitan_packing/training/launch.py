"""Runs torchrun with defaults that suit training, and without the traceback that it adds to a rank's error."""

import logging
import os
import signal
import sys

from torch.distributed import run
from torch.distributed.elastic.multiprocessing.api import SignalException
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

from torchtitan_packing import compat
from torchtitan_packing.training.distributed.ranks import allow_many_sockets
from torchtitan_packing.training.distributed.stopping import stopping_signals

_KILLED = (
    " The system does that when the machine runs out of memory: try a smaller training.local_batch_size, "
    "or fewer ranks on a machine."
)


def main(argv: list[str]) -> int:
    # torchrun kills the workers this many seconds after a signal. Its own 30 are too few for a save.
    seconds = os.environ.setdefault("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", "600")
    compat.set_torchrun_shutdown_timeout(int(seconds))
    allow_many_sockets()  # The first machine's torchrun has one for each rank of the job.
    if "PYTORCH_CUDA_ALLOC_CONF" not in os.environ:  # the older name of the same setting
        os.environ.setdefault("PYTORCH_ALLOC_CONF", "expandable_segments:True")  # less fragmentation
    logging.getLogger("torch.distributed.elastic.multiprocessing.api").setLevel(logging.CRITICAL)
    try:
        run.main([f"--signals-to-handle={','.join(stopping_signals())}", *argv])
    except SignalException as stopped:
        return 128 + stopped.sigval
    except ChildFailedError as failed:
        for rank, failure in failed.failures.items():
            # torchrun itself sends SIGTERM to the other ranks once one has failed.
            if failure.exitcode < 0 and failure.exitcode != -signal.SIGTERM:
                cause = signal.Signals(-failure.exitcode)
                hint = _KILLED if cause == signal.SIGKILL else ""
                print(f"error: Rank {rank} was ended by {cause.name}.{hint}", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
