import os
import tomllib
from dataclasses import fields, is_dataclass, replace

import pytest

from scripts.config_reference import PAGE, reference
from torchtitan_packing.config import JobConfig, parse_config
from torchtitan_packing.config.schema import settings
from torchtitan_packing.config.torchtitan_keys import SWITCHED_OFF
from torchtitan_packing.errors import UserError
from torchtitan_packing.model.decoder.config import DecoderConfig


@pytest.fixture
def parse(tmp_path):
    def parse(toml="", flags=""):
        file = tmp_path / "job.toml"
        file.write_bytes(toml if isinstance(toml, bytes) else toml.encode())
        config = parse_config(["--job.config_file", str(file), *flags.split()])
        return replace(config, job=replace(config.job, config_file=None))

    return parse


def leaves(section, prefix=""):
    for field in fields(section):
        value = getattr(section, field.name)
        if is_dataclass(value):
            yield from leaves(value, f"{prefix}{field.name}.")
        else:
            yield prefix + field.name, value


def test_flags_win_over_the_file_and_the_file_over_the_defaults(parse):
    config = parse(
        "[training]\nsteps = 5\nseq-len = 64\nmax_norm = 2\n[checkpoint]\nenable = true",
        "--training.steps=9 --training.steps 7 --checkpoint.no-enable --lr-scheduler.decay_ratio 0.5",
    )
    assert (config.training.steps, config.training.seq_len, config.training.max_norm) == (7, 64, 2.0)
    assert (config.checkpoint.enable, config.lr_scheduler.decay_ratio, config.optimizer.lr) == (
        False,
        0.5,
        8e-4,
    )


def test_the_demo_is_the_base_only_without_a_file(parse):
    assert parse_config([]).model.flavor == "tiny"
    assert parse() == JobConfig()


@pytest.mark.parametrize(
    ("flags", "key", "value"),
    [
        ("--training.skip_data_steps 3,5", "training.skip_data_steps", (3, 5)),
        ("--training.skip_data_steps 3 5", "training.skip_data_steps", (3, 5)),
        ("--training.skip_data_steps [3,5]", "training.skip_data_steps", (3, 5)),
        ("--compile.components=", "compile.components", ()),
        ("--training.global_batch_size -1", "training.global_batch_size", -1),
        ("--training.max_norm inf", "training.max_norm", float("inf")),
        ("--training.dataset 007", "training.dataset", "007"),
        ("--job.dump_folder=a=b,c-d", "job.dump_folder", "a=b,c-d"),
        ("--job.dump_folder ~/run", "job.dump_folder", os.path.expanduser("~/run")),
        ("--debug.seed None", "debug.seed", None),
        ("--packing.shuffle False", "packing.shuffle", False),
        ("--training.dataloader.pin-memory", "training.dataloader.pin_memory", True),
        ("--model.no_depth_init", "model.overrides", {"depth_init": False}),
        ("--model.layer_kinds full,sliding", "model.overrides", {"layer_kinds": ("full", "sliding")}),
        ("--validation.split test", "validation.overrides", {"split": "test"}),
    ],
)
def test_flag_values(parse, flags, key, value):
    assert dict(leaves(parse("debug.seed = 3", flags)))[key] == value


@pytest.mark.parametrize(
    ("toml", "flags", "message"),
    [
        (
            "training.stepz = 3",
            "",
            r"training.stepz in .*job.toml is not a setting. Did you mean training.steps\?",
        ),
        ("training.lr = 3", "", r"Did you mean optimizer.lr\?"),
        ("[trainer]", "", "trainer in .* is not a setting"),
        ("training = 3", "", r"should be a \[training\] table"),
        ("", "--training.step 3", "training.step on the command line"),
        ('training.steps = "3"', "", "training.steps is '3'; it should be a valid integer"),
        ("training.steps = true", "", "training.steps is True"),
        ("training.steps = 2.5", "", "training.steps is 2.5"),
        ("checkpoint.enable = 1", "", "checkpoint.enable is 1"),
        ("model.dim = 'wide'", "", "model.dim is 'wide'"),
        ("optimizer.lr = nan", "", "optimizer.lr is nan"),
        ("", "--training.steps many", "training.steps is 'many'"),
        ("", "--training.steps 0", "training.steps is 0; it should be greater than 0"),
        ("", "--training.steps", "--training.steps takes one value"),
        ("", "--training.steps 3 4", "--training.steps takes one value"),
        ("", "--checkpoint.no_enable 1", "takes no value"),
        ("", "--training.global_batch_size 0", "training.global_batch_size is 0"),
        ("", "--packing.strategy BFD", "packing.strategy is 'BFD'; it should be 'bfd', 'wrapped' or 'none'"),
        ("", "--packing.lanes 0", "packing.lanes is 0"),
        ("", "--checkpoint.exclude_from_loading data", "checkpoint.exclude_from_loading .* 'dataloader'"),
        ("", "--checkpoint.no_enable --checkpoint.load_step 3", "needs checkpoint.enable"),
        ("", "--activation_checkpoint.mode memory_budget", "activation_checkpoint.mode is 'memory_budget'"),
        ("", "--profiling.enable_profiling --profiling.profile_freq 2", "profiling.profile_freq is 2"),
        ("[training]\nseq_len = 1\nseq-len = 2", "", "training.seq-len is set twice"),
        ("[[training.mix]]\nweight = 1", "", "training.mix.dataset is missing in source 1"),
        ("[[training.mix]]\ndataset = 'a'\nwieght = 1", "", r"Did you mean training.mix.weight\?"),
        ("[[training.mix]]\ndataset = 'a'\nweight = 'x'", "", "training.mix.weight in source 1 is 'x'"),
        ("[training.mix]\ndataset = 'a'", "", r"\[\[training.mix\]\] table"),
        ("[[training.mix]]\ndataset = 'a'", "--training.dataset b", "training.mix replaces it"),
        ("[training", "", "job.toml cannot be read as TOML: .*"),
        ("[job]".encode("utf-16"), "", "job.toml is not UTF-8"),
        ("", "--job.config_file absent.toml", "absent.toml cannot be read: No such file"),
    ],
)
def test_mistakes_are_named(parse, toml, flags, message):
    with pytest.raises(UserError, match=message):
        parse(toml, flags)


def test_a_file_saved_on_windows_reads_the_same(parse):
    assert parse("\ufeff[training]\r\nsteps = 5\r\n") == parse("[training]\nsteps = 5\n") != JobConfig()


def test_mix_entries_default_to_the_data_section(parse):
    toml = "data.text_column = 'body'\n[[training.mix]]\ndataset = 'a'\nweight = 3\n"
    toml += "[[training.mix]]\ndataset = 'b'\ntext-column = 'own'"
    mix = parse(toml).training.mix
    assert [(s.dataset, s.weight, s.text_column) for s in mix] == [("a", 3, "body"), ("b", 1, "own")]
    assert parse(toml, "--training.mix [{dataset='c'}]").training.mix[0].dataset == "c"


def test_every_decoder_field_is_a_setting_and_every_setting_is_documented():
    assert {f"model.{field.name}" for field in fields(DecoderConfig)} <= settings().keys()
    assert all(setting.doc.endswith(".") for setting in settings().values())


def test_help_shows_the_docstrings(capsys):
    with pytest.raises(SystemExit, match="0"):
        parse_config(["--help"])
    assert "--optimizer.weight_decay VALUE The weight decay. (default: 0.1)" in " ".join(
        capsys.readouterr().out.split()
    )


def test_the_reference_page_is_current():
    assert PAGE.read_text(encoding="utf-8") == reference(), "run python scripts/config_reference.py"


@pytest.mark.parametrize("key", SWITCHED_OFF)
def test_a_feature_that_we_lack_is_refused_when_on(parse, key):
    on = {bool: "true", int: "2"}.get(SWITCHED_OFF[key][0], "float8")
    with pytest.raises(UserError, match=f"{key} is .* not supported"):
        parse(flags=f"--{key} {on}")


def test_every_key_of_torchtitan_parses_and_has_its_default(parse):
    theirs = dict(leaves(pytest.importorskip("torchtitan.config").JobConfig()))
    del theirs["job.config_file"]
    assert len(theirs) > 130

    def flag(key, value):
        if isinstance(value, bool):
            return f"--{key}" if value else "--{}.no_{}".format(*key.rsplit(".", 1))
        return f"--{key}={','.join(value) if isinstance(value, list) else value}".replace(" ", "_")

    def line(key, value):
        return f"{key} = {str(value).lower() if isinstance(value, bool) else repr(value)}"

    toml = "\n".join(line(key, value) for key, value in theirs.items() if value is not None)
    flags = [flag(key, value) for key, value in theirs.items() if key != "job.description"]
    hyphenated = [name.replace("_", "-") + "".join(rest) for name, *rest in (f.partition("=") for f in flags)]
    assert "quantize" in tomllib.loads(toml)
    assert parse(toml) == parse(flags=" ".join(flags)) == parse(flags=" ".join(hyphenated))
    ours = dict(leaves(JobConfig()))
    assert {key for key, value in leaves(parse(toml)) if value != ours[key]} - {"given"} == {
        "training.dataset",
        "training.mixed_precision_param",
        "model.hf_assets_path",
        "checkpoint.last_save_model_only",
    }
