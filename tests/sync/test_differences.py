"""Engines with the serving plugin get each byte from its owner, and after the first update only changes."""

import logging

import pytest
import torch
import torch.distributed as dist

from megatron_nvfp4 import InputError, RunError
from megatron_nvfp4.models import plan_model
from megatron_nvfp4.sync import WeightSync
from tests.support.models import config_of, layout, megatron_model
from tests.support.plugin_engine import PluginEngine
from tests.support.ranks import run_on_ranks
from tests.sync.cases import Recorder, nudge, write_recipe

CONFIG, RECIPE = config_of("qwen3_moe"), "nvfp4-rl"
EVERY_LINEAR = "extends: nvfp4-w4a16\nrules: [{layers: 0-2, precision: nvfp4}]"
SMALL = {"bucket_bytes": 20_000, "staging_bytes": 70_000}


def bytes_of(recorder):
    return {name: data for name, (_, _, data) in recorder.received.items()}


@pytest.fixture
def chunks():
    with layout():
        yield megatron_model(CONFIG)


def sync_of(chunks, *engines, recipe=RECIPE, **options):
    return WeightSync(chunks, plan_model(recipe, CONFIG), engines, CONFIG, **options)


def whole_update(chunks):
    with sync_of(chunks, recorder := Recorder()) as sync:
        sync.update()
    return bytes_of(recorder)


def two_updates(family, recipe, sizes, folder):
    config = config_of(family)
    with layout(**sizes) as parallel:
        chunks, recorder = megatron_model(config, parallel), Recorder()
        engines = [PluginEngine(config, recipe, 2), PluginEngine(config, recipe, folder=folder)]
        with WeightSync(chunks, plan_model(recipe, config), [*engines, recorder], config, **SMALL) as sync:
            for step in range(2):
                nudge(chunks, seed=step)
                result = sync.update()
                assert result.in_full == (not step, not step, True)
                assert dist.get_rank() or engines[0].contents() == engines[1].contents() == bytes_of(recorder)
    return result


@pytest.mark.parametrize(
    ("family", "recipe", "ranks", "sizes"),
    [
        ("qwen2_moe", EVERY_LINEAR, 2, {"tensor": 2, "expert_tensor": 2}),
        ("qwen3_moe", "mxfp8", 2, {"expert": 2}),
        ("granitemoe", RECIPE, 4, {"tensor": 2, "expert": 2, "pipeline": 2, "virtual_stages": 2}),
    ],
)
def test_owners_and_differences_give_the_bytes_of_a_gathered_update(tmp_path, family, recipe, ranks, sizes):
    recipe = write_recipe(tmp_path, recipe) if ":" in recipe else recipe
    results = run_on_ranks(ranks, two_updates, family, recipe, sizes, tmp_path / "disk", timeout=100)
    assert {result.checks for result in results} == {("digest", "digest", "none")}
    assert all(results[0].bytes_by_rank)
    assert len(list((tmp_path / "disk").iterdir())) == 1


def traffic_of_eight(config):
    with layout(expert=4) as parallel:
        chunks, engine = megatron_model(config, parallel), PluginEngine(config, RECIPE, 2)
        with WeightSync(chunks, plan_model(RECIPE, config), [engine], config) as sync:
            first = sync.update()
            nudge(chunks)
            return first.bytes_by_rank, sync.update().bytes_by_rank


@pytest.mark.long
def test_none_of_eight_ranks_sends_twice_the_mean():
    for sent in run_on_ranks(8, traffic_of_eight, config_of("qwen3_moe", hidden_size=256, vocab_size=2048))[
        0
    ]:
        print(sent, max(sent) * 8 / sum(sent))
        assert max(sent) <= 2 * sum(sent) / 8


@pytest.mark.parametrize("base", ["device", "host"])
def test_bytes_sent_is_what_the_disk_holds_and_follows_what_changed(chunks, tmp_path, base):
    engine, sizes = PluginEngine(CONFIG, RECIPE, folder=tmp_path), []
    with sync_of(chunks, engine, base=base) as sync:
        for share in (0, 0, 0.01, 1):
            nudge(chunks, share)
            sizes.append(sync.update().bytes_sent)
            assert sizes[-1] == sum(path.stat().st_size for path in tmp_path.rglob("*.update"))
            assert engine.contents() == whole_update(chunks)
    assert sizes[1] == 0 < sizes[2] < sizes[0] / 10 < sizes[3] <= sizes[0]


def test_after_a_release_the_next_update_is_still_a_difference(chunks):
    engine, recorder = PluginEngine(CONFIG, RECIPE), Recorder()
    with sync_of(chunks, engine, recorder) as sync:
        for step in range(3):
            nudge(chunks, seed=step)
            assert sync.update().in_full == (not step, True)
            assert engine.contents() == bytes_of(recorder) == whole_update(chunks)
            sync.release()


def test_a_full_update_can_be_asked_for(chunks):
    with sync_of(chunks, PluginEngine(CONFIG, RECIPE)) as sync:
        first, second, third = sync.update(), sync.update(full=True), sync.update()
    assert second.bytes_sent == first.bytes_sent and second.in_full == (True,) and third.bytes_sent == 0


def test_a_setting_turns_differences_off(chunks):
    with sync_of(chunks, PluginEngine(CONFIG, RECIPE), delta=False) as sync:
        first, second = sync.update(), sync.update()
    assert first.bytes_sent == second.bytes_sent and second.in_full == (True,)


def test_an_engine_s_rank_is_sent_only_its_own_experts(chunks):
    sizes = []
    for ranks in (1, 2):
        with sync_of(chunks, PluginEngine(CONFIG, RECIPE, ranks)) as sync:
            sizes.append(sync.update().bytes_sent)
    assert sizes[1] < 1.1 * sizes[0]


@pytest.mark.parametrize(("staging", "sent_while_paused"), [(2**30, False), (50_000, True)])
def test_the_transfer_comes_before_the_pause_if_it_fits(chunks, staging, sent_while_paused):
    engine = PluginEngine(CONFIG, RECIPE)
    with sync_of(chunks, engine, bucket_bytes=20_000, staging_bytes=staging) as sync:
        sync.update()
    pause = engine.log.index("pause")
    assert "receive" in engine.log[:pause] and ("receive" in engine.log[pause:]) == sent_while_paused


def test_a_restarted_engine_and_a_late_one_get_everything_and_the_others_do_not(chunks):
    steady, restarted, late = (PluginEngine(CONFIG, RECIPE) for _ in range(3))
    with sync_of(chunks, steady, restarted) as sync:
        sync.update()
        restarted.restart()
        sync.add_engine(late)
        nudge(chunks)
        assert sync.update().in_full == (False, True, True)
    assert steady.contents() == restarted.contents() == late.contents() == whole_update(chunks)


def test_a_flipped_byte_fails_the_digest_and_is_repaired(chunks, caplog):
    engine = PluginEngine(CONFIG, RECIPE, 2)
    with sync_of(chunks, engine) as sync, caplog.at_level(logging.WARNING):
        sync.update()
        held = engine.ranks[1].parameter_map.by_name["model.layers.1.mlp.experts.{expert}.up_proj.weight"][0]
        held.tensor[1, 5, 7] ^= 1
        assert sync.update().in_full == (True,)
    assert (
        "1 of" in caplog.text and "layers.1.mlp.experts.{expert}.up_proj.weight on its rank 1" in caplog.text
    )
    assert engine.contents() == whole_update(chunks)


def test_an_engine_that_cannot_hold_its_bytes_stays_paused(chunks):
    engine = PluginEngine(CONFIG, RECIPE)
    rank = engine.ranks[0]
    rank.after_writing = lambda: rank.parameter_map.all[0].tensor.zero_()
    with sync_of(chunks, engine) as sync, pytest.raises(RunError, match="digests differ"):
        sync.update()
    assert engine.paused and rank.refuses and engine.version is None


@pytest.mark.parametrize(
    ("config", "recipe", "message"),
    [
        (CONFIG, "nvfp4-w4a16", "computes routed_experts.fc1 of layer 0 with"),
        (CONFIG, "bf16", "with BF16, and the trainer with weights in"),
        (CONFIG | {"vocab_size": 140}, RECIPE, "in another shape or type"),
        (CONFIG | {"num_experts": 2}, RECIPE, "in another shape or type"),
    ],
)
def test_another_recipe_or_model_is_refused_before_the_pause(chunks, config, recipe, message):
    engine = PluginEngine(config, recipe)
    with pytest.raises(InputError, match=message):
        sync_of(chunks, engine)
    assert not engine.paused


@pytest.mark.gpu
@pytest.mark.parametrize("base", ["device", "host"])
def test_differences_on_a_gpu(chunks, tmp_path, base):
    engine = PluginEngine(CONFIG, RECIPE, 2, folder=tmp_path, device="cuda")
    with sync_of(chunks, engine, base=base) as sync:
        for step in range(3):
            nudge(chunks, seed=step)
            assert sync.update().in_full == (not step,)
            assert engine.contents() == whole_update(chunks)


@pytest.mark.gpu
def test_a_release_frees_the_base_copy(chunks, tmp_path):
    with sync_of(chunks, PluginEngine(CONFIG, RECIPE, folder=tmp_path, device="cuda")) as sync:
        sent = sync.update().bytes_sent
        for step in range(2):
            nudge(chunks, seed=step)
            assert sync.update().in_full == (False,)
            held = torch.cuda.memory_allocated()
            sync.release()
            assert held - torch.cuda.memory_allocated() > 0.8 * sent
            assert sync.update().bytes_sent == 0
