"""The five tiers of the native memory API."""

import base64
import math
import warnings
from collections.abc import Iterable, Mapping
from datetime import timedelta
from typing import Any
from urllib.parse import quote

from ._connection import Connection
from ._items import Item, View, Written, read_item
from ._steps import Steps, operation
from ._text import given_key, segment, stored_key, stored_prefix
from ._transaction import transaction_of

# Text is as in the config, such as "1h". A number is seconds.
Duration = timedelta | float | str

_ROUTES = {
    "put": ("PUT", "memory"),
    "append": ("POST", "memory"),
    "delete": ("DELETE", "memory"),
    "invalidate": ("POST", "invalidate"),
}


class Memory:
    _connection: Connection

    @operation
    def safe_write(
        self,
        namespace: str,
        key: str,
        value: Any,
        *,
        ttl: Duration | None = None,
        stale_after: Duration | None = None,
        vector: Iterable[float] | None = None,
        if_match: int | None = None,
    ) -> Steps[Written]:
        """Write an item. `if_match` is the version that must be there, and 0 means absent."""
        more = _given(ttl=_spell(ttl), stale_after=_spell(stale_after), vector=_floats(vector))
        return self._change("put", namespace, key, if_match, value=value, **more)

    @operation
    def safe_read(self, namespace: str, key: str, *, version: int | None = None) -> Steps[Item]:
        """Read an item, whose labels the session gains. An absent one raises `NotFound`."""
        path, query = _path("memory", namespace, key), _given(version=version)
        reply = yield from self._connection.native("GET", path, params=query)
        if "content-disposition" in reply.headers or "provenance" not in (fields := reply.json()):
            raise ValueError(f"{namespace} is a log or holds blobs; use `entries` or `get_blob`")
        return read_item(fields)

    @operation
    def delete(self, namespace: str, key: str, *, if_match: int | None = None) -> Steps[Written]:
        """Delete an item or a blob, or empty a log."""
        return self._change("delete", namespace, key, if_match)

    @operation
    def invalidate(
        self, namespace: str, key: str, *, if_match: int | None = None
    ) -> Steps[Written]:
        """Delete an item, so that later reads say that it no longer holds."""
        return self._change("invalidate", namespace, key, if_match)

    @operation
    def items(self, namespace: str, prefix: str = "") -> Steps[list[Item]]:
        """Read every item whose key has this prefix, in the order of their keys."""
        path = f"v1/memory/{segment(namespace)}"
        items = yield from self._pages(path, "after", prefix=stored_prefix(prefix))
        return sorted(items, key=lambda item: item.key)

    @operation
    def history(self, namespace: str, key: str) -> Steps[list[Item]]:
        """Read an item's versions, newest first."""
        return self._pages(_path("history", namespace, key), "before")

    @operation
    def read_ref(self, ref: str) -> Steps[Item]:
        """Read the version that a `ref` names."""
        return read_item((yield from self._connection.json("GET", _ref(ref))))

    @operation
    def revoke(self, ref: str) -> Steps[Written]:
        """Take a version back, so that nothing returns it again."""
        if transaction_of(self._connection):
            raise RuntimeError("`revoke` cannot be part of a transaction")
        return Written((yield from self._connection.json("DELETE", _ref(ref))))

    @operation
    def append(
        self,
        namespace: str,
        key: str,
        value: Any,
        *,
        ttl: Duration | None = None,
        if_match: int | None = None,
    ) -> Steps[Written]:
        """Add an entry to a log."""
        more = _given(ttl=_spell(ttl))
        return self._change("append", namespace, key, if_match, value=value, **more)

    @operation
    def entries(
        self, namespace: str, key: str, *, after: int = 0, tokens: int | None = None
    ) -> Steps[list[Item]]:
        """Read a log, oldest first. With `tokens`, only the newest entries that fit."""
        path = _path("memory", namespace, key)
        return self._pages(path, "after", **_given(after=after, tokens=tokens))

    @operation
    def search(
        self,
        namespace: str,
        query: str | Iterable[float],
        *,
        k: int | None = None,
        filter: Mapping[str, Any] | None = None,
    ) -> Steps[list[Item]]:
        """Find the items nearest to a vector, or to a text if the namespace has `embeddings`."""
        sought = {"text": query} if isinstance(query, str) else {"vector": _floats(query)}
        body = _given(k=k, filter=filter, **sought)
        reply = yield from self._connection.json("POST", f"v1/search/{segment(namespace)}", body)
        if reply.get("exhausted"):
            warnings.warn(f"the gateway cut a search of {namespace} short", stacklevel=1)
        return [read_item(fields) for fields in reply["items"]]

    @operation
    def put_blob(
        self, namespace: str, content: bytes, content_type: str = "application/octet-stream"
    ) -> Steps[Written]:
        """Store a file. Its `key` is the SHA-256 of what is stored."""
        if transaction := transaction_of(self._connection):
            inline = {"base64": base64.b64encode(content).decode(), "content_type": content_type}
            return transaction._add(op="put", namespace=namespace, **inline)
        path, headers = f"v1/memory/{segment(namespace)}", {"content-type": content_type}
        fields = yield from self._connection.json("POST", path, content=content, headers=headers)
        return Written(fields)

    @operation
    def get_blob(self, namespace: str, key: str) -> Steps[bytes]:
        """Read a file."""
        reply = yield from self._connection.native("GET", _path("memory", namespace, key))
        if "content-disposition" not in reply.headers:
            raise ValueError(f"{namespace} holds no blobs; use `safe_read` or `entries`")
        return reply.content

    @operation
    def view(self, name: str, /, *, tokens: int | None = None, **arguments: str) -> Steps[View]:
        """Read a view. `arguments` are what its keys name in braces."""
        query = _given(tokens=tokens) | {it: stored_key(text) for it, text in arguments.items()}
        reply = yield from self._connection.json("GET", f"v1/views/{segment(name)}", params=query)
        return View(
            state=reply["state"],
            items=[read_item(fields) for fields in reply["items"]],
            tokens=reply["tokens"],
            omitted=[given_key(key) for key in reply["omitted"]],
        )

    def _change(
        self, op: str, namespace: str, key: str, if_match: int | None, **body: Any
    ) -> Steps[Written]:
        if transaction := transaction_of(self._connection):
            body |= _given(if_match=if_match)
            return transaction._add(op=op, namespace=namespace, key=stored_key(key), **body)
        method, route = _ROUTES[op]
        headers = {}
        if if_match is not None:
            headers = {"if-match": f'"{if_match}"'} if if_match else {"if-none-match": "*"}
        path = _path(route, namespace, key)
        fields = yield from self._connection.json(method, path, body or None, headers=headers)
        return Written(fields)

    def _pages(self, path: str, cursor: str, **query: Any) -> Steps[list[Item]]:
        items: list[Item] = []
        while True:
            page = yield from self._connection.json("GET", path, params=query)
            items += map(read_item, page["items"])
            if page.get("next") is None:
                return items
            query[cursor] = page["next"]


def _path(route: str, namespace: str, key: str) -> str:
    return f"v1/{route}/{segment(namespace)}/{quote(stored_key(key))}"


def _ref(ref: str) -> str:
    return "v1/refs/" + "/".join(map(segment, ref.split("/")))


def _given(**fields: Any) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}


def _floats(vector: Iterable[float] | None) -> list[float] | None:
    return None if vector is None else [float(number) for number in vector]


def _spell(duration: Duration | None) -> str | None:
    if duration is None or isinstance(duration, str):
        return duration
    seconds = duration.total_seconds() if isinstance(duration, timedelta) else duration
    return f"{math.ceil(seconds * 1000)}ms"
