"""Whatever befalls a series of updates, an engine serves one published version or stays paused."""

import random
from contextlib import suppress

import pytest

from megatron_nvfp4 import RunError
from megatron_nvfp4.models import plan_model
from megatron_nvfp4.sync import WeightSync
from tests.support.mishaps import MISHAPS, Mishap
from tests.support.models import config_of, layout, megatron_model
from tests.support.plugin_engine import PluginEngine
from tests.sync.cases import Recorder, nudge

CONFIG, RECIPE = config_of("qwen3_moe", num_hidden_layers=2), "nvfp4-rl"


def pass_on(request, forward):
    return forward(request)


class Series:
    def __init__(self, chunks, folder):
        self._chunks, self.earlier = chunks, []
        self.engines = [PluginEngine(CONFIG, RECIPE, ranks, folder=folder, timeout=0.2) for ranks in (2, 1)]
        self._published = {}
        self.sync = self._sync_to(self.engines, 0)

    def update(self):
        """A failed update's number is used again, so two sets of weights may have gone out under it."""
        with self._sync_to([recorder := Recorder()], 0) as whole:
            whole.update()
        self.weights = {name: data for name, (_, _, data) in recorder.received.items()}
        self._published.setdefault(self.sync.version + 1, []).append(self.weights)
        return self.sync.update()

    def replace_sender(self):
        self.sync.close()
        self.sync = self._sync_to(self.engines, self.sync.version)

    def check(self):
        for engine in self.engines:
            if engine.version and not engine.paused:
                assert not any(rank.refuses for rank in engine.ranks)
                assert engine.contents() in self._published[engine.version]

    def _sync_to(self, engines, version):
        sizes = {"bucket_bytes": 30_000, "staging_bytes": 50_000}
        return WeightSync(self._chunks, plan_model(RECIPE, CONFIG), engines, CONFIG, version=version, **sizes)


@pytest.mark.long
@pytest.mark.parametrize("seed", range(3))
def test_an_engine_never_serves_mixed_weights_and_the_next_update_heals_it(tmp_path, seed):
    chance, failures, differences = random.Random(seed), 0, 0
    with layout():
        series = Series(chunks := megatron_model(CONFIG), tmp_path)
        for step in range(20):
            nudge(chunks, chance.choice([0, 0.01, 0.5]), step)
            engine, kind = chance.choice(series.engines), chance.choice([*MISHAPS, "restart", "none"])
            if kind == "restart":
                restart_at = chance.choice(["begin", "receive", "commit", "accept"])

                def restart(request, forward, engine=engine, action=restart_at):
                    if request["action"] == action:
                        engine.intercept = pass_on
                        engine.restart()
                        engine.paused = action in ("commit", "accept")  # it has no version yet
                    return forward(request)

                engine.intercept = restart
            elif kind != "none":
                engine.intercept = Mishap(kind, chance, series.earlier)
            if kind == "sender killed":
                for each in series.engines:
                    each.halt = lambda: None
            before = series.sync.version
            with suppress(RunError):
                differences += not all(series.update().in_full)
            failures += series.sync.version == before
            series.check()
            for each in series.engines:
                each.intercept = pass_on
                vars(each).pop("halt", None)
            if kind == "sender killed":
                series.replace_sender()
            if chance.random() < 0.6:
                version = series.update().version
                for each in series.engines:
                    assert (each.version, each.paused) == (version, False)
                    assert each.contents() == series.weights
        series.sync.close()
    assert failures >= 4 and differences >= 1
