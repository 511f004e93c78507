"""Bitwise mode on real TransformerEngine modules, which Megatron builds wherever TE is installed."""

from functools import partial
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch

from megatron_nvfp4 import apply_recipe
from megatron_nvfp4.models import read_model_config
from megatron_nvfp4.trainer.build import gated_delta, spec
from tests.interop.te.check_backend import TOKENS
from tests.support.models import megatron_model, save_hugging_face_model, with_every_expert, with_long_memory

pytestmark = pytest.mark.usefixtures("blackwell")


@pytest.mark.parametrize("family", ["qwen2_moe", "qwen3_next"])
def test_they_give_the_logits_of_the_modules_that_equal_the_sampler(tmp_path, monkeypatch, family):
    with patch("torch.cuda.is_available", lambda: False):
        weights = with_long_memory(save_hugging_face_model(tmp_path, family, **with_every_expert(family)))
    build = partial(megatron_model, read_model_config(weights), weights=weights, use_cpu_initialization=True)
    [model] = build()
    assert any("extensions.transformer_engine" in type(part).__module__ for part in model.modules())
    monkeypatch.setattr(spec, "HAVE_TE", False)
    monkeypatch.setattr(gated_delta, "te", SimpleNamespace(HAVE_TE=False))
    [portable] = build()
    assert not any("extensions.transformer_engine" in type(part).__module__ for part in portable.modules())
    for one in (model, portable):
        apply_recipe(one, "nvfp4-rl", backend="reference", bitwise=True)
    logits = model(TOKENS, None, None)
    assert torch.equal(logits, portable(TOKENS, None, None))
    logits.float().logsumexp(-1).sum().backward()
    assert all(parameter.grad.isfinite().all() and parameter.grad.any() for parameter in model.parameters())
