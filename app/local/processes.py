"""Child processes that log to a file, can be waited for, and never outlive their parent."""

import ctypes
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from ...models.errors import UserError

LOOPBACK = "127.0.0.1"
_PR_SET_PDEATHSIG = 1
_MAX_LOG_BYTES = 20 << 20


def find_free_port(preferred_port: int = 0, host: str = LOOPBACK) -> int:
    """Return `preferred_port` if it is free, and otherwise any free port."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, preferred_port), family=family)
    except OSError:
        listener = socket.create_server((host, 0), family=family)
    # A closed connection keeps the port in TIME_WAIT, so no other socket is assigned it while its server starts.
    with listener, socket.create_connection(address := listener.getsockname()[:2]):
        listener.accept()[0].close()
    return address[1]


def is_listening(port: int) -> bool:
    with socket.socket() as client_socket:
        return client_socket.connect_ex((LOOPBACK, port)) == 0


class ChildProcess:
    """A child process. Start it from the main thread: Linux signals it when the thread that started it exits."""

    def __init__(
        self,
        name: str,
        command: Sequence[object],
        log_directory: Path,
        env: Mapping[str, str] | None = None,
        nice: int = 0,
        cwd: Path | None = None,
    ) -> None:
        self.name = name
        self.log_path = log_directory / f"{name}.log"
        self._command = list(map(str, command))
        self._env = env
        self._nice = nice
        self._cwd = cwd
        log_directory.mkdir(parents=True, exist_ok=True)
        self.start()

    def start(self) -> None:
        prctl = ctypes.CDLL(None).prctl if sys.platform == "linux" else None

        def configure_child() -> None:
            os.nice(self._nice)
            if prctl:
                # Not SIGTERM: all children would receive it at once, and a role's graceful shutdown waits for Kafka.
                prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)

        with self.log_path.open("ab") as log_file:
            # A separate process group does not receive Ctrl-C, so the parent can stop its children in order.
            # Not a separate session: Linux may allocate CPU time per session (autogroup), and then ignores `nice`.
            self.process = subprocess.Popen(
                self._command,
                env=self._env,
                cwd=self._cwd,
                stdin=subprocess.DEVNULL,
                stdout=log_file,
                stderr=log_file,
                process_group=0,
                preexec_fn=configure_child,
            )
        self.started_at = time.monotonic()

    @property
    def is_running(self) -> bool:
        return self.process.poll() is None

    def read_log_tail(self) -> str:
        return "\n".join(self.log_path.read_text(errors="replace").splitlines()[-5:])

    def truncate_log(self) -> None:
        """If the log exceeds `_MAX_LOG_BYTES`, keep only its last `_MAX_LOG_BYTES // 4` bytes."""
        if self.log_path.exists() and self.log_path.stat().st_size > _MAX_LOG_BYTES:
            self.log_path.write_bytes(self.log_path.read_bytes()[-_MAX_LOG_BYTES // 4 :])

    def stop(self, timeout_seconds: float = 30) -> None:
        self.process.terminate()
        self.wait_and_kill(timeout_seconds)

    def wait_and_kill(self, timeout_seconds: float) -> None:
        """Wait up to `timeout_seconds` for the process to exit, then kill its process group."""
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(timeout_seconds)
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()


def wait_for_children(
    predicate: Callable[[], object], children: Sequence[ChildProcess], description: str, timeout_seconds: float = 300
) -> None:
    """Poll until `predicate` is true. Raise `UserError` if one of `children` exits or `timeout_seconds` elapse."""
    deadline = time.monotonic() + timeout_seconds
    while not predicate():
        for child in children:
            if not child.is_running:
                raise UserError(f"{child.name} stopped. The end of {child.log_path}:\n{child.read_log_tail()}")
        if time.monotonic() > deadline:
            raise UserError(f"{description} took more than {timeout_seconds:.0f} s")
        time.sleep(0.1)
