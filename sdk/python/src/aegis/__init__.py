"""The client of Aegis, a policy gateway for AI agents. The manual is docs/sdk.md."""

from ._client import Aegis, AsyncAegis
from ._context import context, context_from
from ._errors import (
    AegisError,
    ApprovalPending,
    Conflict,
    Denied,
    Limited,
    NotFound,
    ToolFailed,
    Unavailable,
    raise_for_refusal,
)
from ._items import Item, Provenance, View, Written
from ._transaction import Transaction

__all__ = [
    "Aegis",
    "AegisError",
    "ApprovalPending",
    "AsyncAegis",
    "Conflict",
    "Denied",
    "Item",
    "Limited",
    "NotFound",
    "Provenance",
    "ToolFailed",
    "Transaction",
    "Unavailable",
    "View",
    "Written",
    "context",
    "context_from",
    "raise_for_refusal",
]
