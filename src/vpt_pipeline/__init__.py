"""Few-shot text classification."""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

from vpt_pipeline.config.resources import limit_thread_pools
from vpt_pipeline.errors import VptError, wrap_import_errors

if TYPE_CHECKING:
    from vpt_pipeline.classifier.estimator import FewShotClassifier

# Each library reads its variable at import. Every entry point, including a Dask worker, imports this package first.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
os.environ.setdefault("KEDRO_DISABLE_TELEMETRY", "true")
os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")  # also for transformers and hf_xet
limit_thread_pools()

__all__ = ["FewShotClassifier", "VptError"]


def __getattr__(name: str) -> Any:
    # Imported on first use, so that `vpt --help` does not wait for scikit-learn.
    if name == "FewShotClassifier":
        with wrap_import_errors():
            return import_module("vpt_pipeline.classifier.estimator").FewShotClassifier
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
