"""Read-only datasets for the inputs of a run, which the config loader resolves."""

from pathlib import Path
from typing import Any

from kedro.io import AbstractDataset, DatasetError
from kedro_datasets._typing import JSONPreview

from vpt_pipeline.config.settings import DatasetSpec, Settings
from vpt_pipeline.datasets.last_run import read_last_run
from vpt_pipeline.study.design import Study


class InputDataset(AbstractDataset[None, Any]):
    """A dataset whose value is the JSON string `content`, which OmegaConf passes through unchanged."""

    def __init__(self, content: str, filepath: str = "", metadata: dict[str, Any] | None = None) -> None:
        self.content = content
        self.filepath = filepath
        self.metadata = metadata

    def save(self, data: None) -> None:
        raise DatasetError(f"{type(self).__name__} is read-only.")

    def preview(self) -> JSONPreview:
        content, _ = self._get_previewed_input()
        return JSONPreview(content)

    def _get_previewed_input(self) -> tuple[str, str]:
        """Return the content and the file path that Kedro-Viz shows."""
        last_run = read_last_run(self.metadata)
        inputs = last_run.inputs if last_run else {}
        return inputs.get(type(self).__name__, (self.content, self.filepath))

    def _exists(self) -> bool:
        return True

    def _describe(self) -> dict[str, Any]:
        _, filepath = self._get_previewed_input()
        return {"filepath": filepath} if filepath else {}


class SettingsDataset(InputDataset):
    def load(self) -> Settings:
        return Settings.model_validate_json(self.content)


class RawFilesDataset(InputDataset):
    """The location of a corpus's raw files, and the specification for reading them."""

    def load(self) -> tuple[Path, DatasetSpec]:
        return Path(self.filepath), DatasetSpec.model_validate_json(self.content)


class StudyDataset(InputDataset):
    def load(self) -> Study:
        return Study.from_json(self.content)
