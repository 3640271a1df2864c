"""The shared text as GPT-2 token ids, for the benchmarks of packing."""

from functools import cache
from pathlib import Path

from common import texts
from huggingface_hub import snapshot_download
from huggingface_hub.utils import disable_progress_bars
from tokenizers import Tokenizer

ROW_LENGTHS = {"c4_web": 2048, "gsm8k": 1024, "peps_long": 8192}
END_OF_TEXT = 50256


@cache
def gpt2_folder() -> Path:
    disable_progress_bars()
    return Path(snapshot_download("openai-community/gpt2", allow_patterns=["config.json", "tok*.json"]))


def gpt2_documents(shared: Path, name: str) -> list[list[int]]:
    """With BOS and EOS."""
    tokenizer = Tokenizer.from_file(str(gpt2_folder() / "tokenizer.json"))
    return [
        [END_OF_TEXT, *text.ids, END_OF_TEXT] for text in tokenizer.encode_batch_fast(texts(shared, name))
    ]
