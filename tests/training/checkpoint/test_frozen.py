"""Frozen weights are saved once, beside the checkpoints that name them."""

import os
import shutil
from pathlib import Path

import pytest
import torch

from tests.training.launch import differing, metrics, tensors
from tests.training.releases import GLM, attempt, export, read, release, texts, train, weights  # noqa: F401
from torchtitan_packing import storage
from torchtitan_packing.cli.main import main
from torchtitan_packing.training.checkpoint import folder as files
from torchtitan_packing.training.checkpoint import save

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

LORA = "--lora.rank 2 --checkpoint.interval 1 --lr_scheduler.total_steps 4"
SAVED = Path("run/checkpoint")


@pytest.fixture(autouse=True)
def base(empty_working_folder):
    release("qwen2", num_hidden_layers=1)


def steps(number):
    return f"{LORA} --training.steps {number}"


def frozen_in(folder=SAVED):
    return sorted(folder.glob("frozen-*"))


def losses(run="run"):
    return [line["loss"] for line in metrics(Path(run))]


def test_each_tensor_is_in_one_place_and_a_moved_folder_goes_on_alone():
    release("glm4_moe", **GLM)
    flags = "--moe.bias_update_rate 0.1 --checkpoint.keep_latest_k 1 --checkpoint.async_mode async"
    train(steps(3), flags, "--job.dump_folder unbroken")
    train(steps(2), flags, "--job.dump_folder first")
    embeddings = weights("base")["model.embed_tokens.weight"]
    shutil.rmtree("base")
    os.rename("first", "run")
    [frozen] = frozen_in()
    train(steps(3), flags)
    assert losses() == losses("unbroken")
    assert sorted(os.listdir(SAVED)) == [frozen.name, "step-3"]
    own = [name for name in tensors(SAVED / "step-3") if name.startswith("lm.")]
    assert [name for name in own if "lora_" not in name] == [
        "lm.model.layers.1.mlp.gate.e_score_correction_bias"
    ]
    assert not tensors(frozen).keys() & own
    assert tensors(frozen)["lm.model.embed_tokens.weight"].equal(embeddings)
    assert read(SAVED / "step-3/state.json")["format_version"] == 4


def test_a_run_that_trains_most_weights_writes_version_3():
    train()
    state = read(SAVED / "step-1/state.json")
    assert state["format_version"] == 3 and "frozen_weights" not in state and not frozen_in()


def test_harm_to_frozen_weights_is_named_and_a_new_copy_mends_it(capsys):
    train(steps(1))
    [frozen] = frozen_in()
    for file in frozen.iterdir():
        content = file.read_bytes()
        for harmed in content[:-1], content[:9] + bytes([content[9] ^ 1]) + content[10:], None:
            file.unlink() if harmed is None else file.write_bytes(harmed)
            assert any(str(frozen) in (files.damage(SAVED / "step-1", rank, 2) or "") for rank in range(2))
        file.write_bytes(content)

    train(steps(1), "--job.dump_folder same")
    release("qwen2", num_hidden_layers=1, initializer_range=0.1)
    train(steps(1), "--job.dump_folder other")
    shutil.rmtree(frozen)
    assert attempt(steps(2)) == 1 and f"copy the run's folder {frozen.name}" in capsys.readouterr().err
    shutil.copytree(*frozen_in(Path("other/checkpoint")), frozen)
    assert attempt(steps(2)) == 1 and "lists other weights" in capsys.readouterr().err
    shutil.copytree(*frozen_in(Path("same/checkpoint")), frozen, dirs_exist_ok=True)
    train(steps(2))
    assert frozen_in() == [frozen] and len(losses()) == 2


def test_frozen_weights_that_are_deleted_during_a_run_are_saved_again(monkeypatch):
    def then_delete(saver, tensors, state, *rest, saving=save.Saver.save):
        saving(saver, tensors, state, *rest)
        if state.step == 1:
            (frozen_in()[0] / "__0_0.distcp").unlink()

    monkeypatch.setattr(save.Saver, "save", then_delete)
    train(steps(3))
    assert len(frozen_in()) == 2 and files.damage(SAVED / "step-1") and not files.damage(SAVED / "step-3")


@pytest.mark.parametrize(("before", "folders"), [("frozen-*/SHA256SUMS", 1), ("step-1/SHA256SUMS", 2)])
def test_a_kill_in_the_first_save_leaves_no_checkpoint_without_its_weights(monkeypatch, before, folders):
    class Killed(BaseException):
        pass

    def create(file):
        if file.match(before):
            raise Killed
        return storage.create(file)

    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr(save, "create", create)
        attempt(steps(1))
    assert not files.checkpoints(SAVED)
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()
    train(steps(1))
    assert len(frozen_in()) == folders and not files.damage(SAVED / "step-1")


def test_going_back_shares_the_frozen_weights_and_a_fresh_model_does_not():
    train(steps(2))
    [frozen] = frozen_in()
    storage.mark(frozen)  # as a copy of the folder that was made during a save can have
    train(steps(2), "--checkpoint.load_step 1")
    [aside] = SAVED.glob("set-aside/*/step-2")
    assert frozen_in() == [frozen] and not files.damage(aside)
    train(steps(3), "--checkpoint.exclude_from_loading model --checkpoint.keep_latest_k 1")
    [fresh] = set(frozen_in()) - {frozen}
    assert read(SAVED / "step-3/state.json")["frozen_weights"]["folder"] == fresh.name
    assert differing(tensors(fresh), tensors(frozen)) and not files.damage(aside)


def test_a_new_run_needs_the_frozen_weights_once_and_saves_its_own(capsys):
    train(
        steps(1),
        "--job.dump_folder first --checkpoint.last_save_model_only --checkpoint.export_dtype bfloat16",
    )
    [frozen] = frozen_in(Path("first/checkpoint"))
    shutil.copytree("first/checkpoint/step-1", "copied/step-1")
    assert attempt(steps(1), start="copied/step-1") == 1
    assert f"copy the run's folder {frozen.name} to {Path.cwd()}/copied/" in capsys.readouterr().err
    os.symlink(Path("first/checkpoint/step-1").resolve(), "best")
    train(steps(1), start="best")
    assert not differing(tensors(*frozen_in()), tensors(frozen))
    shutil.rmtree("first")
    assert weights(export())["lm_head.weight"].equal(weights("base")["lm_head.weight"])


def test_in_a_bucket_a_failed_upload_leaves_nothing_and_a_resume_uploads_no_frozen_weight(s3):
    def run(number):
        storage.mirror_of.cache_clear()
        return attempt(steps(number), f"--job.dump_folder {s3.url}/run")

    saved = storage.as_path(f"{s3.url}/run/checkpoint")
    s3.refuses = lambda method, path: method == "PUT" and path.endswith("step-1/state.json")
    assert run(1) == 1 and storage.names_in(saved) == {".lock"}
    s3.refuses = lambda method, path: False
    assert run(1) == 0
    assert sum(name.startswith("frozen-") for name in storage.names_in(saved)) == 1
    s3.refuses = lambda method, path: method == "PUT" and "frozen-" in path
    assert run(2) == 0
    assert main(["export", "--job.dump_folder", f"{s3.url}/run", "--output", "out"]) == 0
    assert weights("out")["lm_head.weight"].equal(weights("base")["lm_head.weight"])
