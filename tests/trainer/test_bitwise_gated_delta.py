"""Qwen3-Next and Qwen3.5 in bitwise mode are transformers' models, and have the ordinary gradients.

Both sides share the kernels, so each comparison is also shown to see faults in them.
"""

from contextlib import nullcontext
from dataclasses import replace
from functools import partial

import pytest
import torch
from transformers import AutoModelForCausalLM

from megatron_nvfp4 import InputError, RunError, apply_recipe
from megatron_nvfp4.decoder.gated_delta import DeltaHeads
from megatron_nvfp4.models import read_model_config
from megatron_nvfp4.numerics.bitwise import dense, operators
from megatron_nvfp4.sampler.fixed_shapes import FixedShapes
from megatron_nvfp4.trainer.bitwise import attention, delta_check
from megatron_nvfp4.trainer.bitwise import gated_delta as in_megatron
from megatron_nvfp4.trainer.ranks import current_device
from megatron_nvfp4.trainer.sequences import SequenceLayout
from tests.support.models import (
    config_of,
    megatron_model,
    save_hugging_face_model,
    with_every_expert,
    with_long_memory,
)
from tests.trainer.test_bitwise_sampler import kl_from_transformers

pytestmark = pytest.mark.usefixtures("one_rank")

LENGTHS = [2, 70, 24, 32]
TOKENS = torch.randint(131, (sum(LENGTHS),), generator=torch.Generator().manual_seed(1))
# BF16 moves these models more than the others: transformers' own BF16 pass is 1.5e-4 from its float32 one.
# A right model gives up to 2e-4 and 0.08. The faults below give a KL of 1.5e-3 or more.
MEAN_KL, GRADIENT_ERROR = 4e-4, 0.12


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    def save(family):
        return with_long_memory(
            save_hugging_face_model(tmp_path_factory.mktemp(family), family, **with_every_expert(family))
        )

    return {family: save(family) for family in ("qwen3_next", "qwen3_5_moe_text")}


def trained(folder, packed, bitwise=True):
    """The model, and its logprobs of the whole vocabulary."""
    [model] = megatron_model(read_model_config(folder), weights=folder)
    apply_recipe(model, "bf16", bitwise=bitwise, quiet=True)
    batch = SequenceLayout.of(LENGTHS, packed)
    logits = model(batch.arrange(TOKENS, 0), None, None, packed_seq_params=batch.packing)
    return model, logits[batch.places >= 0].double().log_softmax(-1).cpu()


@torch.no_grad()
def trainer_kl(folder, packed):
    theirs = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, experts_implementation="eager")
    expected = (
        torch.cat([theirs(own[None]).logits[0] for own in TOKENS.split(LENGTHS)]).double().log_softmax(-1)
    )
    return (expected.exp() * (expected - trained(folder, packed)[1])).sum(-1).mean()


def gradient_errors(folder, packed):
    gradients = []
    for model, logprobs in (trained(folder, packed, bitwise) for bitwise in (True, False)):
        logprobs.gather(1, TOKENS.roll(-1)[:, None]).sum().backward()
        gradients.append({name: parameter.grad.float() for name, parameter in model.named_parameters()})
    ours, ordinary = gradients
    return {name: float((ours[name] - grad).norm() / grad.norm()) for name, grad in ordinary.items()}


@pytest.mark.parametrize(("family", "packed"), [("qwen3_next", True), ("qwen3_5_moe_text", False)])
def test_the_trainer_is_transformers_with_the_ordinary_gradients(folders, family, packed):
    assert trainer_kl(folders[family], packed) < MEAN_KL
    errors = gradient_errors(folders[family], packed)
    assert all(error < GRADIENT_ERROR for error in errors.values()), errors


@pytest.mark.parametrize("family", ["qwen3_next", "qwen3_5_moe_text"])
def test_prefill_and_cached_decoding_are_transformers(folders, monkeypatch, family):
    assert kl_from_transformers(folders[family], monkeypatch).mean(0).max() < MEAN_KL


def changed(owner, name, place, change):
    """A fault by which a function gets another value for one argument."""

    def install(monkeypatch):
        right = getattr(owner, name)
        monkeypatch.setattr(
            owner, name, lambda *a, **k: right(*a[:place], change(a[place]), *a[place + 1 :], **k)
        )

    return install


def without_oldest(taps):
    return taps * (torch.arange(taps.shape[1], device=taps.device) > 0)


FAULTS = {
    "rate of decay": changed(operators, "delta_rule", 5, lambda log_rate: log_rate + 0.2),
    "bias of decay": changed(operators, "delta_rule", 6, torch.ones_like),
    "strength of writing": changed(operators, "delta_rule", 3, lambda write: write * 0.8),
    "key head": changed(operators, "delta_rule", 1, lambda key: key.flip(1)),
    "window": changed(operators, "convolve", 1, without_oldest),
    "gate of the norm": changed(operators, "gated_norm", 1, lambda gate: gate * 0.9),
    "gain of the gated norm": changed(operators, "gated_norm", 2, torch.ones_like),
    "zero-centred gain": changed(operators, "rms_norm", 1, lambda gain: gain * 0.8),
    "gate of the attention": changed(attention, "gated", 1, lambda gate: gate * 0.5),
    "gate of the shared expert": changed(
        dense, "sigmoid", 0, lambda gate: gate * 0.5 if gate.shape[-1] == 1 else gate
    ),
    "boundary of a sequence": changed(in_megatron, "whole_batch", 0, lambda lengths: [sum(lengths)]),
}


@pytest.mark.long
@pytest.mark.parametrize("fault", FAULTS)
def test_the_trainer_s_comparison_sees_a_wrong(folders, monkeypatch, fault):
    FAULTS[fault](monkeypatch)
    assert trainer_kl(folders["qwen3_next"], True) > MEAN_KL


@pytest.mark.long
def test_the_gradients_comparison_sees_a_backward_that_joins_sequences(folders, monkeypatch):
    changed(in_megatron._Ordinary, "forward", 6, lambda edges: None)(monkeypatch)
    assert max(gradient_errors(folders["qwen3_next"], True).values()) > GRADIENT_ERROR


@pytest.mark.long
@pytest.mark.parametrize("lost", ["windows", "matrices"])
def test_the_sampler_s_comparison_sees_it_lose_its(folders, monkeypatch, lost):
    def forgetful(*arguments, right=FixedShapes._layer_states):
        states = right(*arguments)
        return replace(states, **{lost: torch.zeros_like(getattr(states, lost))})

    monkeypatch.setattr(FixedShapes, "_layer_states", forgetful)
    prefill, *steps = kl_from_transformers(folders["qwen3_next"], monkeypatch).mean(0)
    assert prefill < MEAN_KL < min(steps)


@pytest.mark.parametrize(
    "fault", [None, "rate of decay", "strength of writing", "window", "gate of the norm"]
)
def test_a_device_whose_kernels_differ_from_the_cpu_s_is_refused(monkeypatch, fault):
    faults = [fault, None]

    def sample(*arguments, right=delta_check._sample):
        with monkeypatch.context() as device:
            if own := faults.pop(0):
                FAULTS[own](device)
            return right(*arguments)

    monkeypatch.setattr(delta_check, "_sample", sample)
    with pytest.raises(RunError, match="gated delta kernels are wrong") if fault else nullcontext():
        delta_check.require_cpu_values.__wrapped__(DeltaHeads(128, 128, 2), 4, current_device())


def test_a_gated_delta_layer_that_is_not_understood_is_refused(monkeypatch):
    [model] = megatron_model(config_of("qwen3_next"))
    layer, apply = model.decoder.layers[0].self_attention, partial(apply_recipe, model, "bf16", bitwise=True)
    layer.conv1d.bias = torch.nn.Parameter(torch.zeros(len(layer.conv1d.weight), device=current_device()))
    with pytest.raises(InputError, match="the convolution's bias in layer 0"):
        apply()
    monkeypatch.delattr(type(layer).__base__, "pre_gated_delta_rule")
    with pytest.raises(InputError, match="gated delta layers of this release of Megatron"):
        apply()
