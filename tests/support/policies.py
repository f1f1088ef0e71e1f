"""A peft model that stands in for a trainer's policy. Its steps change the adapter's weights in place."""

import peft
import torch

from outrider import LoRARequest

from . import zoo
from .logprobs import PROMPT


class Policy:
    def __init__(self, target, vocab_size=None, **options):
        torch.manual_seed(0)
        model = zoo.load(target)
        if vocab_size:
            model.resize_token_embeddings(vocab_size, mean_resizing=False)
        options = {"r": 3, "lora_alpha": 5, "target_modules": list(zoo.ALL_LINEAR), **options}
        self.model = peft.get_peft_model(model, zoo.lora_config(model, **options)).eval()
        self._start = {weight: weight.detach().clone() for weight in self.model.parameters() if weight.requires_grad}
        self.num_steps = 0

    @torch.no_grad()
    def step(self, name="policy", **fields):
        """Gives the adapter new random weights, and returns the request for them under the next id."""
        self.num_steps += 1
        generator = torch.Generator().manual_seed(self.num_steps)
        for weight, start in self._start.items():
            weight.copy_(start + 0.12 * torch.randn(weight.shape, generator=generator))
        return self.request(name, self.num_steps, **fields)

    def tensors(self):
        return peft.get_peft_model_state_dict(self.model)

    def request(self, name, number, **fields):
        fields = {"peft_config": self.model.peft_config["default"], "tensors": self.tensors(), **fields}
        return LoRARequest(name, number, **fields)

    @torch.no_grad()
    def assert_wrote(self, sample, prompt=PROMPT):
        """Checks that a greedy sample with log-probabilities is what peft computes from the present weights."""
        logits = self.model(torch.tensor([prompt + sample.token_ids]), use_cache=False).logits[0]
        expected = logits[len(prompt) - 1 : -1].log_softmax(-1).max(-1)
        assert sample.token_ids == expected.indices.tolist()
        got = [table[token].logprob for token, table in zip(sample.token_ids, sample.logprobs, strict=True)]
        torch.testing.assert_close(torch.tensor(got), expected.values, atol=5e-4, rtol=0)
