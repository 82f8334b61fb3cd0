"""The layout of images that are sorted for review: a folder for each label, and one for the unsure."""

import hashlib
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable
from typing import Final, Protocol
from urllib.parse import unquote

UNSURE: Final = "_unsure"
"""The folder for the unsure and the unfamiliar. It is not a class."""
MIN_PROBABILITY: Final = 0.8

_MAX_NAME_BYTES: Final = 255
_UNSAFE: Final = re.compile(
    r"""
      [<>:"/\\|?*\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]
    | %(?=[0-9a-f]{2})  # would read as an escape
    | \A[. ] | [. ]\Z   # hidden, or dropped by Windows
    | \A(?=_unsure\Z | (con|prn|aux|nul|conin\$|conout\$|(com|lpt)[0-9¹²³])[ ]*(\.|\Z)).  # reserved
    """,
    re.VERBOSE | re.IGNORECASE,
)
_UNSAFE_OR_FOLDED: Final = re.compile(f"(?-i:[^ -@\\[-~]) | {_UNSAFE.pattern}", _UNSAFE.flags)
"""Also capitals and all but ASCII."""


class _Answer(Protocol):
    @property
    def probability(self) -> float: ...
    @property
    def unfamiliar(self) -> bool | None: ...


def is_unsure(result: _Answer, min_probability: float = MIN_PROBABILITY) -> bool:
    """Whether a `Result` needs a person's eye: the image is unfamiliar, or its top label is not likely enough."""
    return bool(result.unfamiliar) or result.probability < min_probability


def folder_name(label: str, labels: Iterable[str] = ()) -> str:
    """A name that is safe on Linux, macOS and Windows. What is not safe is percent-encoded, so `a/b` gives `a%2Fb`.

    Pass all the model's `labels` to keep apart those that macOS and Windows take for one name, such as ImageNet's
    `Cardigan` and `cardigan`.
    """
    key = folded(label)
    has_twin = any(other != label and folded(other) == key for other in labels)
    name = _escaped(label, _UNSAFE_OR_FOLDED if has_twin else _UNSAFE)
    if 0 < len(name.encode()) <= _MAX_NAME_BYTES:
        return name
    return f"{name[:50]}%7E{hashlib.sha256(name.encode()).hexdigest()[:16]}"  # no other name has an escaped ~


def folder_names(labels: Iterable[str]) -> dict[str, str]:
    """The `folder_name` of each of a model's labels, without comparing every pair."""
    twins = defaultdict(list)
    for label in labels:
        twins[folded(label)].append(label)
    return {label: folder_name(label, group) for group in twins.values() for label in group}


def label_of(name: str) -> str:
    """The inverse of `folder_name`. A name that it did not write, or had to cut short, is returned as it is."""
    try:
        label = unquote(name, errors="surrogatepass")
    except UnicodeDecodeError:
        return name
    return label if name in (_escaped(label, _UNSAFE), _escaped(label, _UNSAFE_OR_FOLDED)) else name


def folded(name: str) -> str:
    """Equal for names that a file system may not tell apart, by their case or their Unicode form."""
    return unicodedata.normalize("NFD", name).upper().casefold()


def _escaped(label: str, unsafe: re.Pattern[str]) -> str:
    return unsafe.sub(lambda match: "%" + match[0].encode(errors="surrogatepass").hex("%").upper(), label)
