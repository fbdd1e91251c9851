"""The results of finished cells, stored as JSON Lines. A study resumes from this file on any machine."""

import json
from pathlib import Path
from typing import Any

from filelock import FileLock

from vpt_pipeline.config.paths import get_state_directory
from vpt_pipeline.errors import VptError
from vpt_pipeline.storage.artifact import FORMAT_VERSION
from vpt_pipeline.storage.files import write_text
from vpt_pipeline.storage.hashing import hash_values

RESULTS_FILENAME = "cells.jsonl"

type CellResult = dict[str, Any]


def load_cell_results(directory: Path) -> dict[str, CellResult]:
    """Return the results in `directory` by cell key, or an empty dictionary if it has no results file."""
    path = directory / RESULTS_FILENAME
    if not path.exists():
        return {}
    try:
        results = [json.loads(line) for line in path.read_bytes().splitlines() if line.strip()]
        has_newer_format = any(result["format"] > FORMAT_VERSION for result in results)
        results_by_key = {result["key"]: result for result in results}
    except ValueError, KeyError, TypeError:
        raise VptError(f"{path} is corrupt. Repair it, or delete it to rerun every cell.") from None
    if has_newer_format:
        raise VptError(f"{path} was written by a newer release. Upgrade vpt-pipeline.")
    return results_by_key


def save_cell_result(directory: Path, result: CellResult) -> None:
    """Add or replace `result`. The whole file is rewritten atomically, so a killed process leaves no partial line."""
    lock_path = get_state_directory() / f"study-{hash_values(str(directory.resolve()))[:16]}.lock"
    with FileLock(lock_path):
        results = load_cell_results(directory)
        results[result["key"]] = {"format": FORMAT_VERSION} | result
        lines = (json.dumps(value, ensure_ascii=False) + "\n" for value in results.values())
        write_text(directory / RESULTS_FILENAME, "".join(lines))
