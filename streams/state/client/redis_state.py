"""Runs commands and Lua scripts on the shards of the Redis state."""

import json
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import chain, islice
from typing import Any

import numpy as np
import redis
import tenacity
from redis.exceptions import NoScriptError

from ....models.core.jit import Array
from ....models.graph.user_history import compute_window_start_from_end
from ...config import Settings
from ...schema.stemming import get_stemmer
from .cluster_client import SlotMigratingError
from .connection import RedisConnection
from .retry import UnavailableError
from .scripts import Command, ScriptCall, build_packed_call, build_script_source
from .shards import HOME_SHARD, ShardMap
from .single_key_reads import plan_single_key_reads
from .splitting import MAX_ARGUMENTS, MAX_OPERANDS, join_replies, split_command
from .state_config import build_mismatch_error, build_state_config

MIGRATION_TIMEOUT_SECONDS = 2.0  # how long a command is retried while its slot is migrating key by key
UNRETRIED_SCRIPTS = ("record_impressions",)  # statistics, whose retries would block the thread that answers requests


class DataLostError(UnavailableError, redis.RedisError):
    """A shard has lost an acknowledged write. A rebuild has been requested."""


class RedisState:
    """The client of the sharded state in Redis.

    Every guarded script first checks that its shard has this process's state config, and has not lost a known write. A
    *write id* is the id of an entry in the shard's capped write log. For each shard, this process remembers the id of
    its own last write, and the latest id that any process has published on the home shard.
    """

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.stem = get_stemmer(settings.language)
        self.connection = RedisConnection(settings.redis_url)
        self.state_config = build_state_config(settings, self.connection.is_cluster)
        self.state_config_json = json.dumps(self.state_config, sort_keys=True)
        self.shards = ShardMap(settings.prefix, self.state_config["shards"])
        self.get_key = self.shards.get_key
        self._last_write_ids = [b""] * self.shards.count
        self._published_write_ids = [b""] * self.shards.count
        self._fixed_keys: dict[tuple[str, int], list[bytes]] = {}

    def run_command(self, *arguments: Any) -> Any:
        return self.send_commands([arguments])[0]

    def run_script(self, script_name: str, *args: Any, shard: int = HOME_SHARD) -> Any:
        return self.send_commands([ScriptCall(script_name, shard, (), args)])[0]

    def run_on_all_shards(self, script_name: str, *args: Any) -> list[Any]:
        return self.send_commands([ScriptCall(script_name, shard, (), args) for shard in self.shards])

    def send_commands(self, commands: Sequence[Command]) -> list[Any]:
        """Return the replies to `commands`, from one round trip.

        Commands to different shards run in any order and fail independently. Any error reply is raised.
        """
        if not commands:
            return []
        replies = self._execute_split(commands)
        if SlotMigratingError in map(type, replies):
            self._resend_during_migration(commands, replies)
        failure = None
        for command, reply in zip(commands, replies, strict=True):
            if isinstance(reply, Exception):
                failure = self._handle_error_reply(reply, command)
        if failure:
            raise failure
        return replies

    def _execute_split(self, commands: Sequence[Command]) -> list[Any]:
        """Call `_execute_commands`, after splitting the commands that have too many operands."""
        if all(
            len(command.keys if isinstance(command, ScriptCall) else command) <= MAX_OPERANDS for command in commands
        ):
            return self._execute_commands(commands)
        groups = [split_command(command, MAX_OPERANDS) for command in commands]
        replies = iter(self._execute_commands(list(chain.from_iterable(groups))))
        return [join_replies(list(islice(replies, len(group)))) for group in groups]

    def _execute_commands(self, commands: Sequence[Command]) -> list[Any]:
        """Return each command's result, or the exception for its error reply."""
        replies = self.connection.send_commands(
            [
                self._build_script_command(command) if isinstance(command, ScriptCall) else command
                for command in commands
            ]
        )
        for index, command in enumerate(commands):
            if not isinstance(command, ScriptCall):
                continue
            if isinstance(replies[index], NoScriptError):
                eval_command = (
                    "EVAL",
                    build_script_source(command.name, command.is_guarded).text,
                    *self._build_script_command(command)[2:],
                )
                (replies[index],) = self.connection.send_commands([eval_command])
            if not isinstance(replies[index], Exception):
                write_id, *result = replies[index]
                self._last_write_ids[command.shard] = write_id or self._last_write_ids[command.shard]
                replies[index] = result[0] if result else None
        return replies

    def _resend_during_migration(self, commands: Sequence[Command], replies: list[Any]) -> None:
        """Replace each `SlotMigratingError` in `replies`: reads run key by key, and other commands are retried."""
        pending_indices: list[int] = []
        for index, command in enumerate(commands):
            if not isinstance(replies[index], SlotMigratingError):
                continue
            if plan := plan_single_key_reads(command, self.shards):
                replies[index] = plan.build_reply(self.send_commands(plan.commands))
            elif not (isinstance(command, ScriptCall) and command.name in UNRETRIED_SCRIPTS):
                pending_indices.append(index)

        def resend_pending() -> list[int]:
            for index, reply in zip(
                pending_indices, self._execute_split([commands[index] for index in pending_indices]), strict=True
            ):
                replies[index] = reply
            pending_indices[:] = [index for index in pending_indices if isinstance(replies[index], SlotMigratingError)]
            return pending_indices

        if pending_indices:
            with suppress(tenacity.RetryError):
                tenacity.Retrying(
                    retry=tenacity.retry_if_result(bool),
                    wait=tenacity.wait_exponential(0.02, max=0.2),
                    stop=tenacity.stop_after_delay(MIGRATION_TIMEOUT_SECONDS),
                )(resend_pending)

    def _build_script_command(self, script: ScriptCall) -> tuple[Any, ...]:
        name, shard, keys, args, is_guarded = script
        source = build_script_source(name, is_guarded)
        fixed_keys = self._fixed_keys.get((source.sha, shard))
        if fixed_keys is None:
            fixed_keys = self._fixed_keys[source.sha, shard] = [
                self.get_key(key_name, shard) for key_name in source.key_names
            ]
        write_ids = (
            b"" if name == "record_data_loss" else self._last_write_ids[shard] + b" " + self._published_write_ids[shard]
        )
        command = (
            "EVALSHA",
            source.sha,
            len(fixed_keys) + len(keys),
            *fixed_keys,
            *keys,
            self.state_config_json,
            write_ids,
            *args,
        )
        if len(command) > MAX_ARGUMENTS:
            return build_packed_call(
                source, [*fixed_keys, *keys], [self.state_config_json, write_ids, *args], MAX_OPERANDS
            )
        return command

    def _handle_error_reply(self, error: Exception, command: Any) -> Exception:
        """Return the exception to raise for `error`. Record a data loss, or reconnect after an unknown error."""
        error_code, _, detail = str(error).partition(" ")
        if error_code == "SHAPE":
            return build_mismatch_error(json.loads(detail), self.state_config)
        if error_code == "LOST":
            self.run_script("record_data_loss", command.shard)
            self._last_write_ids[command.shard] = self._published_write_ids[command.shard] = b""
            return DataLostError(f"shard {command.shard} has lost data")
        self.connection.close_idle_connections()
        return error if isinstance(error, redis.RedisError) else redis.ConnectionError(error)

    def serialize_write_ids(self) -> str:
        """Return this process's last write id per shard as JSON, for a script that publishes them on the home shard."""
        return json.dumps({shard: write_id.decode() for shard, write_id in enumerate(self._last_write_ids) if write_id})

    def load_write_ids(self) -> None:
        """Read the write ids that are published on the home shard, which later scripts then verify."""
        for shard, write_id in self.run_command("HGETALL", self.get_key("witnesses")).items():
            if int(shard) < self.shards.count:
                self._published_write_ids[int(shard)] = write_id

    def check_shards(self) -> None:
        """Check every shard for lost writes, and record any loss for `CheckpointStore`."""
        self.load_write_ids()
        with suppress(DataLostError):
            self.run_on_all_shards("check_shard")

    def read_values(self, key_prefix: str, ids: Array) -> list[bytes | None]:
        """Return the string value under `key_prefix` for each visitor or item in `ids`."""
        return self._gather_values(
            ids, lambda shard, shard_ids: ("MGET", *self.shards.get_keys(key_prefix, shard, shard_ids))
        )

    def read_guarded_values(self, key_prefix: str, ids: Array) -> list[bytes | None]:
        """Like `read_values`, but raise DataLostError if a shard has lost a write. This is slower."""
        return self._gather_values(
            ids,
            lambda shard, shard_ids: ScriptCall(
                "read_strings", shard, self.shards.get_keys(key_prefix, shard, shard_ids)
            ),
        )

    def unlink_values(self, key_prefix: str, ids: Array) -> None:
        """Delete the value under `key_prefix` for each visitor or item in `ids`."""
        shard_groups = self.shards.group_by_shard(ids)
        self.send_commands(
            [("UNLINK", *self.shards.get_keys(key_prefix, shard, ids[indices])) for shard, indices in shard_groups]
        )

    def _gather_values(self, ids: Array, build_command: Callable[[int, Array], Any]) -> list[bytes | None]:
        shard_groups = self.shards.group_by_shard(ids)
        values = np.empty(len(ids), object)
        replies = self.send_commands([build_command(shard, ids[indices]) for shard, indices in shard_groups])
        for (_, indices), reply in zip(shard_groups, replies, strict=True):
            values[indices] = np.fromiter(reply, object, len(reply))
        return values.tolist()

    def is_reachable(self) -> bool:
        try:
            return bool(self.run_command("PING"))
        except redis.ConnectionError:
            return False

    def read_window_start(self) -> int | None:
        """Return the window's start in ms, or None while there are too few users for any event to expire."""
        rank = self.settings.clock_users - 1
        reply = self.run_command("ZREVRANGE", self.get_key("clock"), rank, rank, "WITHSCORES")
        return compute_window_start_from_end(int(float(reply[1])), self.settings) if reply else None

    def delete_keys(self, pattern: bytes) -> None:
        """Delete the keys whose names, after `--prefix`, match the glob `pattern`."""
        prefix = b"".join(b"\\" + bytes([byte]) for byte in f"{self.settings.prefix}:".encode())
        for primary in self.connection.list_primaries():
            keys = primary.scan_iter(prefix + pattern, 5000)
            while key_batch := list(islice(keys, 5000)):
                self.send_commands([("UNLINK", key) for key in key_batch])

    def reset_state(self) -> None:
        self.delete_keys(b"*")
        self._last_write_ids, self._published_write_ids = [b""] * self.shards.count, [b""] * self.shards.count
