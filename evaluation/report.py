"""An evaluation as one HTML file that loads nothing else."""

import base64
from collections import Counter
from collections.abc import Sequence
from heapq import nlargest
from importlib.resources import files
from io import BytesIO
from itertools import accumulate
from pathlib import Path
from typing import Final, NamedTuple

from jinja2 import Environment, StrictUndefined
from PIL import Image

from alexserve.evaluation.scores import Summary, reliability
from alexserve.evaluation.survey import Survey, Verdict
from alexserve.model.decoding import Decoder
from alexserve.model.errors import InvalidRequest
from alexserve.model.storage import require_room
from alexserve.model.text import printable

_MOST_MATRIX_CLASSES: Final = 20
_MOST_MISTAKES: Final = 24
_CURVE_POINTS: Final = 100


class Confusion(NamedTuple):
    classes: list[int]
    rows: dict[int, list[int]]
    """For each true class that has pictures, a count for each of `classes`, and last for all the others."""


def write_report(path: Path, survey: Survey, summary: Summary) -> None:
    verdicts = survey.verdicts[summary.crops]
    mistakes = nlargest(_MOST_MISTAKES, (each for each in verdicts if not each.right), lambda each: each.confidence)
    environment = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True)
    environment.filters |= {"percent": "{:.1%}".format, "printable": printable, "thumbnail": _thumbnail}
    page = environment.from_string((files(__package__) / "report.html").read_text(encoding="utf-8")).render(
        summary=summary,
        labels=survey.model.manifest.labels,
        bins=reliability(verdicts),
        answered=accuracy_by_share_answered(verdicts),
        confusion=confusion(verdicts),
        mistakes=mistakes,
    )
    path.write_text(page, encoding="utf-8", errors="backslashreplace")


def require_report_path(path: Path) -> None:
    """A report may replace an earlier one, but not some other file named by mistake."""
    if path.suffix.lower() not in {".html", ".htm"}:
        raise InvalidRequest(f"--report must end in .html, and {path} does not")
    require_room(path.parent, [])
    path.parent.mkdir(parents=True, exist_ok=True)


def accuracy_by_share_answered(verdicts: Sequence[Verdict]) -> list[tuple[float, float]]:
    """If only the most confident pictures were answered."""
    right_so_far = list(accumulate(int(each.right) for each in sorted(verdicts, key=lambda each: -each.confidence)))
    counts = sorted({max(1, len(verdicts) * step // _CURVE_POINTS) for step in range(1, _CURVE_POINTS + 1)})
    return [(count / len(verdicts), right_so_far[count - 1] / count) for count in counts]


def confusion(verdicts: Sequence[Verdict]) -> Confusion:
    """With too many classes to read, it keeps those of the commonest mix-ups."""
    pairs = Counter((each.truth, each.guess) for each in verdicts)
    images = Counter(each.truth for each in verdicts)
    mixed_up = [index for pair, _ in pairs.most_common() if pair[0] != pair[1] for index in pair]
    classes = list(dict.fromkeys([*mixed_up, *images]))
    classes = sorted(classes) if len(classes) <= _MOST_MATRIX_CLASSES else classes[:_MOST_MATRIX_CLASSES]
    counts = {truth: [pairs[truth, guess] for guess in classes] for truth in classes if images[truth]}
    return Confusion(classes, {truth: [*row, images[truth] - sum(row)] for truth, row in counts.items()})


def _thumbnail(path: Path) -> str:
    Image.fromarray(Decoder().decode(path)).resize((176, 176)).save(file := BytesIO(), "JPEG", quality=80)
    return f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"
