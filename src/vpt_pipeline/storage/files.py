"""Atomic, durable writes of files and directories."""

import errno
import hashlib
import os
import shutil
import socket
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from secrets import token_hex

import psutil

from vpt_pipeline.errors import VptError

# A scratch directory is named .partial-HOST-PID-RANDOM. On a shared file system, a PID is valid only on its host.
_SCRATCH_PREFIX = ".partial-"
_HOST_SCRATCH_PREFIX = f"{_SCRATCH_PREFIX}{hashlib.sha256(socket.gethostname().encode()).hexdigest()[:8]}-"


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path. On success, the file or directory written there is synced and renamed to `path`."""
    target = path.resolve()  # replace a symbolic link's target, not the link
    with create_scratch_directory(path) as scratch_directory:
        temporary_path = scratch_directory / target.name
        yield temporary_path
        replace_durably(temporary_path, target)


def write_bytes(path: Path, data: bytes) -> None:
    """Write `data` to `path` atomically."""
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(data)


def write_text(path: Path, text: str) -> None:
    """Write `text` to `path` atomically, in UTF-8."""
    write_bytes(path, text.encode())


@contextmanager
def create_scratch_directory(path: Path) -> Iterator[Path]:
    """Yield a temporary directory next to `path`, and therefore on the same file system.

    If the process is killed, the next write to the same parent directory deletes it.
    """
    parent = path.resolve().parent
    # Inside another scratch directory, the outer context reports the failure with the user's path.
    is_nested = any(map(is_scratch_directory, parent.parents))
    with nullcontext() if is_nested else wrap_os_errors(path):
        _create_directories(parent)
        remove_stale_scratch_directories(parent)
        scratch_directory = parent / f"{_HOST_SCRATCH_PREFIX}{os.getpid()}-{token_hex(4)}"
        # On Windows, mode 0o700 (which `tempfile` uses) sets an owner-only ACL that files keep after a rename.
        scratch_directory.mkdir(0o777 if sys.platform == "win32" else 0o700)
        try:
            yield scratch_directory
        finally:
            shutil.rmtree(scratch_directory, ignore_errors=True)


def is_scratch_directory(path: Path) -> bool:
    return path.name.startswith(_SCRATCH_PREFIX)


def remove_stale_scratch_directories(parent: Path) -> None:
    """Delete the scratch directories in `parent` that belong to terminated processes of this host."""
    for directory in parent.glob(f"{_HOST_SCRATCH_PREFIX}*-*"):
        pid = directory.name.removeprefix(_HOST_SCRATCH_PREFIX).partition("-")[0]
        if pid.isdecimal() and not psutil.pid_exists(int(pid)):
            shutil.rmtree(directory, ignore_errors=True)


@contextmanager
def wrap_os_errors(path: Path) -> Iterator[None]:
    """Convert the `OSError` of a failed write, such as to a full disk, to a `VptError` that names `path`."""
    try:
        yield
    except OSError as error:
        raise VptError(f"Cannot write {path}: {error.strerror or error}.") from error


def find_existing_ancestor(path: Path) -> Path:
    """Return the nearest ancestor of `path` that exists."""
    return next(parent for parent in path.absolute().parents if parent.exists())


def replace_durably(source: Path, target: Path) -> None:
    """Rename the file or directory `source` to `target`, syncing the data first and the directory entry afterwards."""
    _sync_tree(source)
    if target.exists():
        shutil.copymode(target, source)  # preserve restricted permissions
    source.replace(target)
    sync_directory(target.parent)


def sync_directory(path: Path) -> None:
    """Flush the entries of the directory `path`, so that a file created or renamed in it survives a power failure."""
    try:
        _sync_path(path, os.O_RDONLY)
    except OSError as error:
        # EACCES: Windows cannot open a directory, nor can POSIX without read permission.
        # EINVAL and ENOTSUP: the file system does not support syncing a directory.
        if error.errno not in (errno.EACCES, errno.EINVAL, errno.ENOTSUP):
            raise


def _sync_tree(path: Path) -> None:
    if path.is_dir():
        for child in path.iterdir():
            _sync_tree(child)
        sync_directory(path)
    else:
        _sync_path(path, os.O_RDWR if sys.platform == "win32" else os.O_RDONLY)  # Windows needs write access


def _sync_path(path: Path, flags: int) -> None:
    descriptor = os.open(path, flags)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _create_directories(path: Path) -> None:
    """Create `path` and its missing parents, and sync each new entry."""
    missing_directories = [directory for directory in (path, *path.parents) if not directory.exists()]
    path.mkdir(parents=True, exist_ok=True)
    for directory in missing_directories:
        sync_directory(directory.parent)
