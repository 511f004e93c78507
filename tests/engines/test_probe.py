"""The probe's limit follows from the run's own first weights."""

import pytest
import torch

from megatron_nvfp4 import RunError
from megatron_nvfp4.engines.probe import LogprobCheck, ProbeLimit

RANDOM = torch.Generator().manual_seed(0)
LOGPROBS = torch.randn(4, 64, generator=RANDOM) * 2.5 - 14
PROBE = LogprobCheck([], LOGPROBS.tolist())


def off_by(nats):
    return (LOGPROBS + torch.randn(4, 64, generator=RANDOM) * nats / 0.8).tolist()


@pytest.mark.parametrize(("sound", "spoiled"), [(0.01, 0.3), (0.35, 0.9), (0.8, 1.8)])
def test_a_model_s_own_noise_passes_again_and_again_and_more_does_not(sound, spoiled):
    limit = ProbeLimit("The server", None)
    for _ in range(300):
        limit.require_close(PROBE, off_by(sound))
    with pytest.raises(RunError, match="nats from the trainer's"):
        limit.require_close(PROBE, off_by(spoiled))


def test_the_first_update_is_held_to_the_weights_that_the_server_loaded_itself():
    limit = ProbeLimit("The server", None)
    limit.note_start(PROBE, off_by(0.05))
    with pytest.raises(RunError):
        limit.require_close(PROBE, off_by(0.4))


@pytest.mark.parametrize("start", [LOGPROBS.flip(0), LOGPROBS * torch.nan])
def test_a_start_on_other_weights_neither_refuses_sound_ones_nor_admits_unrelated_ones(start):
    limit = ProbeLimit("The server", None)
    limit.note_start(PROBE, start.tolist())
    with pytest.raises(RunError):
        limit.require_close(PROBE, start.tolist())
    limit.require_close(PROBE, off_by(0.8))


def test_a_tolerance_takes_its_place():
    limit = ProbeLimit("The server", 0.5)
    limit.require_close(PROBE, off_by(0.01))
    limit.require_close(PROBE, off_by(0.4))
    with pytest.raises(RunError, match=r"the limit is 0\.5"):
        limit.require_close(PROBE, off_by(0.7))
