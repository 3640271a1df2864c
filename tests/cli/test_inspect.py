import json
import shutil

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.data.streams import documents, write_ids, write_jsonl, write_megatron
from tests.training import launch
from torchtitan_packing.cli.main import main
from torchtitan_packing.data.order import start


def inspect(capsys, *words):
    assert main(["inspect", "--json", *map(str, words)]) == 0
    return json.loads(capsys.readouterr().out)


def test_figures_of_one_epoch(tmp_path, capsys):
    records = [{"input_ids": ids} for ids in documents([4] * 6 + [12])] + [{"text": ""}, {"text": 5}]
    records[0]["labels"] = [-100] * 3 + records[0]["input_ids"][3:]
    flags = "--training.seq_len 9 --packing.overflow truncate --data.on_broken_record skip --training.steps 2"
    path = write_jsonl(tmp_path / "a.jsonl", records)
    found = inspect(
        capsys, "--training.dataset", path, *flags.split(), "--training.local_batch_size", 2, "--ranks", 3
    )
    expected = {"documents": 7, "tokens": 33, "targets": 31, "rows": 4, "fill": 33 / 36, "sampled": False}
    expected |= {
        "truncated": 1,
        "lost_tokens": 3,
        "empty": 1,
        "broken": 1,
        "attention_cost": (3 * 33 + 81) / 324,
    }
    assert {key: found[key] for key in expected} == expected
    assert found["sources"][0]["epochs"] == pytest.approx(3)
    assert {name: (s["rows"], s["cuts"]) for name, s in found["strategies"].items()} == {
        "bfd": (4, 0),
        "wrapped": (4, 3),
        "none": (7, 0),
    }


def test_a_warning_comes_once_though_the_data_is_read_for_each_strategy(tmp_path, capsys):
    path = write_ids(tmp_path / "a.jsonl", documents([4, 12]))
    flags = f"inspect --training.dataset {path} --training.seq_len 9 --packing.overflow drop"
    assert main(flags.split()) == 0 and capsys.readouterr().err.count("Warning: ") == 1


def test_a_commands_own_flag_takes_underscores_too(capsys):
    assert inspect(capsys, "--packing.window_rows", 8, "--max_tokens", 100)["sampled"]


def test_shares_and_epochs_of_a_mix(tmp_path, capsys):
    for name, count in (("a", 10), ("b", 40)):
        write_ids(tmp_path / f"{name}.jsonl", documents([8] * count))
    mix = "".join(
        f"[[training.mix]]\ndataset = '{tmp_path}/{n}.jsonl'\nweight = {w}\n" for n, w in ("a3", "b1")
    )
    (tmp_path / "job.toml").write_text(f"[training]\nseq_len = 8\nsteps = 5\n[packing]\nlanes = 2\n{mix}")
    found = inspect(capsys, "--job.config_file", tmp_path / "job.toml")
    assert [(s["share"], s["epochs"]) for s in found["sources"]] == [(0.75, 3), (0.25, 0.25)]


def test_a_sample_says_so(capsys):
    flags = ["--max-tokens", "3000", "--packing.window_rows", "8", "--training.seq_len", "128"]
    flags += ["--packing.order", "stream"]
    found = inspect(capsys, *flags)
    assert found["sampled"] and 3000 <= found["tokens"] < 6000 and found["sources"][0]["epochs"] is None
    assert main(["inspect", *flags]) == 0
    assert "A sample from the start" in capsys.readouterr().out


@pytest.mark.parametrize("step", [[], ["--step", "1"]])
def test_users_text_stays_text_and_targets_are_coloured(tmp_path, capsys, monkeypatch, step):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    record = {"prompt": "[/red] :smile: \x1b[2J\x9b\u202e", "completion": "[bold]yes"}
    path = write_jsonl(tmp_path / "[blink]$x^$\x1b[5m.jsonl", [record])
    assert main(["inspect", "--training.dataset", str(path), "--data.chat_template", "none", *step]) == 0
    out = capsys.readouterr().out
    assert "\x1b[2m⟦<|bos|>⟧\x1b[0m\x1b[2m[/red] :smile: \\x1b[2J\\x9b\\u202e\x1b[0m" in out
    assert "\x1b[32m[bold]yes\x1b[0m\x1b[32m⟦<|eos|>⟧" in out
    assert "[blink]$x^$\\x1b[5m.jsonl, line 1" in out and "\x1b[5m" not in out


def test_the_plot(tmp_path, capsys):
    image = pytest.importorskip("matplotlib.image")
    inspect(capsys, "--plot", tmp_path / "rows.png", "--max-tokens", 1, "--packing.window_rows", 8)
    assert image.imread(tmp_path / "rows.png")[..., :3].std() > 0.1
    assert main(["inspect", "--plot", str(tmp_path / "rows.doc")]) == 1
    assert "--plot is" in capsys.readouterr().err


def test_a_planted_document_is_found_and_skipped(tmp_path, capsys):
    records = [{"text": "The old barge left at dawn. " * (1 + i % 3)} for i in range(200)]
    records[115] = {"text": "QZXJ#@~^" * 3}
    path = write_jsonl(tmp_path / "a.jsonl", records)
    flags = f"--training.dataset {path} --training.steps 24 --training.local_batch_size 2 --packing.lanes 2"
    flags += " --packing.order stream --packing.no_shuffle"
    flags += " --checkpoint.enable --checkpoint.interval 5 --lr_scheduler.min_lr_factor 1"
    run = launch.train(tmp_path / "run", flags, ranks=2)
    loss = run.column("loss")
    spike = max(range(1, len(loss)), key=lambda i: loss[i] - loss[i - 1]) + 1

    def shown(step):
        return inspect(capsys, *launch.flags_for(run.folder, [flags]), "--step", step)

    [planted] = [d for d in shown(spike)["documents"] if "QZXJ" in d["text"]]
    assert (planted["source"], planted["file"], planted["record"], planted["line"]) == (
        str(path),
        str(path),
        116,
        116,
    )
    with_checkpoints = [shown(step) for step in (1, 5, 6, spike, 24)]
    assert [found["targets"] for found in with_checkpoints] == [
        run.lines[f["step"] - 1]["targets"] for f in with_checkpoints
    ]
    assert main(["inspect", *launch.flags_for(run.folder, [flags, "--packing.seed 1 --step 2"])]) == 1
    assert "packing.seed was 0 and is 1" in capsys.readouterr().err
    shutil.rmtree(run.folder / "checkpoint")
    assert [shown(found["step"]) for found in with_checkpoints] == with_checkpoints

    again = launch.train(tmp_path / "again", flags, f"--training.skip_data_steps {spike}", ranks=2)
    assert again.column("targets") == [line["targets"] for line in run.lines if line["step"] != spike]
    assert max(again.column("loss")[spike - 1 :]) < loss[spike - 1]


def test_a_validation_line_is_not_taken_for_a_training_line(tmp_path, capsys):
    lines = [{"step": 10, "loss": 1.0, "global_batch_size": 12}, {"step": 15, "sets": {"a": {"loss": 1.0}}}]
    write_jsonl(tmp_path / "metrics.jsonl", lines)
    assert inspect(capsys, *launch.flags_for(tmp_path, []), "--step", 14)["rows"] == 12


def test_a_step_before_the_first_checkpoint_has_the_rules_of_the_release_that_trained_it(
    tmp_path, capsys, monkeypatch
):
    flags = "--checkpoint.enable --training.steps 3 --training.global_batch_size 8"
    flags += " --packing.order stream --packing.lanes 4 --packing.group_rows 8"
    with monkeypatch.context() as earlier_release:
        earlier_release.setattr(start, "VERSION", 3)
        assert main(["train", *launch.flags_for(tmp_path, [flags])]) == 0
        capsys.readouterr()
        then = inspect(capsys, "--job.dump_folder", tmp_path, "--step", 2)
    assert inspect(capsys, "--job.dump_folder", tmp_path, "--step", 2) == then


def test_a_step_of_another_stage_is_refused(tmp_path, capsys):
    first, second = "--checkpoint.enable --training.steps 2", "--training.seq_len 48 --training.data_stage 2"
    launch.train(tmp_path, first)
    run = launch.train(tmp_path, first, second, "--training.steps 4")
    for step in 2, 3, 4:
        found = inspect(capsys, "--job.dump_folder", tmp_path, "--step", step)
        assert found["targets"] == run.lines[step - 1]["targets"]
    for step, flags in [(2, second), (3, "--training.data_stage 1")]:
        assert main(["inspect", *launch.flags_for(tmp_path, [flags]), "--step", str(step)]) == 1
        assert f"Step {step} is not of training.data_stage" in capsys.readouterr().err


@pytest.mark.parametrize("file", ["a.jsonl", "a.parquet"])
def test_special_tokens_and_what_is_not_used_are_shown(tmp_path, capsys, file):
    messages = [{"role": "user", "content": "⟦<|eos|>", "name": "Ann"}, {"role": "assistant", "content": "b"}]
    write_jsonl(tmp_path / "a.jsonl", records := [{"id": 1, "messages": messages}])
    pq.write_table(pa.Table.from_pylist(records), tmp_path / "a.parquet")
    assert main(["inspect", "--training.dataset", str(tmp_path / file)]) == 0
    out = capsys.readouterr().out
    assert "\\u27e6<|eos|>⟦<|eos|>⟧" in out and "id, user.name" in out


def test_answers_without_their_start_are_counted(tmp_path, capsys):
    masks = [0] * 5 + [1] * 8, [0, 0, 1, 1, 1]  # 4 of the 11 targets lie beyond a row of 8
    records = [{"input_ids": list(range(9, 9 + len(mask))), "completion_mask": mask} for mask in masks]
    flags = ["inspect", "--training.dataset", str(write_jsonl(tmp_path / "a.jsonl", records))]
    assert main([*flags, "--training.seq_len", "8", "--packing.overflow", "split"]) == 0
    assert "4 targets (36.4%)" in capsys.readouterr().out
    assert main([*flags, "--training.seq_len", "13"]) == 0  # only `wrapped` would cut one
    out, err = capsys.readouterr()
    assert "0 targets (0.0%)" in out and "Warning" not in err


def test_megatron_pairs_are_said_to_have_no_bos(tmp_path, capsys):
    write_megatron(tmp_path / "pair", documents([4, 5]), "<u2", 8)
    assert main(["inspect", "--training.dataset", str(tmp_path / "pair")]) == 0
    assert "first token is no target" in " ".join(capsys.readouterr().out.split())
