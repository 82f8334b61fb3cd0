"""An evaluation as one HTML file that loads nothing else."""

import base64
from collections import Counter
from collections.abc import Sequence
from importlib.resources import files
from io import BytesIO
from itertools import accumulate
from pathlib import Path
from typing import Final, NamedTuple

from jinja2 import Environment, StrictUndefined
from PIL import Image

from alexserve.evaluation import wording
from alexserve.evaluation.scores import reliability, worst_mistakes_first
from alexserve.evaluation.summary import Summary
from alexserve.evaluation.survey import Survey, Verdict
from alexserve.model.decoding import Decoder
from alexserve.model.errors import InvalidRequest
from alexserve.model.storage import require_room
from alexserve.model.text import printable

_WORST_IN_MATRIX: Final = 20
_ANSWERS_IN_MATRIX: Final = 5
_MOST_MIX_UPS: Final = 10
_MOST_MISTAKES: Final = 24
_CURVE_POINTS: Final = 100


class Confusion(NamedTuple):
    rows: dict[int, list[int]]
    """For each class shown, how often it was taken for each of them in turn, and last for any other."""
    mix_ups: list[tuple[int, int, int]]
    """The commonest over all classes: the truth, the answer and the count."""


def write_report(path: Path, survey: Survey, summary: Summary) -> None:
    verdicts = survey.verdicts[summary.crops]
    environment = Environment(
        autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True, finalize=_printable_text
    )
    environment.filters |= {"percent": wording.percent, "label": survey.model.manifest.labels.__getitem__}
    thumbnails = [_thumbnail(each.path) for each in worst_mistakes_first(verdicts)[:_MOST_MISTAKES]]
    page = environment.from_string((files(__package__) / "report.html").read_text(encoding="utf-8")).render(
        summary=summary,
        wording=wording,
        bins=reliability(verdicts),
        answered=accuracy_by_share_answered(verdicts),
        confusion=confusion(verdicts, [each.index for each in summary.classes]),
        mistakes=list(zip(summary.mistakes, thumbnails, strict=False)),
    )
    path.write_text(page, encoding="utf-8")


def require_report_path(path: Path) -> None:
    """A report may replace an earlier one, but not some other file named by mistake."""
    if path.suffix.lower() not in {".html", ".htm"}:
        raise InvalidRequest(f"--report must end in .html, and {path} does not")
    require_room(path.parent, [])
    path.parent.mkdir(parents=True, exist_ok=True)


def accuracy_by_share_answered(verdicts: Sequence[Verdict]) -> list[tuple[float, float]]:
    """If only the most confident images were answered."""
    right_so_far = list(accumulate(int(each.right) for each in sorted(verdicts, key=lambda each: -each.confidence)))
    counts = sorted({max(1, len(verdicts) * step // _CURVE_POINTS) for step in range(1, _CURVE_POINTS + 1)})
    return [(count / len(verdicts), right_so_far[count - 1] / count) for count in counts]


def confusion(verdicts: Sequence[Verdict], worst_first: Sequence[int]) -> Confusion:
    """The matrix has the worst classes, and the few others that they are most often taken for."""
    pairs = Counter((each.truth, each.guess) for each in verdicts)
    images = Counter(each.truth for each in verdicts)
    worst = worst_first[:_WORST_IN_MATRIX] if len(worst_first) > _WORST_IN_MATRIX else sorted(worst_first)
    answers = Counter(each.guess for each in verdicts if each.truth in worst and each.guess not in worst)
    classes = [*worst, *(index for index, _ in answers.most_common(_ANSWERS_IN_MATRIX))]
    counts = {truth: [pairs[truth, guess] for guess in classes] for truth in classes}
    mix_ups = [(truth, guess, count) for (truth, guess), count in pairs.most_common() if truth != guess]
    return Confusion(
        {truth: [*row, images[truth] - sum(row)] for truth, row in counts.items()}, mix_ups[:_MOST_MIX_UPS]
    )


def _printable_text(value: object) -> object:
    """Markup is a subclass of str, and keeps its line breaks."""
    return printable(value) if type(value) is str else value


def _thumbnail(path: Path) -> str:
    Image.fromarray(Decoder().decode(path)).resize((176, 176)).save(file := BytesIO(), "JPEG", quality=80)
    return f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"
