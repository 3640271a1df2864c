"""Named validation sets, each source's loss, `evaluate`, and what a run keeps for a comparison."""

import json
import math
import subprocess

import pytest
import torch
import torch.nn.functional as F
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.training.launch import ENVIRONMENT, PATIENCE, documents, flags_for, launcher, train, write_records
from tests.training.test_trainer import mean_loss, model_from
from torchtitan_packing import HuggingFaceTokenizer, UserError, __version__
from torchtitan_packing.cli.main import main
from torchtitan_packing.config import parse_config

TEXTS = {
    "prose": [f"The barge left at {hour}." for hour in range(9)] + ["Élan, 中文 🙂"],
    "sums": [f"{n} + {n} = {2 * n}" for n in range(5)],
}
CONFIG = """
[model]
flavor = "tiny"
[training]
local_batch_size = 2
mix = [{{dataset = "{0}/low.jsonl"}}, {{dataset = "{0}/high.jsonl", weight = 3}}]
global_batch_size = 8
[optimizer]
lr = 3e-3
[lr_scheduler]
warmup_steps = 1
total_steps = 7
[checkpoint]
enable = true
interval = 1
keep_latest_k = 2
[metrics]
log_freq = 1
enable_tensorboard = true
[validation]
seq_len = 32
local_batch_size = 1
freq = 100
[[validation.sets]]
name = "prose"
dataset = "{0}/prose.jsonl"
[[validation.sets]]
name = "sums"
dataset = "{0}/sums.jsonl"
text_column = "body"
"""


def write_texts(file, texts, column="text"):
    file.write_text("".join(json.dumps({column: text}) + "\n" for text in texts))
    return file


@pytest.fixture(scope="module")
def flags(tmp_path_factory):
    folder = tmp_path_factory.mktemp("judged")
    write_records(folder / "low.jsonl", [[5, 6, 7, 8, 9]] * 9)
    write_records(folder / "high.jsonl", [[900, 901, 902, 903, 904, 905, 906, 907, 908]] * 9)
    write_texts(folder / "prose.jsonl", TEXTS["prose"])
    write_texts(folder / "sums.jsonl", TEXTS["sums"], "body")
    (folder / "job.toml").write_text(CONFIG.format(folder))
    return folder / "run", f"--job.config_file {folder}/job.toml"


@pytest.fixture(scope="module")
def run(flags):
    """Two starts, of which only the first names the milestone."""
    train(*flags, "--training.steps 3 --checkpoint.keep_steps 2 --checkpoint.interval 100")
    return train(*flags, "--training.steps 7 --parallelism.context_parallel_degree 2", ranks=2)


def evaluate(capsys, folder, *flags):
    assert main(["evaluate", "--json", *flags_for(folder, flags)]) == 0
    return json.loads(capsys.readouterr().out)


def test_each_set_has_the_loss_and_bits_per_byte_of_its_documents_alone(run):
    model, tokenizer, line = model_from(run.tensors(7)), HuggingFaceTokenizer("builtin"), run.lines[-1]
    everything = []
    for name, texts in TEXTS.items():
        encoded = [tokenizer.encode(text, add_bos=True, add_eos=True) for text in texts]
        loss, targets = mean_loss(model, encoded).item(), sum(len(ids) - 1 for ids in encoded)
        bits = loss * targets / math.log(2) / len("".join(texts).encode())
        assert line["sets"][name] == pytest.approx({"loss": loss, "targets": targets, "bits_per_byte": bits})
        everything += encoded
    assert line["val_loss"] == pytest.approx(mean_loss(model, everything).item())
    assert line["val_targets"] == sum(len(ids) - 1 for ids in everything)


def test_the_last_step_is_validated_once(run, flags):
    again = train(*flags, "--training.steps 7")
    assert [line["step"] for line in again.lines if "sets" in line] == [1, 3, 7]


def test_the_last_step_of_data_that_ends_is_validated(tmp_path):
    data = write_records(tmp_path / "data.jsonl", documents(20))
    run = train(
        tmp_path, f"--training.dataset {data} --training.epochs 1 --validation.enable --validation.steps 1"
    )
    assert "The data ended" in run.output and "val_loss" in run.lines[-1]
    assert run.lines[-1]["step"] == run.lines[-2]["step"] > 1


def test_each_source_has_its_own_loss_and_they_add_up(run):
    for line in (line for line in run.lines if "loss" in line):
        sources = line["sources"].values()
        assert sum(source["targets"] for source in sources) == line["targets"]
        assert sum(s["loss"] * s["targets"] for s in sources) == pytest.approx(line["loss"] * line["targets"])
    model, (low, high) = model_from(run.tensors(6)), run.column("sources")[-1].values()
    assert low["loss"] == pytest.approx(mean_loss(model, [list(range(5, 10))]).item(), rel=1e-5)
    assert high["loss"] == pytest.approx(mean_loss(model, [list(range(900, 909))]).item(), rel=1e-5)


def test_a_milestone_is_saved_and_outlives_its_setting(run):
    assert run.saved == ["step-2", "step-6", "step-7"]


def test_the_folder_keeps_the_config_the_log_and_each_start(run):
    first, second, *_ = map(json.loads, (run.folder / "starts.jsonl").read_text().splitlines())
    assert [(start["after_step"], start["ranks"]) for start in (first, second)] == [(0, 1), (3, 2)]
    assert first["config"]["training"]["steps"] == 3 and torch.__version__.startswith(
        first["versions"]["torch"]
    )
    assert first["versions"]["torchtitan-packing"] == __version__
    assert json.loads((run.folder / "job_config.json").read_text())["training"]["steps"] == 7
    log = (run.folder / "train.log").read_text()
    assert log.count("step:  1 ") == 2 and log.count("step:  7 ") == 2  # training and validation


def test_evaluate_gives_the_runs_own_figures_and_charts_them(run, flags, capsys):
    found, line = evaluate(capsys, *flags), run.lines[-1]
    assert (found["step"], found["val_loss"]) == (7, pytest.approx(line["val_loss"]))
    assert found["sets"] == {name: pytest.approx(figures) for name, figures in line["sets"].items()}
    for folder in (run.folder / "tb", run.folder / "tb" / "evaluate"):
        last = EventAccumulator(str(folder)).Reload().Scalars("sets/sums/bits_per_byte")[-1]
        assert (last.step, last.value) == (7, pytest.approx(line["sets"]["sums"]["bits_per_byte"]))


def test_evaluate_scores_the_same_rows_on_any_number_of_ranks(run, flags, capsys, python):
    limited = "--step 2 --validation.steps 3 --validation.seq_len 8 --metrics.no_enable_tensorboard"
    words = ["-m", "torchtitan_packing", "evaluate", "--json", *flags_for(flags[0], [flags[1], limited])]
    two = json.loads(subprocess.check_output([*launcher(python), *words], env=ENVIRONMENT, timeout=PATIENCE))
    one = evaluate(capsys, *flags, limited)
    assert one["step"] == 2 and 2 * 16 < one["val_targets"] <= 2 * 24
    assert two["sets"] == {name: pytest.approx(figures) for name, figures in one["sets"].items()}


def test_a_checkpoint_needs_none_of_its_runs_settings(run, tmp_path, capsys):
    held_out = f"--validation.dataset {write_texts(tmp_path / 'prose.jsonl', TEXTS['prose'])}"
    initial = f"--model.flavor debugmodel --checkpoint.initial_load_path {run.folder}/checkpoint/step-7"
    found = evaluate(capsys, tmp_path, held_out, initial)
    assert found["val_loss"] == pytest.approx(run.lines[-1]["sets"]["prose"]["loss"])
    assert main(["evaluate", *held_out.split()]) == 1 and "holds no checkpoint" in capsys.readouterr().err


def test_evaluate_equals_transformers_on_smollm2(tmp_path, hub_model, capsys):
    transformers = pytest.importorskip("transformers")
    folder, texts = hub_model("HuggingFaceTB/SmolLM2-135M", weights=True), TEXTS["prose"][-3:]
    flags = f"--validation.dataset {write_texts(tmp_path / 'a.jsonl', texts)} --validation.seq_len 32"
    found = evaluate(
        capsys, tmp_path, flags, f"--checkpoint.initial_load_path {folder} --validation.local_batch_size 1"
    )
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    tokenizer, total = transformers.AutoTokenizer.from_pretrained(folder), 0.0
    for text in texts:
        ids = torch.tensor([*tokenizer.encode(text), tokenizer.eos_token_id])
        total += F.cross_entropy(model(ids[None, :-1]).logits[0], ids[1:], reduction="sum").item()
    [figures] = found["sets"].values()
    assert figures["loss"] * figures["targets"] == pytest.approx(total, rel=1e-5)
    # With no BOS, a text's first token is not scored.
    scored = "".join(tokenizer.decode(tokenizer.encode(text)[1:]) for text in texts)
    assert figures["bits_per_byte"] == pytest.approx(total / math.log(2) / len(scored.encode()), rel=1e-5)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (
            ["--validation.sets", '[{dataset="a"}, {dataset="b", name="a"}]'],
            "Two of validation.sets are called",
        ),
        (["--validation.sets", '[{name="a"}]'], "validation.sets.dataset is missing in source 1"),
        (["--validation.sets", '[{dataset="a", weight=2}]'], "validation.sets.weight in source 1 is not"),
        (
            ["--validation.sets", '[{dataset="a"}]', "--validation.dataset", "b"],
            "validation.sets replaces it",
        ),
        (["--checkpoint.no_enable", "--checkpoint.keep_steps", "5"], "needs checkpoint.enable"),
    ],
)
def test_mistakes_are_named(words, message):
    with pytest.raises(UserError, match=message):
        parse_config(words)
