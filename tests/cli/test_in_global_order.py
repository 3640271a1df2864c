"""The trainer and the commands in global order."""

import json

import pytest

from tests.cli.test_inspect import inspect
from tests.cli.test_verify import verify
from tests.data.streams import write_ids
from tests.training import launch
from torchtitan_packing.cli.main import main
from torchtitan_packing.data.packing import layout


def test_two_stages_on_changing_ranks_train_on_each_target_once(tmp_path, capsys):
    docs = launch.documents(40)
    files = [launch.write_records(tmp_path / f"{name}.jsonl", docs[n::2]) for n, name in enumerate("ab")]
    (tmp_path / "job.toml").write_text("".join(f"[[training.mix]]\ndataset = '{file}'\n" for file in files))
    flags = f"--job.config_file {tmp_path}/job.toml --packing.order global --data.cache_dir {tmp_path}/cache"
    flags += " --checkpoint.enable --training.epochs 1 --training.seq_len 16 --training.local_batch_size 2"
    flags += " --metrics.log_freq 1 --training.steps 3 --training.skip_data_steps 2"
    second = "--training.seq_len 32 --training.data_stage 2 --training.steps 99"
    launch.train(tmp_path / "run", flags, ranks=2)
    skipped = inspect(capsys, *launch.flags_for(tmp_path / "run", [flags]), "--step", 2)
    run = launch.train(tmp_path / "run", flags, second)
    assert skipped["skipped"] and sum(run.column("targets")) + skipped["targets"] == sum(
        len(d) - 1 for d in docs
    )
    shown = inspect(capsys, *launch.flags_for(run.folder, [flags, second]), "--step", 5)
    assert shown["targets"] == run.lines[4]["targets"]
    for piece in shown["documents"]:
        record = (tmp_path / piece["file"]).read_text().splitlines()[piece["record"] - 1]
        assert len(json.loads(record)["input_ids"]) - 1 == piece["document_tokens"]


@pytest.mark.parametrize("order", ["stream", "global"])
@pytest.mark.parametrize(("overflow", "tokens"), [("split", 16_000), ("truncate", 12_000)])
def test_inspect_knows_the_epochs_of_a_store_that_it_only_samples(tmp_path, capsys, order, overflow, tokens):
    path = write_ids(tmp_path / "a.jsonl", [[5] * 5, [5] * 13] * 1000)
    assert main(["tokenize", "--training.dataset", str(path), "--output", "store"]) == 0
    capsys.readouterr()
    flags = f"--packing.order {order} --packing.overflow {overflow} --training.seq_len 8 --max-tokens 1"
    flags += " --packing.window_rows 8 --training.steps 1000 --training.local_batch_size 6"
    found = inspect(capsys, "--training.dataset", "store", *flags.split())
    [source] = found["sources"]
    assert found["sampled"] and source["epoch_tokens"] == tokens
    assert source["epochs"] == pytest.approx(48_000 / tokens)


def test_epochs_in_global_order_do_not_rest_on_the_samples_fill(tmp_path, capsys):
    path = write_ids(tmp_path / "a.jsonl", [[5] * 3] * 600 + [[5] * 9] * 600)
    flags = "--packing.order global --packing.strategy none --packing.no_shuffle --training.seq_len 8"
    flags += " --max-tokens 1 --training.steps 300 --training.local_batch_size 6"
    found = inspect(capsys, "--training.dataset", path, *flags.split())
    assert found["sampled"] and found["fill"] == 0.25 and found["sources"][0]["epochs"] == pytest.approx(1.5)


def test_verify_checks_the_global_order_and_leaves_no_cache(tmp_path, capsys, monkeypatch):
    flags = f"--backends sdpa --packing.order global --data.cache_dir {tmp_path}/cache"
    assert main(["tokenize", "--output", "store", *flags.split()[2:]]) == 0
    capsys.readouterr()
    assert verify(capsys, flags)[0] == 0 and not (tmp_path / "cache").exists()
    cut = layout.cut
    monkeypatch.setattr(layout, "cut", lambda spans, seq_len: cut(spans.only(slice(1, None)), seq_len))
    _, results = verify(capsys, f"{flags} --training.dataset store")
    assert [name for name, result in results.items() if result == "FAIL"] == ["every target comes once"]
