"""Writes that are gathered in a block, and committed as one."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from decimal import Decimal
from typing import Any

from ._connection import Connection
from ._items import Written
from ._steps import Steps
from ._text import stored_key
from ._values import dumps

_open: ContextVar[tuple["Transaction", ...]] = ContextVar("aegis.transactions", default=())


class Transaction:
    """What `tx()` gives. The client's writes in its block are queued here."""

    def __init__(self, connection: Connection) -> None:
        self._connection, self._caller = connection, connection.caller()
        self._queued: list[tuple[Any, Written]] = []
        self._is_open = True

    def check(self, namespace: str, key: str, *, if_match: int) -> None:
        """Commit only if the item is at this version then. 0 means absent."""
        self._add(op="check", namespace=namespace, key=stored_key(key), if_match=if_match)

    def _add(self, **operation: Any) -> Written:
        if not self._is_open:
            raise RuntimeError("this write belongs to a transaction that has ended")
        caller = self._connection.caller()
        if (caller.session, caller.user) != (self._caller.session, self._caller.user):
            raise RuntimeError("a transaction is in one session and for one user")
        # A copy, since the block may go on to change the value.
        self._queued.append(
            (json.loads(dumps(operation), parse_float=Decimal), written := Written())
        )
        return written

    @contextmanager
    def _gathering(self) -> Iterator[None]:
        if transaction_of(self._connection):
            raise RuntimeError("transactions do not nest")
        token = _open.set((*_open.get(), self))
        try:
            yield
        finally:
            self._is_open = False
            _open.reset(token)

    def _commit(self) -> Steps[None]:
        if self._queued:
            body = {"operations": [operation for operation, _ in self._queued]}
            reply = yield from self._connection.json("POST", "v1/transaction", body)
            for (_, written), result in zip(self._queued, reply["results"], strict=True):
                written._fields = result


def transaction_of(connection: Connection) -> Transaction | None:
    return next((it for it in _open.get() if it._connection is connection), None)
