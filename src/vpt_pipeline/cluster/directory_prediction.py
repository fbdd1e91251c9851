"""Classify every table in a directory, with one idempotent Dask task per file.

Each output is written atomically, and then recorded as finished inside the output directory. A run that is killed at
any point can therefore be resumed from any machine, without missing or duplicate rows.
"""

import json
import logging
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any
from uuid import uuid4

from distributed import Client, KilledWorker, as_completed

from vpt_pipeline.classifier.model import Model
from vpt_pipeline.classifier.persistence import compute_model_digest, load_model
from vpt_pipeline.classifier.table_inference import predict_table
from vpt_pipeline.cluster.client import open_dask_client
from vpt_pipeline.config.resources import get_available_memory, get_cpu_count
from vpt_pipeline.errors import VptError, format_list, wrap_import_errors, wrap_worker_errors
from vpt_pipeline.progress import create_progress_bar
from vpt_pipeline.storage.files import remove_stale_scratch_directories, write_text
from vpt_pipeline.storage.hashing import hash_file, hash_values
from vpt_pipeline.storage.outputs import Output
from vpt_pipeline.tables import TableFile, check_table_output
from vpt_pipeline.tables.grid import INPUT_SUFFIXES
from vpt_pipeline.tables.writing import get_output_suffix

logger = logging.getLogger(__name__)

_STATE_DIRECTORY = ".vpt"  # in the output directory; Parquet dataset readers skip names that start with a dot
_HIDDEN_PREFIXES = (".", "_", "~$")  # covers Spark's _SUCCESS and Excel's lock files
_MEMORY_BYTES_PER_WORKER = 1.5e9  # enough for the default encoders
_ALLOWED_WORKER_DEATHS = 1  # per submitted task on a local cluster; a file is submitted at most twice


@dataclass(frozen=True)
class JobConfig:
    """The model and the options that determine the output for an input file."""

    model_directory: Path
    model_digest: str
    overrides: tuple[tuple[str, Any], ...]
    text_column: str | None
    explain: bool


@dataclass(frozen=True)
class FileResult:
    """The prediction counts for one file."""

    row_count: int
    unsure_count: int
    truncated_count: int
    notes: list[str]
    was_up_to_date: bool  # an earlier run had written the output


@dataclass
class DirectorySummary:
    """The results of all files. `str()` formats everything except `failures`."""

    results: list[FileResult] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)

    def add_result(self, filename: str, result: FileResult) -> None:
        self.results.append(result)
        self.notes += [f"{filename}: {note}" for note in result.notes]

    def __str__(self) -> str:
        row_count = sum(result.row_count for result in self.results)
        unsure_count = sum(result.unsure_count for result in self.results)
        summary = f"Classified {row_count:,} rows in {len(self.results):,} files: {unsure_count:,} unsure."
        if up_to_date_count := sum(result.was_up_to_date for result in self.results):
            summary += f" {up_to_date_count:,} file(s) were already up to date."
        if truncated_count := sum(result.truncated_count for result in self.results):
            summary += f" {truncated_count:,} long text(s) were truncated."
        return "\n".join([*sorted(self.notes), summary])


@dataclass(frozen=True)
class _PortableOutput(Output):
    """An output whose marker is stored in the output directory, so it is valid on any machine and after a move."""

    output_directory: Path = Path()

    @property
    def relative_path(self) -> str:
        return self.path.relative_to(self.output_directory).as_posix()

    @property
    def record_path(self) -> Path:
        """The JSON file that records the inputs, the hash and the counts of the finished output."""
        return self.output_directory / _STATE_DIRECTORY / "finished" / f"{hash_values(self.relative_path)[:32]}.json"

    def get_marker_path(self, content_path: Path) -> Path:
        marker_name = hash_values(self.relative_path, hash_file(content_path))[:32]
        return self.output_directory / _STATE_DIRECTORY / "written" / marker_name


@dataclass(frozen=True)
class _FileJob:
    config: JobConfig
    input_file: TableFile
    output: _PortableOutput

    def run(self) -> FileResult:
        """Classify the file on a worker, unless its output is up to date."""
        with wrap_worker_errors(), wrap_import_errors():
            if not self.input_file.path.is_file():
                raise VptError(
                    f"{self.input_file.path} does not exist on a worker. "
                    "Mount the input and output directories at the same paths on every worker."
                )
            inputs_digest = self._hash_inputs()
            record = self._load_valid_record(inputs_digest)
            counts = (record or self._predict(inputs_digest))["counts"]
        return FileResult(counts["rows"], counts["unsure"], counts["cut"], counts["notes"], record is not None)

    def _hash_inputs(self) -> str:
        # Existing records depend on these keys. The model is identified by its digest, so that it may be moved.
        options = {
            "model": None,
            "digest": self.config.model_digest,
            "changes": self.config.overrides,
            "text_column": self.config.text_column,
            "explained": self.config.explain,
        }
        return hash_values(hash_file(self.input_file.path), self.input_file.sheet, self.input_file.encoding, options)

    def _load_valid_record(self, inputs_digest: str) -> dict[str, Any] | None:
        """Return the stored record if it matches both `inputs_digest` and the current output file."""
        if not (self.output.record_path.exists() and self.output.path.exists()):
            return None
        record = json.loads(self.output.record_path.read_bytes())
        is_valid = record["sources"] == inputs_digest and record["output"] == hash_file(self.output.path)
        return record if is_valid else None

    def _predict(self, inputs_digest: str) -> dict[str, Any]:
        """Write the output file and then its record, and return the record."""
        model = _load_cached_model(self.config)
        counts = predict_table(model, self.input_file, self.output, self.config.text_column, self.config.explain)
        record = {
            "sources": inputs_digest,
            "output": hash_file(self.output.path),
            "counts": {
                "rows": counts.row_count,
                "unsure": counts.unsure_count,
                "cut": counts.truncated_count,
                "notes": counts.notes,
            },
        }
        write_text(self.output.record_path, json.dumps(record))
        return record


@lru_cache(maxsize=1)
def _load_cached_model(config: JobConfig) -> Model:
    """Load the model once per worker process, and verify its digest."""
    model = load_model(config.model_directory, dict(config.overrides))
    if compute_model_digest(config.model_directory) != config.model_digest:
        raise VptError(f"The model {config.model_directory} was modified during this run. Rerun the command.")
    return model


def predict_directory(
    config: JobConfig,
    source: TableFile,
    output_directory: Path,
    force: bool,
    scheduler_address: str | None,
    worker_count: int | None,
) -> DirectorySummary:
    """Classify each table under the directory `source.path`, with the sheet and encoding of `source`.

    A file that fails is listed in the summary's `failures`, and does not stop the others.
    """
    model = load_model(config.model_directory, dict(config.overrides))
    jobs, notes = _create_jobs(config, source, output_directory.resolve(), force)
    summary = DirectorySummary(notes=notes)
    if not scheduler_address:
        _prefetch_encoders(model)
    cores_per_worker = 1 if worker_count else None
    if not worker_count:
        max_workers_in_memory = int(get_available_memory() // _MEMORY_BYTES_PER_WORKER)
        worker_count = max(1, min(get_cpu_count(), len(jobs), max_workers_in_memory))

    with (
        open_dask_client(scheduler_address, worker_count, cores_per_worker, _ALLOWED_WORKER_DEATHS) as client,
        create_progress_bar(len(jobs), "Classifying", "files") as progress_bar,
    ):
        if not client.nthreads():
            logger.warning("Waiting for a worker to connect to %s.", scheduler_address)
        # Dask counts a worker's death against every task queued on it, so each of those is retried in isolation.
        for job in _run_jobs(client, jobs, summary, progress_bar.update):
            if _run_jobs(client, [job], summary, progress_bar.update):
                reason = "every worker that ran it died, possibly for lack of memory."
                summary.failures.append(f"{job.output.relative_path}: {reason}")
                progress_bar.update()
    for directory in {job.output.path.parent for job in jobs}:
        remove_stale_scratch_directories(directory)
    return summary


def _run_jobs(
    client: Client, jobs: list[_FileJob], summary: DirectorySummary, on_done: Callable[[], object]
) -> list[_FileJob]:
    """Run `jobs` and add their results to `summary`. Return those that Dask abandoned after worker deaths."""
    task_keys = [f"predict-{uuid4().hex}" for _ in jobs]
    jobs_by_future = dict(zip(client.map(_FileJob.run, jobs, key=task_keys), jobs, strict=True))
    abandoned_jobs = []
    for future in as_completed(jobs_by_future):
        job = jobs_by_future.pop(future)
        try:
            summary.add_result(job.output.relative_path, future.result())
        except VptError as error:
            summary.failures.append(f"{job.output.relative_path}: {error}")
        except KilledWorker:
            abandoned_jobs.append(job)
            continue
        finally:
            future.release()
        on_done()
    return abandoned_jobs


def _prefetch_encoders(model: Model) -> None:
    """Download and quantize the model's encoders once, so that the workers find them in the cache."""
    for featurizer in model.featurizers:
        for encoder in featurizer.encoders.values():
            _ = encoder.onnx_files or encoder.checkpoint.directory


def _create_jobs(
    config: JobConfig, source: TableFile, output_directory: Path, force: bool
) -> tuple[list[_FileJob], list[str]]:
    """Return one job per input table, and notes on ignored files.

    The largest files come first, so that none is left to run alone at the end.
    """
    input_directory = source.path.resolve()
    if output_directory.is_file():
        raise VptError(f"--out must be a directory when the input is a directory, but {output_directory} is a file.")
    if output_directory.is_relative_to(input_directory) or input_directory.is_relative_to(output_directory):
        raise VptError(
            f"The output directory {output_directory} and the input directory {input_directory} overlap, "
            "so outputs would be read as inputs. Choose another --out."
        )

    notes = []
    table_paths, other_paths = _list_files(input_directory)
    if not table_paths:
        raise VptError(f"{input_directory} contains no file with a table suffix: {format_list(INPUT_SUFFIXES, 20)}.")
    if other_paths:
        notes.append(f"Skipped files that are not tables: {format_list(other_paths)}.")

    jobs: dict[Path, _FileJob] = {}  # by relative output path
    for input_path in sorted(table_paths, key=lambda path: -(input_directory / path).stat().st_size):
        output_path = input_path.with_suffix(get_output_suffix(input_path))
        if output_path in jobs:
            first_name = jobs[output_path].input_file.path.name
            raise VptError(f"{input_path} and {first_name} would both be written to {output_path}. Rename one.")
        input_file = TableFile(input_directory / input_path, source.sheet, source.encoding)
        output = _PortableOutput(output_directory / output_path, "predict", force, output_directory=output_directory)
        jobs[output_path] = _FileJob(config, input_file, output)
        if not output.path.exists():  # checking an existing output requires hashing it, which the workers do
            check_table_output(output, input_file.path, preserves_workbook=True)

    existing_paths, _ = _list_files(output_directory)
    if unrelated_paths := [path for path in existing_paths if path not in jobs]:
        notes.append(f"{output_directory} also contains tables from outside this run: {format_list(unrelated_paths)}.")
    return list(jobs.values()), notes


def _list_files(directory: Path) -> tuple[list[Path], list[Path]]:
    """Return the sorted relative paths of the tables under `directory`, and of its other non-hidden files."""
    table_paths, other_paths = [], []
    for path in sorted(directory.rglob("*", recurse_symlinks=True)):
        relative_path = path.relative_to(directory)
        if not path.is_file() or any(part.startswith(_HIDDEN_PREFIXES) for part in relative_path.parts):
            continue
        if path.suffix.lower() in INPUT_SUFFIXES:
            table_paths.append(relative_path)
        else:
            other_paths.append(relative_path)
    return table_paths, other_paths
