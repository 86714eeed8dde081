"""The layers of a block, and the parts that they share.

Each layer's file has the settings that a family chooses, and the layer that their `load` returns. `source` gives a
layer its tensors, `state` its KV cache or recurrent state, and `batch` the tokens of a step.

A step is recorded and replayed, so a layer's call may use only fused ops and views. It takes normalised tokens, and
returns in fp32 the sum of its result and the residual.
"""
