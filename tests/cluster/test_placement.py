import pytest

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
    options, nodes = EngineOptions(model="m", tensor_parallel_size=2), [{"CPU": 2, "GPU": count} for count in gpus]
    device = choose_device(options, nodes)
    assert device == ("cuda" if any(gpus) else "cpu")
    assert lay_out(options, True, device, nodes, sum(gpus)).bundles() == bundles
