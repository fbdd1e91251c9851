"""The torch back end: freezing a model, and the networks that pool its hidden states into embeddings."""

import copy
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import conv2d, linear, pad, scaled_dot_product_attention

from vpt_pipeline.encoders.devices import estimate_batch_tokens, is_amd_with_avx512

# Architectures whose blocks accept bfloat16 from a linear layer. Others combine it with float32 tensors and raise.
BFLOAT16_ARCHITECTURES = {"bert", "roberta", "xlm-roberta", "siglip", "clip", "chinese_clip"}
# The `tokens` view averages the top layers, because the last one is specialized for token prediction.
MAX_AVERAGED_LAYERS = 3


class Bfloat16Linear(nn.Module):
    """A linear layer that multiplies in bfloat16. The weights are cast once, on first use."""

    def __init__(self, layer: nn.Linear, output_dtype: torch.dtype) -> None:
        super().__init__()
        self.weight = layer.weight
        self.bias = layer.bias
        self.output_dtype = output_dtype

    @cached_property
    def bfloat16_parameters(self) -> tuple[Tensor, Tensor | None]:
        with torch.inference_mode(False):  # inference tensors cannot be used in a later backward pass
            return self.weight.bfloat16(), None if self.bias is None else self.bias.bfloat16()

    def forward(self, inputs: Tensor) -> Tensor:
        return linear(inputs.bfloat16(), *self.bfloat16_parameters).to(self.output_dtype)


class ConvolvedLinear(nn.Module):
    """A float32 linear layer computed as a 1 x 1 convolution, which torch dispatches to oneDNN instead of MKL."""

    def __init__(self, layer: nn.Linear) -> None:
        super().__init__()
        self.weight = layer.weight
        self.bias = layer.bias

    def forward(self, inputs: Tensor) -> Tensor:
        if torch.compiler.is_exporting():
            return linear(inputs, self.weight, self.bias)
        image = inputs.reshape(1, -1, 1, inputs.shape[-1]).permute(0, 3, 1, 2)  # [1, features, rows, 1], channels last
        outputs = conv2d(image, self.weight[:, :, None, None], self.bias)
        return outputs.permute(0, 2, 3, 1).reshape(*inputs.shape[:-1], -1)


def freeze_model[Model: nn.Module](model: Model, device: torch.device, dtype: torch.dtype, architecture: str) -> Model:
    """Disable dropout and weight gradients in place, and make the transformer blocks' linear layers use `dtype`.

    Embedding tables, normalization layers, the residual stream and the heads stay in float32. On a CPU the tables
    stay memory-mapped from the checkpoint, so the rows of unused tokens take no memory.
    """
    model.eval().requires_grad_(False).to(device)
    output_dtype = dtype if architecture in BFLOAT16_ARCHITECTURES else torch.float32
    block_lists = [module for module in model.modules() if isinstance(module, nn.ModuleList)]
    for parent in [module for blocks in block_lists for module in blocks.modules()]:
        for name, child in parent.named_children():
            if type(child) is not nn.Linear:
                continue
            if dtype == torch.bfloat16:
                setattr(parent, name, Bfloat16Linear(child, output_dtype))
            elif is_amd_with_avx512(device):  # MKL has half of oneDNN's throughput on these CPUs
                setattr(parent, name, ConvolvedLinear(child))
    return model


def copy_structure[Model: nn.Module](model: Model, substitutes: dict[int, Any]) -> Model:
    """Return a deep copy of `model` that shares its tensors. `substitutes` maps an object's `id` to its replacement."""
    shared_tensors = {id(tensor): tensor for tensor in (*model.parameters(), *model.buffers())}
    return copy.deepcopy(model, shared_tensors | substitutes)


def copy_with_module[Model: nn.Module](model: Model, old: nn.Module, new: nn.Module) -> Model:
    """Return a copy of `model` in which `new` replaces `old`. Only the ancestors of `old` are copied.

    A forward hook would instead affect every thread that shares the model.
    """
    shared_modules = {id(module): module for module in model.modules() if old not in module.modules()}
    return copy_structure(model, shared_modules | {id(old): new})


def compute_masked_mean(states: Tensor, mask: Tensor) -> Tensor:
    """Average `states` [rows, positions, dimension] over the positions where `mask` [rows, positions] is set."""
    weights = mask.to(states.dtype)
    return (weights[:, None] @ states)[:, 0] / weights.sum(dim=1, keepdim=True).clamp(min=1)


class TorchNetwork(nn.Module):
    """An `EncoderNetwork` whose `forward` maps token ids and an attention mask to embeddings [rows, dimension]."""

    thread_count = 1  # torch parallelizes within each batch

    def __init__(self, model: Any, hidden_size: int | None = None) -> None:
        """`hidden_size` is required if `model` has no `transformers` configuration."""
        super().__init__()
        self.model = model
        self.device = next(model.parameters()).device
        self.allows_padding = self.device.type != "cpu"
        hidden_size = hidden_size or model.config.get_text_config().hidden_size
        self.max_batch_tokens = estimate_batch_tokens(self.device, hidden_size)

    @torch.inference_mode()
    def run(self, ids: np.ndarray, mask: np.ndarray) -> np.ndarray:
        return self(self.to_tensor(ids), self.to_tensor(mask)).float().cpu().numpy()

    def to_tensor(self, values: Any) -> Tensor:
        """Copy an array-like to the network's device."""
        return torch.as_tensor(np.array(values), device=self.device)


class LastLayerPooler(TorchNetwork):
    """Pools the last hidden layer: its first position if `pooling` is `cls`, and otherwise its mean."""

    def __init__(self, model: Any, pooling: str) -> None:
        super().__init__(model)
        self.pooling = pooling

    def forward(self, ids: Tensor, mask: Tensor) -> Tensor:
        states = self.model(ids, attention_mask=mask).last_hidden_state
        return states[:, 0] if self.pooling == "cls" else compute_masked_mean(states, mask)


class ClozePooler(TorchNetwork):
    """Pools a masked language model's hidden states into the `CLOZE_VIEWS`."""

    def __init__(self, model: Any, template_layout: list[int], mask_id: int) -> None:
        """`template_layout` is the prefix length, the suffix length, and 1 if the prefix has a mask token, else 0."""
        super().__init__(model)
        self.template_layout = template_layout
        self.mask_id = mask_id
        self.averaged_layer_count = min(MAX_AVERAGED_LAYERS, max(1, model.config.num_hidden_layers // 4))

    def forward(self, ids: Tensor, mask: Tensor, sides: Tensor | None = None) -> Tensor:
        """Return the concatenated views, [rows, 4 * dimension], in the order of `CLOZE_VIEWS`.

        sides: replaces `template_layout`, so that one ONNX graph supports every template. Exports store this name.
        """
        prefix_length, suffix_length, prefix_has_mask = self.to_tensor(self.template_layout) if sides is None else sides
        layer_indices = list(range(-self.averaged_layer_count, 0))
        outputs = self.model(ids, attention_mask=mask, output_hidden_states=layer_indices)
        top_layers = outputs.hidden_states[-self.averaged_layer_count :]

        positions = mask.cumsum(dim=1)  # counted from 1
        is_token = mask.bool()
        is_prefix = positions <= prefix_length
        is_suffix = (positions > mask.sum(dim=1, keepdim=True) - suffix_length) & is_token
        is_text = is_token & ~is_prefix & ~is_suffix
        is_mask_token = ids == self.mask_id
        is_first_masked_side = (is_prefix & (prefix_has_mask == 1)) | (is_suffix & (prefix_has_mask == 0))

        tokens_view = torch.stack([compute_masked_mean(layer, is_text) for layer in top_layers]).mean(dim=0)
        mask_view = compute_masked_mean(top_layers[-1], is_first_masked_side & is_mask_token)
        template_view = compute_masked_mean(top_layers[-1], is_first_masked_side)
        ending_view = compute_masked_mean(top_layers[-1], is_suffix & is_mask_token)
        return torch.cat([mask_view, template_view, tokens_view, ending_view], dim=1)


class PrefixNetwork(TorchNetwork):
    """A mean-pooled BERT whose tokens also attend to a prompt's cached keys and values, for `InstructedEncoder`."""

    prefix: Tensor

    def __init__(self, model: Any, first_position: int, prefix: np.ndarray | None = None) -> None:
        """`prefix` has the prompt's keys and values, [layers, 2, prompt tokens, dimension]."""
        super().__init__(model)
        if prefix is None:
            prefix = np.zeros((model.config.num_hidden_layers, 2, 0, model.config.hidden_size), np.float32)
        self.register_buffer("prefix", self.to_tensor(prefix))
        self.first_position = first_position + prefix.shape[2]

    def forward(self, ids: Tensor, mask: Tensor) -> Tensor:
        return compute_masked_mean(self._run_layers(ids, mask), mask)

    @torch.inference_mode()
    def compute_keys_and_values(self, ids: np.ndarray) -> np.ndarray:
        """Return the keys and values, [layers, 2, positions, dimension], of one sequence `ids` [1, positions]."""
        keys_and_values: list[Tensor] = []
        self._run_layers(self.to_tensor(ids), self.to_tensor(np.ones_like(ids)), keys_and_values)
        return torch.stack(keys_and_values).float().cpu().numpy()

    def _run_layers(self, ids: Tensor, mask: Tensor, keys_and_values: list[Tensor] | None = None) -> Tensor:
        """Return the last hidden states. If `keys_and_values` is given, append each layer's keys and values to it."""
        positions = self.first_position + torch.arange(ids.shape[1], device=ids.device)
        states = self.model.embeddings(ids, token_type_ids=torch.zeros_like(ids), position_ids=positions[None])
        is_visible = pad(mask, (self.prefix.shape[2], 0), value=1).bool()[:, None, None]

        def split_heads(values: Tensor) -> Tensor:
            return values.unflatten(-1, (self.model.config.num_attention_heads, -1)).transpose(1, 2)

        for layer, layer_prefix in zip(self.model.encoder.layer, self.prefix, strict=True):
            attention = layer.attention.self
            projections = attention.key(states), attention.value(states)
            if keys_and_values is not None:
                keys_and_values.append(torch.cat(projections))
            keys, values = (
                split_heads(torch.cat([cached.to(projection.dtype).expand(ids.shape[0], -1, -1), projection], dim=1))
                for cached, projection in zip(layer_prefix, projections, strict=True)
            )
            context = scaled_dot_product_attention(split_heads(attention.query(states)), keys, values, is_visible)
            states = layer.attention.output(context.transpose(1, 2).flatten(2), states)
            states = layer.output(layer.intermediate(states), states)
        return states
