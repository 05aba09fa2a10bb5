"""Trains DMR's ranking network on the pipeline's candidate lists, with early stopping on later lists."""

import copy
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ..ranking.dmr import DMR
from ..ranking.layers import MASKED_SCORE
from .gradients import densify_gradients_before_step
from .retrieval import drop_ids
from .samples import SampleBuffer
from .schedule import choose_batch_size, compute_learning_rate_factor

MAX_EPOCHS, EARLY_STOPPING_PATIENCE = 8, 4
MIN_STEPS, MAX_STEPS = 600, 3500  # a small log gets more epochs
LEARNING_RATE = 8e-3
# The embeddings are pre-trained, and would overfit at the head's learning rate. They and the auxiliary loss therefore
# get small, periodic updates, which also halves the training time.
EMBEDDING_RATE_FACTOR, EMBEDDING_UPDATE_PERIOD_STEPS = 0.01, 6
# With a small epsilon, Adam would update a rare feature value, such as one city, as fast as a common one, and overfit.
TERM_ADAM_EPSILON = 0.03
ID_DROPOUT = 0.05
WEIGHT_DECAY = 0.01
LISTS_PER_STEP = 12  # the step count is the list count over this, between MIN_STEPS and MAX_STEPS
VALIDATION_COUNT = 8
SCALING_SAMPLE_SIZE = 2000  # lists from which the dense features' mean and standard deviation are estimated


def compute_ranking_loss(scores: Tensor, weights: Tensor, clicked: Tensor, is_impression_log: bool) -> Tensor:
    """Return sigmoid cross-entropy for logged impressions, or else softmax cross-entropy over recalled candidates."""
    if is_impression_log:
        total_loss = functional.binary_cross_entropy_with_logits(scores, clicked.float(), weights, reduction="sum")
    else:
        target_probabilities = clicked / clicked.sum(dim=1, keepdim=True).clamp_min(1)  # an order has several positives
        total_loss = -((scores + weights.log().clamp_min(MASKED_SCORE)).log_softmax(dim=1) * target_probabilities).sum()
    return total_loss / len(scores)


def train_ranker(
    model: DMR,
    training: SampleBuffer,
    validation: SampleBuffer,
    is_impression_log: bool,
    compute_auxiliary_loss: Callable[[], Tensor] | None,
    random: np.random.Generator,
    report_progress: Callable[[float], None],
) -> float:
    """Train `model`, restore the weights with the lowest validation loss, and return that loss.

    `compute_auxiliary_loss` must return a loss that is already weighted.
    """
    device = model.mean.device
    _, candidates, weights, clicked = training.get_batch(
        random.permutation(training.size)[:SCALING_SAMPLE_SIZE], device
    )
    model.fit_feature_scaling(candidates.dense[weights > 0])
    if is_impression_log:
        model.init_output_bias(clicked[weights > 0].float().mean())
    batch_length = choose_batch_size(training.size, batch_count=200, min_size=16, max_size=128)
    step_count = int(
        np.clip(min(MAX_EPOCHS * training.size // batch_length, training.size // LISTS_PER_STEP), MIN_STEPS, MAX_STEPS)
    )
    term_embeddings = model.head_terms.weight
    embedding_parameters = model.get_match_parameters()
    parameter_groups = [
        {"params": [parameter for parameter in model.get_ranking_parameters() if parameter is not term_embeddings]},
        {"params": embedding_parameters},
        {"params": [term_embeddings], "eps": TERM_ADAM_EPSILON},
    ]
    optimiser = torch.optim.AdamW(parameter_groups, weight_decay=WEIGHT_DECAY, fused=True)
    densify_gradients_before_step(optimiser)

    @torch.no_grad()
    def compute_validation_loss() -> float:
        model.eval()
        total_loss = 0.0
        for rows in validation.iter_batch_indices(64, np.random.default_rng(0)):
            behaviours, candidates, weights, clicked = validation.get_batch(rows, device)
            scores = model(behaviours, candidates)
            total_loss += float(compute_ranking_loss(scores, weights, clicked, is_impression_log)) * len(rows)
        return total_loss / validation.size

    best_loss = np.inf
    best_weights = model.state_dict()
    non_improving_count = 0
    batches = (rows for _ in range(step_count) for rows in training.iter_batch_indices(batch_length, random))
    for step, rows in zip(range(1, step_count + 1), batches, strict=False):
        learning_rate = LEARNING_RATE * compute_learning_rate_factor(step - 1, step_count, flat_share=0.2)
        for group, factor in zip(optimiser.param_groups, (1, EMBEDDING_RATE_FACTOR, 1), strict=True):
            group["lr"] = learning_rate * factor
        model.train()
        is_joint_step = step % EMBEDDING_UPDATE_PERIOD_STEPS == 0
        for parameter in embedding_parameters:
            parameter.requires_grad_(is_joint_step)
        behaviours, candidates, weights, clicked = training.get_batch(rows, device)
        behaviours = behaviours._replace(items=drop_ids(behaviours.items, ID_DROPOUT))
        candidates = candidates._replace(items=drop_ids(candidates.items, ID_DROPOUT))
        loss = compute_ranking_loss(model(behaviours, candidates), weights, clicked, is_impression_log)
        optimiser.zero_grad()
        (loss + compute_auxiliary_loss() if compute_auxiliary_loss and is_joint_step else loss).backward()
        optimiser.step()
        report_progress(1 / step_count)
        if step % (step_count // VALIDATION_COUNT) == 0:
            validation_loss = compute_validation_loss()
            non_improving_count = 0 if validation_loss < best_loss else non_improving_count + 1
            if not non_improving_count:
                best_loss = validation_loss
                best_weights = copy.deepcopy(model.state_dict())
            elif non_improving_count == EARLY_STOPPING_PATIENCE:
                break
    model.requires_grad_().load_state_dict(best_weights)
    model.eval()
    return float(best_loss)
