"""Whom the running code acts for: the session, the end user and the trace."""

import re
import sys
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from urllib.parse import unquote

from ._text import header_text

_TRACEPARENT = re.compile(
    r"(?!ff)[0-9a-f]{2}-(?!0{32})[0-9a-f]{32}-(?!0{16})[0-9a-f]{16}-[0-9a-f]{2}"
)


@dataclass(frozen=True)
class Trace:
    parent: str
    state: str = ""


@dataclass(frozen=True)
class Caller:
    """The names are as their headers have them."""

    session: str | None = None
    user: str | None = None
    trace: Trace | None = None
    # OpenTelemetry's span when `trace` was given. Only a later one takes its place.
    outer_span: Trace | None = None

    def headers(self) -> dict[str, str]:
        headers = {"aegis-session": self.session, "aegis-user": self.user}
        span = _current_span()
        if trace := span if span and span != self.outer_span else self.trace:
            headers |= {"traceparent": trace.parent, "tracestate": trace.state}
        return {name: value for name, value in headers.items() if value}


_caller: ContextVar[Caller | None] = ContextVar("aegis.caller", default=None)


def current() -> Caller:
    return _caller.get() or Caller()


@contextmanager
def context(
    *, session: str | None = None, user: str | None = None, traceparent: str | None = None
) -> Iterator[None]:
    """Make the calls in this block in a session, for an end user, or below a span.

    What is left out stays as it is. An asyncio task inherits the block's context. A thread does
    only through `contextvars.copy_context().run` or `asyncio.to_thread`.
    """
    if "" in (session, user):
        raise ValueError("the name of a session or of a user cannot be empty")
    caller = current()
    if session is not None:
        caller = replace(caller, session=header_text(session))
    if user is not None:
        caller = replace(caller, user=header_text(user))
    if traceparent is not None:
        if not _TRACEPARENT.fullmatch(traceparent):
            raise ValueError(f"{traceparent!r} is not a W3C traceparent")
        caller = replace(caller, trace=Trace(traceparent), outer_span=_current_span())
    with _acting_as(caller):
        yield


def context_from(headers: Mapping[str, str]) -> AbstractContextManager[None]:
    """Serve a request that came through the gateway, in the session that it was given.

    The gateway has bound the caller's chain, labels and end user to that session.
    """
    given = {name.lower(): value.strip() for name, value in headers.items()}
    baggage = re.search(r"(?:^|,)\s*aegis\.session\s*=([^,;]*)", given.get("baggage", ""))
    session = given.get("aegis-session") or (unquote(baggage[1]).strip() if baggage else "")
    caller = Caller(session=header_text(session) or None)
    if _TRACEPARENT.fullmatch(parent := given.get("traceparent", "")):
        trace = Trace(parent, given.get("tracestate", ""))
        caller = replace(caller, trace=trace, outer_span=_current_span())
    return _acting_as(caller)


@contextmanager
def _acting_as(caller: Caller) -> Iterator[None]:
    token = _caller.set(caller)
    try:
        yield
    finally:
        _caller.reset(token)


def _current_span() -> Trace | None:
    # A program that has not imported OpenTelemetry has no span.
    tracing = sys.modules.get("opentelemetry.trace")
    if tracing is None or not (span := tracing.get_current_span().get_span_context()).is_valid:
        return None
    parent = f"00-{span.trace_id:032x}-{span.span_id:016x}-{span.trace_flags:02x}"
    return Trace(parent, span.trace_state.to_header())
