"""Each reason why a GPU cannot be used has its own message."""

import subprocess
import sys

import pytest
import torch

from outrider import ConfigError
from outrider.model import driver, host


@pytest.mark.parametrize(
    ("built_for", "supported", "said"),
    [
        (None, (13, 0), "it is a CPU build; install a CUDA build"),
        ("13.0", None, r"driver \(libcuda.so.1\) was not found; install it.*LD_LIBRARY_PATH"),
        (
            "13.0",
            (12, 8),
            "too old .* supports CUDA 12.8; install driver 580 or later, or a build of torch for CUDA 12",
        ),
        ("12.8", (12, 2), "shows it none; check `nvidia-smi` and CUDA_VISIBLE_DEVICES"),
    ],
)
def test_a_missing_gpu_names_its_cause_and_remedy(monkeypatch, built_for, supported, said):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.version, "cuda", built_for)
    monkeypatch.setattr(driver, "driver_cuda_version", lambda: supported)
    with pytest.raises(ConfigError, match=said):
        host.use_device("cuda")


@pytest.mark.skipif(sys.platform != "linux", reason="the driver is a Linux library")
def test_the_version_is_read_from_the_drivers_library(tmp_path, monkeypatch):
    source = b"int cuDriverGetVersion(int *version) { *version = 12080; return 0; }"
    subprocess.run(["cc", "-shared", "-x", "c", "-o", tmp_path / "driver.so", "-"], input=source, check=True)
    monkeypatch.setattr(driver, "_LIBRARY", str(tmp_path / "driver.so"))
    assert driver.driver_cuda_version() == (12, 8)
    monkeypatch.setattr(driver, "_LIBRARY", str(tmp_path / "absent.so"))
    assert driver.driver_cuda_version() is None


def test_a_card_in_exclusive_mode_names_the_shared_draft(monkeypatch):
    def refuse(_):
        raise RuntimeError("CUDA error: CUDA-capable device(s) is/are busy or unavailable")

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "set_device", refuse)
    with pytest.raises(ConfigError, match=r"exclusive compute mode.*draft_placement='separate'"):
        host.use_device("cuda")


def test_each_purpose_takes_one_stream_however_often_it_is_asked_for(monkeypatch):
    monkeypatch.setattr(torch.cuda, "Stream", lambda device: object())
    card = torch.device("cuda:99")
    streams = {host.side_stream(card, purpose) for purpose in ("loading", "capture") * 40}
    host.side_stream.cache_clear()
    assert len(streams) == 2
