import errno
import os
import stat
import sys
from pathlib import Path

import pytest

from vpt_pipeline.errors import VptError
from vpt_pipeline.storage.files import write_atomically, write_bytes


def test_contents_are_synced_before_the_rename_and_the_directory_after_it(tmp_path, monkeypatch):
    target = tmp_path / "new" / "model"
    synced_before_rename, synced_after_rename = set(), set()

    def record_inode(descriptor):
        inodes = synced_after_rename if target.exists() else synced_before_rename
        inodes.add(os.fstat(descriptor).st_ino)

    monkeypatch.setattr(os, "fsync", record_inode)
    with write_atomically(target) as temporary_path:
        (temporary_path / "onnx").mkdir(parents=True)
        (temporary_path / "onnx" / "weights").write_bytes(b"1")
    expected_paths = [tmp_path, target, target / "onnx", target / "onnx" / "weights"]
    assert synced_before_rename == {path.stat().st_ino for path in expected_paths}
    assert synced_after_rename == {target.parent.stat().st_ino}


def test_failed_sync_keeps_the_old_file(tmp_path, monkeypatch):
    def fail_sync(descriptor):
        raise OSError(errno.EIO, "Input/output error")

    path = tmp_path / "labels.csv"
    path.write_bytes(b"old")
    monkeypatch.setattr(os, "fsync", fail_sync)
    with pytest.raises(VptError, match="Input/output error"):
        write_bytes(path, b"new")
    assert [entry.read_bytes() for entry in tmp_path.iterdir()] == [b"old"]


def test_write_succeeds_if_directory_sync_is_unsupported(tmp_path, monkeypatch):
    def sync_files_only(descriptor):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            raise OSError(errno.EINVAL, "Invalid argument")

    monkeypatch.setattr(os, "fsync", sync_files_only)
    write_bytes(tmp_path / "labels.csv", b"new")
    assert (tmp_path / "labels.csv").read_bytes() == b"new"


@pytest.mark.parametrize(("platform", "expected_mode"), [("linux", 0o700), ("win32", 0o777)])
def test_scratch_directory_gets_no_owner_only_acl_on_windows(tmp_path, monkeypatch, platform, expected_mode):
    """`os.mkdir` sets that ACL on Windows exactly when `mode` is 0o700."""
    modes = {}
    original_mkdir = os.mkdir
    monkeypatch.setattr(os, "mkdir", lambda path, mode: original_mkdir(path, modes.setdefault(Path(path), mode)))
    monkeypatch.setattr(sys, "platform", platform)
    with write_atomically(tmp_path / "out.csv") as temporary_path:
        temporary_path.touch()
    assert modes[temporary_path.parent] == expected_mode
