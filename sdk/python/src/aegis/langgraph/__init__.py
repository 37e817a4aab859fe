"""Aegis in a LangGraph graph. It needs the extra `langgraph`.

A graph's checkpointer is not governed: what the graph's state holds is not judged, recorded or
rolled back.
"""

from ._graph import attach
from ._store import AegisStore

__all__ = ["AegisStore", "attach"]
