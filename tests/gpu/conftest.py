from importlib.util import find_spec

import pytest


@pytest.fixture(
    params=[pytest.param("cpu", marks=pytest.mark.slow), pytest.param("cuda", marks=pytest.mark.gpu)]
)
def device(request):
    """On CPU ranks these tests run at a tiny size, to debug them. Their processes take minutes to start."""
    return request.param


@pytest.fixture
def has_te():
    """Megatron builds TransformerEngine's modules wherever that is installed."""
    return find_spec("transformer_engine") is not None
