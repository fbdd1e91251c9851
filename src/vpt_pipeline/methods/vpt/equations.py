"""Equations 2 to 5 of the paper. The input embeddings are unit vectors."""

from torch import Tensor
from torch.nn.functional import cross_entropy, normalize


def compute_inversion_loss(name_embeddings: Tensor, image_embeddings: Tensor) -> Tensor:
    """Return Equation 2, the negated cosine similarity, for each class: [M, d], [M, d] -> [M]."""
    return -(name_embeddings * image_embeddings).sum(dim=-1)


def fuse_visual_prompts(
    class_embeddings: Tensor, visual_prompts: Tensor, alpha: float, renormalize: bool = False
) -> Tensor:
    """Return the right-hand vectors of Equation 3, [M, d]. The paper does not renormalize them."""
    class_vectors = class_embeddings + alpha * visual_prompts
    return normalize(class_vectors, dim=-1) if renormalize else class_vectors


def compute_logits(text_embeddings: Tensor, class_vectors: Tensor, temperature: float) -> Tensor:
    """Return Equation 3 divided by tau, whose softmax is Equation 4: [n, d], [M, d] -> [n, M]."""
    return text_embeddings @ class_vectors.T / temperature


def compute_classification_loss(logits: Tensor, targets: Tensor) -> Tensor:
    """Return Equation 5, the mean cross-entropy over the examples."""
    return cross_entropy(logits, targets)
