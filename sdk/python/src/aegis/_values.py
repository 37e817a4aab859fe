"""Python values as JSON, and back again once the gateway has changed some of their text."""

import copy
import dataclasses
import json
import math
from collections.abc import Mapping
from datetime import date, time
from decimal import Decimal
from enum import Enum
from pathlib import PurePath
from typing import Any
from uuid import UUID

_LISTS = (list, tuple, set, frozenset)


def dumps(value: Any) -> str:
    """As `json.dumps`, for more types, and with a `Decimal` as the exact number that rules need."""
    if isinstance(value, Enum):
        return dumps(value.value)
    if isinstance(value, float | Decimal) and not math.isfinite(value):
        raise TypeError(f"{value} cannot be written as JSON")
    if value is None or isinstance(value, str | int | float):
        return json.dumps(value)
    if isinstance(value, Decimal):
        return str(value)
    if isinstance(value, date | time):
        return json.dumps(value.isoformat())
    if isinstance(value, UUID | PurePath):
        return json.dumps(str(value))
    if isinstance(value, _LISTS):
        return f"[{','.join(map(dumps, _elements(value)))}]"
    given = _members(value)
    members = {_name(key): it for key, it in given.items()}
    # Of `1` and `"1"` only one would come back, and a change to the other would be missed.
    if len(members) != len(given):
        raise TypeError("two keys of a mapping are the same in JSON")
    return "{" + ",".join(f"{json.dumps(name)}:{dumps(it)}" for name, it in members.items()) + "}"


def restore(original: Any, judged: Any) -> Any:
    """`judged` in the types of `original`. Whatever is unchanged is the very same object."""
    if json.loads(dumps(original)) == judged:
        return original
    if isinstance(original, _LISTS) and isinstance(judged, list) and len(original) == len(judged):
        elements = map(restore, _elements(original), judged)
        kind = next(kind for kind in _LISTS if isinstance(original, kind))
        return getattr(original, "_make", kind)(elements)
    if isinstance(original, PurePath) and isinstance(judged, str):
        return type(original)(judged)
    if not isinstance(judged, dict):
        return judged
    known = {_name(key): (key, it) for key, it in _members(original).items()}
    members = dict(
        (known[name][0], restore(known[name][1], it)) if name in known else (name, it)
        for name, it in judged.items()
    )
    # A copy would keep the old value of a field whose name was replaced.
    if isinstance(original, Mapping) or known.keys() != judged.keys():
        return members
    if hasattr(original, "model_copy"):
        return original.model_copy(update=members)
    changed = copy.copy(original)
    for name, it in members.items():
        object.__setattr__(changed, name, it)
    return changed


def _elements(value: Any) -> list[Any]:
    # An approval is tied to the order, which for a set differs from one process to the next.
    return sorted(value, key=dumps) if isinstance(value, set | frozenset) else list(value)


def _members(value: Any) -> Mapping[Any, Any]:
    if isinstance(value, Mapping):
        return value
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if hasattr(type(value), "model_fields"):
        return dict(value)
    raise TypeError(f"a value of the type {type(value).__name__} cannot be written as JSON")


def _name(key: Any) -> str:
    text = dumps(key)
    return str(json.loads(text)) if text.startswith('"') else text
