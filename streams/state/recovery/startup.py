"""The checks that a command runs before it uses the state."""

import json
import logging

import redis

from ....models.errors import UserError
from ..client.redis_state import RedisState
from ..client.state_config import STATE_FORMAT, build_mismatch_error
from .format_1 import get_unsharded_key
from .upgrade import upgrade_state

log = logging.getLogger(__name__)


def open_state(state: RedisState) -> None:
    """Raise UserError if this Redis is misconfigured or has another state config. Migrate an older format."""
    try:
        servers = [primary.info() for primary in state.connection.list_primaries()]
    except redis.AuthenticationError as error:
        raise UserError(f"Redis refused the user or password in --redis: {error}") from None
    if any(server.get("maxmemory") and server.get("maxmemory_policy", "").startswith("allkeys") for server in servers):
        raise UserError("Redis would evict keys when full, and silently lose state: set maxmemory-policy noeviction")
    if servers[0].get("cluster_enabled") and not state.connection.is_cluster:
        raise UserError("this Redis is a node of a Cluster: set --redis to redis+cluster://HOST:PORT")
    if len(servers) > state.shards.count:
        log.warning("only %s of the %s primaries hold any state: see --shards", state.shards.count, len(servers))

    # The key is outside the shards, so that a command with other --shards and an older release both find it.
    key = get_unsharded_key(state, "shape")
    if state.run_command("GET", key) is None:
        state.run_command("SETNX", key, state.state_config_json)
    stored_config = json.loads(state.run_command("GET", key) or state.state_config_json)
    if (
        stored_config["format"] > STATE_FORMAT
        or state.state_config | stored_config | {"format": STATE_FORMAT} != state.state_config
    ):
        raise build_mismatch_error(stored_config, state.state_config)
    upgrade_state(state)
    state.check_shards()
