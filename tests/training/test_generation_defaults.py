"""An exported model begins and ends its texts as it was trained to, and keeps the first model's settings."""

import json
import logging
from dataclasses import replace

import pytest
import torch
from tokenizers import AddedToken, Tokenizer
from tokenizers.processors import TemplateProcessing

from tests.cli.commands import export
from tests.data.streams import dataset, tokenizer, write_jsonl
from tests.training.launch import train
from torchtitan_packing import HuggingFaceTokenizer
from torchtitan_packing.config import parse_config
from torchtitan_packing.training.checkpoint.folder import GenerationDefaults
from torchtitan_packing.training.export.run import export_run
from torchtitan_packing.training.export.tokenizer_files import write_template, write_tokenizer
from torchtitan_packing.training.generation import find_generation_defaults
from torchtitan_packing.training.plan import plan_weights

transformers = pytest.importorskip("transformers")
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
CHAT = [{"role": "user", "content": "Is the bay open?"}, {"role": "assistant", "content": "Yes."}]
BOS, EOS, IM_END = 0, 1, tokenizer().vocab_size + 1


@pytest.fixture
def base(tmp_path):
    """A base model's tokenizer: it knows ChatML's tokens, has no template, and adds BOS and EOS."""
    plain = Tokenizer.from_file(str(tokenizer().file))
    plain.add_special_tokens([AddedToken(name, single_word=True) for name in ("<|im_start|>", "<|im_end|>")])
    plain.post_processor = TemplateProcessing(
        "<|bos|> $A <|eos|>", None, [("<|bos|>", BOS), ("<|eos|>", EOS)]
    )
    fast = transformers.PreTrainedTokenizerFast(
        tokenizer_object=plain, bos_token="<|bos|>", eos_token="<|eos|>"
    )
    fast.save_pretrained(tmp_path / "base")
    return tmp_path / "base"


def test_a_base_model_trained_on_chatml_stops_by_itself(tmp_path, base, caplog, recwarn, monkeypatch):
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.LlamaConfig(
        vocab_size=IM_END + 1, bos_token_id=BOS, eos_token_id=EOS, lineage="ours", **sizes
    )
    first = transformers.LlamaForCausalLM(config)
    first.generation_config.update(do_sample=True, temperature=0.1, pad_token_id=7, eos_token_id=[EOS, 9])
    first.save_pretrained(base)
    data = write_jsonl(tmp_path / "a.jsonl", [{"messages": CHAT}] * 9)
    flags = f"--checkpoint.initial_load_path {base} --checkpoint.enable --training.dataset {data}"
    steps = "--training.steps 30 --training.seq_len 64 --training.local_batch_size 1 --optimizer.lr 2e-2"
    train(tmp_path / "run", flags, steps, ["--data.chat_template", CHATML])
    export(["--output", str(tmp_path / "hf"), "--job.dump_folder", str(tmp_path / "run")])

    monkeypatch.setattr(logging.getLogger("transformers"), "propagate", True)
    caplog.clear(), recwarn.clear()
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path / "hf")
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "hf")
    prompt = theirs.apply_chat_template(CHAT[:1], add_generation_prompt=True, return_tensors="pt")
    torch.manual_seed(0)
    answer = model.generate(**prompt, max_new_tokens=20)[0, prompt["input_ids"].shape[1] :]
    assert theirs.decode(answer) == "Yes.<|im_end|>"
    assert not caplog.text and not recwarn.list
    assert BOS not in theirs("Yes.").input_ids  # no document had one
    kept = model.generation_config
    assert (kept.eos_token_id, kept.temperature, kept.pad_token_id) == ([EOS, IM_END, 9], 0.1, 7)
    assert model.config.lineage == "ours"


def test_a_checkpoint_of_format_1_stops_as_its_template_says_though_its_data_is_gone(tmp_path, base):
    data = write_jsonl(tmp_path / "a.jsonl", [{"messages": CHAT}] * 9)
    flags = ["--model.hf_assets_path", str(base), "--training.dataset", str(data)]
    train(tmp_path / "run", flags, "--checkpoint.enable --training.steps 1", ["--data.chat_template", CHATML])
    data.unlink()
    plan, inputs = plan_weights(parse_config([*flags, "--job.dump_folder", str(tmp_path / "run")]), None)
    # Format 1 records no generation defaults.
    start = replace(plan.start, state=replace(plan.start.state, generation_defaults=None))
    export_run(replace(plan, start=start), inputs, tmp_path / "hf")
    assert json.loads((tmp_path / "hf/generation_config.json").read_text())["eos_token_id"] == [EOS, IM_END]


@pytest.mark.parametrize(
    ("record", "template", "bos_token", "adds_bos", "ends"),
    [
        ({"text": "a"}, None, None, True, (EOS,)),
        ({"text": "a"}, None, "none", False, (EOS,)),
        ({"prompt": "a", "completion": "b"}, None, None, True, (EOS,)),
        ({"messages": CHAT}, CHATML, None, False, (IM_END,)),
        ({"messages": CHAT}, "{{ bos_token }}" + CHATML, None, None, (IM_END,)),
        (
            {"input_ids": [5, 6, IM_END, 7, 8], "completion_mask": [0, 1, 1, 0, 1]},
            None,
            None,
            False,
            (IM_END,),
        ),
    ],
)
def test_the_defaults_are_those_of_the_documents(tmp_path, base, record, template, bos_token, adds_bos, ends):
    tok = HuggingFaceTokenizer(base, bos_token=bos_token)
    recipe = dataset(write_jsonl(tmp_path / "a.jsonl", [record]), tok=tok, chat_template=template).data
    assert find_generation_defaults(recipe, None) == GenerationDefaults(adds_bos, ends)
    assert find_generation_defaults(recipe, None, GenerationDefaults(True, (3,))) == GenerationDefaults(
        True, (3, *ends)
    )


@pytest.mark.parametrize(
    ("adds_bos", "first_adds", "expected"),
    [(True, False, [BOS]), (False, True, []), (None, True, [BOS]), (None, False, [])],
)
def test_the_tokenizer_adds_the_bos_that_was_seen_and_never_eos(
    tmp_path, base, adds_bos, first_adds, expected
):
    tok = HuggingFaceTokenizer(base) if first_adds else tokenizer()
    write_tokenizer(tmp_path, tok, adds_bos, 64)
    assert transformers.AutoTokenizer.from_pretrained(tmp_path)("a").input_ids == expected + tok.encode("a")


def test_other_templates_and_named_tokens_are_kept(tmp_path, base):
    settings = json.loads((base / "tokenizer_config.json").read_text())
    settings["chat_template"] = [
        {"name": "default", "template": "{{ 1 }}"},
        {"name": "rag", "template": "{{ 2 }}"},
    ]
    (base / "tokenizer_config.json").write_text(json.dumps(settings))
    (base / "special_tokens_map.json").write_text(json.dumps({"pad_token": "<|im_end|>"}))
    write_tokenizer(tmp_path, HuggingFaceTokenizer(base), True, 64)
    write_template(tmp_path, CHATML)
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path)
    assert (theirs.chat_template, theirs.pad_token_id) == ({"default": CHATML, "rag": "{{ 2 }}"}, IM_END)
