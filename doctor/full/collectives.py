"""The stage `collectives` runs each collective of a step in a group of one rank, eagerly and in a CUDA graph.

NCCL refuses two ranks on one card, so this shows that the calls work, but does not test the links between cards.
"""

import os
import tempfile
from collections.abc import Callable
from functools import partial

import psutil
import torch
from torch import Tensor

from ...model.collectives import Collectives, Rendezvous
from .comparing import check_equal, in_graph
from .stage import Skip, Stage


def _on_copy(call: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    return call(x.clone()).view_as(x)


def _keep_to_loopback() -> None:
    """Keeps NCCL and gloo on loopback. They open sockets even for one rank, and would pick an external interface."""
    interfaces = psutil.net_if_stats().items()
    loopback = next((name for name, stats in interfaces if stats.isup and name in ("lo", "lo0")), None)
    if loopback is None:
        raise Skip("it needs a loopback interface")
    os.environ["NCCL_SOCKET_IFNAME"] = os.environ["GLOO_SOCKET_IFNAME"] = loopback


def _check_calls(stage: Stage, group: Collectives) -> None:
    library = "NCCL" if stage.device.type == "cuda" else "gloo"
    x = stage.normal(64, stage.scale.target.hidden_size).float()
    in_layers: dict[str, Callable[[Tensor], Tensor]] = {
        "all-gather": group.all_gather,
        "all-reduce": group.all_reduce,
        "all-to-all": partial(group.all_to_all, lengths=[len(x)]),
    }
    for name, call in in_layers.items():
        with stage.check(f"{library}'s {name}"):
            check_equal(_on_copy(call, x), x, "one rank's result and its input")
    with stage.check(f"{library}'s gather"):  # Only the LM head gathers, and it runs outside the graphs.
        check_equal(torch.cat(group.gather(x)), x, "one rank's result and its input")
    for name, call in in_layers.items():
        with stage.check(f"NCCL's {name} in a graph"):
            stage.require_gpu()
            check_equal(in_graph(stage, partial(_on_copy, call, x)), x, "one rank's result and its input")


def run(stage: Stage) -> None:
    _keep_to_loopback()
    with tempfile.TemporaryDirectory() as folder:
        _check_calls(stage, Collectives(stage.device, Rendezvous("127.0.0.1", folder).address, rank=0, size=1))
