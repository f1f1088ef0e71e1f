import pytest
import ray
from ray.util.placement_group import placement_group_table

from support.processes import actors
from support.serving import eventually


@pytest.fixture(scope="module")
def wait_until_released(ray_cluster):
    """Returns a function that waits until no engine holds an actor, a CPU or a placement group."""

    def wait():
        eventually(lambda: not actors() and ray.available_resources().get("CPU") == ray.cluster_resources()["CPU"])
        assert {group["state"] for group in placement_group_table().values()} <= {"REMOVED"}

    return wait


@pytest.fixture
def everything_is_released(wait_until_released):
    yield
    wait_until_released()
