"""The gateway's refusals, as exceptions."""

from collections.abc import Mapping
from typing import Any, Literal, Protocol


class AegisError(Exception):
    """A call gave no result. It is safe to make it again only if `executed` is `"no"`."""

    def __init__(self, problem: Mapping[str, Any]) -> None:
        super().__init__(dict(problem))
        self.code: str = problem["code"]
        self.reason: str = problem["reason"]
        self.executed: Literal["no", "yes", "unknown"] = problem.get("executed", "unknown")
        self.status: int | None = problem.get("status")
        self.policy_ids: tuple[str, ...] = tuple(problem.get("policy_ids", ()))
        self.record: str | None = problem.get("record")
        # Of the earlier call that this one repeats.
        self.first_record: str | None = problem.get("first_record")

    def __str__(self) -> str:
        return f"{self.reason} ({self.code}, executed: {self.executed})"


class Denied(AegisError):
    """A rule, a scope, a suspension or an approver stopped the call, or withheld its result."""


class ApprovalPending(AegisError):
    """The call waits for a person. After their approval the same call passes, once."""

    def __init__(self, problem: Mapping[str, Any]) -> None:
        super().__init__(problem)
        self.approval_id: str = problem["approval_id"]

    def __str__(self) -> str:
        done = "this call was not made" if self.executed == "no" else "the tool has run in part"
        return f"{self.reason} (approval {self.approval_id} is pending; {done})"


class Limited(AegisError):
    """A rate or a budget is used up. `retry_after` is in seconds."""

    def __init__(self, problem: Mapping[str, Any]) -> None:
        super().__init__(problem)
        self.limit: str | None = problem.get("limit")
        self.retry_after: int | None = problem.get("retry_after")


class NotFound(AegisError):
    """The item is absent, and `code` says why."""


class Conflict(AegisError):
    """A condition or a state machine does not hold, or the call is a duplicate."""


class Unavailable(AegisError):
    """The gateway or the upstream did not answer, or could not take the call."""


class ToolFailed(AegisError):
    """An in-process tool raised. `reason` is its message as the rules let the agent have it."""


# An unknown namespace is a 404 too, and must not pass for an absent item.
_ABSENT = {"not_found", "expired", "invalidated", "revoked", "erased", "quarantined"}
_BY_STATUS: dict[int, type[AegisError]] = {
    403: Denied,
    409: Conflict,
    412: Conflict,
    429: Limited,
    502: Unavailable,
    503: Unavailable,
    504: Unavailable,
}


class Response(Protocol):
    @property
    def headers(self) -> Mapping[str, str]: ...

    def json(self) -> Any: ...


def raise_for_refusal(response: Response) -> None:
    """Raise the error for a response that is the gateway's refusal. An upstream's own passes."""
    headers = response.headers
    if headers.get("content-type") != "application/problem+json" or "aegis-decision" not in headers:
        return
    try:
        problem = response.json()
        # A further gateway's refusal has this form too, and another record than this call's.
        if problem["error"]["type"] != "aegis_error":
            return
        if problem["record"] != headers.get("aegis-record"):
            return
    except (ValueError, LookupError, TypeError):
        return
    if problem["code"] == "approval_needed" and "approval_id" in problem:
        raise ApprovalPending(problem)
    if problem["code"] in _ABSENT:
        raise NotFound(problem)
    raise _BY_STATUS.get(problem["status"], AegisError)(problem)
