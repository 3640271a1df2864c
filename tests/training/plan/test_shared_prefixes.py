"""What an unset `packing.share_prefixes` becomes, and what the plan and the commands say of the rows."""

import json
import math
import random
from pathlib import Path

import pytest

from tests.support.tiny_models import tiny_config
from tests.training.plan.jobs import (
    SMALL,
    column,
    preview,
    refusal,
    report,
    setting,
    stop_after,
    train,
    words,
    write,
)
from torchtitan_packing.cli.main import main
from torchtitan_packing.config import parse_config
from torchtitan_packing.model.decoder.spec import DecoderSpec
from torchtitan_packing.training.checkpoint import folder
from torchtitan_packing.training.checkpoint.folder import read_state
from torchtitan_packing.training.plan import plan_preview

KEY = "packing.share_prefixes"
JOB = f"{SMALL} --training.dataset answers.jsonl --training.epochs 1 --metrics.log_freq 1"
ROWS = "--training.seq_len 64 --training.global_batch_size 2"
PROMPTS, ANSWERS, PROMPT_TOKENS, ANSWER_TOKENS = 12, 4, 30, 6
TARGETS = PROMPTS * ANSWERS * ANSWER_TOKENS


def write_answers(
    prompts=PROMPTS, answers=ANSWERS, prompt_tokens=PROMPT_TOKENS, answer_tokens=ANSWER_TOKENS, **more
):
    """Several answers to each prompt. Two prompts, and two answers to one, differ in their first token."""
    generator = random.Random(0)
    with Path("answers.jsonl").open("w") as file:
        for number in range(prompts):
            prompt = [10 + number, *generator.choices(range(10, 250), k=prompt_tokens - 1)]
            for first in range(answers):
                answer = [10 + first, *generator.choices(range(10, 250), k=answer_tokens - 1)]
                record = {"input_ids": prompt + answer, "labels": [-100] * prompt_tokens + answer}
                print(json.dumps(record | more), file=file)


@pytest.fixture(autouse=True)
def answers():
    write_answers()


def chosen(*flags, ranks=1):
    return [stage.data.packing.share_prefixes for stage in preview(*flags, ranks=ranks).stages]


@pytest.mark.parametrize("order", ["global", "stream"])
def test_trees_are_chosen_if_they_save_a_tenth(order):
    job = f"{JOB} {ROWS} --packing.order {order}"
    assert chosen(job) == chosen(job, ranks=3) == ["tree"]
    lines = Path("answers.jsonl").read_text().splitlines(keepends=True)
    loners = lines[4::4]
    # Each further answer to the first prompt saves 29 of its 35 tokens: 87 of 525 in all, or 29 of 455.
    Path("answers.jsonl").write_text("".join(lines[:4] + loners))
    assert chosen(job) == ["tree"]
    Path("answers.jsonl").write_text("".join(lines[:2] + loners))
    assert chosen(job) == ["merge"]
    assert chosen(job, f"--{KEY} tree") == ["tree"]
    write("answers.jsonl", 20)
    assert chosen(job) == ["merge"]


@pytest.mark.parametrize(
    "flags, named",
    [
        ("--packing.no_mask_documents", "packing.mask_documents"),
        ("--packing.no_reset_positions", "packing.reset_positions"),
        ("--packing.strategy wrapped", "packing.strategy"),
        ("", "it has a recurrent layer"),
    ],
)
def test_what_cannot_take_trees_merges_unless_they_are_asked_for(flags, named, monkeypatch):
    if not flags:
        monkeypatch.setattr(DecoderSpec, "why_no_trees", lambda _: named)
    assert chosen(JOB, ROWS, flags) == ["merge"]
    Path("answers.jsonl").unlink()  # The refusal comes before the data is looked at.
    message = refusal(JOB, ROWS, flags, f"--{KEY} tree")
    assert named in message and KEY in message


@pytest.mark.parametrize(("rope_type", "sharing"), [("linear", "tree"), ("dynamic", "off")])
def test_nothing_is_shared_if_a_longer_document_would_change_the_frequencies(rope_type, sharing):
    rope = {"rope_type": rope_type, "factor": 2.0, "rope_theta": 1e4}
    tiny_config("llama", vocab_size=1024, rope_parameters=rope).save_pretrained("base")
    model = "--model.name transformers --model.hf_assets_path base --model.tokenizer_path builtin"
    assert chosen(JOB.removeprefix(SMALL), ROWS, model) == [sharing]


def test_merging_is_refused_in_rows_that_reach_other_frequencies():
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "original_max_position_embeddings": 64}
    rope |= {"factor": 2.0, "short_factor": [1.0] * 4, "long_factor": [2.0] * 4}
    tiny_config("llama", vocab_size=1024, head_dim=8, rope_parameters=rope).save_pretrained("base")
    model = "--model.name transformers --model.hf_assets_path base --model.tokenizer_path builtin"
    job = f"{JOB.removeprefix(SMALL)} {model} --training.steps 3"
    assert chosen(job, ROWS, f"--{KEY} merge") == ["merge"]
    for flags in (
        f"--training.seq_len 65 --{KEY} merge",
        f"{ROWS} --training.stages [{{start_step=2,seq_len=65,share_prefixes='merge'}}]",
    ):
        message = refusal(job, flags)
        assert "share_prefixes" in message and "64" in message


def test_a_resume_keeps_the_loss_reduction(monkeypatch):
    stop_after(monkeypatch, 1)
    train(JOB, ROWS, "--training.loss_reduction record")
    stop_after(monkeypatch, 2)
    train(JOB, ROWS)
    assert len(column("loss")) == 2 and setting("training.loss_reduction") == "record"


def test_a_spec_whose_flops_know_no_sharing_still_trains(monkeypatch):
    monkeypatch.setattr(DecoderSpec, "flops", lambda _, seq_lens: float(seq_lens.sum()))
    assert train(JOB, ROWS, "--training.steps 1") == 0
    assert setting(KEY) == "merge"
    assert "flops" in refusal(JOB, ROWS, f"--{KEY} tree --job.dump_folder other")


@pytest.mark.parametrize("order", ["global", "stream"])
def test_the_plan_and_the_commands_predict_a_run_with_trees(order, capsys):
    job = f"{JOB} {ROWS} --packing.order {order}"
    separate = PROMPTS * ANSWERS * (PROMPT_TOKENS + ANSWER_TOKENS - 1)
    saved = PROMPTS * (ANSWERS - 1) * (PROMPT_TOKENS - 1)
    assert train(job) == 0
    assert f"sharing saves {saved / separate:.0%} of its tokens" in "".join(capsys.readouterr())
    assert setting(KEY) == "tree"
    assert sum(column("targets")) == TARGETS
    assert len(column("loss")) == setting("training.steps") == PROMPTS // 2
    assert column("tokens_seen")[-1] == separate - saved

    found = report("inspect", job)
    assert (found["tokens"], found["shared_tokens"]) == (separate - saved, saved)
    assert (found["documents"], found["targets"], found["cuts"]) == (PROMPTS * ANSWERS, TARGETS, 0)
    assert found["share_prefixes"] == "tree"
    step = report("inspect", "--job.dump_folder outputs --step 2")
    assert len({document["record"] for document in step["documents"]}) == 2 * ANSWERS
    assert step["targets"] == column("targets")[1]
    assert sum(document["shared_tokens"] for document in step["documents"]) == 2 * saved // PROMPTS
    capsys.readouterr()
    assert main(["inspect", *job.split()]) == 0
    assert f"{saved:,} of {separate:,}" in capsys.readouterr().out


def test_estimate_follows_the_shared_rows():
    shared, apart = (report("estimate", JOB, ROWS, flags) for flags in ("", f"--{KEY} off"))
    assert shared["tokens"] == report("inspect", JOB, ROWS)["tokens"] < apart["tokens"] / 2
    # A token of an answer attends to the whole prompt, which a token of a prompt does not.
    assert shared["flops"] / shared["tokens"] > apart["flops"] / apart["tokens"]


def test_a_resume_keeps_its_value_and_names_the_way_on(monkeypatch):
    stop_after(monkeypatch, 2)
    train(JOB, ROWS)
    monkeypatch.setattr(DecoderSpec, "why_no_trees", lambda _: "it has changed")
    assert "training.data_stage = 2" in refusal(JOB, ROWS)
    assert train(JOB, ROWS, "--training.data_stage 2") == 0
    assert setting(KEY) == "merge"
    assert sum(column("targets")) == TARGETS


@pytest.mark.parametrize("earlier_release", [False, True])
def test_a_run_that_began_without_sharing_goes_on_without(earlier_release, monkeypatch):
    stop_after(monkeypatch, 2)
    train(JOB, ROWS, f"--{KEY} off")
    if earlier_release:
        monkeypatch.setattr(folder, "read_state", read_without_the_key)
    assert train(JOB, ROWS) == 0
    assert setting(KEY) == "off"
    assert sum(column("targets")) == TARGETS


def read_without_the_key(checkpoint):
    state = read_state(checkpoint)
    del state.derived[KEY]
    return state


def test_a_planned_stage_may_change_it():
    stages = "--training.steps 99 --training.stages [{start_step=4,share_prefixes='tree'}]"
    assert chosen(JOB, ROWS, stages, f"--{KEY} off") == ["off", "tree"]
    assert "step 4" in refusal(JOB, ROWS, stages, "--packing.no_mask_documents")
    assert train(JOB, ROWS, stages, f"--{KEY} off") == 0
    assert sum(column("targets")) == TARGETS
    assert preview(JOB, ROWS, stages, f"--{KEY} off").steps == len(column("loss"))


def test_an_unset_row_length_leaves_room_for_trees():
    def seq_len(*flags):
        return preview(JOB, *flags).stages[0].data.seq_len

    write_answers(prompt_tokens=220, answer_tokens=30, answers=8)
    assert seq_len(f"--{KEY} merge") == 256
    assert seq_len() == seq_len(f"--{KEY} tree") == 512
    assert seq_len("--model.max_seq_len 256") == 256
    write_answers(prompt_tokens=100, answer_tokens=30)
    assert seq_len() == 256


def test_sharing_takes_no_more_memory_than_the_card_has():
    def planned(card_bytes, *flags):
        [stage] = plan_preview(parse_config(words([JOB, *flags])), card_bytes=card_bytes)[0].stages
        return stage.data.packing.share_prefixes, stage.data.seq_len, stage.peak_bytes

    write_answers(prompt_tokens=200, answer_tokens=25, answers=8)
    assert planned(80 << 30)[:2] == ("tree", 512)
    *_, least = planned(1, f"--{KEY} tree --training.seq_len 256")
    card = math.ceil(least / 0.9)
    assert planned(card) == planned(card, f"--{KEY} tree") == ("tree", 256, least)
    assert planned(card - 2)[:2] == ("merge", 256)


def test_inspect_shows_weights(capsys):
    write_answers(answers=1, weight=0.25)
    assert report("inspect", JOB, ROWS)["weight"] == 0.25 * PROMPTS * ANSWER_TOKENS
    documents = report("inspect", JOB, ROWS, "--step 1")["documents"]
    assert {document["weight"] for document in documents} == {0.25 * ANSWER_TOKENS}
    assert main(["inspect", *JOB.split(), *ROWS.split()]) == 0
    assert "weight 0.25" in capsys.readouterr().out


def test_the_peak_has_the_keys_that_trees_gather():
    def peak(sharing):
        flags = "--model.dim 256 --training.seq_len 2048 --training.global_batch_size 1"
        return report("estimate", JOB, flags, f"--{KEY} {sharing}")["stages"][0]["peak_gib"] * 2**30

    key_bytes = 2048 * 256 * 2
    assert 0 < peak("tree") - peak("merge") < 19 * key_bytes
