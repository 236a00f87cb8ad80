"""HTTP: a request is checked, becomes a job in the scheduler's queue, and is answered."""

import asyncio
import secrets
import time
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from functools import partial
from typing import Any

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from fastapi.responses import JSONResponse, StreamingResponse
from openai import BaseModel
from openai.types import Model
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from .chat import Chat
from .completions import Completions
from .endpoint import Endpoint
from .errors import CLIENT_LEFT, ApiError
from .metrics import Metrics
from .models import Served
from .pending import PendingRequest
from .responses import Responses
from .scheduler import Capacity, Scheduler

MAX_BODY_BYTES = 2**20
MAX_BODY_SECONDS = 15
_HEADERS = {
    401: {"WWW-Authenticate": "Bearer"},
    408: {"Connection": "close"},
    429: {"Retry-After": "1"},
}


def make_app(models: Mapping[str, Served], capacity: Capacity, api_key: str | None) -> FastAPI:
    service = _Service(models, capacity, api_key)
    app = FastAPI(lifespan=service.lifespan, openapi_url=None)
    app.add_api_route("/health", service.health)  # a load balancer has no key
    guarded = APIRouter(dependencies=[Depends(service.authorise)])
    guarded.add_api_route("/metrics", service.scrape)
    guarded.add_api_route("/v1/models", service.list_models)
    guarded.add_api_route("/v1/models/{name:path}", service.show_model)
    for kind in (Chat, Completions, Responses):
        guarded.add_api_route(kind.path, partial(service.answer, kind), methods=["POST"])
    app.include_router(guarded)
    for refusal in (ApiError, HTTPException):
        app.add_exception_handler(refusal, service.refuse)
    return app


class _Service:
    def __init__(
        self, models: Mapping[str, Served], capacity: Capacity, api_key: str | None
    ) -> None:
        self.models = models
        self.api_key = api_key
        self.default = next(iter(models))
        self.scheduler = Scheduler(models[self.default].system.backbone, capacity)
        self.metrics = Metrics(self.scheduler)
        self.started = int(time.time())
        self._watchers: set[asyncio.Task[None]] = set()  # the event loop holds tasks only weakly

    @asynccontextmanager
    async def lifespan(self, _app: FastAPI) -> AsyncIterator[None]:
        self._scheduling = asyncio.create_task(self.scheduler.run())
        yield
        self._scheduling.cancel()

    async def health(self) -> JSONResponse:
        if self._scheduling.done():
            return JSONResponse({"status": "failed"}, 503)
        return JSONResponse({"status": "ok"})

    async def authorise(self, http: Request) -> None:
        scheme, _, given = http.headers.get("Authorization", "").partition(" ")
        if self.api_key and not (
            scheme.lower() == "bearer"
            and secrets.compare_digest(given.encode("latin-1"), self.api_key.encode())
        ):
            problem = "the API key is missing or wrong; send `Authorization: Bearer KEY`"
            raise ApiError(problem, status=401, code="invalid_api_key")

    async def scrape(self) -> Response:
        return Response(generate_latest(self.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    async def list_models(self) -> JSONResponse:
        return JSONResponse({"object": "list", "data": list(map(self._card, self.models))})

    async def show_model(self, name: str) -> JSONResponse:
        self._served(name)
        return JSONResponse(self._card(name))

    async def answer(self, kind: type[Endpoint[Any]], http: Request) -> Response:
        started = time.monotonic()
        request = kind.request_type.read(await _body_of(http))
        name = request.model or self.default
        served = self._served(name)
        endpoint = kind(request, served.system)
        self.scheduler.require_room(endpoint.count())
        job = PendingRequest(self.scheduler, name, served, request, endpoint.order())
        watcher = asyncio.create_task(self._watch(http, job, started))
        self._watchers.add(watcher)
        watcher.add_done_callback(self._watchers.discard)
        if request.stream:
            return StreamingResponse(_stream(endpoint, job), media_type="text/event-stream")
        try:
            return Response(_json(await endpoint.reply(job)), media_type="application/json")
        except ApiError as error:  # counted with its job
            return _refusal(error)

    async def refuse(self, _http: Request, error: Exception) -> Response:
        if isinstance(error, HTTPException):  # an unknown path or method
            error = ApiError(error.detail, status=error.status_code)
        assert isinstance(error, ApiError)
        self.metrics.requests.labels(error.status).inc()
        return _refusal(error)

    async def _watch(self, http: Request, job: PendingRequest, started: float) -> None:
        """ASGI says `disconnect` when the client leaves, and also once the reply is sent."""
        while (await http.receive())["type"] != "http.disconnect":
            pass
        job.end()
        self.metrics.note(job, started)

    def _served(self, name: str) -> Served:
        if name not in self.models:
            problem = f"there is no such model; choose from: {', '.join(self.models)}"
            raise ApiError(problem, "model", 404, "model_not_found")
        return self.models[name]

    def _card(self, name: str) -> dict[str, Any]:
        return Model(id=name, object="model", created=self.started, owned_by="prisme").to_dict()


async def _body_of(http: Request) -> bytes:
    """Counted as it arrives, since a client need not state its length."""
    body = bytearray()
    try:
        async with asyncio.timeout(MAX_BODY_SECONDS):
            async for chunk in http.stream():
                body += chunk
                if len(body) > MAX_BODY_BYTES:
                    raise ApiError(f"the body is over {MAX_BODY_BYTES:,} bytes", status=413)
    except TimeoutError:
        raise ApiError(f"the body took over {MAX_BODY_SECONDS} s to arrive", status=408) from None
    except ClientDisconnect:
        raise ApiError("the client left", status=CLIENT_LEFT) from None
    return bytes(body)


async def _stream(endpoint: Endpoint[Any], job: PendingRequest) -> AsyncIterator[str]:
    try:
        async for event in endpoint.events(job):
            name = f"event: {vars(event)['type']}\n" if endpoint.has_named_events else ""
            yield f"{name}data: {_json(event)}\n\n"
    except ApiError as error:  # too late for a status
        yield f"data: {error.as_json()}\n\n"
    if not endpoint.has_named_events:
        yield "data: [DONE]\n\n"


def _json(reply: BaseModel) -> str:
    return reply.to_json(indent=None, warnings=False)


def _refusal(error: ApiError) -> Response:
    return Response(error.as_json(), error.status, _HEADERS.get(error.status), "application/json")
