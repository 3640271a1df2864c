import json
import random
import shlex
import shutil
from collections import defaultdict
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

from tests.bucket import s3_server
from tests.training.launch import train
from tests.training.test_trainer import model_from
from torchtitan_packing.cli.main import main
from torchtitan_packing.training.spikes import judge


def spikes_in(losses, norms=None):
    """The steps, counted from 0, that the rule reports."""
    history = ()
    found = []
    for step, figures in enumerate(zip(losses, norms or [1.0] * len(losses))):
        typical, history = judge(history, *figures)
        if typical:
            found.append(step)
    return found


def noisy(levels, noise=0.01):
    draw = random.Random(0)
    return [level * draw.lognormvariate(0, noise) for level in levels]


def raised(values, steps, factor):
    return [value * factor if step in steps else value for step, value in enumerate(values)]


def test_noise_a_constant_and_a_drop_are_no_spikes():
    assert spikes_in(noisy([3] * 1000, 0.1), noisy([1] * 1000, 0.3)) == []
    assert spikes_in(raised([3] * 60, [50], 1.001)) == []
    assert spikes_in(raised(noisy([3] * 60), [50], 0.5)) == []


def test_a_falling_loss_hides_no_spike():
    assert spikes_in(raised(noisy([10 * 0.97**step for step in range(60)]), [30], 1.2)) == [30]


def test_earlier_spikes_hide_no_later_one():
    losses = raised(raised(noisy([3] * 60), [30, 31, 38], 50), [40], 1.2)
    assert spikes_in(losses) == [30, 31, 38, 40]


def test_the_gradient_norm_alone_makes_a_spike():
    assert spikes_in(noisy([3] * 60), raised(noisy([1] * 60, 0.1), [40], 5)) == [40]


def test_a_lasting_shift_is_reported_only_where_it_begins():
    assert spikes_in(raised(noisy([3] * 40 + [5] * 60), [50], 1.3)) == [40, 41, 42, 50]


def test_steps_without_targets_are_not_remembered():
    empty = [step for step in range(200) if step % 4]
    losses = raised(raised(noisy([3] * 200), empty, 0), [160], 1.2)
    assert spikes_in(losses, raised([1] * 200, empty, 0)) == [160]


# Neighbours share a prefix. Record 147 is junk on a branch, and 148 is junk that is split.
PREFIX = [5, 6, 7, 8] * 2
DOCUMENTS = [PREFIX + [9 + n % 2] * 8 for n in range(220)]
JUNK = random.Random(0).sample(range(100, 400), 60)
DOCUMENTS[146:148] = [PREFIX + JUNK[:8], JUNK[8:]]
FLAGS = """--packing.no_shuffle --packing.share_prefixes tree --packing.overflow split --packing.window_rows 1
    --training.global_batch_size 4 --training.local_batch_size 1 --training.steps 16 --optimizer.lr 0.01
    --checkpoint.enable --checkpoint.interval 4 --metrics.log_freq 100 --training.skip_data_steps 2"""


@pytest.fixture(scope="module")
def flags(tmp_path_factory):
    file = tmp_path_factory.mktemp("data") / "data.jsonl"
    records = [{"input_ids": ids, "labels": [-100, -100, *ids[2:]]} for ids in DOCUMENTS]
    file.write_text("\n" + "".join(json.dumps(record) + "\n" for record in records))
    return f"--training.dataset {file} {FLAGS}"


@pytest.fixture(scope="module")
def run(tmp_path_factory, flags):
    return train(tmp_path_factory.mktemp("spike") / "it's a run", flags, "--metrics.enable_tensorboard")


def the_spike(run):
    [line] = [line for line in run.lines if "spike" in line]
    return line


def words_after(run, label):
    return shlex.split(run.output.partition(label)[2].splitlines()[0])


def test_a_spike_is_logged_with_its_documents_whatever_the_frequency(run):
    line = the_spike(run)
    assert run.column("step") == [1, 2, line["step"], 16] and "TensorBoard has failed" not in run.output
    places = [document["place"] for document in line["spike"]["documents"]]
    assert [place.rpartition("/")[2] for place in places[:2]] == [f"data.jsonl, line {n}" for n in (149, 148)]
    assert all(place in run.output for place in places)


@pytest.mark.parametrize("context", [1, 2])
def test_a_resume_on_two_ranks_gives_each_documents_own_loss(tmp_path, run, flags, context, capsys):
    step = the_spike(run)["step"]
    shutil.copytree(run.folder / "checkpoint", tmp_path / "checkpoint")
    again = train(
        tmp_path,
        flags,
        f"--checkpoint.load_step {(step - 2) // 4 * 4} --checkpoint.keep_steps {step - 1}",
        f"--parallelism.context_parallel_degree {context}",
        ranks=2,
    )
    assert the_spike(again)["step"] == step
    program, *command = words_after(run, "To inspect it:")
    assert program == "torchtitan-packing" and main([*command, "--json"]) == 0
    pieces = json.loads(capsys.readouterr().out)["documents"]
    assert any(piece["shared_tokens"] and piece["record"] == 147 for piece in pieces)
    assert [piece["record"] for piece in pieces].count(148) == 2
    model = model_from(again.tensors(step - 1))
    losses = defaultdict(list)
    for piece in pieces:
        ids = torch.tensor(DOCUMENTS[piece["record"] - 1][piece["first_token"] :][: piece["tokens"] + 1])
        own = F.cross_entropy(model(ids[None, :-1])[0], ids[1:], reduction="none")
        losses[f"{piece['file']}, line {piece['record'] + 1}"] += own[-piece["targets"] :].tolist()
    documents = the_spike(again)["spike"]["documents"]
    assert len(documents) == 5
    typical = the_spike(again)["spike"]["typical_loss"]
    excess = {place: sum(own) - typical * len(own) for place, own in losses.items()}
    named = [excess[document["place"]] for document in documents]
    assert named == pytest.approx(sorted(excess.values(), reverse=True)[:5], abs=1e-3)
    for document in documents:
        own = losses[document["place"]]
        assert document["targets"] == len(own)
        assert document["loss"] == pytest.approx(sum(own) / len(own), abs=1e-4)


def test_the_logged_flags_skip_the_step(tmp_path, run, flags):
    shutil.copytree(run.folder, tmp_path, dirs_exist_ok=True)
    again = train(tmp_path, flags, words_after(run, "To skip it, train again with:"))
    assert [line["step"] for line in again.lines if "skipped" in line] == [2, the_spike(run)["step"]]
    assert again.column("spike") == []


def test_the_flags_name_a_regular_checkpoint_and_not_one_that_was_only_the_best(tmp_path, flags):
    held_out = tmp_path / "held_out.jsonl"
    held_out.write_text(json.dumps({"input_ids": DOCUMENTS[0]}))
    best = f"--validation.dataset {held_out} --validation.freq 1 --checkpoint.keep_best"
    run = train(tmp_path / "run", flags, best, "--checkpoint.interval 7")
    assert words_after(run, "To skip it, train again with:")[-2:] == ["--checkpoint.load_step", "7"]


def test_without_a_checkpoint_the_flags_repeat_the_run_from_its_start(tmp_path, flags):
    flags += f" --checkpoint.interval 100 --checkpoint.folder {tmp_path}/elsewhere"
    first = train(tmp_path / "run", flags, "--debug.seed 5")
    advice = words_after(first, "To skip it, train again with:")
    again = train(Path(advice[advice.index("--job.dump_folder") + 1]), flags, advice)
    assert again.lines[0]["loss"] == first.lines[0]["loss"] and again.column("spike") == []


def test_a_cached_text_and_a_store_in_a_bucket_give_the_place_in_the_text(tmp_path, flags, capsys):
    def first_place(flags):
        capsys.readouterr()
        assert main(["inspect", *flags.split(), "--step", "13", "--json"]) == 0
        [first, *_] = json.loads(capsys.readouterr().out)["documents"]
        return first["file"].rpartition("/")[2], first["record"], first["line"]

    flags += f" --model.flavor tiny --training.seq_len 32 --job.dump_folder {tmp_path}"
    file, record, line = first_place(flags)
    assert (file, line) == ("data.jsonl", record + 1)
    data = Path(flags.split()[1])
    (tmp_path / "text").mkdir()
    lines = data.read_text().splitlines(keepends=True)
    (tmp_path / "text/a.jsonl").write_text("".join(lines[:11]))
    (tmp_path / "text/b.jsonl").write_text("".join(lines[11:]))
    with s3_server() as server:
        store = f"{server.new_bucket()}/store"
        assert main(["tokenize", "--training.dataset", str(tmp_path / "text"), "--output", store]) == 0
        file, record, line = first_place(f"{flags} --training.dataset {store}")
        assert file == "b.jsonl" and line is None
    streamed = f"{flags} --training.dataset {tmp_path}/text --packing.order stream"
    assert first_place(streamed)[:2] == (file, record)
