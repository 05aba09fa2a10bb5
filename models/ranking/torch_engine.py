"""DMR inference in PyTorch, for a GPU."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ..config import MAX_BEHAVIOURS
from ..core.jit import Array
from .cuda_graphs import GraphedFunction
from .dmr import DMR, compute_logits, compute_output_vectors, encode_user
from .inputs import Behaviours, Candidates, UserEncoding

CHUNK_CANDIDATES = 64_000  # scored while the host copies the next chunk
# PyTorch's thread count in serving. With a GPU, the threads only copy a batch to pinned memory, which takes one thread
# longer than the GPU takes to score it.
TORCH_THREAD_COUNTS = {"cpu": 1, "cuda": 4}


class TorchEngine:
    """Runs DMR in half precision on the model's device, and takes and returns host arrays.

    The embedding tables and user encodings stay on the device, so the host sends only indices and features. It waits
    only for matches and scores, and releases the GIL meanwhile, so that other threads prepare their batches.
    """

    padding_multiple = MAX_BEHAVIOURS  # limits the number of shapes, and therefore of CUDA graphs

    @torch.inference_mode()
    def __init__(self, model: DMR, pool_items: Array, pool_categories: Array) -> None:
        """The match pool is given as embedding table indices."""
        device, field_count = model.mean.device, len(UserEncoding._fields)
        pool_inputs = (torch.from_numpy(inputs).to(device) for inputs in (pool_items, pool_categories))
        self._pool_vectors = compute_output_vectors(model, *pool_inputs).half()

        def compute_float_logits(*inputs: Tensor) -> list[Tensor]:
            user, candidates = UserEncoding(*inputs[:field_count]), Candidates(*inputs[field_count:])
            return [compute_logits(model, user, candidates).float()]

        self._encode_user = _bind_to_device(lambda *inputs: encode_user(model, Behaviours(*inputs)), device)
        self._compute_logits = _bind_to_device(compute_float_logits, device)

    @torch.inference_mode()
    def encode_user(self, behaviours: Behaviours) -> UserEncoding:
        return UserEncoding(*self._encode_user(*behaviours))

    def get_attention(self, user: UserEncoding) -> Array:
        return user.attention.cpu().numpy()

    @torch.inference_mode()
    def find_nearest(self, user: UserEncoding, active_rows: Array, depth: int, pool_share: float) -> Array:
        """Search the whole pool, ignoring `pool_share`."""
        return (user.vector.half() @ self._pool_vectors.T).topk(depth).indices.cpu().numpy()[active_rows]

    @torch.inference_mode()
    def score_candidates(self, user: UserEncoding, candidates: Candidates, lengths: Array | None = None) -> Array:
        """Return logits [B, C], also for the padding beyond `lengths`."""
        request_count, width = candidates.items.shape
        chunk_size = 1 << (max(CHUNK_CANDIDATES // width, 1).bit_length() - 1)
        chunks: list[Tensor] = []
        for start in range(0, request_count, chunk_size):
            chunks += self._compute_logits(*(array[start : start + chunk_size] for array in (*user, *candidates)))
        return torch.cat(chunks).cpu().numpy()


def _bind_to_device(function: Callable[..., Sequence[Tensor]], device: torch.device) -> Callable[..., Sequence[Tensor]]:
    """Return `function` in half precision, accepting host arrays too. On a GPU, it runs as a CUDA graph."""

    def run_in_half_precision(*inputs: Tensor) -> Sequence[Tensor]:
        with torch.autocast(device.type, torch.float16, cache_enabled=False):
            return function(*inputs)

    if device.type == "cuda":
        return GraphedFunction(run_in_half_precision)
    return lambda *inputs: run_in_half_precision(*map(torch.as_tensor, inputs))
