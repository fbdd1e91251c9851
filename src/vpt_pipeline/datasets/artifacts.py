"""Datasets for the trained artifacts: visual prompts and models."""

import json
from os.path import getmtime
from pathlib import Path
from typing import Any

from kedro.io import Version
from kedro.io.core import VersionNotFoundError
from kedro_datasets._typing import JSONPreview

from vpt_pipeline.classifier.model import Model
from vpt_pipeline.classifier.persistence import ARTIFACT_KIND, ModelOutput, load_model, save_model
from vpt_pipeline.config.resolution import resolve_settings
from vpt_pipeline.datasets.base import AtomicDataset, CachingDataset
from vpt_pipeline.errors import VptError, format_list
from vpt_pipeline.methods.vpt.backbones.base import TwoTowerBackbone
from vpt_pipeline.methods.vpt.visual_prompts import VISUAL_PROMPTS_KIND, VisualPrompts
from vpt_pipeline.storage.artifact import read_manifest


class VisualPromptsLoader:
    """Defers reading a `VisualPromptsDataset` until a node needs it."""

    def __init__(self, dataset: VisualPromptsDataset) -> None:
        self._dataset = dataset

    def read(self) -> VisualPrompts:
        """Return the stored prompts, for any classes and backbone."""
        self._dataset.check_exists()
        return self._dataset.read(self._dataset.load_path)

    def load(self, class_prompts: list[str], backbone: TwoTowerBackbone) -> VisualPrompts:
        """Return the stored prompts. Raise `VptError` unless they exist and match `class_prompts` and `backbone`."""
        dataset = self._dataset
        dataset.check_exists()
        path = dataset.loaded_path or dataset.load_path
        try:
            prompts = dataset.read(path)
            prompts.select_embeddings(class_prompts, backbone)
        except VptError as error:
            raise VptError(f"{error} {dataset.remedy}") from None
        dataset.loaded_path = path
        return prompts


class VisualPromptsDataset(AtomicDataset):
    """Stored visual prompts, which are loaded lazily because most methods do not need them.

    `command` is the shell command that creates them, for error messages.
    """

    def __init__(
        self, filepath: str, command: str, version: Version | None = None, metadata: dict[str, Any] | None = None
    ) -> None:
        super().__init__(filepath, version, metadata)
        self.remedy = f"Create them with:\n  {command}"
        self.loaded_path: Path | None = None

    def check_exists(self) -> None:
        """Raise `VptError`, with the command that creates the prompts, unless they exist."""
        if not self.exists():
            subject = f"prompts of version {self.pinned_version}" if self.pinned_version else "prompts"
            raise VptError(
                f"No visual {subject} exist for this dataset, backbone and inversion settings. {self.remedy}"
            )

    def load(self) -> VisualPromptsLoader:
        return VisualPromptsLoader(self)

    def read(self, path: Path) -> VisualPrompts:
        return VisualPrompts.load(path)

    def write(self, path: Path, data: VisualPrompts) -> None:
        data.save(path)

    def preview(self) -> JSONPreview:
        return JSONPreview(json.dumps(read_manifest(self.preview_path, VISUAL_PROMPTS_KIND)))


class ModelDataset(CachingDataset):
    """A model directory.

    `compute` is the run's `compute` settings as JSON. Those that differ from the defaults override the model's.
    """

    def __init__(
        self, filepath: str, compute: str, version: Version | None = None, metadata: dict[str, Any] | None = None
    ) -> None:
        super().__init__(filepath, version, metadata)
        defaults = resolve_settings().compute.model_dump(mode="json")
        self.compute_overrides = {key: value for key, value in json.loads(compute).items() if value != defaults[key]}

    def load(self) -> Model:
        try:
            return super().load()
        except VersionNotFoundError:
            pass
        message = (
            "No model has been trained with these settings and data. Run the fewshot pipeline, or set model=DIRECTORY."
        )
        # The path ends with METHOD/TRIAL/model, and each version is in a subdirectory of that.
        if similar_paths := sorted(Path(self._filepath).parents[1].glob("*/model/*/model"), key=getmtime, reverse=True):
            message += f" The newest models of this dataset and method are {format_list(similar_paths, 3)}."
        raise VptError(message)

    def read(self, path: Path) -> Model:
        return load_model(path, {"compute": self.compute_overrides})

    def write(self, path: Path, data: Model) -> None:
        save_model(data, ModelOutput(path, "fit"))

    def preview(self) -> JSONPreview:
        return JSONPreview(json.dumps(read_manifest(self.preview_path, ARTIFACT_KIND)))
