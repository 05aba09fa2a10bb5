"""Item-to-item attention scores, z · tanh(key + query) for every pair of a behaviour and a candidate.

A naive implementation builds a [B, T, A, C] tensor, which takes most of the model's time on a CPU. This one uses tanh(k
+ q) = 1 - 2 / (1 + e^2k · e^2q). The exponentials are computed once for each side, so a pair costs one division and no
memory. In the kernels, b, t, a and c index the axes B, T, A and C.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..core.elementwise import MAX_EXPONENT, apply_exp
from ..core.jit import Array, kernel

CLAMP_LIMIT = float(MAX_EXPONENT) / 2


def compute_pair_scores(keys: Tensor, queries: Tensor, weights: Tensor, mask: Tensor) -> Tensor:
    """Return scores [B, T, C] for `keys` [B, T, A], `queries` [B, A, C] and `weights` [A]. Padding scores 0."""
    if keys.device.type == "cpu" and keys.dtype == torch.float32:
        return _FusedPairScores.apply(keys, queries, weights, mask)
    return compute_pair_scores_unfused(keys, queries, weights, mask)


def compute_pair_scores_unfused(keys: Tensor, queries: Tensor, weights: Tensor, mask: Tensor) -> Tensor:
    keys = keys.clamp(-CLAMP_LIMIT, CLAMP_LIMIT)
    queries = queries.clamp(-CLAMP_LIMIT, CLAMP_LIMIT)
    return (weights @ (keys.unsqueeze(-1) + queries.unsqueeze(1)).tanh_()) * mask.unsqueeze(-1)


def _prepare_kernel_inputs(
    keys: Array, queries: Array, weights: Array, mask: Array
) -> tuple[Array, Array, Array, Array]:
    return exponentiate_doubled(keys), exponentiate_doubled(queries), weights, np.ascontiguousarray(mask)


def exponentiate_doubled(values: Array) -> Array:
    """Return e^2x for each x of `values`."""
    doubled = np.add(values, values, order="C")
    apply_exp(doubled.reshape(-1))
    return doubled


class _FusedPairScores(torch.autograd.Function):
    """The autograd wrapper of the fused CPU kernels."""

    @staticmethod
    def forward(ctx: Any, *inputs: Tensor) -> Tensor:
        ctx.arrays = _prepare_kernel_inputs(*(tensor.detach().numpy() for tensor in inputs))
        return torch.from_numpy(_compute_scores(*ctx.arrays))

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        keys, queries, weights, mask = ctx.arrays
        input_gradients = _compute_gradients(keys, queries, weights, mask, gradients[0].contiguous().numpy())
        return *map(torch.from_numpy, input_gradients), None


@kernel
def _compute_scores(keys: Array, queries: Array, weights: Array, mask: Array) -> Array:
    scores = np.zeros((keys.shape[0], keys.shape[1], queries.shape[2]), np.float32)
    one = np.float32(1)
    for b in range(keys.shape[0]):
        for t in range(keys.shape[1]):
            row = scores[b, t]
            for a in range(len(weights) if mask[b, t] else 0):
                key = keys[b, t, a]
                weight = weights[a]
                query = queries[b, a]
                for c in range(len(row)):
                    row[c] += weight - (weight + weight) / (one + key * query[c])
    return scores


@kernel
def _compute_gradients(
    keys: Array, queries: Array, weights: Array, mask: Array, gradient: Array
) -> tuple[Array, Array, Array]:
    key_gradients, query_gradients = np.zeros(keys.shape, np.float32), np.zeros(queries.shape, np.float32)
    weight_gradients = np.zeros(len(weights), np.float32)
    one = np.float32(1)
    two = np.float32(2)
    for b in range(keys.shape[0]):
        for t in range(keys.shape[1]):
            row = gradient[b, t]
            for a in range(len(weights) if mask[b, t] else 0):
                key = keys[b, t, a]
                weight = weights[a]
                query = queries[b, a]
                query_gradient = query_gradients[b, a]
                key_gradient = weight_gradient = np.float32(0)
                for c in range(len(row)):
                    tanh = one - two / (one + key * query[c])
                    input_gradient = row[c] * weight * (one - tanh * tanh)
                    query_gradient[c] += input_gradient
                    key_gradient += input_gradient
                    weight_gradient += row[c] * tanh
                key_gradients[b, t, a] = key_gradient
                weight_gradients[a] += weight_gradient
    return key_gradients, query_gradients, weight_gradients
