"""Operating system helpers: atomic and durable file operations, and memory limits."""

import ctypes
import errno
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil
from filelock import FileLock, Timeout


def sync_path(path: Path) -> None:
    """Flush a file, or a directory's entries, to the disk."""
    try:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:
        # A directory may be write-only, or on a file system that can't sync directories.
        if error.errno not in (errno.EACCES, errno.EINVAL, errno.ENOTSUP) or not path.is_dir():
            raise


def create_directory(path: Path) -> None:
    """Create `path` and any missing parents durably."""
    if not path.is_dir():
        create_directory(path.parent)
        path.mkdir(exist_ok=True)
        sync_path(path.parent)


def remove_file(path: Path) -> None:
    """Delete `path` durably."""
    path.unlink()
    sync_path(path.parent)


@contextmanager
def write_file_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path that then replaces `path`. Readers never see a partial file, even if the writer dies."""
    create_directory(path.parent)
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".partial-") as temporary_directory, ExitStack() as stack:
        with suppress(OSError):  # a user's output path may be on a file system without locks
            stack.enter_context(FileLock(f"{temporary_directory}/lock"))
        partial_path = Path(temporary_directory) / "partial"
        yield partial_path
        sync_path(partial_path)
        partial_path.replace(path)
    sync_path(path.parent)


def remove_partial_files(directory: Path) -> None:
    """Remove the temporary files of killed writers. A live writer takes its lock before it writes anything."""
    for partial_path in directory.glob(".partial-*/partial"):
        with suppress(Timeout, FileNotFoundError), FileLock(partial_path.with_name("lock"), timeout=0):
            if partial_path.exists():
                shutil.rmtree(partial_path.parent, ignore_errors=True)


_CONTAINER_LIMIT_PATHS = (Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"))


def get_memory_limit_mb() -> int:
    """Return the machine's memory in MB, or the container's limit if that is lower."""
    limits = [path.read_text().strip() for path in _CONTAINER_LIMIT_PATHS if os.access(path, os.R_OK)]
    return min([psutil.virtual_memory().total, *(int(limit) for limit in limits if limit != "max")]) >> 20


def configure_malloc_thresholds() -> None:
    """Raise glibc's mmap and trim thresholds, so that freed memory is reused.

    By default, each large array's pages are released and faulted in again. That takes a sixth of the training time, and
    a quarter of the time of a batch with filters.
    """
    trim_threshold, mmap_threshold = -1, -3
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(mmap_threshold, 32 << 20)
        mallopt(trim_threshold, 256 << 20)
