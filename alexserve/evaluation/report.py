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

from alexserve.console import printable
from alexserve.errors import InvalidRequest
from alexserve.evaluation import wording
from alexserve.evaluation.evaluator import Evaluation, SampleResult
from alexserve.evaluation.scores import reliability
from alexserve.evaluation.summary import Summary
from alexserve.images.decoding import Decoder
from alexserve.storage import require_room

_WORST_IN_MATRIX: Final = 20
_ANSWERS_IN_MATRIX: Final = 5
_MAX_MIX_UPS: Final = 10
_MAX_MISTAKES: Final = 24
_CURVE_POINTS: Final = 100


class Confusion(NamedTuple):
    rows: dict[int, list[int]]
    """For each class shown, how often it was predicted as each class shown, and finally as any other."""
    mix_ups: list[tuple[int, int, int]]
    """The most common confusions over all classes, as (true class, predicted class, count)."""


def write_report(path: Path, evaluation: Evaluation, summary: Summary) -> None:
    samples = evaluation.samples[summary.crops]
    environment = Environment(
        autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True, finalize=_printable_text
    )
    environment.filters |= {"percent": wording.percent, "label": evaluation.model.labels.__getitem__}
    paths = {evaluation.data.contents.shown(each.path): each.path for each in samples}
    page = environment.from_string((files(__package__) / "report.html").read_text(encoding="utf-8")).render(
        summary=summary,
        wording=wording,
        bins=reliability(samples),
        answered=accuracy_by_share_answered(samples),
        confusion=confusion(samples, [each.index for each in summary.classes]),
        thumbnail=lambda mistake: _thumbnail(paths[mistake.path]),
        max_mistakes=_MAX_MISTAKES,
    )
    path.write_text(page, encoding="utf-8")


def require_report_path(path: Path) -> None:
    """A report may replace an earlier one, but not some other file named by mistake."""
    if path.suffix.lower() not in {".html", ".htm"}:
        raise InvalidRequest(f"--report must end in .html, and {path} does not")
    require_room(path.parent, [])
    path.parent.mkdir(parents=True, exist_ok=True)


def accuracy_by_share_answered(samples: Sequence[SampleResult]) -> list[tuple[float, float]]:
    """The (fraction answered, accuracy) curve when only the most confident images are answered."""
    correct = list(accumulate(int(each.right) for each in sorted(samples, key=lambda each: -each.confidence)))
    counts = sorted({max(1, len(samples) * step // _CURVE_POINTS) for step in range(1, _CURVE_POINTS + 1)})
    return [(count / len(samples), correct[count - 1] / count) for count in counts]


def confusion(samples: Sequence[SampleResult], worst_first: Sequence[int]) -> Confusion:
    """The matrix has the worst classes, and the few others that they are most often confused with."""
    pairs = Counter((each.truth, each.predicted) for each in samples)
    images = Counter(each.truth for each in samples)
    worst = worst_first[:_WORST_IN_MATRIX] if len(worst_first) > _WORST_IN_MATRIX else sorted(worst_first)
    answers = Counter(each.predicted for each in samples if each.truth in worst and each.predicted not in worst)
    classes = [*worst, *(index for index, _ in answers.most_common(_ANSWERS_IN_MATRIX))]
    counts = {truth: [pairs[truth, predicted] for predicted in classes] for truth in classes}
    mix_ups = [(truth, predicted, count) for (truth, predicted), count in pairs.most_common() if truth != predicted]
    return Confusion({truth: [*row, images[truth] - sum(row)] for truth, row in counts.items()}, mix_ups[:_MAX_MIX_UPS])


def _printable_text(value: object) -> object:
    """Escape plain strings only. Jinja's Markup, a subclass of str, must keep its line breaks."""
    return printable(value) if type(value) is str else value


def _thumbnail(path: Path) -> str:
    Image.fromarray(Decoder().decode(path).pixels).resize((176, 176)).save(file := BytesIO(), "JPEG", quality=80)
    return f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"
