import argparse
import importlib
import os
import platform
import tempfile
from pathlib import Path

DEFAULT_BENCHMARKS = ("swing", "commands", "dmr", "pipeline", "throughput", "ingest", "backfill", "live")
OPTIONAL_BENCHMARKS = (
    "experiments",
    "feed",
    "audience",
    "kinds",
    "cold",
    "limits",
    "cluster",
    "scale",
    "spark",
    "diginetica",
    "globo",
    "beauty",
    "pages",
    "impressions",
    "objectives",
    "skew",
    "ablation",
)

parser = argparse.ArgumentParser(prog="python -m benchmarks")
parser.add_argument("data", type=Path, help="the directory of public logs")
parser.add_argument(
    "names", nargs="*", help=f"default: {' '.join(DEFAULT_BENCHMARKS)}; also: {' '.join(OPTIONAL_BENCHMARKS)}"
)
parser.add_argument("--work", type=Path, help="keeps trained models and simulated logs between runs")
parser.add_argument(
    "--baseline", default="", help="a git revision that `throughput`, `live` and `cold` measure as well"
)
arguments = parser.parse_args()
os.environ["BENCHMARK_BASELINE"] = arguments.baseline

print(f"{os.cpu_count()} cores, {platform.machine()}, Python {platform.python_version()}")
with tempfile.TemporaryDirectory() as temporary_directory:
    work_directory = (arguments.work or Path(temporary_directory)).resolve()
    work_directory.mkdir(parents=True, exist_ok=True)
    for name in arguments.names or DEFAULT_BENCHMARKS:
        print(f"\n== {name}", flush=True)
        for line in importlib.import_module(f"benchmarks.{name}").run(arguments.data.resolve(), work_directory):
            print(line, flush=True)
