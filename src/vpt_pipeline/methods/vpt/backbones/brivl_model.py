"""The architecture of BriVL base: a RoBERTa text tower and an EfficientNet-B5 image tower.

Attribute names are the released checkpoint's parameter names, which for EfficientNet are timm's. EfficientNet is
implemented here because timm depends on torchvision.
"""

import math
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import grid_sample, normalize, pad, relu, silu
from transformers import BertConfig, BertModel

from vpt_pipeline.encoders.checkpoint import Checkpoint
from vpt_pipeline.encoders.torch_networks import compute_masked_mean, freeze_model
from vpt_pipeline.errors import VptError, format_list

STEM_CHANNELS = 48
FEATURE_CHANNELS = 2048
EXPANSION_RATIO = 6
EFFICIENTNET_STAGES = (  # block count, kernel size, stride, output channels
    (3, 3, 1, 24),
    (5, 3, 2, 40),
    (5, 5, 2, 64),
    (7, 3, 2, 128),
    (7, 5, 1, 176),
    (9, 5, 2, 304),
    (3, 3, 1, 512),
)
VOCABULARY_SIZE = 21128
EMBEDDING_DIMENSION = 2048
GRID_SIZE = 6
UNUSED_PARAMETER_PREFIXES = (
    "imgencoder_mom.",
    "textencoder_mom.",
    "imgencoder.backbone.classifier.",
    "textencoder.backbone.bert.pooler.",
    "textencoder.backbone.bert.embeddings.position_ids",
)


class SamePaddingConv2d(nn.Conv2d):
    """A convolution with TensorFlow's "same" padding, which puts an odd pixel on the right and at the bottom."""

    def __init__(
        self, in_channels: int, out_channels: int, kernel_size: int = 1, stride: int = 1, groups: int = 1
    ) -> None:
        super().__init__(in_channels, out_channels, kernel_size, stride, groups=groups, bias=False)

    def forward(self, input: Tensor) -> Tensor:
        size, stride = input.shape[-1], self.stride[0]
        padding = max((math.ceil(size / stride) - 1) * stride + self.kernel_size[0] - size, 0)
        return super().forward(pad(input, [padding // 2, padding - padding // 2] * 2) if padding else input)


class SqueezeExcitation(nn.Module):
    def __init__(self, channels: int, reduced_channels: int) -> None:
        super().__init__()
        self.conv_reduce = nn.Conv2d(channels, reduced_channels, 1)
        self.conv_expand = nn.Conv2d(reduced_channels, channels, 1)

    def forward(self, feature_maps: Tensor) -> Tensor:
        channel_means = feature_maps.mean(dim=(2, 3), keepdim=True)
        return feature_maps * self.conv_expand(silu(self.conv_reduce(channel_means))).sigmoid()


class DepthwiseSeparableBlock(nn.Module):
    def __init__(self, in_channels: int, out_channels: int, kernel_size: int, stride: int) -> None:
        super().__init__()
        self.conv_dw = SamePaddingConv2d(in_channels, in_channels, kernel_size, stride, groups=in_channels)
        self.bn1 = _create_batch_norm(in_channels)
        self.se = SqueezeExcitation(in_channels, in_channels // 4)
        self.conv_pw = SamePaddingConv2d(in_channels, out_channels)
        self.bn2 = _create_batch_norm(out_channels)

    def forward(self, inputs: Tensor) -> Tensor:
        hidden = silu(self.bn1(self.conv_dw(inputs)))
        return _add_skip_connection(inputs, self.bn2(self.conv_pw(self.se(hidden))))


class InvertedResidualBlock(nn.Module):
    def __init__(self, in_channels: int, out_channels: int, kernel_size: int, stride: int) -> None:
        super().__init__()
        hidden_channels = EXPANSION_RATIO * in_channels
        self.conv_pw = SamePaddingConv2d(in_channels, hidden_channels)
        self.bn1 = _create_batch_norm(hidden_channels)
        self.conv_dw = SamePaddingConv2d(hidden_channels, hidden_channels, kernel_size, stride, groups=hidden_channels)
        self.bn2 = _create_batch_norm(hidden_channels)
        self.se = SqueezeExcitation(hidden_channels, in_channels // 4)
        self.conv_pwl = SamePaddingConv2d(hidden_channels, out_channels)
        self.bn3 = _create_batch_norm(out_channels)

    def forward(self, inputs: Tensor) -> Tensor:
        hidden = silu(self.bn1(self.conv_pw(inputs)))
        hidden = silu(self.bn2(self.conv_dw(hidden)))
        return _add_skip_connection(inputs, self.bn3(self.conv_pwl(self.se(hidden))))


class EfficientNet(nn.Module):
    """EfficientNet-B5 without its classifier."""

    def __init__(self) -> None:
        super().__init__()
        self.conv_stem = SamePaddingConv2d(3, STEM_CHANNELS, kernel_size=3, stride=2)
        self.bn1 = _create_batch_norm(STEM_CHANNELS)
        self.blocks = nn.Sequential()
        in_channels = STEM_CHANNELS
        for stage_index, (block_count, kernel_size, stride, out_channels) in enumerate(EFFICIENTNET_STAGES):
            block_class = DepthwiseSeparableBlock if stage_index == 0 else InvertedResidualBlock
            first_block = block_class(in_channels, out_channels, kernel_size, stride)
            other_blocks = [block_class(out_channels, out_channels, kernel_size, 1) for _ in range(block_count - 1)]
            self.blocks.append(nn.Sequential(first_block, *other_blocks))
            in_channels = out_channels
        self.conv_head = SamePaddingConv2d(in_channels, FEATURE_CHANNELS)
        self.bn2 = _create_batch_norm(FEATURE_CHANNELS)

    def forward(self, pixels: Tensor) -> Tensor:
        """Map `pixels` [images, 3, size, size] to feature maps [images, FEATURE_CHANNELS, size / 32, size / 32]."""
        hidden = self.blocks(silu(self.bn1(self.conv_stem(pixels))))
        return silu(self.bn2(self.conv_head(hidden)))


class AttentionPooler(nn.Module):
    """Four transformer layers, followed by mean pooling."""

    def __init__(self, dimension: int) -> None:
        super().__init__()
        self.layers = nn.ModuleList(nn.TransformerEncoderLayer(dimension, 4, 2048, batch_first=True) for _ in range(4))

    def forward(self, states: Tensor, mask: Tensor) -> Tensor:
        """Pool `states` [rows, positions, dimension] to [rows, dimension]."""
        states = normalize(states, dim=-1)
        for layer in self.layers:
            states = layer(states, src_key_padding_mask=mask == 0)
        return compute_masked_mean(states, mask)


class ProjectionHead(nn.Module):
    """A two-layer perceptron into the shared embedding space."""

    def __init__(self, in_features: int) -> None:
        super().__init__()
        self.fc1 = nn.Linear(in_features, EMBEDDING_DIMENSION)
        self.fc2 = nn.Linear(EMBEDDING_DIMENSION, EMBEDDING_DIMENSION)

    def forward(self, vectors: Tensor) -> Tensor:
        return self.fc2(relu(self.fc1(vectors)))


class BrivlModel(nn.Module):
    """Both towers, with the interface of a two-tower model in `transformers`."""

    def __init__(self) -> None:
        super().__init__()
        self.config = BertConfig(vocab_size=VOCABULARY_SIZE)
        hidden_size = self.config.hidden_size
        self.textencoder = _group_modules(
            backbone=_group_modules(bert=BertModel(self.config, add_pooling_layer=False)),
            learnable=_group_modules(textAtt=AttentionPooler(hidden_size), textFC=ProjectionHead(hidden_size)),
        )
        self.imgencoder = _group_modules(
            backbone=EfficientNet(),
            learnable=_group_modules(
                max_pool=nn.Sequential(nn.Conv2d(FEATURE_CHANNELS, FEATURE_CHANNELS, 1)),
                imgAtt=AttentionPooler(FEATURE_CHANNELS),
                imgFC=ProjectionHead(FEATURE_CHANNELS),
            ),
        )

    @classmethod
    def load(cls, path: Path) -> BrivlModel:
        """Load a checkpoint with `weights_only`. Raise `VptError` unless its parameter names and shapes all match."""
        try:
            state = torch.load(path, "cpu", weights_only=True)["learnable"]
            weights = {name: tensor for name, tensor in state.items() if not name.startswith(UNUSED_PARAMETER_PREFIXES)}
        except Exception as error:
            raise VptError(
                f"{path} is not a BriVL checkpoint: it must contain only tensors and primitive values, "
                f"with the weights under 'learnable' ({type(error).__name__})."
            ) from error
        model = cls()
        expected_shapes = {(name, tensor.shape) for name, tensor in model.state_dict().items()}
        actual_shapes = {(name, getattr(tensor, "shape", None)) for name, tensor in weights.items()}
        if mismatched_names := sorted({name for name, _ in expected_shapes ^ actual_shapes}):
            raise VptError(
                f"{path} is not a BriVL base checkpoint. These parameters are missing, unexpected or of the wrong "
                f"shape: {format_list(mismatched_names, 3)}."
            )
        model.load_state_dict(weights)
        return model

    def get_input_embeddings(self) -> nn.Module:
        return self.textencoder.backbone.bert.get_input_embeddings()

    def get_text_features(self, ids: Tensor, attention_mask: Tensor) -> SimpleNamespace:
        # As in pretraining, RoBERTa receives no mask and attends to the padding.
        states = self.textencoder.backbone.bert(ids).last_hidden_state
        head = self.textencoder.learnable
        return SimpleNamespace(pooler_output=head.textFC(head.textAtt(states, attention_mask)))

    def get_image_features(self, pixels: Tensor, interpolate_pos_encoding: bool = True) -> SimpleNamespace:
        head = self.imgencoder.learnable
        boxes = pool_boxes(self.imgencoder.backbone(pixels))
        # `max_pool` is a 1 x 1 convolution. It is linear, so it can be applied after the samples are averaged.
        boxes = head.max_pool(boxes[..., None])[..., 0].transpose(1, 2)
        return SimpleNamespace(pooler_output=head.imgFC(head.imgAtt(boxes, boxes.new_ones(boxes.shape[:2]))))


def load_brivl(checkpoint: Checkpoint, device: torch.device, dtype: torch.dtype) -> BrivlModel:
    return freeze_model(BrivlModel.load(checkpoint.verify_local_path()), device, dtype, "bert")


def pool_boxes(feature_maps: Tensor) -> Tensor:
    """Pool `feature_maps` [images, channels, size, size] to [images, channels, 37]: a 6 x 6 grid and the whole map.

    Each box is the mean of 16 bilinear samples. Some samples of the last row and column are outside the map and
    count as zero, so this differs from average pooling.
    """
    size = feature_maps.shape[-1]
    edges = torch.linspace(0, size, GRID_SIZE + 1)
    starts = torch.cat([edges[:-1], edges[:1]])
    stops = torch.cat([edges[1:], edges[-1:]])
    offsets = torch.tensor([-0.75, -0.25, 0.25, 0.75])
    coordinates = (offsets * (stops - starts)[:, None] + (starts + stops - size + 1)[:, None]) / (size - 1)  # [7, 4]
    boxes = [*((x, y) for y in range(GRID_SIZE) for x in range(GRID_SIZE)), (GRID_SIZE, GRID_SIZE)]
    grid = torch.stack([torch.cartesian_prod(coordinates[x], coordinates[y]) for x, y in boxes])  # [37, 16, 2]
    grid = grid.to(feature_maps).expand(len(feature_maps), -1, -1, -1)
    return grid_sample(feature_maps, grid, align_corners=False).mean(dim=-1)


def _create_batch_norm(channels: int) -> nn.BatchNorm2d:
    return nn.BatchNorm2d(channels, eps=1e-3)


def _add_skip_connection(inputs: Tensor, outputs: Tensor) -> Tensor:
    return inputs + outputs if inputs.shape == outputs.shape else outputs


def _group_modules(**modules: nn.Module) -> Any:
    """Return a `ModuleDict` typed as `Any`, so that its entries can be accessed as attributes."""
    return nn.ModuleDict(modules)
