"""Deployments of this checkout and of a baseline git revision, on the same servers and with default settings."""

import os
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import urllib3
from harness import wait_until
from role_system import RoleSystem

from swingstream.app.local.processes import find_free_port, is_listening
from swingstream.app.local.stack import get_niceness

from .measure import format_median_range, run_command
from .servers import start_servers

BASELINE_VARIABLE = "BENCHMARK_BASELINE"  # set by --baseline
RUN_COUNT = 5


class Deployment(RoleSystem):
    """Runs the package in `source_directory`, or else this checkout, through its command line and HTTP ports only."""

    def __init__(self, name: str, source_directory: Path | None, **settings: Any) -> None:
        self.name = name
        self.source_directory = source_directory
        self._ports: dict[str, int] = {}
        super().__init__(**settings)

    def build_environment(self, **overrides: Any) -> dict[str, str]:
        return super().build_environment(**overrides) | (
            {"PYTHONPATH": str(self.source_directory)} if self.source_directory else {}
        )

    def install_model(self, model_cache: Path, *arguments: object) -> Iterator[str]:
        """Copy the model in the directory `model_cache`. If there is none, train it first and yield the cost."""
        if not (model_cache / "models").exists():
            yield f"train, {self.name}: {run_command('train', *arguments, env=self.build_environment(dir=model_cache))}"
        shutil.copytree(model_cache / "models", self.settings.dir / "models")

    def run_backfill(self, *arguments: object) -> str:
        """Run `backfill`, and return its cost and the growth of Redis's memory."""
        initial_bytes = self.state.connection.client.info("memory")["used_memory"]
        result = run_command("backfill", *arguments, env=self.build_environment())
        added_bytes = self.state.connection.client.info("memory")["used_memory"] - initial_bytes
        return f"backfill, {self.name}: {result}; {added_bytes / 1e6:,.0f} MB in Redis"

    def train_and_backfill(self, model_cache: Path, *arguments: object) -> Iterator[str]:
        yield from self.install_model(model_cache, *arguments)
        yield self.run_backfill(*arguments)

    def fetch_path(self, role: str, path: str) -> Any:
        return urllib3.request("GET", f"http://127.0.0.1:{self._ports[role]}{path}", retries=False)

    @contextmanager
    def run_roles(self, *roles: str, **changes: Any) -> Iterator[None]:
        """Run the roles with the process priorities that `up` gives them."""
        try:
            for role in roles:
                port = self._ports[role] = self.settings.port if role == "serve" else find_free_port()
                arguments = [sys.executable, "-m", "swingstream.app", role, "--metrics-port", str(port)]
                process = subprocess.Popen(
                    arguments,
                    env=self.build_environment(**changes),
                    stderr=subprocess.DEVNULL,
                    stdout=subprocess.DEVNULL,
                )
                os.setpriority(os.PRIO_PROCESS, process.pid, get_niceness(role, replace(self.settings, **changes)))
                self.children[role] = SimpleNamespace(process=process)
            wait_until(lambda: all(map(self._is_ready, roles)), 300)
            yield
        finally:
            for process in [self.children.pop(role).process for role in list(self.children)]:
                process.terminate()
                process.wait()

    def _is_ready(self, role: str) -> bool:
        path = "/livez" if role == "serve" else "/healthz"
        return is_listening(self._ports[role]) and self.fetch_path(role, path).status == 200


def export_revision(revision: str, work_directory: Path) -> Path:
    """Return a directory for PYTHONPATH. The revision shares this environment's libraries, so only the code differs."""
    package = work_directory / f"source-{revision}" / "swingstream"
    if not package.exists():
        arguments = ["git", "archive", revision, "app", "batch", "streams", "models"]
        archive = subprocess.check_output(arguments, cwd=Path(__file__).parents[1])
        package.mkdir(parents=True)
        subprocess.run(["tar", "x"], input=archive, cwd=package, check=True)
        (package / "__init__.py").touch()
    return package.parent


@contextmanager
def open_deployments(work_directory: Path, **settings: Any) -> Iterator[list[Deployment]]:
    """Yield the deployment of the baseline revision, if there is one, and then that of this checkout."""
    revision = os.environ.get(BASELINE_VARIABLE)
    sources = ({revision: export_revision(revision, work_directory)} if revision else {}) | {"checkout": None}
    with start_servers() as server_settings, ExitStack() as stack:
        directory = Path(str(server_settings.pop("directory")))
        yield [
            stack.enter_context(Deployment(name, source, directory=directory / name, **server_settings, **settings))
            for name, source in sources.items()
        ]


def compare_deployments(
    title: str, deployments: Sequence[Deployment], measure: Callable[[Deployment], float], run_count: int = RUN_COUNT
) -> str:
    """Measure the deployments alternately, so that a change in the machine's load affects them equally."""
    return format_comparison(title, deployments, [list(map(measure, deployments)) for _ in range(run_count)])


def format_comparison(title: str, deployments: Sequence[Deployment], measurements: Any) -> str:
    """`measurements` has the shape [run, deployment]."""
    columns = np.transpose(measurements)
    text = ", ".join(
        f"{deployment.name} {format_median_range(runs)}" for deployment, runs in zip(deployments, columns, strict=True)
    )
    ratio = f"; ratio {np.median(columns[1]) / np.median(columns[0]):.2f}" if len(deployments) > 1 else ""
    return f"{title}: {text}{ratio}"
