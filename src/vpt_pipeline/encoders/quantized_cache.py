"""The cache of int8 encoders. Each is quantized once per machine, and stored next to the downloaded models."""

import os
from collections.abc import Callable
from pathlib import Path

from filelock import FileLock

from vpt_pipeline.config.paths import get_cache_directory
from vpt_pipeline.config.resources import get_memory_limit
from vpt_pipeline.encoders.base import TextEncoder
from vpt_pipeline.encoders.instructed import InstructedEncoder
from vpt_pipeline.encoders.onnx_runtime import OnnxFiles, get_template_path
from vpt_pipeline.encoders.precision import is_on_cpu
from vpt_pipeline.storage.files import find_existing_ancestor, wrap_os_errors

CACHE_DIRECTORY_NAME = "int8-2"  # increment the number with any change to how a graph is built or quantized
QUANTIZABLE_ARCHITECTURES = {"bert", "xlm-roberta", "mpnet", "deberta-v2"}  # their int8 accuracy has been measured
MIN_HIDDEN_SIZE = 256  # int8 does not speed up a smaller model
MAX_PARAMETERS = 450_000_000  # a serialized float32 ONNX model is limited to 2 GB
LOW_MEMORY_MAX_PARAMETERS = 300_000_000  # quantizing a larger model takes 8 GB
LOW_MEMORY_BYTES = 12e9  # with less memory than this, LOW_MEMORY_MAX_PARAMETERS applies


def should_quantize(encoder: TextEncoder) -> bool:
    """Return whether the settings, the architecture and the available memory allow `encoder` to run in int8."""
    precision = encoder.compute.precision
    if precision not in ("auto", "int8") or not is_on_cpu(encoder.compute):
        return False
    config = encoder.checkpoint.config
    if config.get("model_type") not in QUANTIZABLE_ARCHITECTURES:
        return False
    hidden_size = config["hidden_size"]
    if precision == "auto" and hidden_size < MIN_HIDDEN_SIZE:
        return False
    if isinstance(encoder, InstructedEncoder):  # it is quantized one layer at a time, so its size is not limited
        return True
    layer_parameter_count = hidden_size * (4 * hidden_size + 2 * config["intermediate_size"])
    parameter_count = hidden_size * config["vocab_size"] + config["num_hidden_layers"] * layer_parameter_count
    max_parameters = MAX_PARAMETERS if get_memory_limit() >= LOW_MEMORY_BYTES else LOW_MEMORY_MAX_PARAMETERS
    return parameter_count <= max_parameters


def load_quantized_files(encoder: TextEncoder, create_float32_encoder: Callable[[], TextEncoder]) -> OnnxFiles:
    """Return the int8 files of `encoder`. On a cache miss, quantize it into the first writable cache directory.

    `create_float32_encoder` returns the same encoder in float32 on the CPU.
    """
    identity = encoder.identity
    candidates = _list_cache_directories()
    directory = next((path for path in candidates if get_template_path(path, identity).exists()), None)
    if directory is None:
        writable = (path for path in candidates if os.access(find_existing_ancestor(path / identity), os.W_OK))
        directory = next(writable, candidates[-1])
        _quantize_encoder(create_float32_encoder(), directory)
    return OnnxFiles(directory, identity, "Delete that directory; the next run quantizes the encoder again.")


def _list_cache_directories() -> list[Path]:
    from huggingface_hub.constants import HF_ASSETS_CACHE

    return [Path(HF_ASSETS_CACHE, "vpt-pipeline", CACHE_DIRECTORY_NAME), get_cache_directory() / CACHE_DIRECTORY_NAME]


def _quantize_encoder(encoder: TextEncoder, directory: Path) -> None:
    with wrap_os_errors(directory):
        directory.mkdir(parents=True, exist_ok=True)
    with FileLock(directory / ".lock"):
        if isinstance(encoder, InstructedEncoder):
            from vpt_pipeline.encoders.bert_graph import write_int8_files

            write_int8_files(encoder, directory)
        else:
            from vpt_pipeline.encoders.onnx_export import export_encoder
            from vpt_pipeline.encoders.pretrained import release_shared_models

            export_encoder(encoder, directory, int8=True)
            release_shared_models()
