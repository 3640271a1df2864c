"""Text as token ids, by default GPT-2's, for the benchmarks of packing."""

import argparse
from functools import cache
from pathlib import Path

from common import texts
from huggingface_hub import snapshot_download
from huggingface_hub.utils import disable_progress_bars

from torchtitan_packing.data.documents.tokenizer import HuggingFaceTokenizer

ROW_LENGTHS = {"c4_web": 2048, "gsm8k": 1024, "peps_long": 8192}


@cache
def gpt2_folder() -> Path:
    disable_progress_bars()
    return Path(snapshot_download("openai-community/gpt2", allow_patterns=["config.json", "tok*.json"]))


def gpt2_documents(args: argparse.Namespace, name: str) -> list[list[int]]:
    """With BOS and EOS."""
    tokenizer = HuggingFaceTokenizer(args.tokenizer or gpt2_folder())
    return [ids.tolist() for ids in tokenizer.encode_batch(texts(args, name), add_bos=True, add_eos=True)]
