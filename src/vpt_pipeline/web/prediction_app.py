"""The FastAPI app of `vpt serve`: batched predictions and explanations from one model."""

import asyncio
from collections import deque
from collections.abc import Callable, Sequence
from importlib.metadata import version
from itertools import batched
from typing import Annotated, Any, NamedTuple

from fastapi import FastAPI, HTTPException, Request
from fastapi.responses import JSONResponse
from fastapi_offline import FastAPIOffline
from pydantic import BaseModel, ConfigDict, Field, create_model

from vpt_pipeline.classifier.explanation import explain_predictions
from vpt_pipeline.classifier.model import Model
from vpt_pipeline.classifier.predictions import BOOLEAN_COLUMNS, get_prediction_columns
from vpt_pipeline.tables.cells import cell_to_text
from vpt_pipeline.web.server import MAX_BODY_BYTES, NO_TELEMETRY, MemoryReservation, mount_page, read_json

MAX_TEXTS_PER_REQUEST = 1000
TARGET_BATCH_SIZE = 256
REQUEST_CHUNK_SIZE = 64  # a larger request is split into chunks, which are interleaved with other requests
MAX_PENDING_EXPLANATIONS = 4  # each one encodes its text about 12 times
ESTIMATED_BYTES_PER_PREDICTION = 1000
MAX_BYTES_PER_CHARACTER = 4


class PredictionRequest(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, title="Texts")

    texts: Annotated[list[str], Field(max_length=MAX_TEXTS_PER_REQUEST, examples=[["股市午后大涨"]])]


class ExplanationRequest(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)

    text: Annotated[str, Field(examples=["股市午后大涨"])]


class Explanation(BaseModel):
    words: list[str]


class PendingRequest[ResultT](NamedTuple):
    texts: Sequence[str]
    future: asyncio.Future[list[ResultT]]


class RequestBatcher[ResultT]:
    """Combines concurrent requests into batches, and runs one at a time in a thread so that the event loop is free.

    The requests that arrive during one batch form the next, so a single request has no added latency.
    """

    def __init__(self, predict_batch: Callable[[list[str]], list[ResultT]]) -> None:
        self._predict_batch = predict_batch
        self._queue: deque[PendingRequest[ResultT]] = deque()
        self._worker_task: asyncio.Task[None] | None = None

    async def predict(self, texts: Sequence[str]) -> list[ResultT]:
        """Return one result per text, or raise the exception of a batch that contained some of `texts`."""
        results: list[ResultT] = []
        for chunk in batched(texts, REQUEST_CHUNK_SIZE, strict=False):
            request = PendingRequest[ResultT](chunk, asyncio.get_running_loop().create_future())
            self._queue.append(request)
            if not self._worker_task or self._worker_task.done():
                self._worker_task = asyncio.create_task(self._process_queue())
            results += await request.future
        return results

    async def _process_queue(self) -> None:
        while self._queue:
            requests: list[PendingRequest[ResultT]] = []
            texts: list[str] = []
            while self._queue and len(texts) < TARGET_BATCH_SIZE:
                requests.append(self._queue.popleft())
                texts += requests[-1].texts
            try:
                results = iter(await asyncio.to_thread(self._predict_batch, texts))
            except Exception as error:
                for request in requests:
                    if not request.future.done():
                        request.future.set_exception(error)
                continue
            for request in requests:
                request_results = [next(results) for _ in request.texts]
                if not request.future.done():  # it may have been cancelled
                    request.future.set_result(request_results)


def create_prediction_app(model: Model) -> FastAPI:
    """Return an app with /predict, /explain, /health, the OpenAPI documentation and a page to classify one text."""
    max_characters = model.settings.text.max_characters
    limits = {"texts": MAX_TEXTS_PER_REQUEST, "bytes": MAX_BODY_BYTES, "characters": max_characters}
    app = FastAPIOffline(
        title="vpt-pipeline",
        version=version("vpt-pipeline"),
        description=(
            f"A request may contain up to {MAX_TEXTS_PER_REQUEST:,} texts and {MAX_BODY_BYTES:,} bytes; "
            f"a larger one gets status 413. Texts are truncated to {max_characters:,} characters. "
            "When too many requests are pending, new ones get status 503."
        ),
        redoc_url=None,
        swagger_ui_parameters={"validatorUrl": None},  # otherwise Swagger UI contacts an external schema validator
        telemetry=NO_TELEMETRY,
    )
    _add_prediction_route(app, model)

    @app.get("/health", name="health")
    async def get_health() -> dict[str, Any]:
        """Return the model's method and classes, and the request limits. It responds even while the model is busy."""
        return {"status": "ok", "method": model.settings.method, "classes": model.class_names, "limits": limits}

    _add_explanation_route(app, model)
    mount_page(app, "try.html")
    return app


def _add_prediction_route(app: FastAPI, model: Model) -> None:
    columns = get_prediction_columns(len(model.class_names), model.settings.task)

    def predict_batch(texts: list[str]) -> list[dict[str, Any]]:
        predictions = model.predict(list(map(cell_to_text, texts)))
        return [dict(zip(columns, row, strict=True)) for row in predictions.to_rows()]

    batcher = RequestBatcher(predict_batch)

    @app.post(
        "/predict",
        response_model=_create_response_schema(columns),
        openapi_extra=_describe_request_body(PredictionRequest),
    )
    async def predict(request: Request) -> JSONResponse:
        """Return one object per text, in order. A blank text has a null prediction."""
        texts = (await read_json(request, PredictionRequest)).texts
        with MemoryReservation() as reservation:
            text_bytes = sum(map(len, texts)) * MAX_BYTES_PER_CHARACTER
            reservation.add_bytes(text_bytes + len(texts) * ESTIMATED_BYTES_PER_PREDICTION)
            return JSONResponse({"predictions": await batcher.predict(texts)})


def _add_explanation_route(app: FastAPI, model: Model) -> None:
    pending_slots = asyncio.Semaphore(MAX_PENDING_EXPLANATIONS)
    lock = asyncio.Lock()

    @app.post("/explain", openapi_extra=_describe_request_body(ExplanationRequest))
    async def explain_text(request: Request) -> Explanation:
        """Return the words that most influence one text's prediction, as `vpt predict --explain` does."""
        text = cell_to_text((await read_json(request, ExplanationRequest)).text)
        if pending_slots.locked():
            message = f"{MAX_PENDING_EXPLANATIONS} explanations are already pending. Retry later."
            raise HTTPException(503, message, {"Retry-After": "1"})
        async with pending_slots, lock:
            explanations = await asyncio.to_thread(explain_predictions, model, [text])
        return Explanation(words=explanations[0])


def _describe_request_body(schema: type[BaseModel]) -> dict[str, Any]:
    """Return the OpenAPI entry for a body that the route parses itself, which FastAPI therefore cannot infer."""
    return {"requestBody": {"required": True, "content": {"application/json": {"schema": schema.model_json_schema()}}}}


def _create_response_schema(columns: list[str]) -> type[BaseModel]:
    """Return the response model of /predict, whose predictions have one required field per column."""
    fields: dict[str, Any] = {}
    for name in columns:
        if name in BOOLEAN_COLUMNS:
            fields[name] = (bool, ...)
        elif "confidence" in name:
            fields[name] = (float | None, ...)
        else:
            fields[name] = (str | None, ...)
    prediction_schema: Any = create_model("Prediction", **fields)
    return create_model("Predictions", predictions=(list[prediction_schema], ...))
