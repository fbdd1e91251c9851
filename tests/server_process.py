"""Helpers that run `vpt serve` or `vpt label` in a subprocess on loopback, and send requests to it."""

import json
import re
import subprocess
import sys
import urllib.error
import urllib.request
from contextlib import contextmanager


@contextmanager
def spawn_server(*arguments, program=("-m", "vpt_pipeline"), port=0):
    """Run Python with `program` and `arguments`. Yield the process and the first URL that it prints, then kill it."""
    command = [sys.executable, *program, *map(str, arguments), f"--port={port}"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, encoding="utf-8") as process:
        try:
            url = next(match[0] for line in process.stdout if (match := re.search(r"http://\S+", line)))
            yield process, url
        finally:
            process.kill()


def send_request(url, body=None, **headers):
    """Send a GET, or a POST if there is a `body`. Return the status and the response body, parsed if it is JSON."""
    data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
    try:
        response = urllib.request.urlopen(urllib.request.Request(url, data, headers))
    except urllib.error.HTTPError as error:
        response = error
    with response:
        content = response.read()
        is_json = "json" in response.headers["Content-Type"]
        return response.status, json.loads(content) if is_json else content
