"""Post-training int8 quantization of an ONNX encoder.

One activation scale per tensor is too inaccurate for BERT, because a few channels of a few tokens are a hundred times
larger than the rest. So before each matrix product the channels are centered and equalized, each token gets its own
scale, and outlier channels stay in float32. Per-token scales also make an embedding independent of its batch.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import helper, numpy_helper

from vpt_pipeline.encoders.onnx_runtime import InputFeed, open_session

MAX_WEIGHT_INTEGER = 63  # seven bits: with eight, AVX2's sum of two products overflows
MAX_EMBEDDING_INTEGER = 127
MAX_ACTIVATION_INTEGER = 127
ACTIVATION_ZERO_POINT = 128
MAX_OUTLIER_CHANNELS = 16  # per activation tensor
OUTLIER_RATIO = 5  # an outlier exceeds a token's largest non-outlier channel by this factor
MIN_EMBEDDING_ROWS = 200  # a smaller embedding table stays in float32
MAX_QUANTIZATION_ERROR = 0.25  # relative to the spread between texts; the measured encoders have 0.04 to 0.11


class GraphBuilder:
    """Builds a new graph with the inputs, outputs and initializers of `model`.

    Generated tensor names start with `name_prefix`.
    """

    def __init__(self, model: onnx.ModelProto, name_prefix: str) -> None:
        self.model = model
        self.name_prefix = name_prefix
        self.initializers = {initializer.name: initializer for initializer in model.graph.initializer}
        self.nodes: list[onnx.NodeProto] = []
        self.output_names: set[str] = set()

    def add_node(
        self, op_type: str, *inputs: str | np.ndarray | np.generic, output: str = "", **attributes: Any
    ) -> str:
        """Add a node and return the name of its output. Each input is a tensor name or a constant array."""
        input_names = [value if isinstance(value, str) else self._add_initializer(value) for value in inputs]
        output = output or f"{self.name_prefix}_node_{len(self.nodes)}"
        self.append_node(helper.make_node(op_type, input_names, [output], **attributes))
        return output

    def append_node(self, node: onnx.NodeProto) -> None:
        """Append an existing node, unless an earlier node already produces its output."""
        if node.output[0] not in self.output_names:
            self.nodes.append(node)
            self.output_names.update(node.output)

    def add_int8_lookup(self, integers: np.ndarray, scales: np.ndarray, indices: str, output: str = "") -> str:
        """Add nodes that gather and dequantize rows of a table from `quantize_embeddings`. Return the output name."""
        rows = self.add_node("Cast", self.add_node("Gather", integers, indices), to=onnx.TensorProto.FLOAT)
        return self.add_node("Mul", rows, self.add_node("Gather", scales, indices), output=output)

    def get_array(self, initializer_name: str) -> np.ndarray:
        return numpy_helper.to_array(self.initializers[initializer_name])

    def is_weight_product(self, node: onnx.NodeProto) -> bool:
        """Return whether `node` multiplies its input by a constant float32 matrix."""
        return node.op_type == "MatMul" and self._is_float_matrix(node.input[1])

    def is_embedding_lookup(self, node: onnx.NodeProto) -> bool:
        """Return whether `node` gathers rows of a constant float32 matrix with at least `MIN_EMBEDDING_ROWS` rows."""
        if node.op_type != "Gather" or any(attribute.i for attribute in node.attribute):  # its only attribute is axis
            return False
        return self._is_float_matrix(node.input[0]) and self.initializers[node.input[0]].dims[0] >= MIN_EMBEDDING_ROWS

    def find_bias(self, product_name: str) -> tuple[np.ndarray | float, str]:
        """Return the constant that is added to a product, and the name of the sum; or 0 and `product_name`."""
        consumers = [node for node in self.model.graph.node if product_name in node.input]
        if len(consumers) == 1 and consumers[0].op_type == "Add" and consumers[0].input[1] in self.initializers:
            return self.get_array(consumers[0].input[1]), consumers[0].output[0]
        return 0.0, product_name

    def build_model(self) -> onnx.ModelProto:
        """Return the new model, without the initializers that no node uses."""
        used_names = {name for node in self.nodes for name in node.input}
        initializers = [initializer for name, initializer in self.initializers.items() if name in used_names]
        graph = helper.make_graph(self.nodes, "int8", self.model.graph.input, self.model.graph.output, initializers)
        opsets = [opset for opset in self.model.opset_import if opset.domain != "com.microsoft"]
        opsets.append(helper.make_opsetid("com.microsoft", 1))
        return helper.make_model(graph, opset_imports=opsets, ir_version=self.model.ir_version)

    def _is_float_matrix(self, name: str) -> bool:
        tensor = self.initializers.get(name)
        return tensor is not None and len(tensor.dims) == 2 and tensor.data_type == onnx.TensorProto.FLOAT

    def _add_initializer(self, values: np.ndarray | np.generic) -> str:
        name = f"{self.name_prefix}_constant_{len(self.initializers)}"
        self.initializers[name] = numpy_helper.from_array(np.asarray(values), name)
        return name


@dataclass(frozen=True)
class _ChannelCalibration:
    """The per-channel transform of an activation tensor before it is quantized."""

    mean: np.ndarray
    factors: np.ndarray  # the activations are multiplied by them, and the weights divided
    outlier_indices: np.ndarray

    @classmethod
    def fit(cls, activations: np.ndarray, weights: np.ndarray) -> _ChannelCalibration:
        """Calibrate on `activations` [tokens, channels] and all the `weights` [channels, outputs] that they feed."""
        mean = activations.mean(axis=0)
        std = activations.std(axis=0)
        std = np.maximum(std, np.median(std) + 1e-6)
        factors = np.sqrt((weights.std(axis=1) + 1e-6) / std)

        magnitudes = np.abs(activations - mean) * factors
        max_inlier_magnitudes = np.sort(magnitudes, axis=1)[:, -min(MAX_OUTLIER_CHANNELS + 1, len(mean)), None]
        ratios = (magnitudes / (max_inlier_magnitudes + 1e-9)).max(axis=0)
        candidates = np.argsort(-ratios, kind="stable")[:MAX_OUTLIER_CHANNELS]
        return cls(mean, factors, candidates[ratios[candidates] > OUTLIER_RATIO])

    @property
    def is_quantized(self) -> np.ndarray:
        """A boolean mask [channels] that is False for the outliers."""
        return ~np.isin(np.arange(len(self.mean)), self.outlier_indices)


class _QuantizedActivations(NamedTuple):
    """The names of the tensors that replace one float32 activation tensor."""

    integers: str
    token_scales: str
    outliers: str  # empty if there is no outlier channel


def quantize_graph(model: onnx.ModelProto, feeds: Sequence[InputFeed], name_prefix: str = "int8") -> onnx.ModelProto:
    """Return a copy of `model` with int8 weight matrices and embedding tables, calibrated on the inputs `feeds`."""
    builder = GraphBuilder(model, name_prefix)
    products = [node for node in model.graph.node if builder.is_weight_product(node)]
    input_names = list(dict.fromkeys(node.input[0] for node in products))
    calibrations = {}
    for name, samples in _collect_activations(model, input_names, feeds).items():
        weights = np.hstack([builder.get_array(node.input[1]) for node in products if node.input[0] == name])
        calibrations[name] = _ChannelCalibration.fit(samples, weights)

    activations: dict[str, _QuantizedActivations] = {}
    for node in model.graph.node:
        if builder.is_weight_product(node):
            name = node.input[0]
            if name not in activations:
                activations[name] = _add_activation_quantizer(builder, name, calibrations[name])
            _add_int8_product(builder, node, calibrations[name], activations[name])
        elif builder.is_embedding_lookup(node):
            integers, scales = quantize_embeddings(builder.get_array(node.input[0]))
            builder.add_int8_lookup(integers, scales, node.input[1], node.output[0])
        else:
            builder.append_node(node)
    return builder.build_model()


def quantize_embeddings(table: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return an embedding table as int8 [rows, dimension], and each row's scale [rows, 1]."""
    return _quantize_symmetric(table, MAX_EMBEDDING_INTEGER, axis=1)


def is_quantization_accurate(quantized: np.ndarray, reference: np.ndarray) -> bool:
    """Return whether the error of `quantized` embeddings [texts, dimension] is within `MAX_QUANTIZATION_ERROR`."""
    error = np.linalg.norm(quantized - reference)
    spread = np.linalg.norm(reference - reference.mean(axis=0))
    return bool(error <= MAX_QUANTIZATION_ERROR * spread)


def _quantize_symmetric(values: np.ndarray, max_integer: int, axis: int) -> tuple[np.ndarray, np.ndarray]:
    """Return integers in [-max_integer, max_integer], and their scales, each of which is shared along `axis`."""
    scales = (np.abs(values).max(axis=axis, keepdims=True) / max_integer).clip(min=1e-12).astype(np.float32)
    return np.rint(values / scales).astype(np.int8), scales


def _collect_activations(model: onnx.ModelProto, names: list[str], feeds: Sequence[InputFeed]) -> dict[str, np.ndarray]:
    """Run `model` on `feeds`, and return the values of the tensors `names`, each [tokens, channels]."""
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    session = open_session(model.SerializeToString())
    del model.graph.output[1:]
    outputs_by_feed = [session.run(names, feed) for feed in feeds]
    return {
        name: np.concatenate([output.reshape(-1, output.shape[-1]) for output in outputs])
        for name, outputs in zip(names, zip(*outputs_by_feed, strict=True), strict=True)
    }


def _add_activation_quantizer(
    builder: GraphBuilder, input_name: str, calibration: _ChannelCalibration
) -> _QuantizedActivations:
    """Add nodes that center, equalize and quantize the tensor `input_name`, and that extract its outlier channels."""
    add_node = builder.add_node
    centered = add_node("Sub", input_name, calibration.mean)
    equalized = add_node("Mul", centered, calibration.factors * calibration.is_quantized)
    max_magnitudes = add_node("ReduceMax", add_node("Abs", equalized), np.array([-1]))
    token_scales = add_node("Max", max_magnitudes, np.float32(1e-9))
    scaled = add_node("Div", equalized, token_scales)
    step = np.float32(1 / MAX_ACTIVATION_INTEGER)
    integers = add_node("QuantizeLinear", scaled, step, np.uint8(ACTIVATION_ZERO_POINT))
    outliers = ""
    if len(calibration.outlier_indices):
        outliers = add_node("Gather", centered, calibration.outlier_indices, axis=-1)
    return _QuantizedActivations(integers, token_scales, outliers)


def _add_int8_product(
    builder: GraphBuilder, node: onnx.NodeProto, calibration: _ChannelCalibration, activations: _QuantizedActivations
) -> None:
    """Add the int8 equivalent of the MatMul `node`. The channel means are folded into the bias that follows it."""
    add_node = builder.add_node
    weights = builder.get_array(node.input[1])
    equalized_weights = weights * (calibration.is_quantized / calibration.factors)[:, None]
    weight_integers, weight_scales = _quantize_symmetric(equalized_weights, MAX_WEIGHT_INTEGER, axis=0)
    product = add_node(
        "MatMulIntegerToFloat",
        activations.integers,
        weight_integers,
        np.float32(1 / MAX_ACTIVATION_INTEGER),
        weight_scales.ravel(),
        np.uint8(ACTIVATION_ZERO_POINT),
        domain="com.microsoft",
    )
    product = add_node("Mul", product, activations.token_scales)
    if activations.outliers:
        outlier_product = add_node("MatMul", activations.outliers, weights[calibration.outlier_indices])
        product = add_node("Add", product, outlier_product)
    bias, output = builder.find_bias(node.output[0])
    add_node("Add", product, bias + calibration.mean @ weights, output=output)
