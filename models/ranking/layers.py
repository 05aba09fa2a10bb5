"""DMR's primitive operations on tensors."""

import torch
from torch import Tensor, nn
from torch.nn import functional

DROPOUT_MASK_COUNT = 256
MASKED_SCORE = -1e4  # gets an attention weight of 0, and fits in half precision
NORM_EPSILON = 1e-7


class SumEmbedding(nn.Embedding):
    """An embedding table that sums the embeddings along the input's last axis."""

    def forward(self, input: Tensor) -> Tensor:
        return functional.embedding_bag(input.flatten(0, -2), self.weight, mode="sum").unflatten(0, input.shape[:-1])


def normalise_vectors(vectors: Tensor) -> Tensor:
    """Scale `vectors` to unit L2 norm along the last axis."""
    return vectors * (compute_dot_product(vectors, vectors)[..., None] + NORM_EPSILON).rsqrt()


def compute_dot_product(left: Tensor, right: Tensor) -> Tensor:
    return (left * right).sum(dim=-1)


def apply_tanh(values: Tensor) -> Tensor:
    # Several times faster than `torch.tanh` on some processors.
    return 2 * torch.sigmoid(2 * values) - 1


def compute_masked_softmax(scores: Tensor, mask: Tensor) -> Tensor:
    """Return the softmax of `scores` along axis 1, ignoring the padding, where `mask` is false."""
    return scores.masked_fill(~mask, MASKED_SCORE).softmax(dim=1)


def apply_dropout(vectors: Tensor, probability: float) -> Tensor:
    """Apply one of `DROPOUT_MASK_COUNT` masks to each vector. Per-element sampling would take 10% of training time."""
    is_kept = torch.rand(DROPOUT_MASK_COUNT, vectors.shape[-1], device=vectors.device) >= probability
    mask_indices = torch.randint(DROPOUT_MASK_COUNT, vectors.shape[:-1], device=vectors.device)
    return vectors * functional.embedding(mask_indices, is_kept / (1 - probability))
