"""The `Method` interface, and the inputs and results of its `fit`."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from vpt_pipeline.config.resolution import flatten_config
from vpt_pipeline.config.settings import Settings
from vpt_pipeline.data.examples import Classes, Examples
from vpt_pipeline.encoders.features import Features, select_feature_rows
from vpt_pipeline.encoders.featurizer import Featurizer
from vpt_pipeline.methods.class_prior import ClassPrior, estimate_class_prior
from vpt_pipeline.methods.head import Head
from vpt_pipeline.methods.targets import count_class_examples
from vpt_pipeline.storage.artifact import Tensors

if TYPE_CHECKING:
    from vpt_pipeline.methods.vpt.visual_prompts import VisualPrompts

TrainingHistory = list[dict[str, float]]  # one record per evaluated step: step, train_loss, val_accuracy, val_loss


@dataclass(frozen=True)
class LabelledFeatures:
    """The features and targets of labelled examples."""

    features: Features = field(default_factory=dict)
    # Class indices [examples] or, in a multi-label task, a boolean matrix [examples, classes].
    targets: np.ndarray = field(default_factory=lambda: np.zeros(0, dtype=np.int64))

    def __len__(self) -> int:
        return len(self.targets)

    @property
    def examples_per_class(self) -> int:
        """The rounded mean number of examples, over the classes that have any."""
        counts = count_class_examples(self.targets)
        return round(int(counts.sum()) / max(int(np.count_nonzero(counts)), 1))

    def take(self, indices: np.ndarray) -> LabelledFeatures:
        """Return the examples at `indices`, in that order."""
        return LabelledFeatures(select_feature_rows(self.features, indices), self.targets[indices])


@dataclass(frozen=True)
class TrainingData:
    """The input of `Method.fit`. Every field but `classes` may be empty; an empty `train` means zero-shot."""

    classes: Classes
    train: LabelledFeatures = field(default_factory=LabelledFeatures)
    validation: LabelledFeatures = field(default_factory=LabelledFeatures)  # for model selection, never for fitting
    unlabelled: Features = field(default_factory=dict)
    visual_prompts: VisualPrompts | None = None  # if None, a method that needs them computes them
    out_of_scope: Features = field(default_factory=dict)  # examples for the out-of-scope detector

    def estimate_class_prior(self, settings: Settings) -> ClassPrior:
        """Return the class prior of a single-label task. With unlabelled texts, every feature must be a dense array."""
        labelled = unlabelled = None
        if self.train and self.unlabelled:
            labelled = np.hstack(list(self.train.features.values()))
            unlabelled = np.hstack(list(self.unlabelled.values()))
        mode = settings.task.class_prior
        return estimate_class_prior(mode, self.train.targets, len(self.classes), labelled, unlabelled)


@dataclass(frozen=True)
class OutOfFoldScores:
    """Each training example's scores from a fit that excluded it."""

    scores: np.ndarray  # [examples, classes]
    description: str  # the procedure's name in reports, such as "8-fold cross-validation"


@dataclass(frozen=True)
class FitResult:
    """The output of `Method.fit`."""

    head: Head
    history: TrainingHistory = field(default_factory=list)
    out_of_fold: OutOfFoldScores | None = None  # if fitting computed them; otherwise the classifier cross-validates
    # The outcome of model selection, as dotted settings that force the same choices in a fit on other examples.
    selected_settings: dict[str, Any] = field(default_factory=dict)
    class_prior: ClassPrior | None = None  # if fitting estimated it; otherwise the classifier does
    has_kernel: bool = False  # whether the head includes kernel ridge regression
    is_self_trained: bool = False  # whether the head was also trained on the unlabelled texts


@dataclass(frozen=True)
class Requirements:
    """The inputs and settings that a method uses in one configuration, beyond the labelled examples."""

    uses_visual_prompts: bool = False
    max_unlabelled_characters: int = 0  # 0 if it uses no unlabelled texts
    # The settings in `Method.setting_sections` that cannot affect the scores in this configuration.
    ignored_settings: set[str] = field(default_factory=set)


@dataclass(frozen=True)
class Trial:
    """An alternative value of one setting, to compare with the current value by cross-validation."""

    setting: str  # a dotted name, such as "instruction"
    value: str


class Method[FeaturizerT: Featurizer](ABC):
    """A classification method. A subclass sets the first four attributes and implements `fit`.

    One instance serves all fits, so everything that is learned belongs in the head.
    """

    description: str  # one sentence, shown in reports
    setting_sections: tuple[str, ...]  # the settings, or groups of settings, that it reads; saved with its models
    featurizer_class: type[FeaturizerT]
    head_class: type[Head]

    supports_multi_label = False  # if true, `fit` must return out-of-fold scores
    handles_class_imbalance = False  # if false, the classifier corrects for classes with few examples or none
    # Zero-shot evaluations that reuse the features: the metric name's suffix -> setting overrides.
    zero_shot_variants: ClassVar[Mapping[str, dict[str, Any]]] = {"": {}}

    @abstractmethod
    def fit(self, featurizer: FeaturizerT, data: TrainingData, settings: Settings) -> FitResult:
        """Fit a head on `data`, which may have no examples. `featurizer` encodes further texts, such as class names."""

    def restore_head(self, tensors: Tensors, featurizer: FeaturizerT, settings: Settings) -> Head:
        """Return the head that was saved as `tensors`."""
        return self.head_class.restore(tensors, featurizer, settings)

    def get_requirements(self, settings: Settings) -> Requirements:
        """Return the inputs that `fit` uses under `settings`, beyond the labelled examples."""
        return Requirements()

    def validate_inputs(  # noqa: B027
        self, featurizer: FeaturizerT, classes: Classes, texts: Sequence[str], settings: Settings
    ) -> None:
        """Raise `VptError` if the method cannot work on `classes` or `texts`. It runs before any weights load."""

    def resolve_settings(self, settings: Settings, texts: Sequence[str]) -> Settings:
        """Return `settings` with the values that depend on `texts` or on the encoders' files, for a model to store."""
        return settings

    def generate_trials(self, featurizer: FeaturizerT, examples: Examples) -> Iterable[Trial]:
        """Return alternative settings to compare by cross-validation. They require out-of-fold scores from `fit`."""
        return ()

    def get_section_settings(self, settings: Settings, *extra_sections: str) -> dict[str, Any]:
        """Return the settings in `setting_sections` and `extra_sections`, by dotted name."""
        prefixes = tuple(f"{name}." for name in (*self.setting_sections, *extra_sections))
        values = flatten_config(settings.model_dump(mode="json"))
        return {name: value for name, value in values if f"{name}.".startswith(prefixes)}

    def get_effective_settings(self, settings: Settings, *extra_sections: str) -> dict[str, Any]:
        """Return `get_section_settings` and the non-default task settings, except those that cannot affect scores."""
        ignored_prefixes = tuple(f"{name}." for name in self.get_requirements(settings).ignored_settings)
        values = self.get_section_settings(settings, *extra_sections) | settings.task.training_overrides
        return {name: value for name, value in values.items() if not f"{name}.".startswith(ignored_prefixes)}
