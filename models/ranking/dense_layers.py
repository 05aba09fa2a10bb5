"""Fully connected layers for kernels, which keep a layer's outputs in SIMD registers."""

from typing import NamedTuple

import numpy as np
from torch import Tensor, nn

from ..core.jit import Array, kernel
from ..core.simd import apply_prelu, load_vector, sum_lanes


class DenseLayer(NamedTuple):
    """A weight matrix without its zero rows. Row k of `weights` multiplies the input at `input_columns[k]`."""

    weights: Array  # vector records, an even number
    input_columns: Array


class OutputLayers(NamedTuple):
    """A linear layer, a PReLU and a linear layer with one output."""

    hidden: DenseLayer
    vectors: Array  # vector records: the hidden layer's bias, the PReLU's slopes and the output weights
    output_bias: float


def to_vector_records(*matrices: Tensor) -> Array:
    """Return one record for each row of `matrices`, with the row in the field `lanes`. A vector is one row."""
    rows = np.vstack([matrix.numpy(force=True) for matrix in matrices])
    return np.ascontiguousarray(rows, np.float32).view([("lanes", np.float32, rows.shape[1])])[:, 0].copy()


def to_dense_layer(weight: Tensor) -> DenseLayer:
    """Convert `weight`, which is [output, input]."""
    input_columns = np.flatnonzero(weight.numpy(force=True).any(axis=0))
    weights = to_vector_records(weight.T)[input_columns]
    padding = len(weights) % 2
    return DenseLayer(
        np.append(weights, np.zeros(padding, weights.dtype)),
        np.append(input_columns, input_columns[:padding]).astype(np.uint32),
    )


def to_output_layers(layers: nn.Module) -> OutputLayers:
    weight, bias, slopes, output_weight, output_bias = layers.parameters()
    return OutputLayers(to_dense_layer(weight), to_vector_records(bias, slopes, output_weight), output_bias.item())


@kernel
def compute_outputs(layers: OutputLayers, inputs: Array, out: Array) -> None:
    """Write the output for each row of `inputs` to `out`."""
    (weights, input_columns), vectors, output_bias = layers
    for row_index in range(len(inputs)):
        # Two partial sums hide the latency of the additions.
        even_sum, odd_sum = load_vector(vectors[0]["lanes"]), load_vector(vectors[0]["lanes"]) * 0
        for pair_index in range(len(weights) // 2):
            even_index, odd_index = np.uint64(2 * pair_index), np.uint64(2 * pair_index + 1)
            even_sum += inputs[row_index, input_columns[even_index]] * load_vector(weights[even_index]["lanes"])
            odd_sum += inputs[row_index, input_columns[odd_index]] * load_vector(weights[odd_index]["lanes"])
        activations = apply_prelu(even_sum + odd_sum, load_vector(vectors[1]["lanes"]))
        out[row_index] = sum_lanes(activations * load_vector(vectors[2]["lanes"])) + output_bias
