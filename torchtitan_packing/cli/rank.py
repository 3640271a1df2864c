"""One rank of a training job, from its flags to its exit status."""

import gc
import logging
import os
import re
from contextlib import nullcontext

import torch

from torchtitan_packing.config import JobConfig, parse_config
from torchtitan_packing.errors import UserError
from torchtitan_packing.progress import local_rank
from torchtitan_packing.training.cpu_kernels import fast_on_cpu
from torchtitan_packing.training.distributed.ranks import Ranks, SharedError, connect, local_device
from torchtitan_packing.training.distributed.stopping import StopRequest
from torchtitan_packing.training.export.run import export_last
from torchtitan_packing.training.plan import Plan, plan_training, plan_weights
from torchtitan_packing.training.reporting.console import print_error, set_up_logging
from torchtitan_packing.training.takeover import PlanOutdated
from torchtitan_packing.training.trainer import train

logger = logging.getLogger(__name__)

# gloo reports a peer that has died, or is stuck, as a plain RuntimeError.
_LOST_PEER = re.compile(r"Connection (closed|reset) by peer|Broken pipe|Timed out waiting \d+ms")


def main(argv: list[str]) -> int:
    stop = StopRequest()
    stop.listen()
    set_up_logging()
    with stop.at_once():
        return _run(argv, stop)


def _run(argv: list[str], stop: StopRequest) -> int:
    mistake = None
    try:
        config = parse_config(argv)
        device = local_device()
    except UserError as error:
        # Connect all the same: torchrun would end the rank that is to print once another had left.
        mistake = error
        config = JobConfig()
        device = torch.device("cpu")
    tuning = fast_on_cpu() if device.type == "cpu" else nullcontext()
    try:
        with tuning, connect(device, config.comm.init_timeout_seconds) as ranks:
            try:
                ranks.raise_first(mistake)
                plan, is_complete = _plan_and_train(config, ranks, stop)
            except SharedError as error:
                if local_rank() == 0:
                    print_error(error)
                ranks.gather(None)
                return 1
        # After the ranks have parted, so that none has to wait for a large model.
        exports = plan.checkpoint.enable and plan.checkpoint.last_save_in_hf
        if exports and is_complete and ranks.rank == 0 and not stop.is_set():
            export_last(*plan_weights(config, step=None))
    except (UserError, OSError) as error:
        print_error(error)
        return 1
    except RuntimeError as error:
        if not (lost := _LOST_PEER.search(str(error))):
            raise
        print_error(f"Rank {os.environ.get('RANK', 0)} stops, as another has died or is stuck ({lost[0]}).")
        return 1
    return 0


def _plan_and_train(config: JobConfig, ranks: Ranks, stop: StopRequest) -> tuple[Plan, bool]:
    """Returns the plan, and whether the run is complete."""
    while True:
        try:
            with plan_training(config, ranks) as (plan, inputs):
                return plan, train(plan, inputs, ranks, stop)
        except PlanOutdated as reason:
            logger.info("%s This job starts again from there.", reason)
        gc.collect()  # the model that was loaded
