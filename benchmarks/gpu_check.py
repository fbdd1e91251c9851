"""Compare a GPU's results and timings with those of the CPU in float32, on the demo dataset.

Usage: python -m benchmarks.gpu_check [cuda|mps] [DATA_DIR]

With DATA_DIR, also encode and classify thucnews10's 20,000 headlines, and invert iflytek's 119 class names.
The exit code is 1 if any difference exceeds its tolerance.
"""

import platform
import sys
from argparse import ArgumentParser, RawDescriptionHelpFormatter
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import chain
from typing import NamedTuple

import numpy as np
import torch

from benchmarks.arguments import resolve_path
from benchmarks.results import Record, replace_records
from benchmarks.timing import enter_temporary_directory, measure_call
from benchmarks.trials import fit_default_model, fit_head, load_benchmark_dataset, sample_training_shots
from vpt_pipeline import FewShotClassifier
from vpt_pipeline.config.resolution import resolve_settings
from vpt_pipeline.config.settings import Settings
from vpt_pipeline.encoders.devices import describe_hardware
from vpt_pipeline.encoders.features import l2_normalize
from vpt_pipeline.encoders.sentence import SentenceFeaturizer
from vpt_pipeline.methods import get_method
from vpt_pipeline.methods.vpt.backbones import create_backbone
from vpt_pipeline.methods.vpt.visual_prompts import make_visual_prompts

CPU_OVERRIDES = {"compute.device": "cpu", "compute.precision": "float32"}
METHODS = ("multiview", "pet", "p_tuning", "lm_bff", "efl")

MAX_EMBEDDING_DISTANCE = 0.02
MAX_PROBABILITY_DISTANCE = 0.05
MAX_LABEL_MISMATCH_RATE = 0.001
# Gradient steps amplify rounding errors and dropout differs by device, so training is compared by its final score.
MAX_COSINE_DIFFERENCE = 0.02
MAX_ACCURACY_DIFFERENCE = 0.1


class Comparison(NamedTuple):
    name: str
    difference: float
    tolerance: float
    cpu_seconds: float
    device_seconds: float

    @property
    def is_within_tolerance(self) -> bool:
        return self.difference <= self.tolerance


def encode_demo_texts(settings: Settings) -> np.ndarray:
    return l2_normalize(create_backbone(settings).encode(load_benchmark_dataset(".", "demo").test.texts))


def invert_class_names(settings: Settings) -> np.ndarray:
    """Return the final cosine similarity of each class's visual prompt to its name, with shape [classes, 1]."""
    class_names = list(load_benchmark_dataset(settings.data_dir, settings.dataset).classes)
    return make_visual_prompts(create_backbone(settings), class_names, settings.inversion).cosine_curves[:, -1:]


def compute_demo_accuracy(settings: Settings) -> np.ndarray:
    """Fit `settings.method` on the demo dataset, and return its test accuracy with shape [1, 1]."""
    corpus = load_benchmark_dataset(".", "demo")
    shots = sample_training_shots(corpus, settings.k, settings.seed)
    features = get_method(settings.method).featurizer_class(settings)(corpus.test.texts)
    predictions = fit_head(settings, corpus.classes, shots).score(features).argmax(axis=1)
    return np.array([[(predictions == corpus.test.encode_labels(corpus.classes)).mean()]])


def compute_max_row_distance(actual: np.ndarray, expected: np.ndarray) -> float:
    """Return the largest Euclidean distance between corresponding rows."""
    return float(np.linalg.norm(actual - expected, axis=1).max())


def compute_mismatch_rate(actual: np.ndarray, expected: np.ndarray) -> float:
    return float((actual != expected).mean())


def compare_runs(
    name: str,
    tolerance: float,
    run_on_cpu: Callable[[], np.ndarray],
    run_on_device: Callable[[], np.ndarray],
    warm_up: bool = False,
) -> Comparison:
    """Time both functions, and compare their results by the largest distance between rows."""
    cpu_seconds, expected = measure_call(run_on_cpu, warm_up=warm_up)
    device_seconds, actual = measure_call(run_on_device, warm_up=warm_up)
    return Comparison(name, compute_max_row_distance(actual, expected), tolerance, cpu_seconds, device_seconds)


def compare_on_demo(shared_overrides: Record, device_overrides: Record) -> Iterator[Comparison]:
    """Yield a comparison for encoding, inversion, each method's training, and a saved model."""
    checks = [
        ("encoding", encode_demo_texts, {}, MAX_EMBEDDING_DISTANCE),
        ("inversion", invert_class_names, {}, MAX_COSINE_DIFFERENCE),
        ("tuning", compute_demo_accuracy, {"tuning.visual": "text"}, MAX_ACCURACY_DIFFERENCE),
        *((method, compute_demo_accuracy, {"method": method}, MAX_ACCURACY_DIFFERENCE) for method in METHODS),
    ]
    for name, function, overrides, tolerance in checks:
        run_on_cpu = partial(function, resolve_settings(shared_overrides, overrides, CPU_OVERRIDES))
        run_on_device = partial(function, resolve_settings(shared_overrides, overrides, device_overrides))
        yield compare_runs(name, tolerance, run_on_cpu, run_on_device, warm_up=name == "encoding")
    yield compare_saved_model(shared_overrides, device_overrides)


def compare_saved_model(shared_overrides: Record, device_overrides: Record, method: str = "multiview") -> Comparison:
    """Fit and save a model on the device, and compare its probabilities with those after loading it on the CPU."""
    corpus = load_benchmark_dataset(".", "demo")
    with enter_temporary_directory() as directory:
        device_classifier = FewShotClassifier(method, settings=shared_overrides | device_overrides)
        device_classifier.fit(corpus.train.texts, corpus.train.labels)
        device_classifier.save(directory / "model")
        cpu_classifier = FewShotClassifier.load(directory / "model", CPU_OVERRIDES)
        run_on_cpu = partial(cpu_classifier.predict_proba, corpus.test.texts)
        run_on_device = partial(device_classifier.predict_proba, corpus.test.texts)
        return compare_runs(f"saved {method} model", MAX_PROBABILITY_DISTANCE, run_on_cpu, run_on_device, warm_up=True)


def compare_on_headlines(data_dir: str, device_overrides: Record) -> Iterator[Comparison]:
    """Compare embeddings and predicted labels on all of thucnews10, in the device's default precision and float32."""
    corpus = load_benchmark_dataset(data_dir, "thucnews10")
    shots = sample_training_shots(corpus, 16)
    texts = corpus.train.texts + corpus.validation.texts + corpus.test.texts

    def encode_texts(overrides: Record) -> np.ndarray:
        return l2_normalize(SentenceFeaturizer(resolve_settings(overrides))(texts)["sentence"])

    def predict_labels(overrides: Record) -> np.ndarray:
        model = fit_default_model(shots, {"compute.recheck": resolve_settings().compute.recheck}, overrides)
        return model.predict_in_batches(texts).probabilities.argmax(axis=1)

    checks = [
        ("vectors", encode_texts, compute_max_row_distance, MAX_EMBEDDING_DISTANCE),
        ("labels", predict_labels, compute_mismatch_rate, MAX_LABEL_MISMATCH_RATE),
    ]
    overrides_by_suffix = {"": device_overrides, " in float32": device_overrides | {"compute.precision": "float32"}}
    for output_name, function, compute_difference, tolerance in checks:
        warm_up = output_name == "vectors"
        cpu_seconds, expected = measure_call(function, CPU_OVERRIDES, warm_up=warm_up)
        for suffix, overrides in overrides_by_suffix.items():
            device_seconds, actual = measure_call(function, overrides, warm_up=warm_up)
            name = f"{output_name} of {len(texts):,} headlines{suffix}"
            yield Comparison(name, compute_difference(actual, expected), tolerance, cpu_seconds, device_seconds)


def compare_on_many_classes(data_dir: str, device_overrides: Record) -> Iterator[Comparison]:
    """Compare the inversion of iflytek's class names."""
    dataset_overrides = {"dataset": "iflytek", "data_dir": data_dir}
    class_count = len(load_benchmark_dataset(data_dir, "iflytek").classes)
    run_on_cpu = partial(invert_class_names, resolve_settings(dataset_overrides, CPU_OVERRIDES))
    run_on_device = partial(invert_class_names, resolve_settings(dataset_overrides, device_overrides))
    yield compare_runs(f"inversion of {class_count} classes", MAX_COSINE_DIFFERENCE, run_on_cpu, run_on_device)


def record_comparisons(comparisons: Iterable[Comparison], device_overrides: Record) -> bool:
    """Print and record each comparison, and return whether all are within tolerance."""
    device_hardware = describe_hardware(resolve_settings(device_overrides).compute)
    cpu_hardware = describe_hardware(resolve_settings(CPU_OVERRIDES).compute)
    hardware = f"{device_hardware} against {cpu_hardware}"
    print(hardware)
    all_passed = True
    for comparison in comparisons:
        all_passed &= comparison.is_within_tolerance
        print("agrees" if comparison.is_within_tolerance else "DIFFERS", end=" ")
        record = {
            "gap": round(comparison.difference, 6),
            "limit": comparison.tolerance,
            "cpu_seconds": round(comparison.cpu_seconds, 2),
            "seconds": round(comparison.device_seconds, 2),
            "weights": "pretrained",
            "python": platform.python_version(),
            "torch": str(torch.__version__),
        }
        replace_records("gpu", {"work": comparison.name, "hardware": hardware}, [record])
    return all_passed


def main() -> None:
    parser = ArgumentParser(description=__doc__, formatter_class=RawDescriptionHelpFormatter)
    parser.add_argument("device", nargs="?", default="cuda", help="a value of compute.device (default: cuda)")
    parser.add_argument("data_dir", nargs="?", type=resolve_path, help="the directory with thucnews10 and iflytek")
    arguments = parser.parse_args()
    device_overrides = {"compute.device": arguments.device}
    comparisons = compare_on_demo({}, device_overrides)
    if arguments.data_dir:
        comparisons = chain(
            comparisons,
            compare_on_headlines(arguments.data_dir, device_overrides),
            compare_on_many_classes(arguments.data_dir, device_overrides),
        )
    sys.exit(0 if record_comparisons(comparisons, device_overrides) else 1)


if __name__ == "__main__":
    main()
