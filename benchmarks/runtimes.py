"""Measure the throughput and numerical error of Chinese BERT on torch and on ONNX Runtime, in float32 and int8.

Usage: python -m benchmarks.runtimes DATA_DIR
"""

import logging
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnx
from onnxruntime.quantization import quantize_dynamic

from benchmarks.arguments import create_parser
from benchmarks.results import Record, describe_benchmark_hardware, replace_records
from benchmarks.timing import enter_temporary_directory, measure_call
from benchmarks.trials import load_benchmark_dataset, make_benchmark_settings
from vpt_pipeline.config.resolution import resolve_settings
from vpt_pipeline.encoders.base import TextEncoder
from vpt_pipeline.encoders.onnx_export import export_encoder
from vpt_pipeline.encoders.onnx_runtime import OnnxNetwork, open_session
from vpt_pipeline.methods.multiview.views import MultiviewFeaturizer

TEXT_COUNT = 200
WARM_UP_TEXT_COUNT = 20


def create_bert_encoder(precision: str) -> TextEncoder:
    overrides = {"compute.precision": precision, "multiview.cloze_encoder": resolve_settings().backbone}
    return MultiviewFeaturizer(make_benchmark_settings(".", overrides)).encoders["cloze"]


def iterate_runtimes(export_directory: Path) -> Iterator[tuple[str, TextEncoder]]:
    """Yield each runtime's name and encoder, starting with the reference. Each is valid only until the next."""
    encoder = create_bert_encoder("float32")
    yield "torch, float32", encoder

    export_encoder(encoder, export_directory, int8=False)
    float32_path = export_directory / f"{encoder.identity}.onnx"
    quantized_path = export_directory / "quantized.onnx"
    model = onnx.load(float32_path)
    del model.graph.value_info[:]  # these shapes conflict with the ones that the quantizer infers
    quantize_dynamic(model, quantized_path, ["MatMul"], per_channel=True, reduce_range=True)
    for name, path in (("float32", float32_path), ("its own int8", quantized_path)):
        encoder.network = OnnxNetwork(open_session(path), encoder.constant_inputs)
        yield f"ONNX Runtime, {name}", encoder

    yield "ONNX Runtime, our int8", create_bert_encoder("int8")


def compute_relative_error(vectors: np.ndarray, reference: np.ndarray) -> float:
    """Return the Frobenius norm of the error, divided by that of the centered reference vectors."""
    return float(np.linalg.norm(vectors - reference) / np.linalg.norm(reference - reference.mean(axis=0)))


def measure_runtimes(texts: list[str]) -> Iterator[Record]:
    processor, _, _precision = describe_benchmark_hardware(in_int8=False).rpartition(",")
    reference_vectors = None
    with enter_temporary_directory() as directory:
        for name, encoder in iterate_runtimes(directory):
            measure_call(encoder.encode, texts[:WARM_UP_TEXT_COUNT])
            seconds, vectors = measure_call(encoder.encode, texts)
            if reference_vectors is None:
                reference_vectors = vectors
            yield {
                "runtime": name,
                "rate": round(len(texts) / seconds, 1),
                "error": round(compute_relative_error(vectors, reference_vectors), 4),
                "hardware": processor,
            }


def main() -> None:
    data_dir = create_parser(__doc__).parse_args().data_dir
    logging.disable(logging.WARNING)
    texts = load_benchmark_dataset(data_dir, "thucnews10").validation.texts[:TEXT_COUNT]
    replace_records("runtimes", {}, list(measure_runtimes(texts)))


if __name__ == "__main__":
    main()
