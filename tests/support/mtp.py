"""Qwen's MTP head in plain torch around transformers' own decoder layer, and checkpoints that hold one.

transformers has no class for the head. This one keeps no cache, and shares no code with the engine.
"""

import copy
import json

import torch
from safetensors.torch import save_file
from torch import nn

from . import reference
from .speculators import best_token
from .twins import WEIGHTS, edit_tensors

_SPECULATORS_MODULES = {
    "pre_fc_norm_embedding": "token_layernorm",
    "pre_fc_norm_hidden": "hidden_layernorm",
    "fc": "input_proj",
    "norm": "final_layernorm",
}


class Head(nn.Module):
    """A random head for the model in a folder. Its parameters have the published names, without "mtp."."""

    def __init__(self, target, seed=0):
        super().__init__()
        self.target = target
        decoder = self._decoder
        config = copy.deepcopy(decoder.config)
        config.layer_types = ["full_attention"] * config.num_hidden_layers
        norm = type(decoder.norm)
        self.pre_fc_norm_embedding = norm(config.hidden_size, config.rms_norm_eps)
        self.pre_fc_norm_hidden = norm(config.hidden_size, config.rms_norm_eps)
        self.fc = nn.Linear(2 * config.hidden_size, config.hidden_size, bias=False)
        self.layers = nn.ModuleList([type(decoder.layers[0])(config, 0)])
        self.norm = norm(config.hidden_size, config.rms_norm_eps)
        torch.manual_seed(seed)
        for name, parameter in self.named_parameters():
            noise = torch.randn_like(parameter)
            parameter.data = parameter.data + 0.3 * noise if "norm" in name else noise / parameter.shape[-1] ** 0.5

    @property
    def _model(self):
        return reference._model(self.target, None)

    @property
    def _decoder(self):
        return getattr(self._model.model, "language_model", self._model.model)

    def forward(self, states, next_ids, positions=None, visible=None):
        """Returns the head's own states, [texts, rows, hidden]. By default, the rows are those of a causal text."""
        length = next_ids.shape[1]
        positions = (torch.arange(length) if positions is None else positions).expand_as(next_ids)
        visible = torch.ones(length, length, dtype=torch.bool).tril() if visible is None else visible
        embedded = self._decoder.embed_tokens.weight.detach()[next_ids]
        x = self.fc(torch.cat([self.pre_fc_norm_embedding(embedded), self.pre_fc_norm_hidden(states)], dim=-1))
        has_three_axes = self._decoder.config.model_type.startswith("qwen3_5")
        rope = self._decoder.rotary_emb(x, positions.expand(3, -1, -1) if has_three_axes else positions)
        mask = torch.zeros(1, 1, length, length).masked_fill(~visible, -torch.inf)
        return self.norm(self.layers[0](x, position_embeddings=rope, attention_mask=mask))

    def logits(self, states):
        return states @ self._model.lm_head.weight.detach().T

    @torch.no_grad()
    def target_states(self, texts, adapter=None):
        """Returns the input of the target's LM head, [texts, tokens, hidden]."""
        model = reference._model(self.target, adapter)
        result = model(torch.tensor(texts), output_hidden_states=True)
        torch.testing.assert_close(self.logits(result.hidden_states[-1]), result.logits, atol=1e-4, rtol=1e-4)
        return result.hidden_states[-1]

    @torch.no_grad()
    def propose(self, text, states, k, allowed=None):
        """Returns the k greedy tokens after `text`. `states` are the target's, for this text or a longer one."""
        states = states[:, : len(text) - 1]
        proposal = []
        for _ in range(k):
            newest = self(states, torch.tensor([[*text[1:], *proposal]]))[:, -1:]
            proposal.append(best_token(self.logits(newest[0, 0]), allowed))
            states = torch.cat([states, newest], dim=1)
        return proposal

    def two_depths(self, states, texts):
        """Returns the logits of the first and the second guess after each position, if the first guess is right."""
        length = texts.shape[1] - 3
        first = self(states[:, :length], texts[:, 1:-2])
        # A row of the second guess sees the target's positions up to its own start, and itself.
        causal = torch.ones(length, length).tril()
        visible = torch.cat([torch.cat([causal, 0 * causal], 1), torch.cat([causal, torch.eye(length)], 1)]).bool()
        positions = torch.cat([torch.arange(length), torch.arange(length) + 1])
        next_ids = torch.cat([texts[:, 1:-2], texts[:, 2:-1]], 1)
        second = self(torch.cat([states[:, :length], first], 1), next_ids, positions, visible)[:, length:]
        return self.logits(first), self.logits(second)

    def tensors(self, prefix="mtp."):
        return {prefix + name: tensor for name, tensor in self.state_dict().items()}

    def save_with_target(self, zoo, prefix="mtp."):
        """Returns a copy of the target's folder that ships this head."""
        folder = zoo.copy(self.target)
        edit_tensors(folder, self.tensors(prefix))
        return folder

    def save_alone(self, folder, speculative_tokens=3):
        """Saves the head in the layout of the speculators library, whose converter leaves a placeholder in the file."""
        tensors = {"verifier_lm_head.weight": torch.full_like(self._model.lm_head.weight, torch.nan)}
        for name, tensor in self.state_dict().items():
            module, _, rest = name.removeprefix("layers.0.").partition(".")
            tensors[f"mtp_layers.0.{_SPECULATORS_MODULES.get(module, module)}.{rest}"] = tensor
        config = {
            "architectures": ["MTPDraftModel"],
            "speculators_model_type": "mtp",
            "speculators_config": {"proposal_methods": [{"speculative_tokens": speculative_tokens}]},
            "num_nextn_predict_layers": 1,
            "transformer_layer_config": self._decoder.config.to_diff_dict(),
        }
        folder.mkdir(exist_ok=True)
        (folder / "config.json").write_text(json.dumps(config))
        save_file(tensors, folder / WEIGHTS)
        return folder
