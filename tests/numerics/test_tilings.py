"""`tune`, and the file in which it keeps a GPU's tilings."""

import json

import pytest
import torch

from megatron_nvfp4 import InputError

pytest.importorskip("triton")
from megatron_nvfp4.numerics.kernels.gpu.tiles import Tiling
from megatron_nvfp4.numerics.kernels.gpu.tilings import tilings, tuned_file
from tests.numerics.offline_gpu import gpu_kernels


@pytest.fixture(autouse=True)
def _own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    yield
    tilings.cache_clear()


def test_stored_tilings_win_where_they_still_fit_and_a_damaged_file_is_named():
    device = torch.device("cpu")
    with gpu_kernels(8):
        file, defaults = tuned_file(device), tilings(device)
        wide = {"wide": Tiling(64, 128, 64, 4, 3)}
        mine = defaults | wide | {"decode": Tiling(16, 64, 128, 4, 2)}
        without_group = {job: tiling for job, tiling in mine.items() if job != "group"}  # as 0.2.0 wrote
        file.parent.mkdir()
        for version, stored in ((2, mine), (1, mine), (1, without_group)):
            file.write_text(json.dumps({"version": version, "tilings": stored}))
            tilings.cache_clear()
            assert tilings(device) == (mine if version == 2 else defaults | wide)
        for text in ("{", "[]", json.dumps({"version": 3, "tilings": mine})):
            file.write_text(text)
            tilings.cache_clear()
            with pytest.raises(InputError, match="Delete the file"):
                tilings(device)


@pytest.mark.gpu
def test_tuning_replaces_a_slow_tiling_and_passes_over_one_that_does_not_fit(monkeypatch):
    from megatron_nvfp4.study import tune

    device = torch.device("cuda", 0)
    good = tilings(device)["decode"]
    tilings(device)["decode"] = good._replace(rows=64, stages=1)
    monkeypatch.setattr(tune, "CANDIDATES", {"decode": [good._replace(stages=40), good]})
    [(_, winner, gain)] = tune.tune(device)
    tilings.cache_clear()
    assert winner == good and gain > 1
    assert tuned_file(device).exists() and tilings(device)["decode"] == good
