"""Deep Match to Rank (Lyu et al., AAAI 2020).

Shapes: B requests, T behaviours (newest first), C candidates, D embedding width. Index 0 of every table means unknown
or padding. No layer mixes requests or candidates, so a score never depends on its batch.
`cpu_engine.py` evaluates the same formulas for serving on a CPU.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from .config import DMRConfig
from .fused_attention import compute_pair_scores
from .inputs import Behaviours, Candidates, UserEncoding
from .layers import (
    SumEmbedding,
    apply_dropout,
    apply_tanh,
    compute_dot_product,
    compute_masked_softmax,
    normalise_vectors,
)

CONSTANT_FEATURE_STD = 1e-4
MIN_FEATURE_STD = 0.25  # prevents huge scaled values of a feature that was rarely non-zero in the sample


class DMR(nn.Module):
    """The model's weights. The attribute names are the `state_dict` keys in model files."""

    mean: Tensor
    scale: Tensor
    channel_weights: Tensor  # recall fusion weights; the model is trained on the lists that they produce

    def __init__(self, config: DMRConfig) -> None:
        super().__init__()
        self.config = config
        width = config.width
        attention_width = config.attention_width
        first_hidden, second_hidden = config.hidden
        self.item = nn.Embedding(config.items + 1, width, padding_idx=0, sparse=True)
        self.output = nn.Embedding(config.items + 1, width, padding_idx=0, sparse=True)
        self.category = nn.Embedding(config.terms + 1, width, padding_idx=0)
        nn.init.normal_(self.item.weight[1:], std=0.05)
        nn.init.zeros_(self.output.weight)
        nn.init.zeros_(self.category.weight)

        self.match_traits = SumEmbedding(sum(config.trait_sizes), config.trait_width)
        self.match_position = nn.Linear(config.trait_width, 2 * attention_width)
        self.match_item = nn.Linear(width, 2 * attention_width, bias=False)
        self.match_score = nn.Linear(2 * attention_width, 1, bias=False)
        self.match_dense = nn.Linear(width, width)
        nn.init.zeros_(self.match_dense.weight)
        nn.init.zeros_(self.match_dense.bias)

        self.pair_traits = SumEmbedding(sum(config.trait_sizes), config.trait_width)
        self.pair_position = nn.Linear(config.trait_width, attention_width)
        self.pair_item = nn.Linear(width, attention_width, bias=False)
        self.pair_target = nn.Linear(width, attention_width, bias=False)
        self.pair_score = nn.Parameter(torch.randn(attention_width) * 0.1)
        for traits in (self.match_traits, self.pair_traits):
            nn.init.normal_(traits.weight, std=0.1)

        # The head's first layer, split by input so that the request's part is computed once.
        self.head_terms = nn.Embedding(config.terms + 1, first_hidden, padding_idx=0)
        nn.init.zeros_(self.head_terms.weight)
        self.head_target = nn.Linear(width, first_hidden, bias=False)
        self.head_history = nn.Linear(width, first_hidden, bias=False)
        self.head_relevance = nn.Linear(4, first_hidden, bias=False)
        self.head_numbers = nn.Linear(config.dense_width, first_hidden)
        self.head = nn.Sequential(
            nn.PReLU(first_hidden),
            nn.Linear(first_hidden, second_hidden),
            nn.PReLU(second_hidden),
            nn.Linear(second_hidden, 1),
        )
        # The pre-ranking network selects the candidates that get the remaining features and the full model.
        if config.first_pass_features:
            input_count, hidden = len(config.first_pass_features), config.first_pass_hidden
            self.first_pass = nn.Sequential(nn.Linear(input_count, hidden), nn.PReLU(hidden), nn.Linear(hidden, 1))

        self.register_buffer("channel_weights", torch.tensor(list(config.channels.values())))
        self.register_buffer("mean", torch.zeros(config.dense_width))
        self.register_buffer("scale", torch.ones(config.dense_width))

    def forward(self, behaviours: Behaviours, candidates: Candidates) -> Tensor:
        """Return logits [B, C]."""
        return compute_logits(self, encode_user(self, behaviours), candidates)

    def fit_feature_scaling(self, dense: Tensor) -> None:
        """Set the dense features' mean and scale from the sample `dense` [N, F]. A constant feature gets scale 0."""
        std = dense.std(dim=0)
        self.mean.copy_(dense.mean(dim=0))
        self.scale.copy_(torch.where(std > CONSTANT_FEATURE_STD, 1 / std.clamp_min(MIN_FEATURE_STD), 0))

    def init_output_bias(self, click_rate: Tensor) -> None:
        """Set the output bias to the logit of `click_rate`, which would otherwise take many steps to learn."""
        self.head[-1].get_parameter("bias").data.fill_(float(click_rate.logit(eps=1e-4)))

    def get_match_parameters(self) -> list[Tensor]:
        """Return the parameters that the auxiliary loss trains."""
        tables = (self.item, self.output, self.category)
        network = (self.match_traits, self.match_position, self.match_item, self.match_score, self.match_dense)
        return [parameter for layer in (*tables, *network) for parameter in layer.parameters()]

    def get_ranking_parameters(self) -> list[Tensor]:
        """Return the parameters that the auxiliary loss does not train."""
        match_parameters = set(self.get_match_parameters())
        return [parameter for parameter in self.parameters() if parameter not in match_parameters]


class UserToItemOutput(NamedTuple):
    """The output of the user-to-item network."""

    vector: Tensor  # [B, D], u
    attention: Tensor  # [B, T]
    history: Tensor  # [B, T, D], embedded


def compute_output_vectors(model: DMR, items: Tensor, categories: Tensor) -> Tensor:
    """Return the output embeddings V′, which are learnt as a residual on the input embeddings."""
    return _add_output_residual(model, embed_items(model, items, categories), items)


def embed_items(model: DMR, items: Tensor, categories: Tensor) -> Tensor:
    return model.item(items) + model.category(categories)


def _add_output_residual(model: DMR, embedded: Tensor, items: Tensor) -> Tensor:
    return normalise_vectors(embedded + model.config.output_scale * model.output(items))


def compute_user_vector(model: DMR, behaviours: Behaviours) -> UserToItemOutput:
    """Run the user-to-item network."""
    history = normalise_vectors(embed_items(model, behaviours.items, behaviours.categories))  # [B, T, D]
    dropout_history = history
    if model.training:
        dropout_history = apply_dropout(history, model.config.dropout)
    positions = model.match_position(model.match_traits(behaviours.traits))
    scores = model.match_score(apply_tanh(positions + model.match_item(dropout_history)))[..., 0]  # [B, T]
    weights = compute_masked_softmax(scores, behaviours.present) * behaviours.present
    pooled = (weights[..., None] * dropout_history).sum(1)
    return UserToItemOutput(normalise_vectors(pooled + model.match_dense(pooled)), weights, history)


def encode_user(model: DMR, behaviours: Behaviours) -> UserEncoding:
    """Compute everything that depends on the request but not on its candidates."""
    vector, weights, history = compute_user_vector(model, behaviours)
    keys = model.pair_position(model.pair_traits(behaviours.traits)) + model.pair_item(history)
    head = model.head_terms(behaviours.context).sum(1)
    return UserEncoding(vector, weights, history * behaviours.present[..., None], keys, behaviours.present, head)


def compute_logits(model: DMR, user: UserEncoding, candidates: Candidates) -> Tensor:
    """Return the candidates' logits [B, C]."""
    config = model.config
    is_known = candidates.items > 0
    embedded = embed_items(model, candidates.items, candidates.categories)  # [B, C, D]
    target = normalise_vectors(embedded)
    match_score = pair_sum = history_similarity = is_known * 0.0
    hidden = model.head_target(target) + user.head[:, None]  # [B, C, H]
    if config.item_features:
        hidden += model.head_terms(candidates.terms).sum(2)
    if "user-to-item" not in config.without:
        match_score = (_add_output_residual(model, embedded, candidates.items) @ user.vector[..., None])[..., 0]  # r
    if "item-to-item" not in config.without:
        # Candidates are on the last axis, so that the kernel's inner loop is vectorised.
        queries = model.pair_target(target).mT  # [B, A, C]
        scores = compute_pair_scores(user.keys, queries, model.pair_score, user.present)  # [B, T, C]
        pair_sum = scores.sum(1)  # r̂
        pooled = compute_masked_softmax(scores, user.present[..., None]).mT @ user.history  # û, [B, C, D]
        history_similarity = compute_dot_product(pooled, target)
        hidden += model.head_history(pooled)
    relevance = [
        score * scale
        for score, scale in zip((match_score, pair_sum, history_similarity), config.relevance_scales, strict=True)
    ]
    hidden += model.head_relevance(torch.stack([column.to(hidden.dtype) for column in (*relevance, is_known)], dim=-1))
    hidden += model.head_numbers((candidates.dense - model.mean) * model.scale)
    return model.head(hidden.reshape(-1, hidden.shape[-1])).reshape(is_known.shape)
