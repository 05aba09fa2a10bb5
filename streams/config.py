"""Declares every setting. The CLI flags, `SWINGSTREAM_*` variables and TOML keys are generated from these classes."""

import ipaddress
import json
import re
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, Literal, get_args
from urllib.parse import urlsplit

from ..models.config import (
    EventSettings,
    GraphSettings,
    RecallSettings,
    TrainSettings,
    ValidatedSettings,
    create_setting,
)
from ..models.core.clock import DAY_MS, HOUR_MS, MINUTE_MS, SECOND_MS, Millis
from ..models.errors import UserError

DateOrder = Literal["day-first", "month-first"]
Role = Literal["ingest", "refresh", "score", "train", "serve"]
ROLES: tuple[Role, ...] = get_args(Role)
MAX_SHARDS = 1024
STACK_FILE = "stack.json"  # `up` writes its addresses here for the other commands


def _check_http_url(flag: str, url: str) -> None:
    """Raise UserError unless `url` is an HTTP or HTTPS URL. The message omits `url`, which may contain a password."""
    try:
        parts = urlsplit(url.strip())
        # An unescaped delimiter in a password moves the "@" out of the authority.
        is_valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
        is_valid = is_valid and "@" not in parts.path + parts.query + parts.fragment
    except ValueError:
        is_valid = False
    if not is_valid:
        raise UserError(f"{flag} must be an http:// or https:// URL, with any user and password percent-encoded")


@dataclass(frozen=True, kw_only=True)
class ReadSettings(EventSettings):
    """How logs, catalogue files and source topics are parsed."""

    column: dict[str, str] = create_setting({}, "FIELD=NAME: read a field from another column or JMESPath.")
    item_column: dict[str, str] = create_setting({}, "FIELD=NAME: the same, for the catalogue alone.")
    list_column: dict[str, str] = create_setting({}, "NAME=SEPARATOR: a column whose cells hold lists.")
    header: tuple[str, ...] = create_setting((), "a,b,c: column names for a log without them.")
    item_header: tuple[str, ...] = create_setting((), "a,b,c: the same, for the catalogue.")
    event_type: dict[str, str] = create_setting({}, "NAME=TYPE: your event names. Once given, others are skipped.")
    date_order: DateOrder | None = create_setting(None, "How to read a date such as 01-02-2021.")
    min_rating: float | None = create_setting(
        None, "A lower rating is a dislike. Default: 3, or what suits a file's scale of 1 or 10."
    )
    encoding: str = create_setting("utf-8", "Encoding of CSV and JSON files.")

    @property
    def header_names(self) -> list[str]:
        return [name.strip() for header in self.header for name in header.split(",")]


@dataclass(frozen=True, kw_only=True)
class ConnectionSettings(ValidatedSettings):
    """The data directory, and the connections to Kafka and Redis."""

    dir: Path = create_setting(
        Path("swingstream-data"), "Directory of the event archive, the models and the local stack."
    )
    kafka: str | None = create_setting(None, "Bootstrap servers. Default: the stack in --dir, else localhost:9092.")
    redis: str | None = create_setting(
        None, "A redis://, redis+cluster:// or redis+sentinel:// URL. Default: the stack in --dir, else localhost."
    )
    shards: int = create_setting(
        0, "Shards of the state, which can use as many primaries. 0 is 12 on a Cluster, else 1.", 0
    )
    prefix: str = create_setting("swingstream", "Prefix of topics, consumer groups and Redis keys.")
    partitions: int = create_setting(4, "Partitions of a topic that has to be created.", 1)
    replication_factor: int = create_setting(0, "Replicas of a created topic. 0 is 3, or the broker count if lower.", 0)
    kafka_protocol: Literal["PLAINTEXT", "SSL", "SASL_PLAINTEXT", "SASL_SSL"] = create_setting(
        "PLAINTEXT", "Kafka's security protocol."
    )
    kafka_mechanism: Literal["PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512", "OAUTHBEARER", "AWS_MSK_IAM"] = create_setting(
        "PLAIN", "SASL mechanism."
    )
    kafka_username: str | None = create_setting(None, "SASL user.")
    kafka_password: str | None = create_setting(None, "SASL password. Prefer the variable to the flag.")
    kafka_oauth_token_url: str | None = create_setting(None, "OAUTHBEARER: the OIDC provider's token endpoint.")
    kafka_oauth_client_id: str | None = create_setting(None, "OAUTHBEARER: the client id.")
    kafka_oauth_client_secret: str | None = create_setting(None, "OAUTHBEARER: the client secret. Prefer the variable.")
    kafka_oauth_scope: str | None = create_setting(None, "OAUTHBEARER: the scopes to request, separated by spaces.")
    kafka_oauth_extension: dict[str, str] = create_setting(
        {}, "NAME=VALUE: a SASL extension that is sent with the token."
    )
    kafka_aws_region: str | None = create_setting(None, "AWS_MSK_IAM: the cluster's region. Default: AWS_REGION.")
    kafka_ca: Path | None = create_setting(None, "PEM file of the CA that signed Kafka's certificates.")
    kafka_certificate: Path | None = create_setting(None, "PEM file with this client's certificate and key.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.shards > MAX_SHARDS:
            raise UserError(f"--shards can be at most {MAX_SHARDS}, not {self.shards}")
        if not re.fullmatch(r"[\w.-]+", self.prefix, re.ASCII):
            raise UserError("--prefix must contain only letters, digits, dots, hyphens and underscores")
        if self.kafka_oauth_token_url:
            _check_http_url("--kafka-oauth-token-url", self.kafka_oauth_token_url)

    def get_topic_name(self, name: str) -> str:
        return f"{self.prefix}.{name}"

    def read_stack_addresses(self) -> dict[str, str]:
        """Return the addresses of the local stack in `--dir`, or {} if they were written for another directory."""
        path = self.dir / STACK_FILE
        stack_info = json.loads(path.read_text()) if path.exists() else {}
        return stack_info if stack_info.get("dir") == str(self.dir.resolve()) else {}

    def get_stack_address(self, service: str) -> str | None:
        """Return the address of `service` in the local stack, or None if `up` has never run in `--dir`."""
        if not (self.dir / STACK_FILE).exists():
            return None
        if service not in self.read_stack_addresses():
            reason = "is not running" if self.read_stack_addresses() else "is a copy, or has moved"
            raise UserError(f"the stack in {self.dir} {reason}: start `swingstream up` there, or give --{service}")
        return self.read_stack_addresses()[service]

    @property
    def kafka_address(self) -> str:
        return self.kafka or self.get_stack_address("kafka") or "localhost:9092"

    @property
    def redis_url(self) -> str:
        return self.redis or self.get_stack_address("redis") or "redis://localhost:6379"


@dataclass(frozen=True, kw_only=True)
class ServiceSettings(ValidatedSettings):
    """Settings of the running roles and the HTTP API."""

    host: str = create_setting("127.0.0.1", "Address of the HTTP API. Any but loopback needs --api-key.")
    port: int = create_setting(8080, "Port of the HTTP API; 0 takes a free one.", 0)
    api_key: str | None = create_setting(None, "Protects the HTTP data routes and the dashboard. Prefer the variable.")
    public_key: str | None = create_setting(None, "A key for web pages. It can send events and request scenarios.")
    public_purchases: bool = create_setting(True, "Accept purchases with the public key. It can never send refunds.")
    allow_origin: tuple[str, ...] = create_setting((), "An origin, such as https://shop.example, that may use it.")
    trusted_proxy: tuple[str, ...] = create_setting((), "The address or network of a proxy that sets X-Forwarded-For.")
    session_rate_limit: int = create_setting(120, "Events a minute that one session may send with the public key.", 1)
    address_rate_limit: int = create_setting(1200, "The same, for one client address.", 1)
    metrics_port: int | None = create_setting(
        None, "Port of a worker role's /metrics and /healthz. Default: a free one."
    )
    source_topic: str | None = create_setting(None, "A topic of yours, read through --column and --event-type.")
    schema_registry: str | None = create_setting(
        None, "URL of that topic's Schema Registry, with any user and password."
    )
    schema_registry_ca: Path | None = create_setting(
        None, "PEM file of the CA that signed the Schema Registry's certificate."
    )
    click_results: bool = create_setting(True, "Write a fresh result after each click.")
    dashboard_events: bool = create_setting(
        False, "Clicks in the dashboard are real events, and its lists count as shown."
    )
    click_deadline: Millis = create_setting(5 * SECOND_MS, "A click that has waited this long gets no result.", 1)
    attribution: Millis = create_setting(30 * MINUTE_MS, "How long a click is credited to a result; 0 turns it off.", 0)
    history_age: Millis = create_setting(
        90 * DAY_MS, "Event archive retention, at least the window. Known users' events stay for --memory.", 1
    )
    cache_mb: int = create_setting(
        0,
        "Item cache size in MB of each `score` and `serve` process, 4 kB per item. 0 is an eighth of the memory.",
        0,
    )
    threads: int = create_setting(
        1, "Threads, with one cache, among which `score` and `serve` divide a large batch.", 1
    )
    device: Literal["auto", "cpu", "cuda"] = create_setting("auto", "Where DMR runs.")
    train_timeout: Millis = create_setting(3 * HOUR_MS, "A periodic training that takes longer is stopped.", 1)
    without_role: tuple[Role, ...] = create_setting(
        (), "A role that this deployment doesn't run. Health checks skip it."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        for url in self.schema_registry.split(",") if self.schema_registry else ():
            _check_http_url("--schema-registry", url)
        if self.public_key and self.public_key == self.api_key:
            raise UserError("--public-key must differ from --api-key")
        for origin in self.allow_origin:
            if not re.fullmatch(r"\*|[a-z][a-z\d+.-]*://[^/*\sA-Z]+", origin):
                raise UserError(f"--allow-origin must be * or like https://shop.example, with no path, not {origin!r}")
        for network in self.trusted_proxy:
            try:
                ipaddress.ip_network(network)
            except ValueError as error:
                raise UserError(f"--trusted-proxy: {error}") from None

    @property
    def expected_roles(self) -> list[Role]:
        return [role for role in ROLES if role not in self.without_role]


@dataclass(frozen=True, kw_only=True, repr=False)
class Settings(GraphSettings, RecallSettings, TrainSettings, ReadSettings, ConnectionSettings, ServiceSettings):
    """All settings of a command."""

    def __repr__(self) -> str:
        return "Settings(...)"  # some values are secrets

    def get_state_settings(self) -> dict[str, Any]:
        """Return the settings on which the stored state depends. It depends on `type_weight` only through the signs."""
        values = {
            field.name: getattr(self, field.name) for field in fields(GraphSettings) if field.name != "type_weight"
        }
        signs = {name: -1 if weight < 0 else 0 for name, weight in self.type_weights.items() if weight <= 0}
        return {name: value if isinstance(value, str) else float(value) for name, value in values.items()} | {
            "type_weight": signs
        }
