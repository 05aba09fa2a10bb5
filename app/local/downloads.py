"""Locates Redis, Java and Kafka for the local stack, and downloads missing ones into the user's cache."""

import asyncio
import logging
import os
import re
import shutil
import subprocess
from collections.abc import Callable
from importlib.resources import as_file, files
from pathlib import Path

import platformdirs
from filelock import FileLock

from ...models.errors import UserError

log = logging.getLogger(__name__)

KAFKA_VERSION = "4.4.0"
JAVA_VERSION = 25  # an older Java on PATH is ignored
REDIS_VERSION_SPEC, MIN_REDIS_VERSION = ">=8.8", (6, 2)


def _ensure_cached(name: str, fetch: Callable[[Path], None]) -> Path:
    """Return the cache directory `name`, calling `fetch` to populate it unless it is complete.

    This is safe when several stacks start concurrently or a fetch is interrupted.
    """
    cache_directory = platformdirs.user_cache_path("swingstream", ensure_exists=True) / name
    with FileLock(f"{cache_directory}.lock"):
        if not (cache_directory / ".complete").exists():
            log.info("Fetching %s into %s (once)", name, cache_directory)
            shutil.rmtree(cache_directory, ignore_errors=True)
            fetch(cache_directory)
            (cache_directory / ".complete").touch()
    return cache_directory


def install_conda_package(package: str, version_spec: str = "") -> Path:
    """Install `package` from conda-forge into the cache, and return its `bin` directory."""

    async def install_package(output_directory: Path) -> None:
        import rattler

        try:
            records = await rattler.solve(
                ["conda-forge"], [f"{package} {version_spec}"], virtual_packages=rattler.VirtualPackage.detect()
            )
            await rattler.install(records, output_directory, show_progress=False)
        except Exception as error:
            raise UserError(f"{package} is not on PATH and can't be fetched from conda-forge: {error}") from error

    cache_name = re.sub(r"[^\w.]+", "-", f"{package} {version_spec}".strip())  # so that a new version is fetched
    return _ensure_cached(cache_name, lambda output_directory: asyncio.run(install_package(output_directory))) / "bin"


def _read_command_output(program: str | None, *flags: str) -> str:
    completed_process = subprocess.run([program, *flags], capture_output=True, text=True) if program else None
    return completed_process.stdout + completed_process.stderr if completed_process else ""


def find_redis_server() -> str:
    """Return the path of a Redis or Valkey server of at least `MIN_REDIS_VERSION`, installing Redis if necessary."""
    for path in map(shutil.which, ("redis-server", "valkey-server")):
        version = re.search(r"v=(\d+)\.(\d+)", _read_command_output(path, "--version"))
        if path and version and tuple(map(int, version.groups())) >= MIN_REDIS_VERSION:
            return path
    return str(install_conda_package("redis-server", REDIS_VERSION_SPEC) / "redis-server")


def _read_java_properties(path: str | None) -> dict[str, str]:
    return dict(
        re.findall(
            r"^ +([\w.]+) = (.*)$", _read_command_output(path, "-XshowSettings:properties", "-version"), re.MULTILINE
        )
    )


def find_java_home() -> Path:
    """Return the `java.home` property. The `java` on PATH may be a stub outside that directory, as on macOS."""
    properties = _read_java_properties(shutil.which("java"))
    if float(properties.get("java.specification.version", 0)) < JAVA_VERSION:
        properties = _read_java_properties(str(install_conda_package("openjdk", f"{JAVA_VERSION}.*") / "java"))
    if "java.home" not in properties:
        raise UserError("Java does not start: run `java -version`, and check JAVA_TOOL_OPTIONS")
    return Path(properties["java.home"])


def find_java() -> str:
    return str(find_java_home() / "bin" / "java")


def fetch_kafka_libraries() -> Path:
    """Return the directory of Kafka's JAR files. Maven resolves them, so that the user's mirrors apply."""

    def resolve_dependencies(output_directory: Path) -> None:
        maven = shutil.which("mvn") or str(install_conda_package("maven") / "mvn")
        goal = "org.apache.maven.plugins:maven-dependency-plugin:3.11.0:copy-dependencies"
        with as_file(files("swingstream.app.local") / "kafka-pom.xml") as pom:
            completed_process = subprocess.run(
                [
                    maven,
                    "-q",
                    "-B",
                    "-f",
                    pom,
                    goal,
                    f"-Dkafka.version={KAFKA_VERSION}",
                    f"-DoutputDirectory={output_directory}",
                ],
                env=os.environ | {"JAVA_HOME": str(find_java_home())},
                capture_output=True,
                text=True,
            )
        if completed_process.returncode:
            raise UserError(
                f"Maven could not fetch Apache Kafka {KAFKA_VERSION}. Name a mirror in ~/.m2/settings.xml, "
                f"or a broker of yours with --kafka. "
                f"Maven said: {(completed_process.stdout + completed_process.stderr).strip()[:600]}"
            )

    return _ensure_cached(f"kafka-{KAFKA_VERSION}", resolve_dependencies)
