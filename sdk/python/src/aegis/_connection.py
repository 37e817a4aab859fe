"""One gateway: its address, the headers that it gets, and how a request reaches it."""

import asyncio
import os
import ssl
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from http.cookiejar import CookieJar, DefaultCookiePolicy
from typing import Any

import httpx

from ._context import Caller, current
from ._errors import AegisError, ApprovalPending, Unavailable, raise_for_refusal
from ._steps import Step, Steps
from ._text import header_text, segment
from ._values import dumps

_CREDENTIALS = {b"authorization", b"x-api-key", b"api-key"}
_NEVER_SENT = (httpx.ConnectError, httpx.ConnectTimeout, httpx.PoolTimeout)


class Framework:
    """What an agent framework adds to a client. This one adds nothing."""

    # Exceptions that steer the framework, and are no failure of a tool.
    signals: tuple[type[BaseException], ...] = ()

    def session(self) -> str | None:
        return None

    def pause(self, pending: ApprovalPending) -> bool:
        """Leave by a signal, or say whether the run has been told to look again."""
        return False


class Connection:
    def __init__(
        self,
        url: str | None,
        token: str | None,
        timeout: float | None,
        approval_timeout: float,
        tls: ssl.SSLContext | None,
        is_async: bool,
    ) -> None:
        address = url or os.environ.get("AEGIS_URL") or "http://127.0.0.1:7070"
        self.url = httpx.URL(address.rstrip("/") + "/")
        if self.url.scheme not in ("http", "https") or self.url.userinfo or self.url.query:
            raise ValueError("the gateway's URL is http(s)://HOST:PORT, with no password or query")
        self._token = (os.environ.get("AEGIS_TOKEN", "") if token is None else token).strip()
        # httpx would quote a header that it cannot send in its error.
        if not (self._token.isascii() and self._token.isprintable()):
            raise ValueError("the token is not one line of ASCII")
        self.approval_timeout, self.framework = approval_timeout, Framework()
        settings: dict[str, Any] = {
            "timeout": timeout,
            "verify": tls or httpx.create_ssl_context(),
            # A proxy from the environment would see the token.
            "trust_env": False,
            # All users and upstreams would share one jar.
            "cookies": CookieJar(DefaultCookiePolicy(allowed_domains=[])),
        }
        self.http = httpx.Client(**settings)
        self.async_http = httpx.AsyncClient(**settings) if is_async else None

    def caller(self) -> Caller:
        caller = current()
        if caller.session is None and (name := self.framework.session()):
            return replace(caller, session=header_text(name))
        return caller

    def stamp(self, request: Any) -> None:
        """Give a request to the gateway the headers that it lacks, and take them off any other.

        httpx copies headers and extensions to a redirect, so an extension says which are ours. It
        is `None` once the request has been elsewhere: no other server may aim the agent's token.
        """
        mark = f"aegis {self.url}"
        earlier = request.extensions.get(mark, ())
        headers = [pair for pair in request.headers.raw if pair[0].lower() not in (earlier or ())]
        added = None
        if earlier is not None and self._is_own(request.url):
            present = {name.lower() for name, _ in headers}
            if b"traceparent" in present:
                present.add(b"tracestate")
            wanted = self.caller().headers()
            if self._token and not present & _CREDENTIALS:
                wanted["authorization"] = f"Bearer {self._token}"
            pairs = ((name.encode(), value.encode()) for name, value in wanted.items())
            added = {name: value for name, value in pairs if name not in present}
            headers += added.items()
        request.headers = type(request.headers)(headers)
        request.extensions = {**request.extensions, mark: None if added is None else tuple(added)}

    def _is_own(self, url: Any) -> bool:
        own = self.url
        same_origin = (url.scheme, url.host, url.port) == (own.scheme, own.host, own.port)
        return same_origin and bool(url.raw_path.startswith(own.raw_path))

    def send(self, method: str, path: str, **parts: Any) -> Steps[httpx.Response]:
        """Send a call, and see it through its approval. Nothing else is ever sent again."""
        deadline = None
        while True:
            request = self.http.build_request(method, f"{self.url}{path}", **parts)
            self.stamp(request)
            response: httpx.Response = yield request
            try:
                raise_for_refusal(response)
                return response
            except ApprovalPending as error:
                pending = error
            deadline = deadline or time.monotonic() + self.approval_timeout
            while (yield from self.outcome(pending.approval_id, deadline))["status"] == "pending":
                if not self.framework.pause(pending):
                    raise pending
            # Unlike a retry, this cannot ask for a second approval of a call that has been made.
            method, path, parts = "POST", f"v1/approvals/{segment(pending.approval_id)}/resume", {}

    def outcome(self, approval_id: str, deadline: float) -> Steps[Any]:
        """The approval once it is decided, or as it is at the deadline."""
        pause = 0.05
        while True:
            approval = yield from self.json("GET", f"v1/approvals/{segment(approval_id)}")
            left = deadline - time.monotonic()
            if approval["status"] != "pending" or left <= 0:
                return approval
            yield min(pause, left)
            pause = min(pause * 2, 1.0)

    def native(self, method: str, path: str, **parts: Any) -> Steps[httpx.Response]:
        """Send a request that only the gateway itself answers."""
        response = yield from self.send(method, path, **parts)
        if response.status_code != 200 or "aegis-decision" not in response.headers:
            raise unexpected(response)
        return response

    def json(self, method: str, path: str, body: object = None, **parts: Any) -> Steps[Any]:
        if body is not None:
            headers = {"content-type": "application/json", **parts.get("headers", {})}
            parts |= {"content": dumps(body), "headers": headers}
        return (yield from self.native(method, path, **parts)).json()

    def do(self, step: Step) -> Any:
        if isinstance(step, httpx.Request):
            with _reaching(self.url):
                return self.http.send(step)
        return step() if callable(step) else time.sleep(step)

    async def ado(self, step: Step) -> Any:
        if not isinstance(step, httpx.Request):
            return await (step() if callable(step) else asyncio.sleep(step))
        if self.async_http is None:
            return await asyncio.to_thread(self.do, step)
        with _reaching(self.url):
            return await self.async_http.send(step)


def unexpected(response: httpx.Response) -> AegisError:
    status = response.status_code
    reason = f"the reply, with status {status}, is not one that the gateway gives here"
    kind = Unavailable if status >= 500 else AegisError
    return kind({"code": "unexpected_reply", "reason": reason, "status": status})


@contextmanager
def _reaching(url: httpx.URL) -> Iterator[None]:
    try:
        yield
    except httpx.RequestError as error:
        executed = "no" if isinstance(error, _NEVER_SENT) else "unknown"
        reason = f"the gateway at {url} did not answer: {error!r}"
        raise Unavailable({"code": "no_reply", "reason": reason, "executed": executed}) from error
