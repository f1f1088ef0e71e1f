"""The real scheduler and runners on given kernels, with no Ray."""

from outrider.api.engine.resolve import resolve
from outrider.core.config import SchedulerConfig
from outrider.core.options import EngineOptions
from outrider.core.requests import AdapterRef, Request, Stopping
from outrider.doctor.local import LocalWorkers
from outrider.model.adapters.reader import read_adapter

from .environment import DEVICE

LENGTH = 7 if DEVICE == "cpu" else 40  # The interpreter takes a second for a step.


class Setup:
    def __init__(self, kernels, model, draft=None, method="draft_model", draft_tokens=2, **options):
        fixed = {"adaptive": False, "quantization": "none", "num_speculative_tokens": draft_tokens}
        speculation = {"method": method, "model": str(draft), **fixed} if draft else {"method": "none"}
        options = {"dtype": "float32", "enable_lora": True, "max_loras": 2, **options}
        self.config = config = resolve(EngineOptions(model=model, speculative_config=speculation, **options)).config
        self.workers = LocalWorkers(kernels, config.target, config.draft)
        self.planned = SchedulerConfig(32, 16, 256, 4, 64, True, 2, config.options.speculation, config.draft_spec)

    def adapter(self, folder):
        if folder is None:
            return None
        weights = read_adapter(folder, self.config.target)
        return AdapterRef(str(folder), weights, weights.vocab_size, weights.invocation_ids, weights.changes_prefix)

    def generate(self, *cases, length=LENGTH):
        """Each case is a prompt, sampling settings and an adapter's folder."""
        requests = [
            Request(number, tuple(prompt), sampling, Stopping(length), adapter=self.adapter(folder))
            for number, (prompt, sampling, folder) in enumerate(cases)
        ]
        return self.workers.generate(self.planned, requests)
