"""Measure the accuracy, throughput and latency of prediction, for the default model, its students and SetFit.

Usage: python -m benchmarks.predicting DATA_DIR [accuracy|rates|start|server|dask ...]

Each timed command starts with an empty feature cache.
"""

import json
import subprocess
import sys
import time
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from http.client import HTTPConnection
from itertools import chain
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np
import pandas as pd
import psutil

from benchmarks.arguments import create_parser
from benchmarks.results import Record, describe_benchmark_hardware, replace_records
from benchmarks.setfit_runner import run_setfit
from benchmarks.tasks import get_small_encoder, load_few_shot_split
from benchmarks.timing import enter_temporary_directory, measure_command
from benchmarks.trials import compute_metrics, load_benchmark_dataset, write_texts
from tests.server_process import spawn_server
from vpt_pipeline import FewShotClassifier
from vpt_pipeline.classifier.persistence import load_model
from vpt_pipeline.tables import write_table

DATASETS = ("thucnews10", "waimai", "banking77")
FLOAT32_OPTION = "--set=compute.precision=float32"
MAX_ENCODED_ROWS = 2000  # timed with the models that run an encoder
STUDENT_ROW_COUNTS = (100_000, 1_000_000)

CLIENT_COUNT = 32
MAX_REQUESTS_PER_CLIENT = 20_000
LOAD_TEST_SECONDS = 60
VERIFIED_RESPONSE_COUNT = 500  # server responses that are compared with the output of `vpt predict`

DASK_FILE_COUNT = 12
DASK_ROWS_PER_FILE = 100_000


class RequestResult(NamedTuple):
    text: str
    prediction: Record | None  # None if the request failed
    seconds: float


class PredictionBenchmark:
    """Measurements on one dataset. The constructor saves the models `full`, `student` and `escalating`."""

    def __init__(self, data_dir: str, dataset: str, model_root: Path) -> None:
        self.dataset = dataset
        self.model_root = model_root
        self.train, remaining, self.test = load_few_shot_split(data_dir, dataset)
        if dataset == "thucnews10":
            # Use the whole test set, so that start-up is a small fraction of the time.
            self.test = load_benchmark_dataset(data_dir, dataset).test
        unlabelled_texts = self.train.texts + remaining.texts
        teacher = FewShotClassifier().fit(self.train.texts, self.train.labels)
        teacher.save(model_root / "full")
        teacher.distil(unlabelled_texts).save(model_root / "student")
        teacher.distil(unlabelled_texts, escalate=True).save(model_root / "escalating")

    def measure_accuracy(self) -> Iterator[Record]:
        float32_classifier = FewShotClassifier(settings={"compute.precision": "float32"})
        models = {"float32": float32_classifier.fit(self.train.texts, self.train.labels).model_}
        models |= {name: load_model(self.model_root / name) for name in ("full", "student", "escalating")}
        for name, model in models.items():
            record = {"model": name} | compute_metrics(model, self.test, "rows", "accuracy", "calibration_error")
            if distillation := model.report.distillation:
                record |= distillation.model_dump(exclude={"teacher"}, by_alias=True)
            yield record

    def measure_throughput(self) -> Iterator[Record]:
        """Yield each model's texts per second. Except for SetFit, the time includes start-up and file I/O."""
        # SetFit predicts at half speed in a process that has run a full training, so it trains for one step only.
        setfit = run_setfit(get_small_encoder(self.dataset), self.train, self.test, max_steps=1)
        setfit_rate = len(self.test) / setfit["prediction_seconds"]
        yield {"model": "SetFit", "rows": len(self.test), "rate": round(setfit_rate, 1)}
        texts = self.test.texts[:MAX_ENCODED_ROWS]
        yield {"model": "float32"} | self._measure_predict_command("full", texts, FLOAT32_OPTION)
        for name in ("full", "escalating"):
            yield {"model": name} | self._measure_predict_command(name, texts)
        for row_count in STUDENT_ROW_COUNTS:
            yield {"model": "student"} | self._measure_predict_command("student", self._generate_texts(row_count))

    def measure_startup(self) -> Iterator[Record]:
        """Yield the seconds to predict one text, the import time of torch and BERT as a reference, and export sizes."""
        import_program = "import torch; from transformers import BertModel"
        record = {"reference": measure_median_seconds(sys.executable, "-c", import_program)}
        text = self.test.texts[0]
        for name in ("full", "student"):
            record[name] = measure_median_seconds("vpt", "predict", self.model_root / name, "--text", text)
        record["export_mb"] = self._measure_export_megabytes()
        record["float32_export_mb"] = self._measure_export_megabytes(FLOAT32_OPTION)
        yield record

    def measure_server(self) -> Iterator[Record]:
        """Yield the latency of `vpt serve` under concurrent clients, and its agreement with `vpt predict`."""
        for name in ("full", "student"):
            results = self._run_load_test(name)
            successful = [result for result in results if result.prediction]
            verified = successful[:VERIFIED_RESPONSE_COUNT]
            expected_rows = self._predict_with_command(name, [result.text for result in verified])
            pairs = list(zip((result.prediction for result in verified), expected_rows, strict=True))
            max_difference = max(abs(actual["confidence"] - expected["confidence"]) for actual, expected in pairs)
            p50_seconds, p99_seconds = np.quantile([result.seconds for result in results], [0.5, 0.99]).tolist()
            yield {
                "model": name,
                "requests": len(results),
                "failures": len(results) - len(successful),
                "compared": len(pairs),
                "other_labels": sum(actual["prediction"] != expected["prediction"] for actual, expected in pairs),
                "largest_gap": round(max_difference, 4),
                "p50_ms": round(1000 * p50_seconds, 1),
                "p99_ms": round(1000 * p99_seconds, 1),
            }

    def measure_dask(self) -> Iterator[Record]:
        """Yield the time with one and two workers, and whether both and an interrupted run give the same output."""

        def build_command(output_directory: str, worker_count: int) -> list[str]:
            model_directory = str(self.model_root / "student")
            return ["vpt", "predict", model_directory, "in", "--out", output_directory, f"--workers={worker_count}"]

        with enter_temporary_directory():
            for index in range(DASK_FILE_COUNT):
                texts = self._generate_texts(DASK_ROWS_PER_FILE, seed=index)
                write_table(Path(f"in/{index}.parquet"), ["id", "text"], enumerate(texts))
            one_worker_run = measure_command(*build_command("one_worker", 1))
            two_worker_run = measure_command(*build_command("two_workers", 2))
            run_with_interruptions(build_command("interrupted", 2), Path("interrupted"))
            expected = pd.read_parquet("one_worker")
            is_same_output = all(expected.equals(pd.read_parquet(name)) for name in ("two_workers", "interrupted"))
        yield {
            "seconds_1": one_worker_run["seconds"],
            "seconds_2": two_worker_run["seconds"],
            "rows": len(expected),
            "same_output": is_same_output,
        }

    def _generate_texts(self, count: int, seed: int = 0) -> Iterator[str]:
        """Yield mostly distinct texts, each joining the first half of one test text to the second half of another."""
        texts = self.test.texts
        for first_index, second_index in np.random.default_rng(seed).integers(len(texts), size=(count, 2)).tolist():
            first, second = texts[first_index], texts[second_index]
            yield first[: len(first) // 2] + second[len(second) // 2 :]

    def _measure_predict_command(self, model_name: str, texts: Iterable[str], *options: str) -> Record:
        model_directory = self.model_root / model_name
        with enter_temporary_directory():
            row_count = write_table(Path("in.csv"), ["id", "text"], enumerate(texts))
            run = measure_command("vpt", "predict", model_directory, "in.csv", "--out", "out.csv", *options)
        return run | {"rows": row_count, "rate": round(row_count / run["seconds"], 1)}

    def _measure_export_megabytes(self, *options: str) -> int:
        with enter_temporary_directory():
            measure_command("vpt", "export", self.model_root / "full", "--out", "export", *options)
            return round(sum(path.stat().st_size for path in Path("export").rglob("*")) / 1e6)

    def _predict_with_command(self, model_name: str, texts: list[str]) -> list[Record]:
        with enter_temporary_directory():
            write_texts("in.csv", texts)
            measure_command("vpt", "predict", self.model_root / model_name, "in.csv", "--out", "out.jsonl")
            return [json.loads(line) for line in Path("out.jsonl").read_text("utf-8").splitlines()]

    def _run_load_test(self, model_name: str) -> list[RequestResult]:
        with enter_temporary_directory(), spawn_server("serve", self.model_root / model_name) as (_, url):
            run_client = partial(self._run_client, url, time.perf_counter() + LOAD_TEST_SECONDS)
            with ThreadPoolExecutor(CLIENT_COUNT) as executor:
                return list(chain.from_iterable(executor.map(run_client, range(CLIENT_COUNT))))

    def _run_client(self, url: str, deadline: float, seed: int) -> list[RequestResult]:
        """Send single-text requests over one connection until `deadline`."""
        results = []
        with closing(HTTPConnection(url.removeprefix("http://"))) as connection:
            for text in self._generate_texts(MAX_REQUESTS_PER_CLIENT, seed):
                start_time = time.perf_counter()
                if start_time > deadline:
                    break
                connection.request("POST", "/predict", json.dumps({"texts": [text]}).encode())
                (prediction,) = json.load(connection.getresponse()).get("predictions", [None])
                results.append(RequestResult(text, prediction, time.perf_counter() - start_time))
        return results


def measure_median_seconds(*command: object) -> float:
    """Return the median duration of three runs of `command`."""
    durations = []
    for _ in range(3):
        with enter_temporary_directory():
            durations.append(measure_command(*command)["seconds"])
    return median(durations)


def run_with_interruptions(command: list[str], output_directory: Path) -> None:
    """Start a Dask prediction, kill one of its workers, later kill the driver, and then rerun it to completion."""
    driver = psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)

    def wait_for_output_files(file_count: int) -> None:
        while len(list(output_directory.glob("*.parquet"))) < file_count:
            assert driver.poll() is None, f"The driver exited with code {driver.returncode} before it was interrupted."
            time.sleep(0.2)

    wait_for_output_files(DASK_FILE_COUNT // 4)
    worker = max(driver.children(), key=lambda child: child.memory_info().rss)  # the helper processes are smaller
    worker.kill()
    wait_for_output_files(DASK_FILE_COUNT // 2)
    driver.kill()
    measure_command(*command)


# Command-line name -> the measurement and its datasets.
BENCHMARKS = {
    "accuracy": (PredictionBenchmark.measure_accuracy, DATASETS),
    "rates": (PredictionBenchmark.measure_throughput, DATASETS),
    "start": (PredictionBenchmark.measure_startup, DATASETS[:1]),
    "server": (PredictionBenchmark.measure_server, DATASETS[:1]),
    "dask": (PredictionBenchmark.measure_dask, DATASETS[:1]),
}


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("benchmarks", nargs="*", choices=BENCHMARKS, help="default: all")
    arguments = parser.parse_args()
    for dataset in DATASETS:
        with TemporaryDirectory() as model_root:
            benchmark = None
            for name in arguments.benchmarks or BENCHMARKS:
                measure, datasets = BENCHMARKS[name]
                if dataset not in datasets:
                    continue
                benchmark = benchmark or PredictionBenchmark(arguments.data_dir, dataset, Path(model_root))
                records = [record | {"hardware": describe_benchmark_hardware()} for record in measure(benchmark)]
                replace_records(f"predicting-{name}", {"dataset": dataset}, records)


if __name__ == "__main__":
    main()
