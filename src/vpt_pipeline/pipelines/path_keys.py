"""The directories of a run's datasets. Each names the dataset, and has a hash of all that determines its contents."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from vpt_pipeline.config.settings import MODEL_SETTING_SUFFIXES, DatasetSpec, Settings
from vpt_pipeline.data.corpus import find_split_tables
from vpt_pipeline.encoders.checkpoint import get_local_revision
from vpt_pipeline.methods import get_method
from vpt_pipeline.methods.vpt.visual_prompts import dump_inversion_settings
from vpt_pipeline.storage.files import write_text
from vpt_pipeline.storage.hashing import hash_file, hash_values
from vpt_pipeline.storage.migrations import omit_newer_settings

# The settings that identify a trial, in addition to those of its method.
_TRIAL_SETTINGS = ("seed", "k", "method", "text", "compute")
_DOWNLOAD_RECORD_PATH = Path(".download", "files.json")  # relative to a benchmark's directory
_MAX_SLUG_CHARACTERS = 40

type _FileState = tuple[str, int, int]  # relative path, size and modification time


class PathKeys:
    """The relative directories for the run that has `settings`, and whose raw files are at `source_path`."""

    def __init__(self, settings: Settings, source_path: Path, spec: DatasetSpec) -> None:
        self._settings = settings
        self._method = get_method(settings.method)
        self._input_settings = settings.model_dump(include={"sheet", "encoding"}, exclude_none=True)
        self._input_settings |= settings.task.training_overrides
        self._user_tables: list[Path] = []
        self._dataset_directory = settings.dataset
        if spec.reader in ("table", "directory"):
            is_directory = spec.reader == "directory"
            self._user_tables = list(find_split_tables(source_path).values()) if is_directory else [source_path]
            stem = source_path.resolve().stem if is_directory else source_path.stem
            self._dataset_directory = f"{_make_slug(stem)}-{hash_values(str(Path(settings.dataset).resolve()))[:6]}"
        self._corpus_digest = self._hash_corpus(source_path, spec)

    def to_dict(self) -> dict[str, str]:
        """Return the directories by the names that the catalog uses."""
        settings = self._settings
        corpus = f"{self._dataset_directory}/{self._corpus_digest[:8]}"
        rows_suffix = f"-rows{settings.test_rows}" if settings.test_rows else ""
        lost_share_suffix = "" if settings.task.lost_share is None else f"-lost{settings.task.lost_share}"
        prompts = self._format_prompts_key()
        backbones = [get_local_revision(name) for name in (settings.backbone, settings.image_encoder) if name]
        return {
            "corpus": corpus,
            "test_set": corpus + rows_suffix,
            "prompts": prompts,
            "inversion": f"{prompts}/{_hash_briefly(self._corpus_digest, backbones)}",
            "trial": self._trial_key,
            "test_embeddings": self._format_embeddings_key() + rows_suffix,
            "report": self._trial_key + rows_suffix + lost_share_suffix,
        }

    def find_model_path(self, project_directory: Path) -> str:
        """Return the path of this trial's model or, if only one of format 1 or 2 exists, the path of that one."""
        paths = [f"data/06_models/{key}/model" for key in (self._trial_key, self._format_legacy_trial_key())]
        return next((path for path in paths if (project_directory / path).exists()), paths[0])

    def _hash_corpus(self, source_path: Path, spec: DatasetSpec) -> str:
        settings = self._settings
        table_paths = self._user_tables or ([source_path] if source_path.is_file() else [])
        if settings.columns.classes:
            table_paths = [*table_paths, Path(settings.columns.classes)]
        return hash_values(
            [hash_file(path) for path in table_paths if path.is_file()],  # the reader reports a missing file
            [] if self._user_tables else _find_modified_files(source_path),
            spec.model_dump(include={"reader", "source", "classes"}),
            settings.model_dump(include={"data_dir", "split", "columns"}) | self._input_settings,
            settings.k if spec.reader == "directory" else None,  # its validation split leaves k training examples
        )

    def _hash_method(self, *excluded_keys: str) -> str:
        values = self._method.get_effective_settings(self._settings, *_TRIAL_SETTINGS)
        values = {key: value for key, value in values.items() if key not in excluded_keys}
        checkpoints = [value for key, value in values.items() if key.endswith(MODEL_SETTING_SUFFIXES) and value]
        return _hash_briefly(self._corpus_digest, values, list(map(get_local_revision, checkpoints)))

    @property
    def _trial_key(self) -> str:
        return self._format_trial_key(self._hash_method())

    def _format_trial_key(self, digest: str) -> str:
        settings = self._settings
        return f"{self._dataset_directory}/{settings.method}/k{settings.k}-seed{settings.seed}-{digest}"

    def _format_embeddings_key(self) -> str:
        """Return a directory that all seeds share, unless a search selects the featurizer from the seed's shots."""
        if self._method.get_effective_settings(self._settings).get("multiview.search_seconds"):
            return self._trial_key
        return f"{self._dataset_directory}/{self._settings.method}/{self._hash_method('seed')}"

    def _format_prompts_key(self) -> str:
        """Return the directory of the visual prompts. Stored prompts are found by it, so its hash must not change.

        It omits the class names and the weights, which `VisualPromptsLoader` validates.
        """
        settings = self._settings
        digest = _hash_briefly(
            settings.backbone_key,
            dump_inversion_settings(settings.inversion),
            settings.columns.model_dump() | self._input_settings,
        )
        return f"{self._dataset_directory}/{_make_slug(Path(settings.backbone).name)}-{digest}"

    def _format_legacy_trial_key(self) -> str:
        values = self._method.get_effective_settings(
            self._settings, *_TRIAL_SETTINGS, "dataset", "data_dir", "split", "columns"
        )
        values = omit_newer_settings(values)
        modified_time_ns = max((path.stat().st_mtime_ns for path in self._user_tables), default=None)
        return self._format_trial_key(_hash_briefly(values | self._input_settings, modified_time_ns))


@contextmanager
def record_downloads(directory: Path) -> Iterator[None]:
    """Record the files that appear in a benchmark's `directory`, so that their download changes no path key."""
    previous_files = _list_files(directory)
    try:
        yield
    finally:
        if new_files := _list_files(directory) - previous_files:
            write_text(directory / _DOWNLOAD_RECORD_PATH, json.dumps(sorted(_read_downloads(directory) | new_files)))


def _find_modified_files(directory: Path) -> list[_FileState]:
    """Return the files that were added, edited or deleted other than by a recorded download."""
    return sorted(_list_files(directory) ^ _read_downloads(directory))


def _read_downloads(directory: Path) -> set[_FileState]:
    with suppress(FileNotFoundError, NotADirectoryError):
        return set(map(tuple, json.loads((directory / _DOWNLOAD_RECORD_PATH).read_bytes())))
    return set()


def _list_files(directory: Path) -> set[_FileState]:
    """List two levels of visible entries. A benchmark may take gigabytes, so contents are not hashed."""
    paths = (path for pattern in ("[!.]*", "[!.]*/[!.]*") for path in directory.glob(pattern) if path.exists())
    return {(path.relative_to(directory).as_posix(), path.stat().st_size, path.stat().st_mtime_ns) for path in paths}


def _hash_briefly(*values: object) -> str:
    return hash_values(*values)[:8]


def _make_slug(name: str) -> str:
    return re.sub(r"[^\w.-]+", "_", name)[:_MAX_SLUG_CHARACTERS]
