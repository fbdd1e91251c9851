"""The record of the project's last run, from which Kedro-Viz previews every dataset."""

from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError


class LastRun(BaseModel):
    """The inputs and files of one run."""

    inputs: dict[str, tuple[str, str]]  # the class name of each `InputDataset` -> its content and its file path
    paths: dict[str, Path]  # the file name of each dataset -> the path of the version that the run used

    def get_path(self, filename: str) -> Path:
        if filename not in self.paths:
            raise FileNotFoundError(f"The last run has no {filename}.")
        return self.paths[filename]


def read_last_run(metadata: dict[str, Any] | None) -> LastRun | None:
    """Return the record at the path `metadata["last_run"]`, or None if there is no such path or no valid record."""
    if not (path := (metadata or {}).get("last_run")):
        return None
    try:
        return LastRun.model_validate_json(Path(path).read_bytes())
    except OSError, ValidationError:
        return None
