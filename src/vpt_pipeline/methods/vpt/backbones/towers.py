"""The backbones' torch networks, which are differentiable with respect to soft prompts and pixels."""

import threading
from collections.abc import Callable
from contextlib import nullcontext
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import normalize
from torch.utils.hooks import RemovableHandle
from transformers import PreTrainedModel

from vpt_pipeline.config.settings import CLOZE_VIEWS
from vpt_pipeline.encoders.checkpoint import Checkpoint
from vpt_pipeline.encoders.devices import estimate_batch_tokens
from vpt_pipeline.encoders.pretrained import get_attention_options, load_pretrained_model
from vpt_pipeline.encoders.torch_networks import TorchNetwork, freeze_model
from vpt_pipeline.errors import VptError


class _LastPositionSelector(nn.Module):
    """Reduces hidden states [rows, positions, dimension] to the last position, [rows, 1, dimension]."""

    def forward(self, states: Tensor) -> Tensor:
        return states[:, -1:]


def load_contrastive_model(
    checkpoint: Checkpoint, device: torch.device, dtype: torch.dtype, pads_to_max_length: bool
) -> Any:
    """Load a frozen two-tower model from `transformers`. `pads_to_max_length` is that of its `ModelFamily`."""
    # Eager attention fails on bfloat16 values with a float32 attention mask, so only unmasked models may use it.
    attention_options = get_attention_options(device, dtype) if pads_to_max_length else {}
    model = load_pretrained_model("AutoModel", checkpoint, **attention_options)
    if pads_to_max_length:
        # Only the last position is pooled, so the last feed-forward block computes only that one, which is broadcast.
        last_block = model.text_model.encoder.layers[-1]
        last_block.mlp = nn.Sequential(_LastPositionSelector(), last_block.mlp)
    return freeze_model(model, device, dtype, model.config.model_type)


class TowerNetwork(TorchNetwork):
    """Runs a model that has the `get_text_features` and `get_image_features` methods of `transformers`."""

    def __init__(self, model: Any, prompt_start: int, uses_attention_mask: bool = True) -> None:
        """`prompt_start` is the index of a text's first token. Without the mask, the text tower attends to padding."""
        super().__init__(model)
        self.prompt_start = prompt_start
        self.uses_attention_mask = uses_attention_mask
        config = model.config.get_text_config()
        self.max_gradient_tokens = estimate_batch_tokens(self.device, config.hidden_size * config.num_hidden_layers)

    @property
    def word_embeddings(self) -> nn.Embedding:
        return getattr(self.model, "text_model", self.model).get_input_embeddings()

    def forward(self, ids: Tensor, mask: Tensor, prompts: Tensor | None = None) -> Tensor:
        """Return unit vectors [rows, dimension]. `prompts` [rows, N, hidden size] replace a text's first N tokens."""
        with nullcontext() if prompts is None else self._insert_prompts(prompts):
            return normalize(self.compute_text_features(ids, mask).float(), dim=-1)

    def _insert_prompts(self, prompts: Tensor) -> RemovableHandle:
        """Hook `prompts` into the word embeddings, since SigLIP, CLIP and the poolers do not take `inputs_embeds`."""
        start, stop = self.prompt_start, self.prompt_start + prompts.shape[1]
        thread_id = threading.get_ident()

        def replace_embeddings(module: nn.Module, inputs: Any, embeddings: Tensor) -> Tensor:
            if threading.get_ident() != thread_id:  # other threads share the model
                return embeddings
            return torch.cat([embeddings[:, :start], prompts, embeddings[:, stop:]], dim=1)  # Equation 1

        return self.word_embeddings.register_forward_hook(replace_embeddings)

    def compute_text_features(self, ids: Tensor, mask: Tensor) -> Tensor:
        """Return unnormalized features [rows, dimension]."""
        attention_mask = mask if self.uses_attention_mask else None
        return self.model.get_text_features(ids, attention_mask=attention_mask).pooler_output

    def load_image_tower(self) -> None:
        """Load the image tower eagerly, if the subclass loads it lazily."""

    def encode_images(self, pixels: Tensor) -> Tensor:
        """Return unit vectors [images, dimension] for normalized `pixels` [images, 3, size, size] of any size."""
        features = self.model.get_image_features(pixels, interpolate_pos_encoding=True).pooler_output
        return normalize(features.float(), dim=-1)


class PooledTowerNetwork(TowerNetwork):
    """A text tower without an image tower. `pooler` is a `TorchNetwork` around a `transformers` model."""

    def __init__(self, pooler: Any, prompt_start: int) -> None:
        model = next((module for module in pooler.modules() if isinstance(module, PreTrainedModel)), None)
        if model is None:
            raise VptError("The backbone must be a transformer, which a soft prompt requires, got a static embedding.")
        super().__init__(model, prompt_start)
        self.pooler = pooler

    def compute_text_features(self, ids: Tensor, mask: Tensor) -> Tensor:
        return self.pooler(ids, mask)


class StitchedTowerNetwork(PooledTowerNetwork):
    """The network of `StitchedBackbone`. The image tower loads lazily, because prompt tuning does not use it."""

    def __init__(
        self,
        pooler: Any,
        prompt_start: int,
        view_indices: list[int],
        image_tower_loader: Callable[[], tuple[TowerNetwork, tuple[np.ndarray, ...]]],
    ) -> None:
        """Wrap `pooler`, the text encoder's network.

        view_indices: for a `ClozePooler`, the indices into `CLOZE_VIEWS` of the views to concatenate.
        image_tower_loader: returns the image backbone's network and the `StitchingMap`.
        """
        super().__init__(pooler, prompt_start)
        self.view_indices = view_indices
        self.image_tower_loader = image_tower_loader

    @cached_property
    def _image_tower_and_map(self) -> tuple[TowerNetwork, list[Tensor]]:
        image_network, stitching_map = self.image_tower_loader()
        return image_network, [self.to_tensor(array) for array in stitching_map]

    def compute_text_features(self, ids: Tensor, mask: Tensor) -> Tensor:
        features = super().compute_text_features(ids, mask)
        if not self.view_indices:
            return features
        views = features.float().unflatten(1, (len(CLOZE_VIEWS), -1))
        return normalize(views[:, self.view_indices], dim=-1).flatten(1)

    def load_image_tower(self) -> None:
        _ = self._image_tower_and_map

    def encode_images(self, pixels: Tensor) -> Tensor:
        image_network, (source_mean, weights, target_mean, radius) = self._image_tower_and_map
        projected = (image_network.encode_images(pixels) - source_mean) @ weights
        return normalize(target_mean + radius * normalize(projected, dim=-1), dim=-1)
