"""Times an epoch of fine-tuning with default settings, and one with `packing.share_prefixes = "off"`.

The data is the agent traces under TRL's Qwen 3 template, and the Open Assistant chats. The model is a Qwen 3 of
5M parameters whose blocks, attention and LM head take about the same shares of the FLOPs as in Qwen3-8B. For that
it needs a small vocabulary, so SmolLM2's tokenizer is retrained on the data. With `--tokenizer` it keeps a large
one. The LM head then dominates, and sharing saves less, since few targets are shared.

Only steps are timed. The start-up probe is left out, because on a CPU it takes as long as several steps. Rows are
shuffled, so with `--timed-tokens` the first steps are a random sample, whose mean time is scaled to the epoch.
"""

import argparse
import math
import sys
import tempfile
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

from common import chat_file, in_new_process, parser, trained_steps
from turns import in_turns, our_trainer_taking_turns

from torchtitan_packing.data.open import read_records

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
SIZES = {"hidden_size": 128, "intermediate_size": 3072, "num_hidden_layers": 4, "head_dim": 32}
SIZES |= {"num_attention_heads": 1, "num_key_value_heads": 1, "max_position_embeddings": 40960}
VOCABULARY = 3456  # The LM head has 9% of the blocks' weights, as in Qwen3-8B.


class Case(NamedTuple):
    name: str
    template: str | None
    """The name of one of TRL's chat templates."""

    goal: float


CASES = [Case("agent_traces", "qwen3.jinja", 5), Case("oasst_chat", None, 1.4)]


def save_model(folder: Path, tokenizer_name: str | None, data: str) -> None:
    from transformers import AutoTokenizer, Qwen3Config, Qwen3ForCausalLM

    tokenizer = AutoTokenizer.from_pretrained(tokenizer_name or TOKENIZER)
    if not tokenizer_name:
        turns = (turn for record in read_records(data) for turn in record["messages"])
        texts = [str(value) for turn in turns for value in turn.values()]
        tokenizer = tokenizer.train_new_from_iterator(texts, VOCABULARY, show_progress=False)
    tokenizer.save_pretrained(folder)
    ids = {"vocab_size": len(tokenizer), "eos_token_id": tokenizer.eos_token_id}
    Qwen3ForCausalLM(Qwen3Config(**SIZES, **ids, tie_word_embeddings=True)).save_pretrained(folder)


def epoch_seconds(flags: list[str], folder: Path, timed_tokens: float) -> float:
    from torchtitan_packing.config import parse_config
    from torchtitan_packing.training.plan import plan_preview

    plan, _ = plan_preview(parse_config([*flags, "--job.dump_folder", str(folder)]))
    [stage] = plan.stages
    step_tokens = stage.batch.global_rows * stage.data.seq_len
    timed = math.ceil(min(timed_tokens / step_tokens, plan.steps))
    with (
        patch("torchtitan_packing.training.job.probe_isolation", return_value=0.0),
        our_trainer_taking_turns(),
    ):
        steps = trained_steps([*flags, "--training.epochs", "1", "--training.steps", str(timed)], folder)
    seconds = sum(step["step_seconds"] for step in steps) / len(steps) * plan.steps
    print(
        f"  {stage.data.packing.share_prefixes:>5}: {stage.sources[0].tokens:,.0f} tokens in {plan.steps} steps "
        f"of {step_tokens:,}, {seconds:,.0f} s ({len(steps)} steps timed)",
        flush=True,
    )
    return seconds


def template_flags(case: Case) -> list[str]:
    if not case.template:
        return []
    trl = find_spec("trl")
    assert trl and trl.origin
    return ["--data.chat_template", str(Path(trl.origin).parent / "chat_templates" / case.template)]


def compare(case: Case, args: argparse.Namespace, folder: Path) -> None:
    if not (data := args.data or chat_file(args, case.name)):
        sys.exit(f"error: {case.name} is absent. Pass --data with a file whose records have messages.")
    model = args.model or folder / "model"
    if not args.model:
        in_new_process(save_model, model, args.tokenizer, str(data))
    flags = ["--training.dataset", str(data), "--checkpoint.initial_load_path", str(model)]
    flags += template_flags(case)
    off = [*flags, "--packing.share_prefixes", "off"]
    apart, shared = in_turns(
        partial(epoch_seconds, off, folder / "off", args.timed_tokens),
        partial(epoch_seconds, flags, folder / "default", args.timed_tokens),
    )
    print(f"  speed {apart / shared:.2f}x (goal: {case.goal:g}x)", flush=True)


def main() -> None:
    options = parser(__doc__)
    options.add_argument("--model", help="a folder or a hub id, instead of the small model")
    options.add_argument("--timed-tokens", type=float, default=math.inf, help="instead of whole epochs")
    args = options.parse_args()
    for case in [Case(args.data, None, 1)] if args.data else CASES:
        print(case.name, flush=True)
        with tempfile.TemporaryDirectory() as folder:
            compare(case, args, Path(folder))


if __name__ == "__main__":
    main()
