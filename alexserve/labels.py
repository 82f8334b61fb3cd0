"""Reading a file of class labels, in the forms that training scripts and model zoos write."""

import ast
import json
import logging
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Final, NamedTuple

from alexserve.errors import InvalidRequest

log = logging.getLogger(__name__)

_NUMBERED: Final = re.compile(r"(\d{1,9})(?:\s*[:,;=]\s*|\s+-\s+|[.)]?\s+)(\S.*)")
_NUMBER_LAST: Final = re.compile(r"(.*\S) *[:,;=\t] *(\d{1,9})")
_QUOTED: Final = re.compile(r"""\A(["'])(.+)\1,?\Z""")  # a CSV's cell, or a line from a list in a script
_HEADER: Final = re.compile(
    r"(class[ _]?)?(id|index|idx|)[,;\t] ?(class|label|name|(class|label)[ _]?name)", re.IGNORECASE
)
_SYNSET: Final = re.compile(r"(n\d{8})[\s,:]+(?:\d+ )?([^,]+).*")  # synonyms follow the first comma
_MIN_DISTINCT_SHARE: Final = 0.9  # ImageNet has two cranes


class Labels(NamedTuple):
    names: tuple[str, ...]
    wordnet_ids: tuple[str, ...] = ()


def read_labels(file: Path, outputs: int) -> Labels:
    """Read the labels of a network with this many outputs, in the order of those outputs."""
    try:
        text = file.read_text(encoding="utf-8-sig").strip()
        names = _from_json(text) if text[:1] + text[-1:] in ("[]", "{}") else None
        names = _from_lines(text, file) if names is None else names
    except UnicodeDecodeError as error:
        raise InvalidRequest(f"{file} is not UTF-8 text: save it as UTF-8") from error
    except ValueError as error:
        raise InvalidRequest(f"cannot read the labels in {file}: {error}") from error
    if len(names) != outputs:
        raise InvalidRequest(f"{file} has {len(names)} labels, but the model has {outputs} outputs")
    synsets = [match for name in names if (match := _SYNSET.fullmatch(name))]
    if len(synsets) < len(names):
        return Labels(tuple(names))
    return Labels(tuple(match[2].strip() for match in synsets), tuple(match[1] for match in synsets))


def _from_lines(text: str, file: Path) -> list[str]:
    lines = [line for each in text.splitlines() if (line := each.strip())]
    if lines and re.match(r"""\{\s*($|["'\d])|\[\s*($|["'\[])""", lines[0]):
        raise ValueError("it starts like JSON, but is not valid JSON")
    if lines and _HEADER.fullmatch(lines[0]):
        del lines[0]
    numbered = [(int(match[1]), match[2]) for line in lines if (match := _NUMBERED.fullmatch(line))]
    if len(numbered) < len(lines):
        numbered = [(int(match[2]), match[1]) for line in lines if (match := _NUMBER_LAST.fullmatch(line))]
    # In "1 star", "2 stars", "3 stars", the numbers are part of the labels.
    if len({name for _, name in numbered}) > _MIN_DISTINCT_SHARE * len(lines) and len(numbered) == len(lines):
        with suppress(ValueError):
            lines = _in_index_order(numbered)
            log.info("Reading the numbers in %s as class indices. To keep them in the labels, use a JSON list.", file)
    return [_QUOTED.sub(r"\2", line) for line in lines]


def _from_json(text: str) -> list[str] | None:
    """None if it is neither JSON nor a printed Python list or dict."""
    for parse in (json.loads, ast.literal_eval):
        with suppress(SyntaxError, TypeError, ValueError, RecursionError):
            content = parse(text)
            break
    else:
        return None
    if isinstance(content, list):
        return list(map(_name, content))
    if not isinstance(content, dict):
        return None
    if isinstance(nested := content.get("id2label"), dict):  # Hugging Face's config.json
        content = nested
    if all(isinstance(index, int) for index in content.values()):  # ImageFolder's class_to_idx
        return _in_index_order((index, _name(name)) for name, index in content.items())
    if all(str(index).isdecimal() for index in content):
        return _in_index_order((int(index), _name(name)) for index, name in content.items())
    if all(str(index).isdecimal() for index in content.values()):  # Hugging Face's label2id
        return _in_index_order((int(index), _name(name)) for name, index in content.items())
    raise ValueError("a JSON object must map class indices to labels, or labels to indices")


def _name(entry: object) -> str:
    match entry:
        case [str(identifier), str(name)] if name.strip():  # TorchServe's
            return line if _SYNSET.fullmatch(line := f"{identifier} {name}") else name
        case str() | int() if str(entry).strip():
            return str(entry)
    raise ValueError(f"{entry!r:.60} is not a label")


def _in_index_order(entries: Iterable[tuple[int, str]]) -> list[str]:
    ordered = sorted(entries)
    indices = [index for index, _ in ordered]
    if indices not in (list(range(len(ordered))), list(range(1, len(ordered) + 1))):
        raise ValueError("its class indices must count up from 0 or 1, with no gaps or repeats")
    return [name for _, name in ordered]
