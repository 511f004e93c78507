"""`HybridModel`, which is to replace Megatron's `GPTModel`, takes a recipe and syncs as that does."""

from dataclasses import replace

import pytest
import torch
from megatron.core.extensions.transformer_engine import HAVE_TE
from megatron.core.models.hybrid.hybrid_block import HybridStack, HybridStackSubmodules
from megatron.core.models.hybrid.hybrid_model import HybridModel
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer import ModuleSpec
from megatron.core.transformer.identity_op import IdentityFuncOp, IdentityOp

from megatron_nvfp4 import apply_recipe
from megatron_nvfp4.checkpoints.hugging_face import HuggingFaceSource
from megatron_nvfp4.models import describe_model
from megatron_nvfp4.sync import WeightSync, export_checkpoint
from megatron_nvfp4.trainer.build.initial_weights import fill_weights, stored_weights
from megatron_nvfp4.trainer.build.layers import RMSNorm
from megatron_nvfp4.trainer.build.spec import block_spec
from megatron_nvfp4.trainer.ranks import current_device
from tests.support.models import config_of, layout, megatron_model, save_model_of
from tests.support.plugin_engine import PluginEngine
from tests.support.ranks import run_on_ranks
from tests.sync.cases import Recorder, as_bytes, assert_same, tensors_in

pytestmark = pytest.mark.filterwarnings("ignore::megatron_nvfp4.checkpoints.export.ExportWarning")

CONFIG = config_of("qwen3_moe")


def stack_spec(config):
    """Megatron's own needs TransformerEngine. Without it, each of our layers is cut in two."""
    if HAVE_TE:
        from megatron.core.models.hybrid.hybrid_layer_specs import hybrid_stack_spec

        return hybrid_stack_spec
    layer = block_spec(config).layer_specs[0]

    def without(norm, block, residual):
        absent = {norm: IdentityOp, block: IdentityOp, residual: IdentityFuncOp}
        return replace(layer, submodules=replace(layer.submodules, **absent))

    stack = HybridStackSubmodules(
        attention_layer=without("pre_mlp_layernorm", "mlp", "mlp_bda"),
        moe_layer=without("input_layernorm", "self_attention", "self_attn_bda"),
        final_norm=RMSNorm,
    )
    return ModuleSpec(HybridStack, submodules=stack)


def hybrid_like(gpt, weights):
    stages = gpt.config.pipeline_model_parallel_size
    model = HybridModel(
        replace(gpt.config, num_layers=8, moe_layer_freq=1),
        stack_spec(gpt.config),
        gpt.vocab_size,
        gpt.max_sequence_length,
        "|".join(["*E" * (4 // stages)] * stages),
        pre_process=gpt.pre_process,
        post_process=gpt.post_process,
        position_embedding_type="rope",
        rotary_base=gpt.rotary_base,
        pg_collection=ProcessGroupCollection.use_mpu_process_groups(),
    ).to(current_device())
    shapes = describe_model(CONFIG)
    fill_weights([model], shapes, stored_weights(HuggingFaceSource(weights, shapes)))
    return model


def sync_both_classes(weights, sizes):
    """For each class: what an engine without the plugin got, one with it, and the trainer's logprobs."""
    results = []
    with layout(**sizes) as parallel:
        [gpt] = megatron_model(CONFIG, parallel, weights)
        for model in (gpt, hybrid_like(gpt, weights)):
            plan = apply_recipe(model, "nvfp4-rl", quiet=True)
            plain, plugin = Recorder(check="probe"), PluginEngine(CONFIG, "nvfp4-rl")
            with WeightSync(model, plan, [plain, plugin], CONFIG) as sync:
                assert sync.update().checks == ("probe", "digest")
            results.append((plain.received, plugin.contents(), plain.probe and plain.probe.logprobs))
    return results


def check(results, weights):
    export_checkpoint(weights, weights.with_name("export"), "nvfp4-rl")
    (_, of_gpt, expected), (received, of_hybrid, logprobs) = results
    assert_same(received, as_bytes(tensors_in(weights.with_name("export"))))
    assert_same(of_hybrid, of_gpt)
    assert (torch.tensor(logprobs) - torch.tensor(expected)).abs().mean() < 0.1 * HAVE_TE + 1e-6


@pytest.mark.long
def test_on_stages_and_expert_ranks(tmp_path):
    weights = save_model_of(tmp_path / "model", CONFIG)
    check(run_on_ranks(4, sync_both_classes, weights, {"pipeline": 2, "expert": 2})[0], weights)


@pytest.mark.gpu
def test_on_a_gpu(tmp_path):
    weights = save_model_of(tmp_path / "model", CONFIG)
    check(sync_both_classes(weights, {}), weights)
