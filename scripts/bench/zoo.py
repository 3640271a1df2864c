"""Does a packed document give its own logits? Tried on a tiny random model of every type in transformers.

Each type runs in a process of its own, with limits on time and memory. Its result, with any message, is kept in
--results, and it runs again only if it is named. The task `causal` compares three ways to pack, and --write puts
its table in docs/models.md, with a column from the task `trees`, which tries rows whose documents share prefixes.
`trainer` takes each type through our trainer, from stored weights to an export.
`compiled` compares its compiled steps with eager ones, in full and with LoRA, and lets only the first compile.
`masked` tries the encoders' collator, and `left` tries derive_positions_from_mask.
"""

import argparse
import gc
import json
import multiprocessing.connection
import resource
import sys
from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from tokenizers import Tokenizer, models
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from trained import as_compiled, as_trained
from transformers.models.auto import modeling_auto
from trl.trainer.sft_trainer import DataCollatorForLanguageModeling

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))  # for the helpers in tests/

from tests.support.tiny_models import BOS, EOS, PAD, tiny_model
from tests.support.trees import logits_of_documents
from torchtitan_packing import hf
from torchtitan_packing.errors import UserError
from torchtitan_packing.model.settings import LoRASettings
from torchtitan_packing.training.distributed.ranks import connect

PAGE = Path(__file__).resolve().parents[2] / "docs" / "models.md"
TABLE_HEADING = "## Every type\n"

# As in real models, windows and other thresholds lie inside the row, and beyond a short probe.
THRESHOLD, LAYOUTS = 144, [[31, 177, 4, 44], [153, 11, 66]]
# The first row has a branch beyond the window, a branch of that, and one from the trunk's first tokens.
TREES = {
    "seq_lens": torch.tensor([[9, 187, 21, 17, 22], [61, 130, 1, 40, 24]]),
    "shared_lens": torch.tensor([[0, 0, 160, 171, 5], [0, 61, 100, 0, 13]]),
}
WORDS = 200
TOLERANCE = 1e-3  # of any one token's logits, and of the gradient
CPU_SECONDS, BYTES = 240, 8 << 30
NO_BACKWARD = "reformer"  # in eval() mode


def random_documents() -> list[Tensor]:
    lengths = [length for layout in LAYOUTS for length in layout]
    return [torch.tensor([BOS, *torch.randint(5, WORDS, (length - 2,)).tolist(), EOS]) for length in lengths]


def packed_rows(documents: list[Tensor]) -> list[dict[str, Any]]:
    rows = torch.cat(documents).split([sum(layout) for layout in LAYOUTS])
    return [{"input_ids": ids.tolist(), "seq_lengths": layout} for ids, layout in zip(rows, LAYOUTS)]


def logits_alone(model: Any, documents: list[Tensor]) -> Tensor:
    logits = torch.cat([model(input_ids=ids[None], use_cache=False).logits[0] for ids in documents])
    if not logits.isfinite().all():
        raise ValueError("Its logits are not finite.")
    return logits


def logits_of(model: Any, batch: dict[str, Any], lengths: list[int]) -> Tensor:
    """Of the real tokens. `lengths` counts them in each row of a batch that is padded on the right."""
    logits = model(**{name: value for name, value in batch.items() if name != "labels"}).logits
    return torch.cat([row[:length] for row, length in zip(logits, lengths, strict=True)])


def close(found: Tensor, right: Tensor) -> bool:
    return bool(((found - right).norm(dim=-1) <= TOLERANCE * right.norm(dim=-1)).all())


def gradient(model: Any, logits: Tensor) -> Tensor:
    """Of a fixed random loss, for all weights in one vector."""
    model.zero_grad()
    logits.backward(torch.randn(logits.shape, generator=torch.Generator().manual_seed(0)))
    return torch.cat([(w.grad if w.grad is not None else 0 * w).flatten() for w in model.parameters()])


def verdict(is_right: Callable[[], bool], check: Callable[[], object] = lambda: None) -> str:
    try:
        check()
        return "right" if is_right() else "wrong"
    except UserError as refusal:
        return f"refused: {refusal}"
    except Exception as error:
        return f"crash: {type(error).__name__}: {str(error)[:200]}"


def causal(model: Any, documents: list[Tensor]) -> dict[str, str]:
    rows, widths = packed_rows(documents), [sum(layout) for layout in LAYOUTS]
    collator = hf.PackedCausalLMCollator(PAD)
    check = partial(hf.check_isolation, model, collator)
    with torch.no_grad():
        alone = logits_alone(model, documents)
        # SFTTrainer adds use_cache=False to what its collator gives.
        flat = DataCollatorForLanguageModeling(PAD, padding_free=True)(rows) | {"use_cache": False}
        trl = verdict(lambda: close(logits_of(model, flat, [sum(widths)]), alone))
        plain = verdict(lambda: close(logits_of(model, collator(rows), widths), alone), check)
    trains = model.config.model_type != NO_BACKWARD
    right = gradient(model, logits_alone(model, documents)) if trains else None
    handle = hf.isolate(model)

    def is_right() -> bool:
        logits = logits_of(model, collator(rows), widths)
        return close(logits, alone) and (right is None or close(gradient(model, logits), right))

    how = "whole" if handle.whole_model_per_segment else handle.beyond_plain_attention or ""
    return {"TRL": trl, "collator": plain, "isolate": verdict(is_right, check), "how": how}


def trees(model: Any, documents: list[Tensor]) -> dict[str, str]:
    """A model that says that it takes trees must be right, also in training. Any other must refuse them."""
    batch = {"input_ids": torch.randint(5, WORDS, (2, 256))} | TREES
    reason = hf.isolate(model).why_no_trees

    def is_right() -> bool:
        logits = model(**batch).logits.flatten(0, 1)
        alone = logits_of_documents(model, **batch)
        with torch.no_grad():
            model.train()(**batch)
        return close(logits, alone) and close(gradient(model, logits), gradient(model, alone))

    found = verdict(is_right)
    if outcome(found) == "refused":
        return {"trees": f"merge: {reason}" if reason else f"crash: only the call is {found}"}
    return {"trees": found}


@torch.no_grad()
def masked(model: Any, documents: list[Tensor]) -> dict[str, str]:
    words = Tokenizer(models.WordLevel({str(n): n for n in range(WORDS)}, "4"))
    roles = {"cls_token": str(BOS), "pad_token": str(PAD), "sep_token": str(EOS), "mask_token": "3"}
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, **roles)
    collator, alone = hf.PackedMLMCollator(tokenizer, model.config, "auto", 0), logits_alone(model, documents)
    lengths = list(map(len, documents) if collator.mode == "unpad" else map(sum, LAYOUTS))

    def is_right() -> bool:
        return close(logits_of(model, collator(packed_rows(documents)), lengths), alone)

    return {
        "unchecked": verdict(is_right),
        "checked": verdict(is_right, partial(hf.check_isolation, model, collator)),
    }


@torch.no_grad()
def left(model: Any, documents: list[Tensor]) -> dict[str, str]:
    ids, alone = pad_sequence(documents, True, PAD, "left"), logits_alone(model, documents)

    def is_right() -> bool:
        return close(model(input_ids=ids, attention_mask=(ids != PAD).long()).logits[ids != PAD], alone)

    return {
        "transformers": verdict(is_right),
        "derived": verdict(is_right, partial(hf.derive_positions_from_mask, model)),
    }


def trainer(model: Any, documents: list[Tensor]) -> dict[str, str]:
    if model.config.model_type == NO_BACKWARD:
        return {"unbuilt": "Its gradient cannot be compared."}
    with connect(torch.device("cpu"), 60):
        return {
            name: verdict(partial(as_trained, model, documents, getattr(torch, name)))
            for name in ("float32", "bfloat16")
        }


def compiled(model: Any, documents: list[Tensor]) -> dict[str, str]:
    with connect(torch.device("cpu"), 60):
        return {
            "full": verdict(partial(as_compiled, model, ac_mode="full")),
            "LoRA": verdict(
                partial(as_compiled, model, LoRASettings(rank=2), ac_mode="selective", ac_option="op")
            ),
        }


TASKS = {task.__name__: task for task in (causal, trees, trainer, compiled, masked, left)}


def run_type(task: str, model_type: str, file: Path) -> None:
    resource.setrlimit(resource.RLIMIT_CPU, (CPU_SECONDS, CPU_SECONDS))
    resource.setrlimit(resource.RLIMIT_DATA, (BYTES, BYTES))
    try:
        model = tiny_model(
            model_type, THRESHOLD, causal=task != "masked", whole=task in ("trainer", "compiled")
        )
        documents = random_documents()
        with torch.no_grad():
            logits_alone(model, [min(documents, key=len)])
    except Exception as error:
        result = {"unbuilt": f"{type(error).__name__}: {str(error)[:200]}"}
    else:
        result = TASKS[task](model, documents)
    file.write_text(json.dumps(result))


def run_types(task: str, files: list[Path], jobs: int) -> None:
    """Each file is named after its type."""
    gc.freeze()  # or each fork's collector would touch, and so copy, all that has been imported
    waiting, running = files[::-1], {}
    while waiting or running:
        while waiting and len(running) < jobs:
            file = waiting.pop()
            file.unlink(missing_ok=True)
            process = multiprocessing.get_context("fork").Process(
                target=run_type, args=(task, file.stem, file)
            )
            process.start()
            running[process.sentinel] = file
        for file in map(running.pop, multiprocessing.connection.wait(list(running))):  # type: ignore[arg-type]
            if not file.exists():
                file.write_text(json.dumps({"process": "crash: it ended with no result"}))
            result = json.loads(file.read_text())
            print(
                f"{file.stem}: {', '.join(f'{way} {outcome(text)}' for way, text in result.items() if text)}"
            )
    gc.unfreeze()  # Extension modules report frozen objects as leaks.


def outcome(text: str) -> str:
    return text.partition(":")[0]


def counts(results: dict[str, dict[str, str]]) -> dict[str, Counter]:
    """For each way of the task, how many types had each outcome."""
    found: dict[str, Counter] = {}
    for result in results.values():
        for way in result.keys() - {"how", "unbuilt"}:
            found.setdefault(way, Counter())[outcome(result[way])] += 1
    return dict(sorted(found.items()))


def write_page(results: dict[str, dict[str, str]], with_trees: dict[str, dict[str, str]]) -> None:
    ways = {"isolate": "`isolate`", "collator": "the collator alone", "TRL": "TRL"}
    outcomes, totals = ("right", "refused", "wrong", "crash"), counts(results)
    built = {name: result for name, result in results.items() if "unbuilt" not in result}
    lines = [f"| of {len(built)} types | {' | '.join(outcomes)} |", "|---" * 5 + "|"]
    lines += [
        f"| {label} | {' | '.join(str(totals[way][o]) for o in outcomes)} |" for way, label in ways.items()
    ]
    lines += [
        "",
        f"| type | {' | '.join(ways.values())} | trees | beyond plain attention |",
        "|---" * 6 + "|",
    ]
    for name, result in built.items():
        cells = [outcome(result[way]).replace("wrong", "**wrong**") for way in ways]
        cells.append(outcome(with_trees[name]["trees"]) if cells[0] == "right" else "")
        how = "the whole model runs once a segment" if result["how"] == "whole" else result["how"]
        lines.append(f"| `{name}` | {' | '.join(cells)} | {how if cells[0] == 'right' else ''} |")
    unbuilt = ", ".join(f"`{name}`" for name in results if name not in built)
    lines += ["", f"No tiny text model can be built of {unbuilt}, so these are untried."]
    head = PAGE.read_text().partition(TABLE_HEADING)[0]
    PAGE.write_text(f"{head}{TABLE_HEADING}\n" + "\n".join(lines) + "\n")


def results_of(task: str, types: list[str], args: argparse.Namespace) -> dict[str, dict[str, str]]:
    folder = args.results / transformers.__version__ / task
    folder.mkdir(parents=True, exist_ok=True)
    files = [folder / f"{name}.json" for name in types]
    run_types(task, [file for file in files if args.types or not file.exists()], args.jobs)
    return {file.stem: json.loads(file.read_text()) for file in files}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("types", nargs="*", help="run these, even if they have a result; by default, all")
    parser.add_argument("--task", choices=TASKS, default="causal")
    parser.add_argument("--results", type=Path, default=Path("outputs/zoo"))
    parser.add_argument("--jobs", type=int, default=2, help="how many types run at once")
    parser.add_argument("--write", action="store_true", help="rewrite the table in docs/models.md")
    args = parser.parse_args()
    names = (
        "MODEL_FOR_MASKED_LM_MAPPING_NAMES" if args.task == "masked" else "MODEL_FOR_CAUSAL_LM_MAPPING_NAMES"
    )
    if unknown := set(args.types) - set(getattr(modeling_auto, names)):
        parser.error(f"transformers has no such type for this task: {', '.join(sorted(unknown))}")
    if args.write and (args.types or args.task != "causal"):
        parser.error("--write takes all types of the task causal")
    torch.set_num_threads(1)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    causal(tiny_model("llama"), random_documents())  # so that the forks find every lazy import done

    types = args.types or list(getattr(modeling_auto, names))
    results = results_of(args.task, types, args)
    totals = counts(results)
    if args.write:
        with_trees = results_of("trees", types, args)
        totals |= counts(with_trees)
        write_page(results, with_trees)
    for way, count in totals.items():
        print(f"{way}: {', '.join(f'{n} {name}' for name, n in count.most_common())}")
    ours = totals.keys() - {"TRL", "transformers", "unchecked"}
    return int(any(totals[way]["wrong"] or totals[way]["crash"] for way in ours))


if __name__ == "__main__":
    raise SystemExit(main())
