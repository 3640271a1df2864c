"""`inspect --plot`: the documents' lengths, the first packed rows, and one row's positions and mask."""

from pathlib import Path
from typing import Any

import numpy as np

from torchtitan_packing.cli.survey import Survey
from torchtitan_packing.errors import UserError, writing
from torchtitan_packing.segments import positions_from_seq_lens

_MASK_PIXELS = 512


def new_figure(path: Path) -> Any:
    """Checks `path` and makes an empty figure. Call it before reading the data, to fail early."""
    try:
        from matplotlib.figure import Figure
    except ImportError:
        raise UserError("--plot needs matplotlib: pip install matplotlib.") from None
    figure = Figure(figsize=(12, 8), layout="constrained")
    if path.suffix[1:].lower() not in figure.canvas.get_supported_filetypes() or not path.parent.is_dir():
        raise UserError(f"--plot is {path}; give a .png, .svg or .pdf file in a folder that exists.")
    return figure


def draw(figure: Any, found: Survey, path: Path) -> None:
    if not found.first_rows:
        raise UserError("There is no row to plot: the data has no document to train on.")
    seq_len = found.data.seq_len
    axes = figure.subplot_mosaic([["lengths", "positions"], ["rows", "mask"]], height_ratios=[1, 2.4])

    lengths = axes["lengths"]
    bins = np.geomspace(min(found.lengths), max(found.lengths) + 1, 48)
    lengths.hist(list(found.lengths), bins, weights=list(found.lengths.values()))
    lengths.axvline(seq_len, color="black", linestyle="--", label="seq_len")
    title = "Document lengths (a sample)" if found.sampled else "Document lengths"
    lengths.set(xscale="log", xlabel="tokens", title=title)
    lengths.legend()

    for number, row in enumerate(found.first_rows, 1):
        widths = np.array(row.lengths)
        colours = [f"C{i % 10}" for i in range(len(row))]
        axes["rows"].barh(number, widths, left=widths.cumsum() - widths, color=colours, edgecolor="white")
    axes["rows"].set(
        xlim=(0, seq_len), xlabel="token", ylabel="row", title="The first rows (padding is blank)"
    )
    axes["rows"].invert_yaxis()

    number = max(range(len(found.first_rows)), key=lambda i: min(len(found.first_rows[i]), 5))
    batch, _ = found.data.batch_tensors([found.first_rows[number]])
    in_segment = positions_from_seq_lens(batch["seq_lens"])
    axes["positions"].plot(batch.get("positions", in_segment)[0].numpy())
    axes["positions"].set(xlim=(0, seq_len), xlabel="token", title=f"Positions of row {number + 1}")

    tokens = np.linspace(0, seq_len - 1, min(seq_len, _MASK_PIXELS)).astype(int)
    starts = tokens - in_segment[0].numpy()[tokens]
    mask = (starts[:, None] <= tokens) & (tokens <= tokens[:, None])
    axes["mask"].imshow(mask, cmap="Blues", vmax=1.3, extent=(0, seq_len, seq_len, 0), aspect="auto")
    axes["mask"].set(xlabel="key", ylabel="query", title=f"Mask of row {number + 1}")
    with writing(path):
        figure.savefig(path, dpi=80)
