"""Measure the time and memory of `vpt fit` and `vpt predict` with the default encoder and with smaller ones.

Usage: python -m benchmarks.encoder_cost DATA_DIR
"""

import os
from statistics import median
from unittest.mock import patch

from benchmarks.arguments import create_parser
from benchmarks.results import Record, describe_benchmark_hardware, replace_records
from benchmarks.timing import enter_temporary_directory, measure_command
from benchmarks.trials import SMALL_ENCODER, load_benchmark_dataset, sample_training_shots, write_examples, write_texts
from vpt_pipeline.config.resolution import resolve_settings

HEADLINE_COUNT = 500
FIT_OPTIONS = {
    "Default": [],
    "BERT and MiniLM": ["--encoder", SMALL_ENCODER, f"--set=multiview.cloze_encoder={resolve_settings().backbone}"],
    "`--preset fast`": ["--preset", "fast"],
}


def measure_fit_and_predict(data_dir: str, fit_options: list[str]) -> Record:
    """Time a 16-shot fit on thucnews10, the prediction of one text, and the prediction of a table."""
    corpus = load_benchmark_dataset(data_dir, "thucnews10")
    with enter_temporary_directory():
        write_examples("train.csv", sample_training_shots(corpus, 16))
        write_texts("texts.csv", corpus.test.texts[:HEADLINE_COUNT])
        fit_run = measure_command("vpt", "fit", "train.csv", "--out", "model", *fit_options)
        single_text_runs = [
            measure_command("vpt", "predict", "model", "--text", text) for text in corpus.validation.texts[:3]
        ]
        table_run = measure_command("vpt", "predict", "model", "texts.csv", "--out", "predictions.csv")
    return {
        "fit_seconds": fit_run["seconds"],
        "one_row_seconds": median(run["seconds"] for run in single_text_runs),
        "rate": round(HEADLINE_COUNT / table_run["seconds"], 1),
        "peak_mb": table_run["peak_mb"],
        "hardware": describe_benchmark_hardware(),
    }


def measure_quantization() -> Record:
    """Time a zero-shot fit that must first quantize the downloaded default encoder to int8."""
    with (
        enter_temporary_directory() as directory,
        patch.dict(os.environ, {"HF_ASSETS_CACHE": str(directory / "assets")}),
    ):
        run = measure_command("vpt", "fit", "--class", "体育", "--class", "财经", "--out", "model")
    return {"conversion_seconds": run["seconds"], "conversion_peak_mb": run["peak_mb"]}


def main() -> None:
    data_dir = create_parser(__doc__).parse_args().data_dir
    records = {
        name: {"encoders": name} | measure_fit_and_predict(data_dir, options) for name, options in FIT_OPTIONS.items()
    }
    records["Default"] |= measure_quantization()
    replace_records("encoder-cost", {}, list(records.values()))


if __name__ == "__main__":
    main()
