"""The `efl` baseline: classification as entailment, with one forward pass per text and class sentence."""

import re
from functools import cached_property

import numpy as np
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from vpt_pipeline.data.class_names import get_class_prompts
from vpt_pipeline.encoders.tokenization import TokenIds, tokenize_texts
from vpt_pipeline.methods.base import TrainingData
from vpt_pipeline.methods.baselines.fine_tuning import FineTuner, FineTuningMethod
from vpt_pipeline.methods.baselines.networks import (
    EncoderInput,
    EntailmentNetwork,
    TrainableNetwork,
    pad_sequences,
    unpad_sequences,
)


class EflTuner(FineTuner):
    class_tensor_key = "sentences"

    def load_pretrained_network(self) -> TrainableNetwork:
        checkpoint = self.cloze_encoder.checkpoint
        return EntailmentNetwork(checkpoint, self.settings.compute, allow_untrained_head=self.settings.k > 0)

    def prepare_tensors(self, data: TrainingData) -> None:
        """Tokenize each class's sentence: the template with the name in place of the masks, then the description."""
        encoder = self.cloze_encoder
        masked_side = next(side for side in self.settings.template.split("{text}") if "[MASK]" in side)
        prefix, *suffixes = re.split(r"(?:\[MASK\])+", masked_side)
        sentences = []
        for name, description in zip(get_class_prompts(data.classes), data.classes.values(), strict=True):
            sentence = prefix + name + "".join(suffixes)
            sentences.append(sentence if description == name else sentence + description)
        max_sentence_tokens = encoder.token_template.max_length // 2
        sequences = tokenize_texts(encoder.tokenizer, encoder.apply_casing(sentences))
        self.tensors["sentences"] = pad_sequences([ids[:max_sentence_tokens] for ids in sequences])

    def compute_loss(self, texts: list[TokenIds], targets: np.ndarray, rng: np.random.Generator) -> Tensor:
        """Return the binary cross-entropy over each text's own class and `efl.negatives` random other classes."""
        sentences = self.tensors["sentences"]
        class_count = len(sentences)
        negative_count = min(self.settings.efl.negatives, class_count - 1)
        inputs = []
        for text, target in zip(texts, targets, strict=True):
            negative_classes = (target + 1 + rng.choice(class_count - 1, negative_count, replace=False)) % class_count
            inputs += self._build_pairs(text, sentences[[target, *negative_classes]])
        labels = self.network.to_tensor(([1] + [0] * negative_count) * len(texts)).float()
        return binary_cross_entropy_with_logits(self.run_network(inputs), labels)

    def build_inputs(self, text: TokenIds) -> list[EncoderInput]:
        return self._build_pairs(text, self.tensors["sentences"])

    def aggregate_outputs(self, outputs: Tensor) -> Tensor:
        return outputs  # there is one input per class, so the outputs are already logits

    def _build_pairs(self, text: TokenIds, sentences: np.ndarray) -> list[EncoderInput]:
        """Return one input for each of the padded `sentences`: the sentence, then as much of `text` as fits."""
        start_ids, separator_ids, end_ids = self._pair_special_ids
        max_length = self.cloze_encoder.token_template.max_length - len(end_ids)
        pairs = []
        for sentence in unpad_sequences(sentences):
            first_segment = start_ids + sentence + separator_ids
            ids = (first_segment + text)[:max_length] + end_ids
            pairs.append(EncoderInput(ids, second_segment_start=len(first_segment)))
        return pairs

    @cached_property
    def _pair_special_ids(self) -> tuple[TokenIds, TokenIds, TokenIds]:
        """The tokenizer's special tokens before, between and after the sentences of a pair."""
        encoding = self.cloze_encoder.tokenizer.encode("0", "0")
        first_positions = [position for position, segment in enumerate(encoding.sequence_ids) if segment == 0]
        second_positions = [position for position, segment in enumerate(encoding.sequence_ids) if segment == 1]
        return (
            encoding.ids[: first_positions[0]],
            encoding.ids[first_positions[-1] + 1 : second_positions[0]],
            encoding.ids[second_positions[-1] + 1 :],
        )


METHOD = FineTuningMethod(
    EflTuner,
    "efl",
    description="Fine-tunes a language model to predict entailment between a class sentence and a text.",
)
