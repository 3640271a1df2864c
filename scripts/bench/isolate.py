"""Forward and backward of isolated transformers models, on `c4_web` documents of GPT-2's lengths.

A small Qwen 3 runs beside transformers' own packed `sdpa`, on the same rows. Two hybrids, which transformers
cannot pack without fused kernels, run beside batches of the same documents that are padded to their longest.
"""

import copy
import logging
import time
from functools import partial
from typing import Any

import common
import datasets
import torch
import transformers
from gpt2_data import gpt2_documents
from measure import packed_batches, seconds_by_turns

from tests.support.memory import peak_megabytes
from torchtitan_packing import hf

VOCAB_SIZE = 2048
SIZE = {"vocab_size": VOCAB_SIZE, "hidden_size": 256, "intermediate_size": 768}
HEADS = {
    "wide": {"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 64},  # Qwen3-0.6B's proportions
    "narrow": {"num_attention_heads": 16, "num_key_value_heads": 16, "head_dim": 16},  # as in our debugmodel
}
DELTA_RULE = {f"linear_{part}_head_dim": 64 for part in ("key", "value")}
DELTA_RULE |= {f"linear_num_{part}_heads": 4 for part in ("key", "value")}
HYBRIDS = {
    "qwen3_5_text": {"layer_types": ["linear_attention"] * 3 + ["full_attention"], **DELTA_RULE},
    "lfm2": {"layer_types": ["conv"] * 3 + ["full_attention"]},
}
COLLATOR = hf.PackedCausalLMCollator(0)


def model_and_isolated_copy(model_type: str, **fields: Any) -> tuple[Any, Any]:
    config = transformers.AutoConfig.for_model(model_type, **SIZE, **fields)
    own = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="sdpa").train()
    isolated = copy.deepcopy(own)
    hf.isolate(isolated)
    hf.check_isolation(isolated, COLLATOR, 32)
    return own, isolated


def step(model: Any, batches: list[dict[str, Any]], turn: int) -> None:
    model(**batches[turn]).loss.backward()
    model.zero_grad()


def total_seconds(runs: dict[str, Any], turns: int) -> dict[str, float]:
    return {name: sum(times) for name, times in seconds_by_turns(runs, turns, time.process_time).items()}


def against_packed_sdpa(documents: list[list[int]], seq_len: int, heads: str, turns: int) -> None:
    """Each turn has a row of its own, at even quantiles of attention's cost."""
    batches = [
        COLLATOR([{"input_ids": batch["input"][0], "seq_lengths": batch["seq_lens"][0].tolist()}])
        for batch, _ in packed_batches(documents, 1, seq_len, turns)
    ]
    models = dict(
        zip(("sdpa", "isolate"), model_and_isolated_copy("qwen3", num_hidden_layers=2, **HEADS[heads]))
    )
    runs = {name: partial(step, model, batches) for name, model in models.items()}
    seconds = total_seconds(runs, turns)
    print(f"qwen3 at {seq_len:,}: {seconds['sdpa'] / seconds['isolate']:.2f}x packed sdpa's speed")
    for name, run in runs.items():
        speed, memory = turns * seq_len / seconds[name], peak_megabytes(partial(run, 0))
        print(f"  {name}: {speed:,.0f} tokens/s, {memory:,.0f} MB", flush=True)


def against_padding(model_type: str, documents: list[list[int]], seq_len: int) -> None:
    """The documents come in the file's order, and both ways take them in equally many steps."""
    own, isolated = model_and_isolated_copy(
        model_type, num_hidden_layers=4, **HEADS["wide"], **HYBRIDS[model_type]
    )
    source = datasets.Dataset.from_dict({"input_ids": documents})
    packed = [COLLATOR([row]) for row in hf.pack_dataset(source, seq_len)]
    pieces = list(hf.pack_dataset(source, seq_len, "none"))
    groups = torch.arange(len(pieces)).tensor_split(len(packed))
    padded = [hf.collators.padded_causal_batch([pieces[n] for n in group], 0) for group in groups]
    runs = {"padded": partial(step, own, padded), "packed": partial(step, isolated, packed)}
    seconds = total_seconds(runs, len(packed))
    tokens, slots = sum(map(len, documents)), sum(batch["input_ids"].numel() for batch in padded)
    print(
        f"{model_type} at {seq_len:,}: {seconds['padded'] / seconds['packed']:.2f}x the speed of padded batches, "
        f"which are {1 - tokens / slots:.0%} padding ({tokens / seconds['packed']:,.0f} tokens/s)",
        flush=True,
    )


def main() -> None:
    parser = common.parser(__doc__)
    parser.add_argument("--seq-lens", type=int, nargs="*", default=[2048, 8192], help="for Qwen 3")
    parser.add_argument("--heads", choices=HEADS, default="wide", help="of Qwen 3")
    parser.add_argument("--turns", type=int, default=8, help="rows that Qwen 3 is timed on")
    parser.add_argument("--hybrids", nargs="*", choices=HYBRIDS, default=list(HYBRIDS))
    parser.add_argument("--documents", type=int, default=16, help="in a hybrid's timed pass")
    args = parser.parse_args()
    torch.set_num_threads(1)
    datasets.disable_progress_bars()
    logging.disable(logging.WARNING)

    documents = [[token % VOCAB_SIZE for token in ids] for ids in gpt2_documents(args, "c4_web")]
    for seq_len in args.seq_lens:
        against_packed_sdpa(documents, seq_len, args.heads, args.turns)
    for model_type in args.hybrids:
        against_padding(model_type, documents[: args.documents], 2048)


if __name__ == "__main__":
    main()
