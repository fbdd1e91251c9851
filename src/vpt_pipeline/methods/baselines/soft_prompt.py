"""The `soft_prompt` baseline: VPT's prompt tuning on a text-only language model, without visual prompts."""

from collections.abc import Sequence
from dataclasses import replace
from typing import ClassVar

from vpt_pipeline.config.resolution import override_settings
from vpt_pipeline.config.settings import Settings
from vpt_pipeline.methods.base import FitResult, Requirements, TrainingData
from vpt_pipeline.methods.vpt.backbones.base import MeanPooledBackbone, TextBackbone
from vpt_pipeline.methods.vpt.method import TowerFeaturizer, VptMethod

IGNORED_SETTINGS = {"baselines.max_tokens", "baselines.checks", "baselines.least_steps", "tuning.visual"}


class MeanPooledFeaturizer(TowerFeaturizer):
    """Produces the feature `tower` from the mean hidden state of `baselines.encoder`."""

    def create_backbone(self) -> TextBackbone:
        return MeanPooledBackbone(self.resolve_checkpoint(self.settings.baselines.encoder), self.settings.compute)


class SoftPromptMethod(VptMethod):
    description = "A soft prompt before each class name, on a frozen language model with mean pooling."
    setting_sections = ("baselines", "prompt_length", "temperature", "tuning")
    featurizer_class = MeanPooledFeaturizer
    zero_shot_variants: ClassVar = {"": {}}

    def fit(self, featurizer: TowerFeaturizer, data: TrainingData, settings: Settings) -> FitResult:
        return super().fit(featurizer, data, _disable_visual_prompts(settings))

    def resolve_settings(self, settings: Settings, texts: Sequence[str]) -> Settings:
        return settings

    def get_requirements(self, settings: Settings) -> Requirements:
        requirements = super().get_requirements(_disable_visual_prompts(settings))
        return replace(requirements, ignored_settings=requirements.ignored_settings | IGNORED_SETTINGS)


def _disable_visual_prompts(settings: Settings) -> Settings:
    return override_settings(settings, {"alpha": 0})


METHOD = SoftPromptMethod()
