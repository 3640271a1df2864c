"""Tiny transformers models, and a tokenizer whose words are `w5` to `w63`, with those ids."""

import pytest
import torch
from tokenizers import Tokenizer, models, pre_tokenizers, processors

transformers = pytest.importorskip("transformers")

CLS, PAD, SEP, MASK, UNK = range(5)
VOCAB = 64
POSITIONS = 48
CHAT_TEMPLATE = (
    "{% for m in messages %}{{ 'w5' if m.role == 'user' else 'w6' }} {{ m.content }} [SEP] {% endfor %}"
)

_EXTRAS = {
    "mistral": {"sliding_window": 4},
    "qwen3": {"head_dim": 16},
    "gemma2": {"head_dim": 16, "sliding_window": 4},
    "modernbert": {
        "local_attention": 6,
        "global_attn_every_n_layers": 2,
        "cls_token_id": CLS,
        "sep_token_id": SEP,
    },
    "albert": {"embedding_size": 16},
    "distilbert": {"hidden_dim": 64},
}


def tiny_config(model_type, **overrides):
    options = {
        "vocab_size": VOCAB,
        "hidden_size": 32,
        "intermediate_size": 64,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "num_key_value_heads": 2,
        "max_position_embeddings": POSITIONS,
        "initializer_range": 0.2,  # large, so that a leak or a wrong position is plain
        "pad_token_id": PAD,
        "bos_token_id": CLS,
        "eos_token_id": SEP,
    }
    return transformers.AutoConfig.for_model(model_type, **options | _EXTRAS.get(model_type, {}) | overrides)


def tiny_model(model_type, attention=None, *, causal=True, **overrides):
    torch.manual_seed(0)
    auto = transformers.AutoModelForCausalLM if causal else transformers.AutoModelForMaskedLM
    return auto.from_config(tiny_config(model_type, **overrides), attn_implementation=attention).eval()


def tiny_tokenizer():
    names = ["[CLS]", "[PAD]", "[SEP]", "[MASK]", "[UNK]", *(f"w{n}" for n in range(5, VOCAB))]
    core = Tokenizer(models.WordLevel({name: n for n, name in enumerate(names)}, "[UNK]"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    core.post_processor = processors.BertProcessing(("[SEP]", SEP), ("[CLS]", CLS))
    roles = dict(zip(["cls_token", "pad_token", "sep_token", "mask_token", "unk_token"], names))
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="[CLS]", eos_token="[SEP]", **roles
    )


def document(length, seed=0):
    """CLS, words, SEP."""
    words = torch.randint(5, VOCAB, (length - 2,), generator=torch.Generator().manual_seed(seed))
    return [CLS, *words.tolist(), SEP]


def row(*documents):
    return {"input_ids": sum(documents, []), "seq_lengths": [len(d) for d in documents]}
