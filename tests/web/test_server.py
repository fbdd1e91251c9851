"""Timeouts, memory limits, host validation and shutdown, tested on `vpt serve` in a subprocess."""

import json
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from http.client import HTTPResponse
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import urlsplit

import psutil
import pytest
from server_process import send_request, spawn_server

pytestmark = pytest.mark.slow

# The first argument is a file for the standard error stream.
LOW_LIMITS_PROGRAM = """
import os, sys
os.dup2(os.open(sys.argv.pop(1), os.O_WRONLY | os.O_CREAT), 2)
from vpt_pipeline.web import server
server.REQUEST_TIMEOUT_SECONDS = 2
server.DISCARD_TIMEOUT_SECONDS = 1
server.MAX_RESERVED_BYTES = 5 * 2**20
from vpt_pipeline.cli import cli
cli()
"""
SLOW_MODEL_PROGRAM = """
import time
from vpt_pipeline.classifier.model import Model
from vpt_pipeline.cli import cli
original_predict = Model.predict
def predict_slowly(*arguments):
    print("predicting", flush=True)
    time.sleep(0.5)
    return original_predict(*arguments)
Model.predict = predict_slowly
cli()
"""
POST_HEADERS = b"POST /predict HTTP/1.1\r\nHost: localhost\r\n"
INCOMPLETE_POST = POST_HEADERS + b"Content-Length: 99\r\n\r\n{"


@pytest.fixture(scope="module")
def model_directory(distillation_directory):
    return distillation_directory / "student"


@pytest.fixture(scope="module")
def server(model_directory, tmp_path_factory):
    log_path = tmp_path_factory.mktemp("server") / "stderr"
    program = ("-c", LOW_LIMITS_PROGRAM, str(log_path))
    with spawn_server("serve", model_directory, "--allow-host=proxy.example", program=program) as (process, url):
        yield SimpleNamespace(pid=process.pid, url=url, port=urlsplit(url).port, log_path=log_path)


@pytest.fixture
def send_bytes(server):
    """Yield a function that sends bytes on a new connection. The server must then still work, with no traceback."""
    with ExitStack() as stack:

        def send(data):
            connection = stack.enter_context(socket.create_connection(("127.0.0.1", server.port), 20))
            connection.sendall(data)
            return connection

        yield send
    assert send_request(f"{server.url}/predict", {"texts": ["主队绝杀"]})[0] == 200
    assert "Traceback" not in server.log_path.read_text()


def read_status(connection):
    with HTTPResponse(connection) as response:
        response.begin()
        response.read()
        return response.status


def test_dropped_and_half_closed_uploads_log_no_traceback(send_bytes):
    send_bytes(INCOMPLETE_POST).close()
    half_closed = send_bytes(INCOMPLETE_POST)
    half_closed.shutdown(socket.SHUT_WR)
    assert half_closed.recv(1) == b""


def test_malformed_chunks_log_no_traceback(send_bytes):
    headers = b"GET /health HTTP/1.1\r\nHost: localhost\r\nTransfer-Encoding: chunked\r\n\r\n"
    assert read_status(send_bytes(headers + b"no chunk\r\n")) == 400
    connection = send_bytes(headers)
    assert read_status(connection) == 200
    connection.sendall(b"no chunk\r\n")  # after the response
    assert connection.recv(1) == b""


def test_stalled_connections_time_out(send_bytes):
    idle, stalled_in_headers, stalled_in_body = map(send_bytes, [b"", POST_HEADERS, INCOMPLETE_POST])
    reused = send_bytes(POST_HEADERS + b"Content-Length: 0\r\n\r\n")
    assert read_status(reused) == 400
    reused.sendall(POST_HEADERS)
    assert read_status(stalled_in_body) == 408
    assert [connection.recv(1) for connection in (idle, stalled_in_headers, stalled_in_body, reused)] == [b""] * 4


def test_uploads_in_progress_count_towards_the_memory_limit(send_bytes):
    upload = POST_HEADERS + b"Content-Length: 4000000\r\n\r\n" + b" " * 3_000_000
    assert sorted(map(read_status, [send_bytes(upload), send_bytes(upload)])) == [408, 503]


def test_oversized_body_or_header_gets_an_error_status(server, send_bytes):
    assert read_status(send_bytes(POST_HEADERS + b"Expect: 100-continue\r\nContent-Length: 9000000000\r\n\r\n")) == 413
    assert read_status(send_bytes(POST_HEADERS + b"Long: " + b"a" * 100_000)) == 400
    assert send_request(f"{server.url}/predict", b" " * 20_000_000)[0] == 413


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak RSS from /proc")
def test_json_with_many_items_uses_bounded_memory(server):
    url = f"{server.url}/predict"
    initial_rss = psutil.Process(server.pid).memory_info().rss
    for key_count, expected_status in [(90_000, 422), (350_000, 413)]:
        body = json.dumps(dict.fromkeys(map(str, range(key_count)), 0), separators=",:").encode()
        assert send_request(url, body)[0] == expected_status
    assert send_request(url, b'{"texts": [' + b"[[[[]]]]," * 400_000 + b"0]}")[0] == 413
    assert send_request(url, {"texts": ['["a", 1] ' * 100_000]})[0] == 200  # a string is one item
    peak_rss_kib = int(Path(f"/proc/{server.pid}/status").read_text().partition("VmHWM:")[2].split()[0])
    assert peak_rss_kib * 1024 - initial_rss < 120e6


def test_server_listens_on_loopback_by_default(server):
    assert urlsplit(server.url).hostname == "127.0.0.1"


@pytest.mark.parametrize(
    ("host", "expected_status"),
    [
        ("localhost", 200),
        ("proxy.example", 200),
        ("Proxy.example:8443", 200),
        ("sub.proxy.example", 400),
        ("another.example", 400),
    ],
)
def test_host_header_must_be_loopback_or_allowed(server, host, expected_status):
    assert send_request(f"{server.url}/health", Host=host)[0] == expected_status


def test_allow_host_rejects_a_url(run_cli, model_directory):
    output = run_cli("serve", model_directory, "--allow-host=https://proxy.example", expect_failure=True)
    assert "--allow-host" in output
    assert "https://proxy.example" in output


def test_port_in_use_is_reported(run_cli, model_directory, server):
    output = run_cli("serve", model_directory, "--port", server.port, expect_failure=True)
    assert "--port" in output
    assert str(server.port) in output


def test_sigterm_lets_a_running_request_finish(model_directory):
    with (
        spawn_server("serve", model_directory, program=("-c", SLOW_MODEL_PROGRAM)) as (process, url),
        ThreadPoolExecutor() as executor,
    ):
        future = executor.submit(send_request, f"{url}/predict", {"texts": ["主队绝杀"] * 100})
        assert process.stdout.readline() == "predicting\n"
        process.terminate()
        _, response = future.result()
        assert [result["prediction"] for result in response["predictions"]] == ["体育"] * 100
        assert process.wait(20) == 0
