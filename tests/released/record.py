"""Records what a release stores and derives. Run it once, with that release first on PYTHONPATH:

    python tests/released/record.py tests/released/COMMIT

Apart from `derived_values`, it uses only what users have: flags, commands, the dataset and the dump folder.
"""

import json
import shutil
import subprocess
import sys
import tempfile
from contextlib import chdir
from itertools import islice
from pathlib import Path

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from torchtitan_packing import HuggingFaceTextDataset, HuggingFaceTokenizer, PackingConfig, SourceConfig
from torchtitan_packing.config import parse_config
from torchtitan_packing.training.plan import plan_preview

SMALL = (
    "--model.dim 4 --model.n_heads 1 --model.n_kv_heads 1 --model.n_layers 1 --model.hidden_dim 8 "
    "--model.vocab_size 259 --model.enable_weight_tying --model.hf_assets_path base"
)
BASE = "--checkpoint.initial_load_path base"
EQUAL = "--training.mix [{dataset='web'},{dataset='books.jsonl'}]"
WEIGHTED = "--training.mix [{dataset='web',weight=1},{dataset='books.jsonl',weight=9}]"
SAVES = "--checkpoint.interval 3 --debug.seed 0"

# Each is resumed from its checkpoint of step 3.
RUNS = {
    "lora": f"{BASE} --lora.rank 2 --training.dataset web --training.steps 8 {SAVES}",
    "stages": f"{SMALL} --job.config_file stages.toml {SAVES}",
    "equal_mix": f"{BASE} {EQUAL} --training.epochs 1 --training.steps 99 --training.seq_len 64 {SAVES} "
    "--validation.dataset held_out.jsonl",
    "weighted_mix": f"{BASE} {WEIGHTED} --training.seq_len 64 {SAVES}",
}
STAGES = """[training]
dataset = "web"
steps = 9
seq_len = 16
global_batch_size = 4
local_batch_size = 2

[[training.stages]]
start_step = 3
mix = [{dataset = "books.jsonl"}]

[[training.stages]]
start_step = 6
seq_len = 32
global_batch_size = 2
mix = [{dataset = "web", weight = 2}, {dataset = "books.jsonl"}]

[packing]
order = "stream"
lanes = 2
window_rows = 4

[[validation.sets]]
dataset = "held_out.jsonl"

[metrics]
log_freq = 1
"""

# Each has flags, and a number of ranks.
CONFIGS = {
    "demo": ("", 1),
    "demo on 2 ranks": ("", 2),
    "demo that saves": ("--checkpoint.interval 5", 1),
    "demo that validates": ("--validation.enable", 1),
    "tiny on own text": ("--training.dataset web", 1),
    "tiny for epochs": ("--training.dataset web --training.epochs 9 --training.seq_len 32", 2),
    "tiny for epochs of a stream": ("--training.dataset web --training.epochs 9 --packing.order stream", 1),
    "tiny for epochs or steps": ("--training.dataset web --training.epochs 9 --training.steps 500", 1),
    "tiny on chats": ("--training.dataset chats.jsonl --model.hf_assets_path base", 1),
    "long rows": ("--training.seq_len 5000", 1),
    "long rows in a set batch": ("--training.seq_len 5000 --training.global_batch_size 8", 1),
    "named validation set": ("--validation.dataset held_out.jsonl", 1),
    "1B without a file": ("--model.flavor 1B", 8),
    "empty file": ("--job.config_file empty.toml", 2),
    "file with a weighted mix": (f"--job.config_file empty.toml {WEIGHTED} --training.seq_len 16", 1),
    "file with stages": ("--job.config_file stages.toml", 2),
    "fine-tune on text": (f"{BASE} --training.dataset web", 1),
    "fine-tune on chats": (f"{BASE} --training.dataset chats.jsonl --training.epochs 3", 1),
    "fine-tune on 8 ranks": (f"{BASE} --training.dataset chats.jsonl --training.epochs 3", 8),
    "fine-tune from a file": (f"{BASE} --job.config_file empty.toml --training.dataset web", 1),
    "fine-tune for steps": (f"{BASE} --training.dataset web --training.steps 9000", 1),
    "fine-tune with all set": (
        f"{BASE} --job.config_file empty.toml --training.dataset web --training.global_batch_size 4 "
        "--training.local_batch_size 2 --training.seq_len 32 --optimizer.lr 1e-4",
        2,
    ),
    "LoRA": (f"{BASE} --lora.rank 2 --job.config_file empty.toml --training.dataset chats.jsonl", 1),
}
KEYS = """training.epochs training.steps training.seq_len optimizer.lr lr_scheduler.warmup_steps
    lr_scheduler.decay_ratio activation_checkpoint.mode checkpoint.enable validation.enable validation.seq_len
    metrics.log_freq""".split()  # noqa: SIM905

# The arguments of a dataset in each of its data stages. Five rows are drawn in each.
STATES = {
    "global mix": [{"mix": {"web": 1, "books.jsonl": 2}}],
    "lanes": [{"mix": {"web": 1}, "packing": {"order": "stream", "lanes": 2, "window_rows": 4}}],
    "store": [{"mix": {"store": 1}}],
    "parked": [{"mix": {"web": 1}}, {"mix": {"books.jsonl": 1}, "seq_len": 24}],
}


def dataset(mix, packing=(), seq_len=16, **more):
    sources = [SourceConfig(dataset=name, weight=weight) for name, weight in mix.items()]
    packing = PackingConfig(**dict(packing))
    return HuggingFaceTextDataset(
        "", None, HuggingFaceTokenizer("base"), seq_len, mix=sources, packing=packing, **more
    )


def next_rows(data):
    return [inputs["input"].tolist() for inputs, _ in islice(data, 8)]


def write_inputs():
    def write(name, records):
        Path(name).write_text("".join(json.dumps(record) + "\n" for record in records))

    Path("web").mkdir()
    for part in range(2):
        texts = [f"Barge {part}{n} left" + " late" * (n % 5) for n in range(30)]
        write(f"web/part-{part}.jsonl", [{"text": text} for text in texts])
    write("books.jsonl", [{"text": f"Chapter {n}." + " Rain fell." * (n % 7)} for n in range(12)])
    write("held_out.jsonl", [{"text": f"Ferry {n} came in."} for n in range(4)])
    write("chats.jsonl", [{"prompt": f"Is lock {n} open?", "completion": "Yes."} for n in range(60)])
    Path("stages.toml").write_text(STAGES)
    Path("empty.toml").touch()

    end = "<|endoftext|>"
    vocabulary = {token: i for i, token in enumerate([end, *sorted(pre_tokenizers.ByteLevel.alphabet())])}
    tokenizer = Tokenizer(models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens([end])
    torch.manual_seed(0)
    sizes = {"vocab_size": 257, "hidden_size": 4, "intermediate_size": 8, "num_hidden_layers": 1}
    sizes |= {"num_attention_heads": 1, "max_position_embeddings": 4096, "tie_word_embeddings": True}
    config = transformers.LlamaConfig(**sizes, initializer_range=0.5, bos_token_id=0, eos_token_id=0)
    transformers.LlamaForCausalLM(config).save_pretrained("base")
    tokenizer.save("base/tokenizer.json", pretty=False)
    Path("base/tokenizer_config.json").write_text(json.dumps({"bos_token": end, "eos_token": end}))


def run(module, flags):
    subprocess.run([sys.executable, "-m", module, *flags.split()], check=True)


def record_runs():
    later_steps = {}
    for name, flags in RUNS.items():
        run("torchtitan_packing.train", f"{flags} --job.dump_folder whole/{name}")
        shutil.copytree(f"whole/{name}/checkpoint/step-3", f"runs/{name}/checkpoint/step-3")
        shutil.copy(f"whole/{name}/job_config.json", f"runs/{name}")
        lines = map(json.loads, Path(f"whole/{name}/metrics.jsonl").read_text().splitlines())
        keys = "step", "loss", "lr", "targets", "val_loss", "val_targets"
        later_steps[name] = [{k: line[k] for k in keys if k in line} for line in lines if line["step"] > 3]
    shutil.rmtree("whole")
    return later_steps


def record_states():
    run("torchtitan_packing", "tokenize --output store --training.dataset web --model.hf_assets_path base")
    states = {}
    for name, stages in STATES.items():
        state = None
        for number, arguments in enumerate(stages, 1):
            data = dataset(**arguments, stage=number, state=state)
            list(islice(data, 5))
            state = data.state_dict()
        next_stage = dataset(**stages[0], stage=len(stages) + 1, state=state)
        states[name] = {"state": state, "rows": next_rows(data), "rows_of_next_stage": next_rows(next_stage)}
    return states


def derived_values(flags, ranks):
    plan, _ = plan_preview(parse_config(flags.split()), ranks)
    values = {key: plan.record[key.split(".")[0]][key.split(".")[1]] for key in KEYS}
    batch = plan.stages[0].batch
    return values | {"training.steps": plan.steps, "rows": batch.global_rows, "rows of a pass": batch.rows}


def write_json(name, entries):
    lines = ",\n".join(f"{json.dumps(key)}: {json.dumps(value)}" for key, value in entries.items())
    Path(name).write_text(f"{{\n{lines}\n}}\n")


if __name__ == "__main__":
    output = Path(sys.argv[1]).resolve()
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        write_inputs()
        write_json("later_steps.json", record_runs())
        write_json("states.json", record_states())
        write_json("derived.json", {name: derived_values(*config) for name, config in CONFIGS.items()})
        shutil.copytree(folder, output, dirs_exist_ok=True)
