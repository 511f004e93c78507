"""The order of an update, its memory, and what it refuses."""

import os
import re
import threading
import time

import pytest
import torch
import torch.distributed as dist

from megatron_nvfp4 import InputError, RunError, apply_recipe
from megatron_nvfp4.models import plan_model
from megatron_nvfp4.sync import WeightSync
from megatron_nvfp4.sync.gather import Packer
from tests.support.models import config_of, layout, megatron_model
from tests.support.ranks import run_on_ranks
from tests.sync.cases import Recorder, assert_same

CONFIG = config_of("qwen3_moe")
SMALL = {"bucket_bytes": 40_000, "staging_bytes": 1}


@pytest.fixture
def model():
    with layout():
        chunks = megatron_model(CONFIG)
        yield chunks, apply_recipe(chunks, "nvfp4-rl", quiet=True)


def fail():
    raise RunError("The engine said no.")


def expert_weight(chunks, layer):
    return chunks[0].decoder.layers[layer].mlp.experts.linear_fc2.weight1.data


def test_buckets_are_bounded_and_reused(model):
    engine = Recorder()
    with WeightSync(*model, [engine], CONFIG, version=6, **SMALL) as sync:
        results = [sync.update(), sync.update()]
    assert [result.version for result in results] == [7, 8]
    assert len(engine.addresses) == 2 < results[0].transfers < len(engine.received) / 8
    assert max(engine.sizes) <= SMALL["bucket_bytes"]
    assert engine.steps[-3:] == ["finish", "publish", "close"]
    with pytest.raises(InputError, match="closed"):
        sync.update()


def test_what_fits_is_packed_before_the_pause(model):
    engine = Recorder()
    with WeightSync(*model, [engine], CONFIG, bucket_bytes=40_000) as sync:
        sync.update()
        before = engine.received
        engine.faults["begin"] = lambda: expert_weight(model[0], 2).zero_()
        sync.update()
    assert_same(engine.received, before)


def test_packing_goes_on_while_a_bucket_is_sent(model, monkeypatch):
    third_is_packed, fill = threading.Event(), Packer.fill
    monkeypatch.setattr(
        Packer, "fill", lambda self, index: (fill(self, index), index == 2 and third_is_packed.set())
    )
    engine = Recorder(send=lambda: len(engine.sizes) != 1 or third_is_packed.wait(5) or fail())
    with WeightSync(*model, [engine], CONFIG, **SMALL) as sync:
        sync.update()


@pytest.mark.parametrize(("layer", "value"), [(0, torch.nan), (1, -torch.inf), (3, torch.nan)])
def test_weights_that_are_not_finite_reach_no_engine(model, layer, value):
    engine = Recorder()
    with WeightSync(*model, [engine], CONFIG, **SMALL) as sync:
        expert_weight(model[0], layer)[5, 7] = value
        with pytest.raises(RunError, match=rf"layers\.{layer}\.mlp\.experts\.1\.down_proj\.weight holds NaN"):
            sync.update()
        assert engine.steps == ["connect"]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"num_experts": 8}, "router of layer 0 has shape"),
        ({"head_dim": 16}, "attention.proj of layer 0 has shape"),
        ({"vocab_size": 200}, "embedding has shape"),
        ({"num_hidden_layers": 5}, "different layers"),
        ({"tie_word_embeddings": True}, "disagree on tie_word_embeddings"),
        ({"attention_bias": True}, r"No rank holds model\.layers\.0\.self_attn\.q_proj\.bias"),
    ],
)
def test_a_config_of_another_model_is_refused(model, changes, message):
    engine = Recorder()
    with pytest.raises(InputError, match=message):
        WeightSync(*model, [engine], CONFIG | changes)
    assert engine.steps == ["close"]


def test_another_plan_or_type_is_refused(model):
    chunks, plan = model
    with pytest.raises(InputError, match="not the plan given"):
        WeightSync(chunks, plan_model("mxfp8", CONFIG), [Recorder()], CONFIG)
    with pytest.raises(InputError, match=r"torch\.float32"):
        WeightSync(chunks[0].float(), plan, [Recorder()], CONFIG)


def fail_at_each_step():
    with layout(expert=2) as parallel:
        chunks = megatron_model(CONFIG, parallel)
        sound, faulty = Recorder(0), Recorder(1)
        with WeightSync(chunks, plan_model("nvfp4-rl", CONFIG), [sound, faulty], CONFIG, **SMALL) as sync:
            mine = (sound, faulty)[dist.get_rank()]
            for version, step in enumerate(("begin", "send", "finish"), 1):
                faulty.faults = {step: fail}
                with pytest.raises(RunError, match=f"said no.\nVersion {version} was not published"):
                    sync.update()
                assert mine.steps[-1] == "halt" and mine.version == (version - 1 or None)
                faulty.faults = {}
                assert sync.update().version == mine.version == version
            if dist.get_rank() == 1:
                expert_weight(chunks, 2)[0, 0] = torch.nan
            with pytest.raises(RunError, match=r"experts\.3\.down_proj"):
                sync.update()
        return mine.received


def test_a_failure_at_one_engine_stops_all_and_a_retry_heals():
    assert_same(*run_on_ranks(2, fail_at_each_step, timeout=100))


def lose_a_rank(how, scratch):
    with layout(expert=2) as parallel:
        chunks = megatron_model(CONFIG, parallel)
        vanish = {"dies": lambda: os._exit(0), "hangs": lambda: (time.sleep(3.5), os._exit(0))}[how]
        engine, fill = Recorder(), Packer.fill
        sync = WeightSync(chunks, plan_model("nvfp4-rl", CONFIG), [engine], CONFIG, timeout=60, **SMALL)
        sync.update()
        sync = WeightSync(chunks, plan_model("nvfp4-rl", CONFIG), [engine], CONFIG, timeout=2, **SMALL)
        if dist.get_rank() == 1:
            Packer.fill = lambda self, index: vanish() if index == 4 else fill(self, index)
        with pytest.raises(RunError) as caught:
            sync.update()
        (scratch / "seen").write_text(f"{engine.steps[-2:]} {caught.value}")
        os._exit(0)


@pytest.mark.parametrize(("how", "cause"), [("dies", "closed|reset"), ("hangs", "imed out")])
def test_a_lost_rank_is_an_error_and_the_engine_stays_paused(tmp_path, how, cause):
    with pytest.raises(FileNotFoundError):  # neither rank lives to return a result
        run_on_ranks(2, lose_a_rank, how, tmp_path, timeout=100)
    assert re.match(
        rf"\['send', 'halt'\] Another trainer rank died.*({cause})", (tmp_path / "seen").read_text()
    )
