import json
import os
import re
import resource
import shutil
import signal
import subprocess
import threading
import time
from functools import partial

import pytest
import torch
import torch.distributed.checkpoint as dcp

from tests.training.launch import (
    attempt,
    differing,
    documents,
    refusal,
    start,
    train,
    wait_for_text,
    write_records,
)
from torchtitan_packing.errors import UserError
from torchtitan_packing.training import trainer
from torchtitan_packing.training.checkpoint import folder as files
from torchtitan_packing.training.checkpoint import save as checkpoint_save

SAVING = "--checkpoint.enable --checkpoint.interval 2 --lr_scheduler.total_steps 12"


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    return train(tmp_path_factory.mktemp("unbroken"), SAVING)


@pytest.fixture
def copy(tmp_path, unbroken):
    """A folder with the unbroken run's metrics and its steps 2, 4 and 6."""
    return shutil.copytree(unbroken.folder, tmp_path / "run")


def flip(file, where=0.5):
    content = bytearray(file.read_bytes())
    content[int(len(content) * where)] ^= 1
    file.write_bytes(content)


def cut(file):
    os.truncate(file, file.stat().st_size // 2)


def test_stopping_at_every_step_changes_no_bit(tmp_path, unbroken):
    for steps in range(1, 7):
        run = train(tmp_path, SAVING, f"--training.steps {steps}")
    assert run.exact == unbroken.exact and not differing(run.tensors(6), unbroken.tensors(6))
    assert len(re.findall("loss: ", run.output)) == 1
    again = train(tmp_path, SAVING)
    assert again.exact == run.exact and "loss: " not in again.output and "complete at step 6" in again.output


def test_from_2_ranks_to_1_to_3_with_lanes(tmp_path):
    flags = f"{SAVING} --packing.lanes 2 --training.local_batch_size 3"
    expected = train(tmp_path / "unbroken", flags, "--training.global_batch_size 6")
    train(tmp_path, flags, "--training.steps 2", ranks=2)
    train(tmp_path, flags, "--training.steps 4 --training.dataloader.num_workers 2")
    run = train(tmp_path, flags, ranks=3)
    assert "6 rows of 32 tokens: 3 ranks x 1 micro-batches x 2 rows" in run.output
    assert run.column("targets") == expected.column("targets")
    assert run.column("loss") == pytest.approx(expected.column("loss"), abs=1e-4)


def test_a_checkpoint_is_plain_files_with_no_pickled_value(unbroken):
    checkpoint = unbroken.folder / "checkpoint/step-4"
    assert sorted(os.listdir(checkpoint)) == [
        ".metadata",
        "SHA256SUMS",
        "__0_0.distcp",
        "state.json",
        "tokenizer",
    ]
    assert unbroken.tensors(4).keys() == files.read_metadata(checkpoint).state_dict_metadata.keys()
    assert unbroken.tensors(4)["optimizer.state.layers.0.attention.wq.weight.step"] == 4
    state = files.read_state(checkpoint)
    assert (state.step, state.global_batch_size, state.model["dim"], state.data["row"]) == (4, 4, 64, 16)
    if shutil.which("sha256sum"):
        subprocess.run(["sha256sum", "--check", "--quiet", "SHA256SUMS"], cwd=checkpoint, check=True)


@pytest.mark.parametrize(
    "name", [".metadata", "SHA256SUMS", "__0_0.distcp", "state.json", "tokenizer/tokenizer.json"]
)
@pytest.mark.parametrize("harm", [os.remove, cut, flip, partial(flip, where=0.999)])
def test_any_harm_to_any_file_is_found(copy, name, harm):
    newest = copy / "checkpoint/step-6"
    assert files.damage(newest) is None
    harm(newest / name)
    assert any(files.damage(newest, rank, 2) for rank in range(2))
    assert files.choose_checkpoint(files.checkpoints(copy / "checkpoint")).name == "step-4"


def test_losing_both_of_our_own_files_is_damage(copy):
    for name in ("SHA256SUMS", "state.json"):
        os.remove(copy / "checkpoint/step-6" / name)
    assert "missing" in files.damage(copy / "checkpoint/step-6")


def test_a_newer_format_is_refused(copy):
    file = copy / "checkpoint/step-6/state.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"format_version": 5}))
    with pytest.raises(UserError, match="format version 5"):
        files.read_state(file.parent)


def test_all_ranks_pass_over_damage_that_one_finds(copy, unbroken):
    flip(copy / "checkpoint/step-6/__0_0.distcp")
    assert [bool(files.damage(copy / "checkpoint/step-6", rank, 2)) for rank in range(2)] == [False, True]
    with (copy / "metrics.jsonl").open("a") as file:
        file.write('{"step": 7, "lo')
    run = train(copy, SAVING, ranks=2)
    assert re.search(
        r"Warning: .*damaged.*step-6: __0_0.distcp.*\n(.*\n)*.*Resuming from .*step-4", run.output
    )
    assert run.column("step") == [1, 2, 3, 4, 5, 6]
    assert run.column("loss") == pytest.approx(unbroken.column("loss"), abs=1e-4)
    assert files.damage(copy / "checkpoint/step-6") is None
    assert len((copy / "metrics.superseded.jsonl").read_text().splitlines()) == 3


def test_with_no_whole_checkpoint_the_run_does_not_start_afresh(copy):
    for step in (2, 4, 6):
        cut(copy / f"checkpoint/step-{step}/__0_0.distcp")
    before = (copy / "metrics.jsonl").read_text()
    assert re.search("Every checkpoint .* is damaged .*step-6.*step-4.*step-2", refusal(copy, SAVING))
    assert (copy / "metrics.jsonl").read_text() == before


def die_before_the_manifest():
    checkpoint_save.Saver._set_aside = lambda *_: os.kill(os.getpid(), signal.SIGKILL)


def test_a_kill_in_the_first_save_leaves_no_step(tmp_path, unbroken):
    killed = attempt(tmp_path, SAVING, prepare=die_before_the_manifest)
    assert killed.statuses == [-signal.SIGKILL] and killed.saved == ["step-2", "step-2.unfinished"]
    run = train(tmp_path, SAVING)
    assert run.exact == unbroken.exact and run.saved == ["step-2", "step-4", "step-6"]


def test_only_our_oldest_checkpoints_are_deleted(copy):
    for name in ("step-old", "step-1"):
        (copy / "checkpoint" / name).mkdir()
    (copy / "checkpoint/step-4/notes.txt").write_text("mine")
    flags = f"{SAVING} --checkpoint.interval 1 --checkpoint.keep_latest_k 2"
    assert train(copy, flags, "--training.steps 10").saved == [
        "step-1",
        "step-10",
        "step-4",
        "step-9",
        "step-old",
    ]
    assert "step-10, after step 10" in train(copy, flags, "--training.steps 11").output


def fill_the_disk():
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, 200_000))


@pytest.mark.parametrize(("mode", "ranks"), [("disabled", 2), ("async", 1)])
def test_a_full_disk_harms_no_earlier_checkpoint(copy, mode, ranks):
    flags = f"{SAVING} --training.steps 16 --checkpoint.keep_latest_k 1 --checkpoint.async_mode {mode}"
    assert re.search(
        "Saving .*step-8 failed: .*File too large", refusal(copy, flags, ranks=ranks, prepare=fill_the_disk)
    )
    assert sorted(os.listdir(copy / "checkpoint")) == ["step-2", "step-4", "step-6"]
    assert not any(map(files.damage, files.checkpoints(copy / "checkpoint").values()))


def write_only_after_the_next_step():
    save, train_step, stepped = (
        dcp.save,
        trainer.Trainer._train_step,
        {step: threading.Event() for step in range(8)},
    )
    stepped[7].set()

    def late_save(contents, **options):
        assert stepped[int(contents["train_state.step"]) + 1].wait(60)
        save(contents, **options)

    def announced_step(self, step, *rest):
        result = train_step(self, step, *rest)
        stepped[step].set()
        return result

    dcp.save, trainer.Trainer._train_step = late_save, announced_step


def test_a_save_in_the_background_holds_the_step_that_it_names(tmp_path, unbroken):
    run = train(tmp_path, SAVING, "--checkpoint.async_mode async", prepare=write_only_after_the_next_step)
    for step in (2, 4, 6):
        assert not differing(run.tensors(step), unbroken.tensors(step))
        ours, theirs = (files.read_state(r.folder / f"checkpoint/step-{step}") for r in (run, unbroken))
        assert ours == theirs


def close_stagers_after_one_use():
    """As torch 2.11 does."""
    stager, stage = dcp.staging.DefaultStager, dcp.staging.DefaultStager.stage
    stager.stage = lambda self, contents: (stage(self, contents), self.close())[0]
    torch.__version__ = type(torch.__version__)("2.11.0")


def test_the_oldest_torch_saves_in_the_background_more_than_once(tmp_path, unbroken):
    run = train(tmp_path, SAVING, "--checkpoint.async_mode async", prepare=close_stagers_after_one_use)
    assert not differing(run.tensors(6), unbroken.tensors(6))


def forbid_cuda_outside_the_main_thread():
    """To a thread CUDA seems present, and PyTorch's writer of GPU tensors, which takes a stream, fails."""
    torch.cuda.is_available = lambda: threading.current_thread().name.startswith("checkpoint")
    dcp.filesystem._OverlappingCpuLoader = None


def test_a_save_in_the_background_does_not_touch_cuda(tmp_path):
    flags = "--checkpoint.async_mode async --training.steps 1"
    assert train(tmp_path, SAVING, flags, prepare=forbid_cuda_outside_the_main_thread).saved == ["step-1"]


def test_load_step_goes_back_and_sets_the_later_checkpoints_aside(copy, unbroken):
    assert "no checkpoint step-3. The steps that are saved: 2, 4, 6" in refusal(
        copy, SAVING, "--checkpoint.load_step 3"
    )
    back = train(copy, SAVING, "--checkpoint.load_step 2 --training.steps 3")
    assert back.exact == unbroken.exact[:3] and back.saved == ["set-aside", "step-2", "step-3"]
    assert sorted(path.name for path in copy.glob("checkpoint/set-aside/*/*")) == ["step-4", "step-6"]
    assert train(copy, SAVING).exact == unbroken.exact


def test_load_only_saves_nothing(copy):
    assert "names step 5, which" in refusal(copy, SAVING, "--training.steps 8 --training.skip_data_steps 5")
    run = train(copy, SAVING, "--checkpoint.load_only --training.steps 8")
    assert run.column("step") == list(range(1, 9)) and run.saved == ["step-2", "step-4", "step-6"]


def test_an_initial_load_takes_weights_or_everything_and_own_checkpoints_win(tmp_path, unbroken):
    initial = f"{SAVING} --checkpoint.initial_load_path {unbroken.folder}/checkpoint/step-4"
    everything = train(tmp_path / "all", initial, "--checkpoint.no_initial_load_model_only")
    assert everything.exact == unbroken.exact[4:]

    weights = train(tmp_path, initial, "--training.steps 1 --optimizer.lr 0 --training.global_batch_size 4")
    assert (weights.column("step"), weights.column("targets")) == ([1], unbroken.column("targets")[:1])
    assert all(
        "." in n and n.split(".")[0] in ("optimizer", "train_state")
        for n in differing(weights.tensors(1), unbroken.tensors(4))
    )
    assert weights.tensors(1)["optimizer.state.norm.weight.step"] == 1
    assert (
        f"Resuming from {tmp_path}/checkpoint/step-1" in train(tmp_path, initial, "--training.steps 2").output
    )


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--model.n_layers 1", r"holds another model: layers.1.* absent here"),
        ("--model.dim 32", r"tok_embeddings.weight is \[2048, 64\] there, and \[2048, 32\] here"),
        ("--training.seq_len 64", "seq_len.*training.data_stage = 2"),
    ],
)
def test_a_resume_that_does_not_fit_is_refused(copy, flags, message):
    assert re.search(message, refusal(copy, SAVING, flags, "--training.steps 7"))


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_a_tied_matrix_may_be_stored_twice_if_the_two_are_equal(tmp_path, unbroken):
    weights = {name: x for name, x in unbroken.tensors(2).items() if name.endswith(".weight")}
    dcp.save(weights, checkpoint_id=tmp_path / "untied")
    weights["output.weight"] = weights["tok_embeddings.weight"]
    dcp.save(weights, checkpoint_id=tmp_path / "tied")
    flags = "--model.enable_weight_tying --training.steps 1 --optimizer.lr 0 --checkpoint.initial_load_path"
    assert "has no tokenizer" in refusal(tmp_path / "a", SAVING, flags, [tmp_path / "tied"])
    flags = f"--model.flavor tiny --model.hf_assets_path builtin {flags}"
    assert "differs from" in refusal(tmp_path / "a", SAVING, flags, [tmp_path / "untied"])
    run = train(tmp_path / "b", SAVING, flags, [tmp_path / "tied"], ranks=2)
    del weights["output.weight"]
    assert not differing(run.tensors(1), weights)


def test_a_weights_only_last_save(copy):
    flags = f"{SAVING} --checkpoint.last_save_model_only --checkpoint.export_dtype bfloat16"
    flags += " --checkpoint.keep_latest_k 1"
    run = train(copy, flags, "--training.steps 7")
    assert run.tensors(7)["norm.weight"].dtype == torch.bfloat16 and "step-6" in run.saved
    assert not any(name.startswith("optimizer") for name in run.tensors(7))
    assert "complete at step 7" in train(copy, flags, "--training.steps 7").output
    assert "--checkpoint.exclude_from_loading dataloader,optimizer" in refusal(
        copy, flags, "--training.steps 9"
    )


@pytest.mark.parametrize(
    "change",
    ["--training.data_stage 2", "--checkpoint.exclude_from_loading dataloader,optimizer,lr_scheduler"],
)
def test_a_change_of_data_happens_once(tmp_path, copy, change):
    data = write_records(tmp_path / "new.jsonl", documents(300))
    flags = f"{SAVING} --training.dataset {data} --training.seq_len 48 {change}"
    straight = train(shutil.copytree(copy, tmp_path / "straight"), flags, "--training.steps 10")
    train(copy, flags, "--training.steps 8")
    run = train(copy, flags, "--training.steps 10")
    assert run.exact == straight.exact and run.column("step") == list(range(1, 11))
    afresh = "exclude" in change
    assert run.tensors(10)["optimizer.state.norm.weight.step"] == (4 if afresh else 10)
    assert run.lines[6]["lr"] == pytest.approx(6e-4 if afresh else 3e-3)


def test_a_longer_row_in_stage_2_repeats_no_data(tmp_path):
    texts = documents(100)
    flags = f"{SAVING} --training.dataset {write_records(tmp_path / 'data.jsonl', texts)} --training.epochs 1"
    train(tmp_path, flags, "--training.steps 3")
    run = train(tmp_path, flags, "--training.steps 99 --training.data_stage 2 --training.seq_len 64")
    assert sum(run.column("targets")) == sum(len(ids) - 1 for ids in texts)
    assert f"step-{run.lines[-1]['step']}" in run.saved


def pause_in_the_first_step():
    trainer.Trainer._train_step = lambda *_: print("paused", flush=True) or time.sleep(300)


def test_a_second_job_on_a_folder_is_refused_until_the_first_is_dead(tmp_path):
    [first], log = start(tmp_path, SAVING, prepare=pause_in_the_first_step)
    try:
        wait_for_text(log, "paused")
        assert f"Another job (process {first.pid} on " in refusal(tmp_path, SAVING)
        assert "Another job" in refusal(
            tmp_path / "other", SAVING, f"--checkpoint.folder {tmp_path}/checkpoint"
        )
    finally:
        first.kill()
        first.join()
    assert train(tmp_path, SAVING, "--training.steps 1").saved == ["step-1"]
