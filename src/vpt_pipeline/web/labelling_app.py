"""The FastAPI app of `vpt label`: its private JSON API, and the serialization of the session for the page."""

import logging
import secrets
from collections import Counter
from collections.abc import Set
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
from fastapi import Depends, FastAPI, Header, HTTPException, Query, Request
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import FileResponse, JSONResponse
from fastapi.routing import APIRouter
from pydantic import RootModel

from vpt_pipeline.classifier.fit_report import AccuracyEstimate
from vpt_pipeline.data.labels import flatten_labels, split_label
from vpt_pipeline.errors import BilingualError, VptError, summarize_error
from vpt_pipeline.labelling.active_learning import PoolPredictions, PredictionChurn
from vpt_pipeline.labelling.clustering import (
    MAX_CLUSTER_COUNT,
    MAX_CLUSTERING_TEXTS,
    MIN_CLUSTERING_TEXTS,
    PcaProjection,
    TextCluster,
    find_clusters,
)
from vpt_pipeline.labelling.label_state import (
    DescribeEvent,
    Event,
    LabelEvent,
    RemoveEvent,
    RenameEvent,
    SkipEvent,
    UndoEvent,
)
from vpt_pipeline.labelling.session import LabellingSession, export_filled_table, export_session_model
from vpt_pipeline.tables.label_column import FillableTable
from vpt_pipeline.web.server import NO_TELEMETRY, mount_page, read_json

logger = logging.getLogger(__name__)

Json = dict[str, Any]
RowKind = Literal["all", "labelled", "bulk", "predicted", "label_issue", "conflict", "out_of_scope", "skipped"]
RowOrder = Literal["most_confident", "least_confident", "table"]

EXPORTERS = {"table": export_filled_table, "model": export_session_model}
PAGE_SIZE = 50
TOP_CLASS_COUNT = 9  # one per digit shortcut
MAX_CONFLICT_ROWS = 10  # listed per duplicate text
EXAMPLES_PER_CLUSTER = 6
FIRST_TEXT_PREVIEW_LENGTH = 40


def create_labelling_app(session: LabellingSession, token: str) -> FastAPI:
    """Return the app. Every route under /api requires the header `Authorization: Bearer TOKEN`."""

    async def check_token(authorization: Annotated[str, Header()] = "") -> None:
        # Another site's form cannot set this header, so it also prevents cross-site request forgery.
        if not secrets.compare_digest(authorization.encode(), f"Bearer {token}".encode()):
            raise HTTPException(401, "The bearer token is missing or invalid.", {"WWW-Authenticate": "Bearer"})

    app = FastAPI(openapi_url=None, telemetry=NO_TELEMETRY)
    router = APIRouter(prefix="/api", dependencies=[Depends(check_token)])
    export_executor = ThreadPoolExecutor(1)
    export_futures: dict[str, Future[Json]] = {}

    @app.exception_handler(VptError)
    def handle_vpt_error(request: Request, error: VptError) -> JSONResponse:
        return JSONResponse(_serialize_error(error), 409)

    def get_export_status(artifact: str) -> Json:
        future = export_futures[artifact]
        return future.result() if future.done() else {"isRunning": True}

    @router.get("/state")
    def get_state(random_only: bool = False, row_key: str | None = None) -> Json:
        state = serialize_session(session, random_only, row_key)
        return state | {"exports": {artifact: get_export_status(artifact) for artifact in list(export_futures)}}

    def handle_event(event: Event, random_only: bool, row_key: str | None) -> Json:
        with session.lock:
            summary = _apply_and_summarize_event(session, event)
            if isinstance(event, UndoEvent):
                row_key = summary.get("key", row_key)
            return get_state(random_only, row_key) | {"eventSummary": summary}

    @router.post("/events")
    async def post_event(request: Request, random_only: bool = False, row_key: str | None = None) -> Json:
        event = await read_json(request, RootModel[Event])
        return await run_in_threadpool(handle_event, event.root, random_only, row_key)

    @router.get("/class")
    def find_class(name: str) -> Json:
        with session.lock:
            normalized_name = session.state.normalize_class_name(name)
            return {"name": normalized_name, "exists": normalized_name in session.state.classes}

    @router.get("/rows")
    def list_rows(
        kind: RowKind,
        class_name: str = "",
        search: str = "",
        offset: Annotated[int, Query(ge=0)] = 0,
        order: RowOrder | None = None,
    ) -> Json:
        return query_rows(session, kind, class_name, search, offset, order)

    @router.post("/clusters")
    def create_clusters(
        out_of_scope: bool = False, cluster_count: Annotated[int | None, Query(ge=2, le=MAX_CLUSTER_COUNT)] = None
    ) -> Json:
        return cluster_rows(session, out_of_scope, cluster_count)

    @router.post("/exports/{artifact}")
    def start_export(
        artifact: Literal["table", "model"], random_only: bool = False, row_key: str | None = None
    ) -> Json:
        """Start an export in the background, because it may take minutes. /api/state reports its result."""
        if artifact not in export_futures or export_futures[artifact].done():
            export_futures[artifact] = export_executor.submit(_export_artifact, session, artifact)
        return get_state(random_only, row_key)

    @router.get("/filled-table")
    def download_table() -> FileResponse:
        path = get_export_status("table").get("path") if "table" in export_futures else None
        if not path or not Path(path).is_file():
            raise HTTPException(404, "The filled table has not been exported, or its file was moved.")
        return FileResponse(path, filename=Path(path).name, headers={"Cache-Control": "no-store"})

    app.include_router(router)
    mount_page(app, "label.html")
    return app


def serialize_session(session: LabellingSession, random_only: bool = False, row_key: str | None = None) -> Json:
    """Return the state that the page renders. Its `nextRow` is the row `row_key` if that exists, or the next query."""
    with session.lock:
        state = session.state
        bulk_count = len(state.bulk_keys & session.index_by_key.keys())
        estimate = session.accuracy_estimate
        churn = session.churn
        return {
            "tableName": session.source_table.table.grid.path.name,
            "hasHeader": has_header(session.source_table),
            "firstText": session.source_table.entries[0].text[:FIRST_TEXT_PREVIEW_LENGTH],
            "orphanedLabelCount": len(session.table.get_orphaned_labels()),
            "conflictCount": len(session.table.find_conflicts()),
            "task": session.task.model_dump(),
            "version": session.version,
            "textCount": len(session.keys),
            "labelledCount": len(state.labels.keys() & session.index_by_key.keys()) - bulk_count,
            "bulkCount": bulk_count,
            "encodedCount": session.active_learner.encoded_count,
            "poolSize": len(session.active_learner.texts),
            "hasModel": session.pool_predictions is not None,
            "isModelCurrent": session.is_model_current,
            "undoDepth": len(state.applied_events),
            "classes": _serialize_classes(session),
            "renames": list(state.renames.items()),
            "accuracyEstimate": estimate and _serialize_estimate(estimate),
            "churn": churn and _serialize_churn(churn),
            "backgroundErrors": [_serialize_error(error) for error in session.background_errors.values()],
            "nextRow": _serialize_next_row(session, random_only, row_key),
        }


def has_header(source_table: FillableTable) -> bool:
    return any(source_table.table.grid.headers)


def query_rows(
    session: LabellingSession,
    kind: RowKind,
    class_name: str = "",
    search: str = "",
    offset: int = 0,
    order: RowOrder | None = None,
) -> Json:
    """Return one page of the rows of `kind` that contain every word of `search`.

    `class_name` filters by a row's label, or else its prediction. Without `order`, each kind has its own order.
    """
    with session.lock:
        pool = session.pool_predictions
        labels = dict(session.state.labels)
        indices = _select_rows(session, kind, pool)

    def is_in_class(index: int) -> bool:
        prediction = pool.predicted_labels[index] if pool and index < len(pool.predicted_labels) else ""
        return class_name in split_label(labels.get(session.keys[index], prediction), session.task)

    for word in search.casefold().split():
        indices = [index for index in indices if word in session.entries[index].text.casefold()]
    if class_name:
        indices = list(filter(is_in_class, indices))
    if order == "table":
        indices.sort(key=lambda index: session.entries[index].row_number)
    elif order and pool:
        confidences = dict(enumerate(pool.predictions.confidence.tolist()))
        indices.sort(key=lambda index: confidences.get(index, 0), reverse=order == "most_confident")
    with session.lock:
        rows = _serialize_rows(session, indices[offset : offset + PAGE_SIZE], pool)
    return {"kind": kind, "totalCount": len(indices), "rows": rows}


def cluster_rows(session: LabellingSession, out_of_scope: bool, cluster_count: int | None) -> Json:
    """Cluster the unlabelled encoded texts or, with `out_of_scope`, those labelled or predicted as out of scope."""
    with session.lock:
        labels = session.state.labels
        encoded_keys = session.keys[: session.active_learner.encoded_count]
        if out_of_scope:
            indices = [index for index, key in enumerate(encoded_keys) if labels.get(key) == session.task.other]
            indices += _select_rows(session, "out_of_scope", session.pool_predictions)
        else:
            indices = [index for index, key in enumerate(encoded_keys) if key not in labels]
    indices = indices[:MAX_CLUSTERING_TEXTS]
    if len(indices) < MIN_CLUSTERING_TEXTS:
        raise BilingualError(
            f"Finding groups requires at least {MIN_CLUSTERING_TEXTS} matching texts; {len(indices)} are encoded.",
            f"查找分组至少需要 {MIN_CLUSTERING_TEXTS} 条这样的文本，目前只有 {len(indices)} 条已编码。",
        )

    bodies, features = session.active_learner.encode_bodies(indices)
    projection = PcaProjection.fit(features, session.active_learner.trainer.settings)
    clusters = find_clusters(bodies, projection.transform(features), cluster_count)

    def serialize_cluster(cluster: TextCluster) -> Json:
        example_indices = [indices[member] for member in cluster.member_indices[:EXAMPLES_PER_CLUSTER]]
        return {
            "name": cluster.name,
            "keywords": cluster.keywords,
            "size": len(cluster.member_indices),
            "rows": _serialize_rows(session, example_indices, None),
        }

    with session.lock:
        return {"textCount": len(bodies), "clusters": list(map(serialize_cluster, clusters))}


def _select_rows(session: LabellingSession, kind: RowKind, pool: PoolPredictions | None) -> list[int]:
    """Return the indices of the texts of `kind`, in that kind's default order."""
    state = session.state
    match kind:
        case "all":
            return sorted(range(len(session.keys)), key=lambda index: session.entries[index].row_number)
        case "label_issue":
            return list(_find_label_issues(session, pool))
        case "predicted" | "out_of_scope":
            if not pool:
                return []
            indices = np.argsort(-pool.predictions.confidence, kind="stable")
            if kind == "out_of_scope":
                indices = indices[pool.predictions.out_of_scope[indices]]
            return [index for index in indices.tolist() if session.keys[index] not in state.labels]
        case "labelled":
            keys = [key for key in reversed(state.labels) if key not in state.bulk_keys]
        case "bulk":
            keys = [key for key in reversed(state.labels) if key in state.bulk_keys]
        case "conflict":
            keys = list(session.table.find_conflicts())
        case "skipped":
            keys = sorted(state.skipped_keys)
    return [session.index_by_key[key] for key in keys if key in session.index_by_key]


def _find_label_issues(session: LabellingSession, pool: PoolPredictions | None) -> dict[int, str]:
    """Return the out-of-fold prediction of each possibly mislabelled text by index, the most likely error first."""
    if not pool:
        return {}
    predictions = {}
    for issue in pool.model.report.suspects:
        key = session.keys[issue.row]
        if session.state.labels.get(key) == issue.label and key not in session.state.confirmed_keys:
            predictions[issue.row] = issue.prediction
    return predictions


def _serialize_rows(session: LabellingSession, indices: list[int], pool: PoolPredictions | None) -> list[Json]:
    """Serialize the texts at `indices`. A `prediction` is never in-sample, which would only repeat the label."""
    state = session.state
    conflicts = session.table.find_conflicts()
    issue_predictions = _find_label_issues(session, pool)
    max_characters = session.active_learner.trainer.user_settings.text.max_characters
    rows = []
    for index in indices:
        entry = session.entries[index]
        key = session.keys[index]
        row: Json = {
            "key": key,
            "number": entry.row_number,
            "text": entry.text[:max_characters],
            "label": state.labels.get(key),
            "isBulk": key in state.bulk_keys,
            "conflicts": conflicts[key][:MAX_CONFLICT_ROWS] if key in conflicts else None,
            "topClasses": [],
        }
        prediction = issue_predictions.get(index)
        confidence = None
        if pool and index < len(pool.predicted_labels):
            top_indices = np.argsort(-pool.predictions.probabilities[index])[:TOP_CLASS_COUNT]
            top_names = (pool.predictions.classes[class_index] for class_index in top_indices)
            row["topClasses"] = [name for name in top_names if name in state.classes]
            # Until the next fit, the training set still contains a label that has just been undone.
            is_in_sample = not session.is_model_current and pool.model.is_training_text([entry.text])[0]
            if not state.has_human_label(key) and not is_in_sample:
                prediction = pool.predicted_labels[index]
                if prediction != session.task.other:
                    confidence = pool.predictions.confidence.item(index)
        # A predicted class may have been renamed or removed since the fit.
        if prediction and set(flatten_labels([prediction], session.task)) <= state.classes.keys():
            row |= {"prediction": prediction, "confidence": confidence}
        rows.append(row)
    return rows


def _serialize_next_row(session: LabellingSession, random_only: bool, row_key: str | None) -> Json | None:
    if row_key in session.index_by_key:
        index, is_random = session.index_by_key[row_key], False
    elif query := session.select_next_row(random_only):
        index, is_random = query
    else:
        return None
    return _serialize_rows(session, [index], session.pool_predictions)[0] | {"isRandom": is_random}


def _serialize_classes(session: LabellingSession) -> list[Json]:
    state = session.state
    total_counts = Counter(flatten_labels(list(state.labels.values()), session.task))
    bulk_counts = Counter(flatten_labels([state.labels[key] for key in state.bulk_keys], session.task))
    return [
        {
            "name": name,
            "description": description,
            "rowCount": total_counts[name] - bulk_counts[name],
            "bulkRowCount": bulk_counts[name],
        }
        for name, description in state.classes.items()
    ]


def _serialize_estimate(estimate: AccuracyEstimate) -> Json:
    return {
        "accuracy": estimate.accuracy,
        "interval": estimate.accuracy_interval,
        "rowCount": estimate.rows,
        "majorityAccuracy": estimate.majority_accuracy,
        "isRandomSample": estimate.is_random_sample,
    }


def _serialize_churn(churn: PredictionChurn) -> Json:
    return {
        "labelCount": churn.label_count,
        "changedFraction": churn.changed_fraction,
        "hasConverged": churn.has_converged,
    }


def _serialize_error(error: BaseException) -> Json:
    """Return the English message as `detail`, and the Chinese one, if `error` has it, as `chinese`."""
    return {"detail": summarize_error(error), "chinese": error.chinese if isinstance(error, BilingualError) else None}


def _apply_and_summarize_event(session: LabellingSession, event: Event) -> Json:
    """Apply `event` and return its summary or, for an UndoEvent, the reverted event's. The caller holds the lock."""
    state = session.state
    if isinstance(event, DescribeEvent) and not event.is_new and event.name not in state.classes:
        raise BilingualError(  # the event would add the class again
            f"The class {event.name!r} was renamed or removed in another tab.",
            f"类别“{event.name}”已在另一个标签页中改名或删除。",
        )
    previous_event = state.applied_events[-1] if state.applied_events else event
    previous_classes = set(state.classes)
    session.apply_event(event)
    if isinstance(event, UndoEvent):
        return _summarize_event(session, previous_event, set(state.classes)) | {"isUndo": True}
    summary = _summarize_event(session, state.applied_events[-1], previous_classes)
    if isinstance(event, LabelEvent):
        summary["staleRowCount"] = len(event.rows) - summary["rowCount"]
    return summary


def _summarize_event(session: LabellingSession, event: Event, previous_classes: Set[str]) -> Json:
    """Summarize an applied event for the footer. The summary has a `key` if the event concerns exactly one text."""

    def locate_row(key: str) -> Json:
        if key not in session.index_by_key:
            return {}
        return {"key": key, "number": session.entries[session.index_by_key[key]].row_number}

    match event:
        case LabelEvent():
            summary = {"kind": "bulk" if event.source == "bulk" else "label", "rowCount": len(event.rows)}
            if not event.rows and event.classes:
                return summary | {"kind": "add", "name": ", ".join(event.classes)}
            if len(event.rows) == 1 and event.source != "bulk" and (location := locate_row(*event.rows)):
                return summary | location | {"label": event.rows[location["key"]]}
            return summary
        case SkipEvent():
            return {"kind": "skip"} | locate_row(event.row)
        case DescribeEvent():
            return {"kind": "describe" if event.name in previous_classes else "add", "name": event.name}
        case RenameEvent():
            kind = "merge" if event.to in previous_classes else "rename"
            return {"kind": kind, "name": event.name, "newName": event.to}
        case RemoveEvent():
            return {"kind": "remove", "name": event.name}
    raise ValueError(f"Expected an event from LabelState.applied_events, got {type(event).__name__}.")


def _export_artifact(session: LabellingSession, artifact: str) -> Json:
    """Run an export. Return its path or its error, with the session's version when it started."""
    version = session.version
    try:
        path = EXPORTERS[artifact](session)
    except Exception as error:
        if not isinstance(error, VptError):
            logger.exception("Exporting the %s failed.", artifact)
        return {"version": version, "error": _serialize_error(error)}
    return {"version": version, "path": str(path), "fileName": path.name}
