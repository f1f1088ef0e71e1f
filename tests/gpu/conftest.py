"""These tests run under Triton's interpreter, or with `make test-gpu` on a GPU. Only test_ray.py needs Ray."""

import pytest

from support.environment import DEVICE

# isort: split
import torch

from support.zoo import Zoo

pytest.importorskip("triton")


@pytest.fixture(scope="session")
def device():
    from outrider.model.host import use_device

    return use_device(DEVICE)


@pytest.fixture(scope="session")
def kernels(device):
    from outrider.model.kernels.select import open_triton

    return open_triton(device, torch.float32)


@pytest.fixture(autouse=True)
def _stand_ins_on_cpu(monkeypatch):
    if DEVICE == "cpu":
        from support import interpreter
        from support.strict_graphs import StrictRecorder

        interpreter.adjust(monkeypatch)
        monkeypatch.setattr(
            "outrider.model.graphs.new_recorder", lambda k: StrictRecorder() if k.is_capturable else None
        )


@pytest.fixture(scope="session")
def zoo(tmp_path_factory):
    return Zoo(tmp_path_factory.mktemp("zoo"))
