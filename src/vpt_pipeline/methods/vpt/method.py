"""The `vpt` method: predicts the class whose tuned prompt plus visual prompt is most similar to the text.

Prediction needs no torch, so `fit` imports it locally.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar, Self

import numpy as np

from vpt_pipeline.config.settings import Settings
from vpt_pipeline.data.class_names import get_class_prompts
from vpt_pipeline.data.examples import Classes
from vpt_pipeline.data.language import MIN_CHINESE_FRACTION, compute_chinese_fraction, get_background_sentences
from vpt_pipeline.data.normalization import strip_template_slots
from vpt_pipeline.encoders.base import TextEncoder
from vpt_pipeline.encoders.features import Features, l2_normalize
from vpt_pipeline.encoders.featurizer import Featurizer
from vpt_pipeline.errors import VptError
from vpt_pipeline.methods.base import FitResult, LabelledFeatures, Method, Requirements, TrainingData
from vpt_pipeline.methods.head import Head
from vpt_pipeline.methods.vpt.backbones import BACKBONE_SETTINGS, create_backbone, list_backbone_settings, resolve_tower
from vpt_pipeline.methods.vpt.backbones.base import TextBackbone, TwoTowerBackbone
from vpt_pipeline.methods.vpt.backbones.stitched import ClozeStitchedBackbone
from vpt_pipeline.methods.vpt.visual_prompts import get_visual_embeddings, make_visual_prompts
from vpt_pipeline.storage.artifact import Tensors

if TYPE_CHECKING:
    from torch import Tensor

MAX_CENTERING_CHARACTERS = 10_000  # enough unlabelled text to estimate the mean embedding
LANGUAGE_SAMPLE_SIZE = 1000  # texts
OPTIMIZER_SETTINGS = {
    f"tuning.{name}" for name in ("steps", "learning_rate", "anneal", "patience", "batch_size", "optimizer")
}


class TowerFeaturizer(Featurizer):
    """Produces the feature `tower`: the text tower's L2-normalized embeddings."""

    backbone: TextBackbone
    quantizable_encoders = ("tower",)

    def create_backbone(self) -> TextBackbone:
        return create_backbone(self.settings, self.resolve_checkpoint)

    def create_encoders(self) -> dict[str, TextEncoder]:
        self.backbone = self.create_backbone()
        return {"tower": self.backbone.create_inference_encoder()}

    def uses_int8(self, name: str) -> bool:
        """Return whether the texts are encoded in int8, which only a sentence encoder's separate copy can be."""
        return self.encoders[name] is not self.backbone and super().uses_int8(name)

    def extract_features(self, texts: list[str]) -> Features:
        return {"tower": l2_normalize(self.encoders["tower"].encode(texts))}


@dataclass(frozen=True, eq=False)
class ClassVectorHead(Head):
    """Equation 3 at prediction time: a logit is the inner product of a text's embedding and a class's vector."""

    class_vectors: np.ndarray  # [M, d]: the right-hand vectors of Equation 3
    center: np.ndarray  # [d]: subtracted from each text's embedding; zero in the paper
    temperature: float
    prompts: np.ndarray | None = None  # [M, N, token dimension]: the tuned prompts that produced `class_vectors`

    @property
    def class_count(self) -> int:
        return len(self.class_vectors)

    def score(self, features: Features) -> np.ndarray:
        return self.embed_features(features) @ self.class_vectors.T / self.temperature

    def embed_features(self, features: Features) -> np.ndarray:
        return _center_text_embeddings(features, self.center)

    @classmethod
    def restore(cls, tensors: Tensors, featurizer: Featurizer, settings: Settings) -> Self:
        return cls.from_tensors(tensors, temperature=settings.temperature)


class VptMethod(Method[TowerFeaturizer]):
    description = "The paper's method: a soft prompt before each class name, plus a pseudo image's embedding."
    setting_sections: tuple[str, ...] = (
        *BACKBONE_SETTINGS,
        "instruction",
        "template",
        "alpha",
        "prompt_length",
        "temperature",
        "inversion",
        "tuning",
    )
    featurizer_class = TowerFeaturizer
    head_class = ClassVectorHead
    zero_shot_variants: ClassVar = {"": {}, "_without_visual_prompts": {"alpha": 0}}

    def fit(self, featurizer: TowerFeaturizer, data: TrainingData, settings: Settings) -> FitResult:
        """Get the visual prompts (Algorithm 1) and, if there are examples, tune the soft prompts (Algorithm 2)."""
        import torch

        from vpt_pipeline.methods.vpt.equations import fuse_visual_prompts
        from vpt_pipeline.methods.vpt.tuning import ClassPrompts, EncodedExamples, tune_prompts

        tuning, backbone = settings.tuning, featurizer.backbone
        names = get_class_prompts(data.classes)
        name_embeddings = featurizer.extract_features(names)["tower"]
        visual_prompts = torch.from_numpy(_select_visual_prompts(backbone, name_embeddings, data, settings))
        alpha = settings.get_visual_weight(data.train.examples_per_class)
        text_center = _compute_text_center(featurizer, data) if tuning.centre else np.zeros_like(name_embeddings[0])

        def center_across_classes(vectors: Tensor) -> Tensor:
            if not tuning.centre:
                return vectors
            return torch.nn.functional.normalize(vectors - vectors.mean(dim=0), dim=-1)

        def add_visual_prompts(class_embeddings: Tensor) -> Tensor:
            visual_embeddings = center_across_classes(visual_prompts.to(class_embeddings.device))
            class_embeddings = center_across_classes(class_embeddings)
            return fuse_visual_prompts(class_embeddings, visual_embeddings, alpha, tuning.renormalise)

        if not data.train or not settings.prompt_length:
            class_vectors = add_visual_prompts(torch.from_numpy(name_embeddings)).numpy()
            return FitResult(ClassVectorHead(class_vectors, text_center, settings.temperature))

        prompts = ClassPrompts(backbone, names, settings.prompt_length, settings.seed, tuning.class_chunk)

        def move_to_device(examples: LabelledFeatures) -> EncodedExamples:
            embeddings = _center_text_embeddings(examples.features, text_center)
            return EncodedExamples(prompts.towers.to_tensor(embeddings), prompts.towers.to_tensor(examples.targets))

        train = move_to_device(data.train)
        validation = move_to_device(data.validation) if data.validation else None
        step_count = settings.get_tuning_steps(data.train.examples_per_class)
        learning_rate = tuning.learning_rate or prompts.default_learning_rate
        selected_settings = {"tuning.steps": step_count, "tuning.learning_rate": learning_rate}
        tracker = tune_prompts(prompts, add_visual_prompts, train, validation, settings, step_count, learning_rate)
        class_vectors, prompt_vectors = (tensor.cpu().numpy() for tensor in tracker.best_state)
        head = ClassVectorHead(class_vectors, text_center, settings.temperature, prompt_vectors)
        return FitResult(head, tracker.history, selected_settings=selected_settings)

    def get_requirements(self, settings: Settings) -> Requirements:
        ignored_settings = {"tuning.class_chunk", "inversion.batch_size"}
        ignored_settings |= {*BACKBONE_SETTINGS, "instruction", "template"} - list_backbone_settings(settings)
        if not _uses_images(settings):
            ignored_settings.add("inversion")
        if not (settings.k and settings.prompt_length):
            ignored_settings |= OPTIMIZER_SETTINGS
        if not settings.k:
            ignored_settings.add("prompt_length")
        return Requirements(
            uses_visual_prompts=settings.alpha != 0 and settings.tuning.visual == "inverted",
            max_unlabelled_characters=MAX_CENTERING_CHARACTERS if settings.tuning.centre else 0,
            ignored_settings=ignored_settings,
        )

    def resolve_settings(self, settings: Settings, texts: Sequence[str]) -> Settings:
        """Return `settings` with the text tower's kind and prompt filled in, so that a stored model needs no lookup."""
        return resolve_tower(settings)

    def validate_inputs(
        self, featurizer: TowerFeaturizer, classes: Classes, texts: Sequence[str], settings: Settings
    ) -> None:
        """Reject a class name that is too long for its prompt, and non-Chinese texts under a Chinese template."""
        backbone = featurizer.backbone
        backbone.tokenize_class_names(get_class_prompts(classes), settings.prompt_length if settings.k else 0)
        sample = "".join(texts[:: max(1, len(texts) // LANGUAGE_SAMPLE_SIZE)])
        is_other_language = any(map(str.isalpha, sample)) and compute_chinese_fraction(sample) < MIN_CHINESE_FRACTION
        is_cloze = isinstance(backbone, ClozeStitchedBackbone)
        if is_cloze and is_other_language and compute_chinese_fraction(strip_template_slots(settings.template)) > 0.5:
            raise VptError("The texts are not Chinese, but the backbone's cloze template is. Set backbone=stitched.")


def _uses_images(settings: Settings) -> bool:
    return settings.alpha != 0 and settings.tuning.visual != "text"


def _select_visual_prompts(
    backbone: TextBackbone, name_embeddings: np.ndarray, data: TrainingData, settings: Settings
) -> np.ndarray:
    """Return the vectors [M, d] that Equation 3 adds: inverted images or, as controls, noise images or the names."""
    if not _uses_images(settings):
        return name_embeddings
    assert isinstance(backbone, TwoTowerBackbone)
    names = get_class_prompts(data.classes)
    if settings.tuning.visual == "noise":
        return make_visual_prompts(backbone, names, settings.inversion.model_copy(update={"steps": 0})).embeddings
    return get_visual_embeddings(names, backbone, settings.inversion, data.visual_prompts)


def _compute_text_center(featurizer: TowerFeaturizer, data: TrainingData) -> np.ndarray:
    """Return the mean of the class means or, in zero-shot, the mean of the unlabelled texts or background sentences.

    Equation 3 has no bias, so all decision boundaries pass through the center. The mean of imbalanced texts lies
    inside the largest class, and would split it.
    """
    if data.train:
        targets = data.train.targets
        weights = 1 / np.bincount(targets)[targets]
        return np.average(data.train.features["tower"], axis=0, weights=weights).astype(np.float32)
    features = data.unlabelled
    if not features:
        chinese_fraction = compute_chinese_fraction("".join(get_class_prompts(data.classes)))
        features = featurizer(get_background_sentences(chinese_fraction))
    return features["tower"].mean(axis=0)


def _center_text_embeddings(features: Features, center: np.ndarray) -> np.ndarray:
    return l2_normalize(l2_normalize(features["tower"]) - center)


METHOD = VptMethod()
