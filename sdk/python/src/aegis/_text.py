"""Anyone's text, as a key, a header or a part of a URL.

The gateway normalises a key as a path and trims a header, and neither can hold a control
character. Percent-encoding does not help, since it is undone first. So what would be lost is marked
with a character that ordinary text lacks, and all other text is stored as other clients store it.
"""

import re
from urllib.parse import quote

MARK = "\N{SYMBOL FOR ESCAPE}"

_UNSENDABLE = re.compile(rf"[\x00-\x1f\x7f-\x9f{MARK}]")
_MARKED = re.compile(rf"{MARK}([0-9A-F]{{2}}|{MARK}|)")
# The end of an empty step, or of what the gateway takes for `.` or `..`.
_LOST_STEP = re.compile(r"(?<![^/])(?=/|\Z)|(?<![^/\\])\.\.?(?=[/\\;]|\Z)")


def stored_key(key: str) -> str:
    return _LOST_STEP.sub(rf"\g<0>{MARK}", _escape(key))


def stored_prefix(prefix: str) -> str:
    """What the stored form of every key with this prefix starts with."""
    return stored_key(prefix + "x")[:-1]


def given_key(stored: str) -> str:
    return _MARKED.sub(lambda it: chr(int(it[1], 16)) if len(it[1]) == 2 else it[1], stored)


def header_text(name: str) -> str:
    return re.sub(r"\A(?=\s)|(?<=\s)\Z", MARK, _escape(name))


def segment(name: str) -> str:
    """A name from the config, or an id, as one step of a path."""
    if name in ("", ".", "..") or "/" in name:
        raise ValueError(f"{name!r} is not a name")
    return quote(name, safe="")


def _escape(text: str) -> str:
    return _UNSENDABLE.sub(lambda it: MARK + (MARK if it[0] == MARK else f"{ord(it[0]):02X}"), text)
