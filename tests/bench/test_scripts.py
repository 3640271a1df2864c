"""Runs the benchmarks as scripts, at sizes that show no speed, and checks the figures that hold at any size."""

import gc
import json
import multiprocessing
import os
import re
import sys
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType

import pytest

from tests.preloaded import PRELOADED
from tests.support.forked import wait_for

SCRIPTS = Path(__file__).resolve().parents[2] / "scripts/bench"
TEXT = "--shared absent --data builtin --max-records 60 --tokenizer builtin"


def run_here(name, flags, variables):
    os.environ.update(variables | {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"})
    gc.freeze()  # A collection would copy every page of the preloaded modules.
    multiprocessing.set_start_method("fork", force=True)
    for number, file in (1, "output"), (2, "errors"):
        os.dup2(os.open(file, os.O_WRONLY | os.O_CREAT | os.O_TRUNC), number)
    sys.path.insert(0, str(SCRIPTS))
    sys.argv = [name, *flags.split()]
    script = ModuleType("__main__")
    script.__file__ = str(SCRIPTS / name)
    # What a script's workers return is pickled under the second name, which runpy would not set.
    sys.modules["__main__"] = sys.modules["__mp_main__"] = script
    exec(compile((SCRIPTS / name).read_text(), script.__file__, "exec"), vars(script))


def run(name, flags, **variables):
    """What the script prints. It starts from a fork that has its libraries loaded, and must succeed."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(PRELOADED)
    process = context.Process(target=run_here, args=(name, flags, {**os.environ, **variables}))
    process.start()
    assert wait_for([process], 300) == [0], Path("errors").read_text()[-4000:]
    return Path("output").read_text()


def numbers(pattern, output):
    """The numbers at each place where `pattern` has a #."""
    matches = list(re.finditer(pattern.replace("#", r"([+-]?\d[\d,]*(?:\.\d+)?(?:e[+-]\d+)?)"), output))
    assert matches, output
    return [float(number.replace(",", "")) for match in matches for number in match.groups()]


def write_records(records):
    Path("records.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))


def write_chats():
    """Eight conversations that share a long first turn."""
    question = {"role": "user", "content": "When does the ferry leave for the island? " * 8}
    answers = [{"role": "assistant", "content": f"It leaves at {hour}."} for hour in range(8)]
    write_records({"messages": [question, answer]} for answer in answers)


def save_model(tokenizer_folder):
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(tokenizer_folder)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
    ids = {"vocab_size": len(tokenizer), "eos_token_id": tokenizer.eos_token_id}
    transformers.set_seed(0)
    transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, **ids)).save_pretrained("model")
    tokenizer.save_pretrained("model")


@pytest.fixture
def tiny_model():
    save_model(SCRIPTS.parents[1] / "torchtitan_packing/assets/tokenizer")


@pytest.fixture
def torchtitan():
    if not find_spec("torchtitan"):
        pytest.skip("needs torchtitan")


def test_ablation():
    output = run("ablation.py", f"{TEXT} --seeds 2 --steps 5 --seq-len 256 --plot plot.png")
    [with_other_positions] = numbers(r"\| on \| running \| # \|", output)
    [without_masks] = numbers(r"\| off \| reset \| # \|", output)
    assert with_other_positions < 1e-4 < without_masks
    assert Path("plot.png").stat().st_size


def test_bucket():
    output = run("bucket.py", f"{TEXT} --copies 3")
    assert numbers("Parquet: # records", output) == [3 * 60]
    assert numbers("#× its bytes", output) == pytest.approx([1], abs=0.2)


def test_exported(tiny_model):
    write_records({"question": f"What is {n} and {n}?", "answer": f"It is {2 * n}."} for n in range(6))
    output = run("exported.py", "--model model --data records.jsonl --records 4")
    [before] = numbers("held-out loss is #", output)
    for name in "full", "LoRA":
        trained, exported = numbers(rf"\| {name} \| \d+ \| # \| # .* True \|", output)
        assert trained < before and exported == pytest.approx(trained, abs=0.01)


def test_finetune(hub_model):
    save_model(hub_model("HuggingFaceTB/SmolLM2-135M-Instruct"))
    write_chats()
    output = run("finetune.py", "--model model --data records.jsonl --rows 0 --seq-len 256")
    ours, theirs = numbers("steps, # targets", output)
    assert ours == theirs > 0


def test_global_order():
    output = run("global_order.py", f"{TEXT} --tokens 4e6")
    assert numbers("# tokens: indexed", output) == pytest.approx([4e5, 4e6], rel=0.05)
    assert "every target comes once" in output and "a second stage" in output


def test_hf(hub_model):
    hub_model("google-bert/bert-base-uncased")
    output = run("hf.py", f"{TEXT} --documents 1 --turns 1 --seq-length 64")
    assert output.count("every token kept") == 6
    assert re.findall(r"(\w+): targets/s", output) == ["llama", "bert", "modernbert"]


def test_isolate():
    output = run("isolate.py", f"{TEXT} --seq-lens 256 --turns 1 --documents 2 --hybrids lfm2")
    packed, isolated = numbers("tokens/s, # MB", output)
    assert isolated <= packed
    assert numbers("#% padding", output)[0] > 0


def test_loader(torchtitan):
    speeds = numbers(r"\| # \| [\d.]+× \|", run("loader.py", f"{TEXT} --only speed --repeats 1"))
    assert len(speeds) == 6
    in_global_order, streamed, mixed = numbers("# rows", run("loader.py", f"{TEXT} --only fill"))
    assert in_global_order == streamed == mixed / 25


def test_loading():
    output = run("loading.py", "--layers 1 --ranks 2")
    [whole] = numbers("weights take # MB", output)
    shard, peak = numbers(r"\| 2 \| # \| # \|", output)
    assert shard == pytest.approx(whole / 2, abs=1) and peak > 0


def test_loss():
    output = run("loss.py", "--tokens 4096 --vocab-size 512 --dim 16")
    memory, error = numbers("memory #x .* gradients #", output)
    assert memory < 0.5 and error < 1e-5


def test_masks():
    # The peer's kernel is slow to build, and gives the same lists without it.
    flags = f"{TEXT} --seq-len 512 --tokens 1024 --batches 2 --long-row 1024"
    output = run("masks.py", flags, TORCHDYNAMO_DISABLE="1")
    assert numbers("# x #: ours .* same block lists", output) == [2, 512]


def test_packing():
    fills = numbers("the stream fills #%", run("packing.py", f"{TEXT} --rows 20 --seeds 1"))
    assert len(fills) == 3 and min(fills) > 94  # The last of 21 rows is nearly empty.


def test_pretrain(torchtitan):
    output = run("pretrain.py", f"{TEXT} --seeds 1 --steps 4 --plot plot.png")
    assert set(numbers("torchtitan .* tokens=#", output)) == {4 * 1024}
    assert numbers("ours, AdamW, # steps", output) == [3]
    assert Path("plot.png").stat().st_size


def test_raw_text(torchtitan):
    output = run("raw_text.py", f"{TEXT} --only speed memory ids --repeats 1")
    assert re.search(r"\| ours .* \| torchtitan ", output)
    assert numbers("#× the distinct text", output) == [1, 10]
    assert numbers(r"fastokens \| # of", output) == [0]


def test_shared_prefixes(tiny_model):
    write_chats()
    output = run("shared_prefixes.py", "--model model --data records.jsonl --timed-tokens 1")
    [apart] = numbers("off: # tokens", output)
    [shared] = numbers("tree: # tokens", output)
    assert shared < apart / 2


def test_step(torchtitan):
    output = run("step.py", f"{TEXT} --seq-len 128 --batches 1")
    [theirs] = numbers(r"torchtitan +\d+ +#", output)
    [ours] = numbers(r"ours +\d+ +#", output)
    assert 24 < ours < 1.5 * theirs  # The weights alone take 24 MB.


def test_stragglers():
    output = run("stragglers.py", "--shared absent --tokenizer builtin --rows 16 --steps 0")
    as_they_come, balanced, grouped = numbers(r"8 x 2 \| 1 \| # \| # \| #", output)
    assert as_they_come > max(balanced, grouped) >= 1


def test_streams(torchtitan):
    output = run("streams.py", f"{TEXT} --only 64 --repeats 1 --rows 16")
    theirs, ours = numbers("#%", output)
    assert theirs == 100 and ours > 99


def test_targets():
    output = run("targets.py", "--vocab-size 2048 --seq-len 80 --steps 1")
    assert numbers("# targets take .* and # take", output) == [4 * 2, 4 * 19]


def test_zoo():
    output = run("zoo.py", "llama --jobs 1")
    assert "isolate: 1 right" in output and "collator: 1 right" in output
