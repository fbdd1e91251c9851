"""Visual prompts: Algorithm 1's results for a list of class names, with their caching and storage."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import batched
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from vpt_pipeline.config.settings import InversionSettings
from vpt_pipeline.data.class_names import split_identifier
from vpt_pipeline.data.normalization import normalize_text
from vpt_pipeline.encoders.cache import open_cache
from vpt_pipeline.encoders.checkpoint import Checkpoint
from vpt_pipeline.encoders.features import l2_normalize
from vpt_pipeline.encoders.precision import resolve_precision
from vpt_pipeline.errors import VptError, format_list
from vpt_pipeline.methods.vpt.backbones.base import TwoTowerBackbone
from vpt_pipeline.progress import create_progress_bar
from vpt_pipeline.storage.artifact import (
    InvalidArtifactError,
    Tensors,
    check_tensor_keys,
    deserialize_tensors,
    read_artifact,
    report_invalid_artifact,
    serialize_tensors,
    write_artifact,
)
from vpt_pipeline.storage.hashing import derive_seed, hash_values

VISUAL_PROMPTS_KIND = "visual_prompts"
TENSOR_KEYS = ("embeddings", "curves", "pictures")  # stored keys of `embeddings`, `cosine_curves` and `images`
CACHE_TENSOR_KEYS = ("embedding", "curve", "picture")  # the same for one image, in the cache


class ImageId(NamedTuple):
    name: str
    replicate: int  # from 0 to `inversion.images` - 1


@dataclass(frozen=True)
class VisualPrompts:
    """One visual prompt per class name, with the backbone and the settings that generated them."""

    names: list[str]
    backbone: Checkpoint
    settings: dict[str, Any]  # see `dump_inversion_settings`
    embeddings: np.ndarray  # [M, d] unit vectors
    cosine_curves: np.ndarray  # [M, steps + 1]: the cosine between image and name at each step
    images: np.ndarray  # [M, size, size, 3] uint8
    template: str | None = None  # the template that the names were encoded with, on a stitched backbone
    stitch_identity: str | None = None  # identifies the image tower and the linear map, on a stitched backbone

    @property
    def final_cosines(self) -> dict[str, float]:
        return {name: round(float(curve[-1]), 4) for name, curve in zip(self.names, self.cosine_curves, strict=True)}

    def select_embeddings(self, names: list[str], backbone: TwoTowerBackbone) -> np.ndarray:
        """Return the embeddings of `names`, in that order. Raise `VptError` for another backbone or an unknown name."""
        self._validate_backbone(backbone)
        index_by_name = {normalize_text(name): index for index, name in enumerate(self.names)}
        # Formats 1 and 2 store a name such as PlayMusic or CATS without splitting it into words.
        index_by_words = {split_identifier(name).lower(): index for name, index in index_by_name.items()}
        indices = [
            index_by_name.get(normalize_text(name), index_by_words.get(split_identifier(name).lower()))
            for name in names
        ]
        if missing_names := [name for name, index in zip(names, indices, strict=True) if index is None]:
            raise VptError(
                f"The visual prompts have no entry for these classes: {format_list(missing_names)}. "
                "Generate them again for the current classes."
            )
        return self.embeddings[np.array(indices)]

    def save(self, directory: Path) -> None:
        metadata = {
            "classes": self.names,
            "final_cosine": self.final_cosines,
            "backbone": {"name": self.backbone.name, "revision": self.backbone.revision},
            "template": self.template,
            "stitch": self.stitch_identity,
            "inversion": self.settings,
        }
        tensors = dict(zip(TENSOR_KEYS, (self.embeddings, self.cosine_curves, self.images), strict=True))
        write_artifact(directory, VISUAL_PROMPTS_KIND, metadata, tensors)

    @classmethod
    def load(cls, directory: Path) -> VisualPrompts:
        metadata, tensors = read_artifact(directory, VISUAL_PROMPTS_KIND)
        with report_invalid_artifact(directory / f"{VISUAL_PROMPTS_KIND}.json"):
            check_tensor_keys(tensors, TENSOR_KEYS)
            names = metadata["classes"]
            embeddings, cosine_curves, images = (tensors[key] for key in TENSOR_KEYS)
            if len(names) != len(embeddings):
                raise InvalidArtifactError(f"it lists {len(names)} classes, but its tensors have {len(embeddings)}")
            return cls(
                names=names,
                backbone=Checkpoint(metadata["backbone"]["name"], metadata["backbone"]["revision"]),
                settings=metadata["inversion"],
                embeddings=embeddings,
                cosine_curves=cosine_curves,
                images=images,
                template=metadata.get("template"),
                stitch_identity=metadata.get("stitch"),
            )

    def _validate_backbone(self, backbone: TwoTowerBackbone) -> None:
        """Raise `VptError` unless `backbone` has the embedding space in which the prompts were generated."""
        stored, current = self.backbone, backbone.checkpoint
        if current.revision != stored.revision:
            difference = (
                f"the backbone {stored.name} ({stored.revision[:8]}), not {current.name} ({current.revision[:8]})"
            )
        elif backbone.template != self.template:
            difference = f"the template or instruction {self.template!r}, not {backbone.template!r}"
        elif self.stitch_identity not in (None, backbone.inversion_identity):
            difference = "a different image tower (image_encoder), or a different linear map from it"
        else:
            return
        raise VptError(
            f"The visual prompts were generated with {difference}. Generate them again with the current settings."
        )


def dump_inversion_settings(settings: InversionSettings) -> dict[str, Any]:
    """Return the inversion settings that affect the result, as JSON values."""
    return settings.model_dump(mode="json", exclude={"batch_size"})


def get_visual_embeddings(
    names: list[str], backbone: TwoTowerBackbone, settings: InversionSettings, stored: VisualPrompts | None
) -> np.ndarray:
    """Return the visual prompts [M, d] of `names`, from `stored` if it is given, otherwise by `make_visual_prompts`."""
    prompts = stored or make_visual_prompts(backbone, names, settings)
    return prompts.select_embeddings(names, backbone)


def make_visual_prompts(backbone: TwoTowerBackbone, names: list[str], settings: InversionSettings) -> VisualPrompts:
    """Return each name's visual prompt: the normalized mean embedding of its `inversion.images` pseudo images."""
    tensors_by_image = _load_or_invert_images(backbone, names, settings)
    tensors_by_class = [
        [tensors_by_image[ImageId(name, replicate)] for replicate in range(settings.images)] for name in names
    ]
    embeddings, cosine_curves, images = (  # each is [M, replicates, ...]
        np.array([[tensors[key] for tensors in replicates] for replicates in tensors_by_class])
        for key in CACHE_TENSOR_KEYS
    )
    return VisualPrompts(
        names=names,
        backbone=backbone.checkpoint,
        settings=dump_inversion_settings(settings),
        embeddings=l2_normalize(embeddings.mean(axis=1)),
        cosine_curves=cosine_curves.mean(axis=1),
        images=images[:, 0],
        template=backbone.template,
        stitch_identity=backbone.inversion_identity if backbone.template else None,
    )


def _load_or_invert_images(
    backbone: TwoTowerBackbone, names: list[str], settings: InversionSettings
) -> dict[ImageId, Tensors]:
    """Read the cached images and invert the rest. Each batch is cached when it ends, so an interrupted run resumes."""
    # Every objective but the paper's makes an image depend on the other class names too.
    related_names = [] if settings.objective == "cosine" else sorted(names)
    cache_scope = (
        VISUAL_PROMPTS_KIND,
        backbone.inversion_identity,
        resolve_precision(backbone.compute),
        dump_inversion_settings(settings),
        related_names,
    )
    cache_keys = {
        ImageId(name, replicate): hash_values(cache_scope, name, replicate)
        for name in names
        for replicate in range(settings.images)
    }
    cache = open_cache()
    cached = cache.read(cache_keys.values())
    tensors_by_image = {
        image_id: deserialize_tensors(cached[key]) for image_id, key in cache_keys.items() if key in cached
    }
    if missing_ids := [image_id for image_id in cache_keys if image_id not in tensors_by_image]:
        for image_id, tensors in _invert_images(backbone, sorted(set(names)), missing_ids, settings):
            if not np.isfinite(tensors["embedding"]).all():
                raise VptError(
                    f"The inversion of the class {image_id.name} diverged. "
                    f"Lower inversion.learning_rate, which is {settings.learning_rate}."
                )
            cache.write({cache_keys[image_id]: serialize_tensors(tensors)})
            tensors_by_image[image_id] = tensors
    return tensors_by_image


def _invert_images(
    backbone: TwoTowerBackbone, names: list[str], image_ids: list[ImageId], settings: InversionSettings
) -> Iterator[tuple[ImageId, Tensors]]:
    """Run Algorithm 1 in batches, and yield each image's tensors under `CACHE_TENSOR_KEYS`."""
    from vpt_pipeline.methods.vpt.inversion import PseudoImages, invert_class_names  # imports torch

    # These two calls validate the name lengths and the image size before any weights load.
    backbone.tokenize_class_names(names, 0)
    patch_count = backbone.count_patches(settings.image_size)

    towers = backbone.towers
    name_embeddings = towers.to_tensor(backbone.encode(names))
    # Raw pixels do not use the statistics, so the checkpoint need not provide them.
    pixel_statistics = backbone.pixel_statistics if settings.smooth else np.ones((2, 3), np.float32)
    mean, std = map(towers.to_tensor, pixel_statistics)
    batch_size = settings.batch_size or max(1, towers.max_gradient_tokens // patch_count)
    batches = list(batched(image_ids, batch_size, strict=False))
    towers.load_image_tower()  # before the progress bar starts, so that its time estimate excludes loading
    step_count = len(batches) * settings.steps
    with create_progress_bar(step_count, f"Inverting {len(image_ids)} images", "steps") as progress_bar:
        for batch in batches:
            images = PseudoImages([derive_seed(*image_id) for image_id in batch], settings, mean, std)
            targets = towers.to_tensor([names.index(image_id.name) for image_id in batch])
            embeddings, cosine_curves = invert_class_names(
                towers, images, name_embeddings, targets, settings, progress_bar.update
            )
            arrays = [tensor.cpu().numpy() for tensor in (embeddings, cosine_curves, images.to_rgb())]
            for index, image_id in enumerate(batch):
                yield image_id, {key: array[index] for key, array in zip(CACHE_TENSOR_KEYS, arrays, strict=True)}
