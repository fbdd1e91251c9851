"""The `multiview` method: builds a zero-shot head from the class names, then fits it to the examples."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from vpt_pipeline.config.resolution import override_settings
from vpt_pipeline.config.settings import CLOZE_VIEWS, Settings
from vpt_pipeline.data.class_names import get_class_prompts, has_semantic_name, is_catch_all
from vpt_pipeline.data.examples import Classes, Examples
from vpt_pipeline.data.language import CHINESE_BACKGROUND_SENTENCES, ENGLISH_BACKGROUND_SENTENCES, GENERIC_WORDS
from vpt_pipeline.data.normalization import normalize_text
from vpt_pipeline.encoders.checkpoint import Checkpoint
from vpt_pipeline.encoders.features import Features, l2_normalize
from vpt_pipeline.encoders.sentence import INSTRUCTION_FIELD, find_prompt_template, resolve_sentence_prompt
from vpt_pipeline.errors import VptError, format_list
from vpt_pipeline.methods.base import FitResult, Method, OutOfFoldScores, Requirements, TrainingData, Trial
from vpt_pipeline.methods.multiview.multi_label import fit_multi_label
from vpt_pipeline.methods.multiview.selection import EmbeddedData, make_stratified_folds, select_head
from vpt_pipeline.methods.multiview.views import (
    MultiviewFeaturizer,
    MultiviewHead,
    Views,
    concatenate_views,
    get_view_weights,
)
from vpt_pipeline.methods.vpt.backbones import BACKBONE_SETTINGS, list_backbone_settings, resolve_tower
from vpt_pipeline.methods.vpt.visual_prompts import get_visual_embeddings

# The instructions that `--preset best` compares.
TRIAL_INSTRUCTIONS = (
    "Identify the topic of the given text",
    "Classify the sentiment or emotion expressed in the given text",
    "Given a user request, identify its intent",
    "Retrieve semantically similar text",
)


class MultiviewMethod(Method[MultiviewFeaturizer]):
    description = "Ours: a frozen sentence encoder, with a closed-form head fitted to the class names and the examples."
    setting_sections = ("instruction", "multiview", "template", *BACKBONE_SETTINGS, "alpha", "inversion")
    featurizer_class = MultiviewFeaturizer
    head_class = MultiviewHead
    supports_multi_label = True
    handles_class_imbalance = True

    def fit(self, featurizer: MultiviewFeaturizer, data: TrainingData, settings: Settings) -> FitResult:
        """Encode the class names and the background sentences, which are cached, and fit the head in closed form."""
        view_weights = get_view_weights(settings)
        name_views = _embed_class_names(featurizer, data, settings)
        background_features = featurizer(CHINESE_BACKGROUND_SENTENCES + ENGLISH_BACKGROUND_SENTENCES)
        background_centers = {view: background_features[view].mean(axis=0) for view in view_weights}
        zero_shot_head = MultiviewHead(
            centers=_compute_centers(data, background_centers),
            background_centers=background_centers,
            view_weights=np.array(list(view_weights.values())),
            weights=concatenate_views(name_views, view_weights).T,
            bias=np.zeros(len(data.classes), np.float32),
        )
        if data.train.targets.ndim > 1:
            return fit_multi_label(zero_shot_head, data.train, name_views.get("terms"), settings.multiview)
        return _fit_single_label(zero_shot_head, data, settings)

    def get_requirements(self, settings: Settings) -> Requirements:
        multiview = settings.multiview
        views = get_view_weights(settings).keys()
        has_tower = "tower" in views
        has_cloze = bool(views & CLOZE_VIEWS)
        uses_visual_prompts = has_tower and settings.alpha != 0
        backbone_settings = list_backbone_settings(settings) if has_tower else set()
        is_used_by_setting = {
            "backbone": has_tower,
            "alpha": has_tower,
            "image_encoder": "image_encoder" in backbone_settings,
            "tower": "tower" in backbone_settings,
            "inversion": uses_visual_prompts,
            "template": has_cloze or "template" in backbone_settings,
            "multiview.cloze_encoder": has_cloze,
            "multiview.second_encoder": "second" in views,
            "multiview.verdict_encoder": "verdict" in views,
            "multiview.trial_cloze_encoder": multiview.search_seconds and multiview.trial_cloze_encoder,
            "multiview.trial_second_encoder": multiview.search_seconds and multiview.trial_second_encoder,
            "multiview.terms": settings.task.multi_label,
        }
        ignored_settings = {name for name, is_used in is_used_by_setting.items() if not is_used}
        return Requirements(uses_visual_prompts, multiview.unlabelled_characters, ignored_settings)

    def validate_inputs(
        self, featurizer: MultiviewFeaturizer, classes: Classes, texts: Sequence[str], settings: Settings
    ) -> None:
        if not settings.k and not any(has_semantic_name(classes)):
            raise VptError(
                "Zero-shot classification requires descriptive class names, but these are all codes: "
                f"{format_list(classes)}. Set columns.classes to a file that describes them."
            )

    def resolve_settings(self, settings: Settings, texts: Sequence[str]) -> Settings:
        """Return `settings` with each encoder's default prompt filled in, so that a stored model needs no lookup."""
        multiview = settings.multiview
        views = get_view_weights(settings)
        overrides: dict[str, Any] = {}
        if "sentence" in views:
            checkpoint = Checkpoint.find(multiview.sentence_encoder)
            overrides["prompt"], overrides["cache_prompt"] = resolve_sentence_prompt(checkpoint, settings)
        if multiview.second_encoder and "second" in views and multiview.second_prompt is None:
            overrides["second_prompt"] = find_prompt_template(Checkpoint.find(multiview.second_encoder))
        if "tower" in views:
            settings = resolve_tower(settings)
        return override_settings(settings, {"multiview": overrides})

    def generate_trials(self, featurizer: MultiviewFeaturizer, examples: Examples) -> Iterator[Trial]:
        """Yield alternative instructions and additional encoders, only for settings that the user left unset."""
        multiview = featurizer.settings.multiview
        if not multiview.search_seconds:
            return
        if not featurizer.settings.instruction and INSTRUCTION_FIELD in (multiview.prompt or ""):
            for instruction in TRIAL_INSTRUCTIONS:
                yield Trial("instruction", instruction)
        if multiview.trial_cloze_encoder and not multiview.cloze_encoder:
            yield Trial("multiview.cloze_encoder", multiview.trial_cloze_encoder)
        if multiview.trial_second_encoder and not multiview.second_encoder:
            yield Trial("multiview.second_encoder", multiview.trial_second_encoder)


def _fit_single_label(zero_shot_head: MultiviewHead, data: TrainingData, settings: Settings) -> FitResult:
    """Fit a copy of `zero_shot_head`, with the weights of the candidate that cross-validation selects."""
    name_embeddings = zero_shot_head.weights.T

    def embed_texts(features: Features) -> np.ndarray:
        return zero_shot_head.embed_for_scoring(features) if features else name_embeddings[:0]

    embedded = EmbeddedData(
        embeddings=embed_texts(data.train.features),
        targets=data.train.targets,
        unlabelled=embed_texts(data.unlabelled),
        name_embeddings=name_embeddings,
        is_catch_all=_make_catch_all_mask(data.classes),
        prior=data.estimate_class_prior(settings),
    )
    folds = make_stratified_folds(data.train.targets)
    candidate = select_head(embedded, folds, settings.multiview)

    head = replace(zero_shot_head, weights=candidate.scorer.weights, bias=candidate.scorer.bias)
    has_kernel = candidate.dual_coefficients is not None
    if has_kernel:
        head = replace(head, support_vectors=embedded.embeddings, dual_coefficients=candidate.dual_coefficients)
    out_of_fold = OutOfFoldScores(candidate.out_of_fold_scores, f"{len(folds)}-fold cross-validation")
    return FitResult(
        head,
        out_of_fold=out_of_fold if data.train else None,
        selected_settings={"multiview.kernel": has_kernel, "multiview.self_training": candidate.is_self_trained},
        class_prior=embedded.prior,
        has_kernel=has_kernel,
        is_self_trained=candidate.is_self_trained,
    )


def _embed_class_names(featurizer: MultiviewFeaturizer, data: TrainingData, settings: Settings) -> Views:
    """Return a unit vector for each class and view: the sum of its name, its description and any visual prompt.

    Each is centered on the mean over the classes. A code without a description, and a catch-all class, get zero.
    """
    catch_all_mask = _make_catch_all_mask(data.classes)
    is_informative = np.array(has_semantic_name(data.classes)) & ~catch_all_mask
    names = get_class_prompts(data.classes)
    descriptions = [
        f"{name}：{description}" if description and normalize_text(description) != name else name
        for name, description in zip(names, data.classes.values(), strict=True)
    ]
    # A catch-all class is a fixed threshold on the other names' cosines. Generic words stabilize the mean, so that
    # those cosines have the same scale for one name as for many.
    generic_features = featurizer(GENERIC_WORDS) if catch_all_mask.any() else {}

    def center_vectors(vectors: np.ndarray, generic_vectors: np.ndarray | None = None) -> np.ndarray:
        references = vectors[is_informative]
        if generic_vectors is not None:
            references = np.concatenate([references, generic_vectors])
        mean = references.sum(axis=0) / max(len(references), 1)
        return is_informative[:, None] * l2_normalize(vectors - mean)

    name_features = featurizer(names)
    description_features = featurizer(descriptions)
    views = {}
    for view in name_features:
        name_vectors = center_vectors(name_features[view], generic_features.get(view))
        description_vectors = center_vectors(description_features[view], generic_features.get(view))
        views[view] = l2_normalize(name_vectors + description_vectors)
    if "tower" in views and settings.alpha != 0:
        visual_embeddings = get_visual_embeddings(names, featurizer.backbone, settings.inversion, data.visual_prompts)
        alpha = settings.get_visual_weight(data.train.examples_per_class)
        views["tower"] = l2_normalize(views["tower"] + alpha * center_vectors(visual_embeddings))
    return views


def _make_catch_all_mask(classes: Classes) -> np.ndarray:
    return np.array([is_catch_all(name) for name in classes])


def _compute_centers(data: TrainingData, background_centers: Views) -> Views:
    """Return, for each view, the midpoint between the unlabelled texts' mean and the background mean.

    The texts' mean alone would be dominated by the largest class of an imbalanced table.
    """
    if not data.unlabelled:
        return background_centers
    return {view: (data.unlabelled[view].mean(axis=0) + center) / 2 for view, center in background_centers.items()}


METHOD = MultiviewMethod()
