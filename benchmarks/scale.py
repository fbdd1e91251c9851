"""Measure the time and peak memory of whole commands as the number of rows, classes and characters grows.

Usage: python -m benchmarks.scale DATA_DIR
"""

import sys
import time
from functools import partial
from http import HTTPStatus
from itertools import cycle, islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from benchmarks.arguments import create_parser
from benchmarks.results import Record, describe_benchmark_hardware, measure_once
from benchmarks.timing import enter_temporary_directory, measure_command
from benchmarks.trials import load_benchmark_dataset
from tests.server_process import send_request, spawn_server
from tests.tiny_models import build_checkpoint
from vpt_pipeline.tables import open_table, write_table

INTERFACES = ("command", "Python", "Kedro")
DISTILLATION_ROW_COUNT = 5000

# Arguments: `fit` and KEY=VALUE settings, or `predict` and a model directory.
PYTHON_PROGRAM = """
import sys, pandas
from vpt_pipeline import FewShotClassifier
rows = pandas.read_csv("in.csv", dtype=str)
if sys.argv[1] == "fit":
    FewShotClassifier(settings=dict(pair.split("=") for pair in sys.argv[2:])).fit(rows.text, rows.label)
else:
    FewShotClassifier.load(sys.argv[2]).predict(rows.text)
"""


class ScaleCase(NamedTuple):
    operation: str
    interface: str
    model_type: str  # "default", "tiny" (a tiny random encoder), or "student" (distilled from the tiny model)
    row_count: int
    class_count: int = 3
    text_length: int = 0  # in characters; 0 means one headline per text

    def to_key(self) -> Record:
        return {
            "feature": self.operation,
            "door": self.interface,
            "encoders": self.model_type,
            "rows": self.row_count,
            "characters": self.text_length,
            "classes": self.class_count,
        }


CASES = [
    *(ScaleCase("fit", interface, "default", 160, class_count=10) for interface in INTERFACES),
    *(ScaleCase("predict", interface, "default", 1) for interface in (*INTERFACES, "server")),
    *(ScaleCase("predict", interface, "default", 500) for interface in (*INTERFACES, "server")),
    *(ScaleCase("predict", interface, "student", 100_000) for interface in INTERFACES),
    ScaleCase("predict", "command", "default", 20, text_length=2000),
    ScaleCase("predict", "command", "student", 10_000, text_length=2000),
    ScaleCase("predict", "command", "student", 100_000, class_count=119),
    ScaleCase("predict", "command", "student", 100_000, class_count=1000),
    ScaleCase("fit", "command", "tiny", 1000, class_count=119),
    ScaleCase("fit", "command", "tiny", 100_000),
    ScaleCase("fit", "command", "tiny", 100_000, class_count=1000),
    ScaleCase("evaluate", "command", "tiny", 1000, class_count=119),
    ScaleCase("evaluate", "command", "tiny", 100_000, class_count=119),
    ScaleCase("suggest", "command", "tiny", 1000, class_count=119),
    ScaleCase("suggest", "command", "tiny", 100_000, class_count=119),
    ScaleCase("explain", "command", "default", 20),
]


class ScaleBenchmark:
    """Runs cases on tables generated from `headlines`, and keeps the fitted models in `model_root` for reuse."""

    def __init__(self, headlines: list[str], model_root: Path) -> None:
        self.headlines = headlines
        self.model_root = model_root
        self.tiny_encoder = build_checkpoint("sentence", model_root / "encoder")

    def measure(self, case: ScaleCase) -> Record:
        with enter_temporary_directory() as directory:
            self._write_table("in.csv", case.row_count, case.class_count, case.text_length)
            if case.operation == "fit":
                record = measure_command(*build_fit_command(case.interface, self._get_overrides(case)))
            elif case.interface == "server":
                record = measure_server_request(self._ensure_model(case))
            else:
                record = measure_command(*build_inference_command(case, self._ensure_model(case), directory))
        return record | {"hardware": describe_benchmark_hardware()}

    def _get_overrides(self, case: ScaleCase) -> list[str]:
        """Return the case's settings as KEY=VALUE strings."""
        return [] if case.model_type == "default" else [f"multiview.sentence_encoder={self.tiny_encoder}"]

    def _ensure_model(self, case: ScaleCase) -> Path:
        """Return the directory of the case's model, fitting or distilling it on first use."""
        model_directory = self.model_root / f"{case.model_type}-{case.class_count}"
        if model_directory.exists():
            return model_directory
        if case.model_type == "student":
            teacher_directory = self._ensure_model(case._replace(model_type="tiny"))
            self._write_table("unlabelled.csv", DISTILLATION_ROW_COUNT, case.class_count)
            measure_command("vpt", "distil", teacher_directory, "unlabelled.csv", "--out", model_directory)
        else:
            self._write_table("train.csv", max(48, 2 * case.class_count), case.class_count)
            options = [f"--set={override}" for override in self._get_overrides(case)]
            measure_command("vpt", "fit", "train.csv", "--out", model_directory, *options)
        return model_directory

    def _write_table(self, file_name: str, row_count: int, class_count: int, text_length: int = 0) -> None:
        """Write labelled rows. Each text starts with the file's initial and its row index, so the cache never hits."""
        headlines = cycle(self.headlines)

        def make_row(index: int) -> tuple[str, str]:
            text = "。".join(islice(headlines, text_length // 10))[:text_length] if text_length else next(headlines)
            return f"{file_name[0]}{index}{text}", str(index % class_count)

        write_table(Path(file_name), ["text", "label"], map(make_row, range(row_count)))


def build_fit_command(interface: str, overrides: list[str]) -> list[object]:
    if interface == "Python":
        return [sys.executable, "-c", PYTHON_PROGRAM, "fit", *overrides]
    if interface == "Kedro":
        return ["vpt", "run", "--params", ",".join([*overrides, "dataset=in.csv", "method=multiview"])]
    return ["vpt", "fit", "in.csv", "--out", "model", *(f"--set={override}" for override in overrides)]


def build_inference_command(case: ScaleCase, model_directory: Path, output_directory: Path) -> list[object]:
    output_path = output_directory / ("out.html" if case.operation == "evaluate" else "out.csv")
    if case.interface == "Python":
        return [sys.executable, "-c", PYTHON_PROGRAM, "predict", model_directory]
    if case.interface == "Kedro":
        parameters = f"model={model_directory},table=in.csv,out={output_path}"
        return ["vpt", "run", "--pipeline=predict", "--params", parameters]
    subcommand = ["predict", "--explain"] if case.operation == "explain" else [case.operation]
    return ["vpt", *subcommand, model_directory, "in.csv", "--out", output_path]


def measure_server_request(model_directory: Path) -> Record:
    """Time one request with all texts of in.csv, after a warm-up request, and read the server's peak memory."""
    texts = [row.text for row in open_table(Path("in.csv"), labelled=False).iter_rows()]
    with spawn_server("serve", model_directory) as (server, url):
        send_request(f"{url}/predict", {"texts": [f"预热{index}" for index in range(20)]})
        start_time = time.perf_counter()
        status, body = send_request(f"{url}/predict", {"texts": texts})
        seconds = time.perf_counter() - start_time
        assert status == HTTPStatus.OK, body
        peak_kib = Path(f"/proc/{server.pid}/status").read_text().split("VmHWM:")[1].split()[0]
    return {"seconds": round(seconds, 2), "peak_mb": int(peak_kib) // 1024}


def main() -> None:
    data_dir = create_parser(__doc__).parse_args().data_dir
    headlines = load_benchmark_dataset(data_dir, "tnews").unlabelled[::-1]
    with TemporaryDirectory() as model_root:
        benchmark = ScaleBenchmark(headlines, Path(model_root))
        for case in CASES:
            measure_once("scale", case.to_key(), partial(benchmark.measure, case))


if __name__ == "__main__":
    main()
