import logging
from pathlib import Path

import pytest

import support.environment  # noqa: F401

# isort: split
from outrider import LLM
from outrider.cluster.connection import connected
from support import local
from support.zoo import Zoo


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Groups the tests for xdist. A file's tests stay together, to share its fixtures.

    The tests in tests/cluster and those marked `starts_ray` form one group, so that their clusters run one at a time.
    """
    for item in items:
        starts_ray = item.path.parent.name == "cluster" or item.get_closest_marker("starts_ray")
        item.add_marker(pytest.mark.xdist_group("ray" if starts_ray else item.path.stem))


@pytest.fixture(scope="session")
def zoo(tmp_path_factory):
    return Zoo(tmp_path_factory.mktemp("zoo"))


@pytest.fixture(scope="session")
def target(zoo):
    return zoo.model()


@pytest.fixture
def engine():
    """Starts engines in this process. When the test ends, each is checked for leaks and closed."""
    started = []

    def start(model, interface=LLM, **options):
        started.append(local.start(interface, model, **options))
        return started[-1]

    yield start
    for llm in started:
        with llm:
            local.check_idle(llm)


@pytest.fixture(autouse=True)
def _unset_logging_level():
    """Keeps the level that an earlier test's command has set from adding lines to this test's caplog."""
    logging.getLogger("outrider").setLevel(logging.NOTSET)


@pytest.fixture
def in_process(monkeypatch):
    """Makes the commands start their engines in this process. Returns the list of the engines that they start."""
    started = []

    def start(config):
        started.append(recording_engine := local.RecordingEngine(config))
        return recording_engine

    monkeypatch.setattr("outrider.api.engine.launch.RayEngine", start)
    return started


@pytest.fixture(scope="module")
def ray_cluster():
    """Starts one private Ray, which all of a module's engines share."""
    with connected():
        yield


@pytest.fixture(scope="session")
def shared():
    folder = Path(__file__).parents[2] / "shared"
    if not (folder / "prompts").is_dir():
        pytest.skip("needs the benchmark prompts and adapter, in a folder named shared beside the checkout")
    return folder
