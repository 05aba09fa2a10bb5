"""Resolves the references of a request's rules to the attributes of its first anchor."""

from collections.abc import Sequence
from dataclasses import replace

from ..core.ragged import to_id_array
from ..query import Query
from ..store.base import FeatureStore


def bind_anchors(store: FeatureStore, queries: Sequence[Query]) -> Sequence[Query]:
    """Return `queries`, with copies of those whose options refer to the anchor."""
    indices = [index for index, query in enumerate(queries) if query.options and refers_to_anchor(query)]
    if not indices:
        return queries
    entries = iter(store.entries(to_id_array(queries[index].anchors[0] for index in indices if queries[index].anchors)))
    bound_queries = list(queries)
    for index in indices:
        fields = next(entries).fields if queries[index].anchors else {}
        options = {
            option: option.bind_anchor(value, fields) if option.bind_anchor else value
            for option, value in queries[index].options.items()
        }
        bound_queries[index] = replace(queries[index], options=options)
    return bound_queries


def refers_to_anchor(query: Query) -> bool:
    return any(option.bind_anchor and value.anchor_names for option, value in query.options.items())
