"""Time inversion, prompt tuning and fitting against reference implementations, on the CPU and in a single run.

Usage: python -m benchmarks.speed DATA_DIR [--quick] [--keep] [BENCHMARK ...]

With --quick, each slow reference runs for a few steps and its time is extrapolated, so quality is not compared.
"""

import math
import os
import time
from collections.abc import Callable, Iterable, Iterator
from functools import cache, partial
from itertools import islice
from statistics import mean
from typing import NamedTuple
from unittest.mock import patch

import numpy as np
import pandas as pd
import torch
import transformers
from numpy.typing import ArrayLike

from benchmarks.arguments import create_parser
from benchmarks.reference import EpochResult, ReferenceBackbone
from benchmarks.results import SPEED_BENCHMARKS, Record, describe_benchmark_hardware, replace_records
from benchmarks.setfit_runner import run_setfit
from benchmarks.timing import enter_temporary_directory, measure_call, measure_command
from benchmarks.trials import (
    SEEDS,
    SMALL_ENCODER,
    fit_head,
    load_benchmark_dataset,
    make_benchmark_settings,
    sample_training_shots,
    write_examples,
)
from vpt_pipeline import FewShotClassifier
from vpt_pipeline.config.resolution import override_settings
from vpt_pipeline.data.examples import Examples
from vpt_pipeline.data.splits import sample_shots, sample_stratified
from vpt_pipeline.encoders import onnx_runtime
from vpt_pipeline.encoders.base import TextEncoder
from vpt_pipeline.encoders.pretrained import release_shared_models
from vpt_pipeline.methods.vpt.method import TowerFeaturizer
from vpt_pipeline.methods.vpt.tuning import ClassPrompts
from vpt_pipeline.methods.vpt.visual_prompts import VisualPrompts, make_visual_prompts

SHOT_COUNT = 16
TEST_SIZES = {"thucnews10": 1000, "csldcp": 300}

INVERSION_VARIANTS = {
    "default": {},
    "at equal cosine": {"inversion.steps": 200},
}
PAPER_INVERSION_STEPS = 2000
QUICK_INVERSION_STEPS = 20

TUNING_SEED_COUNT = 3
REFERENCE_LEARNING_RATES = (0.02, 0.06, 0.15)
MAX_EPOCHS = 20
MAX_EPOCHS_WITHOUT_IMPROVEMENT = 4
QUICK_LEARNING_RATE = 0.06
QUICK_ASSUMED_EPOCHS = 10
MIN_TIMED_EPOCHS = 2  # the first epoch also encodes the validation texts, so extrapolation needs a second

SETFIT_PAIRS_PER_EXAMPLE = 40  # a positive and a negative pair in each of 20 iterations
SETFIT_BATCH_SIZE = 16
QUICK_SETFIT_STEPS = 10


class BestEpoch(NamedTuple):
    number: int  # starting at 1
    result: EpochResult


def make_record(
    workload: str, reference: str, reference_seconds: float, seconds: float, quality: str, extrapolation: str = ""
) -> Record:
    """Return one row of the speed table. `extrapolation` describes how `reference_seconds` was estimated, if it was."""
    return {
        "work": workload,
        "reference": reference,
        "reference_seconds": round(reference_seconds, 2),
        "seconds": round(seconds, 2),
        "ratio": round(reference_seconds / seconds, 2),
        "quality": quality,
        "scaled": extrapolation,
    }


def unload_models() -> None:
    """Clear the in-process model caches, so that the next timing includes loading."""
    release_shared_models()
    onnx_runtime._load_session.cache_clear()
    onnx_runtime._load_tokenizer.cache_clear()


def find_best_epoch(epochs: Iterable[EpochResult]) -> BestEpoch:
    """Return the first epoch with the highest validation accuracy, with early stopping."""
    best = None
    for number, result in enumerate(islice(epochs, MAX_EPOCHS), start=1):
        if best is None or result.validation_accuracy > best.result.validation_accuracy:
            best = BestEpoch(number, result)
        if number - best.number >= MAX_EPOCHS_WITHOUT_IMPROVEMENT:
            break
    assert best is not None
    return best


class VptBenchmarks:
    """Inversion and prompt tuning on thucnews10, against Algorithms 1 and 2."""

    def __init__(self, data_dir: str, quick: bool) -> None:
        self.quick = quick
        self.seeds = SEEDS[: 1 if quick else TUNING_SEED_COUNT]
        self.settings = make_benchmark_settings(data_dir, {"dataset": "thucnews10"})
        self.corpus = load_benchmark_dataset(data_dir, "thucnews10")
        self.class_names = list(self.corpus.classes)
        self.featurizer = TowerFeaturizer(self.settings)
        self.backbone = self.featurizer.backbone
        # Both benchmarks need these results.
        self._run_inversion = cache(self._run_inversion)
        self._run_tuning = cache(self._run_tuning)

    def measure_inversion(self) -> Iterator[Record]:
        """Yield the time per class of each inversion variant."""
        reference = ReferenceBackbone(self.backbone)
        class_name = self.class_names[0]
        step_count = QUICK_INVERSION_STEPS if self.quick else PAPER_INVERSION_STEPS
        reference.invert_class_name(class_name, 1)  # warm-up
        timed_seconds, reference_cosine = measure_call(reference.invert_class_name, class_name, step_count)
        reference_seconds = timed_seconds * PAPER_INVERSION_STEPS / step_count
        extrapolation = f"from {step_count} of {PAPER_INVERSION_STEPS:,} steps" if self.quick else ""
        for variant in INVERSION_VARIANTS:
            total_seconds, visual_prompts = self._run_inversion(variant)
            quality = f"cosine {visual_prompts.final_cosines[class_name]:.3f}"
            if not self.quick:
                _, accuracy = self._run_tuning(variant)
                quality += f" against {reference_cosine:.3f}; accuracy {accuracy:.1%}"
            seconds = total_seconds / len(self.class_names)
            workload = f"A visual prompt, {variant}"
            yield make_record(workload, "Algorithm 1", reference_seconds, seconds, quality, extrapolation)

    def measure_tuning(self) -> Iterator[Record]:
        """Yield the time of a tuning trial. The reference is timed up to its mean best epoch."""
        reference = ReferenceBackbone(self.backbone)
        seconds, accuracy = self._run_tuning("default")
        if self.quick:
            learning_rate = QUICK_LEARNING_RATE
            timed_epoch_count = MIN_TIMED_EPOCHS
            epoch_count = QUICK_ASSUMED_EPOCHS
            reference_quality = ""
            extrapolation = f"from {timed_epoch_count} epochs to an assumed {epoch_count}"
        else:
            learning_rate, best_epochs = self._search_learning_rate(reference)
            timed_epoch_count = max(best_epochs[0].number, MIN_TIMED_EPOCHS)
            epoch_count = mean(epoch.number for epoch in best_epochs)
            reference_accuracy = self._compute_mean_accuracy(epoch.result.class_vectors for epoch in best_epochs)
            reference_quality = f" against {reference_accuracy:.1%} at rate {learning_rate}"
            extrapolation = f"from {timed_epoch_count} epochs to the mean best, {epoch_count:g}"

        epochs = self._tune_reference(reference, 0, learning_rate, reference.encode)
        first_epoch, *_, last_epoch = islice(epochs, timed_epoch_count)
        seconds_per_epoch = (last_epoch.elapsed_seconds - first_epoch.elapsed_seconds) / (timed_epoch_count - 1)
        reference_seconds = first_epoch.elapsed_seconds + seconds_per_epoch * (epoch_count - 1)
        quality = f"{accuracy:.1%}{reference_quality}"
        yield make_record("A tuning trial", "Algorithm 2", reference_seconds, seconds, quality, extrapolation)

    def _run_inversion(self, variant: str) -> tuple[float, VisualPrompts]:
        """Return the seconds that the package takes to invert all class names, and the visual prompts."""
        inversion = override_settings(self.settings, INVERSION_VARIANTS[variant]).inversion
        # One untimed step fits the stitching map, which the reference does not have to fit either.
        measure_call(make_visual_prompts, self.backbone, self.class_names, inversion.model_copy(update={"steps": 1}))
        return measure_call(make_visual_prompts, self.backbone, self.class_names, inversion)

    def _run_tuning(self, inversion_variant: str) -> tuple[float, float]:
        """Return the package's mean seconds per trial and its mean test accuracy."""
        _, visual_prompts = self._run_inversion(inversion_variant)
        classes = dict.fromkeys(self.class_names, "")

        def fit_class_vectors(seed: int) -> np.ndarray:
            settings = override_settings(self.settings, {"seed": seed})
            train, validation = self._sample_shots(seed)
            return fit_head(settings, classes, train, validation, visual_prompts).class_vectors

        durations, class_vectors = zip(*(measure_call(fit_class_vectors, seed) for seed in self.seeds), strict=True)
        return mean(durations), self._compute_mean_accuracy(class_vectors)

    def _tune_reference(
        self, reference: ReferenceBackbone, seed: int, learning_rate: float, encode: Callable[[list[str]], torch.Tensor]
    ) -> Iterator[EpochResult]:
        prompts = ClassPrompts(self.backbone, self.class_names, self.settings.prompt_length, seed, None)
        _, visual_prompts = self._run_inversion("default")
        train, validation = self._sample_shots(seed)
        return reference.tune_prompts(
            self.class_names,
            train,
            validation,
            initial_prompts=prompts.vectors,
            visual_embeddings=torch.from_numpy(visual_prompts.embeddings),
            alpha=self.settings.get_visual_weight(SHOT_COUNT),
            text_mean=torch.from_numpy(self._compute_text_mean(seed)),
            temperature=self.settings.temperature,
            learning_rate=learning_rate,
            seed=seed,
            encode=encode,
        )

    def _search_learning_rate(self, reference: ReferenceBackbone) -> tuple[float, list[BestEpoch]]:
        """Return the reference's best learning rate on seed 0, and each seed's best epoch at that rate."""

        @cache
        def tune(seed: int, learning_rate: float) -> BestEpoch:
            return find_best_epoch(self._tune_reference(reference, seed, learning_rate, self._encode_cached))

        best_rate = max(REFERENCE_LEARNING_RATES, key=lambda rate: tune(0, rate).result.validation_accuracy)
        return best_rate, [tune(seed, best_rate) for seed in self.seeds]

    def _sample_shots(self, seed: int) -> tuple[Examples, Examples]:
        """Return the training and validation shots."""
        validation = sample_shots(self.corpus.validation, self.corpus.classes, SHOT_COUNT, seed, "validation")
        return sample_training_shots(self.corpus, SHOT_COUNT, seed), validation

    def _encode_cached(self, texts: list[str]) -> torch.Tensor:
        """Return the package's embeddings from the user's cache, for runs that are not timed."""
        return torch.from_numpy(self.featurizer(texts)["tower"])

    def _compute_text_mean(self, seed: int) -> np.ndarray:
        return self.featurizer(sample_training_shots(self.corpus, SHOT_COUNT, seed).texts)["tower"].mean(axis=0)

    def _compute_mean_accuracy(self, class_vectors_by_seed: Iterable[ArrayLike]) -> float:
        """Return the test accuracy of each seed's class vectors, averaged over the seeds."""
        test = sample_stratified(self.corpus.test, TEST_SIZES["thucnews10"])
        embeddings = self.featurizer(test.texts)["tower"]
        targets = test.encode_labels(self.class_names)
        accuracies = []
        for seed, class_vectors in zip(self.seeds, class_vectors_by_seed, strict=True):
            scores = (embeddings - self._compute_text_mean(seed)) @ np.asarray(class_vectors).T
            accuracies.append(float((scores.argmax(axis=1) == targets).mean()))
        return mean(accuracies)


def measure_fitting(data_dir: str, quick: bool) -> Iterator[Record]:
    """Yield the default classifier's fit time against SetFit's. Only the former includes loading the model."""
    for dataset, shot_count in (("thucnews10", SHOT_COUNT), ("csldcp", 1)):
        corpus = load_benchmark_dataset(data_dir, dataset)
        train = sample_training_shots(corpus, shot_count)
        test = sample_stratified(corpus.test, TEST_SIZES[dataset])
        setfit = run_setfit(SMALL_ENCODER, train, test, max_steps=QUICK_SETFIT_STEPS if quick else None)
        full_step_count = math.ceil(len(train) * SETFIT_PAIRS_PER_EXAMPLE / SETFIT_BATCH_SIZE)
        setfit_seconds = setfit["tuning_seconds"] * full_step_count / setfit["steps"] + setfit["head_seconds"]

        unload_models()
        seconds, classifier = measure_call(FewShotClassifier().fit, train.texts, train.labels)
        if quick:
            quality = ""
            extrapolation = f"from {setfit['steps']} of {full_step_count} steps"
        else:
            quality = f"{classifier.score(test.texts, test.labels):.1%} against {setfit['accuracy']:.1%}"
            extrapolation = ""
        workload = f"Fit, {len(set(train.labels))} classes × {shot_count}"
        yield make_record(workload, "SetFit", setfit_seconds, seconds, quality, extrapolation)


def measure_rerun(data_dir: str) -> Iterator[Record]:
    """Yield the time of a second `vpt fit` with another head setting, which reads its features from the cache."""
    train = sample_training_shots(load_benchmark_dataset(data_dir, "thucnews10"), SHOT_COUNT)

    def fit_and_predict() -> tuple[float, list[str]]:
        run = measure_command("vpt", "fit", "train.csv", "--out", "model", "--set", "multiview.ridge=0.5")
        measure_command("vpt", "predict", "model", "train.csv", "--out", "out.csv")
        return run["seconds"], pd.read_csv("out.csv", dtype=str).prediction.tolist()

    with enter_temporary_directory():
        write_examples("train.csv", train)
        _, uncached_labels = fit_and_predict()
    with enter_temporary_directory():
        write_examples("train.csv", train)
        first_seconds = measure_command("vpt", "fit", "train.csv", "--out", "first")["seconds"]
        rerun_seconds, cached_labels = fit_and_predict()
    quality = "the same labels as uncached" if cached_labels == uncached_labels else "LABELS DIFFER from uncached"
    workload = "`vpt fit` again, other head settings"
    yield make_record(workload, "The first `vpt fit`", first_seconds, rerun_seconds, quality)


def measure_refit(data_dir: str) -> Iterator[Record]:
    """Yield the time to refit after labelling one more text, which `suggest` has already encoded."""
    corpus = load_benchmark_dataset(data_dir, "thucnews10")
    train = sample_training_shots(corpus, SHOT_COUNT)
    additional = sample_shots(corpus.validation, corpus.classes, 1, 0, "validation")
    unload_models()
    with enter_temporary_directory():
        start_time = time.perf_counter()
        classifier = FewShotClassifier().fit(train.texts, train.labels)
        first_seconds = time.perf_counter() - start_time
        classifier.suggest(additional.texts)
        refit_durations = []
        with patch.object(TextEncoder, "_compute_vectors", side_effect=AssertionError("A refit missed the cache.")):
            for count in range(1, len(additional) + 1):
                start_time = time.perf_counter()
                classifier.fit(train.texts + additional.texts[:count], train.labels + additional.labels[:count])
                refit_durations.append(time.perf_counter() - start_time)
    workload = "Fit again after one new label"
    yield make_record(workload, "The first fit", first_seconds, mean(refit_durations), "no encoder runs")


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("benchmarks", nargs="*", choices=SPEED_BENCHMARKS, help="default: all")
    parser.add_argument("--quick", action="store_true", help="extrapolate the references from a few steps")
    parser.add_argument("--keep", action="store_true", help="write a quick run to speed.jsonl, which the docs use")
    arguments = parser.parse_intermixed_args()
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # the references run on the CPU, so the package must too
    transformers.logging.disable_progress_bar()

    vpt_benchmarks = VptBenchmarks(arguments.data_dir, arguments.quick)
    benchmarks = {
        "inversion": vpt_benchmarks.measure_inversion,
        "tuning": vpt_benchmarks.measure_tuning,
        "fitting": partial(measure_fitting, arguments.data_dir, arguments.quick),
        "rerun": partial(measure_rerun, arguments.data_dir),
        "refit": partial(measure_refit, arguments.data_dir),
    }
    results_name = "speed-quick" if arguments.quick and not arguments.keep else "speed"
    for name in arguments.benchmarks or SPEED_BENCHMARKS:
        hardware = describe_benchmark_hardware(in_int8=name not in ("inversion", "tuning"))
        records = [record | {"hardware": hardware} for record in benchmarks[name]()]
        replace_records(results_name, {"line": name}, records)


if __name__ == "__main__":
    main()
