"""The real trainer on the fake device. Call it through `launch.call("fake_device", ...)`."""

import contextlib
import gc
import io
import tempfile
import traceback
from dataclasses import replace
from unittest.mock import patch

import torch
from torch._dynamo.utils import counters

from tests.cuda.fake_device import DEVICE, first_of
from torchtitan_packing.config import parse_config
from torchtitan_packing.errors import UserError
from torchtitan_packing.model.decoder import layers
from torchtitan_packing.model.decoder.spec import DecoderSpec
from torchtitan_packing.model.transformers.spec import TransformersSpec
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
    """The log, and for each step its host syncs, operators, new graphs, peak of live bytes and documents."""
    steps, log = [], io.StringIO()
    advance, probe = trainer.Trainer._advance, job.probe_isolation
    gc.collect()
    gc.freeze()  # Later collections need not walk the libraries and the compiler's caches again.
    left_by_earlier_runs = DEVICE.live

    def watched(self, step, data, *rest):
        DEVICE.syncs.clear()
        DEVICE.operators.clear()
        DEVICE.peak, graphs = DEVICE.live, counters["stats"]["unique_graphs"]
        advance(self, step, data, *rest)
        books = {"syncs": [*DEVICE.syncs], "operators": {**DEVICE.operators}}
        books["peak"] = DEVICE.peak - left_by_earlier_runs
        books["documents"] = [int(inputs["seq_lens"].count_nonzero()) for inputs, _ in data.batches]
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


def train_in_haste(flags, ranks):
    """`train`, without the work that changes no figure of the steps after the first.

    No weight is drawn or read, the probe and the rehearsal do not run, and the first step has one micro-batch.
    """
    train_step = trainer.Trainer._train_step

    def shortened(self, step, data, *rest):
        return train_step(self, step, replace(data, batches=data.batches[:1]) if step == 1 else data, *rest)

    def skip(*args, **options):
        pass

    with (
        patch.multiple(DecoderSpec, init_weights=skip, load_pretrained=skip),
        patch.multiple(TransformersSpec, init_weights=skip, load_pretrained=skip),
        patch.multiple(job, probe_isolation=skip, rehearse=skip),
        patch.object(trainer.Trainer, "_train_step", shortened),
    ):
        return train(flags, ranks)


def train_each(cases, in_haste=()):
    """`train` for each of `cases`, or the traceback with which it ended. Those named `in_haste` hurry."""
    results = {}
    for name, case in cases.items():
        try:
            results[name] = (train_in_haste if name in in_haste else train)(*case)
        except Exception:
            results[name] = {"error": traceback.format_exc()}
    return results
