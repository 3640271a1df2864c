"""The real trainer on the fake device. Call it through `launch.call("fake_device", ...)`."""

import contextlib
import io
import tempfile
import traceback
from unittest.mock import patch

import torch
from torch._dynamo.utils import counters

from tests.cuda.fake_device import DEVICE, first_of
from torchtitan_packing.config import parse_config
from torchtitan_packing.errors import UserError
from torchtitan_packing.model.decoder import layers
from torchtitan_packing.segments import masks
from torchtitan_packing.training import job, trainer
from torchtitan_packing.training.distributed.ranks import Ranks
from torchtitan_packing.training.distributed.stopping import StopRequest
from torchtitan_packing.training.plan import plan_training
from torchtitan_packing.training.reporting.console import set_up_logging

FAULTS = {
    None: contextlib.nullcontext,
    "boundaries on the host": lambda: patch.object(masks, "upload", lambda tensor, device: tensor),
    "frequencies on the host": lambda: patch.object(
        layers.RotaryEmbedding, "forward", lambda self, positions: positions[..., None] * self.frequencies
    ),
}


def train(flags, ranks=1, fault=None):
    """The log, and for each step its host syncs, operators, new graphs and peak of live bytes."""
    steps, log = [], io.StringIO()
    advance, probe = trainer.Trainer._advance, job.probe_isolation

    def watched(*args):
        DEVICE.syncs.clear()
        DEVICE.operators.clear()
        DEVICE.peak, graphs = DEVICE.live, counters["stats"]["unique_graphs"]
        advance(*args)
        books = {"syncs": [*DEVICE.syncs], "operators": {**DEVICE.operators}, "peak": DEVICE.peak}
        steps.append(books | {"graphs": counters["stats"]["unique_graphs"] - graphs})

    def probe_without_a_verdict(*args, **options):
        with contextlib.suppress(UserError):
            probe(*args, **options)
        return 0.0

    set_up_logging(log)
    with (
        tempfile.TemporaryDirectory() as folder,
        first_of(ranks) as group,
        patch.object(trainer.Trainer, "_advance", watched),
        patch.object(job, "probe_isolation", probe_without_a_verdict),
        # transformers would take a fake tensor for tracing, and leave out the checks that read it.
        patch("transformers.utils.import_utils.is_fake_tensor", lambda tensor: False),
        FAULTS[fault](),
    ):
        config = parse_config([*flags, "--job.dump_folder", folder, "--checkpoint.no_enable"])
        own = Ranks(0, ranks, torch.device("cuda", 0), group)
        with plan_training(config, own) as planned:
            trainer.train(*planned, own, StopRequest())
    return {"steps": steps, "log": log.getvalue()}


def train_each(cases):
    """`train` for each of `cases`, or the traceback with which it ended."""
    results = {}
    for name, case in cases.items():
        try:
            results[name] = train(*case)
        except Exception:
            results[name] = {"error": traceback.format_exc()}
    return results
