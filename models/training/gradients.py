"""Lets dense optimisers train embedding tables that have sparse gradients."""

import torch
from torch import Tensor


def densify_gradients_before_step(optimiser: torch.optim.Optimizer) -> None:
    """Make each step of `optimiser` first copy every sparse gradient into a reused dense buffer.

    A table with dense gradients would allocate and clear a new one for each of its lookups.
    """
    buffers: dict[Tensor, Tensor] = {}

    def densify_gradients(*_: object) -> None:
        for group in optimiser.param_groups:
            for parameter in group["params"]:
                if parameter.grad is not None and parameter.grad.is_sparse:
                    if parameter not in buffers:
                        buffers[parameter] = torch.empty_like(parameter)
                    parameter.grad = buffers[parameter].zero_().add_(parameter.grad)

    optimiser.register_step_pre_hook(densify_gradients)
