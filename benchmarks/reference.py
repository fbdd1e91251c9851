"""The paper's Algorithms 1 and 2 as its pseudocode gives them, in float32."""

import time
from collections.abc import Callable, Iterator
from itertools import batched
from typing import NamedTuple

import torch
import transformers
from torch import Tensor
from torch.nn.functional import cross_entropy, normalize

from vpt_pipeline.data.examples import Examples
from vpt_pipeline.data.normalization import normalize_text
from vpt_pipeline.methods.vpt.backbones.stitched import StitchedBackbone

BATCH_SIZE = 32
INVERSION_LEARNING_RATE = 0.02  # the paper's value


class EpochResult(NamedTuple):
    elapsed_seconds: float  # since tuning started
    validation_accuracy: float
    class_vectors: Tensor  # [classes, dimension]


class ReferenceBackbone:
    """The towers of `backbone`, without quantization, caching or batching of classes.

    The text tower is the package's float32 network, so the reference also gains from its cached instruction.
    """

    def __init__(self, backbone: StitchedBackbone) -> None:
        self.backbone = backbone
        self.towers = backbone.towers
        image_checkpoint = backbone.image_backbone.checkpoint
        self.siglip = transformers.AutoModel.from_pretrained(image_checkpoint.directory).eval().requires_grad_(False)
        self.stitching_tensors = [torch.tensor(array) for array in backbone.stitching_map]

    def encode_batch(self, texts: list[str], prompts: Tensor | None = None) -> Tensor:
        """Return unit-length embeddings. `prompts` [texts, prompt length, hidden size] precede the texts."""
        placeholder_ids = [] if prompts is None else [self.backbone.regular_token_ids[0]] * prompts.shape[1]
        sequences = [placeholder_ids + ids for ids in self.backbone.tokenize(list(map(normalize_text, texts)))]
        return self.towers(*map(torch.from_numpy, self.backbone.token_template.build_batch(sequences)), prompts)

    def encode(self, texts: list[str]) -> Tensor:
        return torch.cat([self.encode_batch(list(batch)) for batch in batched(texts, BATCH_SIZE, strict=False)])

    def encode_image(self, image: Tensor) -> Tensor:
        """Return SigLIP's image embedding, mapped into the text embedding space."""
        source_mean, weights, target_mean, radius = self.stitching_tensors
        embedding = normalize(self.siglip.get_image_features(image).pooler_output)
        return normalize(target_mean + radius * normalize((embedding - source_mean) @ weights))

    def invert_class_name(self, class_name: str, step_count: int) -> float:
        """Run Algorithm 1 at the image tower's native resolution, and return the final cosine similarity."""
        image_size = self.siglip.config.vision_config.image_size
        image = torch.randn(1, 3, image_size, image_size, generator=torch.Generator().manual_seed(0)).requires_grad_()
        target = self.encode([class_name])
        optimizer = torch.optim.Adam([image], INVERSION_LEARNING_RATE)
        for _ in range(step_count):
            loss = -(self.encode_image(image) * target).sum()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        return -loss.item()

    def tune_prompts(
        self,
        class_names: list[str],
        train: Examples,
        validation: Examples,
        *,
        initial_prompts: Tensor,
        visual_embeddings: Tensor,
        alpha: float,
        text_mean: Tensor,
        temperature: float,
        learning_rate: float,
        seed: int,
        encode: Callable[[list[str]], Tensor],
    ) -> Iterator[EpochResult]:
        """Run Algorithm 2 indefinitely, and yield the result of each epoch.

        `initial_prompts` [classes, prompt length, hidden size] and `text_mean` [dimension] come from the package, so
        that both implementations solve the same problem. `encode` is called on every training batch, and once on the
        validation texts.
        """
        generator = torch.Generator().manual_seed(seed)
        start_time = time.perf_counter()
        prompts = initial_prompts.detach().clone().requires_grad_()
        validation_embeddings = normalize(encode(validation.texts) - text_mean)
        optimizer = torch.optim.Adam([prompts], learning_rate)

        def compute_class_vectors() -> Tensor:
            text_vectors = _center_and_normalize(self.encode_batch(class_names, prompts))
            return text_vectors + alpha * _center_and_normalize(visual_embeddings)

        while True:
            for indices in torch.randperm(len(train), generator=generator).split(BATCH_SIZE):
                batch = train.take(indices.tolist())
                logits = normalize(encode(batch.texts) - text_mean) @ compute_class_vectors().T / temperature
                optimizer.zero_grad()
                cross_entropy(logits, torch.from_numpy(batch.encode_labels(class_names))).backward()
                optimizer.step()
            with torch.no_grad():
                class_vectors = compute_class_vectors()
                predictions = (validation_embeddings @ class_vectors.T).argmax(dim=1).numpy()
            accuracy = float((predictions == validation.encode_labels(class_names)).mean())
            yield EpochResult(time.perf_counter() - start_time, accuracy, class_vectors)


def _center_and_normalize(vectors: Tensor) -> Tensor:
    return normalize(vectors - vectors.mean(dim=0))
