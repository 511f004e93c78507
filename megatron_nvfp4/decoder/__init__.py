"""Bitwise mode's forward pass, written once for the trainer and for every sampler.

A sampler supplies its modules and its KV cache to `forward.Decoder`. Megatron keeps its own loop over
the layers, and calls `attention`, `latent_attention`, `gated_delta` and `moe`. The kernels are those of
`numerics.bitwise`.
"""
