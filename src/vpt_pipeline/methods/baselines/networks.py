"""The trainable language models of the fine-tuning baselines, and their input format."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from vpt_pipeline.config.settings import ComputeSettings
from vpt_pipeline.encoders.checkpoint import Checkpoint
from vpt_pipeline.encoders.devices import estimate_batch_tokens, resolve_device, resolve_dtype
from vpt_pipeline.encoders.pretrained import get_attention_options, load_pretrained_model, release_shared_models
from vpt_pipeline.encoders.tokenization import TokenIds
from vpt_pipeline.encoders.torch_networks import copy_with_module
from vpt_pipeline.errors import VptError
from vpt_pipeline.storage.artifact import InvalidArtifactError, check_tensor_keys
from vpt_pipeline.storage.names import get_stored_key

PADDING_ID = -1  # not a vocabulary id, so padding can be removed from stored arrays


@dataclass(frozen=True)
class EncoderInput:
    """One token sequence for the encoder, with its special tokens."""

    ids: TokenIds
    predicted_positions: list[int] = field(default_factory=list)  # where a masked language model predicts a token
    second_segment_start: int | None = None  # the position of the second sentence, in a sentence pair


def pad_sequences(sequences: Sequence[TokenIds], length: int | None = None) -> np.ndarray:
    """Return an array [sequences, length], truncated or padded with `PADDING_ID`. By default the longest fits."""
    length = length or max(map(len, sequences))
    array = np.full((len(sequences), length), PADDING_ID, np.int32)
    for row, ids in zip(array, sequences, strict=True):
        row[: len(ids)] = ids[:length]
    return array


def unpad_sequences(array: np.ndarray) -> list[TokenIds]:
    return [row[row != PADDING_ID].tolist() for row in array]


class TrainableNetwork(nn.Module):
    """A private copy of a pretrained model, with float32 weights and, if `compute` selects it, bfloat16 autocast.

    `class_name` is a `transformers` auto class, and `load_options` go to `load_pretrained_model`.
    """

    def __init__(self, class_name: str, checkpoint: Checkpoint, compute: ComputeSettings, **load_options: Any) -> None:
        super().__init__()
        release_shared_models()
        self.device = resolve_device(compute.device)
        self.dtype = resolve_dtype(compute.precision, self.device)
        attention_options = get_attention_options(self.device, self.dtype)
        self.model = load_pretrained_model(class_name, checkpoint, **attention_options, **load_options)
        self.max_batch_tokens = estimate_batch_tokens(self.device, self.model.config.hidden_size)
        self.to(self.device).eval()

    def to_tensor(self, values: Any) -> Tensor:
        """Return a copy of `values` on the network's device."""
        return torch.as_tensor(np.array(values), device=self.device)

    def embed_tokens(self, ids: Tensor) -> Tensor:
        return self.model.get_input_embeddings()(ids)

    def compute_logits(self, inputs: Sequence[EncoderInput], model: Any = None) -> Tensor:
        """Return the float32 logits of `model` for a batch. `model` defaults to `self.model`, or shares its weights."""
        ids = self.to_tensor(pad_sequences([sequence.ids for sequence in inputs])).long()
        is_token = ids != PADDING_ID
        arguments = {"inputs_embeds": self.embed_tokens(ids.where(is_token, 0)), "attention_mask": is_token.long()}
        if inputs[0].second_segment_start is not None and getattr(self.model.config, "type_vocab_size", 1) > 1:
            positions = torch.arange(ids.shape[1], device=self.device)
            segment_starts = self.to_tensor([[sequence.second_segment_start] for sequence in inputs])
            arguments["token_type_ids"] = (positions >= segment_starts).long()
        with self._create_autocast_context():
            return (model or self.model)(**arguments).logits.float()

    @contextmanager
    def use_inference_mode(self) -> Iterator[None]:
        """Disable dropout and gradients within the block. Autocast then casts the weights once for all its batches."""
        was_training = self.training
        self.eval()
        # Autocast clears its cached weights on exit, so no copy that was made without gradients is used in training.
        with torch.no_grad(), self._create_autocast_context():
            yield
        self.train(was_training)

    @torch.no_grad()
    def embed_bags_of_words(self, texts: Sequence[TokenIds]) -> np.ndarray:
        """Return the sum of each text's word embeddings, centered on the vocabulary's mean: [texts, dimension]."""
        embedding_table = self.model.get_input_embeddings().weight
        lengths = self.to_tensor([len(text) for text in texts])
        ids = self.to_tensor([token_id for text in texts for token_id in text]).long()
        sums = nn.functional.embedding_bag(ids, embedding_table, lengths.cumsum(0) - lengths, mode="sum")
        return (sums - lengths[:, None] * embedding_table.mean(dim=0)).cpu().numpy()

    def copy_weights(self) -> dict[str, np.ndarray]:
        """Return a CPU copy of every parameter, by stored key."""
        parameters = self._get_parameters()
        return {key: parameter.detach().to("cpu", copy=True).numpy() for key, parameter in parameters.items()}

    @torch.no_grad()
    def load_weights(self, weights: dict[str, np.ndarray]) -> None:
        """Overwrite the parameters with the result of `copy_weights`. Raise `VptError` if the keys differ."""
        parameters = self._get_parameters()
        try:
            # Which name of a tied parameter is stored depends on the `transformers` version.
            check_tensor_keys(weights, parameters, optional=self._get_parameters(include_tied=True))
        except InvalidArtifactError as error:
            raise VptError(
                f"The fine-tuned weights do not match baselines.encoder ({error}). Fit the model again."
            ) from None
        for key, parameter in parameters.items():
            parameter.copy_(self.to_tensor(weights[key]))

    def _get_parameters(self, include_tied: bool = False) -> dict[str, nn.Parameter]:
        """Return the parameters by stored key."""
        parameters = {}
        for name, parameter in self.named_parameters(remove_duplicate=not include_tied):
            attribute, dot, path = name.partition(".")
            parameters[get_stored_key(type(self), attribute) + dot + path] = parameter
        return parameters

    def _create_autocast_context(self) -> torch.autocast:
        is_enabled = self.dtype == torch.bfloat16
        return torch.autocast(self.device.type, self.dtype if is_enabled else None, is_enabled)

    def _disable_autocast(self, output_layer: nn.Module) -> None:
        """Make `output_layer` run in float32, because logits that are rounded to bfloat16 often tie."""
        forward = output_layer.forward
        device_type = self.device.type

        def run_in_float32(hidden_states: Tensor) -> Tensor:
            with torch.autocast(device_type, enabled=False):
                return forward(hidden_states.float())

        output_layer.forward = run_in_float32


class MaskedLmNetwork(TrainableNetwork):
    """A masked language model whose output layer runs only at each input's `predicted_positions`."""

    def __init__(self, checkpoint: Checkpoint, compute: ComputeSettings) -> None:
        super().__init__("AutoModelForMaskedLM", checkpoint, compute)
        self._disable_autocast(self.model.get_output_embeddings())

    def forward(self, inputs: Sequence[EncoderInput]) -> Tensor:
        """Return log-probabilities [predicted positions of all the inputs, vocabulary]."""
        coordinates = [
            (index, position) for index, sequence in enumerate(inputs) for position in sequence.predicted_positions
        ]
        input_indices, positions = self.to_tensor(coordinates).T
        encoder = self.model.base_model
        model = copy_with_module(self.model, encoder, _PositionSelector(encoder, input_indices, positions))
        return self.compute_logits(inputs, model)[0].log_softmax(dim=-1)


class EntailmentNetwork(TrainableNetwork):
    """A sentence-pair classifier, initialized from BERT's next-sentence head if the checkpoint has one.

    Without `allow_untrained_head`, a checkpoint that has no such head is rejected.
    """

    def __init__(self, checkpoint: Checkpoint, compute: ComputeSettings, allow_untrained_head: bool) -> None:
        super().__init__(
            "AutoModelForSequenceClassification",
            checkpoint,
            compute,
            optional_modules=("pooler", "classifier") if allow_untrained_head else (),
            num_labels=2,
            key_mapping={r"^cls\.seq_relationship": "classifier"},
        )
        self._disable_autocast(self.model.classifier)

    def forward(self, inputs: Sequence[EncoderInput]) -> Tensor:
        """Return, for each pair, the log-odds that the first sentence entails the second."""
        entailment_logits, non_entailment_logits = self.compute_logits(inputs).T
        return entailment_logits - non_entailment_logits


class PromptEncoderNetwork(MaskedLmNetwork):
    """A masked language model with P-tuning's prompt encoder. Ids beyond the vocabulary select its vectors."""

    def __init__(self, checkpoint: Checkpoint, compute: ComputeSettings, prompt_length: int) -> None:
        super().__init__(checkpoint, compute)
        self.first_prompt_id, dimension = self.model.get_input_embeddings().weight.shape
        self.prompt = nn.Embedding(prompt_length, dimension)
        self.lstm = nn.LSTM(dimension, dimension // 2, num_layers=2, bidirectional=True)
        self.mlp = nn.Sequential(nn.Linear(dimension, dimension), nn.ReLU(), nn.Linear(dimension, dimension))
        self.to(self.device).eval()

    def embed_tokens(self, ids: Tensor) -> Tensor:
        is_prompt = ids >= self.first_prompt_id
        with torch.autocast(self.device.type, enabled=False):
            prompt_vectors = self.mlp(self.lstm(self.prompt.weight)[0])
        prompt_embeddings = prompt_vectors[(ids - self.first_prompt_id).clamp(min=0)]
        word_embeddings = super().embed_tokens(ids.where(~is_prompt, 0))
        return prompt_embeddings.where(is_prompt[..., None], word_embeddings)


class _PositionSelector(nn.Module):
    """Wraps an encoder, and returns its hidden states at the given coordinates only, as a batch of one sequence."""

    def __init__(self, encoder: nn.Module, input_indices: Tensor, positions: Tensor) -> None:
        super().__init__()
        self.encoder = encoder
        self.input_indices = input_indices
        self.positions = positions

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        output = self.encoder(*args, **kwargs)
        output.last_hidden_state = output.last_hidden_state[self.input_indices, self.positions][None]
        return output
