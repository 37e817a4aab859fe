"""The real Qdrant client, against a stand-in."""

import warnings
from contextlib import closing, contextmanager

from conftest import stand_in
from pydantic_core import to_jsonable_python
from qdrant_client import QdrantClient
from qdrant_client import models as m
from qdrant_client.common.client_exceptions import ResourceExhaustedResponse
from qdrant_client.http.exceptions import UnexpectedResponse

from .qdrant_stand_in import Qdrant
from .samples import FIELDS, TAGS, maybe, record, some, vector

VECTOR = [0.1, 4242424242424242.0, -1.0]
UUID = "5c56c793-69f3-4fbf-87e6-c4bf54c28c26"
# The last three are one point.
IDS = [
    0,
    1,
    2,
    3,
    7,
    2**53 + 1,
    2**64 - 1,
    UUID[:-1] + "7",
    UUID,
    UUID.upper(),
    UUID.replace("-", ""),
]


class Server:
    kind, collection, text_field = "qdrant", "notes", "text"

    def __init__(self, url):
        self.url, self.endpoint = url, f'url = "{url}"'
        self.direct = Client(url, None)

    @classmethod
    @contextmanager
    def running(cls, _folder, _peers):
        with stand_in(Qdrant) as server:
            yield cls(server.url)

    def empty(self):
        self.direct.recreate()

    @contextmanager
    def client(self, url, token):
        client = Client(url, token)
        with closing(client.qdrant):
            yield client


class Client:
    Error = (UnexpectedResponse, ResourceExhaustedResponse)

    def __init__(self, url, token):
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Api key is used with an insecure connection")
            self.qdrant = QdrantClient(url=url, api_key=token, check_compatibility=False)

    def recreate(self):
        self.qdrant.delete_collection("notes")
        self.qdrant.create_collection("notes", m.VectorParams(size=3, distance=m.Distance.DOT))

    def save(self, notes, vector=VECTOR):
        points = [m.PointStruct(id=n, vector=vector, payload={"text": notes[n]}) for n in notes]
        self.qdrant.upsert("notes", points)

    replace = save

    def delete(self, number):
        self.qdrant.delete("notes", [number])

    def read(self, number):
        return texts(self.qdrant.retrieve("notes", [number])).get(number)

    def read_all(self):
        return texts(self.qdrant.scroll("notes", limit=100)[0])

    def find(self, text):
        wanted = having("text", text)
        found = texts(self.qdrant.scroll("notes", wanted)[0])
        assert texts(self.qdrant.query_points("notes", VECTOR, query_filter=wanted).points) == found
        return found

    def vector(self, number):
        return self.qdrant.retrieve("notes", [number], with_vectors=True)[0].vector

    def call_unknown_route(self):
        return self.qdrant.facet("notes", "text")

    def problem(self, error):
        return error.structured()

    def describe(self, error):
        return f"{error.status_code}: {error.content.decode()}"

    def perform(self, name, arguments):
        if name == "recreate":
            return self.recreate()
        if name == "dump":
            name, arguments = "scroll", {"limit": 1000, "with_vectors": True}
        return to_jsonable_python(getattr(self.qdrant, name)("notes", **arguments))


def texts(points):
    return {point.id: point.payload["text"] for point in points}


def having(key, value):
    return m.Filter(must=[m.FieldCondition(key=key, match=m.MatchValue(value=value))])


def opening():
    return [("create_payload_index", {"field_name": "tag", "field_schema": "keyword"})]


def operations(random):
    """One of each form that the client offers."""

    def ids(most=2):
        return some(random, IDS, most=most)

    def payload():
        return record(random) | maybe(random, inner={"a": random.random(), "b": [1, None]})

    def points(size=3):
        return [
            m.PointStruct(id=each, vector=vector(random)[:size], payload=payload())
            if random.random() < 0.9
            else m.PointStruct(id=each, vector=vector(random)[:size])
            for each in ids(most=4)
        ]

    def batch():
        chosen = ids(most=4)
        payloads = maybe(random, payloads=[payload() for _ in chosen])
        return m.Batch(ids=chosen, vectors=[vector(random) for _ in chosen], **payloads)

    def tagged():
        return having("tag", random.choice(TAGS))

    def selector():
        return ids() if random.random() < 0.6 else tagged()

    def keys():
        return some(random, ["text", "n", "inner", '"a b"'], most=2)

    def shown():
        parts = [["tag", "n"], ["inner"], m.PayloadSelectorExclude(exclude=["text", "inner"])]
        return maybe(random, with_payload=random.choice([False, *parts]), with_vectors=True)

    def vectors():
        return [m.PointVectors(id=each, vector=vector(random)) for each in ids()]

    def mixed():
        fresh = points()
        own = [fresh[0].id]
        change = m.SetPayload(payload=payload(), points=random.choice([own, ids()]))
        rest = [
            m.SetPayloadOperation(set_payload=change),
            m.OverwritePayloadOperation(overwrite_payload=m.SetPayload(payload={}, points=own)),
            m.DeletePayloadOperation(delete_payload=m.DeletePayload(keys=keys(), points=own)),
            m.ClearPayloadOperation(clear_payload=m.PointIdsList(points=own)),
            m.UpdateVectorsOperation(update_vectors=m.UpdateVectors(points=vectors())),
            m.DeleteOperation(delete=m.PointIdsList(points=ids())),
        ]
        return [m.UpsertOperation(upsert=m.PointsList(points=fresh)), *random.sample(rest, 3)]

    mode = random.choice(list(m.UpdateMode))
    like = m.RecommendQuery(recommend=m.RecommendInput(positive=ids()))
    searches = [m.QueryRequest(query=vector(random), limit=2, with_payload=p) for p in (True, None)]
    return [
        *[("upsert", {"points": points(), **maybe(random, wait=False)}) for _ in range(2)],
        ("upsert", {"points": list({p.id: p for p in points()}.values()), "update_mode": mode}),
        ("upsert", {"points": batch()}),
        ("upsert", {"points": points(size=2)}),
        ("upload_points", {"points": points(), "batch_size": 2}),
        ("set_payload", {"payload": payload(), "points": selector()}),
        ("set_payload", {"payload": {random.choice(FIELDS): None}, "points": selector()}),
        ("overwrite_payload", {"payload": payload(), "points": selector()}),
        ("delete_payload", {"keys": keys(), "points": selector()}),
        ("clear_payload", {"points_selector": selector()}),
        ("update_vectors", {"points": vectors()}),
        ("delete_vectors", {"vectors": [""], "points": ids(most=1)}),
        ("batch_update_points", {"update_operations": mixed()}),
        ("delete", {"points_selector": ids()}),
        ("delete", {"points_selector": tagged()}),
        ("retrieve", {"ids": ids(most=4), **shown()}),
        ("scroll", maybe(random, scroll_filter=tagged(), limit=2, offset=2) | shown()),
        ("scroll", {"limit": 100}),
        ("count", maybe(random, count_filter=tagged())),
        ("query_points", {"query": vector(random), **maybe(random, query_filter=tagged())}),
        ("query_points", {"query": random.choice([like, IDS[1]]), "limit": 3, **shown()}),
        ("query_batch_points", {"requests": searches}),
        ("query_points_groups", {"query": vector(random), "group_by": "tag"}),
        ("collection_exists", {}),
    ]
