"""Local checkpoints, and downloads from a fake model hub on the loopback interface."""

import hashlib
import json
import os
import re
import shutil
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from vpt_pipeline import VptError
from vpt_pipeline.encoders.checkpoint import Checkpoint, ModelUnavailableError

COMMIT = "a" * 40
MODEL_FILES = {"config.json", "model.safetensors", "vocab.txt", "tokenizer_config.json"}
MODULE_FILES = {"modules.json", "1_Pooling/config.json"}
REPOSITORY_CONTENTS = dict.fromkeys(MODEL_FILES | MODULE_FILES | {"onnx/model.safetensors"}, b"{}")
XET_METADATA = {"xetHash": "b" * 64, "lfs": {"oid": "c" * 64, "size": 2, "pointerSize": 130}}
DOWNLOAD_PROGRAM = "from vpt_pipeline.encoders.checkpoint import Checkpoint; print(Checkpoint.find('me/model').{})"


class FakeHubHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        filename = self.path.partition("?")[0].split("/", 5)[-1]
        authorization = self.headers["Authorization"]
        self.server.requested_files.append(filename)
        self.server.authorizations.add(authorization)
        if self.server.required_token and authorization != f"Bearer {self.server.required_token}":
            self.send_error(401)
            return
        if "/tree/" in self.path:
            body = json.dumps([build_tree_entry(path) for path in REPOSITORY_CONTENTS]).encode()
        else:
            body = REPOSITORY_CONTENTS.get(filename, b"")
        should_fail = filename in self.server.failing_files
        self.send_response(404 if should_fail or not body else 200)
        if not should_fail:
            self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("ETag", f'"{compute_object_id(filename)}"')
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET


def compute_object_id(filename):
    return hashlib.sha1(filename.encode()).hexdigest()


def build_tree_entry(path):
    entry = {"type": "file", "path": path, "size": 2, "oid": compute_object_id(path)}
    return entry | XET_METADATA if "safetensors" in path else entry


def list_downloaded_files(process):
    directory = Path(process.stdout.strip())
    return {path.relative_to(directory).as_posix() for path in directory.rglob("*") if path.is_file()}


@pytest.fixture
def hub():
    with ThreadingHTTPServer(("127.0.0.1", 0), FakeHubHandler) as server:
        server.failing_files = set()
        server.requested_files = []
        server.authorizations = set()
        server.required_token = None
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def download(hub, tmp_path):
    """Print a `Checkpoint` attribute in a subprocess, because `huggingface_hub` reads its environment on import."""

    def run_download(attribute="directory", setup_code="", **variables):
        environment = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
        environment |= {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HOME": str(tmp_path), "NO_PROXY": "*"}
        command = [sys.executable, "-c", setup_code + DOWNLOAD_PROGRAM.format(attribute)]
        return subprocess.run(command, env=environment | variables, capture_output=True, text=True, check=False)

    return run_download


def test_find_rejects_a_directory_without_a_model(tmp_path):
    with pytest.raises(VptError, match=r"config\.json"):
        Checkpoint.find(str(tmp_path))


def test_find_rejects_a_nonexistent_path(tmp_path):
    with pytest.raises(ModelUnavailableError, match="absent"):
        Checkpoint.find(str(tmp_path / "absent"))


@pytest.mark.slow
def test_missing_modules_and_tokenizer_are_downloaded_without_a_cached_file_list(download, tmp_path):
    directory = Path(download().stdout.strip())
    shutil.rmtree(next(tmp_path.rglob("trees")))
    assert list_downloaded_files(download("directory_with_modules")) == MODEL_FILES | MODULE_FILES
    shutil.rmtree(next(tmp_path.rglob("trees")))
    (directory / "vocab.txt").unlink()
    assert "vocab.txt" in list_downloaded_files(download())


@pytest.mark.slow
def test_an_incomplete_download_raises_until_it_is_resumed(hub, download, tmp_path):
    hub.failing_files = {"tokenizer_config.json"}
    for _ in range(2):
        assert "ModelUnavailableError: me/model" in download().stderr
    assert list(tmp_path.rglob("model.safetensors"))
    hub.failing_files = set()
    assert list_downloaded_files(download()) == MODEL_FILES
    hub.requested_files.clear()
    assert download().stderr == ""
    assert hub.requested_files == []


@pytest.mark.slow
def test_a_mirror_serves_xet_files_and_receives_no_hugging_face_token(hub, download, tmp_path):
    (tmp_path / "token").write_text("hf_stored")
    process = download(HF_TOKEN="hf_exported")
    assert hub.authorizations == {None}
    assert list_downloaded_files(process) == MODEL_FILES
    assert "model.safetensors" in hub.requested_files


@pytest.mark.slow
def test_a_private_model_on_a_mirror_requires_the_mirror_token(hub, download, tmp_path):
    (tmp_path / "token").write_text("hf_stored")
    hub.required_token = "for_mirror"
    assert "VPT_MIRROR_TOKEN" in download().stderr.splitlines()[-1]
    assert list_downloaded_files(download(VPT_MIRROR_TOKEN="for_mirror")) == MODEL_FILES
    assert hub.authorizations == {None, "Bearer for_mirror"}


@pytest.mark.slow
def test_download_progress_in_a_pipe_is_plain_lines(download):
    process = download(setup_code="from vpt_pipeline import progress; progress.LOG_INTERVAL_SECONDS = 0; ")
    lines = process.stderr.splitlines()
    assert lines
    assert all(re.fullmatch(r"Downloading me/model: \d+( of \d+)? bytes in [\d:]+", line) for line in lines), lines
