"""Writes docs/config.md from the config's dataclasses: python scripts/config_reference.py"""

import inspect
import json
from dataclasses import MISSING, is_dataclass
from pathlib import Path
from types import NoneType
from typing import Any, Literal, get_args, get_origin

from torchtitan_packing.config.parse import DEMO
from torchtitan_packing.config.schema import Setting, alternatives, field_types, section_settings
from torchtitan_packing.config.sections import SECTIONS, JobConfig, TrainingStage, ValidationSet
from torchtitan_packing.config.torchtitan_keys import NO_EFFECT, SWITCHED_OFF
from torchtitan_packing.data.sources.settings import ReadOptions, SourceConfig

PAGE = Path(__file__).resolve().parents[1] / "docs" / "config.md"

INTRODUCTION = """\
# Config reference

<!-- Written by scripts/config_reference.py. Change the dataclasses, not this page. -->

A job is a TOML file, named by `--job.config_file`, and flags. Flags win over the file, and the file over the
defaults below. Sections and keys are those of torchtitan 0.2.2, with more on top. An unknown key or a wrong
type is an error that names the key.

| in TOML | as a flag |
|---|---|
| `steps = 20` under `[training]` | `--training.steps 20` or `--training.steps=20` |
| `enable = true`, `enable = false` | `--checkpoint.enable`, `--checkpoint.no_enable` |
| `skip_data_steps = [7, 9]` | `--training.skip_data_steps 7,9` |
| `[[training.mix]]` tables | `--training.mix '[{dataset = "a.jsonl", weight = 2}, {dataset = "b.jsonl"}]'` |
| `rope_scaling_args = "None"` | `--model.rope_scaling_args None` |

Hyphens and underscores in keys are alike. Relative paths start at the working folder.

Four defaults differ from torchtitan's: `training.dataset`, `model.hf_assets_path`,
`training.mixed_precision_param` and `checkpoint.last_save_model_only`. [Some unset keys](training.md#the-plan)
are derived from the model and the data instead.
"""


def _values(kind: Any) -> str:
    if get_origin(kind) is Literal:
        return ", ".join(f"`{choice}`" for choice in get_args(kind))
    if get_origin(kind) is tuple:
        return f"list of {_values(alternatives(get_args(kind)[0])[0])}"
    return "table" if is_dataclass(kind) or get_origin(kind) is dict else kind.__name__


def _default(setting: Setting) -> str:
    if setting.default is MISSING:
        return "required" if setting.owner in (SourceConfig, TrainingStage, ValidationSet) else "the flavor's"
    return "unset" if setting.default is None else f"`{json.dumps(setting.default)}`"


def _table(settings: list[Setting]) -> list[str]:
    lines = ["| key | values | default | meaning |", "|---|---|---|---|"]
    for setting in settings:
        values = " or ".join(_values(kind) for kind in alternatives(setting.kind) if kind is not NoneType)
        lines.append(f"| `{setting.key}` | {values} | {_default(setting)} | {setting.doc} |")
    return [*lines, ""]


def reference() -> str:
    lines = [INTRODUCTION]
    for name in SECTIONS:
        section = field_types(JobConfig)[name]
        own = [s for s in section_settings(section) if s.owner is not ReadOptions or section is ReadOptions]
        lines += [f"## [{name}]", "", inspect.getdoc(section) or "", "", *_table(own)]
        if name == "training":
            own = [s for s in section_settings(SourceConfig) if s.key not in field_types(ReadOptions)]
            about = "One source of a mix. It also takes every key of `[data]`, which gives their defaults."
            lines += ["## [[training.mix]]", "", about, "", *_table(own)]
            own = list(section_settings(TrainingStage))
            lines += ["## [[training.stages]]", "", inspect.getdoc(TrainingStage) or "", "", *_table(own)]
        if name == "validation":
            own = [s for s in section_settings(ValidationSet) if s.owner is ValidationSet]
            lines += ["## [[validation.sets]]", "", inspect.getdoc(ValidationSet) or "", "", *_table(own)]
    lines += [
        "## The demo",
        "",
        "With no config file and no other model than `tiny`, this is the base that flags override.",
        "",
    ]
    lines += ["```toml", DEMO.read_text().partition("\n\n")[2].strip(), "```", ""]
    lines += ["## torchtitan's other keys", "", "These features are absent. Any other value is refused.", ""]
    lines += ["| key | accepted value | instead |", "|---|---|---|"]
    lines += [
        f"| `{key}` | `{json.dumps(off)}` | {advice} |" for key, (_, off, advice) in SWITCHED_OFF.items()
    ]
    lines += ["", "These keys are accepted and have no effect.", ""]
    lines += [f"- `{key}`" for key in NO_EFFECT]
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    PAGE.write_text(reference(), encoding="utf-8")
