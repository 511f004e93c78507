"""A rank that is given BF16 holds the bytes that `export` writes, and serves nothing that is not whole."""

import random
from types import SimpleNamespace

import pytest
import torch

from megatron_nvfp4 import InputError, RunError
from megatron_nvfp4.models import describe_model, plan_model
from megatron_nvfp4.packing import stream_packer
from megatron_nvfp4.packing.tensor_names import TensorNames
from megatron_nvfp4.serving.served_model import ServedModel, quantizes_without_flag
from megatron_nvfp4.serving.served_weights import ServedWeights
from megatron_nvfp4.sync import export_checkpoint
from megatron_nvfp4.targets.limits import Engine
from megatron_nvfp4.targets.settings import RECIPE_VARIABLE, ROLLOUT_VARIABLE
from megatron_nvfp4.transfer.digest_table import DigestTable
from megatron_nvfp4.transfer.message import RegionUpdate
from megatron_nvfp4.transfer.regions import as_bytes
from tests.support.models import config_of
from tests.support.plugin_engine import bare_model, contents_of
from tests.sync import cases
from tests.sync.cases import in_block_fp8, random_tensors, save, stacked, tensors_in, write_recipe

pytestmark = pytest.mark.filterwarnings("ignore::megatron_nvfp4.checkpoints.export.ExportWarning")

CONFIG = config_of("qwen3_moe")
GATE, UP = (f"model.layers.1.mlp.experts.2.{part}_proj.weight" for part in ("gate", "up"))
DENSE = (
    "extends: nvfp4-rl\nrules: [{layers: 0-1, modules: [attention.qkv, shared_experts], precision: nvfp4}]"
)


class Server:
    """The plugin's state on each rank, around parameters that compute nothing."""

    def __init__(self, checkpoint, ranks=1, device="cpu"):
        served = ServedModel.read(str(checkpoint), Engine())
        self.calls = []
        self.ranks = [self._rank(served, rank, ranks, device) for rank in range(ranks)]
        self.device = device

    def _rank(self, served, rank, ranks, device):
        def engine_s_loader(weights):
            names = TensorNames(served.shapes, state.parameter_map.wholes)
            self.calls.append([])
            for name, tensor in weights:
                self.calls[-1].append(name)
                region = state.parameter_map.wholes[names.read(name, tensor)[0].template]
                data = as_bytes(tensor.to(getattr(torch, region.dtype))[None])
                state.parameter_map.write(RegionUpdate(region, data))

        model = bare_model(served, rank, ranks).to(device)
        model.load_weights = engine_s_loader
        state = ServedWeights(model, SimpleNamespace(served=served, packed=[]), lambda _: (rank, ranks), rank)
        state.start()
        return state

    def send(self, tensors, bucket=7):
        """Through buffers that are overwritten after each call, as a framework's are."""
        tensors = list(tensors.items() if isinstance(tensors, dict) else tensors)
        for start in range(0, len(tensors), bucket):
            copies = [(name, one.to(self.device, copy=True)) for name, one in tensors[start : start + bucket]]
            for rank in self.ranks:
                rank.load(copies)
            for _, copy in copies:
                copy.zero_()
        return self

    def serve(self):
        for rank in self.ranks:
            rank.require_servable()
        return contents_of([rank.parameter_map for rank in self.ranks])


def exported(checkpoint, recipe):
    export_checkpoint(checkpoint, checkpoint.with_suffix(".export"), recipe)
    return {
        name: data
        for name, (*_, data) in cases.as_bytes(tensors_in(checkpoint.with_suffix(".export"))).items()
    }


def shuffled(tensors, seed=0):
    return random.Random(seed).sample(list(tensors.items()), len(tensors))


@pytest.fixture
def model(tmp_path, monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setenv(RECIPE_VARIABLE, "nvfp4-rl")
    tensors = {name: value * torch.rand(()) for name, value in random_tensors(CONFIG).items()}
    return save(tmp_path / "model", CONFIG, tensors), tensors


@pytest.mark.parametrize("recipe", ["nvfp4-rl", "nvfp4-baseline", "nvfp4-w4a16", "mxfp8", "bf16"])
def test_any_order_and_bucketing_give_the_export_s_bytes(model, monkeypatch, recipe, device):
    folder, tensors = model
    monkeypatch.setenv(RECIPE_VARIABLE, recipe)
    expected = exported(folder, recipe)
    for seed, (bucket, ranks) in enumerate([(1, 1), (7, 2), (10_000, 1)]):
        assert Server(folder, ranks, device).send(shuffled(tensors, seed), bucket).serve() == expected
    assert Server(folder, 2, device).send(shuffled(stacked(tensors))).serve() == expected


def test_an_iterator_may_overwrite_each_tensor_with_the_next(model):
    def through_one_buffer():
        for name, tensor in tensors.items():
            yield name, (copy := tensor.clone())
            copy.zero_()

    folder, tensors = model
    server = Server(folder)
    server.ranks[0].load(through_one_buffer())
    assert server.serve() == exported(folder, "nvfp4-rl")


@pytest.mark.parametrize(("family", "recipe"), [("qwen2_moe", DENSE), ("granitemoe", "extends: nvfp4-rl")])
def test_dense_linears_and_a_family_s_own_stacks(tmp_path, monkeypatch, family, recipe):
    config, recipe = config_of(family), write_recipe(tmp_path, recipe)
    export_checkpoint(save(tmp_path / "apart", config, random_tensors(config)), tmp_path / "model", "bf16")
    monkeypatch.setenv(RECIPE_VARIABLE, str(recipe))
    server = Server(tmp_path / "model", 2).send(shuffled(tensors_in(tmp_path / "model")))
    assert server.serve() == exported(tmp_path / "model", recipe)


def test_block_fp8(tmp_path, monkeypatch):
    monkeypatch.setenv(RECIPE_VARIABLE, "nvfp4-rl")
    folder = save(tmp_path / "fp8", *in_block_fp8(CONFIG, random_tensors(CONFIG)))
    server, tensors = Server(folder), tensors_in(folder)
    assert server.send(shuffled(tensors)).serve() == exported(folder, "nvfp4-rl")
    assert server.serve() == server.send(tensors_in(folder.with_suffix(".export"))).serve()
    del tensors[f"{UP}_scale_inv"]
    with pytest.raises(RunError, match=f"{UP} came without its FP8 codes or scales"):
        server.send(tensors).serve()


def test_gates_that_wait_for_their_partners_leave_the_device(model, monkeypatch, device):
    folder, tensors = model
    monkeypatch.setattr(stream_packer, "_WAITING_BYTES", 2 * tensors[GATE].nbytes)
    monkeypatch.setattr(stream_packer, "_LASTING_BATCH_BYTES", 3 * tensors[GATE].nbytes)
    server = Server(folder, device=device)
    before = torch.cuda.memory_allocated() if device == "cuda" else 0
    server.send({name: tensor for name, tensor in tensors.items() if ".gate_proj" in name})
    assert device == "cpu" or torch.cuda.memory_allocated() - before <= 2 * tensors[GATE].nbytes
    server.send({name: tensor for name, tensor in tensors.items() if ".gate_proj" not in name})
    assert server.serve() == exported(folder, "nvfp4-rl")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda tensors: tensors.pop(UP), f"{GATE} came without {UP}"),
        (lambda tensors: tensors.pop("lm_head.weight"), "lm_head.weight is missing"),
        (lambda tensors: tensors.update({UP: tensors[UP][1:]}), f"{UP} came in the wrong shape"),
        (lambda tensors: tensors.update({UP: tensors[UP].half()}), f"{UP} came as float16"),
        (lambda tensors: tensors.update({UP.replace(".2.", ".9."): tensors[UP]}), "no tensor .*experts.9"),
    ],
)
def test_a_faulty_update_is_not_served_until_a_whole_one_follows(model, change, message):
    folder, tensors = model
    server, faulty = Server(folder).send(tensors), dict(tensors)
    expected = server.serve()
    change(faulty)
    server.send(faulty)
    for _ in range(2):
        with pytest.raises(RunError, match=message):
            server.serve()
    assert server.send(tensors).serve() == expected


def test_half_a_matrix_is_seen_after_a_whole_update_too(model):
    folder, tensors = model
    with pytest.raises(RunError, match=f"{GATE} came without"):
        Server(folder).send(tensors).send({GATE: -tensors[GATE]}).serve()


def test_the_engine_s_loader_gets_a_joined_parameter_s_tensors_in_one_call(tmp_path, monkeypatch):
    """Before 1.0, SGLang drops these two if they come apart, and verl's buckets may end between them."""
    monkeypatch.setenv(RECIPE_VARIABLE, "nvfp4-rl")
    tensors = random_tensors(config := config_of("deepseek_v3"))
    server = Server(folder := save(tmp_path / "model", config, tensors))
    pair = [f"model.layers.1.self_attn.{part}.weight" for part in ("q_a_proj", "kv_a_proj_with_mqa")]
    assert server.send(shuffled(tensors), bucket=1).serve() == exported(folder, "nvfp4-rl")
    assert pair in server.calls
    with pytest.raises(RunError, match=f"{pair[0]} came without the rest"):
        server.send(tensors).send({pair[0]: tensors[pair[0]]}).serve()


def test_an_update_whose_last_tensor_the_engine_failed_to_load_is_not_served(model, monkeypatch):
    def out_of_memory(_):
        raise torch.OutOfMemoryError

    folder, tensors = model
    last = {"model.norm.weight": tensors.pop("model.norm.weight")}
    server = Server(folder).send(tensors)
    monkeypatch.setattr(server.ranks[0].parameter_map, "write", out_of_memory)
    with pytest.raises(torch.OutOfMemoryError):
        server.send(last)
    with pytest.raises(RunError, match="a load failed with OutOfMemoryError"):
        server.serve()


def test_discarded_weights_are_not_served(model):
    folder, tensors = model
    server = Server(folder).send(tensors)
    server.ranks[0].discard()
    with pytest.raises(RunError, match="discarded its weights"):
        server.serve()
    server.send(tensors).serve()


def with_digests(tensors, recipe="nvfp4-rl", device="cpu"):
    shapes = describe_model(CONFIG)
    table = DigestTable(plan_model(recipe, shapes), shapes, torch.device(device))
    return dict([*table.watch(tensors.items()), table.take()])


def test_the_trainer_s_digests_prove_an_update(model, monkeypatch, caplog, device):
    folder, tensors = model
    monkeypatch.setenv(ROLLOUT_VARIABLE, "1")
    server, proved = Server(folder, 2, device), with_digests(stacked(tensors), device=device)
    for faulty, message in [
        (tensors, "without the trainer's digests"),
        (with_digests(tensors, "bf16"), "another recipe than 'nvfp4-rl'"),
        (with_digests(tensors, "nvfp4-rl-no-per-token"), "another recipe than 'nvfp4-rl'"),
        (with_digests(tensors) | {GATE: tensors[UP], UP: tensors[GATE]}, f"{GATE} is not the trainer's"),
    ]:
        with pytest.raises(RunError, match=message):
            Server(folder, 2, device).send(faulty).serve()
    assert "have the trainer's digests" not in caplog.text.rpartition("cannot be served")[2]
    server.send(proved).serve()
    assert "18 matrices in 'nvfp4-rl' have the trainer's digests" in caplog.text
    server.send(tensors).serve()


def test_digests_survive_a_transport_that_converts_every_tensor(model, monkeypatch, caplog):
    folder, tensors = model
    monkeypatch.setenv(ROLLOUT_VARIABLE, "1")
    Server(folder).send({name: one.bfloat16() for name, one in with_digests(tensors).items()}).serve()
    assert "have the trainer's digests" in caplog.text


def test_a_checkpoint_needs_no_digests_and_stands_in_for_none(model, monkeypatch):
    folder, tensors = model
    monkeypatch.setenv(ROLLOUT_VARIABLE, "1")
    server = Server(folder)
    server.ranks[0].begin_checkpoint()
    server.send(tensors).serve()
    with pytest.raises(RunError, match="without the trainer's digests"):
        server.send(tensors).serve()


def test_the_variable_must_not_contradict_an_export(model, monkeypatch, tmp_path):
    folder, tensors = model
    export_checkpoint(folder, tmp_path / "export", "nvfp4-rl-no-dequantized-backward")
    assert Server(tmp_path / "export").send(tensors).serve() == exported(folder, "nvfp4-rl")
    monkeypatch.setenv(RECIPE_VARIABLE, "nvfp4-w4a16")
    with pytest.raises(InputError, match=r"exported under 'nvfp4-rl-no-deq.* names 'nvfp4-w4a16'"):
        Server(tmp_path / "export")


def test_bf16_is_never_served_in_silence(model, monkeypatch, caplog):
    folder, _ = model
    with pytest.raises(InputError, match="Add --quantization megatron_nvfp4"):
        quantizes_without_flag(str(folder))
    (folder.parent / "config.json").write_text('{"model_type": "llama"}')
    assert not quantizes_without_flag(str(folder.parent))
    for value in "10":
        monkeypatch.setenv(ROLLOUT_VARIABLE, value)
        assert quantizes_without_flag(str(folder)) == (value == "1")
    monkeypatch.delenv(RECIPE_VARIABLE)
    assert not quantizes_without_flag(str(folder))
    Server(folder)
    assert "served in BF16" in caplog.text


def built_from(changes, ranks, config=CONFIG):
    """The last rank of an engine that reads the config as if it had these changes."""
    served, built = (
        ServedModel(shapes, plan_model("nvfp4-rl", shapes))
        for shapes in map(describe_model, (config, config | changes))
    )
    model, rank = bare_model(built, ranks - 1, ranks), ranks - 1
    for linear, *_ in built.modules.values():
        if not linear.routed:
            model.get_submodule(linear.engine_name).input_size = linear.columns
    model.load_weights = None
    return ServedWeights(model, SimpleNamespace(served=served, packed=[]), lambda _: (rank, ranks), rank)


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("head_dim", [8, 16, 24, 48, 64])
def test_an_engine_that_ignores_head_dim_is_refused(head_dim, ranks):
    config = config_of("mixtral", head_dim=32)
    assert not built_from({}, ranks, config).parameter_map.problems
    with pytest.raises(
        InputError, match=r"another model .*self_attn\.(qkv|o)_proj.*head_dim.*another engine"
    ):
        built_from({"head_dim": head_dim}, ranks, config)


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"attention_bias": True}, "qkv_proj has a bias"),
        ({"num_key_value_heads": CONFIG["num_attention_heads"] * 2}, "qkv_proj.weight has the shape"),
        ({"moe_intermediate_size": CONFIG["moe_intermediate_size"] + 32}, "w13_weight has the shape"),
        ({"num_experts": CONFIG["num_experts"] // 2}, "has the shape"),
        ({"vocab_size": CONFIG["vocab_size"] * 2}, "lm_head.weight has the shape"),
        ({"mlp_only_layers": [1]}, "no experts in layer 1"),
    ],
)
def test_an_engine_that_builds_other_shapes_is_refused(changes, cause, ranks):
    with pytest.raises(InputError, match=cause):
        built_from(changes, ranks)


def test_an_engine_that_leaves_a_bias_out_is_refused():
    with pytest.raises(InputError, match="qkv_proj has no bias"):
        built_from({"attention_bias": False}, 1, CONFIG | {"attention_bias": True})
