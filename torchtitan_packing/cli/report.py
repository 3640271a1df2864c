"""`inspect`'s figures and rows, for a terminal."""

from collections.abc import Iterator
from itertools import cycle, groupby
from typing import Any

import numpy as np
from rich.console import RenderableType
from rich.text import Text

from torchtitan_packing.cli.terminal import console, table, text
from torchtitan_packing.data.order.open_data import OpenData
from torchtitan_packing.data.packing.rows import Piece, Row
from torchtitan_packing.segments import IGNORE_INDEX

_SAMPLES = {
    "stream": "A sample from the start of the data (see --max-tokens)",
    "global": "One epoch's documents, and a sample of its rows (see --max-tokens)",
}
_COLOURS = ("green", "cyan")


def summary(figures: dict[str, Any]) -> Iterator[RenderableType]:
    f = figures
    scope = _SAMPLES[f["order"]] if f["sampled"] else "One epoch"
    lengths = ", ".join(f"{name} {value:,}" for name, value in f["lengths"].items())
    overflow = f"{f['split']:,} split, {f['truncated']:,} truncated, {f['dropped']:,} dropped"
    cut_share = f["cut_targets"] / max(f["targets"], 1)
    lines = [
        ("documents", f"{f['documents']:,} (tokens in one: {lengths})"),
        *_token_lines(figures),
        ("rows", f"{f['rows']:,} of {f['seq_len']:,} tokens"),
        ("fill", f"{f['fill']:.3%}"),
        ("attention cost", f"{f['attention_cost']:.1%} of plain causal"),
        ("longer than a row", overflow),
        ("answers cut from their start", f"{f['cut_targets']:,} targets ({cut_share:.1%})"),
        ("tokens lost", f"{f['lost_tokens']:,}"),
        ("records skipped", f"{f['empty']:,} empty, filtered out or with no target, {f['broken']:,} broken"),
    ]
    if f["held_out"]:
        lines.append(("records held out", f"{f['held_out']:,}, for validation"))
    overview = table(scope, ["", ""], lines, numbers=False)
    overview.show_header = False
    yield overview
    yield table(
        f"Over {f['steps']:,} steps of {f['global_batch_size']:,} rows",
        ["source", "share", "documents read", "tokens an epoch", "epochs"],
        (
            [
                s["name"],
                f"{s['share']:.1%}",
                f"{s['documents']:,}",
                _known(s["epoch_tokens"], ","),
                _known(s["epochs"], ".3g"),
            ]
            for s in f["sources"]
        ),
    )
    if "stages" in f:
        header = ["steps", "rows", "seq_len", "source", "share", "epochs", "epochs so far"]
        yield table("Planned stages", header, (line for stage in f["stages"] for line in _stage_lines(stage)))
    if pairs := [s["name"] for s in f["sources"] if s["megatron"]]:
        yield text(
            f"Megatron pairs have no BOS, so a document's first token is no target: {', '.join(pairs)}."
        )
    if left_out := [(s["name"], ", ".join(s["unused"])) for s in f["sources"] if s["unused"]]:
        yield table("Not used", ["source", "columns and fields"], left_out, numbers=False)
    yield table(
        "Strategies, on the sample" if f["sampled"] else "Strategies",
        ["strategy", "rows", "fill", "cuts in documents", "attention cost"],
        (
            [
                f"{name} (in use)" if name == f["strategy"] else name,
                f"{s['rows']:,}",
                f"{s['fill']:.3%}",
                f"{s['cuts']:,}",
                f"{s['attention_cost']:.1%}",
            ]
            for name, s in f["strategies"].items()
        ),
    )


def _token_lines(f: dict[str, Any]) -> Iterator[tuple[str, str]]:
    separate = f["tokens"] + f["shared_tokens"]
    yield "targets", f"{f['targets']:,} of {separate:,} input tokens"
    if f["weight"] != f["targets"]:
        yield "loss weights", f"{f['weight']:,.6g} in all, {f['weight'] / f['targets']:.3g} a target"
    if f["shared_tokens"]:
        saved = f"{f['shared_tokens']:,} of {separate:,} tokens ({f['shared_tokens'] / separate:.1%})"
        yield "shared prefixes", f"{f['share_prefixes']} saves {saved}, and {f['tokens']:,} are computed"


def _stage_lines(stage: dict[str, Any]) -> Iterator[list[str]]:
    first = stage["start_step"]
    last = stage["start_step"] + stage["steps"] - 1
    shape = [f"{first:,}-{last:,}", f"{stage['global_batch_size']:,}", f"{stage['seq_len']:,}"]
    for s in stage["sources"]:
        epochs = [_known(s[key], ".3g") for key in ("epochs", "total_epochs")]
        yield [*shape, s["name"], f"{s['share']:.1%}", *epochs]
        shape = [""] * 3


def _known(figure: float | None, form: str) -> str:
    return "unknown" if figure is None else format(figure, form)


def decoded_rows(rows: list[Row], data: OpenData, characters: int) -> Iterator[RenderableType]:
    """Each piece under a line that names it. Users' lines are indented, so none can pass for such a line."""
    terminal = console()
    has_colour = terminal.color_system is not None and not terminal.no_color
    targets = "are coloured, and other tokens dim" if has_colour else "are inside ⟪…⟫"
    yield text(f"Targets {targets}. ⟦…⟧ is a special token, and not its string.", "italic")
    for number, row in enumerate(rows, 1):
        padding = data.seq_len - sum(row.lengths)
        out = Text().append(f"Row {number}: {len(row)} segments, {padding} tokens of padding", "bold")
        for piece, colour in zip(row, cycle(_COLOURS if has_colour else [""])):
            out.append_text(text(f"\n│ {_origin(piece, data)}", "yellow"))
            out.append("\n    ").append_text(_decoded(piece, data, colour, characters))
        yield out


def _origin(piece: Piece, data: OpenData) -> str:
    document, start, length = piece[:3]
    name = data.sources[piece.source].name
    where = piece.place + (f" (record {piece.record + 1})" if piece.line else "")
    where = where if piece.file.endswith(name) else f"{name}: {where}"
    facts = [where, f"tokens {start}-{start + length - 1} of {len(document.ids) - 1}"]
    if piece.shared:
        facts.append(f"the first {piece.shared} shared")
    weights = np.unique(piece.weights[piece.is_target])
    if (weights != 1).any():
        facts.append(
            f"weight {weights[0]:g}" if len(weights) == 1 else f"weights {weights[0]:g} to {weights[-1]:g}"
        )
    return ", ".join(facts).replace("\n", "\\n")


def _decoded(piece: Piece, data: OpenData, colour: str, characters: int) -> Text:
    """With no `colour`, brackets mark the targets."""
    document, start, length = piece[:3]
    ids, labels = (array[start : start + length + 1].tolist() for array in (document.ids, document.labels))
    out = Text()
    special = data.tokenizer.special_ids

    def kind(at: int) -> tuple[bool, bool]:
        """The first token is only an input, and the last only a label."""
        return at > 0 and labels[at] != IGNORE_INDEX, ids[at] in special

    before: list[int] = []
    was_target = False
    for (is_target, is_special), places in groupby(range(len(ids)), kind):
        run = [ids[at] for at in places]
        words = "".join(f"⟦{special[i]}⟧" for i in run) if is_special else _words(run, before, data)
        if not colour and is_target != was_target:
            out.append("⟪" if is_target else "⟫")
        out.append_text(text(words.replace("\n", "\n    "), colour if is_target else "dim"))
        before = run[-4:]
        was_target = is_target
    if was_target and not colour:
        out.append("⟫")
    if len(out) <= characters:
        return out
    half = characters // 2
    return out[:half] + Text(f" … {len(out) - 2 * half:,} characters … ", "italic") + out[len(out) - half :]


def _words(ids: list[int], before: list[int], data: OpenData) -> str:
    """Decoded after the tokens before them, since some tokenizers drop the space at the start of a text."""
    head, both, alone = (data.tokenizer.decode(part, False) for part in (before, before + ids, ids))
    words = both[len(head) :] if both.startswith(head) else alone
    return words.replace("⟦", "\\u27e6").replace("⟪", "\\u27ea").replace("⟫", "\\u27eb")
