"""The filters of a store's `search` and `list_namespaces`."""

import operator
from typing import Any

from langgraph.store.base import MatchCondition

_EQUALITY = {"$eq": operator.eq, "$ne": operator.ne}
_ORDER = {"$gt": operator.gt, "$gte": operator.ge, "$lt": operator.lt, "$lte": operator.le}


def fits(value: Any, wanted: Any) -> bool:
    if isinstance(wanted, dict):
        if any(name.startswith("$") for name in wanted):
            return all(_compare(value, name, it) for name, it in wanted.items())
        return isinstance(value, dict) and all(fits(value.get(k), it) for k, it in wanted.items())
    if isinstance(wanted, list | tuple):
        same_length = isinstance(value, list) and len(value) == len(wanted)
        return same_length and all(map(fits, value, wanted))
    return bool(value == wanted)


def _compare(value: Any, name: str, bound: Any) -> bool:
    if name in _EQUALITY:
        return bool(_EQUALITY[name](value, bound))
    if name not in _ORDER:
        raise ValueError(f"unsupported operator: {name}")
    number = float(bound)
    try:
        return bool(_ORDER[name](float(value), number))
    except (TypeError, ValueError):
        return False


def has_path(namespace: tuple[str, ...], condition: MatchCondition) -> bool:
    path = condition.path
    if len(path) > len(namespace):
        return False
    start = {"prefix": 0, "suffix": len(namespace) - len(path)}[condition.match_type]
    return all(it in ("*", label) for it, label in zip(path, namespace[start:], strict=False))
