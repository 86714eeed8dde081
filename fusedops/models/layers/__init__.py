"""The layers of a block. Each file has the settings that a family chooses, and the layer that their `load` returns.

A step is recorded and replayed, so a layer's call may use only fused ops and views. It takes normalised tokens, and
returns in fp32 the sum of its result and the residual.
"""
