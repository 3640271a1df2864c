"""Runs in a bucket, URLs with secrets, and checkpoints that try to run code."""

import base64
import json
import os
import pickle
import shutil
import sys
from pathlib import Path

import fsspec
import pytest
import torch
import torch.distributed.checkpoint as dcp

from tests.data.server import Files, serve
from tests.data.streams import dataset, rows
from tests.training.launch import SMALL, documents, write_records
from torchtitan_packing import UserError, storage
from torchtitan_packing.cli.main import main
from torchtitan_packing.config import parse_config
from torchtitan_packing.data.loader import StepLoader
from torchtitan_packing.quoting import shown
from torchtitan_packing.storage import as_path, names_in
from torchtitan_packing.titan.microbatches import Microbatches
from torchtitan_packing.training.checkpoint import folder as files
from torchtitan_packing.training.checkpoint.load import torchtitan_dataset_states
from torchtitan_packing.training.checkpoint.save import Saver
from torchtitan_packing.training.distributed.ranks import connect
from torchtitan_packing.training.distributed.stopping import StopRequest
from torchtitan_packing.training.plan import plan_training
from torchtitan_packing.training.reporting.console import set_up_logging
from torchtitan_packing.training.trainer import train as run_plan

JOB = f"""{SMALL} --checkpoint.enable --checkpoint.interval 2 --lr_scheduler.total_steps 12 --model.n_layers 1
    --training.dataset data.jsonl --optimizer.lr 1e-3"""
TEXTS = "".join(json.dumps({"text": f"Document {n} " * (3 + n % 7)}) + "\n" for n in range(200)).encode()


@pytest.fixture(autouse=True)
def data(empty_working_folder):
    write_records(Path("data.jsonl"), documents(200))


def train(folder, steps, flags=""):
    """Trains in this process, with none of the last run's local files, and returns the losses so far."""
    storage.mirror_of.cache_clear()
    set_up_logging()
    config = parse_config(f"{JOB} --job.dump_folder {folder} --training.steps {steps} {flags}".split())
    try:
        with connect(torch.device("cpu"), 60) as ranks, plan_training(config, ranks) as planned:
            run_plan(*planned, ranks, StopRequest())
    finally:
        if torch.distributed.is_initialized():
            torch.distributed.destroy_process_group()
    lines = map(json.loads, (as_path(folder) / "metrics.jsonl").read_text().splitlines())
    return [line["loss"] for line in lines if "loss" in line]


def test_a_job_whose_plan_is_refused_does_not_take_the_folder_over(s3):
    run = as_path(s3.url + "/run")
    train(run, 2)
    owner = (run / ".lock").read_text()
    with pytest.raises(UserError, match="typo.jsonl"):
        train(run, 4, "--training.dataset typo.jsonl")
    assert (run / ".lock").read_text() == owner


def test_a_run_in_a_bucket_outlasts_a_failed_upload_and_damage(s3):
    run, expected = as_path(s3.url + "/run"), train("local", 6)
    s3.refuses = lambda method, path: method == "PUT" and "step-4/SHA" in path
    with pytest.raises(UserError, match="Saving .*step-4 failed"):
        train(run, 6)
    assert names_in(run / "checkpoint") == {".lock", "step-2"}

    s3.refuses = lambda method, path: False
    storage.mark(run / "checkpoint/step-8")  # as a kill in mid-upload leaves it
    (run / "checkpoint/step-8/__0_0.distcp").write_bytes(b"half")
    client, _ = storage.filesystem_of(run)
    client.call_s3("create_multipart_upload", Bucket=s3.url[5:], Key="run/checkpoint/step-8/__1_0.distcp")
    (run / "checkpoint/step-4/state.json").write_text("{}")  # with no mark, this is damage
    assert train(run, 6, "--checkpoint.keep_latest_k 1 --checkpoint.async_mode async") == expected
    assert names_in(run / "checkpoint") == {".lock", "set-aside", "step-6"}
    assert not client.list_multipart_uploads(s3.url[5:]) and files.damage(run / "checkpoint/step-6") is None
    log = (run / "train.log").read_text()
    assert log.count("Results go to") == 2 and log.count("damaged") == 1 and "complete at step 6" in log

    s3.refuses = lambda method, path: path.endswith(".distcp")
    with pytest.raises(UserError, match="Cannot read .*step-6"):
        files.damage(run / "checkpoint/step-6")
    assert not Path("s3:").exists()


def test_a_job_that_was_taken_over_writes_no_checkpoint_and_replaces_no_file(bucket, monkeypatch):
    folder, publish = as_path(bucket + "/checkpoint"), Saver._publish
    monkeypatch.setattr(Saver, "_publish", lambda *x: ((folder / ".lock").write_text("newer"), publish(*x)))
    with pytest.raises(UserError, match=r"Another job \(newer\) has taken over"):
        train(bucket, 1)
    assert files.checkpoints(folder) == {}
    with pytest.raises(FileExistsError), storage.create(folder / ".lock") as late:
        late.write(b"older")
    assert (folder / ".lock").read_text() == "newer"


def test_an_export_goes_to_a_bucket_and_serves_as_a_base_model_from_there(s3):
    train("first", 1)
    export = ["export", "--job.dump_folder", "first", "--output"]
    s3.refuses = lambda method, path: method == "PUT" and path.endswith("/config.json")
    assert main([*export, f"{s3.url}/hf"]) == 1
    s3.refuses = lambda method, path: False
    assert (
        main([*export, f"{s3.url}/hf"]) == main([*export, "hf"]) == 0 and main([*export, f"{s3.url}/hf"]) == 1
    )
    assert names_in(as_path(f"{s3.url}/hf")) == set(os.listdir("hf")) and not Path("s3:").exists()
    start = "--checkpoint.initial_load_path"
    assert train("remote", 1, f"{start} {s3.url}/hf") == train("local", 1, f"{start} hf")


def test_a_run_whose_checkpoints_are_all_set_aside_does_not_start_afresh():
    Path("run/checkpoint/set-aside/then/step-2").mkdir(parents=True)
    with pytest.raises(UserError, match="Move one back"):
        train("run", 1)


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "gcsfs", None)
    monkeypatch.setattr(sys.modules["fsspec.registry"], "registry", {})
    assert "gs" in fsspec.available_protocols()
    with pytest.raises(UserError, match=r"torchtitan-packing\[gcs\]"):
        as_path("gs://bucket/run")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("https://me:p@ss@host/a b.jsonl?sig=X&y=Z", "https://host/a b.jsonl"),
        (
            "Cannot read HTTP://token@host/a?X and ftp://me:X@host/b",
            "Cannot read HTTP://host/a and ftp://host/b",
        ),
        *[
            (url, url)
            for url in ["s3://b/part-?.txt", "hf://datasets/a@main/b", "abfs://box@account/a", "a?b"]
        ],
    ],
)
def test_what_is_shown_of_a_url(text, expected):
    assert shown(text) == expected


@pytest.mark.parametrize("order", ["global", "stream"])
def test_secrets_reach_no_file_and_no_message_and_may_be_renewed(capsys, order):
    class Guarded(Files):
        def do_GET(self):
            is_known = self.headers["Authorization"] == "Basic " + base64.b64encode(b"me:SECRET").decode()
            super().do_GET() if is_known else self.reply(401, b"")

    flags = f"--packing.order {order} --job.print_config --job.save_config_file c.json --data.cache_dir cache"
    with serve({"/a.jsonl": TEXTS}, Guarded) as server:
        url = server.url.replace("//", "//me:SECRET@")
        train("run", 1, f"{flags} --training.dataset {url}/a.jsonl?token=SECRET1")
        assert len(train("run", 2, f"{flags} --training.dataset {url}/a.jsonl?token=SECRET2")) == 2
        for command in ["export --output hf", "tokenize --output store", "inspect"]:
            words = f"{command} {JOB} --job.dump_folder run --training.dataset {url}/a.jsonl?token=SECRET"
            assert main([*words.split(), *flags.split()]) == 0
        for wrong in [f"--training.dataset {url}/b.jsonl?t=SECRET", f"--model.hf_assets_path {url}/t?SECRET"]:
            with pytest.raises(UserError) as error:
                train("other", 1, wrong)
            assert "SECRET" not in str(error.value)
    assert "SECRET" not in "".join(capsys.readouterr())
    assert not [file for file in Path().rglob("*") if file.is_file() and b"SECRET" in file.read_bytes()]


def test_a_state_that_holds_a_secret_loads_and_drops_it():
    with serve({"/a.jsonl": TEXTS}) as server:
        url = f"{server.url}/a.jsonl"
        first, second = (dataset(f"{url}?token={token}", window_rows=4) for token in ("old", "new"))
        rows(first, 3)
        older = json.dumps(first.state_dict()).replace(f'"{url}"', f'"{url}?token=old"')
        assert "token=old" in older
        second.load_state_dict(json.loads(older))
        assert "token=" not in json.dumps(second.state_dict()) and rows(second, 5) == rows(first, 5)


class Payload:
    def __reduce__(self):
        return os.mkdir, ("ran",)


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize("value", [Payload(), pickle.dumps(Payload())], ids=["value", "inner pickle"])
def test_a_loader_state_of_torchtitan_runs_no_code(value):
    dcp.save({"dataloader.dp_rank_0": value}, checkpoint_id="step-1")
    with pytest.raises(UserError, match="could run code"):
        torchtitan_dataset_states(Path("step-1"))
    with pytest.raises(UserError, match="could run code"):
        loader = Microbatches(StepLoader(dataset("data.jsonl"), 1, 1))
        loader.load_state_dict({"dp_rank_0": pickle.dumps(Payload()), "world_size": 1})
    assert not Path("ran").exists()


@pytest.mark.parametrize("has_checksums", [True, False])
def test_metadata_runs_no_code(has_checksums):
    checkpoint = shutil.copytree(
        Path(__file__).parent / "released/format-2/step-2", Path("run/checkpoint/step-2")
    )
    (checkpoint / ".metadata").write_bytes(pickle.dumps(Payload()))
    checksums = files.read_checksums(checkpoint) | {".metadata": files.sha256(checkpoint / ".metadata")}
    (checkpoint / "SHA256SUMS").write_text(files.format_checksums(checksums))
    for name in [] if has_checksums else ["SHA256SUMS", "state.json"]:
        (checkpoint / name).unlink()
    with pytest.raises(UserError, match="could run code"):
        train("run", 3)
    assert not Path("ran").exists()
