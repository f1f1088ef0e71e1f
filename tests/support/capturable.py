"""The reference kernels with a GPU back end's manners. They take traffic that is too much for Triton's interpreter."""

import torch

from outrider.model.kernels.operands import Rows
from outrider.model.kernels.reference import Kernels

from .strict_graphs import launch


class CapturableKernels(Kernels):
    """Each kernel that would read the device from the host is one launch instead, and padding rows are skipped."""

    is_capturable = True

    def linear(self, x, weight, bias=None):
        y, linear = x.new_empty(len(x), weight.out_features), super().linear
        launch(lambda: y.copy_(linear(x, weight, bias)))
        return y

    def add_lora(self, y, first_column, x, stack, slots):
        add_lora = super().add_lora
        launch(lambda: add_lora(y, first_column, x, stack, slots))

    def attention(self, qkv, cache, rope, rows, window):
        y, attention = qkv.new_empty(len(qkv), qkv.shape[1] - 2 * cache.shape[1] * cache.shape[-1]), super().attention

        def attend():
            if (real := rows.positions >= 0).any():
                own = Rows(rows.positions[real], rows.sequences[real], rows.block_tables)
                y[real] = attention(qkv[real], cache, rope, own, window)

        launch(attend)
        return y

    def argmax(self, scores, keys):
        outputs, argmax = (
            (scores.new_empty(len(scores), dtype=torch.int64), scores.new_empty(len(scores))),
            super().argmax,
        )
        launch(lambda: [output.copy_(own) for output, own in zip(outputs, argmax(scores, keys), strict=True)])
        return outputs
