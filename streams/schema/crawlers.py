"""Recognises crawlers by their user agent."""

from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from ...models.core.text_cache import cache_short_texts
from ...models.core.type_names import normalise_name

USER_AGENT_NAMES = ("useragent", "httpuseragent", "clientuseragent", "useragentstring", "ua")
MAX_USER_AGENT_LENGTH = 400
_APP_LIBRARIES = ("okhttp", "axios")  # listed as crawlers, but mobile apps send their shoppers' requests with them


def is_crawler(user_agent: Any) -> bool:
    return isinstance(user_agent, str) and _match_crawler(user_agent[:MAX_USER_AGENT_LENGTH])


@lru_cache(1 << 14)
def _match_crawler(user_agent: str) -> bool:
    import crawleruseragents  # parses its list on import

    return crawleruseragents.is_crawler(user_agent) and not any(library in user_agent for library in _APP_LIBRARIES)


def has_crawler_context(context: Mapping[str, Any]) -> bool:
    return _may_name_user_agent("".join(context)) and any(
        normalise_name(name) in USER_AGENT_NAMES and is_crawler(value) for name, value in context.items()
    )


@cache_short_texts(256)
def _may_name_user_agent(joined_names: str) -> bool:
    return any(name in normalise_name(joined_names) for name in USER_AGENT_NAMES)
