"""How results look at a prompt and in a notebook. Labels and file names are always escaped."""

from collections.abc import Iterable, Sequence
from html import escape

from pydantic import BaseModel

from alexserve.console import printable


class Displayed(BaseModel):
    filename: str | None

    def summary(self) -> list[str]:
        """A few short lines for a person to read, unescaped."""
        raise NotImplementedError

    def __repr__(self) -> str:
        name = f" {self.filename}" if self.filename else ""
        lines = "; ".join(" ".join(line.split()) for line in self.summary())
        return printable(f"<{type(self).__name__}{name}: {lines}>")

    __str__ = __repr__

    def _repr_html_(self) -> str:
        # The classes stop Jupyter from typesetting text between dollar signs.
        title = f"<b>{_text(self.filename or type(self).__name__)}</b>"
        return f'<div class="tex2jax_ignore mathjax_ignore">{title}{self._html()}</div>'

    def _html(self) -> str:
        return paragraphs(self.summary())


def paragraphs(lines: Iterable[str]) -> str:
    return "".join(f"<div>{_text(line)}</div>" for line in lines)


def bar_chart(rows: Iterable[tuple[str, float, str]]) -> str:
    """Each row has a name, a value from 0 to 1, and that value in words."""
    cells = (
        f'<td>{_text(name)}</td><td><meter value="{value:.3f}"></meter></td><td>{_text(words)}</td>'
        for name, value, words in rows
    )
    return f"<table>{''.join(f'<tr>{row}</tr>' for row in cells)}</table>"


def heat_grid(values: Sequence[Sequence[float]]) -> str:
    cells = "".join(f'<div style="background:rgba(220,60,30,{value:.2f})"></div>' for row in values for value in row)
    style = f"display:grid;grid-template-columns:repeat({len(values[0])},1fr);width:9em;height:9em;border:1px solid"
    return f'<div style="{style}">{cells}</div>'


def _text(text: str) -> str:
    return escape(printable(text))
