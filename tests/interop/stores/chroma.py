"""The real Chroma server and client."""

import json
import re
import sys
from contextlib import contextmanager
from pathlib import Path

import chromadb
import httpx
import numpy
from conftest import free_ports

from .process import serving
from .samples import NAMES, NUMBERS, TAGS, TEXTS, maybe, record, scalar, some, vector

VECTOR = [0.1, 4242424242424242.0, -1.0]
COLUMNS = ["documents", "metadatas", "uris", "embeddings"]


class Server:
    kind, collection, text_field = "chroma", "notes", "document"

    def __init__(self, url):
        self.url, self.endpoint = url, f'url = "{url}"'
        self.direct = Client(url)

    @classmethod
    @contextmanager
    def running(cls, folder, _peers):
        program, [port] = Path(sys.executable).with_name("chroma"), free_ports(1)
        command = [program, "run", "--host", "127.0.0.1", "--port", str(port), "--path", "data"]
        with serving(command, folder, "/api/v2/heartbeat") as url:
            yield cls(url)

    def empty(self):
        self.direct.reopen()
        self.direct.recreate()

    @contextmanager
    def client(self, url, token):
        client = Client(url.replace("//", f"//agent:{token}@", 1))
        yield client
        client.chroma.close()


class Client:
    Error = Exception

    def __init__(self, url):
        settings = chromadb.Settings(anonymized_telemetry=False)
        self.url, self.chroma = url, chromadb.HttpClient(url, settings=settings)
        self.reopen()

    def reopen(self):
        self.notes = self.chroma.get_or_create_collection("notes", embedding_function=None)

    def recreate(self):
        # Chroma leaves a deleted collection's list values behind, and later items inherit them.
        stored = self.notes.get()
        rows = zip(stored["ids"], stored["metadatas"], strict=True)
        if lists := [key for key, fields in rows if list in map(type, (fields or {}).values())]:
            self.notes.delete(ids=lists)
        self.chroma.delete_collection("notes")
        self.notes = self.chroma.create_collection("notes", embedding_function=None)

    def save(self, notes, vector=VECTOR):
        self.notes.upsert(
            ids=[str(number) for number in notes],
            embeddings=[vector] * len(notes),
            documents=list(notes.values()),
            metadatas=[{"copy": text} for text in notes.values()],
        )

    replace = save

    def delete(self, number):
        self.notes.delete(ids=[str(number)])

    def read(self, number):
        return texts(self.notes.get(ids=[str(number)])).get(number)

    def read_all(self):
        return texts(self.notes.get())

    def find(self, text):
        found = texts(self.notes.get(where={"copy": text}))
        nearest = self.notes.query([VECTOR], where_document={"$contains": text})
        assert texts({key: nearest[key][0] for key in ("ids", "documents", "metadatas")}) == found
        return found

    def vector(self, number):
        return self.notes.get(ids=[str(number)], include=["embeddings"])["embeddings"][0].tolist()

    def call_unknown_route(self):
        return self.notes.modify(metadata={"topic": "tax"})

    def problem(self, error):
        return json.loads(str(error))

    def describe(self, error):
        return re.sub("[0-9a-f-]{36}", "UUID", f"{type(error).__name__}: {error}")

    def post(self, route, **body):
        """For what the server takes and this client would not send."""
        database = f"{self.url}/api/v2/tenants/default_tenant/databases/default_database"
        reply = httpx.post(f"{database}/collections/{self.notes.id}/{route}", json=body)
        return [reply.status_code, reply.json()]

    def perform(self, name, arguments):
        if name == "recreate":
            return self.recreate()
        if name == "post":
            return self.post(**arguments)
        if name == "dump":
            self.reopen()
            name, arguments = "get", {"include": COLUMNS}
        result = getattr(self.notes, name)(**arguments)
        return json.loads(json.dumps(result, default=numpy.ndarray.tolist))


def texts(found):
    assert [metadata["copy"] for metadata in found["metadatas"]] == found["documents"]
    return dict(zip(map(int, found["ids"]), found["documents"], strict=True))


def opening():
    return [("add", {"ids": ["first"], "embeddings": [[1.0, 2.0, 3.0]]})]


def operations(random):
    """One of each form that the client offers."""

    def value(random):
        lists = [some(random, TEXTS), some(random, [0.5, *NUMBERS[-2:]]), [1, 2], [True]]
        return random.choice([scalar(random), scalar(random), random.choice(lists)])

    def value_or_null(random):
        return value(random) if random.random() < 0.7 else None

    def write(value, size=3, times=1):
        ids = random.sample(NAMES, random.randint(1, 4)) * times
        columns = maybe(
            random,
            documents=[random.choice([*TEXTS, None]) for _ in ids],
            uris=[f"file:///{name}" for name in ids],
        )
        if random.random() < 0.8:
            columns["metadatas"] = [
                random.choice([record(random, value)] * 4 + [None]) for _ in ids
            ]
        return {"ids": ids, "embeddings": [vector(random)[:size] for _ in ids], **columns}

    def where():
        tag = random.choice(TAGS)
        either = {"$or": [{"tag": tag}, {"n": {"$gte": 0.5}}]}
        return random.choice([{"tag": tag}, {"tag": {"$nin": [tag, "x"]}}, either])

    def contains():
        return {"$contains": random.choice(["fox", "狐", "ana@example.com"])}

    def include(*more):
        return sorted(set(some(random, [*COLUMNS, *more], least=0)))

    def query(**more):
        vectors = [vector(random) for _ in range(random.randint(1, 2))]
        return {"query_embeddings": vectors, "n_results": random.randint(1, 5), **more}

    ids = some(random, NAMES)
    return [
        *[("add", write(value)) for _ in range(2)],
        *[("upsert", write(value_or_null)) for _ in range(3)],
        ("update", write(value_or_null)),
        ("post", {"route": random.choice(["add", "upsert", "update"]), **write(value, times=2)}),
        ("update", {"ids": ids, "metadatas": [record(random, value_or_null) for _ in ids]}),
        (random.choice(["add", "upsert", "update"]), write(value, size=2)),
        ("delete", {"ids": some(random, NAMES, most=2)}),
        ("delete", {"where": where(), **maybe(random, ids=some(random, NAMES), limit=1)}),
        ("delete", {"where_document": contains(), **maybe(random, where=where())}),
        ("get", {"ids": some(random, NAMES), "include": include()}),
        ("get", maybe(random, where=where(), where_document=contains(), limit=3, offset=1)),
        ("get", {"include": COLUMNS}),
        ("query", query(**maybe(random, where=where(), include=include("distances")))),
        ("query", query(ids=some(random, NAMES, most=2))),
        ("peek", {"limit": 2}),
        ("count", {}),
    ]
