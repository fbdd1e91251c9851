"""Classification by filling a template's masks with a class name, as in PET, P-tuning and LM-BFF."""

from collections import Counter
from collections.abc import Sequence
from functools import cached_property
from itertools import takewhile

import numpy as np
import torch
from torch import Tensor

from vpt_pipeline.data.class_names import get_class_prompts
from vpt_pipeline.data.examples import Classes
from vpt_pipeline.encoders.tokenization import TokenIds, TokenTemplate, count_common_prefix, tokenize_texts
from vpt_pipeline.errors import VptError, format_list
from vpt_pipeline.methods.base import TrainingData
from vpt_pipeline.methods.baselines.fine_tuning import FineTuner
from vpt_pipeline.methods.baselines.networks import (
    EncoderInput,
    MaskedLmNetwork,
    TrainableNetwork,
    pad_sequences,
    unpad_sequences,
)


class Verbalizer:
    """Maps a masked language model's predictions to class scores, for names of any length and any number of masks.

    A name's tokens are assigned to the masks round-robin, and a short name is repeated. Each mask thus has a target
    distribution over its tokens, weighted inversely to the number of names that contain them. A class's score is the
    negated KL divergence from those distributions to the predictions. For a name with one token per mask, that is the
    sum of the tokens' log-probabilities.
    """

    def __init__(self, names: list[TokenIds], mask_count: int) -> None:
        name_counts = Counter(token_id for name in names for token_id in set(name))
        self.token_ids = sorted(name_counts)
        column_by_token = {token_id: column for column, token_id in enumerate(self.token_ids)}
        weights = np.zeros((len(names), mask_count, len(self.token_ids)), np.float32)
        for class_index, name in enumerate(names):
            for position in range(max(len(name), mask_count)):
                token_id = name[position % len(name)]
                weights[class_index, position % mask_count, column_by_token[token_id]] += 1 / name_counts[token_id]
        # [classes, masks * tokens]
        self.target_distributions = torch.from_numpy(weights / weights.sum(axis=2, keepdims=True)).flatten(1)
        self.entropies = torch.special.entr(self.target_distributions).sum(dim=1)

    def find_indistinguishable_classes(self) -> list[int]:
        """Return the indices of the classes whose score always equals another class's."""
        _, group_indices, group_sizes = self.target_distributions.unique(dim=0, return_inverse=True, return_counts=True)
        return (group_sizes[group_indices] > 1).nonzero().flatten().tolist()

    def __call__(self, log_probabilities: Tensor) -> Tensor:
        """Return class scores [texts, classes] from `log_probabilities` [texts, masks, vocabulary]."""
        device = log_probabilities.device
        with torch.autocast(device.type, enabled=False):
            name_log_probabilities = log_probabilities[:, :, self.token_ids].flatten(1)
            return name_log_probabilities @ self.target_distributions.T.to(device) + self.entropies.to(device)


class ClozeTuner(FineTuner):
    """Scores a text by the verbalizer at the template's first run of masks. A subclass defines the loss."""

    class_tensor_key = "names"

    @property
    def token_template(self) -> TokenTemplate:
        """The template that inputs are built with. A subclass may replace the configured one."""
        return self.cloze_encoder.token_template

    @property
    def mask_id(self) -> int:
        return self.cloze_encoder.tokenizer_info.mask_id or 0

    @property
    def mask_count(self) -> int:
        """The number of masks that represent the class, in the configured template."""
        template = self.cloze_encoder.token_template
        return len(self._find_class_positions(template.prefix_ids + template.suffix_ids))

    @cached_property
    def verbalizer(self) -> Verbalizer:
        return Verbalizer(unpad_sequences(self.tensors["names"]), self.mask_count)

    def load_pretrained_network(self) -> TrainableNetwork:
        return MaskedLmNetwork(self.cloze_encoder.checkpoint, self.settings.compute)

    def validate_classes(self, classes: Classes) -> None:
        names = self._tokenize_class_names(classes)
        invalid_indices = [index for index, name in enumerate(names) if not name]
        if not invalid_indices:
            invalid_indices = Verbalizer(names, self.mask_count).find_indistinguishable_classes()
        if invalid_indices:
            class_names = list(classes)
            raise VptError(
                f"The tokenizer of {self.cloze_encoder.checkpoint.name} gives these class names no distinct tokens: "
                f"{format_list(class_names[index] for index in invalid_indices)}. Rename them."
            )

    def prepare_tensors(self, data: TrainingData) -> None:
        self.tensors["names"] = pad_sequences(self._tokenize_class_names(data.classes))

    def build_inputs(self, text: TokenIds) -> list[EncoderInput]:
        return [self.apply_template(text)]

    def run_network(self, inputs: Sequence[EncoderInput]) -> Tensor:
        """Return the verbalizer's scores [inputs, classes]."""
        return self.verbalizer(self.network(inputs).unflatten(0, (len(inputs), -1)))

    def aggregate_outputs(self, outputs: Tensor) -> Tensor:
        return outputs.mean(dim=1)

    def apply_template(self, text: TokenIds) -> EncoderInput:
        """Return `text` inside the template, truncated to fit, with the class's masks as the predicted positions."""
        template = self.token_template
        ids = template.prefix_ids + text[: template.max_text_tokens] + template.suffix_ids
        return EncoderInput(ids, self._find_class_positions(ids))

    def _find_class_positions(self, ids: TokenIds) -> list[int]:
        """Return the positions of the first run of masks in `ids`."""
        mask_id = self.mask_id
        return list(takewhile(lambda position: ids[position] == mask_id, range(ids.index(mask_id), len(ids))))

    def _tokenize_class_names(self, classes: Classes) -> list[TokenIds]:
        """Tokenize each name in its context at the masks, since a byte-pair token depends on a preceding space."""
        encoder = self.cloze_encoder
        names = get_class_prompts(classes)
        if encoder.tokenizes_separately:
            return encoder.tokenize(names)
        prefix = self.settings.template.partition("[MASK]")[0].replace("{text}", "")
        if prefix[-1:].isascii() and prefix[-1:].isalnum():  # as in "about[MASK]"
            prefix += " "
        prefixed_names = [prefix + name for name in encoder.apply_casing(names)]
        prefix_ids, *sequences = tokenize_texts(encoder.tokenizer, [prefix.rstrip(), *prefixed_names])
        return [ids[count_common_prefix(ids, prefix_ids) :] for ids in sequences]
