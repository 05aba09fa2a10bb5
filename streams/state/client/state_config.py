"""The state config: the format version and the settings on which the state depends. All roles must use the same."""

import shlex
from typing import Any

from ....models.errors import UserError
from ...config import Settings

STATE_FORMAT = 3
DEFAULT_CLUSTER_SHARD_COUNT = 12  # divides evenly among 2, 3, 4, 6 or 12 primaries


class StateMismatchError(UserError):
    """This process's settings or data directory differ from those of the state in Redis."""


def build_state_config(settings: Settings, is_cluster: bool) -> dict[str, Any]:
    shard_count = settings.shards or (DEFAULT_CLUSTER_SHARD_COUNT if is_cluster else 1)
    return {"format": STATE_FORMAT, "shards": shard_count, **settings.get_state_settings()}


def build_mismatch_error(stored_config: dict[str, Any], process_config: dict[str, Any]) -> StateMismatchError:
    """Return an error that names the flags in which `stored_config` and `process_config` differ."""
    if stored_config["format"] > STATE_FORMAT:
        return StateMismatchError(
            f"the state in Redis has format {stored_config['format']}, but this release reads up to {STATE_FORMAT}"
        )
    stored_config = process_config | stored_config | {"format": STATE_FORMAT}  # an older format had fewer settings

    def format_flag(name: str, value: Any) -> str:
        if name == "type_weight":
            event_types = sorted(
                {event_type for event_type, _ in stored_config[name].items() ^ process_config[name].items()}
            )
            return " ".join(f"--type-weight {event_type}={value.get(event_type, 1)}" for event_type in event_types)
        if name in ("window", "memory"):
            value = f"{value / 1000:.15g}s"
        return f"--{name.replace('_', '-')} " + (shlex.quote(value) if isinstance(value, str) else f"{value:g}")

    def format_differing_flags(state_config: dict[str, Any]) -> str:
        return " ".join(
            format_flag(name, state_config[name])
            for name in state_config
            if stored_config.get(name) != process_config.get(name)
        )

    return StateMismatchError(
        f"the state in Redis was built with {format_differing_flags(stored_config)}, "
        f"but this command has {format_differing_flags(process_config)}. "
        "Use the same settings; or stop every role, run `swingstream reset`, and start them with the new "
        "ones, which rebuilds the state from the event archive"
    )
