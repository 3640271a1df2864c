"""The loader on raw text with real tokenizers, once through, each turn in a new process: caches are cold.

speed    tokens/s in batches of 8 rows, beside torchtitan 0.2.2's loader and Zephon's best fit
chats    the same for chats in trees, beside transformers' apply_chat_template, which neither masks nor packs
turns    seconds for one conversation of 800 turns, and for one of 3,200
memory   peak memory at ten times the distinct text
ids      the engine's ids beside the reference's, on all the data and on seeded odd strings

Zephon is no dependency. To include it: pip install zephon==0.2.0
"""

import argparse
import gc
import importlib.util
import json
import os
import random
import shutil
import statistics
import string
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from common import REFERENCE_SETS, chat_file, in_new_process, parser, texts, tokenizer_folder
from gpt2_data import ROW_LENGTHS
from huggingface_hub import snapshot_download
from loader import BATCH, count_tokens, peak_mb, step_tokens
from tokenizers import Regex, Tokenizer, pre_tokenizers
from torchdata.stateful_dataloader import StatefulDataLoader

from torchtitan_packing import HuggingFaceTextDataset, HuggingFaceTokenizer, PackingConfig
from torchtitan_packing.data.loader import StepLoader
from torchtitan_packing.data.open import read_records
from torchtitan_packing.data.sources.settings import ASSETS

GPT2, SMOLLM2 = "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"
OTHERS = ["EleutherAI/pythia-70m", "answerdotai/ModernBERT-base", "FacebookAI/roberta-base"]
OTHERS += ["google-t5/t5-small", "FacebookAI/xlm-roberta-base", "google-bert/bert-base-uncased"]
LLAMA3_SPLIT = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
ODD_PARTS = [
    *"ab'sStT 1\n\r\t./_ſ\x00\x1c\x85\xa0\u180e\u2028\u3000\u0301\u0327é中²٣İ🙂",
    "  ",
    "'ll",
    " the",
]

# Builds a loader, which is not timed, and returns what reads it and counts the tokens.
Case = Callable[[], Callable[[], int]]


def ours(data: Path, tokenizer: Path, seq_len: int) -> Callable[[], int]:
    packing = PackingConfig(order="stream", overflow="split")
    dataset = HuggingFaceTextDataset(data, None, HuggingFaceTokenizer(tokenizer), seq_len, packing=packing)
    return partial(step_tokens, dataset)


def ours_with_trees(data: Path, tokenizer: Path, seq_len: int, engine: Any = "auto") -> Callable[[], int]:
    """Shares prefixes as the trainer does. A shared token counts for each document, as it does for the peers."""
    packing = PackingConfig(order="stream", overflow="split", share_prefixes="tree")
    dataset = HuggingFaceTextDataset(
        data, None, HuggingFaceTokenizer(tokenizer, engine=engine), seq_len, packing=packing
    )

    def read() -> int:
        loader = StepLoader(dataset, BATCH)
        while next(loader).has_data:
            pass
        [counts] = loader.own_counts()
        return counts.tokens + counts.shared_tokens

    return read


def torchtitan(data: Path, tokenizer: Path, seq_len: int) -> Callable[[], int]:
    from torchtitan.components.tokenizer import HuggingFaceTokenizer as TitanTokenizer
    from torchtitan.hf_datasets.text_datasets import HuggingFaceTextDataset as TitanDataset

    dataset = TitanDataset("c4_test", str(data), TitanTokenizer(str(tokenizer)), seq_len)
    return partial(count_tokens, StatefulDataLoader(dataset, BATCH))


def zephon(data: Path, tokenizer: Path, seq_len: int) -> Callable[[], int]:
    """Its padding, about 1%, counts as tokens. Ours does not."""
    import zephon as z
    from transformers import PreTrainedTokenizerFast

    source = z.StaticMixtureWorkSource(
        datasets=[z.Dataset.from_path("text", str(data))],
        mixture=z.MixtureSpec({"text": 1.0}),
        chunk_size=100,
        exhausted_policy="stop",
    )
    encoder = PreTrainedTokenizerFast.from_pretrained(tokenizer)
    rows = (
        z.Pipeline(source)
        .decode_text()
        .tokenize(encoder, field="text", max_length=seq_len, split_long_samples=True)
        .pack_flat(seq_len, algorithm="best_fit", num_bins=64, pad_token_id=0)
    )
    return lambda: seq_len * sum(1 for _ in rows)


def templated(data: Path, tokenizer: Path) -> Callable[[], int]:
    from transformers import PreTrainedTokenizerFast

    apply = PreTrainedTokenizerFast.from_pretrained(tokenizer).apply_chat_template
    return lambda: sum(map(len, apply([r["messages"] for r in read_records(data)], return_dict=False)))


def rate(case: Case) -> float:
    read, started = case(), time.perf_counter()
    return read() / (time.perf_counter() - started) / 1e6


def compare(title: str, own: Case, peers: dict[str, Case], args: argparse.Namespace) -> None:
    """A line of medians. The peers take far longer, so they may get fewer turns."""
    rates: dict[str, list[float]] = {name: [] for name in ["ours", *peers]}
    for turn in range(args.repeats):
        for name, case in ({"ours": own} | (peers if turn < args.peer_repeats else {})).items():
            rates[name].append(in_new_process(rate, case))
    middle = {name: statistics.median(values) for name, values in rates.items()}
    cells = [f"{name} {middle[name]:.2f} ({middle['ours'] / middle[name]:.1f}×)" for name in peers]
    spread = f"{min(rates['ours']):.1f}–{max(rates['ours']):.1f}"
    print(f"| {title} | ours {middle['ours']:.2f} ({spread}) | {' | '.join(cells)} |", flush=True)


def speed(folder: Path, args: argparse.Namespace) -> None:
    names = ["c4_web"] if args.data else ["c4_web", "peps_long"]
    sets = {name: write_texts(folder / name, texts(args, name)) for name in names}
    peers = {"torchtitan": torchtitan} | ({"Zephon": zephon} if importlib.util.find_spec("zephon") else {})
    for number, (title, tokenizer) in enumerate(tokenizers(folder, args).items()):
        for name, data in list(sets.items())[: 1 if number else None]:
            given = data, tokenizer, ROW_LENGTHS[name]
            cases: dict[str, Case] = {peer: partial(build, *given) for peer, build in peers.items()}
            compare(f"{title} | {name}", partial(ours, *given), cases, args)


def chats(folder: Path, args: argparse.Namespace) -> None:
    if not (data := chat_file(args)):
        return print("chats: the reference set is absent.")
    tokenizer = from_hub(SMOLLM2)
    peers: dict[str, Case] = {
        "engine off": partial(ours_with_trees, data, tokenizer, 2048, "tokenizers"),
        "apply_chat_template": partial(templated, data, tokenizer),
    }
    compare("SmolLM2 | oasst_chat", partial(ours_with_trees, data, tokenizer, 2048), peers, args)


def turns(folder: Path, args: argparse.Namespace) -> None:
    for count in (800, 3200):
        messages = [
            {"role": role, "content": f"This is the {role}'s turn {number}. " * 10}
            for number in range(count)
            for role in ("user", "assistant")
        ]
        data = folder / f"{count}.jsonl"
        data.write_text(json.dumps({"messages": messages}))
        seconds = in_new_process(seconds_to_read, data, from_hub(SMOLLM2))
        print(f"| {count:,} turns | {seconds:.2f} s |", flush=True)


def seconds_to_read(data: Path, tokenizer: Path) -> float:
    packing = PackingConfig(order="stream", overflow="split")
    dataset = HuggingFaceTextDataset(data, None, HuggingFaceTokenizer(tokenizer), 2048, packing=packing)
    started = time.perf_counter()
    step_tokens(dataset)
    return time.perf_counter() - started


def peak_after(case: Case) -> float:
    case()()
    return peak_mb()


def memory(folder: Path, args: argparse.Namespace) -> None:
    """Each copy has its letters swapped in another way, so its words are new to the engine's cache."""
    documents, generator, letters = texts(args), random.Random(0), string.ascii_lowercase
    tokenizer = next(iter(tokenizers(folder, args).values()))
    for copies in (1, 10):
        swaps = [str.maketrans(letters, "".join(generator.sample(letters, 26))) for _ in range(copies)]
        data = write_texts(
            folder / f"x{copies}", (text.translate(swap) for swap in swaps for text in documents)
        )
        peak = in_new_process(peak_after, partial(ours, data, tokenizer, 2048))
        print(f"| {copies}× the distinct text | {peak:.0f} MB |", flush=True)


def differences(tokenizer: Path, documents: list[str]) -> tuple[str, int]:
    eos = Tokenizer.from_file(str(tokenizer / "tokenizer.json")).id_to_token(0)  # an encoder names none
    fast, slow = (HuggingFaceTokenizer(tokenizer, eos_token=eos, engine=e) for e in ("auto", "tokenizers"))
    if fast.engine.name == "tokenizers":
        return "tokenizers", 0
    batches = (documents[at : at + 256] for at in range(0, len(documents), 256))
    pairs = (pair for batch in batches for pair in zip(fast.encode_batch(batch), slow.encode_batch(batch)))
    return "fastokens", sum(a.tobytes() != b.tobytes() for a, b in pairs)


def ids(folder: Path, args: argparse.Namespace) -> None:
    documents = [
        text for name in list(REFERENCE_SETS)[: 1 if args.data else None] for text in texts(args, name)
    ]
    if file := chat_file(args):
        documents += [turn["content"] for chat in read_records(file) for turn in chat["messages"]]
    generator = random.Random(0)
    documents += ["".join(generator.choices(ODD_PARTS, k=generator.randrange(12))) for _ in range(50_000)]
    # Every character of the first two planes, where its class and its normal form show.
    characters = [chr(code) for code in range(0x20000) if not 0xD800 <= code < 0xE000]
    documents += [
        "".join(f" {c}'s\u0301" for c in characters[at : at + 64]) for at in range(0, len(characters), 64)
    ]
    chosen = tokenizers(folder, args)
    if not args.tokenizer and not args.gpt2_only:
        chosen |= {name: from_hub(name) for name in OTHERS} | {"builtin": ASSETS / "tokenizer"}
        chosen["the test tokenizer"] = in_new_process(tokenizer_folder, args)
    for name, tokenizer in chosen.items():
        engine, wrong = in_new_process(differences, tokenizer, documents)
        print(f"| {name} | {engine} | {wrong} of {len(documents):,} texts differ |", flush=True)


def write_texts(folder: Path, documents: Any) -> Path:
    folder.mkdir()
    with (folder / "data.jsonl").open("w") as file:
        file.writelines(json.dumps({"text": text}) + "\n" for text in documents)
    return folder


def from_hub(name: str) -> Path:
    return Path(snapshot_download(name, allow_patterns=["config.json", "tok*.json", "special*.json"]))


def tokenizers(folder: Path, args: argparse.Namespace) -> dict[str, Path]:
    """Llama 3's tokenizer is gated, so GPT-2's vocabulary gets its split."""
    if args.tokenizer:
        return {args.tokenizer: in_new_process(tokenizer_folder, args)}
    result = {name: folder / name for name in ("GPT-2", "Llama 3's split")[: 1 if args.gpt2_only else None]}
    for name, path in result.items():
        shutil.copytree(
            from_hub(GPT2), path, dirs_exist_ok=True, ignore=shutil.ignore_patterns("*.safetensors")
        )
        # torchtitan does not look for these in config.json.
        (path / "tokenizer_config.json").write_text(
            json.dumps(dict.fromkeys(["bos_token", "eos_token"], "<|endoftext|>"))
        )
        if name != "GPT-2":
            core = Tokenizer.from_file(str(path / "tokenizer.json"))
            to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
            core.pre_tokenizer = pre_tokenizers.Sequence(
                [pre_tokenizers.Split(Regex(LLAMA3_SPLIT), "isolated"), to_bytes]
            )
            core.save(str(path / "tokenizer.json"))
    return result if args.gpt2_only else result | {"SmolLM2": from_hub(SMOLLM2)}


def main() -> None:
    parts = {"speed": speed, "chats": chats, "turns": turns, "memory": memory, "ids": ids}
    arguments = parser(__doc__)
    arguments.add_argument("--only", choices=parts, nargs="+")
    arguments.add_argument("--gpt2-only", action="store_true")
    arguments.add_argument("--repeats", type=int, default=7)
    arguments.add_argument("--peer-repeats", type=int, default=3)
    args = arguments.parse_args()
    gc.disable()  # as both trainers do between their own collections
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(HF_UPDATE_DOWNLOAD_COUNTS="0", HF_DATASETS_CACHE=f"{folder}/cache")
        import torchtitan.hf_datasets.text_datasets  # noqa: F401 (once, not in every turn)
        from transformers import PreTrainedTokenizerFast  # noqa: F401

        for name in args.only or parts:
            parts[name](Path(folder), args)
            print()


if __name__ == "__main__":
    main()
