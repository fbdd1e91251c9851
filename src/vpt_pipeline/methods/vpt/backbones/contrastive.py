"""The contrastive two-tower models in `transformers`: SigLIP, Chinese-CLIP and CLIP."""

from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from vpt_pipeline.encoders.tokenization import TokenTemplate
from vpt_pipeline.errors import VptError
from vpt_pipeline.methods.vpt.backbones.base import TwoTowerBackbone

if TYPE_CHECKING:
    from vpt_pipeline.methods.vpt.backbones.towers import TowerNetwork


@dataclass(frozen=True)
class ModelFamily:
    """The text preprocessing that a family of models was pretrained with."""

    # Texts are padded to the maximum length without an attention mask, and pooled at the last position.
    pads_to_max_length: bool = False
    training_length: int | None = None  # in tokens, if it is less than the size of the position table


MODEL_FAMILIES = {  # by `model_type`
    "siglip": ModelFamily(pads_to_max_length=True),
    "chinese_clip": ModelFamily(training_length=52),
    "clip": ModelFamily(),
}


class ContrastiveBackbone(TwoTowerBackbone):
    """A checkpoint of one of the `MODEL_FAMILIES`."""

    @cached_property
    def family(self) -> ModelFamily:
        model_type = self.checkpoint.read_json("config.json").get("model_type")
        if model_type not in MODEL_FAMILIES:
            raise VptError(
                f"The backbone {self.checkpoint.name} is a {model_type} model, not one of {', '.join(MODEL_FAMILIES)}. "
                "A text encoder requires an image tower: set image_encoder=siglip2."
            )
        return MODEL_FAMILIES[model_type]

    @property
    def max_length(self) -> int:
        from vpt_pipeline.encoders.pretrained import load_config

        return load_config(self.checkpoint).get_text_config().max_position_embeddings

    def load_token_template(self) -> TokenTemplate:
        family, info = self.family, self.tokenizer_info
        return TokenTemplate(
            prefix_ids=info.prefix_ids,
            suffix_ids=info.suffix_ids,
            pad_id=info.pad_id,
            max_length=min(family.training_length or self.max_length, self.max_length),
            lowercase=True,
            pads_to_max_length=family.pads_to_max_length,
        )

    def load_towers(self) -> TowerNetwork:
        from vpt_pipeline.encoders.pretrained import load_shared_model
        from vpt_pipeline.methods.vpt.backbones.towers import TowerNetwork, load_contrastive_model

        pads_to_max_length = self.family.pads_to_max_length
        model = load_shared_model(load_contrastive_model, self.checkpoint, self.compute, pads_to_max_length)
        prompt_start = len(self.token_template.prefix_ids)
        return TowerNetwork(model, prompt_start, uses_attention_mask=not pads_to_max_length)

    @property
    def pixel_statistics(self) -> np.ndarray:
        config = self.checkpoint.read_json("preprocessor_config.json")
        return np.array([config["image_mean"], config["image_std"]], dtype=np.float32)

    def count_patches(self, image_size: int) -> int:
        from vpt_pipeline.encoders.pretrained import load_config

        patch_size = load_config(self.checkpoint).vision_config.patch_size
        if image_size < patch_size:
            raise VptError(
                f"inversion.image_size must be at least {patch_size}, the patch size of {self.checkpoint.name}, "
                f"got {image_size}."
            )
        return (image_size // patch_size) ** 2
