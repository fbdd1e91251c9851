"""The `lm_bff` baseline: template search, demonstrations after the text, and cross-entropy over the classes."""

import math
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from vpt_pipeline.encoders.cloze import MIN_CLOZE_TEXT_TOKENS
from vpt_pipeline.encoders.features import l2_normalize
from vpt_pipeline.encoders.tokenization import TokenIds, TokenTemplate
from vpt_pipeline.methods.base import TrainingData
from vpt_pipeline.methods.baselines.cloze import ClozeTuner
from vpt_pipeline.methods.baselines.fine_tuning import FineTuningMethod
from vpt_pipeline.methods.baselines.networks import EncoderInput, TrainableNetwork, pad_sequences, unpad_sequences
from vpt_pipeline.storage.hashing import derive_seed

TOKENS_PER_SIDE = 2  # a generated template has this many tokens before the class name, and as many after it
MAX_GENERATION_EXAMPLES = 24  # the examples whose likelihood a generated template maximizes
MAX_GENERATION_TEXT_TOKENS = 32
# Stored keys of the demonstrations' token ids, targets and embeddings.
DEMONSTRATION_KEYS = ("shots", "shot_classes", "shot_topics")


class LmBffTuner(ClozeTuner):
    """Stores the first tokens of the training texts, because prediction uses them as demonstrations."""

    @property
    def token_template(self) -> TokenTemplate:
        """The template that the search selected."""
        prefix_ids, suffix_ids = unpad_sequences(self.tensors["template"])
        return replace(super().token_template, prefix_ids=prefix_ids, suffix_ids=suffix_ids)

    def list_required_keys(self) -> list[str]:
        keys = [*super().list_required_keys(), "template"]
        if any(key in self.tensors for key in DEMONSTRATION_KEYS):
            keys += DEMONSTRATION_KEYS
        return keys

    def prepare_tensors(self, data: TrainingData) -> None:
        super().prepare_tensors(data)
        lm_bff = self.settings.lm_bff
        configured_template = self.cloze_encoder.token_template
        self.tensors["template"] = pad_sequences([configured_template.prefix_ids, configured_template.suffix_ids])
        if not data.train:
            return
        if lm_bff.templates:
            candidates = self._generate_candidates(data)
            self.tensors["template"] = max(candidates, key=lambda template: self._evaluate_template(template, data))
        # An example is never its own demonstration. A class's only example would therefore appear only beside texts of
        # other classes, and the network would learn never to predict the demonstrated class.
        targets = data.train.targets
        examples = data.train.take(np.flatnonzero(np.bincount(targets)[targets] > 1))
        if lm_bff.demonstrations and examples:
            self.tensors["shots"] = examples.features["tokens"][:, : lm_bff.demonstration_tokens]
            self.tensors["shot_classes"] = examples.targets
            self.tensors["shot_topics"] = self.embed_features(examples.features)

    def compute_loss(self, texts: list[TokenIds], targets: np.ndarray, rng: np.random.Generator) -> Tensor:
        inputs = [self._build_input_with_demonstrations(text, rng) for text in texts]
        return cross_entropy(self.run_network(inputs), self.network.to_tensor(targets))

    def build_inputs(self, text: TokenIds) -> list[EncoderInput]:
        # The seed derives from the text, so a prediction does not depend on the other texts in its batch.
        rng = np.random.default_rng(derive_seed(self.settings.seed, text))
        draw_count = self.settings.lm_bff.draws if "shots" in self.tensors else 1
        return [self._build_input_with_demonstrations(text, rng) for _ in range(draw_count)]

    def _build_input_with_demonstrations(self, text: TokenIds, rng: np.random.Generator) -> EncoderInput:
        """Return the templated `text`, followed by one demonstration for each of as many random classes as fit.

        A demonstration is sampled from the half of its class's examples that is most similar to `text`.
        """
        query = self.apply_template(text)
        if "shots" not in self.tensors:
            return query
        example_ids, targets, embeddings = (self.tensors[key] for key in DEMONSTRATION_KEYS)
        # Using the text itself as a demonstration would leak its label.
        is_other_text = (example_ids != pad_sequences([text], example_ids.shape[1])).any(axis=1)
        similarities = embeddings @ l2_normalize(self.network.embed_bags_of_words([text]))[0]
        ids = query.ids
        for class_index in rng.permutation(np.unique(targets[is_other_text]))[: self.settings.lm_bff.demonstrations]:
            indices = np.flatnonzero(is_other_text & (targets == class_index))
            by_similarity = indices[np.argsort(-similarities[indices], kind="stable")]
            index = rng.choice(by_similarity[: math.ceil(len(indices) / 2)])
            (example,) = unpad_sequences(example_ids[[index]])
            demonstration = self._build_demonstration(example, class_index)
            if len(ids) + len(demonstration) <= self.token_template.max_length:
                ids = ids + demonstration
        return replace(query, ids=ids)

    def _build_demonstration(self, text: TokenIds, class_index: int) -> TokenIds:
        """Return the templated `text` with the class name in place of the masks, and no leading special tokens."""
        templated = self.apply_template(text)
        (name,) = unpad_sequences(self.tensors["names"][[class_index]])
        start = len(self.cloze_encoder.tokenizer_info.prefix_ids)
        first_mask, last_mask = templated.predicted_positions[0], templated.predicted_positions[-1]
        return templated.ids[start:first_mask] + name + templated.ids[last_mask + 1 :]

    def _generate_candidates(self, data: TrainingData) -> list[np.ndarray]:
        """Return the current template and `lm_bff.templates` generated ones, each as padded prefix and suffix ids."""
        encoder = self.cloze_encoder
        rng = np.random.default_rng(derive_seed(self.settings.seed))
        sample = data.train.take(rng.permutation(len(data.train))[:MAX_GENERATION_EXAMPLES])
        text_budget = encoder.token_template.max_text_tokens - MIN_CLOZE_TEXT_TOKENS // 2
        texts = unpad_sequences(sample.features["tokens"][:, : min(MAX_GENERATION_TEXT_TOKENS, text_budget)])
        names = unpad_sequences(self.tensors["names"][sample.targets, :MIN_CLOZE_TEXT_TOKENS])
        start_ids, end_ids = encoder.tokenizer_info.prefix_ids, encoder.tokenizer_info.suffix_ids
        templates = generate_templates(
            self.network,
            examples=list(zip(names, texts, strict=True)),
            start_ids=start_ids,
            end_ids=end_ids,
            mask_id=self.mask_id,
            excluded_ids=list(encoder.tokenizer.get_added_tokens_decoder()),
            beam_width=self.settings.lm_bff.templates,
        )
        masks = [self.mask_id] * self.mask_count
        generated = [pad_sequences([start_ids + before + masks + after, end_ids]) for before, after in templates]
        return [self.tensors["template"], *generated]

    def _evaluate_template(self, template: np.ndarray, data: TrainingData) -> tuple[float, float]:
        """Install `template`, and return its accuracy and negated loss.

        They are measured on the validation examples after `lm_bff.search_epochs` of training or, if there are none,
        on the training examples without training.
        """
        self.tensors["template"] = template
        if data.validation:
            return self.train_network(data, self.settings.lm_bff.search_epochs).best_score
        return self.train_network(replace(data, validation=data.train), epochs=0).best_score


def generate_templates(
    network: TrainableNetwork,
    examples: list[tuple[TokenIds, TokenIds]],
    start_ids: TokenIds,
    end_ids: TokenIds,
    mask_id: int,
    excluded_ids: TokenIds,
    beam_width: int,
) -> list[tuple[TokenIds, TokenIds]]:
    """Return the `beam_width` most likely pairs of tokens before and after the class name, by beam search.

    The masked language model fills the positions from left to right, and its log-probabilities are averaged over
    `examples`, which are (name, text) pairs. `start_ids` and `end_ids` are the special tokens around an input.
    """

    def score_next_token(generated_ids: TokenIds) -> Tensor:
        template_ids = generated_ids + [mask_id] * (2 * TOKENS_PER_SIDE - len(generated_ids))
        before, after = template_ids[:TOKENS_PER_SIDE], template_ids[TOKENS_PER_SIDE:]
        inputs = []
        for name, text in examples:
            position = len(start_ids) + len(generated_ids)
            if len(generated_ids) >= TOKENS_PER_SIDE:
                position += len(name)
            inputs.append(EncoderInput(start_ids + before + name + after + text + end_ids, [position]))
        return network(inputs).mean(dim=0).index_fill(0, network.to_tensor(excluded_ids), -torch.inf)

    beam: list[tuple[float, TokenIds]] = [(0.0, [])]
    with network.use_inference_mode():
        for _ in range(2 * TOKENS_PER_SIDE):
            extensions = [
                (score + float(log_probability), [*ids, int(token_id)])
                for score, ids in beam
                for log_probability, token_id in zip(*score_next_token(ids).topk(beam_width), strict=True)
            ]
            beam = sorted(extensions, reverse=True)[:beam_width]
    return [(ids[:TOKENS_PER_SIDE], ids[TOKENS_PER_SIDE:]) for _, ids in beam]


METHOD = FineTuningMethod(
    LmBffTuner, "lm_bff", description="Like pet, with template search and labelled demonstrations after the text."
)
