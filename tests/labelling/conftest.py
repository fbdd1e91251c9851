from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from vpt_pipeline import VptError
from vpt_pipeline.classifier.fit_report import FitReport
from vpt_pipeline.classifier.predictions import Predictions
from vpt_pipeline.labelling import fill, session
from vpt_pipeline.labelling.journal import find_journal_path
from vpt_pipeline.storage.outputs import Output
from vpt_pipeline.tables import TableFile
from vpt_pipeline.tables.label_column import read_fillable_table


@pytest.fixture(autouse=True)
def _change_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def training_sets(monkeypatch):
    """Replace TableTrainer by a fake with random predictions. Return a list with {text: label} for each fit."""
    recorded_sets = []

    class RandomTrainer:
        def __init__(self, settings, texts):
            self.task = settings.task.model_copy(update={"other": None})

        def fit(self, training_set):
            recorded_sets.append(dict(training_set.examples.iterate_pairs()))
            class_names = list(training_set.classes)
            rng = np.random.default_rng(len(recorded_sets))

            def predict(texts):
                probabilities = rng.dirichlet([1] * len(class_names), len(texts))
                return Predictions.from_probabilities(class_names, self.task, probabilities, None)

            model = SimpleNamespace(class_names=class_names, predict=predict, report=FitReport(rows={}))
            model.with_report = lambda **report_fields: model
            return model

        def estimate_accuracy(self, training_set, model):
            return None

    for module in (fill, session):
        monkeypatch.setattr(module, "TableTrainer", RandomTrainer)
    return recorded_sets


@pytest.fixture
def run_fill(make_settings):
    """Return a function that calls `fill_table` with tiny models. Extra keywords are task settings."""

    def run(input_path, output_path, column=None, classes=(), **task):
        settings = make_settings({"method": "multiview", "columns.label": column}, task=task)
        output = Output(Path(output_path), "fill")
        return fill.fill_table(TableFile(Path(input_path)), output, settings, dict.fromkeys(classes, ""))

    return run


@pytest.fixture
def open_session(make_settings):
    """Return a function that opens a LabellingSession with its default journal and no background threads."""

    def open_path(path, column=None, classes=(), **task):
        source_table = read_fillable_table(TableFile(Path(path)), None, column, False)
        settings = make_settings(method="multiview", task=task)
        journal_path = find_journal_path(source_table)
        return closing(session.LabellingSession(source_table, settings, dict.fromkeys(classes, ""), journal_path))

    return open_path


@pytest.fixture
def expect_error():
    """Return a context manager factory that expects a VptError whose message contains each of its arguments."""
    return lambda *values: pytest.raises(VptError, check=lambda error: all(value in str(error) for value in values))
