"""From a command line, and the TOML file that it names, to a checked `JobConfig`.

Flags use torchtitan's spelling: `--section.key value`, `--section.key` and `--section.no_key`.
"""

import argparse
import os
from collections.abc import Iterator
from dataclasses import MISSING, is_dataclass
from itertools import groupby
from pathlib import Path
from typing import Any, get_origin

import tomli

from torchtitan_packing.config.saved import not_given, read_saved_config, saved_settings
from torchtitan_packing.config.schema import (
    OVERRIDDEN,
    alternatives,
    checked,
    field_types,
    from_words,
    override_settings,
    section_settings,
    settings,
    unknown_key,
)
from torchtitan_packing.config.sections import JobConfig, TrainingStage, ValidationSet, weights_key
from torchtitan_packing.config.torchtitan_keys import NO_EFFECT, SWITCHED_OFF
from torchtitan_packing.data.sources.settings import SourceConfig
from torchtitan_packing.errors import UserError
from torchtitan_packing.storage import as_path, names_in


def read_flags(argv: list[str], kinds: dict[str, Any]) -> dict[str, Any]:
    """The values that `argv` sets, by key. The last use of a flag wins."""
    answer_help(argv)
    flags: list[tuple[str, list[str]]] = []
    for word in argv:
        if word.startswith("--"):
            name, equals, value = word[2:].partition("=")
            flags.append((name.replace("-", "_"), [value] if equals else []))
        elif flags:
            flags[-1][1].append(word)
        else:
            raise UserError(f"{word!r} follows no flag. A config file is given as --job.config_file FILE.")
    return dict(_read_flag(key, words, kinds) for key, words in flags)


def _read_flag(key: str, words: list[str], kinds: dict[str, Any]) -> tuple[str, Any]:
    negated = key.replace(".no_", ".")
    if key not in kinds and negated in kinds and bool in alternatives(kinds[negated]):
        if words:
            raise UserError(f"--{key} takes no value, but is followed by {words[0]!r}.")
        return negated, False
    if key not in kinds:
        raise unknown_key(key, "on the command line", kinds)
    kind = alternatives(kinds[key])[0]
    if kind is bool and not words:
        return key, True
    if not words or len(words) > 1 and get_origin(kind) not in (tuple, list):
        raise UserError(f"--{key} takes one value, but is followed by {' '.join(words) or 'none'}.")
    return key, from_words(kinds[key], words)


def answer_help(argv: list[str]) -> None:
    """Prints every setting and exits, if `argv` asks for that."""
    if "--help" in argv or "-h" in argv:
        _help().parse_args(["--help"])


def _help() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        usage="torchtitan-packing train [--job.config_file FILE] [--SECTION.KEY VALUE ...]",
        description="Flags override the TOML file. --SECTION.no_KEY turns a switch off; lists take commas. "
        "The variable NGPU is the number of ranks, CONFIG_FILE the TOML file, and LOG_RANK the ranks that print.",
    )
    for section, members in groupby(settings().values(), lambda setting: setting.key.partition(".")[0]):
        group = parser.add_argument_group(section)
        for setting in members:
            default = "" if setting.default is MISSING else f" (default: {setting.default})"
            shape: Any = {"action": "store_true"} if setting.kind is bool else {"metavar": "VALUE"}
            group.add_argument(f"--{setting.key}", help=(setting.doc + default).replace("%", "%%"), **shape)
    return parser


DEMO = Path(__file__).parents[1] / "assets" / "demo.toml"
MAX_FILE_BYTES = 16 << 20
_PATHS = {"job.dump_folder", "checkpoint.folder", "checkpoint.initial_load_path"}


def parse_config(argv: list[str]) -> JobConfig:
    """Flags win over the config file, and the file over the defaults.

    With no file, the demo's settings are the base if the flags leave the demo's model in place.
    """
    kinds = _kinds()
    flags = read_flags(argv, kinds)
    if file := flags.get("job.config_file"):
        in_file = _read_settings(Path(file).expanduser(), kinds)
        return _config(in_file, flags, {*in_file, *flags})
    demo = _read_settings(DEMO, kinds) if _has_demo_model(flags) else {}
    return _config(demo, flags, set(flags))


def parse_command_config(argv: list[str], step: int | None = None) -> JobConfig:
    """Like `parse_config`, but a dump folder without a config file makes that run's saved config the base.

    That is the config of the run's latest start, or of the start that trained `step`.
    """
    kinds = _kinds()
    flags = read_flags(argv, kinds)
    if "job.dump_folder" in flags and not flags.get("job.config_file"):
        folder = as_path(os.path.expanduser(flags["job.dump_folder"]))
        if len(flags) == 1 and not names_in(folder):
            raise UserError(f"job.dump_folder {folder} holds no checkpoint and no saved config of a run.")
        saved = read_saved_config(folder, step)
        if saved is not None:
            base = {key: value for key, value in saved_settings(saved, flags).items() if key in kinds}
            return _config(base, flags, (base.keys() - not_given(saved)) | flags.keys())
    return parse_config(argv)


def _kinds() -> dict[str, Any]:
    kinds = {key: setting.kind for key, setting in settings().items()}
    return kinds | NO_EFFECT | {key: kind for key, (kind, _, _) in SWITCHED_OFF.items()}


def _has_demo_model(flags: dict[str, Any]) -> bool:
    is_pretrained = flags.get("checkpoint.initial_load_path") or flags.get("checkpoint.initial_load_in_hf")
    model = flags.get("model.name", "llama3"), flags.get("model.flavor", "tiny")
    return model == ("llama3", "tiny") and not is_pretrained


def _config(base: dict[str, Any], flags: dict[str, Any], given: set[str]) -> JobConfig:
    """`given` are the keys that count as set by the user."""
    kinds = _kinds()
    raw = base | flags
    mix = raw.pop("training.mix", [])
    sets = raw.pop("validation.sets", [])
    stages = raw.pop("training.stages", [])
    values = {key: checked(key, kinds[key], value) for key, value in raw.items()}
    for key, (_, off, advice) in SWITCHED_OFF.items():
        if values.get(key, off) != off:
            raise UserError(
                f"{key} is {raw[key]!r}, but this torchtitan feature is not supported. "
                f"Remove the setting. {advice}".strip()
            )
    for key in _PATHS & values.keys():
        values[key] = values[key] and os.path.expanduser(values[key])
    data = {key.removeprefix("data."): value for key, value in values.items() if key.startswith("data.")}
    values["training.mix"] = _tables("training.mix", mix, SourceConfig, data)
    values["training.stages"] = _tables("training.stages", stages, TrainingStage, data)
    values["validation.sets"] = _tables("validation.sets", sets, ValidationSet, {})
    names_a_set = sets or given & {"validation.dataset", "validation.dataset_path"}
    values.setdefault("validation.enable", bool(names_a_set))
    for tables in ("training.mix", "validation.sets"):
        section = tables.partition(".")[0]
        if values[tables] and {f"{section}.dataset", f"{section}.dataset_path"} & flags.keys():
            file = flags.get("job.config_file")
            raise UserError(
                f"The command line names a dataset, but {tables} replaces it. Add --{tables} '[]' to use that "
                f"dataset alone{f', or leave out the config file {file}' if file else ''}."
            )
    mixes = {
        stage.start_step: table.get("mix", []) for stage, table in zip(values["training.stages"], stages)
    }
    for start_step, entries in ({1: mix} | mixes).items():
        if any("weight" in entry for entry in entries):
            given.add(weights_key(start_step))
    config = _build(JobConfig, "", values | {"given": frozenset(given)})
    _check_together(config)
    return config


def _read_settings(path: Path, kinds: dict[str, Any]) -> dict[str, Any]:
    return dict(_flatten(_read_toml(path), "", kinds, path))


def _read_toml(path: Path) -> dict[str, Any]:
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise UserError(f"it is larger than {MAX_FILE_BYTES >> 20} MiB")
        return tomli.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise UserError(f"job.config_file {path} cannot be read: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise UserError(f"job.config_file {path} is not UTF-8 text. Save it as UTF-8.") from None
    except (ValueError, RecursionError) as error:
        raise UserError(f"job.config_file {path} cannot be read as TOML: {error}.") from None


def _flatten(
    table: dict[str, Any], prefix: str, kinds: dict[str, Any], path: Path
) -> Iterator[tuple[str, Any]]:
    for name, value in _underscored(table, prefix).items():
        key = prefix + name
        is_section = any(known.startswith(f"{key}.") for known in kinds)
        if isinstance(value, dict) and (is_section or (value and key not in kinds)):
            yield from _flatten(value, f"{key}.", kinds, path)
        elif key in kinds:
            yield key, value
        elif is_section:
            raise UserError(f"{key} in {path} is {value!r}; it should be a [{key}] table.")
        else:
            raise unknown_key(key, f"in {path}", kinds)


def _underscored(table: dict[str, Any], prefix: str) -> dict[str, Any]:
    for name in table:
        if "-" in name and name.replace("-", "_") in table:
            raise UserError(f"{prefix}{name} is set twice, with hyphens and with underscores. Remove one.")
    return {name.replace("-", "_"): value for name, value in table.items()}


def _tables(key: str, entries: Any, section: type, data: dict[str, Any]) -> tuple[Any, ...]:
    """The tables of a mix, of the stages or of the validation sets. `data` holds the defaults of a source."""
    noun = "stage" if section is TrainingStage else "source"
    required = "start_step" if section is TrainingStage else "dataset"
    if not isinstance(entries, list) or not all(isinstance(entry, dict) for entry in entries):
        raise UserError(f"{key} is {entries!r}; write each {noun} as a [[{key}]] table.")
    prefix = f"{key}."
    kinds = {setting.key: setting.kind for setting in section_settings(section, prefix)}
    defaults = {prefix + name: value for name, value in data.items()}
    tables = []
    for number, entry in enumerate(entries, 1):
        own = {prefix + name: value for name, value in _underscored(entry, prefix).items()}
        for unknown in own.keys() - kinds.keys():
            raise unknown_key(unknown, f"in {noun} {number}", kinds)
        if prefix + required not in own:
            raise UserError(f"{prefix}{required} is missing in {noun} {number}.")
        for name, value in own.items():
            if name == "training.stages.mix":
                own[name] = _tables(name, value, SourceConfig, data)
            else:
                own[name] = checked(f"{name} in {noun} {number}", kinds[name], value)
        tables.append(_build(section, prefix, defaults | own))
    return tuple(tables)


def _build(section: type, prefix: str, values: dict[str, Any]) -> Any:
    arguments = {}
    for name, kind in field_types(section).items():
        if name == "overrides":
            names = [setting.key for setting in override_settings(OVERRIDDEN[section])]
            own = {other: values[prefix + other] for other in names if prefix + other in values}
            arguments[name] = values.get(prefix + name, {}) | own
        elif isinstance(kind, type) and is_dataclass(kind):
            arguments[name] = _build(kind, f"{prefix}{name}.", values)
        elif prefix + name in values:
            arguments[name] = values[prefix + name]
    return section(**arguments)


def _check_together(config: JobConfig) -> None:
    """The rules that a single key's type cannot state."""
    profiling = config.profiling
    cycle = profiling.profiler_warmup + profiling.profiler_active
    if profiling.enable_profiling and profiling.profile_freq < cycle:
        raise UserError(
            f"profiling.profile_freq is {profiling.profile_freq}; it should be at least "
            f"profiler_warmup + profiler_active, which is {cycle}."
        )
    names = [entry.name or entry.dataset for entry in config.validation.sets]
    if twice := [name for name in names if names.count(name) > 1]:
        raise UserError(f"Two of validation.sets are called {twice[0]!r}. Give each a name of its own.")
    starts = [stage.start_step for stage in config.training.stages]
    if starts != sorted(set(starts)):
        raise UserError(f"training.stages start at steps {starts}. Each must start after the one before.")
    if starts and ("training.steps" not in config.given or config.training.global_batch_size == -1):
        raise UserError(
            "training.stages needs training.steps and training.global_batch_size, so that the plan is the "
            "same on any number of ranks. Set both."
        )
    checkpoint = config.checkpoint
    is_off = "checkpoint.enable" in config.given and not checkpoint.enable
    if is_off and (checkpoint.keep_steps or checkpoint.load_step >= 0):
        key = "keep_steps" if checkpoint.keep_steps else "load_step"
        raise UserError(f"checkpoint.{key} is set; it needs checkpoint.enable.")
