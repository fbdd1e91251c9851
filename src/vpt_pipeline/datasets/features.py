"""Datasets for featurizers and for the embeddings that they produce."""

import json
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import numpy as np
from kedro_datasets._typing import JSONPreview, TablePreview

from vpt_pipeline.config.resolution import flatten_config, merge_configs, override_settings
from vpt_pipeline.config.settings import Settings
from vpt_pipeline.datasets.base import AtomicDataset, CachingDataset
from vpt_pipeline.encoders.featurizer import Featurizer
from vpt_pipeline.methods import get_method
from vpt_pipeline.storage.artifact import Tensors, deserialize_tensors, serialize_tensors

_ORDER_KEY = "__order__"  # safetensors reorders keys, but a method may concatenate features in their order
_CSR_SEPARATOR = ":"  # between the name of a sparse matrix and the name of one of its arrays
_CSR_FIELDS = ("data", "indices", "indptr", "shape")


class FeaturizerDataset(CachingDataset):
    """A featurizer, as JSON: its encoders' revisions, and the values in which it differs from the run's `settings`.

    Other values come from the run that loads it, so a resumed run may change a setting such as a batch size.
    `settings` is percent-encoded JSON.
    """

    def __init__(self, filepath: str, settings: str, metadata: dict[str, Any] | None = None) -> None:
        super().__init__(filepath, metadata=metadata)
        self._settings = Settings.model_validate_json(unquote(settings))

    def read(self, path: Path) -> Featurizer:
        content = json.loads(path.read_bytes())
        settings = override_settings(self._settings, content["overrides"])
        return get_method(settings.method).featurizer_class(settings, content["revisions"])

    def write(self, path: Path, data: Featurizer) -> None:
        run_values = dict(flatten_config(self._settings.model_dump(mode="json")))
        values = flatten_config(data.settings.model_dump(mode="json"))
        overrides = {key: value for key, value in values if value != run_values[key]}
        content = {"overrides": overrides, "revisions": data.revisions}
        path.write_text(json.dumps(content, ensure_ascii=False, indent=1), "utf-8")

    def preview(self) -> JSONPreview:
        return JSONPreview(self.preview_path.read_text("utf-8"))


class EmbeddingsDataset(AtomicDataset):
    """A nested dictionary of NumPy arrays and SciPy CSR matrices, in a safetensors file. Empty values are omitted."""

    def read(self, path: Path) -> dict[str, Any]:
        arrays: dict[str, Any] = {}
        tensors = deserialize_tensors(path.read_bytes())
        for name in json.loads(tensors.pop(_ORDER_KEY).tobytes()):
            arrays[name] = tensors[name] if name in tensors else _build_csr_matrix(name, tensors)
        return merge_configs(arrays)

    def write(self, path: Path, data: dict[str, Any]) -> None:
        arrays = dict(flatten_config(data))
        tensors = {_ORDER_KEY: np.frombuffer(json.dumps(list(arrays)).encode(), np.uint8)}
        for name, array in arrays.items():
            if isinstance(array, np.ndarray):
                tensors[name] = array
            else:
                tensors |= {name + _CSR_SEPARATOR + field: np.asarray(getattr(array, field)) for field in _CSR_FIELDS}
        path.write_bytes(serialize_tensors(tensors))

    def preview(self) -> TablePreview:
        arrays = flatten_config(self.read(self.preview_path))
        rows = [[name, array.shape[0], array.shape[-1], str(array.dtype)] for name, array in arrays]
        columns = ["array", "texts", "dimension", "dtype"]
        return TablePreview({"index": list(range(len(rows))), "columns": columns, "data": rows})


def _build_csr_matrix(name: str, tensors: Tensors) -> Any:
    from scipy import sparse  # slow to import, and most methods have only dense features

    data, indices, indptr, shape = (tensors[name + _CSR_SEPARATOR + field] for field in _CSR_FIELDS)
    return sparse.csr_array((data, indices, indptr), tuple(shape.tolist()))
