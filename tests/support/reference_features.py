"""Naive reference implementations of every dense feature."""

from math import exp, log

from swingstream.models.core.clock import MINUTE_MS

SPAN_MINUTES = (5, 30, 120, 480, 1440, 10080)
DEFAULT_WEIGHTS = {"swing": 1, "coclick": 1, "match": 1, "trending": 0.6, "category": 0.4, "seen": 1.5}
DEFAULT_WEIGHTS |= {"orders": 1, "content": 0.7}


def compute_reference_interests(behaviours):
    """Convert (item, time, in_session), newest first, to (item, weight, steps back) by descending weight."""
    times = sorted({time for _, time, _ in behaviours}, reverse=True)
    weights, steps = {}, {}
    for item, time, in_session in behaviours:
        weights[item] = weights.get(item, 0) + 0.75 ** times.index(time) * (1 if in_session else 0.4)
        steps.setdefault(item, 1 + times.index(time))
    return [(item, weights[item], steps[item]) for item in sorted(weights, key=lambda item: -weights[item])]


def estimate_users_since(times, since):
    """Count the `times` after `since`: exact at the sketch's ranks and the oldest user, and linear between them."""
    times = sorted(times, reverse=True)
    if not times or times[0] <= since or times[-1] > since:
        return sum(time > since for time in times)
    sketch_ranks = [rank for rank in (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64) if rank < len(times)] + [len(times)]
    newer_rank = max(rank for rank in sketch_ranks if times[rank - 1] > since)
    older_rank = min(rank for rank in sketch_ranks if rank > newer_rank)
    return newer_rank + (older_rank - newer_rank - 1) * (times[newer_rank - 1] - since) / (
        times[newer_rank - 1] - times[older_rank - 1]
    )


def compute_normaliser(neighbours):
    return sum(score for _, score, _ in neighbours) + 3 * neighbours[-1][1] if neighbours else 0


def compute_trigger_features(item, interests, lists):
    hits = [
        (weight, score, score / compute_normaliser(lists[trigger]), support, steps == 1)
        for trigger, weight, steps in interests[:20]
        for other, score, support in lists[trigger]
        if other == item
    ]
    return {
        "share": 1000 * sum(weight * share for weight, _, share, _, _ in hits),
        "raw": 10 * sum(weight * score for weight, score, _, _, _ in hits),
        "support": 10 * sum(weight * support for weight, _, _, support, _ in hits),
        "triggers": 10 * len(hits),
        "last_share": 1000 * sum(share for _, _, share, _, last_items in hits if last_items),
        "last_support": 10 * sum(support for _, _, _, support, last_items in hits if last_items),
        "strongest": 1000 * max((weight * share for weight, _, share, _, _ in hits), default=0),
    }


def compute_content_cosine(item, other_item, titles):
    """Return the TF-IDF cosine of two items. `titles` maps each item to its terms' weights."""

    def compute_dot_product(terms, left, right):
        idf = {term: log((1 + len(titles)) / sum(term in title for title in titles.values())) for term in terms}
        return sum(titles[left][term] * titles[right][term] * idf[term] ** 2 for term in terms)

    norms = compute_dot_product(titles[item], item, item) * compute_dot_product(
        titles[other_item], other_item, other_item
    )
    return compute_dot_product(titles[item].keys() & titles[other_item].keys(), item, other_item) / norms**0.5


def compute_reference_features(item, now, behaviours, ranks, lists, user_times, categories, titles, buyers):
    """Return the features of `item` by name.

    `ranks` is indexed by shortlisted item and channel, and `lists` by list name and item. `user_times`, `categories`,
    `titles` and `buyers` are indexed by item.
    """
    interests = compute_reference_interests(behaviours)
    weights = {interest: weight for interest, weight, _ in interests}
    steps = {interest: step_count for interest, _, step_count in interests}
    swing, coclick, times = lists["swing"][item], lists["coclick"][item], user_times[item]
    features = {"position": 0, "task_anchors": 0, "task_similar": 0, "task_together": 0, "buyers": buyers[item]}

    cosines = {interest: 100 * compute_content_cosine(item, interest, titles) for interest in weights}
    last_items = [interest for interest in weights if steps[interest] == 1]
    features["content_recent"] = sum(
        cosines[interest] * weights[interest] / sum(weights.values()) for interest in weights
    )
    features["content_taste"] = sum(cosines[interest] / len(weights) for interest in weights)
    features["content_last"] = sum(cosines[interest] / len(last_items) for interest in last_items)
    features["content_closest"] = max(list(cosines.values())[:6], default=0)

    for name in lists:
        features |= {
            f"{name}_{key}": value for key, value in compute_trigger_features(item, interests, lists[name]).items()
        }
    features["coclick_second_hop"] = 10 * sum(
        compute_trigger_features(other, interests, lists["coclick"])["share"] * score / compute_normaliser(coclick)
        for other, score, _ in coclick[:32]
        if 0 < ranks.get(other, {}).get("coclick", 0) <= 64
    )

    channel_ranks = {channel: ranks[item][channel] for channel in DEFAULT_WEIGHTS}
    features |= {f"{channel}_rank": 1000 / rank if rank else 0 for channel, rank in channel_ranks.items()}
    features["recall_score"] = sum(
        1000 * DEFAULT_WEIGHTS[channel] / (10 + rank) for channel, rank in channel_ranks.items() if rank
    )

    hits = [
        (rank, other, 1000 * score / compute_normaliser(swing))
        for rank, (other, score, _) in enumerate(swing, 1)
        if other in weights
    ]
    features["swing_matches"] = len(hits)
    features["swing_first_match"] = 1000 / hits[0][0] if hits else 0
    features |= {f"swing_top_{top}": sum(rank <= top for rank, _, _ in hits) for top in (10, 50)}
    features["swing_match_share"] = sum(share * weights[other] for _, other, share in hits)
    features["swing_taste"] = sum(share / len(interests) for _, _, share in hits)
    hits = [(other, 1000 * score, 1000 * support) for other, score, support in coclick if other in weights]
    total = compute_normaliser(coclick)
    features["coclick_match_share"] = sum(score * weights[other] / total for other, score, _ in hits)
    features["coclick_taste"] = sum(score / total / len(interests) for _, score, _ in hits)
    features["coclick_to_last"] = sum(score / total for other, score, _ in hits if steps[other] == 1)
    features["coclick_follow_last"] = sum(support / total for other, _, support in hits if steps[other] == 1)

    features |= {f"users_{span}m": estimate_users_since(times, now - span * MINUTE_MS) for span in SPAN_MINUTES}
    features["users"] = len(times)
    features["item_age"] = (now - min(times, default=now)) / MINUTE_MS
    features["item_idle"] = (now - max(times, default=now)) / MINUTE_MS
    features["coclick_total"] = total
    features["coclick_follow_total"] = sum(support for _, _, support in coclick)

    same_category_items = [
        interest for interest in weights if categories.get(item) and categories.get(interest) == categories[item]
    ]
    features["seen_weight"] = 100 * weights.get(item, 0)
    features["seen_recency"] = 100 / steps[item] if item in steps else 0
    features["category_weight"] = 100 * sum(weights[interest] for interest in same_category_items)
    features["category_items"] = len(same_category_items)
    features["category_of_last"] = sum(steps[interest] == 1 for interest in same_category_items)

    trigger_times = user_times[interests[0][0]] if interests else []
    last_visit = max((time for _, time, in_session in behaviours if not in_session), default=0)
    session_features = {
        "users_with_trigger": estimate_users_since(times, min(trigger_times, default=now)),
        "users_before_last_visit": len(times) - estimate_users_since(times, last_visit),
        "behaviours": len(behaviours),
        "session_behaviours": sum(in_session for _, _, in_session in behaviours),
        "distinct_items": len(interests),
        "visitor_idle": (now - behaviours[0][1]) // MINUTE_MS if behaviours else 0,
        "trigger_users": len(trigger_times),
        "usual_users": exp(sum(log(1 + len(user_times[interest])) / len(weights) for interest in weights)),
    }
    return features | (session_features if interests else dict.fromkeys(session_features, 0))
