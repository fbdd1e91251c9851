"""Overwrite protection: without `force`, a command replaces only its own unmodified output."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from vpt_pipeline.config.paths import get_state_directory
from vpt_pipeline.errors import BilingualError, VptError
from vpt_pipeline.storage.files import find_existing_ancestor, is_scratch_directory, write_atomically
from vpt_pipeline.storage.hashing import hash_file, hash_values

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Output:
    """An output path that the user chose, and the command that writes it.

    A format such as CSV cannot record its writer, so each write creates a marker file in the state directory.
    """

    path: Path
    command: str
    force: bool = False
    force_option: str = "--force"  # how the caller's interface spells `force`, for error messages

    def check_writable(self, *input_paths: Path | None) -> None:
        """Raise `VptError` if `path` cannot or must not be written. Call this before any expensive work."""
        for input_path in input_paths:
            if input_path and input_path.exists() and self.path.exists() and self.path.samefile(input_path):
                raise VptError(f"Writing {self.path} would overwrite the input {input_path}. Choose another path.")
        directory = find_existing_ancestor(self.path)
        if not (directory.is_dir() and os.access(directory, os.W_OK)):
            raise VptError(f"Cannot write {self.path}: {directory} is not a writable directory. Choose another path.")
        if not self.path.exists():
            return
        self._check_file_type()
        self._check_unlocked()
        if not self.is_replaceable():
            raise VptError(
                f"{self.path} exists, and `{self.command}` did not write it or it has changed since. "
                f"Choose another path, or pass {self.force_option} to overwrite it."
            )

    def is_replaceable(self) -> bool:
        """Return whether `force` is set, or `path` is missing, empty or this command's unmodified output."""
        return self.force or not self.path.exists() or self._is_empty() or self._is_unmodified_output()

    @contextmanager
    def write_atomically(self) -> Iterator[Path]:
        """Yield a temporary path. On success, the file written there replaces `path`, and its marker is created."""
        with write_atomically(self.path) as temporary_path:
            yield temporary_path
            self.check_writable()  # the existing file may have been edited during the work
            old_marker = self.get_marker_path(self.path) if self.path.exists() else None
            new_marker = self.get_marker_path(temporary_path)
            try:
                new_marker.parent.mkdir(parents=True, exist_ok=True)
                new_marker.touch()
            except OSError as error:
                logger.warning(
                    "Cannot record the hash of %s, so overwriting it will require %s: %s.",
                    self.path,
                    self.force_option,
                    error,
                )
        if old_marker and old_marker != new_marker and old_marker.exists():
            old_marker.unlink(missing_ok=True)

    def write_bytes(self, data: bytes) -> None:
        with self.write_atomically() as temporary_path:
            temporary_path.write_bytes(data)

    def get_marker_path(self, content_path: Path) -> Path:
        """Return the path of the marker for `command` having written the contents of `content_path` to `path`."""
        key = hash_values(str(self.path.resolve()), self.command, hash_file(content_path))
        return get_state_directory() / "written" / key[:32]

    def _check_file_type(self) -> None:
        if not self.path.is_file():
            raise VptError(f"{self.path} is a directory or a device. Choose the path of a regular file.")

    def _check_unlocked(self) -> None:
        """Raise if the file cannot be opened for writing. On Windows, Excel's lock would make the final rename fail."""
        if not self.path.is_file():
            return
        try:
            self.path.open("r+b").close()
        except PermissionError:
            raise BilingualError(
                f"Cannot write {self.path}: it is open in another program, such as Excel, or it is read-only. "
                "Close it, or choose another name.",
                f"无法写入 {self.path}：该文件已在 Excel 等程序中打开，或为只读文件。请关闭它，或换一个文件名。",
            ) from None

    def _is_empty(self) -> bool:
        if self.path.is_dir():
            return all(map(is_scratch_directory, self.path.iterdir()))
        return self.path.stat().st_size == 0

    def _is_unmodified_output(self) -> bool:
        return self.get_marker_path(self.path).exists()
