"""Runs a function as a CUDA graph, which replaces its many small kernel launches with one."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from threading import Lock

import torch
from torch import Tensor

from .inputs import Tensorlike

MAX_GRAPHS = 64
_GRAPH_LOCK = Lock()  # a graph has one set of buffers, and only one capture can run at a time
_Layout = tuple[tuple[tuple[int, ...], torch.dtype], ...]


class GraphedFunction:
    """Wraps a function whose inputs and outputs have one row per request, and which never mixes rows.

    A graph has fixed shapes, so one is captured for each input layout, with the row count rounded up to a power of two.
    """

    def __init__(self, function: Callable[..., Sequence[Tensor]]) -> None:
        # The graphs can share a memory pool, because each graph's outputs are copied before the next graph runs.
        memory_pool = torch.cuda.graph_pool_handle()
        self._get_graph = lru_cache(MAX_GRAPHS)(lambda layout: _CapturedGraph(function, layout, memory_pool))

    def __call__(self, *values: Tensorlike) -> list[Tensor]:
        """Run the function on host arrays or GPU tensors, and return without synchronising with the GPU."""
        inputs = [tensor if isinstance(tensor, Tensor) else torch.from_numpy(tensor).pin_memory() for tensor in values]
        row_count = len(inputs[0])
        padded_row_count = 1 << (row_count - 1).bit_length()
        with _GRAPH_LOCK:
            graph = self._get_graph(tuple(((padded_row_count, *tensor.shape[1:]), tensor.dtype) for tensor in inputs))
            for buffer, tensor in zip(graph.inputs, inputs, strict=True):
                buffer[:row_count].copy_(tensor, non_blocking=True)
            graph.cuda_graph.replay()
            return [tensor[:row_count].clone() for tensor in graph.outputs]


class _CapturedGraph:
    """A CUDA graph for one input layout, with its static input and output buffers."""

    def __init__(self, function: Callable[..., Sequence[Tensor]], layout: _Layout, memory_pool: Tensorlike) -> None:
        self.inputs = [torch.zeros(shape, dtype=dtype, device="cuda") for shape, dtype in layout]
        function(*self.inputs)  # libraries initialise on the first run, which cannot be captured
        self.cuda_graph = torch.cuda.CUDAGraph()
        # PyTorch caches one cuBLAS workspace per stream, and may free it when any graph of that stream is destroyed.
        # Without a cached one, the capture allocates its workspace in `memory_pool`, which this graph keeps alive.
        _clear_cublas_workspaces()
        try:
            # Another thread may be loading the next model concurrently.
            with torch.cuda.graph(self.cuda_graph, memory_pool, capture_error_mode="thread_local"):
                self.outputs = function(*self.inputs)
        finally:
            _clear_cublas_workspaces()


def _clear_cublas_workspaces() -> None:
    torch._C._cuda_clearCublasWorkspaces()  # as PyTorch's own CUDA graph trees do around a capture
