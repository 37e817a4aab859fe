"""LangGraph's store, in one namespace of the native memory API."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from datetime import datetime, timedelta
from typing import Any
from urllib.parse import unquote

from langgraph.store.base import (
    BaseStore,
    GetOp,
    Item,
    ListNamespacesOp,
    Op,
    PutOp,
    Result,
    SearchItem,
    SearchOp,
)

from .._client import Aegis, AsyncAegis
from .._errors import NotFound
from .._items import Item as Stored
from .._memory import Memory
from .._steps import Steps, adrive, drive
from ._graph import attach
from ._matching import fits, has_path


class AegisStore(BaseStore):
    """A `BaseStore` whose every read and write is judged, labelled and recorded.

    It attaches `client`, so that the graph's tools are in the same session as its memory.
    `semantic` allows `search(query=...)`, and needs a vector namespace that has `embeddings`.
    """

    supports_ttl = True

    def __init__(
        self, client: Aegis | AsyncAegis, namespace: str, *, semantic: bool = False
    ) -> None:
        self._client, self._namespace, self._semantic = attach(client), namespace, semantic
        self.ttl_config = {"refresh_on_read": False}

    def batch(self, ops: Iterable[Op]) -> list[Result]:
        return drive(self._batch(list(ops)), self._client._connection.do)

    async def abatch(self, ops: Iterable[Op]) -> list[Result]:
        return await adrive(self._batch(list(ops)), self._client._connection.ado)

    def _batch(self, ops: Sequence[Op]) -> Steps[list[Result]]:
        """As in `InMemoryStore`, reads see none of the batch's writes, and the last write wins."""
        results: list[Result] = []
        writes: dict[str, PutOp] = {}
        for op in ops:
            if isinstance(op, GetOp):
                results.append((yield from self._get(op)))
            elif isinstance(op, SearchOp):
                results.append((yield from self._search(op)))
            elif isinstance(op, ListNamespacesOp):
                results.append((yield from self._list_namespaces(op)))
            elif isinstance(op, PutOp):
                if op.index or (op.index is not None and self._semantic):
                    raise NotImplementedError("`index` cannot choose what the gateway embeds")
                writes[_key(*op.namespace, op.key)] = op
                results.append(None)
            else:
                raise TypeError(f"unknown operation: {type(op).__name__}")
        for key, op in writes.items():
            yield from self._put(key, op)
        return results

    def _put(self, key: str, op: PutOp) -> Steps[None]:
        client, namespace = self._client, self._namespace
        if op.value is None:
            with suppress(NotFound):
                yield from Memory.delete.steps(client, namespace, key)
        else:
            ttl = None if op.ttl is None else timedelta(minutes=op.ttl)
            yield from Memory.safe_write.steps(client, namespace, key, dict(op.value), ttl=ttl)

    def _get(self, op: GetOp) -> Steps[Item | None]:
        key = _key(*op.namespace, op.key)
        try:
            stored = yield from Memory.safe_read.steps(self._client, self._namespace, key)
        except NotFound:
            return None
        return Item(**_fields(stored, op.refresh_ttl))

    def _search(self, op: SearchOp) -> Steps[list[SearchItem]]:
        if op.query:
            found = yield from self._nearest(op, op.query)
        else:
            found = [it for it in (yield from self._below(op.namespace_prefix)) if _admits(op, it)]
        page = found[op.offset : op.offset + op.limit]
        return [SearchItem(**_fields(it, op.refresh_ttl), score=it.score) for it in page]

    def _nearest(self, op: SearchOp, query: str) -> Steps[list[Stored]]:
        if not self._semantic:
            raise NotImplementedError("`query` needs `AegisStore(..., semantic=True)`")
        # The gateway's search knows no prefix, so it is widened until enough of it fits.
        wanted = k = max(op.offset + op.limit, 1)
        while True:
            near = yield from Memory.search.steps(self._client, self._namespace, query, k=k)
            found = [it for it in near if _admits(op, it)]
            if len(found) >= wanted or len(near) < k:
                return found
            k *= 4

    def _list_namespaces(self, op: ListNamespacesOp) -> Steps[list[tuple[str, ...]]]:
        conditions = op.match_conditions or ()
        # Every item that is read marks the session, so no more are read than need be.
        prefix = next((it.path for it in conditions if it.match_type == "prefix"), ())
        items = yield from self._below(prefix[: (*prefix, "*").index("*")])
        found = {
            namespace[: op.max_depth]
            for namespace in map(_namespace, items)
            if namespace and all(has_path(namespace, it) for it in conditions)
        }
        return sorted(found)[op.offset : op.offset + op.limit]

    def _below(self, prefix: Sequence[str]) -> Steps[list[Stored]]:
        """Namespace by namespace, each in the order of writing."""
        items = yield from Memory.items.steps(self._client, self._namespace, _key(*prefix, ""))
        items.sort(key=lambda it: it.provenance.written_at)
        began: dict[tuple[str, ...], datetime] = {}
        for item in items:
            began.setdefault(_namespace(item), item.provenance.written_at)
        return sorted(items, key=lambda it: began[_namespace(it)])


def _key(*steps: str) -> str:
    return "/".join(step.replace("%", "%25").replace("/", "%2F") for step in steps)


def _namespace(stored: Stored) -> tuple[str, ...]:
    return tuple(map(unquote, stored.key.split("/")[:-1]))


def _admits(op: SearchOp, stored: Stored) -> bool:
    # Another client may have written what is no item of a store.
    return (
        stored.key.startswith(_key(*op.namespace_prefix, ""))
        and bool(_namespace(stored))
        and isinstance(stored.value, dict)
        and all(fits(stored.value.get(name), it) for name, it in (op.filter or {}).items())
    )


def _fields(stored: Stored, refresh_ttl: bool) -> dict[str, Any]:
    if refresh_ttl and stored.expires_at:
        raise NotImplementedError("a read cannot refresh a TTL; pass `refresh_ttl=False`")
    return {
        "namespace": _namespace(stored),
        "key": unquote(stored.key.rpartition("/")[2]),
        "value": stored.value,
        "created_at": stored.provenance.written_at,
        "updated_at": stored.provenance.written_at,
    }
