"""Estimate the cost of a cell before it runs, to within a factor of about two.

The unit is one token in a forward pass of a base-size encoder. One character counts as one token. Each
model's size is read from its config.json, so no weights are loaded or downloaded.
"""

import math
from functools import cache
from typing import Any

from vpt_pipeline.config.settings import Settings
from vpt_pipeline.encoders.checkpoint import Checkpoint
from vpt_pipeline.errors import VptError
from vpt_pipeline.study.dataset_statistics import DatasetStatistics

TOKENS_PER_SECOND = 600  # on two AVX2 cores in float32; bfloat16 is about three times as fast

_TEMPLATE_TOKENS = 13
_SPECIAL_TOKENS = 2
_CLASS_NAME_TOKENS = 6
_PADDED_WINDOW_TOKENS = 64
_MAX_SEQUENCE_TOKENS = 512
# A base-size tower. These values also replace those that a config.json omits.
_BASE_CONFIG = {"num_hidden_layers": 12, "hidden_size": 768, "intermediate_size": 3072, "patch_size": 16}
# The cost of a gradient step, in forward passes. Fine-tuning adds the weight gradients and the optimizer update.
_FROZEN_STEP_COST = 2
_FINE_TUNING_STEP_COST = 4


def estimate_cell_tokens(settings: Settings, statistics: DatasetStatistics) -> float:
    """Return the cost of encoding a cell's training and validation examples, and of training its method on them."""
    tokens = 2 * settings.k * statistics.class_count * _estimate_frozen_text_tokens(settings, statistics)
    if estimate_training_tokens := _TRAINING_ESTIMATORS.get(settings.method):
        tokens += estimate_training_tokens(settings, statistics)
    return tokens * _compute_text_token_cost(settings)


def estimate_cached_tokens(settings: Settings, statistics: DatasetStatistics) -> float:
    """Return the cost of encoding the test and unlabelled texts, which a method's cells on one dataset pay once."""
    text_count: float = _count_test_rows(settings, statistics)
    if settings.method == "multiview":
        text_count += settings.multiview.unlabelled_characters / statistics.mean_text_length
    return text_count * _estimate_frozen_text_tokens(settings, statistics) * _compute_text_token_cost(settings)


def estimate_inversion_tokens(settings: Settings, class_count: int) -> float:
    """Return the cost of inverting `class_count` names. Each image patch counts as one token of the image tower."""
    inversion = settings.inversion
    config = _load_tower_config(settings.image_encoder or settings.backbone, "vision_config")
    image_tokens = (inversion.image_size / config["patch_size"]) ** 2 * _compute_token_cost(config)
    return _FROZEN_STEP_COST * class_count * inversion.images * inversion.steps * image_tokens


@cache
def _load_tower_config(checkpoint_name: str, section: str) -> dict[str, Any]:
    """Return a two-tower model's `section` of config.json, or another model's whole file, over `_BASE_CONFIG`."""
    try:
        config = Checkpoint.find(checkpoint_name).config
    except VptError:  # BriVL has no config.json, and the cells of an unavailable model report that error
        return _BASE_CONFIG
    return _BASE_CONFIG | config.get(section, config)


def _compute_token_cost(config: dict[str, Any]) -> float:
    """Return a tower's number of attention and feed-forward weights, relative to a base-size tower's."""

    def count_weights(sizes: dict[str, Any]) -> int:
        hidden_size = sizes["hidden_size"]
        return sizes["num_hidden_layers"] * hidden_size * (4 * hidden_size + 2 * sizes["intermediate_size"])

    return count_weights(config) / count_weights(_BASE_CONFIG)


def _compute_text_token_cost(settings: Settings) -> float:
    """Return the cost of one token in the method's main text encoder, or 1 for a method that is not listed here."""
    if settings.method == "vpt":
        checkpoint_name = settings.backbone
    elif settings.method == "multiview":
        checkpoint_name = settings.multiview.sentence_encoder
    elif settings.method in _TRAINING_ESTIMATORS:
        checkpoint_name = settings.baselines.encoder
    else:
        return 1
    return _compute_token_cost(_load_tower_config(checkpoint_name, "text_config"))


def _estimate_prompt_tuning_tokens(settings: Settings, statistics: DatasetStatistics) -> float:
    if not (settings.k and settings.prompt_length):
        return 0
    if _has_padded_text_tower(settings):
        tokens_per_class = _PADDED_WINDOW_TOKENS
    else:
        tokens_per_class = settings.prompt_length + _CLASS_NAME_TOKENS
        if settings.image_encoder:
            tokens_per_class += _count_prefix_tokens(settings)
    return _FROZEN_STEP_COST * settings.get_tuning_steps(settings.k) * statistics.class_count * tokens_per_class


def _estimate_cloze_tokens(settings: Settings, statistics: DatasetStatistics) -> float:
    training_passes, scoring_passes = _count_fine_tuning_passes(settings, statistics)
    return _estimate_sequence_tokens(settings, statistics) * (training_passes + scoring_passes)


def _estimate_efl_tokens(settings: Settings, statistics: DatasetStatistics) -> float:
    training_passes, scoring_passes = _count_fine_tuning_passes(settings, statistics)
    pair_passes = training_passes * (1 + settings.efl.negatives) + scoring_passes * statistics.class_count
    return _estimate_sequence_tokens(settings, statistics) * pair_passes


def _estimate_lm_bff_tokens(settings: Settings, statistics: DatasetStatistics) -> float:
    lm_bff = settings.lm_bff
    sequence_tokens = _estimate_sequence_tokens(settings, statistics)
    training_set_tokens = settings.k * statistics.class_count * sequence_tokens
    search_tokens = (lm_bff.templates + 1) * training_set_tokens * (1 + _FINE_TUNING_STEP_COST * lm_bff.search_epochs)
    demonstration_count = min(lm_bff.demonstrations, statistics.class_count) if settings.k > 1 else 0
    demonstration_tokens = demonstration_count * (lm_bff.demonstration_tokens + _TEMPLATE_TOKENS)
    input_tokens = min(sequence_tokens + demonstration_tokens, _MAX_SEQUENCE_TOKENS)
    training_passes, scoring_passes = _count_fine_tuning_passes(settings, statistics)
    return search_tokens + input_tokens * (training_passes + scoring_passes * lm_bff.draws)


# A method that is not listed is assumed to only encode its texts.
_TRAINING_ESTIMATORS = {
    "vpt": _estimate_prompt_tuning_tokens,
    "soft_prompt": _estimate_prompt_tuning_tokens,
    "pet": _estimate_cloze_tokens,
    "p_tuning": _estimate_cloze_tokens,
    "efl": _estimate_efl_tokens,
    "lm_bff": _estimate_lm_bff_tokens,
}


def _count_fine_tuning_passes(settings: Settings, statistics: DatasetStatistics) -> tuple[int, int]:
    """Return the single-text forward passes that a fine-tuned baseline costs in training, and in scoring."""
    method_settings = getattr(settings, settings.method)
    example_count = settings.k * statistics.class_count
    batch_size = min(method_settings.batch_size, example_count)
    trained_text_count = max(method_settings.epochs * example_count, settings.baselines.least_steps * batch_size)
    scored_text_count = (settings.baselines.checks + 1) * example_count + _count_test_rows(settings, statistics)
    return _FINE_TUNING_STEP_COST * trained_text_count, scored_text_count


def _count_test_rows(settings: Settings, statistics: DatasetStatistics) -> int:
    return min(settings.test_rows or statistics.test_count, statistics.test_count)


def _estimate_sequence_tokens(settings: Settings, statistics: DatasetStatistics) -> float:
    """Return the mean length of a fine-tuned baseline's input: a truncated text and its template."""
    return min(statistics.mean_text_length, settings.baselines.max_tokens) + _TEMPLATE_TOKENS


def _estimate_frozen_text_tokens(settings: Settings, statistics: DatasetStatistics) -> float:
    """Return the mean cost of one text in the method's frozen encoder, or 0 if it has none."""
    text_length = statistics.mean_text_length
    if _has_padded_text_tower(settings):
        return _PADDED_WINDOW_TOKENS * math.ceil(text_length / _PADDED_WINDOW_TOKENS)
    if settings.method == "soft_prompt":
        return text_length
    if settings.method in ("tfidf", "pet", "p_tuning", "efl", "lm_bff"):
        return 0
    return text_length + _count_prefix_tokens(settings)


def _count_prefix_tokens(settings: Settings) -> int:
    """Return the tokens that a frozen encoder adds to each text. A sentence encoder computes its prompt only once."""
    if settings.method == "multiview":
        is_prompt_cached = settings.multiview.cache_prompt is not False
    else:
        is_prompt_cached = settings.tower.kind == "sentence" and settings.tower.cache_prompt is not False
    return _SPECIAL_TOKENS if is_prompt_cached else _TEMPLATE_TOKENS


def _has_padded_text_tower(settings: Settings) -> bool:
    """Return whether the method uses a contrastive text tower, whose inputs are assumed to be padded to a window."""
    return settings.method == "vpt" and not settings.image_encoder
