"""The arms of users, and of the sessions in which they logged in, stored per experiment."""

from collections.abc import Mapping, Sequence
from hashlib import blake2b

from ....models.core.clock import get_wall_clock_ms
from ....models.core.jit import Array
from ....models.core.ragged import to_id_array
from ..client.redis_state import RedisState


class AssignmentStore:
    """Maps hashed visitor ids to arm names in one experiment. An entry expires with the event archive's lists."""

    def __init__(self, state: RedisState, scenario_name: str, experiment_id: int) -> None:
        self._state = state
        digest = blake2b(f"{scenario_name}/{experiment_id}".encode(), digest_size=6).hexdigest()
        self._key_prefix = f"s:{digest}"

    def read_arms(self, visitor_ids: Sequence[int]) -> dict[int, str]:
        """Return the arms of those of `visitor_ids` that have one."""
        values = self._state.read_values(self._key_prefix, to_id_array(visitor_ids))
        return {visitor_id: value.decode() for visitor_id, value in zip(visitor_ids, values, strict=True) if value}

    def write_arms(self, arms: Mapping[int, str], should_replace: bool = False) -> None:
        state = self._state
        ttl_ms = max(state.settings.history_age, state.settings.window)
        options = [] if should_replace else ["NX"]
        key_prefixes = [state.get_key(self._key_prefix, shard) for shard in state.shards]
        commands = [
            (
                "SET",
                key_prefixes[state.shards.get_shard(visitor_id)] + visitor_id.to_bytes(8),
                arm,
                "PX",
                ttl_ms,
                *options,
            )
            for visitor_id, arm in arms.items()
        ]
        index_command = ("ZADD", state.get_key("experiments"), get_wall_clock_ms() + ttl_ms, self._key_prefix)
        state.send_commands([index_command, *commands])


def erase_assignments(state: RedisState, visitor_ids: Array) -> None:
    """Delete the entries of `visitor_ids` in every experiment."""
    for key_prefix in state.run_command("ZRANGEBYSCORE", state.get_key("experiments"), get_wall_clock_ms(), "+inf"):
        state.unlink_values(key_prefix.decode(), visitor_ids)
