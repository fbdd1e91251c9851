"""Run SetFit in a separate virtual environment, so that its dependencies do not constrain the project's."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
from sklearn.metrics import f1_score

from benchmarks.results import Record
from benchmarks.timing import enter_temporary_directory
from vpt_pipeline.classifier.calibration import select_labels
from vpt_pipeline.config.resolution import resolve_settings
from vpt_pipeline.data.examples import Examples
from vpt_pipeline.data.labels import LABEL_SEPARATOR, encode_targets, flatten_labels

BENCHMARKS_DIRECTORY = Path(__file__).parent.resolve()
VENV_DIRECTORY = BENCHMARKS_DIRECTORY / ".venv-setfit"


def run_setfit(
    encoder: str, train: Examples, test: Examples, max_steps: int | None = None, pack_sequences: bool = False
) -> Record:
    """Train and evaluate SetFit, and return its timings, its step count, and `accuracy` or the micro-F1 scores.

    `max_steps` stops training early. `pack_sequences` trains faster with the same gradients, so the training time is
    then not SetFit's own. In a multi-label task SetFit may predict no label for a text; `micro_f1_at_least_one` then
    assigns the most probable label, as multiview does.
    """
    is_multi_label = any(LABEL_SEPARATOR in label for label in train.labels)
    task = resolve_settings({"task.multi_label": is_multi_label}).task
    class_names = list(dict.fromkeys(flatten_labels(train.labels + test.labels, task)))
    train_targets = encode_targets(train.labels, class_names, task).astype(int)
    test_targets = encode_targets(test.labels, class_names, task).astype(int)
    job = {
        "encoder": encoder,
        "train": {"text": train.texts, "label": train_targets.tolist()},
        "test_texts": test.texts,
        "is_multi_label": is_multi_label,
        "max_steps": max_steps or -1,  # SetFit's value for no limit
        "pack_sequences": pack_sequences,
    }
    result = _run_worker(job)
    predictions = np.array(result.pop("predictions"))
    if not is_multi_label:
        return result | {"accuracy": float((predictions == test_targets).mean())}
    nonempty_predictions = select_labels(np.array(result.pop("probabilities")), 0.5)
    return result | {
        "micro_f1": float(f1_score(test_targets, predictions, average="micro")),
        "micro_f1_at_least_one": float(f1_score(test_targets, nonempty_predictions, average="micro")),
    }


def _run_worker(job: Record) -> Record:
    _ensure_virtual_environment()
    command = [VENV_DIRECTORY / "bin" / "python", BENCHMARKS_DIRECTORY / "setfit_worker.py", "job.json", "result.json"]
    with enter_temporary_directory():
        Path("job.json").write_text(json.dumps(job))
        subprocess.run(command, stdout=subprocess.DEVNULL, check=True)
        return json.loads(Path("result.json").read_bytes())


def _ensure_virtual_environment() -> None:
    ready_marker = VENV_DIRECTORY / "ready"
    if ready_marker.exists():
        return
    requirements_path = BENCHMARKS_DIRECTORY / "setfit-requirements.txt"
    subprocess.run([sys.executable, "-m", "venv", VENV_DIRECTORY], check=True)
    subprocess.run([VENV_DIRECTORY / "bin" / "pip", "install", "--quiet", "-r", requirements_path], check=True)
    ready_marker.touch()
