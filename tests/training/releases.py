"""Tiny folders as models are released, and the real trainer and `export` on them, in this process."""

import json
from itertools import islice
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from torch.utils.data import default_collate

from tests.model.transformers.saved import loss_alone
from tests.support.forked import free_port
from tests.training.launch import metrics, planned_rows
from torchtitan_packing.cli.main import main
from torchtitan_packing.train import main as train_main

END, CHAT_TOKENS = "<|endoftext|>", ["<|im_start|>", "<|im_end|>"]
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
CHAT = [{"role": "user", "content": "Open?"}, {"role": "assistant", "content": "Yes."}]
SIZES = {"vocab_size": 257, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 512}
SIZES |= {"initializer_range": 0.2, "bos_token_id": 0, "eos_token_id": 0, "pad_token_id": None}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
GLM = {"head_dim": 8, "n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
TOKENS = torch.arange(5, 25)[None]
JOB = """--job.dump_folder run --checkpoint.enable --training.dataset data.jsonl --training.seq_len 48
    --training.local_batch_size 2 --training.steps 1 --lr_scheduler.warmup_steps 1 --optimizer.lr 1e-3
    --packing.window_rows 4 --debug.seed 0 --metrics.log_freq 1"""


@pytest.fixture(autouse=True)
def texts(monkeypatch):
    monkeypatch.setattr("signal.signal", lambda *_: None)
    write_data([{"text": f"Barge {n} left" + " late" * (n % 3)} for n in range(12)])
    yield
    if torch.distributed.is_initialized():  # after a crash
        torch.distributed.destroy_process_group()


def write_data(records):
    Path("data.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))


def read(file):
    return json.loads(Path(file).read_text())


def write_tokenizer(folder, added=(), **settings):
    """END, a token for each byte, and then the `added` ones."""
    vocabulary = {token: i for i, token in enumerate([END, *sorted(pre_tokenizers.ByteLevel.alphabet())])}
    tokenizer = Tokenizer(models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(False), decoders.ByteLevel()
    tokenizer.add_special_tokens([END, *added])
    Path(folder).mkdir(exist_ok=True)
    tokenizer.save(f"{folder}/tokenizer.json")
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": END, "eos_token": END} | settings
    Path(folder, "tokenizer_config.json").write_text(json.dumps(settings))
    return tokenizer


def release(model_type, dtype=torch.float32, shard="1GB", **fields):
    """Writes `base`: random weights, a tokenizer, and a config.json of exactly these fields."""
    fields = {"model_type": model_type, "torch_dtype": str(dtype).removeprefix("torch.")} | SIZES | fields
    write_tokenizer("base")
    Path("base/config.json").write_text(json.dumps(fields))
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained("base"))
    model.to(dtype).save_pretrained("base", max_shard_size=shard)
    Path("base/config.json").write_text(json.dumps(fields))


def load(folder, **options):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, **options)


def weights(folder):
    return {k: v.clone() for file in Path(folder).glob("*.safetensors") for k, v in load_file(file).items()}


def edit_weights(changes, dropped=()):
    kept = {name: value for name, value in weights("base").items() if name not in dropped}
    save_file(kept | changes, "base/model.safetensors", {"format": "pt"})


def changed(folder="out"):
    before, after = weights("base"), weights(folder)
    assert before.keys() == after.keys()
    return {name for name in before if not before[name].equal(after[name])}


def words(flags, start):
    own = [word for flag in flags for word in (flag.split() if isinstance(flag, str) else flag)]
    return [*JOB.split(), *(["--checkpoint.initial_load_path", start] if start else []), *own]


def attempt(*flags, start="base"):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MASTER_PORT", str(free_port()))
        return train_main(words(flags, start))


def train(*flags, start="base", like=None):
    """With `like`, the first loss must be that model's on each document alone."""
    if like is not None:
        batch, labels = default_collate(list(islice(planned_rows(words(flags, start)), 2)))
    assert attempt(*flags, start=start) == 0
    if like is not None:
        expected = loss_alone(like, batch, labels) / (labels != -100).sum()
        assert metrics(Path("run"))[0]["loss"] == pytest.approx(expected.item(), rel=1e-5)


def export(*flags, output="out"):
    assert main(["export", "--output", output, "--job.dump_folder", "run", *flags]) == 0
    return output


def overrides(text):
    return ["--model.overrides", text]
