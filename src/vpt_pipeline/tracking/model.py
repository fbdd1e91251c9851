"""The MLflow pyfunc loader, which lets `mlflow models serve` load a model directory.

Every stored MLmodel file names this module, and MLflow calls `_load_pyfunc`, so neither can be renamed.
"""

from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from mlflow.exceptions import MlflowException

from vpt_pipeline.classifier.estimator import FewShotClassifier
from vpt_pipeline.errors import VptError, format_list
from vpt_pipeline.tables.headers import TEXT_HEADERS, normalize_header


class PyfuncModel:
    """Adapts a `FewShotClassifier` to MLflow's pyfunc interface."""

    def __init__(self, classifier: FewShotClassifier) -> None:
        self.classifier = classifier

    def predict(self, data: Any) -> pd.DataFrame:
        """Return the prediction columns for a text, a list of texts, or a table with one text column."""
        try:
            predictions = self.classifier.predict_table(self._extract_texts(data))
        except VptError as error:
            raise MlflowException.invalid_parameter_value(str(error)) from None
        return predictions.astype(object).where(predictions.notna(), None)  # JSON cannot represent NaN

    def _extract_texts(self, data: Any) -> Any:
        """Return the text column of `data` as a one-column data frame, or an empty list if it has no columns."""
        # MLflow converts JSON values to arrays, and scalars to zero-dimensional arrays.
        if isinstance(data, dict):
            data = {name: np.atleast_1d(values) for name, values in data.items()}
        elif not isinstance(data, pd.DataFrame):
            data = np.atleast_1d(data).tolist()
        frame = pd.DataFrame(data).map(lambda cell: cell.tolist() if isinstance(cell, np.ndarray) else cell)
        if len(frame.columns) == 0:
            return []
        if len(frame.columns) == 1:
            return frame

        training_column = self.classifier.model_.report.text_column
        text_columns = [column for column in frame if str(column) == training_column]
        if not text_columns:
            text_columns = [column for column in frame if normalize_header(str(column)) in TEXT_HEADERS]
        if len(text_columns) != 1:
            raise VptError(f"Cannot identify the text column among {format_list(frame)}. Send one column of texts.")
        return frame[text_columns]


def _load_pyfunc(path: str) -> PyfuncModel:
    return PyfuncModel(FewShotClassifier.load(Path(path)))
