"""An engine that a user's actor has started leaves nothing behind, however that actor ends."""

import pytest
import ray
from ray.util.placement_group import placement_group_table

from outrider import LLM, SamplingParams
from outrider.cluster.group_keeper import remove_with_this_worker
from outrider.cluster.placement import BundleSlot, Layout, reserved
from support.processes import actors
from support.serving import eventually

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("everything_is_released")]


def keepers():
    return actors(names=["OwnGroupKeeper"])


def live_groups():
    return [group for group in placement_group_table().values() if group["state"] != "REMOVED"]


def test_a_killed_trainers_engine_frees_its_placement_group(target):
    @ray.remote(num_cpus=0, max_restarts=1)
    class Trainer:
        def roll_out(self, model):
            self.llm = LLM(model, dtype="float32")
            params = SamplingParams(max_tokens=3, ignore_eos=True)
            return self.llm.generate([5, 6], params, use_tqdm=False)[0].outputs[0].token_ids

        def reserve_and_release(self):
            with reserved(Layout((BundleSlot(0, 0.1),), None), 60, False, remove_with_this_worker):
                pass

    trainer = Trainer.remote()
    assert len(ray.get(trainer.roll_out.remote(target))) == 3
    assert len(live_groups()) == 1 and keepers()
    ray.kill(trainer, no_restart=False)
    eventually(lambda: not live_groups() and not keepers())

    ray.get(trainer.reserve_and_release.options(max_task_retries=-1).remote())
    eventually(lambda: not live_groups() and not keepers())
