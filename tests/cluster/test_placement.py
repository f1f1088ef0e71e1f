"""The bundles that an engine asks Ray for, on clusters of several shapes."""

import pytest

from outrider import ConfigError
from outrider.cluster.placement import choose_device, lay_out
from outrider.core.options import EngineOptions


@pytest.mark.parametrize(
    ("gpus", "bundles"),
    [
        ([0], [{"CPU": 0.2}]),
        ([4], [{"CPU": 0.2, "GPU": 2}, {"CPU": 0.1, "GPU": 1}]),
        ([2], [{"CPU": 0.2, "GPU": 2}]),
        ([0, 1, 1, 1], [{"CPU": 0.1, "GPU": 1}, {"CPU": 0.1, "GPU": 1}, {"CPU": 0.1, "GPU": 1}]),
    ],
)
def test_ranks_that_fit_one_node_form_one_bundle(gpus, bundles):
    options = EngineOptions(model="m", tensor_parallel_size=2)
    nodes = [{"CPU": 2, "GPU": count} for count in gpus]
    device = choose_device(options, nodes)
    assert device == ("cuda" if any(gpus) else "cpu")
    assert lay_out(options, True, device, nodes, sum(gpus)).bundles() == bundles


BIG = "accelerator_type:Big"
SMALL = "accelerator_type:Small"
NODES = [{"CPU": 2, "GPU": 1, BIG: 1}, {"CPU": 2, "GPU": 1, BIG: 1}, {"CPU": 2, "GPU": 4, SMALL: 1}]


def typed(target=None, draft=None, **options):
    """Returns options that name these kinds of GPU."""
    speculation = {"model": "d", "accelerator_type": draft}
    return EngineOptions(model="m", accelerator_type=target, speculative_config=speculation, **options)


def kinds(options, nodes=NODES):
    """Returns the number of GPUs in each bundle, followed by their kind if one was named."""
    bundles = lay_out(
        options, True, choose_device(options, nodes), nodes, sum(n.get("GPU", 0) for n in nodes)
    ).bundles()
    return [(bundle["GPU"], *(name for name in bundle if ":" in name)) for bundle in bundles]


def test_target_and_draft_can_name_their_kinds_of_gpu():
    assert kinds(typed("Big", "Small", tensor_parallel_size=2)) == [(1, BIG), (1, BIG), (1, SMALL)]
    assert kinds(typed("Small", tensor_parallel_size=2)) == [(2, SMALL), (1,)]
    assert kinds(typed("Small", "Small", tensor_parallel_size=4)) == [(4, SMALL)]  # No GPU of that kind is spare.
    assert kinds(typed("Big", "Small"), [{"CPU": 1}]) == [(1, BIG), (1, SMALL)]  # The cluster has yet to grow.


def test_one_gpu_is_enough():
    assert kinds(typed(), NODES[:1]) == [(1,)]


def test_kinds_of_gpu_that_contradict_other_options_are_refused():
    with pytest.raises(ConfigError, match=r"'shared'.*'Small' and the target's is 'Big'"):
        typed("Big", "Small", draft_placement="shared")
    with pytest.raises(ConfigError, match="accelerator_type='Small' names a kind of GPU, but device is 'cpu'"):
        kinds(typed(draft="Small", device="cpu"))
