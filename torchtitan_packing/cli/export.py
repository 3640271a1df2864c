"""`torchtitan-packing export`: a checkpoint as a folder that transformers loads."""

import argparse
from pathlib import Path
from typing import cast

from torchtitan_packing.config import JobConfig
from torchtitan_packing.quoting import printable
from torchtitan_packing.training.distributed.ranks import ALONE
from torchtitan_packing.training.export.run import export_run
from torchtitan_packing.training.plan import plan_weights
from torchtitan_packing.training.plan.start import find_checkpoint


def main(options: argparse.Namespace, config: JobConfig) -> int:
    *earlier, last = options.average or [options.step]
    plan, inputs = plan_weights(config, last)
    others = [cast(Path, find_checkpoint(plan.checkpoint_folder, step, ALONE)) for step in earlier]
    export_run(plan, inputs, options.output, options.adapter, others)
    steps = ", ".join(map(str, [*earlier, last]))
    exported = f"the mean of steps {steps}" if earlier else plan.start.checkpoint
    print(printable(f"Exported {exported} to {options.output}."))
    return 0
