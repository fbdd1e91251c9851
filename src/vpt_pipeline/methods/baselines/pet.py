"""The `pet` baseline, as in FewCLUE: one pattern, with a masked language modelling loss on name and text."""

import numpy as np
from torch import Tensor

from vpt_pipeline.config.settings import PetSettings
from vpt_pipeline.encoders.tokenization import TokenIds
from vpt_pipeline.methods.baselines.cloze import ClozeTuner
from vpt_pipeline.methods.baselines.fine_tuning import FineTuningMethod
from vpt_pipeline.methods.baselines.networks import EncoderInput

# BERT's treatment of a token that is selected for prediction: 80% masked, 10% replaced at random, 10% unchanged.
MASK_PROBABILITY = 0.8
MASK_OR_REPLACE_PROBABILITY = 0.9


class PetTuner(ClozeTuner):
    def compute_loss(self, texts: list[TokenIds], targets: np.ndarray, rng: np.random.Generator) -> Tensor:
        """Return the mean negative log-likelihood over the class's masks and the selected text tokens."""
        inputs, original_ids = zip(*(self._mask_text_tokens(text, rng) for text in texts), strict=True)
        log_probabilities = self.network(inputs)
        mask_count = len(inputs[0].predicted_positions) - len(original_ids[0])
        is_class_mask = np.concatenate(
            [np.arange(len(sequence.predicted_positions)) < mask_count for sequence in inputs]
        )

        class_scores = self.verbalizer(log_probabilities[is_class_mask].unflatten(0, (len(inputs), mask_count)))
        target_scores = class_scores[list(range(len(inputs))), targets.tolist()]
        text_rows = np.flatnonzero(~is_class_mask).tolist()
        text_log_probabilities = log_probabilities[text_rows, [token_id for ids in original_ids for token_id in ids]]
        return -(target_scores.sum() + text_log_probabilities.sum()) / len(log_probabilities)

    def _mask_text_tokens(self, text: TokenIds, rng: np.random.Generator) -> tuple[EncoderInput, TokenIds]:
        """Select text tokens for prediction with probability `masking`. Return the input, and their original ids."""
        assert isinstance(self.method_settings, PetSettings)
        template = self.token_template
        original = self.apply_template(text)
        text_length = min(len(text), template.max_text_tokens)
        positions = len(template.prefix_ids) + np.flatnonzero(rng.random(text_length) < self.method_settings.masking)
        ids = list(original.ids)
        for position, draw in zip(positions, rng.random(len(positions)), strict=True):
            if draw < MASK_PROBABILITY:
                ids[position] = self.mask_id
            elif draw < MASK_OR_REPLACE_PROBABILITY:
                ids[position] = int(rng.integers(self.cloze_encoder.tokenizer.get_vocab_size()))
        masked = EncoderInput(ids, original.predicted_positions + positions.tolist())
        return masked, [original.ids[position] for position in positions]


METHOD = FineTuningMethod(
    PetTuner, "pet", description="Fine-tunes a masked language model to fill a template's masks with the class name."
)
