"""Export of encoders to the files that `onnx_runtime` loads.

torch is imported only to trace a network, because `bert_graph` writes these files without it.
"""

import json
import logging
import shutil
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import onnx

from vpt_pipeline.data.language import CHINESE_BACKGROUND_SENTENCES, ENGLISH_BACKGROUND_SENTENCES
from vpt_pipeline.encoders.base import TextEncoder
from vpt_pipeline.encoders.onnx_runtime import (
    NETWORK_FILE_SUFFIXES,
    OnnxNetwork,
    build_input_feed,
    get_template_path,
    open_session,
)
from vpt_pipeline.encoders.quantization import is_quantization_accurate, quantize_graph
from vpt_pipeline.encoders.tokenization import serialize_token_template
from vpt_pipeline.errors import VptError, summarize_error
from vpt_pipeline.storage.files import create_scratch_directory, replace_durably, write_text
from vpt_pipeline.storage.hashing import hash_file

if TYPE_CHECKING:
    from tokenizers import Tokenizer
    from torch.onnx import ONNXProgram

logger = logging.getLogger(__name__)

CALIBRATION_TEXTS = CHINESE_BACKGROUND_SENTENCES + ENGLISH_BACKGROUND_SENTENCES


def export_encoder(encoder: TextEncoder, directory: Path, int8: bool) -> None:
    """Write `encoder`, which must run in float32 on the CPU, to `directory`. An existing shared graph is reused."""
    graph_encoder = encoder.shared_graph_encoder
    stem = directory / graph_encoder.identity
    if not Path(f"{stem}.onnx").exists():
        if int8:
            log_quantization(graph_encoder)
            model = _quantize_if_accurate(_trace_network(graph_encoder).model_proto, graph_encoder)
            save_graph = partial(save_with_external_data, model)
        else:
            save_graph = partial(_trace_network(graph_encoder).save, external_data=True)
        write_network(stem, save_graph, graph_encoder.tokenizer)
    write_template_file(encoder, stem, int8)


def log_quantization(encoder: TextEncoder) -> None:
    logger.warning("Quantizing %s to int8, once on this machine.", Path(encoder.checkpoint.name).name)


def write_network(stem: Path, save_graph: Callable[[Path], object], tokenizer: Tokenizer) -> None:
    """Write `STEM.onnx`, its weights and its tokenizer. The graph is renamed last, so it implies the other files."""
    with create_scratch_directory(stem) as scratch_directory:
        graph_path = scratch_directory / f"{stem.name}.onnx"
        save_graph(graph_path)
        tokenizer.save(str(scratch_directory / f"{stem.name}.tokenizer.json"), pretty=False)
        shutil.copymode(graph_path, f"{graph_path}.data")  # onnx makes the data file readable only by its owner
        for suffix in NETWORK_FILE_SUFFIXES:
            replace_durably(scratch_directory / f"{stem.name}.{suffix}", Path(f"{stem}.{suffix}"))


def save_with_external_data(model: onnx.ModelProto, path: Path) -> None:
    """Save the graph to `path`, and its weights to `PATH.data`."""
    onnx.save(model, path, save_as_external_data=True, location=f"{path.name}.data")


def write_template_file(encoder: TextEncoder, stem: Path, is_int8: bool) -> None:
    """Write the encoder's token template and its network's `stem`. Call this last: it marks the export as complete."""
    metadata = serialize_token_template(encoder.token_template)
    metadata |= {"network": stem.name, "constants": encoder.constant_inputs}
    if is_int8:
        # A few weights round differently on another machine, so the cache key includes their hash.
        metadata["precision"] = f"int8 {hash_file(Path(f'{stem}.onnx.data'))[:16]}"
    write_text(get_template_path(stem.parent, encoder.identity), json.dumps(metadata))


def _trace_network(encoder: TextEncoder) -> ONNXProgram:
    """Convert the encoder's torch network to ONNX, with dynamic axes for the batch size and any variable length."""
    import torch
    from onnxscript.ir.passes.common import ClearMetadataAndDocStringPass

    from vpt_pipeline.encoders.pretrained import TORCH_STATE_LOCK

    network = encoder.network
    assert isinstance(network, torch.nn.Module)
    template = encoder.token_template
    ids, mask = map(torch.from_numpy, template.build_batch(encoder.tokenize(["一二三 one two", "一"])))
    constant_inputs = {name: torch.tensor(values) for name, values in encoder.constant_inputs.items()}
    dynamic_axes = {0: "rows"} if template.pads_to_max_length else {0: "rows", 1: "positions"}
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    try:
        with TORCH_STATE_LOCK, warnings.catch_warnings(action="ignore"):
            program = torch.onnx.export(
                network.eval(),
                (ids, mask),
                kwargs=constant_inputs,
                input_names=["ids", "mask", *constant_inputs],
                dynamic_shapes=(dynamic_axes, dynamic_axes, *[None] * len(constant_inputs)),
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = summarize_error(error.__cause__ or error)
        raise VptError(f"torch cannot export {encoder.checkpoint.name} as ONNX: {cause}") from error
    assert program is not None
    # Each node's metadata holds a stack trace, which would disclose local paths.
    ClearMetadataAndDocStringPass()(program.model)
    return program


def _quantize_if_accurate(model: onnx.ModelProto, encoder: TextEncoder) -> onnx.ModelProto:
    """Return `model` quantized to int8, or unchanged if the quantization error is too large."""
    template = encoder.token_template
    sequences = encoder.tokenize(CALIBRATION_TEXTS)
    batches = [template.build_batch([token_ids[: template.max_text_tokens]]) for token_ids in sequences]
    input_names = [graph_input.name for graph_input in model.graph.input]
    feeds = [build_input_feed(input_names, ids, mask, encoder.constant_inputs) for ids, mask in batches]
    quantized_model = quantize_graph(model, feeds)

    quantized_network = OnnxNetwork(open_session(quantized_model.SerializeToString()), encoder.constant_inputs)
    reference_embeddings = np.concatenate([encoder.network.run(*batch) for batch in batches[::2]])
    quantized_embeddings = np.concatenate([quantized_network.run(*batch) for batch in batches[::2]])
    if is_quantization_accurate(quantized_embeddings, reference_embeddings):
        return quantized_model
    logger.warning("The int8 quantization error of %s is too large. Using float32.", encoder.checkpoint.name)
    return model
