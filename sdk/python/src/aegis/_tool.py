"""A function in the agent's own process as a tool: ask, run it, and report what came of it."""

import inspect
import json
from collections.abc import Callable, Collection
from contextlib import suppress
from functools import partial, wraps
from typing import Any

import httpx

from ._connection import Connection, unexpected
from ._errors import AegisError, ToolFailed
from ._steps import Steps, adrive, drive
from ._text import segment
from ._values import dumps, restore

_JSON = {"content-type": "application/json"}
# So that the report of a failure is not itself too large.
_MAX_MESSAGE = 65536


def govern(
    connection: Connection,
    function: Callable[..., Any],
    upstream: str,
    name: str | None,
    exclude: Collection[str],
) -> Callable[..., Any]:
    if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
        raise TypeError("a generator cannot be a tool, since a result is judged whole")
    path = f"{segment(upstream)}/{segment(name or function.__name__)}"
    signature = inspect.signature(function)
    if unknown := set(exclude) - signature.parameters.keys():
        raise TypeError(f"`exclude` names no parameter: {', '.join(sorted(unknown))}")
    hidden = {*exclude, *({"self", "cls"} & set(list(signature.parameters)[:1]))}

    def steps(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Steps[Any]:
        arguments = _Arguments(signature.bind(*args, **kwargs), hidden)
        answer = yield from connection.send("POST", path, content=arguments.json(), headers=_JSON)
        if "aegis-call" not in answer.headers:
            return _first_result(answer)
        run = partial(arguments.apply, function, answer.content)
        return (yield from _Call(connection, answer).complete(run))

    @wraps(function)
    def blocking(*args: Any, **kwargs: Any) -> Any:
        try:
            return drive(steps(args, kwargs), connection.do)
        except _Stopped as carrier:
            stopped = carrier.args[0]
        raise stopped

    @wraps(function)
    async def awaiting(*args: Any, **kwargs: Any) -> Any:
        return await adrive(steps(args, kwargs), connection.ado)

    return awaiting if inspect.iscoroutinefunction(function) else blocking


class _Stopped(Exception):
    """Carries a tool's `StopIteration`, which a generator cannot raise."""


class _Arguments:
    """A call's arguments as one object. It has the defaults, since rules must see those too."""

    def __init__(self, bound: inspect.BoundArguments, hidden: Collection[str]) -> None:
        bound.apply_defaults()
        self._bound = bound
        self._named = {name: it for name, it in bound.arguments.items() if name not in hidden}
        kinds = {it.kind: it.name for it in bound.signature.parameters.values()}
        self._rest = kinds.get(inspect.Parameter.VAR_KEYWORD, "")
        self._extra = self._named.pop(self._rest, None)
        self._sent = self._named | (self._extra or {})
        if len(self._sent) != len(self._named) + len(self._extra or ()):
            raise TypeError("a keyword argument has the name of another parameter")

    def json(self) -> str:
        try:
            return dumps(self._sent)
        except TypeError as error:
            raise TypeError(f"{error}; name its parameter in `exclude`") from None

    def apply(self, function: Callable[..., Any], body: bytes) -> Any:
        judged = dict(restore(self._sent, json.loads(body)))
        self._bound.arguments.update({name: judged.pop(name) for name in self._named})
        if self._extra is not None:
            self._bound.arguments[self._rest] = judged
        return function(*self._bound.args, **self._bound.kwargs)


class _Call:
    """One that has been let through. In shadow mode it ends as the function does, come what may."""

    def __init__(self, connection: Connection, go_ahead: httpx.Response) -> None:
        self._connection, self._record = connection, go_ahead.headers.get("aegis-record")
        self._path = f"v1/calls/{segment(go_ahead.headers['aegis-call'])}"
        self._is_enforced = go_ahead.headers.get("aegis-enforced") != "false"

    def complete(self, run: Callable[[], Any]) -> Steps[Any]:
        try:
            result = yield run
        except GeneratorExit:
            raise
        except BaseException as error:  # noqa: BLE001 (raised below, once it is reported)
            raised = error
        else:
            return (yield from self._deliver(result))
        # Outside the handler, so that an error whose text is withheld is no other's context.
        raised = yield from self._judge_failure(raised)
        # The refusal of a call that the tool made must not pass for the tool's own.
        if isinstance(raised, AegisError):
            _after_running(raised)
        raise _Stopped(raised) if isinstance(raised, StopIteration) else raised

    def _deliver(self, result: Any) -> Steps[Any]:
        try:
            return restore(result, (yield from self._report(dumps(result), failed=False)))
        except AegisError as error:
            failure, is_open = _after_running(error), error.code == "too_large"
        except (TypeError, RecursionError) as error:
            failure, is_open = self._failed(f"the result cannot be judged: {error}"), True
        if is_open:
            yield from self._abandon(failure.reason)
        if self._is_enforced:
            raise failure
        return result

    def _judge_failure(self, error: BaseException) -> Steps[BaseException]:
        """Frameworks show a model the text of an exception, so that is a reply like any other."""
        if not isinstance(error, Exception) or isinstance(
            error, self._connection.framework.signals
        ):
            yield from self._abandon(type(error).__name__)
            return error
        message = f"{type(error).__name__}: {error}"
        try:
            judged = yield from self._report(dumps({"error": message[:_MAX_MESSAGE]}), failed=True)
        except AegisError as refusal:
            return refusal if self._is_enforced else error
        if judged == {"error": message} or not self._is_enforced:
            return error
        return self._failed(judged["error"])

    def _abandon(self, reason: str) -> Steps[None]:
        # The caller gets the first error. If this is lost too, the call times out on the record.
        with suppress(AegisError):
            yield from self._report(dumps({"error": reason}), failed=True)

    def _report(self, body: str, failed: bool) -> Steps[Any]:
        path = self._path + "?failed=true" * failed
        reply = yield from self._connection.send("POST", path, content=body, headers=_JSON)
        if reply.status_code != (500 if failed else 200):
            raise unexpected(reply)
        try:
            return reply.json()
        except ValueError:
            raise unexpected(reply) from None

    def _failed(self, reason: str) -> ToolFailed:
        return _tool_failed(reason, self._record)


def _first_result(answer: httpx.Response) -> Any:
    """Under `once`, a repeat gets what the first call gave."""
    if "idempotent-replayed" not in answer.headers:
        reason = 'the upstream answered by itself; a decorated tool needs `kind = "local"`'
        raise AegisError({"code": "not_local", "reason": reason, "status": answer.status_code})
    if answer.status_code != 200:
        raise _tool_failed(answer.json()["error"], answer.headers.get("aegis-record"))
    return answer.json()


def _tool_failed(reason: str, record: str | None) -> ToolFailed:
    return ToolFailed(
        {"code": "tool_failed", "reason": reason, "executed": "yes", "record": record}
    )


def _after_running(error: AegisError) -> AegisError:
    """Whatever became of the report, the tool has run."""
    error.executed = error.args[0]["executed"] = "yes"
    return error
