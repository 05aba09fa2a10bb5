"""One connection interface for a standalone Redis, a Sentinel primary and a Cluster."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any
from urllib.parse import unquote, urlsplit

import hiredis
import redis
from redis.backoff import NoBackoff
from redis.cluster import ClusterNode
from redis.connection import parse_url, to_bool
from redis.exceptions import RedisClusterException
from redis.retry import Retry

from ....models.errors import UserError
from ...tls import EXCLUDED_VERIFY_FLAG
from .cluster_client import ClusterClient


class _CommandPacker:
    """Passes commands straight to hiredis. redis-py's packer first converts each argument in Python."""

    def pack(self, name: str, *arguments: Any) -> list[bytes]:
        return [hiredis.pack_command((*name.split(), *arguments))]  # pyright: ignore[reportArgumentType]


# RESP2, because replies are parsed in the form that Redis 6.2 returns. Retries are left to `call_with_retry`.
_COMMON_OPTIONS: dict[str, Any] = {"socket_timeout": 10, "socket_connect_timeout": 2, "protocol": 2}
_SINGLE_NODE_OPTIONS: dict[str, Any] = _COMMON_OPTIONS | {"socket_read_size": 1 << 20, "retry": Retry(NoBackoff(), 0)}
_PRIMARY_OPTIONS = _SINGLE_NODE_OPTIONS | {"command_packer": _CommandPacker()}  # a Cluster client has no such option
_MAX_REDIRECTIONS = 2
# redis-py's URL parser knows only the options of a single server.
_CLUSTER_BOOLEAN_OPTIONS = ("require_full_coverage", "read_from_replicas", "dynamic_startup_nodes")


class RedisConnection:
    """A lazily connected client for the Redis deployment at `url`."""

    def __init__(self, url: str) -> None:
        self.is_cluster = url.partition("://")[0].endswith("+cluster")
        try:
            self._connect = _create_client_factory(url)
        except ValueError, TypeError:
            # redis-py's message may quote the URL, including the password.
            raise UserError(
                "--redis must be a redis://, rediss://, redis+cluster:// or redis+sentinel://host:port/name URL, "
                "with valid query options"
            ) from None

    @cached_property
    def client(self) -> Any:
        return self._connect()

    def send_commands(self, commands: Sequence[Sequence[Any]]) -> list[Any]:
        """Return the replies to `commands`, with one round trip per server. An error reply is returned, not raised."""
        try:
            if len(commands) == 1:
                return [self.client.execute_command(*commands[0])]
            pipeline = self.client.pipeline(transaction=False)
            for command in commands:
                pipeline.execute_command(*command)
            return pipeline.execute(raise_on_error=False)
        except redis.ResponseError as error:
            return [error] * len(commands)
        except RedisClusterException as error:  # not a subclass of RedisError
            raise (
                error.__cause__ if isinstance(error.__cause__, redis.RedisError) else redis.ConnectionError(error)
            ) from error
        except AttributeError as error:  # raised by redis-py when a Cluster redirects it to an unknown node
            if not self.is_cluster:
                raise
            vars(self).pop("client", None)
            raise redis.ConnectionError("the Cluster's nodes have changed") from error

    def close_idle_connections(self) -> None:
        """Force a reconnection after an error reply, which may come from a primary that has become a replica.

        A Cluster client detects a failover itself.
        """
        if not self.is_cluster:
            self.client.connection_pool.disconnect(inuse_connections=False)

    def list_primaries(self) -> list[Any]:
        """Return a client for each primary."""
        if not self.is_cluster:
            return [self.client]
        self.send_commands([("PING",)])  # refreshes the slot map after a failover
        nodes = {
            slot_nodes[0].name: slot_nodes[0] for slot_nodes in self.client.nodes_manager.slots_cache.copy().values()
        }
        return [self.client.get_redis_connection(node) for node in nodes.values()]


def _parse_options(url: str) -> dict[str, Any]:
    """Return the query options of `url`, typed as by redis-py, with the TLS defaults for a `rediss` scheme."""
    options = parse_url(f"redis://?{url.partition('?')[2]}")
    options |= {name: to_bool(options[name]) for name in _CLUSTER_BOOLEAN_OPTIONS if name in options}
    if url.lower().startswith("rediss") and EXCLUDED_VERIFY_FLAG not in options.get("ssl_include_verify_flags", ()):
        options.setdefault("ssl_exclude_verify_flags", [EXCLUDED_VERIFY_FLAG])
    return options


def _create_client_factory(url: str) -> Callable[[], Any]:
    scheme, _, location = url.partition("://")
    options = _parse_options(url)
    if "+" not in scheme:
        client = redis.Redis.from_url(url, **_PRIMARY_OPTIONS | options)
        return lambda: client
    # redis+cluster://[user:password@]host:port,host:port[?...]
    # redis+sentinel://[user:password@]host:port,host:port/primary[/db][?sentinel_username=...&sentinel_password=...]
    base_scheme, topology = scheme.split("+")
    parts = urlsplit(f"//{location}".replace("[", "%5B").replace("]", "%5D"))
    credentials, _, hosts = parts.netloc.rpartition("@")
    user, _, password = map(unquote, credentials.partition(":"))
    options |= {"ssl": True} if base_scheme == "rediss" else {}
    auth_options = {name: value for name, value in (("username", user), ("password", password)) if value}
    addresses = [urlsplit(f"//{unquote(host)}") for host in hosts.split(",")]
    if topology == "cluster":
        nodes = [(address.hostname or "", address.port or 6379) for address in addresses]
        defaults = _COMMON_OPTIONS | {"retry": Retry(NoBackoff(), _MAX_REDIRECTIONS), "dynamic_startup_nodes": False}
        return lambda: ClusterClient(
            startup_nodes=[ClusterNode(*node) for node in nodes], **defaults | options | auth_options
        )
    if topology != "sentinel":
        raise ValueError(topology)
    _, name, *database = parts.path.split("/")
    sentinel_options = {key: options.pop(f"sentinel_{key}", None) for key in ("username", "password")}
    sentinel_options |= {"db": 0, "socket_timeout": 2}
    sentinels = [(address.hostname or "", address.port or 26379) for address in addresses]
    primary_options: dict[str, Any] = (
        _PRIMARY_OPTIONS | {"db": int(database[0]) if database else 0} | options | auth_options
    )
    client = redis.Sentinel(sentinels, sentinel_kwargs=_SINGLE_NODE_OPTIONS | options | sentinel_options).master_for(
        name, **primary_options
    )
    return lambda: client
