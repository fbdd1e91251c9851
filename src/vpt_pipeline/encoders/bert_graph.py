"""The int8 ONNX graph of `InstructedEncoder`, built from the checkpoint one layer at a time, without torch.

The graph takes `ids` [rows, positions], without padding, and `prefix` [layers, 2, prompt tokens, dimension].
Its outputs are the embeddings, and the first row's keys and values, from which a prefix is computed.
"""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper
from safetensors import safe_open
from safetensors.numpy import save

from vpt_pipeline.encoders.instructed import WEIGHTS_FILE, InstructedEncoder
from vpt_pipeline.encoders.onnx_export import (
    CALIBRATION_TEXTS,
    log_quantization,
    save_with_external_data,
    write_network,
    write_template_file,
)
from vpt_pipeline.encoders.onnx_runtime import InputFeed, get_prefix_path, load_session, open_session
from vpt_pipeline.encoders.quantization import (
    GraphBuilder,
    is_quantization_accurate,
    quantize_embeddings,
    quantize_graph,
)
from vpt_pipeline.errors import VptError
from vpt_pipeline.progress import create_progress_bar
from vpt_pipeline.storage.files import write_bytes

OPSET_VERSION = 20
IR_VERSION = 10
CALIBRATION_PROMPT = "Instruct: Classify the text\nQuery: "  # fixed, because all prompts share one graph
EMBEDDING_CHUNK_ROWS = 8192  # rows of the embedding table that are quantized at a time

TensorReader = Callable[[str], np.ndarray]  # returns the checkpoint's tensor of that name


def write_int8_files(encoder: InstructedEncoder, directory: Path) -> None:
    """Write the shared graph if it does not exist, and then the prefix and the token template of `encoder`."""
    calibration_encoder = InstructedEncoder(encoder.checkpoint, encoder.compute, CALIBRATION_PROMPT)
    stem = directory / f"network-{calibration_encoder.identity}"
    graph_path = Path(f"{stem}.onnx")
    empty_prefix = _create_empty_prefix(encoder.checkpoint.config)

    def save_validated_graph(temporary_path: Path) -> None:
        model, sequences, reference_embeddings = _build_int8_graph(calibration_encoder)
        save_with_external_data(model, temporary_path)
        del model
        session = open_session(temporary_path)
        embeddings = [session.run(None, {"ids": ids, "prefix": empty_prefix})[0] for ids in sequences]
        if not is_quantization_accurate(np.concatenate(embeddings), reference_embeddings):
            raise VptError(
                f"The int8 quantization error of {encoder.checkpoint.name} is too large. Set compute.precision=float32."
            )

    def compute_keys_and_values(ids: np.ndarray) -> np.ndarray:
        _, keys_and_values = load_session(graph_path).run(None, {"ids": ids, "prefix": empty_prefix})
        return keys_and_values.reshape(-1, 2, *keys_and_values.shape[1:])

    if not graph_path.exists():
        log_quantization(encoder)
        write_network(stem, save_validated_graph, encoder.tokenizer)
    prefix = encoder.compute_prefix(compute_keys_and_values)
    write_bytes(get_prefix_path(directory, encoder.identity), save({"prefix": prefix}))
    write_template_file(encoder, stem, is_int8=True)


def _build_int8_graph(encoder: InstructedEncoder) -> tuple[onnx.ModelProto, list[np.ndarray], np.ndarray]:
    """Return the graph, the token ids of the calibration texts, and their float32 embeddings."""
    config = encoder.checkpoint.config
    layer_count = config["num_hidden_layers"]
    sequences = encoder.tokenize_with_prompt(CALIBRATION_TEXTS)
    empty_prefix = _create_empty_prefix(config)
    with safe_open(encoder.checkpoint.directory / WEIGHTS_FILE, "numpy") as file:
        keys = {key.removeprefix("bert.").removeprefix("roberta."): key for key in file.keys()}  # noqa: SIM118

        def read_tensor(name: str) -> np.ndarray:
            if name not in keys:
                raise VptError(f"{WEIGHTS_FILE} of {encoder.checkpoint.name} is missing the tensor {name}.")
            return file.get_tensor(keys[name])

        subgraphs = [_build_embeddings(read_tensor, config, encoder.first_position)]
        text_states = _run_subgraph(subgraphs[0], [{"ids": ids, "prefix": empty_prefix} for ids in sequences])
        with create_progress_bar(layer_count, "Quantizing", "layers") as bar:
            for index in range(layer_count):
                layer = _build_layer(read_tensor, config, index)
                feeds = [{f"states_{index}": states, "prefix": empty_prefix} for states in text_states]
                text_states = _run_subgraph(layer, feeds)
                subgraphs.append(quantize_graph(layer, feeds, f"int8_{index}"))
                bar.update()
    return _join_subgraphs(subgraphs), sequences, np.concatenate([states.mean(axis=1) for states in text_states])


def _create_empty_prefix(config: dict[str, Any]) -> np.ndarray:
    return np.zeros((config["num_hidden_layers"], 2, 0, config["hidden_size"]), np.float32)


def _build_embeddings(read_tensor: TensorReader, config: dict[str, Any], first_position: int) -> onnx.ModelProto:
    """Return the subgraph from `ids` to `states_0`, with an int8 word table and positions that follow the prefix."""
    builder = _create_builder("embeddings", ["ids", "prefix"], ["states_0"])
    add_node = builder.add_node
    word_table = read_tensor("embeddings.word_embeddings.weight")
    chunks = np.array_split(word_table, -(-len(word_table) // EMBEDDING_CHUNK_ROWS))
    quantized_chunks = (quantize_embeddings(chunk.astype(np.float32)) for chunk in chunks)
    integers, scales = map(np.concatenate, zip(*quantized_chunks, strict=True))
    word_embeddings = builder.add_int8_lookup(integers, scales, "ids")

    position_table = read_tensor("embeddings.position_embeddings.weight")[first_position:].astype(np.float32)
    position_table += read_tensor("embeddings.token_type_embeddings.weight")[0]
    start = add_node("Shape", "prefix", start=2, end=3)
    end = add_node("Add", start, add_node("Shape", "ids", start=1))
    embeddings = add_node("Add", word_embeddings, add_node("Slice", position_table, start, end))
    _add_layer_norm(builder, read_tensor, config, "embeddings", embeddings, "states_0")
    return builder.build_model()


def _build_layer(read_tensor: TensorReader, config: dict[str, Any], index: int) -> onnx.ModelProto:
    """Return the float32 subgraph of the transformer layer `index`, which attends to the prefix and the text."""
    states, next_states = f"states_{index}", f"states_{index + 1}"
    builder = _create_builder(f"layer_{index}", [states, "prefix"], [next_states])
    add_node = builder.add_node
    head_count = config["num_attention_heads"]
    head_size = config["hidden_size"] // head_count

    def add_linear(name: str, inputs: str, output: str = "") -> str:
        weight, bias = (read_tensor(f"encoder.layer.{index}.{name}.{suffix}") for suffix in ("weight", "bias"))
        product = add_node("MatMul", inputs, weight.T.astype(np.float32))
        return add_node("Add", product, bias.astype(np.float32), output=output)

    def add_residual_block(name: str, inputs: str, residual: str, output: str = "") -> str:
        summed = add_node("Add", add_linear(f"{name}.dense", inputs), residual)
        return _add_layer_norm(builder, read_tensor, config, f"encoder.layer.{index}.{name}", summed, output)

    def split_heads(values: str, permutation: list[int]) -> str:
        return add_node("Transpose", add_node("Reshape", values, np.array([0, 0, head_count, -1])), perm=permutation)

    layer_prefix = add_node("Gather", "prefix", np.array(index))
    batch_repeats = add_node("Concat", add_node("Shape", states, end=1), np.array([1, 1]), axis=0)

    def prepend_prefix(name: str, prefix_index: int) -> str:
        cached = add_node("Tile", add_node("Gather", layer_prefix, np.array([prefix_index])), batch_repeats)
        return add_node("Concat", cached, add_linear(f"attention.self.{name}", states, f"{name}_{index}"), axis=1)

    queries = split_heads(add_linear("attention.self.query", states), [0, 2, 1, 3])
    logits = add_node("MatMul", queries, split_heads(prepend_prefix("key", 0), [0, 2, 3, 1]))
    attention = add_node("Softmax", add_node("Mul", logits, np.float32(head_size**-0.5)))
    context = add_node("MatMul", attention, split_heads(prepend_prefix("value", 1), [0, 2, 1, 3]))
    context = add_node("Reshape", add_node("Transpose", context, perm=[0, 2, 1, 3]), np.array([0, 0, -1]))
    attention_output = add_residual_block("attention.output", context, states)
    intermediate = add_node("Gelu", add_linear("intermediate.dense", attention_output))
    add_residual_block("output", intermediate, attention_output, next_states)
    return builder.build_model()


def _add_layer_norm(
    builder: GraphBuilder, read_tensor: TensorReader, config: dict[str, Any], name: str, inputs: str, output: str
) -> str:
    scale, bias = (read_tensor(f"{name}.LayerNorm.{suffix}").astype(np.float32) for suffix in ("weight", "bias"))
    return builder.add_node("LayerNormalization", inputs, scale, bias, epsilon=config["layer_norm_eps"], output=output)


def _join_subgraphs(subgraphs: list[onnx.ModelProto]) -> onnx.ModelProto:
    """Join the embedding and layer subgraphs, and add pooling. `subgraphs` is emptied, to hold the weights once."""
    layer_count = len(subgraphs) - 1
    builder = _create_builder("pooling", ["ids", "prefix"], ["embeddings", "keys_and_values"])
    builder.add_node("ReduceMean", f"states_{layer_count}", np.array([1]), keepdims=0, output="embeddings")
    projection_names = [f"{name}_{index}" for index in range(layer_count) for name in ("key", "value")]
    first_rows = [builder.add_node("Gather", name, np.array([0])) for name in projection_names]
    builder.add_node("Concat", *first_rows, axis=0, output="keys_and_values")
    model = builder.build_model()
    pooling_nodes = list(model.graph.node)
    del model.graph.node[:]
    while subgraphs:
        subgraph = subgraphs.pop(0)
        model.graph.node.extend(subgraph.graph.node)
        model.graph.initializer.extend(subgraph.graph.initializer)
    model.graph.node.extend(pooling_nodes)
    return model


def _create_builder(graph_name: str, input_names: list[str], output_names: list[str]) -> GraphBuilder:
    def describe_tensor(name: str) -> onnx.ValueInfoProto:
        return helper.make_tensor_value_info(name, TensorProto.INT64 if name == "ids" else TensorProto.FLOAT, None)

    inputs = [describe_tensor(name) for name in input_names]
    outputs = [describe_tensor(name) for name in output_names]
    graph = helper.make_graph([], graph_name, inputs, outputs)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", OPSET_VERSION)], ir_version=IR_VERSION)
    return GraphBuilder(model, graph_name)


def _run_subgraph(subgraph: onnx.ModelProto, feeds: Sequence[InputFeed]) -> list[np.ndarray]:
    session = open_session(subgraph.SerializeToString())
    return [session.run(None, feed)[0] for feed in feeds]
