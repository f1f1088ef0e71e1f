import pytest
import ray
from ray.util.placement_group import placement_group_table

from support.processes import actors
from support.serving import eventually


@pytest.fixture
def everything_is_given_back(ray_cluster):
    yield
    eventually(lambda: not actors() and ray.available_resources().get("CPU") == ray.cluster_resources()["CPU"])
    assert {group["state"] for group in placement_group_table().values()} <= {"REMOVED"}
