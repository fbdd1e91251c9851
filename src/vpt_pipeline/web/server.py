"""HTTP infrastructure of both apps: listening, host validation, static files, and limits on request time and memory."""

import asyncio
import mimetypes
import re
import socket
from codecs import BOM_UTF8
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import suppress
from ipaddress import ip_address
from itertools import islice
from pathlib import Path
from typing import Any, Self

import h11
import uvicorn
from fastapi import FastAPI, HTTPException, Request
from fastapi.middleware.trustedhost import TrustedHostMiddleware
from fastapi.responses import FileResponse, Response
from fastapi.staticfiles import StaticFiles
from pydantic import BaseModel, ValidationError
from starlette.requests import ClientDisconnect
from uvicorn.protocols.http.h11_impl import H11Protocol

from vpt_pipeline.errors import VptError, format_list

LOOPBACK_HOST = "127.0.0.1"
STATIC_DIRECTORY = Path(__file__).with_name("static")
NO_TELEMETRY: Any = {"tracing": False, "metrics": False, "logs": False, "auto_configure": False}

MAX_BODY_BYTES = 4 * 2**20
MAX_JSON_ITEMS = 200_000  # keys and values; parsing takes up to 300 bytes for each
MAX_RESERVED_BYTES = 64 * 2**20  # for all uploads in progress and all texts that are queued for the model
MAX_LISTED_ERRORS = 1000  # listing takes about 1 kB for each validation error
REQUEST_TIMEOUT_SECONDS = 30.0  # for the headers, and again for the body
DISCARD_TIMEOUT_SECONDS = 3.0  # for the rest of a rejected body
SHUTDOWN_TIMEOUT_SECONDS = 300  # for requests in progress

_NO_CACHE_HEADERS = {"Cache-Control": "no-cache"}
_CONTENT_SECURITY_POLICY = "default-src 'self'; img-src data:; frame-ancestors 'none'; base-uri 'none'"
_STATUS_BY_ERROR_TYPE = {"json_invalid": 400, "too_long": 413}
# A string, the start of an array or object, or another scalar. An unclosed string matches too, so the scan is linear.
_JSON_ITEM_PATTERN = re.compile(rb'"(?:[^"\\]++|\\.)*+"?|[\[{]|[^\s\[\]{},:"]++', re.DOTALL)


def open_listener(host: str, port: int) -> socket.socket:
    """Return a listening socket. Call this before loading a model, so that a port in use is reported immediately."""
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise VptError(f"Cannot listen on {host}, port {port}: {error.strerror}. Choose another with --port.") from None
    # asyncio does not disable Nagle's algorithm for this socket, which would delay responses by 40 ms.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def get_base_url(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    if ":" in host:
        host = f"[{host}]"
    return f"http://{host}:{port}"


def run_server(
    app: FastAPI, listener: socket.socket, on_startup: Callable[[], None], allowed_hosts: Sequence[str] = ()
) -> None:
    """Serve `app` until Ctrl-C or SIGTERM, and then finish the requests in progress.

    On loopback, or with `allowed_hosts`, the Host header must be one of those, a loopback name or the bound address.
    """
    host = listener.getsockname()[0]
    if ip_address(host).is_loopback or allowed_hosts:
        # Prevent DNS rebinding, by which another site's page could read the responses.
        trusted_hosts = ["localhost", LOOPBACK_HOST, host, f"[{host}]", *allowed_hosts]
        app.add_middleware(TrustedHostMiddleware, allowed_hosts=trusted_hosts, www_redirect=False)
    app.router.on_startup.append(on_startup)
    config = uvicorn.Config(
        app, http=_TimeoutProtocol, log_level="warning", timeout_graceful_shutdown=SHUTDOWN_TIMEOUT_SECONDS, ws="none"
    )
    with suppress(KeyboardInterrupt):  # uvicorn raises the signal again after it has shut down
        uvicorn.Server(config).run([listener])


class _TimeoutProtocol(H11Protocol):
    """Closes a connection that stalls outside a request handler, for which uvicorn has no timeout.

    The base class is h11's because it limits the size of the headers, and httptools does not.
    """

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._timer = self.loop.call_later(REQUEST_TIMEOUT_SECONDS, self._abort_if_stalled)

    def on_response_complete(self) -> None:
        self._timer.cancel()
        self._timer = self.loop.call_later(REQUEST_TIMEOUT_SECONDS, self._abort_if_stalled)
        super().on_response_complete()

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        super().connection_lost(exc)

    def send_400_response(self, msg: str) -> None:
        """Respond only once to a malformed body. Otherwise the handler would respond too, and h11 would raise."""
        if self.cycle:
            self.cycle.disconnected = True
        with suppress(h11.LocalProtocolError):
            super().send_400_response(msg)
        self.transport.close()

    def _abort_if_stalled(self) -> None:
        if self.cycle is None or self.cycle.response_complete:
            self.transport.abort()


def mount_page(app: FastAPI, file_name: str) -> None:
    """Serve `static/file_name` at /, with a Content Security Policy that forbids external resources and framing."""
    headers = {"Content-Security-Policy": _CONTENT_SECURITY_POLICY} | _NO_CACHE_HEADERS
    mimetypes.add_type("text/javascript", ".js")  # Windows may map it to text/plain, which browsers do not execute
    app.add_api_route("/", lambda: FileResponse(STATIC_DIRECTORY / file_name, headers=headers), include_in_schema=False)
    app.mount("/static", _RevalidatedStaticFiles(directory=STATIC_DIRECTORY))


class _RevalidatedStaticFiles(StaticFiles):
    """Makes browsers revalidate each file, so that they never mix cached and new modules after an upgrade."""

    def file_response(self, *args: Any, **kwargs: Any) -> Response:
        response = super().file_response(*args, **kwargs)
        response.headers.update(_NO_CACHE_HEADERS)
        return response


class MemoryReservation:
    """One request's part of this process's `MAX_RESERVED_BYTES`, released on exit. Only the event loop may use it."""

    total_bytes = 0

    def __enter__(self) -> Self:
        self._byte_count = 0
        return self

    def __exit__(self, *exception_info: object) -> None:
        MemoryReservation.total_bytes -= self._byte_count

    def add_bytes(self, byte_count: int) -> None:
        """Reserve `byte_count` more bytes, or raise HTTPException with status 503."""
        if MemoryReservation.total_bytes + byte_count > MAX_RESERVED_BYTES:
            raise HTTPException(503, "Too many requests are in progress. Retry later.", {"Retry-After": "1"})
        MemoryReservation.total_bytes += byte_count
        self._byte_count += byte_count


async def read_json[BodyT: BaseModel](request: Request, schema: type[BodyT]) -> BodyT:
    """Parse the request body as `schema`, regardless of its Content-Type.

    Unlike FastAPI's own validation, the HTTPException for an invalid body does not echo that body.
    """
    body = await _read_body(request)
    _check_json_item_count(body)
    try:
        return schema.model_validate_json(body.removeprefix(BOM_UTF8))
    except ValidationError as error:
        status, message = _describe_validation_error(error)
    # Raised outside the `except` block, so that it keeps no reference to the validation errors.
    raise HTTPException(status, message)


async def _read_body(request: Request) -> bytearray:
    """Return the body, or raise HTTPException: 400 if incomplete, 408 on timeout, 413 if too large, 503 if busy."""
    body = bytearray()
    chunks = request.stream()
    try:
        _check_body_size(int(request.headers.get("content-length", 0)))
        with MemoryReservation() as reservation:
            async with asyncio.timeout(REQUEST_TIMEOUT_SECONDS):
                async for chunk in chunks:
                    _check_body_size(len(body) + len(chunk))
                    reservation.add_bytes(len(chunk))
                    body += chunk
    except ClientDisconnect:
        raise HTTPException(400, "The connection closed before the end of the request body.") from None
    except TimeoutError:
        message = f"The request body did not arrive within {REQUEST_TIMEOUT_SECONDS:g} seconds."
        raise HTTPException(408, message, {"Connection": "close"}) from None
    except HTTPException:
        body.clear()
        if "expect" not in request.headers:
            await _discard_chunks(chunks)
        raise
    return body


async def _discard_chunks(chunks: AsyncIterator[bytes]) -> None:
    """Drain a rejected body, so that a client that is still uploading gets the response and not a connection reset."""
    with suppress(ClientDisconnect, TimeoutError):
        async with asyncio.timeout(DISCARD_TIMEOUT_SECONDS):
            async for _ in chunks:
                pass


def _check_body_size(byte_count: int) -> None:
    if byte_count > MAX_BODY_BYTES:
        raise HTTPException(413, f"The request body exceeds {MAX_BODY_BYTES:,} bytes. Split it into smaller requests.")


def _check_json_item_count(body: bytearray) -> None:
    """Raise status 413 above `MAX_JSON_ITEMS`, because pydantic builds the whole document before it checks a limit."""
    if next(islice(_JSON_ITEM_PATTERN.finditer(body), MAX_JSON_ITEMS, None), None):
        message = f"The request body exceeds {MAX_JSON_ITEMS:,} JSON keys and values. Split it into smaller requests."
        raise HTTPException(413, message)


def _describe_validation_error(error: ValidationError) -> tuple[int, str]:
    """Return the HTTP status for `error`, and a message of bounded length."""
    if error.error_count() > MAX_LISTED_ERRORS:
        return 422, f"The request body has {error.error_count():,} unknown keys or invalid values."
    details = error.errors(include_input=False)
    causes = []
    for detail in details:
        location = ".".join(map(str, detail["loc"]))[:60] or "The body"
        causes.append(f"{location}: {detail['msg'][:200]}")
    return _STATUS_BY_ERROR_TYPE.get(details[0]["type"], 422), f"{format_list(causes, 3)}."
