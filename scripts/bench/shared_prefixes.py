"""Times an epoch of fine-tuning with default settings, and one with `packing.share_prefixes = "off"`.

The data is the agent traces under TRL's Qwen 3 template, and the Open Assistant chats. The model is a Qwen 3 of
5M parameters beside its embeddings, with SmolLM2's tokenizer. Its attention is so narrow that it takes about
the same share of the FLOPs as in Qwen3-8B. Its LM head, which sharing helps least, takes a larger share.

An epoch's rows are shuffled, so its first steps are a random sample. An epoch's time is their mean time, times
all its steps. With `--whole`, every step is trained. Only steps are timed, and the start-up probe is left out,
because on a CPU it takes as long as several steps of long rows.
"""

import argparse
import math
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

from common import chat_file, in_new_process, parser, trained_steps

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
SIZES = {"hidden_size": 128, "intermediate_size": 3072, "num_hidden_layers": 4, "head_dim": 32}
SIZES |= {"num_attention_heads": 1, "num_key_value_heads": 1, "max_position_embeddings": 40960}


class Case(NamedTuple):
    name: str
    template: str | None
    """The name of one of TRL's chat templates."""

    timed_tokens: int
    goal: float


CASES = [Case("agent_traces", "qwen3.jinja", 50_000, 5), Case("oasst_chat", None, 25_000, 1.4)]


def save_model(folder: Path, tokenizer_name: str) -> None:
    from transformers import AutoTokenizer, Qwen3Config, Qwen3ForCausalLM

    tokenizer = AutoTokenizer.from_pretrained(tokenizer_name)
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
    with patch("torchtitan_packing.training.job.probe_isolation", return_value=0.0):
        steps = trained_steps([*flags, "--training.epochs", "1", "--training.steps", str(timed)], folder)
    seconds = sum(step["step_seconds"] for step in steps) / len(steps) * plan.steps
    print(
        f"  {stage.data.packing.share_prefixes:>5}: {stage.sources[0].tokens:,.0f} tokens in {plan.steps} steps "
        f"of {step_tokens:,}, {seconds:,.0f} s ({len(steps)} steps timed)",
        flush=True,
    )
    return seconds


def data_flags(case: Case, args: argparse.Namespace) -> list[str]:
    if not (file := chat_file(args, case.name)):
        sys.exit(f"error: {case.name} is absent. Pass --data with a file whose records have messages.")
    flags = ["--training.dataset", str(file)]
    if case.template:
        trl = find_spec("trl")
        assert trl and trl.origin
        flags += ["--data.chat_template", str(Path(trl.origin).parent / "chat_templates" / case.template)]
    return flags


def main() -> None:
    options = parser(__doc__)
    options.add_argument("--model", help="a folder or a hub id, instead of the small model")
    options.add_argument("--whole", action="store_true", help="train whole epochs")
    options.add_argument("--scale", type=float, default=1, help="time so many times as many tokens")
    args = options.parse_args()
    cases = [Case(args.data, None, CASES[0].timed_tokens, 1)] if args.data else CASES
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        model = args.model or str(folder / "model")
        if not args.model:
            in_new_process(save_model, Path(model), args.tokenizer or TOKENIZER)
        for number, case in enumerate(cases):
            print(case.name, flush=True)
            flags = ["--training.dataset", args.data] if args.data else data_flags(case, args)
            flags += ["--checkpoint.initial_load_path", model]
            tokens = math.inf if args.whole else case.timed_tokens * args.scale
            off = [*flags, "--packing.share_prefixes", "off"]
            apart = in_new_process(epoch_seconds, off, folder / f"off-{number}", tokens)
            shared = in_new_process(epoch_seconds, flags, folder / f"default-{number}", tokens)
            print(f"  speed {apart / shared:.2f}x (goal: {case.goal:g}x)", flush=True)


if __name__ == "__main__":
    main()
