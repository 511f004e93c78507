"""PyTorch in place of the compiled kernels that SGLang's gated delta layers call."""

from itertools import pairwise

import sgl_kernel.mamba
import torch
from sglang.kernels.ops.attention.fla import fused_norm_gate
from sglang.srt.arg_groups import mamba_hook
from torch.nn import functional

from megatron_nvfp4.targets.bitwise import bitwise_from_environment


def convolve(
    x, weight, bias, activation, conv_states, has_initial_state, cache_indices, query_start_loc, **_
):
    """`x` is [channels, tokens]. A state holds a sequence's last inputs."""
    outputs, kept = [], weight.shape[1] - 1
    for row, (start, stop) in enumerate(pairwise(query_start_loc.tolist())):
        state = conv_states[cache_indices[row]]
        inputs = torch.cat([state * has_initial_state[row], x[:, start:stop]], 1)
        state.copy_(inputs[:, -kept:])
        outputs.append(functional.conv1d(inputs.float(), weight.float()[:, None], bias, groups=len(weight)))
    return functional.silu(torch.cat(outputs, 1)).to(x.dtype)


def convolve_step(x, states, weight, bias, activation, conv_state_indices):
    edges, started = torch.arange(len(x) + 1), torch.ones(len(x), dtype=torch.bool)
    return convolve(x.T, weight, bias, activation, states, started, conv_state_indices, edges).T.contiguous()


def gates(log_decay, a, b, bias):
    return (-log_decay.float().exp() * functional.softplus(a.float() + bias))[None], b.sigmoid()[None]


def delta_rule(q, k, v, g, beta, initial_state, cu_seqlens, initial_state_indices, **_):
    """Token by token. Inputs are [1, tokens, heads, width], and a state is [heads, values, keys]."""
    copies, out = v.shape[2] // q.shape[2], torch.empty_like(v)
    q, k = (x[0].float().repeat_interleave(copies, 1) for x in (q, k))
    q, k = (x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt() for x in (q, k))
    for slot, (start, stop) in zip(
        initial_state_indices.tolist(), pairwise(cu_seqlens.tolist()), strict=True
    ):
        state = initial_state[slot].float()
        for token in range(start, stop):
            state = state * g[0, token, :, None, None].exp()
            change = (v[0, token] - (state * k[token, :, None]).sum(-1)) * beta[0, token, :, None]
            state = state + change[..., None] * k[token, :, None]
            out[0, token] = (state * q[token, :, None]).sum(-1) / q.shape[-1] ** 0.5
        initial_state[slot] = state
    return out, None, None


def delta_step(*, A_log, dt_bias, a, b, initial_state_source, **inputs):
    g, beta = gates(A_log, a, b, dt_bias)
    return delta_rule(g=g, beta=beta, initial_state=initial_state_source, **inputs)[0]


def split_projections(qkvz, ba, key_heads, value_heads, key_width, value_width):
    qkv, z = qkvz.split([qkvz.shape[1] - value_heads * value_width, value_heads * value_width], 1)
    return [part.contiguous() for part in (qkv, z.unflatten(1, (value_heads, -1)), *ba.chunk(2, 1))]


def norm_queries_and_keys(queries_and_gates, keys, query_gain, key_gain, eps, width, heads):
    queries, gate = queries_and_gates.unflatten(1, (heads, 2, width)).unbind(2)
    pairs = ((queries, query_gain), (keys.unflatten(1, (-1, width)), key_gain))
    normal = [functional.rms_norm(x.float(), (width,), gain.float() + 1, eps) for x, gain in pairs]
    return *(x.to(keys.dtype).contiguous() for x in normal), gate.contiguous()


def gated_norm(x, gate, gain, bias, activation, eps, **_):
    normal = functional.rms_norm(x.float(), gain.shape, gain.float(), eps)
    return (normal * functional.silu(gate.float())).to(x.dtype)


def install():
    # Only for bitwise mode's layers: these kernels here take no snapshots of their states.
    mamba_hook._platform_supports_mamba_cache_extra_buffer = bitwise_from_environment
    fused_norm_gate.rms_norm_gated = gated_norm
    vars(sgl_kernel.mamba).update(
        causal_conv1d_fn_cpu=convolve,
        causal_conv1d_update_cpu=convolve_step,
        chunk_gated_delta_rule_cpu=delta_rule,
    )
    vars(torch.ops.sgl_kernel).update(
        fused_gdn_gating_cpu=gates,
        fused_sigmoid_gating_delta_rule_update_cpu=delta_step,
        fused_sigmoid_mul_cpu=lambda x, gate: x.mul_(gate.sigmoid().view_as(x)),
        fused_qk_gemma_rmsnorm_cpu=None,  # imported, and called only by attention without a gate
        fused_qk_gemma_rmsnorm_with_gate_cpu=norm_queries_and_keys,
        fused_qkvzba_split_reshape_cat_contiguous_cpu=split_projections,
    )
