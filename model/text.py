"""Users' text, made safe to show."""

import re
from typing import Final

_CONTROLS: Final = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """With line breaks, terminal codes and the like spelled out, so that it cannot forge or hide a line."""
    return _CONTROLS.sub(lambda match: match[0].encode("unicode_escape").decode(), text)
