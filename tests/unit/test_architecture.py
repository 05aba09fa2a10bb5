"""Rules of the source's structure that the import contracts in `pyproject.toml` can't express."""

import sys
from pathlib import Path

import grimp

ROOT = Path(__file__).parents[2]


def test_models_imports_only_numpy_numba_and_torch():
    graph = grimp.build_graph("swingstream.models", include_external_packages=True, cache_dir=None)
    packages = {module.partition(".")[0] for module in graph.modules}
    assert packages - sys.stdlib_module_names == {
        "swingstream",
        "numpy",
        "numba",
        "llvmlite",
        "torch",
    }  # numba brings llvmlite


def test_only_state_package_builds_redis_keys_or_runs_scripts():
    paths = [path for layer in ("app", "batch", "streams") for path in (ROOT / layer).rglob("*.py")]
    accesses = "state.connection.client", "state.get_key(", "state.run_script("
    accessing_paths = [path for path in paths if any(access in path.read_text() for access in accesses)]
    assert accessing_paths and all(path.is_relative_to(ROOT / "streams/state") for path in accessing_paths)
