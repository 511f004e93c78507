"""DeepSeek's latent attention, with or without the indexer that makes it sparse."""

from dataclasses import replace
from typing import Any

from megatron.core.extensions import transformer_engine as te
from megatron.core.tensor_parallel import all_gather_last_dim_from_tensor_parallel_region
from megatron.core.transformer import ModuleSpec, multi_latent_attention
from megatron.core.transformer.identity_op import IdentityOp
from megatron.core.transformer.moe.moe_layer import MoELayer
from megatron.core.transformer.multi_latent_attention import MLASelfAttention
from torch import Tensor, nn

from megatron_nvfp4.trainer.build.layers import LayerNorm, RMSNorm, WholeLinear

# Only under "yarn" does the layer take a factor with its frequencies. `match_rotation` supplies both.
SETTINGS = {"rope_type": "yarn", "transformer_impl": "transformer_engine" if te.HAVE_TE else "local"}
# Megatron's usual spec fuses these norms into the next linear, and checkpoints name them so.
_FUSED_KEYS = {
    f"self_attention.{kind}_layernorm.": f"self_attention.linear_{kind}_up_proj.layer_norm_"
    for kind in ("q", "kv")
}


def with_latent_attention(layer: Any, config: Any) -> Any:
    """Changes the submodules of Megatron's MLA layer. The norms stand alone, as the indexer needs."""
    norm = te.TENorm if te.HAVE_TE else RMSNorm
    changes = {"q_layernorm": norm if config.q_lora_rank else IdentityOp, "kv_layernorm": norm}
    if te.HAVE_TE:
        changes |= dict.fromkeys(["linear_q_up_proj", "linear_kv_up_proj"], te.TEColumnParallelLinear)
    keys = dict(layer.sharded_state_dict_keys_map)
    if config.experimental_attention_variant == "dsa":
        changes["core_attention"] = _sparse_attention()
    else:
        keys |= _FUSED_KEYS
    if not te.HAVE_TE and getattr(layer.mlp, "func", None) is not MoELayer:
        keys["pre_mlp_layernorm."] = "mlp.linear_fc1.layer_norm_"
    parts = replace(layer.self_attention.submodules, **changes)
    attention = replace(layer.self_attention, module=LatentAttention, submodules=parts)
    return replace(layer, self_attention=attention, sharded_state_dict_keys_map=keys)


def _sparse_attention() -> ModuleSpec:
    from megatron.core.transformer.experimental_attention_variant import dsa

    linear, norm = (te.TELinear, te.TENorm) if te.HAVE_TE else (WholeLinear, LayerNorm)
    parts = dsa.DSAIndexerSubmodules(
        linear_wq_b=linear, linear_wk=linear, k_norm=norm, linear_weights_proj=linear
    )
    indexer = ModuleSpec(dsa.DSAIndexer, submodules=parts)
    return ModuleSpec(dsa.DSAttention, submodules=dsa.DSAttentionSubmodules(indexer=indexer))


class LatentAttention(MLASelfAttention):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if getattr(multi_latent_attention, "QuantizedTensor", ()) is None:
            multi_latent_attention.QuantizedTensor = ()  # without TE, Megatron calls isinstance(x, None)
        if not te.HAVE_TE and self.config.tensor_model_parallel_size > 1:
            self.linear_kv_down_proj.register_forward_hook(_own_tokens_whole)

    def _run_core_attention(
        self, query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any
    ) -> Any:
        """Megatron pads packed values to the queries' width, which would cut wider ones short."""
        run = self.core_attention if value.shape[-1] > query.shape[-1] else super()._run_core_attention
        return run(query, key, value, *args, **kwargs)

    def _resolve_qk_norm_config(self, submodules: Any) -> dict[str, Any]:
        """The spec as it stands. Megatron would give a full-rank query a norm that DeepSeek has not."""
        return vars(submodules)


def _own_tokens_whole(linear: nn.Module, _: Any, result: tuple[Tensor, None]) -> tuple[Tensor, None]:
    """From some columns of all tokens to all columns of this rank's tokens, as TE's linear gives them.

    Left to gather the columns itself, Megatron drops the other ranks' gradients of the shared rotary key.
    """
    group: Any = linear.tp_group
    whole = all_gather_last_dim_from_tensor_parallel_region(result[0], group=group)
    return whole.chunk(group.size())[group.rank()], None
