"""What the memory API answers with."""

from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime
from typing import Any, Literal

from ._text import given_key

Fields = Mapping[str, Any]


@dataclass(frozen=True, kw_only=True)
class Provenance:
    """Where a version came from. The gateway assigns all of it."""

    writer: str
    author: Literal["model", "system", "human"]
    session: str
    labels: frozenset[str]
    written_at: datetime
    record: str
    policy_version: str
    parent_span: str | None
    content_hash: str
    owner: str | None
    confirmed: str | None
    restored: str | None
    copy_of: str | None


@dataclass(frozen=True, kw_only=True)
class Item:
    """One version. `score` is set in a search, and `ended` for one in a history with no value."""

    key: str
    value: Any
    version: int
    ref: str
    provenance: Provenance
    expires_at: datetime | None
    stale: bool
    score: float | None
    ended: str | None


@dataclass(frozen=True, kw_only=True)
class View:
    state: str | None
    items: list[Item]
    tokens: int
    omitted: list[str]


class Written:
    """The version that a write made, or that a delete ended.

    One from a transaction can be read once that has committed.
    """

    def __init__(self, fields: Fields | None = None) -> None:
        self._fields = fields

    @property
    def key(self) -> str:
        return self._item.key

    @property
    def version(self) -> int:
        return self._item.version

    @property
    def ref(self) -> str:
        return self._item.ref

    @property
    def provenance(self) -> Provenance:
        return self._item.provenance

    @property
    def quarantined(self) -> bool:
        """Whether it takes effect only once a person confirms it."""
        return bool(self._known.get("quarantined"))

    @property
    def _item(self) -> Item:
        return read_item(self._known)

    @property
    def _known(self) -> Fields:
        if self._fields is None:
            raise RuntimeError("its transaction has not committed, or it changed nothing")
        return self._fields

    def __repr__(self) -> str:
        return f"<Written {self.ref if self._fields else 'nothing'}>"


def read_item(fields: Fields) -> Item:
    # Only known fields are taken, so that a newer gateway may add some.
    origin = {name: fields["provenance"].get(name) for name in Provenance.__dataclass_fields__}
    origin |= {"labels": frozenset(origin["labels"]), "written_at": _time(origin["written_at"])}
    return Item(
        key=given_key(fields.get("key", "")),
        value=fields.get("value"),
        version=fields["version"],
        ref=fields["ref"],
        provenance=Provenance(**origin),
        expires_at=_time(fields["expires_at"]) if fields.get("expires_at") else None,
        stale=fields.get("stale", False),
        score=fields.get("score"),
        ended=fields.get("ended"),
    )


def _time(text: str) -> datetime:
    return datetime.fromisoformat(text.replace("Z", "+00:00"))
