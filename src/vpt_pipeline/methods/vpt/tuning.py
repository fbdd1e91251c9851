"""Algorithm 2: tune a soft prompt for each class through the frozen text tower."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize
from torch.utils.checkpoint import checkpoint

from vpt_pipeline.config.settings import Settings
from vpt_pipeline.encoders.base import batch_by_length
from vpt_pipeline.methods.training_loop import (
    BestStepTracker,
    ForwardResult,
    ValidationOutput,
    create_cosine_schedule,
    iter_batch_indices,
    run_training_loop,
)
from vpt_pipeline.methods.vpt.backbones.base import TextBackbone
from vpt_pipeline.methods.vpt.equations import compute_classification_loss, compute_logits
from vpt_pipeline.storage.hashing import derive_seed

# The default learning rate, as a multiple of the initial prompts' standard deviation, which varies between backbones.
RELATIVE_LEARNING_RATE = 0.4
CPU_CHUNK_TOKENS = 256  # small chunks of names of similar length need little padding


class EncodedExamples(NamedTuple):
    embeddings: Tensor  # [n, d]; computed once, since the text tower is frozen
    targets: Tensor  # [n]


class TunedState(NamedTuple):
    class_vectors: Tensor  # [M, d]: the right-hand vectors of Equation 3
    prompt_vectors: Tensor  # [M, N, token dimension]


def tune_prompts(
    prompts: ClassPrompts,
    add_visual_prompts: Callable[[Tensor], Tensor],
    train: EncodedExamples,
    validation: EncodedExamples | None,
    settings: Settings,
    step_count: int,
    learning_rate: float,
) -> BestStepTracker[TunedState]:
    """Run Algorithm 2, and return the state of the best validation step with the training history.

    `add_visual_prompts` maps the class prompts' embeddings [M, d] to the right-hand vectors of Equation 3.
    """
    tuning, temperature = settings.tuning, settings.temperature
    optimizer_class = torch.optim.Adam if tuning.optimizer == "adam" else NormalizedGradientDescent
    optimizer = optimizer_class([prompts.vectors], learning_rate)
    scheduler = create_cosine_schedule(optimizer, step_count, tuning.anneal)
    example_count = len(train.targets)
    rng = np.random.default_rng(derive_seed(settings.seed))
    batches = iter_batch_indices(example_count, tuning.batch_size or example_count, rng)

    def forward() -> ForwardResult[TunedState]:
        batch = next(batches)
        class_vectors = add_visual_prompts(prompts.encode())
        logits = compute_logits(train.embeddings[batch], class_vectors, temperature)  # Equation 3
        loss = compute_classification_loss(logits, train.targets[batch])  # Equations 4 and 5

        def validate() -> ValidationOutput | None:
            if validation is None:
                return None
            return compute_logits(validation.embeddings, class_vectors.detach(), temperature), validation.targets

        def copy_state() -> TunedState:
            return TunedState(class_vectors.detach(), prompts.vectors.detach().clone())

        return ForwardResult(loss, validate, copy_state)

    return run_training_loop(forward, scheduler, step_count, tuning.patience)


class NormalizedGradientDescent(torch.optim.SGD):
    """Moves each class's prompt along its gradient by a root mean square of `lr` (Hazan et al., 2015).

    Adam's first steps have the same length, but follow only the gradient's signs, and so converge more slowly.
    """

    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for vectors in self.param_groups[0]["params"]:
            vectors.grad = normalize(vectors.grad, dim=(1, 2)) * vectors[0].numel() ** 0.5
        super().step()


class ClassPrompts:
    """Equation 1: N learnable vectors before each class name, initialized as random vocabulary embeddings.

    `chunk_size` is the number of classes whose activations are stored. By default it follows from the device.
    """

    def __init__(
        self, backbone: TextBackbone, names: list[str], length: int, seed: int, chunk_size: int | None
    ) -> None:
        name_ids = backbone.tokenize_class_names(names, length)
        # All classes start from the same tokens, so that the random initialization cancels in the softmax.
        prompt_ids = np.random.default_rng(derive_seed(seed)).choice(backbone.regular_token_ids, length).tolist()
        self.towers = towers = backbone.towers
        initial_ids = towers.to_tensor([prompt_ids] * len(names)).long()
        self.vectors = towers.word_embeddings(initial_ids).requires_grad_()  # [M, N, token dimension]
        self.default_learning_rate = RELATIVE_LEARNING_RATE * self.vectors.std().item()

        template = backbone.token_template
        sequences = [prompt_ids + ids for ids in name_ids]
        lengths = [template.get_sequence_length(sequence) for sequence in sequences]
        self.max_stored_tokens = chunk_size * max(lengths) if chunk_size else towers.max_gradient_tokens
        chunk_tokens = self.max_stored_tokens
        if not towers.allows_padding:
            chunk_tokens = min(chunk_tokens, CPU_CHUNK_TOKENS)
        self.chunks: list[tuple[list[int], Tensor, Tensor]] = []  # class indices, token ids and attention mask
        for indices in batch_by_length(lengths, chunk_tokens):
            ids, mask = map(towers.to_tensor, template.build_batch([sequences[index] for index in indices]))
            self.chunks.append((indices, ids, mask))
        self.class_order = np.argsort([index for indices, *_ in self.chunks for index in indices]).tolist()

    def encode(self) -> Tensor:
        """Return the class prompts' embeddings [M, d]. Gradient checkpointing bounds the stored activations."""
        remaining_tokens = sum(ids.numel() for _, ids, _ in self.chunks)
        embeddings = []
        for indices, ids, mask in self.chunks:
            # The backward pass starts with the last chunks, so their activations are the ones to store.
            is_stored = remaining_tokens <= self.max_stored_tokens
            run_tower = self.towers if is_stored else partial(checkpoint, self.towers, use_reentrant=False)
            embeddings.append(run_tower(ids, mask, self.vectors[indices]))
            remaining_tokens -= ids.numel()
        return torch.cat(embeddings)[self.class_order]
