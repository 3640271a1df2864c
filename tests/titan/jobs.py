"""Small torchtitan 0.2.2 jobs with the plug-in."""

from functools import cache

from torchtitan.config import ConfigManager, JobConfig
from torchtitan.protocols.train_spec import get_train_spec

from tests.titan.records import write_records
from torchtitan_packing import titan


@cache
def _job_class():
    return ConfigManager._merge_configs(JobConfig, titan.JobConfig)


def job(folder, **sections):
    """As torchtitan reads these tables from a file. Its flag parser takes a second, so it is left out."""
    write_records(folder / "train.jsonl", 40, seed=0)
    base = {
        "model": {"hf_assets_path": "builtin"},
        "training": {"dataset": str(folder / "train.jsonl"), "seq_len": 32, "local_batch_size": 2},
    }
    tables = {name: base.get(name, {}) | sections.get(name, {}) for name in base | sections}
    return ConfigManager()._dict_to_dataclass(_job_class(), tables)


def build_loader(config, rank=0, ranks=1):
    spec = get_train_spec(config.model.name)
    tokenizer = spec.build_tokenizer_fn(config)
    return spec.build_dataloader_fn(dp_world_size=ranks, dp_rank=rank, tokenizer=tokenizer, job_config=config)
