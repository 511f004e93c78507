import pytest
import torch

from megatron_nvfp4.numerics.warm_up import ExpertLinear, _jobs
from tests.numerics.cases import NUMERICS


@pytest.mark.parametrize("after_swiglu", [False, True])
@pytest.mark.parametrize("numerics", NUMERICS.values(), ids=NUMERICS)
def test_every_job_that_compiles_a_kernel_is_a_valid_call(numerics, after_swiglu, device):
    jobs = _jobs(ExpertLinear(128, 256, numerics, after_swiglu), torch.float32, torch.device(device))
    assert len([job() for job in jobs]) >= 4
