"""Qdrant's REST routes, as its OpenAPI file has them, over the client's own local mode.

No Qdrant server is packaged for this project's machines. Requests are parsed by the models that the
client generates from that file, so what the gateway sends on its own is held to the spec too.
"""

import json
import re
import threading
from urllib.parse import unquote, urlsplit
from uuid import UUID

from conftest import Payments
from pydantic import TypeAdapter, ValidationError
from pydantic_core import to_jsonable_python
from qdrant_client import models
from qdrant_client.local.qdrant_local import QdrantLocal

VERSION = {"title": "qdrant - vector search engine", "version": "1.21.0"}
DONE = {"operation_id": 0, "status": "completed"}
# Each write is also one of the operations of `points/batch`, under this name.
WRITES = {
    "PUT /points": "upsert",
    "POST /points/delete": "delete",
    "POST /points/payload": "set_payload",
    "PUT /points/payload": "overwrite_payload",
    "POST /points/payload/delete": "delete_payload",
    "POST /points/payload/clear": "clear_payload",
    "PUT /points/vectors": "update_vectors",
    "POST /points/vectors/delete": "delete_vectors",
}
OPERATION = TypeAdapter(models.UpdateOperation)


class Missing(Exception):
    pass


class Qdrant(Payments):
    engine = QdrantLocal(":memory:")
    turn = threading.Lock()

    def serve(self):
        body = json.loads(self.body() or "{}")
        path = urlsplit(self.path).path
        if path == "/":
            return self.answer(200, json.dumps(VERSION))
        try:
            with self.turn:
                result = to_jsonable_python(self.route(path, body), exclude_none=True)
            status, reply = 200, {"result": result, "status": "ok"}
        except (Missing, KeyError) as error:
            status, reply = 404, {"status": {"error": f"Not found: {error}"}}
        except ValidationError as error:
            status, reply = 400, {"status": {"error": f"Format error in JSON body: {error}"}}
        except (ValueError, AssertionError) as error:
            status, reply = 400, {"status": {"error": f"Wrong input: {error}"}}
        self.answer(status, json.dumps(reply | {"time": 0.001}, ensure_ascii=False))

    do_GET = do_POST = do_PUT = do_PATCH = do_DELETE = serve

    def route(self, path, body):
        if path == "/collections":
            return self.engine.get_collections()
        if not (found := re.fullmatch("/collections/([^/]+)(.*)", path)):
            raise Missing(path)
        name, route = unquote(found[1]), f"{self.command} {found[2]}".strip()
        exists = self.engine.collection_exists(name)
        if route == "GET /exists":
            return {"exists": exists}
        if route == "PUT":
            return self.engine.create_collection(name, models.CreateCollection(**body).vectors)
        if route == "DELETE":
            return exists and self.engine.delete_collection(name)
        if not exists:
            raise Missing(f"Collection `{name}` doesn't exist!")
        if route == "GET":
            return self.engine.get_collection(name)
        if route == "PUT /index":
            return DONE
        if route in WRITES:
            return self.write(name, [{WRITES[route]: body}])[0]
        if route == "POST /points/batch":
            return self.write(name, body["operations"])
        return self.read(name, route, body)

    def write(self, name, operations):
        for operation in [OPERATION.validate_python(each) for each in operations]:
            self.engine.batch_update_points(name, [operation])
        return [DONE] * len(operations)

    def read(self, name, route, body):
        engine = self.engine
        match route:
            case "POST /points":
                request = arguments(models.PointRequest, body)
                return engine.retrieve(name, **request)
            case "POST /points/scroll":
                request = arguments(models.ScrollRequest, body, "scroll_filter")
                points, offset = engine.scroll(name, **request)
                return {"points": points, "next_page_offset": offset}
            case "POST /points/count":
                return engine.count(name, **arguments(models.CountRequest, body, "count_filter"))
            case "POST /points/query":
                request = arguments(models.QueryRequest, body, "query_filter")
                return engine.query_points(name, **{"with_payload": False} | request)
            case "POST /points/query/batch":
                return engine.query_batch_points(name, models.QueryRequestBatch(**body).searches)
            case "POST /points/query/groups":
                request = arguments(models.QueryGroupsRequest, body, "query_filter")
                return engine.query_points_groups(name, **{"with_payload": False} | request)
            case "POST /facet":
                return engine.facet(name, **arguments(models.FacetRequest, body, "facet_filter"))
        if found := re.fullmatch(r"GET /points/([0-9a-fA-F-]+)", route):
            point = int(found[1]) if found[1].isdigit() else str(UUID(found[1]))
            if points := engine.retrieve(name, [point], with_vectors=True):
                return points[0]
        raise Missing(route)


def arguments(model, body, filter_name=None):
    """A request's fields, under the names that the local mode has for them."""
    names = {"filter": filter_name, "with_vector": "with_vectors", "params": "search_params"}
    return {names.get(key, key): value for key, value in model(**body) if value is not None}
