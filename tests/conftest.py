"""Fixtures shared by all tests. Kafka and Redis are real servers, started once per session."""

import os
import pickle
import sys
import uuid
from pathlib import Path

import pytest

sys.path.insert(0, str(Path(__file__).parent / "support"))

os.environ.setdefault("OMP_NUM_THREADS", "1")  # the models here are small, and many processes share the cores
# Test servers are too short-lived to benefit from Java's optimising JIT compiler, or from verifying each class.
os.environ.setdefault(
    "JAVA_TOOL_OPTIONS", "-XX:TieredStopAtLevel=1 -XX:+UnlockDiagnosticVMOptions -XX:-BytecodeVerificationRemote"
)

import checkout  # noqa: F401

LONGEST_FILES = {"test_faults", "test_up", "test_checkpoints", "test_mixed_faults", "test_spark"}
DATA_DIRECTORY = Path(__file__).parents[2] / "shared" / "data"


@pytest.fixture(scope="session")
def data():
    if not DATA_DIRECTORY.exists():
        pytest.skip(f"the public logs are not in {DATA_DIRECTORY}")
    return DATA_DIRECTORY


@pytest.fixture(scope="session")
def redis_url(tmp_path_factory):
    from local_servers import RedisServer

    with RedisServer(tmp_path_factory.mktemp("redis")) as server:
        yield server.url


@pytest.fixture(scope="session")
def kafka(tmp_path_factory):
    from local_servers import KafkaServer

    with KafkaServer(tmp_path_factory.mktemp("kafka")) as server:
        yield server


@pytest.fixture(scope="session")
def cluster_url(tmp_path_factory):
    from local_servers import RedisCluster

    with RedisCluster(tmp_path_factory.mktemp("cluster"), replicas=False) as cluster:
        yield cluster.url


@pytest.fixture
def new_state(redis_url, tmp_path):
    """Return a factory of `RedisState` objects, each with a unique key prefix."""
    from swingstream.streams.config import Settings
    from swingstream.streams.state.client.redis_state import RedisState

    return lambda **settings: RedisState(
        Settings(**{"redis": redis_url, "prefix": uuid.uuid4().hex, "dir": tmp_path} | settings)
    )


@pytest.fixture(scope="session")
def shop():
    from swingstream.batch.simulated_shop import simulate_shop

    return simulate_shop(1_600_000_000_000, session_count=1200)


@pytest.fixture(scope="session")
def shop_dataset(shop):
    from swingstream.batch.dataset import Dataset
    from swingstream.streams.schema.item import validate_item
    from swingstream.streams.schema.tables import to_event_table

    return Dataset.from_tables(
        [to_event_table(shop.events)], [validate_item(dict(item), [0, 0], None) for item in shop.items]
    )


@pytest.fixture(scope="session")
def trained(shop_dataset, tmp_path_factory, worker_id):
    """The shop's ranker and its training report. The first xdist worker that needs them trains for the others."""
    from filelock import FileLock

    from swingstream.batch.training.train import train_model
    from swingstream.streams.config import Settings

    worker_directory = tmp_path_factory.getbasetemp()
    path = (worker_directory if worker_id == "master" else worker_directory.parent) / "trained.pickle"
    with FileLock(f"{path}.lock"):
        if not path.exists():
            trained_model = train_model(shop_dataset, Settings(item_feature=("price", "brand")))
            del trained_model.ranker.engine  # a cached property that can't be pickled
            path.write_bytes(pickle.dumps(trained_model))
    return pickle.loads(path.read_bytes())


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """Run each file, and all of `shared_system`, on one xdist worker, so that their fixtures are built once."""
    if config.pluginmanager.has_plugin("xdist"):
        items.sort(key=lambda item: item.path.stem not in LONGEST_FILES)  # so that no worker ends long after the others
        for item in items:
            path = item.path.parent if item.path.parent.name == "shared_system" else item.path
            item.add_marker(pytest.mark.xdist_group(f"{path.parent.name}-{path.stem}"))
