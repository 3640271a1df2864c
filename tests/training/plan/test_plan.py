import pickle
import sys
from dataclasses import is_dataclass
from pathlib import Path, PosixPath

import pytest
import torch

from tests.training.launch import ROOT
from tests.training.plan.jobs import SHORT_ROWS, mix, preview, train, write
from torchtitan_packing import HuggingFaceTextDataset
from torchtitan_packing.cli.main import main
from torchtitan_packing.config import parse_config
from torchtitan_packing.config.sections import JobConfig, Training, Validation
from torchtitan_packing.data.sources.registry import DATASETS, Registered
from torchtitan_packing.errors import UserError
from torchtitan_packing.model.decoder.model import Decoder
from torchtitan_packing.training.plan import plan_preview
from torchtitan_packing.training.plan.defaults import ModelFacts, derive
from torchtitan_packing.training.plan.forecast import DataFacts
from torchtitan_packing.training.plan.kept import Kept
from torchtitan_packing.training.plan.model import choose_model, choose_spec
from torchtitan_packing.training.plan.values import Start

PACKAGE = ROOT / "torchtitan_packing"


def decoder_of(flags):
    return choose_model(parse_config(flags.split()), Start()).spec.config


def validation_text(flags):
    _, inputs = plan_preview(parse_config(flags.split()), reading="listing")
    [data] = inputs.validation.values()
    [(_, labels)] = HuggingFaceTextDataset.of(data)
    return inputs.tokenizer.decode(labels[labels >= 0])


def parameters(decoder):
    with torch.device("meta"):
        return sum(parameter.numel() for parameter in Decoder(decoder).parameters())


def test_model_keys_override_the_flavor():
    decoder = decoder_of("--model.flavor 1B --model.n_layers 3 --model.rope_scaling_args.low_freq_factor 2")
    assert (decoder.dim, decoder.n_layers) == (2048, 3)
    assert (decoder.rope_scaling_args.scaling_factor, decoder.rope_scaling_args.low_freq_factor) == (32, 2)
    assert decoder_of("--model.rope_scaling_args None").rope_scaling_args is None


def test_the_vocabulary_grows_to_the_tokenizer_unless_it_is_set():
    model = choose_model(parse_config([]), Start())
    assert model.spec.vocab_size == 2048
    model.tokenizer.vocab_size = 5000
    assert choose_spec(parse_config([]), Start(), model.tokenizer).vocab_size == 5000
    assert choose_spec(parse_config(["--model.vocab_size=99"]), Start(), model.tokenizer).vocab_size == 99


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--model.flavor 7B", "model.flavor is '7B'; choose one of tiny"),
        ("--model.name qwen", "model.name is 'qwen'; choose one of .*llama3"),
        ("--model.overrides {width=3}", "model.overrides does not fit the Decoder: .*'width'"),
        ("--model.max_seq_len 100 --training.seq_len 256", "training.seq_len is 256, beyond the model's 100"),
        ("--model.max_seq_len 256 --validation.enable --validation.seq_len 257", "validation.seq_len is 257"),
        ("--experimental.custom_import no_such_module", "experimental.custom_import is 'no_such_module'"),
        ("--experimental.custom_import ./mine.py", "dotted name"),
    ],
)
def test_mistakes_are_named(flags, message):
    with pytest.raises(UserError, match=message):
        preview(flags)


@pytest.mark.parametrize(("name", "count"), [("debug_model", 6_163_712), ("llama3_8b", 8_030_261_248)])
def test_our_configs_build(name, count):
    flags = f"--job.config_file {ROOT}/configs/{name}.toml --model.hf_assets_path builtin"
    assert parameters(decoder_of(flags)) == count


def test_torchtitans_8b_config_builds_on_meta(shared):
    flags = f"--job.config_file {shared}/torchtitan/llama3_8b.toml --model.hf_assets_path builtin"
    assert parameters(decoder_of(flags)) == 8_030_261_248


def test_validation_inherits_the_data_section_and_overrides_it(tmp_path):
    (tmp_path / "both.jsonl").write_text('{"a": "left", "b": "right"}\n')
    flags = f"--validation.dataset {tmp_path}/both.jsonl --data.text_column a --packing.lanes 2"
    for more, text in [("", "left"), (" --validation.text_column b", "right")]:
        assert validation_text(flags + more) == text


def test_a_registered_validation_set_keeps_its_own_options(tmp_path, monkeypatch):
    (tmp_path / "both.jsonl").write_text('{"a": "left", "b": "right"}\n')
    monkeypatch.setitem(
        DATASETS, "held", Registered(f"{tmp_path}/both.jsonl", None, None, {"text_column": "b"})
    )
    assert validation_text("--validation.dataset=held --data.text_column=a") == "right"


@pytest.mark.parametrize(
    ("wanted", "ranks", "saved", "shape"),
    [
        (-1, 2, None, (4, 1, 0)),
        (24, 2, None, (4, 3, 0)),
        (-1, 1, 8, (4, 2, 0)),
        (-1, 4, 8, (2, 1, 0)),
        (-1, 2, 12, (3, 2, 0)),
        (16, 2, 8, (4, 2, 0)),
        (-1, 3, 8, (3, 1, 1)),
        (2, 64, None, (1, 1, 62)),
    ],
)
def test_a_resume_keeps_the_global_batch_unless_it_is_set(wanted, ranks, saved, shape):
    config = parse_config([f"--training.global_batch_size={wanted}"])
    [stage] = derive(
        config, Kept(global_batch_size=saved), ModelFacts(None, False), DataFacts(), ranks
    ).stages
    assert (stage.batch.rows, stage.batch.micro_batches, stage.batch.empty_rows) == shape


def staged_job():
    write("a.jsonl", 40)
    write("b.jsonl", 40, first_id=500)
    write("held_out.jsonl", 5, first_id=900)
    return f"""{SHORT_ROWS} --training.dataset a.jsonl --training.steps 3 --training.global_batch_size 2
        --validation.dataset held_out.jsonl --training.stages [{{start_step=2,seq_len=48,mix={mix(a=1, b=3)}}}]"""


def types_in(value):
    """The types of everything that `value` holds."""
    if is_dataclass(value):
        inner = vars(value).values()
    elif isinstance(value, dict):
        inner = [*value, *value.values()]
    else:
        inner = value if isinstance(value, list | tuple | frozenset) else ()
    return {type(value)}.union(*map(types_in, inner))


def test_a_plan_is_plain_data_and_the_same_each_time():
    plan = preview(staged_job())
    assert pickle.loads(pickle.dumps(plan)) == plan == preview(staged_job())
    others = {kind for kind in types_in(plan) if not is_dataclass(kind)}
    assert others <= {bool, int, float, str, type(None), list, tuple, dict, frozenset, PosixPath}
    # With these, a part could read a key that belongs to a stage.
    assert types_in(plan).isdisjoint({JobConfig, Training, Validation})


def test_only_the_plan_reads_the_config(monkeypatch):
    readers = set()

    def noting(config, name):
        file = Path(sys._getframe(1).f_code.co_filename)
        if file.is_relative_to(PACKAGE) and file.parent.name not in ("config", "plan"):
            readers.add((str(file.relative_to(PACKAGE)), name))
        return object.__getattribute__(config, name)

    for section in JobConfig, Training, Validation:
        monkeypatch.setattr(section, "__getattribute__", noting)
    assert train(staged_job()) == 0
    for command in "inspect", "inspect --step 3", "evaluate", "export --output hf", "tokenize --output store":
        assert main([*command.split(), "--job.dump_folder", "outputs"]) == 0
    # The ranks must connect before they can plan.
    assert readers == {("cli/rank.py", "comm"), ("cli/evaluate.py", "comm")}
