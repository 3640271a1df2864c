"""`validation.fraction` splits every source in two: each record is either trained on or scored."""

import json
import struct
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

from tests.training import launch
from tests.training.plan.jobs import SHORT_ROWS, column, mix, refusal, report, stop_after, train, words, write
from torchtitan_packing import register_transform
from torchtitan_packing.cli.checks import check_targets, take_sample
from torchtitan_packing.cli.main import main
from torchtitan_packing.config import parse_config
from torchtitan_packing.data.documents import held_out
from torchtitan_packing.data.order.engine import RowEngine
from torchtitan_packing.data.order.start import start_state
from torchtitan_packing.data.sources.files import FileChecksum
from torchtitan_packing.data.sources.source import SourceIdentity
from torchtitan_packing.errors import UserError
from torchtitan_packing.training.distributed.ranks import ALONE
from torchtitan_packing.training.plan import fractions, plan_preview, plan_training
from torchtitan_packing.training.plan.split_sources import SplitSource, check_read_alike

FRACTION = f"{SHORT_ROWS} --validation.fraction 0.25"
ONE_PASS = f"{FRACTION} --training.epochs 1"
STEPS = f"{SHORT_ROWS} --training.global_batch_size 2 --training.steps 4 --validation.freq 1"


def texts(name, numbers, template="Text number {}."):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text("".join(json.dumps({"text": template.format(n)}) + "\n" for n in numbers))


def documents_of(data):
    with closing(RowEngine(data, start_state(data))) as engine:
        found = []
        while engine.has_rows_left():
            [row] = engine.rows([engine.position])
            found += [tuple(piece.document.ids.tolist()) for piece in row or () if piece.start == 0]
            engine.position += 1
    return sorted(found)


def sides(*flags):
    """The documents of one epoch of training, and those of each validation set."""
    with plan_training(parse_config(words([ONE_PASS, *flags])), ALONE) as (plan, inputs):
        sets = {name: documents_of(data) for name, data in inputs.validation.items()}
        return documents_of(inputs.listed(plan.stages[0])), sets


def tokenize(dataset, output, *flags):
    assert main(["tokenize", "--training.dataset", dataset, "--output", output, *flags]) == 0


def write_megatron(prefix, documents):
    lengths = np.array(list(map(len, documents)))
    np.concatenate(documents).astype("<u2").tofile(f"{prefix}.bin")
    header = struct.pack("<9sQBQQ", b"MMIDIDX\0\0", 1, 8, len(lengths), len(lengths) + 1)
    arrays = lengths.astype("<i4"), 2 * (lengths.cumsum() - lengths), np.arange(len(lengths) + 1)
    Path(f"{prefix}.idx").write_bytes(header + b"".join(array.tobytes() for array in arrays))


def test_every_kind_of_source_and_order_splits_the_same_records_alike():
    for part in range(3):
        texts(f"corpus/{part}.jsonl", range(part * 150, part * 150 + 200))  # The files overlap.
    whole, no_sets = sides("--training.dataset corpus --validation.fraction 0")
    trained, sets = sides("--training.dataset corpus")
    scored = sets["corpus"]
    assert not no_sets and list(sets) == ["corpus"]
    assert sorted(trained + scored) == whole and set(trained).isdisjoint(scored)
    assert 0.2 < len(scored) / len(whole) < 0.3

    tokenize("corpus", "store")
    write_megatron("pair", whole)
    ways = ["--packing.order stream --packing.lanes 3", "--packing.window_rows 4", "--packing.seed 5"]
    for dataset in "corpus", "store", "pair.idx":
        for way in ways:
            assert sides(f"--training.dataset {dataset}", way) == (trained, {dataset: scored})


def test_a_record_stays_on_its_side_in_every_release():
    held = [n for n in range(40) if held_out.is_held_out(np.arange(n, n + 5), None, 0.25)]
    assert held == [7, 8, 15, 19, 21, 23, 34]


def test_conversations_that_share_an_answer_stay_together():
    def conversation(tree, branch):
        """A greeting that all have, an answer that a tree has, and an answer of its own."""
        turns = [[10], [11] * 5, [20 + tree], [12] * 40, [13], [200 + branch] * 3]
        labels = [label if n % 2 else -100 for n, turn in enumerate(turns) for label in turn]
        return json.dumps({"input_ids": sum(turns, []), "labels": labels}) + "\n"

    Path("chats.jsonl").write_text("".join(conversation(t, b) for t in range(60) for b in range(4)))
    tokenize("chats.jsonl", "store")
    for dataset in "chats.jsonl", "store":
        trained, sets = sides(f"--training.dataset {dataset} --training.seq_len 64")
        trees = [{document[6] for document in side} for side in (trained, sets[dataset])]
        assert trees[0].isdisjoint(trees[1]) and 8 < len(trees[1]) < 25
        assert len(trained) + len(sets[dataset]) == 240


def test_the_documents_of_one_record_stay_together():
    def with_a_longer_one(record, rng):
        return [record, {"input_ids": [*record["input_ids"], 5]}]

    register_transform("twice", with_a_longer_one)
    write("data.jsonl", 60)
    trained, sets = sides("--training.dataset data.jsonl --data.transform twice")
    assert len(trained) + len(sets["data.jsonl"]) == 120
    for side in trained, sets["data.jsonl"]:
        longer = {document[:-1] for document in side if document[-1] == 5}
        assert longer and longer == {document for document in side if document[-1] != 5}


def test_each_source_of_a_mix_has_a_set_beside_the_named_ones():
    total = write("a.jsonl", 40) + write("b.jsonl", 40, first_id=300)
    named = write("named.jsonl", 3, first_id=900)
    flags = f"--training.mix {mix(a=None, b=None)} --validation.dataset named.jsonl"
    assert train(ONE_PASS, flags) == 0
    targets = {name: own["targets"] for name, own in column("sets")[-1].items()}
    assert targets.pop("named.jsonl") == named and list(targets) == ["a.jsonl", "b.jsonl"]
    assert sum(column("targets")) + sum(targets.values()) == total
    assert report("evaluate", "--job.dump_folder outputs")["val_loss"] == column("val_loss")[-1]
    found = report("inspect", "--job.dump_folder outputs")
    assert found["held_out"] > 0 and found["held_out"] + found["documents"] == 80


def test_verify_expects_only_the_targets_that_are_trained_on():
    total = write("a.jsonl", 40)
    plan, inputs = plan_preview(parse_config(words([ONE_PASS, "--training.dataset a.jsonl"])))
    sample = take_sample(inputs.listed(plan.stages[0]), 10_000)
    assert 0 < len(sample.pairs) < total and check_targets(sample)


def test_a_resume_keeps_the_set_through_new_files_a_store_and_a_missing_key(monkeypatch):
    texts("corpus/0.jsonl", range(100))
    tokenize("corpus", "store")
    assert train(STEPS, "--training.dataset corpus --validation.fraction 0.25 --job.dump_folder whole") == 0
    stop_after(monkeypatch, 1)
    assert train(STEPS, "--training.dataset corpus --validation.fraction 0.25") == 0
    texts("corpus/1.jsonl", range(100, 200))
    stop_after(monkeypatch, 2)
    assert train(STEPS, "--training.dataset corpus") == 0
    assert report("evaluate", "--job.dump_folder outputs")["val_loss"] == column("val_loss")[-1]
    assert train(STEPS, "--training.dataset store") == 0
    for key in "loss", "val_loss":
        assert column(key) == column(key, "whole")


def test_the_sets_of_all_stages_are_scored_from_the_first_step_to_the_last(monkeypatch):
    write("a.jsonl", 40)
    write("b.jsonl", 40, first_id=300)
    job = f"{STEPS} --validation.fraction 0.25 --training.dataset a.jsonl"
    job += f" --training.stages [{{start_step=2,seq_len=16,mix={mix(b=1)}}}]"
    stop_after(monkeypatch, 2)
    assert train(job) == 0
    stop_after(monkeypatch, 3)
    assert train(job) == 0
    Path("a.jsonl").unlink()
    assert train(job) == 0
    assert list(map(list, column("sets"))) == [["a.jsonl", "b.jsonl"]] * 3 + [["b.jsonl"]]


@pytest.mark.parametrize(("first", "second"), [(0, 0.25), (0.25, 0.5)])
def test_a_run_cannot_hold_out_what_it_may_have_trained_on(first, second, monkeypatch):
    write("a.jsonl", 40)
    job = f"{STEPS} --training.dataset a.jsonl"
    stop_after(monkeypatch, 1)
    assert train(job, f"--validation.fraction {first}") == 0
    raised = f"--validation.fraction {second}"
    afresh = "--checkpoint.exclude_from_loading dataloader"
    for flags in "", "--training.data_stage 2", afresh, f"{afresh},train_state":
        assert f"held out only {first:g}" in refusal(job, raised, flags)
    assert f"held out only {first:g}" in refusal("evaluate --job.dump_folder outputs", raised, command=main)


def test_a_new_data_stage_trains_on_what_a_lower_fraction_sets_free(monkeypatch):
    total = write("a.jsonl", 60)
    job = f"{ONE_PASS} --training.dataset a.jsonl --training.global_batch_size 2"
    stop_after(monkeypatch, 2)
    assert train(job) == 0
    assert "validation.fraction was 0.25 and is 0.1" in refusal(job, "--validation.fraction 0.1")
    assert train(job, "--validation.fraction 0.1 --training.data_stage 2") == 0
    assert sum(column("targets")) + column("val_targets")[-1] == total
    assert "held out only 0.1" in refusal(job, "--training.data_stage 3")


def test_turning_validation_off_does_not_train_on_the_set():
    total = write("a.jsonl", 40)
    assert train(ONE_PASS, "--training.dataset a.jsonl --validation.no_enable") == 0
    assert not column("val_loss")
    assert sum(column("targets")) + report("evaluate", "--job.dump_folder outputs")["val_targets"] == total


def test_a_file_that_is_read_in_two_ways_is_refused(monkeypatch):
    Path("a.jsonl").write_text("".join(f'{{"text": "A {n}", "title": "a {n}"}}\n' for n in range(60)))
    tokenize("a.jsonl", "titles", "--data.text_column", "title")
    job = f"{STEPS} --validation.fraction 0.25"
    for other in "{dataset='a.jsonl',text_column='title'}", "{dataset='titles'}":
        assert "data.text_column" in refusal(job, f"--training.mix [{{dataset='a.jsonl'}},{other}]")
    stop_after(monkeypatch, 1)
    job += " --training.dataset a.jsonl"
    assert train(job) == 0
    assert "data.text_column" in refusal(job, "--training.data_stage 2 --data.text_column title")


def test_a_huge_source_gives_a_bounded_set_from_all_over_its_files(monkeypatch):
    monkeypatch.setattr(held_out, "_TURN_TOKENS", 100)
    monkeypatch.setattr(held_out, "_FILES_AT_ONCE", 4)
    monkeypatch.setattr(fractions, "_MOST_TOKENS_OF_A_SET", 400)
    for part in range(16):
        texts(f"corpus/{part:02}.jsonl", range(1500), f"{part // 4} and {part}: {{}}")
    tokenize("corpus", "store")
    for file in Path("corpus").iterdir():  # Reading any file through would stop at this line.
        file.write_text(file.read_text() + "broken\n")

    def scored(dataset):
        flags = f"{FRACTION} --training.steps 1 --packing.order stream --training.dataset {dataset}"
        with plan_training(parse_config(words([flags])), ALONE) as (_, inputs):
            return [inputs.tokenizer.decode(list(ids)) for ids in documents_of(inputs.validation[dataset])]

    found = scored("corpus")
    assert 30 < len(found) < 80 and {text.split()[0] for text in found} == set("0123")
    assert scored("store") == found


def test_a_source_that_gives_no_set_is_named():
    write("a.jsonl", 40)
    write("tiny.jsonl", 1, first_id=300)
    flags = "--validation.fraction 0.1"
    assert list(sides(f"--training.mix {mix(a=1, tiny=1)}", flags)[1]) == ["a.jsonl"]
    assert "no held-out record was found" in refusal(ONE_PASS, "--training.dataset tiny.jsonl", flags)


def test_sources_of_one_name_get_sets_of_their_own():
    texts("data/train.jsonl", range(50))
    texts("data/test.jsonl", range(50, 100))
    _, sets = sides("--training.mix [{dataset='data'},{dataset='data',split='test'}]")
    assert list(sets) == ["data", "data (test)"] and set(sets["data"]).isdisjoint(sets["data (test)"])


def test_two_ranks_score_what_one_does(tmp_path):
    write(tmp_path / "a.jsonl", 60)
    flags = f"{STEPS} --validation.fraction 0.25 --training.dataset {tmp_path}/a.jsonl --training.steps 1"
    one, two = (launch.train(tmp_path / str(ranks), flags, ranks=ranks) for ranks in (1, 2))
    assert two.column("val_loss") == pytest.approx(one.column("val_loss"), abs=1e-5)
    assert two.column("val_targets") == one.column("val_targets")


@pytest.mark.parametrize("value", ["1", "5", "-0.1", "nan"])
def test_it_is_a_share_below_one(value):
    assert "validation.fraction" in refusal(f"--validation.fraction {value}")


WEIGHTS_ONLY = "--checkpoint.last_save_model_only"
EVALUATE = "evaluate --job.dump_folder outputs"


def test_the_reading_is_remembered_without_a_loader_state(monkeypatch):
    Path("a.jsonl").write_text("".join(f'{{"text": "A {n}", "title": "a {n}"}}\n' for n in range(60)))
    job = f"{STEPS} --validation.fraction 0.25 --training.dataset a.jsonl {WEIGHTS_ONLY}"
    titles = "--data.text_column title"
    stop_after(monkeypatch, 1)
    assert train(job) == 0
    assert "in two ways" in refusal(job, titles, "--checkpoint.exclude_from_loading dataloader")
    assert train(job) == 0
    assert "in two ways" in refusal(EVALUATE, titles, command=main)


def test_new_files_change_no_set_of_a_later_stage_or_of_a_weights_only_checkpoint(monkeypatch):
    write("a.jsonl", 40)
    texts("b/1.jsonl", range(50))
    job = f"{STEPS} --validation.fraction 0.25 --training.dataset a.jsonl {WEIGHTS_ONLY}"
    job += " --training.stages [{start_step=3,mix=[{dataset='b'}]}]"
    stop_after(monkeypatch, 1)
    assert train(job) == 0
    texts("b/2.jsonl", range(50, 100))
    assert train(job) == 0
    texts("b/0.jsonl", range(100, 150))
    assert len(set(column("val_targets"))) == 1
    assert report("evaluate", "--job.dump_folder outputs")["val_loss"] == column("val_loss")[-1]


def test_a_file_may_be_in_two_sources_unless_its_transform_draws_other_numbers_there():
    register_transform("upper", lambda record, rng: {"text": record["text"].upper()})
    register_transform("noisy", lambda record, rng: {"text": f"{record['text']} {rng.randrange(100)}"})
    for part in range(3):
        texts(f"web/{part}.jsonl", range(part * 40, part * 40 + 40))
    both = "--training.mix [{dataset='web'},{dataset='web/[02].jsonl'}]"
    assert "in two ways" in refusal(ONE_PASS, both, "--data.transform noisy")
    trained, sets = sides(both.replace("[02]", "1"), "--data.transform upper")
    assert set(sets["web/1.jsonl"]) < set(sets["web"]) and set(trained).isdisjoint(sets["web"])


def test_remote_files_are_not_taken_for_each_other_by_their_size_alone():
    def entry(name, column):
        identity = SourceIdentity(
            "t", {"format": "json", "text_column": column}, (name,), (FileChecksum(99),)
        )
        return SplitSource((name,), identity)

    check_read_alike([entry("web-0.jsonl", "text"), entry("code-0.jsonl", "content")])
    with pytest.raises(UserError, match="in two ways"):
        check_read_alike([entry("web-0.jsonl", "text"), entry("en/web-0.jsonl", "content")])
