"""The per-epoch metrics, saved as a CSV file and a plot."""

import csv
from collections.abc import Sequence
from io import BytesIO, StringIO
from typing import Final, NamedTuple

METRICS_FILE: Final = "metrics.csv"
CURVES_FILE: Final = "curves.svg"  # a PNG would be read as training data if --out is inside the data folder


class Epoch(NamedTuple):
    epoch: int
    rate: float
    training_loss: float
    training_top1: float
    """Like the loss, on the augmented crops and with dropout."""
    held_out_loss: float
    held_out_top1: float
    """On the centre crop."""
    seconds: float


def history_files(history: Sequence[Epoch]) -> dict[str, bytes]:
    csv.writer(table := StringIO()).writerows([Epoch._fields, *([f"{each:.6g}" for each in row] for row in history)])
    return {METRICS_FILE: table.getvalue().encode(), CURVES_FILE: _curves(history)}


def _curves(history: Sequence[Epoch]) -> bytes:
    from matplotlib.figure import Figure  # slow to import, and only the main process needs it

    figure = Figure((9, 3.4), layout="constrained")
    for axes, (title, measure) in zip(figure.subplots(1, 2), {"loss": "loss", "top-1": "top1"}.items(), strict=True):
        for name, part in {"training, augmented": "training", "held out": "held_out"}.items():
            values = [getattr(row, f"{part}_{measure}") for row in history]
            axes.plot([row.epoch for row in history], values, ".-", label=name)
        axes.set(title=title, xlabel="epoch")
        axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(file := BytesIO(), format="svg")
    return file.getvalue()
