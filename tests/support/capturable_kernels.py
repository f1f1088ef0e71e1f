"""These kernels run in CUDA graphs' stand-in as Triton's do, but fast enough for tests with many steps."""

import torch

from outrider.model.kernels.operands import PLAIN_ATTENTION, Rows
from outrider.model.kernels.reference import Kernels

from .strict_graphs import launch


class CapturableKernels(Kernels):
    """The reference kernels, made capturable: each that would synchronize is one launch, and padding is skipped."""

    is_capturable = True

    def linear(self, x, weight, bias=None):
        y = x.new_empty(len(x), weight.out_features)
        linear = super().linear
        launch(lambda: y.copy_(linear(x, weight, bias)))
        return y

    def expert_linear(self, x, weight, routing, bias=None):
        y = x.new_empty(len(routing.experts), weight.out_features)
        expert_linear = super().expert_linear
        launch(lambda: y.copy_(expert_linear(x, weight, routing, bias)))
        return y

    def add_expert_lora(self, *operands):
        add_expert_lora = super().add_expert_lora
        launch(lambda: add_expert_lora(*operands))

    def add_lora(self, *operands):
        add_lora = super().add_lora
        launch(lambda: add_lora(*operands))

    def attention(self, qkv, cache, rope, rows, window, options=PLAIN_ATTENTION):
        y = qkv.new_empty(len(qkv), options.num_heads(qkv, cache) * cache.shape[-1])
        attention = super().attention

        def attend():
            if (real := rows.positions >= 0).any():
                spans = None if rows.spans is None else rows.spans[real]
                real_rows = Rows(rows.positions[real], rows.sequences[real], rows.block_tables, spans)
                y[real] = attention(qkv[real], cache, rope, real_rows, window, options)

        launch(attend)
        return y

    def gated_delta(self, inputs, weights, cache, rows):
        y = inputs.new_empty(len(inputs), weights.spec.value_size)
        gated_delta = super().gated_delta
        launch(lambda: y.copy_(gated_delta(inputs, weights, cache, rows)))
        return y

    def mask_tokens(self, *operands):
        mask_tokens = super().mask_tokens
        launch(lambda: mask_tokens(*operands))

    def scale_and_cut(self, *operands):
        scale_and_cut = super().scale_and_cut
        launch(lambda: scale_and_cut(*operands))

    def shard_argmax(self, scores, keys, first_id):
        outputs = (keys.new_empty(len(scores)), scores.new_empty(len(scores)), scores.new_empty(len(scores)))
        shard_argmax = super().shard_argmax
        launch(lambda: list(map(torch.Tensor.copy_, outputs, shard_argmax(scores, keys, first_id))))
        return outputs
