"""What `alexserve.evaluate` returns."""

from html import escape

from alexserve.console import printable
from alexserve.datasets.description import count
from alexserve.evaluation import terminal
from alexserve.evaluation.summary import Summary


class EvaluationResult(Summary):
    """Its attributes are the fields of `alexserve evaluate --json`, and printing it gives the command's table."""

    def __str__(self) -> str:
        return "\n".join(terminal.lines(self))

    def __repr__(self) -> str:
        scores = f"top-1 {self.top1:.1%} on {count(self.images, 'image')}"
        return printable(f"<EvaluationResult {self.model} {self.version}: {scores}>")

    def _repr_html_(self) -> str:
        # Jupyter typesets text between dollar signs, except inside <pre>.
        return f"<pre>{escape(str(self))}</pre>"
