"""The plug-in for torchtitan's own trainer, which `docs/torchtitan.md` describes.

Under torchtitan 0.2.2, importing this module makes `model.name = "llama3"` train on packed rows, and it is
also the `job.custom_config_module` that adds `[packing]` and `[data]`. Under 0.4 and 0.5 it offers
`PackedDataLoader`.
"""

from importlib.util import find_spec

import torchtitan

from torchtitan_packing.errors import UserError

# A checkout that was never installed calls itself 0.0.0.
if not torchtitan.__version__.startswith(("0.2.2", "0.4.", "0.5.", "0.0.0")):
    raise UserError(
        f"torchtitan is at version {torchtitan.__version__}; the plug-in works with 0.2.2, 0.4 and 0.5. "
        "Install one of those, or train with torchtitan_packing.train."
    )

if find_spec("torchtitan.trainer"):
    from torchtitan_packing.titan.flat_loader import PackedDataLoader as PackedDataLoader
else:
    from torchtitan_packing.titan.config import JobConfig as JobConfig
    from torchtitan_packing.titan.spec import register

    register()
