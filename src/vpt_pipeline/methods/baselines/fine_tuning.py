"""The featurizer, trainer, head and method that PET, P-tuning, LM-BFF and EFL share.

These baselines fine-tune a whole encoder, so their features are token ids. Each one subclasses `FineTuner`.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor
from torch.optim.lr_scheduler import LambdaLR

from vpt_pipeline.config.settings import FineTuningSettings, Settings
from vpt_pipeline.data.class_names import get_class_prompts
from vpt_pipeline.data.examples import Classes
from vpt_pipeline.data.normalization import normalize_text
from vpt_pipeline.encoders.base import TextEncoder, batch_by_length
from vpt_pipeline.encoders.cloze import ClozeEncoder
from vpt_pipeline.encoders.devices import resolve_device
from vpt_pipeline.encoders.features import Features, l2_normalize
from vpt_pipeline.encoders.featurizer import Featurizer
from vpt_pipeline.encoders.pretrained import TORCH_STATE_LOCK
from vpt_pipeline.encoders.tokenization import TokenIds
from vpt_pipeline.methods.base import FitResult, LabelledFeatures, Method, TrainingData, TrainingHistory
from vpt_pipeline.methods.baselines.networks import EncoderInput, TrainableNetwork, pad_sequences, unpad_sequences
from vpt_pipeline.methods.head import Head
from vpt_pipeline.methods.training_loop import (
    BestStepTracker,
    ForwardResult,
    ValidationOutput,
    iter_batch_indices,
    run_training_loop,
)
from vpt_pipeline.progress import create_progress_bar
from vpt_pipeline.storage.artifact import (
    InvalidArtifactError,
    Tensors,
    add_key_prefix,
    check_tensor_keys,
    select_by_key_prefix,
)
from vpt_pipeline.storage.hashing import derive_seed

WARMUP_FRACTION = 0.1  # of the steps; the learning rate then decays linearly to zero
WEIGHT_DECAY = 0.01
MAX_GRADIENT_NORM = 1.0
SCORING_BATCH_SIZE = 128  # texts; EFL builds one input per text and class
WEIGHTS_PREFIX = "weights"  # of the network's parameters among the stored tensors


class TokenFeaturizer(Featurizer):
    """Produces the feature `tokens`: each text's token ids, truncated or padded to `baselines.max_tokens`."""

    length_setting = "baselines.max_tokens"

    @cached_property
    def cloze_encoder(self) -> ClozeEncoder:
        """The source of the tokenizer and the tokenized template. Its frozen network is never loaded."""
        checkpoint = self.resolve_checkpoint(self.settings.baselines.encoder)
        return ClozeEncoder(
            checkpoint, self.settings.compute, self.settings.template, tokenizes_separately=not self.normalizes_text
        )

    def create_encoders(self) -> dict[str, TextEncoder]:
        self.resolve_checkpoint(self.settings.baselines.encoder)  # records the revision, which the model stores
        return {}

    def extract_features(self, texts: list[str]) -> Features:
        return {"tokens": pad_sequences(self.cloze_encoder.tokenize(texts), self.settings.baselines.max_tokens)}

    def count_truncated_texts(self, texts: Sequence[str]) -> int:
        max_characters = self.settings.text.max_characters
        max_tokens = self.settings.baselines.max_tokens
        sequences = self.cloze_encoder.tokenize([self.preprocess_text(text) for text in texts])
        return sum(
            len(self.get_visible_text(text)) > max_characters or len(ids) > max_tokens
            for text, ids in zip(texts, sequences, strict=True)
        )


class FineTuner(ABC):
    """One baseline's inputs, loss and scoring, around a shared training procedure.

    `tensors` is its whole state: the tokenized classes and, after training, the network's weights. `fit` fills it, and
    `FineTunedHead` stores it.
    """

    class_tensor_key: ClassVar[str]  # the tensor that has one row per class

    def __init__(self, featurizer: TokenFeaturizer, settings: Settings, tensors: Tensors | None = None) -> None:
        self.featurizer = featurizer
        self.cloze_encoder = featurizer.cloze_encoder
        self.settings = settings
        self.tensors = tensors or {}

    @property
    def method_settings(self) -> FineTuningSettings:
        """The settings section that is named after the method, such as `pet`."""
        return getattr(self.settings, self.settings.method)

    @cached_property
    def network(self) -> TrainableNetwork:
        """The network, with the fine-tuned weights if `tensors` has them."""
        network = self.load_pretrained_network()
        if weights := select_by_key_prefix(WEIGHTS_PREFIX, self.tensors):
            network.load_weights(weights)
        return network

    @abstractmethod
    def load_pretrained_network(self) -> TrainableNetwork:
        """Return a new network with the weights of `baselines.encoder`."""

    @abstractmethod
    def prepare_tensors(self, data: TrainingData) -> None:
        """Add to `tensors` everything that scoring needs, except the network's weights."""

    @abstractmethod
    def compute_loss(self, texts: list[TokenIds], targets: np.ndarray, rng: np.random.Generator) -> Tensor:
        """Return the training loss of one batch."""

    @abstractmethod
    def build_inputs(self, text: TokenIds) -> list[EncoderInput]:
        """Return the encoder inputs that score `text`. Their number must be the same for every text."""

    @abstractmethod
    def aggregate_outputs(self, outputs: Tensor) -> Tensor:
        """Return logits [texts, classes] from the results of `run_network`, [texts, inputs per text, ...]."""

    def run_network(self, inputs: Sequence[EncoderInput]) -> Tensor:
        """Return one output per input, for a single batch."""
        return self.network(inputs)

    def validate_classes(self, classes: Classes) -> None:  # noqa: B027
        """Raise `VptError` for classes that this baseline cannot separate. It loads no weights."""

    def list_required_keys(self) -> list[str]:
        """Return the keys that `prepare_tensors` writes."""
        return [self.class_tensor_key]

    def fit(self, data: TrainingData) -> TrainingHistory:
        """Fill `tensors`, fine-tuning the network if there are examples, and return the training history."""
        device = resolve_device(self.settings.compute.device)
        # Dropout and new layers use the global generators. Without a device list, `fork_rng` initializes every GPU.
        with TORCH_STATE_LOCK, torch.random.fork_rng([device] if device.type == "cuda" else [], device_type="cuda"):
            torch.manual_seed(derive_seed(self.settings.seed))
            self.prepare_tensors(data)
            if not data.train:
                return []
            tracker = self.train_network(data, self.method_settings.epochs, self.settings.baselines.least_steps)
        self.tensors |= add_key_prefix(WEIGHTS_PREFIX, tracker.best_state)
        return tracker.history

    def train_network(self, data: TrainingData, epochs: float, min_steps: int = 0) -> BestStepTracker[Tensors]:
        """Reload the pretrained network and train it with AdamW. Return the best validation step's weights."""
        vars(self).pop("network", None)
        network = self.network
        batch_size = self.method_settings.batch_size
        texts, targets = self._build_training_examples(data.classes, data.train)
        step_count = max(math.ceil(epochs * math.ceil(len(texts) / batch_size)), min_steps)
        rng = np.random.default_rng(derive_seed(self.settings.seed))
        batches = iter_batch_indices(len(texts), batch_size, rng)

        def validate() -> ValidationOutput | None:
            if not data.validation:
                return None
            return torch.from_numpy(self.score(data.validation.features)), torch.from_numpy(data.validation.targets)

        def forward() -> ForwardResult[Tensors]:
            batch = next(batches)
            loss = self.compute_loss([texts[index] for index in batch], targets[batch], rng)
            return ForwardResult(loss, validate, network.copy_weights)

        def compute_learning_rate_factor(step: int) -> float:
            warmup = (step + 1) / (WARMUP_FRACTION * step_count + 1)
            decay = (step_count - step) / ((1 - WARMUP_FRACTION) * step_count + 1e-9)
            return min(warmup, decay)

        learning_rate = self.method_settings.learning_rate
        optimizer = torch.optim.AdamW(network.parameters(), learning_rate, weight_decay=WEIGHT_DECAY, fused=True)
        scheduler = LambdaLR(optimizer, compute_learning_rate_factor)
        evaluation_count = self.settings.baselines.checks if data.validation else 1
        evaluation_steps = {math.ceil(step_count * (index + 1) / evaluation_count) for index in range(evaluation_count)}
        network.train()
        return run_training_loop(
            forward, scheduler, step_count, evaluation_steps=evaluation_steps, max_gradient_norm=MAX_GRADIENT_NORM
        )

    def score(self, features: Features) -> np.ndarray:
        """Return logits [texts, classes]."""
        texts = unpad_sequences(features["tokens"])
        order = np.argsort([len(text) for text in texts], kind="stable")  # sorting by length minimizes padding
        batch_logits = []
        with (
            self.network.use_inference_mode(),
            create_progress_bar(len(texts), f"Scoring with {self.settings.method}", "texts") as progress_bar,
        ):
            for batch in np.split(order, range(SCORING_BATCH_SIZE, len(order), SCORING_BATCH_SIZE)):
                inputs = [sequence for index in batch for sequence in self.build_inputs(texts[index])]
                outputs = self._run_in_batches(inputs).unflatten(0, (len(batch), -1))
                batch_logits.append(self.aggregate_outputs(outputs).float().cpu().numpy())
                progress_bar.update(len(batch))
        return np.concatenate(batch_logits)[np.argsort(order)]

    def embed_features(self, features: Features) -> np.ndarray:
        """Return L2-normalized bag-of-words embeddings [texts, dimension], which need no forward pass."""
        return l2_normalize(self.network.embed_bags_of_words(unpad_sequences(features["tokens"])))

    def _run_in_batches(self, inputs: Sequence[EncoderInput]) -> Tensor:
        """Apply `run_network` within the device's token budget, and return the outputs in the order of `inputs`."""
        batches = list(batch_by_length([len(sequence.ids) for sequence in inputs], self.network.max_batch_tokens))
        outputs = torch.cat([self.run_network([inputs[index] for index in batch]) for batch in batches])
        return outputs[np.argsort(np.concatenate(batches))]

    def _build_training_examples(self, classes: Classes, train: LabelledFeatures) -> tuple[list[TokenIds], np.ndarray]:
        """Return the token ids and the targets of `train`, plus one example for each class description."""
        descriptions_by_class = {
            class_index: description
            for class_index, (name, description) in enumerate(
                zip(get_class_prompts(classes), classes.values(), strict=True)
            )
            if description and normalize_text(description) != name
        }
        texts = unpad_sequences(train.features["tokens"])
        if descriptions_by_class:
            texts += unpad_sequences(self.featurizer(list(descriptions_by_class.values()))["tokens"])
        return texts, np.array([*train.targets, *descriptions_by_class], np.int64)


@dataclass(frozen=True, eq=False)
class FineTunedHead(Head):
    """A `FineTuner`'s tensors as a head. The network is loaded on first use."""

    tuner_class: type[FineTuner]
    arrays: Mapping[str, np.ndarray]  # see `FineTuner.tensors`
    featurizer: TokenFeaturizer
    settings: Settings

    @property
    def class_count(self) -> int:
        return len(self.arrays[self.tuner_class.class_tensor_key])

    @property
    def loaded_tuner(self) -> FineTuner:
        """The tuner, with its network loaded."""
        if "network" not in vars(self._tuner):
            # The lock prevents one copy per thread. The fork keeps new layers from advancing the caller's generator.
            with TORCH_STATE_LOCK, torch.random.fork_rng([]):
                _ = self._tuner.network
        return self._tuner

    def score(self, features: Features) -> np.ndarray:
        return self.loaded_tuner.score(features)

    def embed_features(self, features: Features) -> np.ndarray:
        return self.loaded_tuner.embed_features(features)

    def to_tensors(self) -> Tensors:
        return dict(self.arrays)

    @cached_property
    def _tuner(self) -> FineTuner:
        return self.tuner_class(self.featurizer, self.settings, dict(self.arrays))


class FineTuningMethod(Method[TokenFeaturizer]):
    """The method that trains a `tuner_class`, whose own settings are in `settings_section`."""

    featurizer_class = TokenFeaturizer
    head_class = FineTunedHead
    zero_shot_variants: ClassVar = {}  # each would take another forward pass over the test set

    def __init__(self, tuner_class: type[FineTuner], settings_section: str, description: str) -> None:
        self.tuner_class = tuner_class
        self.setting_sections = ("template", "baselines", settings_section)
        self.description = description

    def fit(self, featurizer: TokenFeaturizer, data: TrainingData, settings: Settings) -> FitResult:
        tuner = self.tuner_class(featurizer, settings)
        history = tuner.fit(data)
        return FitResult(FineTunedHead(self.tuner_class, tuner.tensors, featurizer, settings), history)

    def restore_head(self, tensors: Tensors, featurizer: TokenFeaturizer, settings: Settings) -> FineTunedHead:
        # `TrainableNetwork.load_weights` checks the individual weights, whose names come from the pretrained model.
        weight_keys = [key for key in tensors if key.startswith(f"{WEIGHTS_PREFIX}.")]
        required_keys = self.tuner_class(featurizer, settings, tensors).list_required_keys()
        check_tensor_keys(tensors, required_keys, optional=weight_keys)
        if settings.k and not weight_keys:
            raise InvalidArtifactError(f"missing tensor keys: {WEIGHTS_PREFIX}.*, which k={settings.k} requires")
        return FineTunedHead(self.tuner_class, tensors, featurizer, settings)

    def validate_inputs(
        self, featurizer: TokenFeaturizer, classes: Classes, texts: Sequence[str], settings: Settings
    ) -> None:
        self.tuner_class(featurizer, settings).validate_classes(classes)
