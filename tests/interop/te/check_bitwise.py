"""Bitwise mode on real TransformerEngine modules, which Megatron builds wherever TE is installed."""

import pytest
import torch

from megatron_nvfp4 import apply_recipe
from megatron_nvfp4.trainer.build import spec
from tests.interop.te.check_backend import TOKENS, te_model
from tests.support.models import config_of, megatron_model

pytestmark = pytest.mark.usefixtures("blackwell")


def test_they_give_the_logits_of_the_modules_that_equal_the_sampler(monkeypatch):
    model = te_model()
    monkeypatch.setattr(spec, "HAVE_TE", False)
    [portable] = megatron_model(config_of("qwen2_moe"), use_cpu_initialization=True)
    assert not any("extensions.transformer_engine" in type(part).__module__ for part in portable.modules())
    for one in (model, portable):
        apply_recipe(one, "nvfp4-rl", backend="reference", bitwise=True)
    logits = model(TOKENS, None, None)
    assert torch.equal(logits, portable(TOKENS, None, None))
    logits.float().logsumexp(-1).sum().backward()
    assert all(parameter.grad.isfinite().all() and parameter.grad.any() for parameter in model.parameters())
