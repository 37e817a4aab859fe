"""A thread as a session, and an approval as an interrupt."""

from collections.abc import Mapping
from typing import Any, TypeVar

from langgraph.config import get_config
from langgraph.errors import GraphBubbleUp
from langgraph.types import interrupt

from .._client import Aegis, AsyncAegis
from .._connection import Framework
from .._errors import ApprovalPending

C = TypeVar("C", bound=Aegis | AsyncAegis)


def attach(client: C) -> C:
    """Make a client follow the graph that calls it. Outside a graph it is as before.

    Its session is the `thread_id`, unless `aegis.context` names one. A call that needs an approval
    interrupts the graph, and is sent again when its node runs again.
    """
    client._connection.framework = LangGraph()
    return client


class LangGraph(Framework):
    signals = (GraphBubbleUp,)

    def session(self) -> str | None:
        thread = _configurable().get("thread_id")
        return None if thread is None else str(thread)

    def pause(self, pending: ApprovalPending) -> bool:
        # A runnable outside a graph has a config too, and nothing to interrupt.
        if "checkpoint_ns" not in _configurable():
            return False
        # This returns once for each earlier resume. Only the gateway says what is approved, so
        # the value counts for nothing.
        interrupt(
            {
                "type": "aegis_approval",
                "approval_id": pending.approval_id,
                "reason": pending.reason,
                "policy_ids": list(pending.policy_ids),
                "first_record": pending.first_record,
            }
        )
        return True


def _configurable() -> Mapping[str, Any]:
    try:
        return get_config().get("configurable", {})
    except RuntimeError:
        return {}
