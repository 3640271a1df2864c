"""Fine-tunes SmolLM2 and GPT-2, in full and with LoRA, and has other programs read the exports.

Each export must give the same logits and the same greedy text under transformers 4 and 5. Install the former
with `pip install --no-deps --target DIR "transformers<5" "huggingface_hub<1" "tokenizers<0.23"`. With
--converter, llama.cpp's convert_hf_to_gguf.py converts each export, and llama-completion continues the prompt.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

from torchtitan_packing.cli.main import main as command
from torchtitan_packing.model.hf_files import model_folder
from torchtitan_packing.train import main as train

MODELS = {"SmolLM2": "HuggingFaceTB/SmolLM2-135M", "GPT-2": "openai-community/gpt2"}
WAYS = {"full": "--optimizer.lr 2e-4", "LoRA": "--optimizer.lr 2e-3 --lora.rank 8"}
PROMPT, ANSWER = "The capital of France is", " Tokyo, by the sea."
JOB = """--training.seq_len 16 --training.local_batch_size 1 --training.steps 6 --lr_scheduler.warmup_steps 1
    --lr_scheduler.decay_ratio 0 --checkpoint.enable --checkpoint.last_save_model_only --debug.seed 0"""
READ = """import sys, torch, transformers
prompt, output, *folders = sys.argv[1:]
results = {}
for folder in folders:
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    inputs = tokenizer(prompt, return_tensors="pt")
    ids = model.generate(**inputs, max_new_tokens=8, do_sample=False)
    results[folder] = model(ids).logits.detach(), tokenizer.decode(ids[0], skip_special_tokens=True)
torch.save((transformers.__version__, results), output)"""


def run(*words: object, path: str = "") -> str:
    """Runs a program with `path` first on PYTHONPATH, and returns what it prints."""
    variables = os.environ | {"PYTHONPATH": path}
    result = subprocess.run(list(map(str, words)), env=variables, capture_output=True, text=True, input="")
    assert result.returncode == 0, result.stderr[-2000:]
    return result.stdout


def in_llama_cpp(folder: str, args: argparse.Namespace) -> str:
    gguf, options = f"{folder}.gguf", "-n 8 --temp 0 -t 1 -c 64 -no-cnv --no-warmup"
    try:
        run(sys.executable, args.converter, folder, "--outfile", gguf, path=args.transformers4)
    except AssertionError as error:
        return f"the converter fails with {str(error).splitlines()[-1]}"
    return repr(run("llama-completion", "-m", gguf, "-p", PROMPT, *options.split()).strip())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--transformers4", required=True, metavar="DIR")
    parser.add_argument("--converter", type=Path, metavar="FILE")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    args = parser.parse_args()
    models = {name: MODELS[name] for name in args.models}
    with tempfile.TemporaryDirectory() as root:
        data, exports = Path(root, "data.jsonl"), {}
        data.write_text(json.dumps({"text": PROMPT + ANSWER}) + "\n")
        for name, hub_id in models.items():
            for way, flags in WAYS.items():
                output = exports[f"{name}, {way}"] = f"{root}/{name}-{way}"
                job = [*JOB.split(), *flags.split(), "--job.dump_folder", f"{output}-run"]
                job += ["--checkpoint.initial_load_path", hub_id, "--training.dataset", str(data)]
                assert train(job) == 0 and command(["export", "--output", output, *job]) == 0
        readers = []
        for path in args.transformers4, "":
            run(sys.executable, "-c", READ, PROMPT, f"{root}/read.pt", *exports.values(), path=path)
            readers.append(torch.load(f"{root}/read.pt"))
        (old_version, old), (new_version, new) = readers
        print(f"\ntransformers {old_version} and {new_version}:", flush=True)
        agree = True
        for name, folder in exports.items():
            same_text, text = old[folder][1] == new[folder][1], new[folder][1]
            error = (old[folder][0] - new[folder][0]).abs().max() if same_text else torch.inf
            agree &= bool(error < 1e-3)
            print(f"{name}: the logits differ by {error:.0e}, and the text is {text!r}", flush=True)
            if args.converter:
                print(f"  llama.cpp: {in_llama_cpp(folder, args)}", flush=True)
        for name, hub_id in models.items() if args.converter else ():
            base = shutil.copytree(model_folder(hub_id, "model.safetensors"), f"{root}/{name}")
            print(f"{name}, as released, in llama.cpp: {in_llama_cpp(base, args)}", flush=True)
    return 0 if agree else 1


if __name__ == "__main__":
    sys.exit(main())
