"""The base class of the writable datasets, and the wrapper that makes a kedro-datasets class write atomically."""

import base64
from abc import abstractmethod
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import Any

import pandas as pd
from kedro.io import AbstractDataset, AbstractVersionedDataset, DatasetError, Version
from kedro_datasets._typing import ImagePreview, JSONPreview, TablePreview

from vpt_pipeline.datasets.last_run import read_last_run
from vpt_pipeline.storage.files import write_atomically

PREVIEW_ROW_COUNT = 20


class Unused:
    """Sentinel for a node output that this run does not need. Kedro's graph is static, and cannot save None."""


UNUSED = Unused()


class AtomicDataset(AbstractVersionedDataset[Any, Any]):
    """An optionally versioned file or directory that is written atomically. Saving `UNUSED` writes nothing."""

    def __init__(self, filepath: str, version: Version | None = None, metadata: dict[str, Any] | None = None):
        super().__init__(PurePosixPath(Path(filepath).as_posix()), version, glob_function=self._list_version_paths)
        self.metadata = metadata
        self.saved_path: Path | None = None

    @abstractmethod
    def read(self, path: Path) -> Any: ...

    @abstractmethod
    def write(self, path: Path, data: Any) -> None: ...

    def is_stored(self, data: Any) -> bool:
        """Return whether the file already contains `data`, so that `save` can skip the write."""
        return False

    def load(self) -> Any:
        return self.read(self.load_path)

    def save(self, data: Any) -> None:
        if isinstance(data, Unused):
            return
        path = Path(self._get_save_path())
        if not (path.exists() and self.is_stored(data)):
            with write_atomically(path) as temporary_path:
                self.write(temporary_path, data)
                if self.is_intermediate:  # it may hold the texts of a table that only its owner can read
                    temporary_path.chmod(temporary_path.stat().st_mode & 0o700)
        self.saved_path = path

    @classmethod
    def _save_wrapper(cls, save_func: Any) -> Any:
        # Kedro's wrapper looks up the version that was just saved, which fails after saving `UNUSED`.
        return save_func

    @property
    def is_intermediate(self) -> bool:
        """Whether only later nodes need this dataset. Its file is private, and neither MLflow nor a study stores it."""
        return bool((self.metadata or {}).get("intermediate"))

    @property
    def pinned_version(self) -> str | None:
        """The version that `--load-versions` selects, if any."""
        return self._version.load if self._version else None

    @property
    def load_path(self) -> Path:
        """The path of the pinned version, else of the version that this run saved, else of the latest version.

        A concurrent run may have saved a later version since this run saved its own.
        """
        if self.saved_path and not self.pinned_version:
            return self.saved_path
        return Path(self._get_load_path())

    @property
    def preview_path(self) -> Path:
        """The path that Kedro-Viz previews: that of the last run, unless `--params` or `--env` selects a run."""
        if last_run := read_last_run(self.metadata):
            return last_run.get_path(self._filepath.name)
        return self.load_path

    def _list_version_paths(self, pattern: str) -> list[str]:
        # `pattern` is ignored, because glob would treat [ and ] in the project's path as a character class.
        return [str(directory / self._filepath.name) for directory in Path(self._filepath).glob("*")]

    def _exists(self) -> bool:
        return self.load_path.exists()

    def _describe(self) -> dict[str, Any]:
        # Kedro-Viz shows `filepath` above the preview.
        last_run = read_last_run(self.metadata)
        filepath = last_run.paths.get(self._filepath.name) if last_run else self._filepath
        return {"filepath": filepath, "version": self._version}

    def __repr__(self) -> str:
        # Error messages include this, so it has the path that `load` and `save` use.
        return self._pretty_repr({"filepath": self._filepath, "version": self._version})


class CachingDataset(AtomicDataset):
    """Returns the object that it last saved or loaded until Kedro releases it, so that nodes share its encoders.

    Kedro's `CachedDataset` counts as a memory dataset, so `--only-missing-outputs` would recompute it.
    """

    _cached_data: Any = None

    def load(self) -> Any:
        if self._cached_data is None:
            self._cached_data = super().load()
        return self._cached_data

    def save(self, data: Any) -> None:
        super().save(data)
        self._cached_data = None if self.pinned_version else data

    def _release(self) -> None:
        super()._release()
        self._cached_data = None


class AtomicWrapper(AtomicDataset):
    """Makes a single-file dataset, which would write in place, write to a temporary path that is then renamed.

    `dataset` is that dataset's catalog entry, without `filepath`.
    """

    def __init__(
        self,
        filepath: str,
        dataset: dict[str, Any],
        version: Version | None = None,
        metadata: dict[str, Any] | None = None,
    ) -> None:
        super().__init__(filepath, version, metadata)
        self._dataset_config = dataset
        # Kedro-Viz selects a renderer by the return annotation of `preview`.
        previews = {".parquet": self._preview_table, ".json": self._preview_json, ".png": self._preview_image}
        if preview := previews.get(self._filepath.suffix):
            self.preview = preview

    def read(self, path: Path) -> Any:
        return self._create_dataset(path).load()

    def write(self, path: Path, data: Any) -> None:
        self._create_dataset(path).save(data)

    def is_stored(self, data: Any) -> bool:
        """Compare data frames, because every seed's run saves the same corpus and splits."""
        with suppress(DatasetError):  # an unreadable file is replaced
            if isinstance(data, pd.DataFrame):
                stored_frame = self.load()
                return data.equals(stored_frame) and data.attrs == stored_frame.attrs
        return False

    def _create_dataset(self, path: Path) -> Any:
        return AbstractDataset.from_config(path.name, self._dataset_config | {"filepath": path.as_posix()})

    def _preview_table(self, nrows: int = PREVIEW_ROW_COUNT) -> TablePreview:
        return self._create_dataset(self.preview_path).preview(nrows)

    def _preview_json(self) -> JSONPreview:
        return self._create_dataset(self.preview_path).preview()

    def _preview_image(self) -> ImagePreview:
        return ImagePreview(base64.b64encode(self.preview_path.read_bytes()).decode())
