"""The two clients, and what they offer beside memory."""

import inspect
import math
import ssl
import time
from collections.abc import AsyncIterator, Callable, Collection, Iterator, Mapping
from contextlib import asynccontextmanager, contextmanager
from typing import TYPE_CHECKING, Any, ParamSpec, Protocol, TypeVar

import httpx

from ._connection import Connection
from ._errors import ApprovalPending, Denied
from ._memory import Memory
from ._steps import Steps, adrive, drive, operation
from ._text import segment
from ._tool import govern
from ._transaction import Transaction
from ._values import dumps, restore

if TYPE_CHECKING:
    from typing_extensions import Self


class HttpClient(Protocol):
    """A client of httpx or of httpx2, sync or async."""

    @property
    def event_hooks(self) -> dict[str, list[Callable[..., Any]]]: ...

    def send(self, request: Any) -> Any: ...


P = ParamSpec("P")
T = TypeVar("T")
H = TypeVar("H", bound=HttpClient)


class Client(Memory):
    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        for name, it in inspect.getmembers(cls, lambda it: isinstance(it, operation)):
            setattr(cls, name, it.method(is_async=hasattr(cls, "aclose")))

    def __init__(
        self,
        url: str | None = None,
        token: str | None = None,
        *,
        timeout: float | None = 60,
        approval_timeout: float = 0,
        tls: ssl.SSLContext | None = None,
    ) -> None:
        """`url` and `token` default to `AEGIS_URL` and `AEGIS_TOKEN`.

        `timeout` must be longer than the gateway's `hold`. A call that still needs an approval
        after that waits for `approval_timeout` more seconds before it raises `ApprovalPending`.
        """
        is_async = isinstance(self, AsyncAegis)
        self._connection = Connection(url, token, timeout, approval_timeout, tls, is_async)

    def tool(
        self, upstream: str, name: str | None = None, *, exclude: Collection[str] = ()
    ) -> Callable[[Callable[P, T]], Callable[P, T]]:
        """Have each call of a function, sync or async, judged and recorded as a local tool.

        The parameters in `exclude` are not sent, and reach the function as they are.
        """
        if not isinstance(upstream, str):
            raise TypeError('name the upstream, as in `@client.tool("tools")`')
        return lambda function: govern(self._connection, function, upstream, name, exclude)

    def instrument(self, http_client: H) -> H:
        """Have another library's client send the token and the context to this gateway, only."""
        stamp = self._connection.stamp

        async def astamp(request: Any) -> None:
            stamp(request)

        is_async = inspect.iscoroutinefunction(http_client.send)
        http_client.event_hooks["request"].append(astamp if is_async else stamp)
        return http_client

    @operation
    def request(
        self,
        method: str,
        upstream: str,
        path: str,
        *,
        params: Mapping[str, Any] | None = None,
        json: Any = None,
        content: bytes | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> Steps[httpx.Response]:
        """Call an HTTP upstream. A refusal raises, and the upstream's own reply never does."""
        if ".." in path.partition("?")[0].lower().replace("%2e", ".").split("/"):
            raise ValueError("a path with `..` could lead to another upstream")
        # httpx would drop the fragment, or the path's own query, without a word.
        if "#" in path or ("?" in path and params is not None):
            raise ValueError("write a `#` as %23, and give a query in the path or in `params`")
        given, body = httpx.Headers(headers), content
        if json is not None:
            if content is not None:
                raise ValueError("give `json` or `content`, not both")
            given.setdefault("content-type", "application/json")
            body = dumps(json).encode()
        path = f"{segment(upstream)}/{path.lstrip('/')}"
        return self._connection.send(method, path, params=params, content=body, headers=given)

    @operation
    def wait_for_approval(self, approval_id: str, *, timeout: float = math.inf) -> Steps[None]:
        """Return once the call is approved, so that it can be made again.

        This raises `Denied` if it is denied, expired or used, and `ApprovalPending` at `timeout`.
        """
        approval = yield from self._connection.outcome(approval_id, time.monotonic() + timeout)
        status = approval["status"]
        if status == "approved":
            return
        reason = ": ".join(filter(None, [f"the approval is {status}", approval.get("comment")]))
        executed = "unknown" if status == "used" else "no"
        problem = {"reason": reason, "executed": executed, "approval_id": approval_id}
        if status == "pending":
            raise ApprovalPending(problem | {"code": "approval_needed"})
        raise Denied(problem | {"code": f"approval_{status}"})

    @operation
    def reveal(self, value: T) -> Steps[T]:
        """Open the handles in a value, as far as the `reveal` rules permit."""
        [opened] = yield from self._connection.json("POST", "v1/reveal", [value])
        result: T = restore(value, opened)
        return result

    @operation
    def labels(self) -> Steps[frozenset[str]]:
        """The labels that the session has gained."""
        return frozenset((yield from self._connection.json("GET", "v1/session"))["labels"])

    @operation
    def report_inbound(self, *labels: str, message: str | None = None) -> Steps[None]:
        """Give the session labels, for input that did not cross the gateway."""
        body = {"labels": labels, "message": message}
        yield from self._connection.json("POST", "v1/session/inbound", body)

    @operation
    def checkpoint(self) -> Steps[str]:
        """Store the session's scratch items, and give the id to `hydrate` them by."""
        return str(
            (yield from self._connection.json("POST", "v1/session/checkpoint"))["checkpoint"]
        )

    @operation
    def hydrate(self, checkpoint: str) -> Steps[None]:
        """Copy a checkpoint's scratch items and labels into the session."""
        yield from self._connection.json("POST", "v1/session/hydrate", {"checkpoint": checkpoint})

    @operation
    def end_session(self) -> Steps[None]:
        """Drop the session's scratch items. Its labels stay."""
        yield from self._connection.json("POST", "v1/session/end")


class Aegis(Client):
    """A client of one gateway. Threads can share it."""

    @contextmanager
    def tx(self) -> Iterator[Transaction]:
        """Queue this client's writes, and commit all or none of them when the block ends."""
        transaction = Transaction(self._connection)
        with transaction._gathering():
            yield transaction
        self._run(transaction._commit())

    def close(self) -> None:
        self._connection.http.close()

    def __enter__(self) -> "Self":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _run(self, steps: Steps[T]) -> T:
        return drive(steps, self._connection.do)


class AsyncAegis(Client):
    """The same for asyncio. The tasks of one event loop can share it."""

    @asynccontextmanager
    async def tx(self) -> AsyncIterator[Transaction]:
        """Queue this client's writes, and commit all or none of them when the block ends."""
        transaction = Transaction(self._connection)
        with transaction._gathering():
            yield transaction
        await self._run(transaction._commit())

    async def aclose(self) -> None:
        self._connection.http.close()
        if self._connection.async_http:
            await self._connection.async_http.aclose()

    async def __aenter__(self) -> "Self":
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    async def _run(self, steps: Steps[T]) -> T:
        return await adrive(steps, self._connection.ado)
