"""Settings that must be made before torch, Triton or Ray is imported."""

import os
import sys

from hypothesis import settings

DEVICE = os.environ.get("OUTRIDER_TEST_DEVICE", "cpu")

os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
# peft imports bitsandbytes, which would then fetch a kernel from the hub. It is sent to a folder without one instead.
os.environ["LOCAL_KERNELS"] = f"kernels-community/quantization-bitsandbytes={os.path.dirname(__file__)}"
os.environ["RAY_ADDRESS"] = "local"  # A test must never join the developer's own cluster.
os.environ["RAY_DATA_USAGE_DISABLED"] = "1"
if DEVICE == "cpu":
    os.environ["TRITON_INTERPRET"] = "1"

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
