import pytest

from megatron_nvfp4.errors import Diverged
from megatron_nvfp4.rl.gap_limit import GapLimit


def lines(gaps):
    return [{"step": step, "quantization_gap": gap} for step, gap in enumerate(gaps, 1)]


def run(gaps, earlier=(), growth=4):
    limit = GapLimit(growth, lines(earlier))
    for line in lines(gaps):
        limit.check(line)


@pytest.mark.parametrize(
    "gaps", [[0.17, 0.46, 0.2, 0.46], [0.001, 0.002, 0.001, 0.15], [None, 0.3, None, 0.4]]
)
def test_the_gaps_of_sound_runs_pass(gaps):
    run(gaps)


@pytest.mark.parametrize(
    ("gaps", "earlier"),
    [([0.02, 0.45], []), ([0.2, 0.2, 0.2, 0.5, 0.7, 0.9], []), ([0.45], [0.02, 0.02, 0.03, 0.2, 0.2])],
)
def test_a_jump_or_a_creep_stops_the_run_also_after_a_resume(gaps, earlier):
    with pytest.raises(Diverged, match=f"Step {len(gaps)}: .* not saved"):
        run(gaps, earlier)
    run(gaps, earlier, growth=None)
