"""Operations without I/O, written once for both clients.

An operation is a generator. It yields what is to be done, and is sent the result or thrown the
error. `drive` does those things blocking, and `adrive` awaiting.
"""

import inspect
from collections.abc import Awaitable, Callable, Coroutine, Generator
from functools import wraps
from typing import (
    TYPE_CHECKING,
    Any,
    Concatenate,
    Generic,
    ParamSpec,
    Protocol,
    TypeVar,
    cast,
    get_args,
    overload,
)

import httpx

P = ParamSpec("P")
T = TypeVar("T")

# A request to send, seconds to sleep, or a function of the user's to call.
Step = httpx.Request | float | Callable[[], Any]
Steps = Generator[Step, Any, T]


def drive(steps: Steps[T], do: Callable[[Step], Any]) -> T:
    advance: Callable[[Any], Step] = steps.send
    outcome: Any = None
    while True:
        try:
            step = advance(outcome)
        except StopIteration as end:
            result: T = end.value
            return result
        try:
            advance, outcome = steps.send, do(step)
        except BaseException as error:  # noqa: BLE001 (the operation gets it)
            advance, outcome = steps.throw, error


async def adrive(steps: Steps[T], do: Callable[[Step], Awaitable[Any]]) -> T:
    advance: Callable[[Any], Step] = steps.send
    outcome: Any = None
    while True:
        try:
            step = advance(outcome)
        except StopIteration as end:
            result: T = end.value
            return result
        try:
            advance, outcome = steps.send, await do(step)
        except BaseException as error:  # noqa: BLE001 (the operation gets it)
            advance, outcome = steps.throw, error


class Blocking(Protocol):
    def _run(self, steps: Steps[T]) -> T: ...

    def close(self) -> None: ...


class Awaiting(Protocol):
    async def _run(self, steps: Steps[T]) -> T: ...

    async def aclose(self) -> None: ...


class operation(Generic[P, T]):
    """Makes a generator a plain method of `Aegis`, and a coroutine method of `AsyncAegis`."""

    def __init__(self, steps: Callable[Concatenate[Any, P], Steps[T]]) -> None:
        self.steps = steps

    def method(self, is_async: bool) -> Callable[..., Any]:
        """A real function, so that `help` and `mock.create_autospec` see what a user calls."""
        steps = self.steps

        def blocking(client: Blocking, /, *args: P.args, **kwargs: P.kwargs) -> T:
            return client._run(steps(client, *args, **kwargs))

        async def awaiting(client: Awaiting, /, *args: P.args, **kwargs: P.kwargs) -> T:
            return await client._run(steps(client, *args, **kwargs))

        method: Any = wraps(steps)(awaiting) if is_async else wraps(steps)(blocking)
        signature = inspect.signature(steps)
        result = get_args(signature.return_annotation)[-1]
        method.__signature__ = signature.replace(return_annotation=result)
        method.__annotations__ = steps.__annotations__ | {"return": result}
        return cast(Callable[..., Any], method)

    if TYPE_CHECKING:
        # What `method` gives, which each client has in place of this object.
        @overload
        def __get__(self, client: None, owner: type) -> "operation[P, T]": ...
        @overload
        def __get__(self, client: Awaiting, owner: type) -> Callable[P, Coroutine[Any, Any, T]]: ...
        @overload
        def __get__(self, client: Blocking, owner: type) -> Callable[P, T]: ...
        def __get__(self, client: object, owner: type) -> object: ...
