"""The probe's figures, against whole models in transformers."""

import json
import weakref

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

from megatron_nvfp4.checkpoints.hugging_face import HuggingFaceSource
from megatron_nvfp4.models import describe_model
from megatron_nvfp4.models.family import load_family
from megatron_nvfp4.numerics import MXFP8, NVFP4, minifloat, quantize
from megatron_nvfp4.numerics.linear import linear
from megatron_nvfp4.recipe import load_recipe
from megatron_nvfp4.sampler.skeleton import transformers_config
from megatron_nvfp4.study.probe import layer as layer_module
from megatron_nvfp4.study.probe import matrices as matrices_module
from megatron_nvfp4.study.probe.matrices import Matrices
from megatron_nvfp4.study.probe.measure import measure
from megatron_nvfp4.study.probe.model import LayeredModel, State
from megatron_nvfp4.study.probe.predictions import compare, fisher_gradient
from megatron_nvfp4.study.probe.request import read_request
from megatron_nvfp4.study.probe.sweeps import reference_states
from megatron_nvfp4.study.probe.variants import Variant, form_of
from megatron_nvfp4.trainer.cpu import float32_products
from tests.models.configs import FAMILIES as SMALL
from tests.models.configs import small_config

pytestmark = pytest.mark.filterwarnings("ignore::megatron_nvfp4.study.probe.request.ProbeWarning")

FAMILIES = [name for name in SMALL if "probe" in load_family(name).commands]
WINDOWS = torch.randint(33, 96, (5, 24), generator=torch.Generator().manual_seed(0))
SCALED = {"embedding_multiplier": 3.0, "attention_multiplier": 0.1, "residual_multiplier": 0.5}
CHANGES = {"granitemoe": SCALED | {"logits_scaling": 1.5}, "qwen3_next": {"full_attention_interval": 2}}
CHANGES["qwen3_5_moe_text"] = CHANGES["qwen3_next"]
CHANGES["deepseek_v32"] = {"index_topk": 12, "index_n_heads": 16}
CHANGES["glm_moe_dsa"] = CHANGES["deepseek_v32"] | {"index_skip_topk_offset": 1}


def untracked(layers, _title):
    return layers


def save_model(folder, family, **changes):
    settings = {"num_hidden_layers": 3, "initializer_range": 0.1} | CHANGES.get(family, {}) | changes
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**small_config(family, **settings)))
    for name, tensor in model.state_dict().items():
        if tensor.ndim == 1 or not tensor.any():  # constants would hide a mix-up
            tensor += (0.05 if "correction" in name else 0.2) * torch.randn_like(tensor)
    model.bfloat16().eval().save_pretrained(folder)
    (folder / "text.txt").write_bytes(bytes(WINDOWS.flatten().tolist()))
    return model


def open_model(folder, device="cpu"):
    shapes = describe_model(folder)
    read = HuggingFaceSource(folder, shapes).read
    return LayeredModel(transformers_config(shapes), shapes, read, torch.device(device))


def probe(folder, *recipes, **options):
    options = {"windows": len(WINDOWS), "window_tokens": WINDOWS.shape[1]} | options
    return measure(read_request(str(folder), list(map(str, recipes)), folder / "text.txt", **options))[0]


def form(recipe, *modules):
    return form_of((module, load_recipe(recipe).precisions[0]) for module in modules)


def typical_error(found, expected):
    """Of the median token: a few are routed elsewhere by any rounding."""
    found, expected = found.detach().float().cpu(), expected.detach().float()
    return float(((found - expected).norm(dim=-1) / expected.norm(dim=-1).clamp(min=1e-9)).median())


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    """A dense layer between two with routed and shared experts."""
    folder = tmp_path_factory.mktemp("qwen")
    save_model(folder, "qwen2_moe")
    return folder


@pytest.mark.parametrize("family", FAMILIES)
def test_logits_and_gradients_are_those_of_the_whole_model(family, tmp_path, device):
    whole = save_model(tmp_path, family).float()
    whole.set_experts_implementation("eager")
    expected = whole(WINDOWS, output_hidden_states=True, use_cache=False)
    model = open_model(tmp_path, device)
    states = reference_states(model, WINDOWS, untracked)
    assert typical_error(model.head()(states[-1].hidden), expected.logits) < 0.03

    above = torch.randn(states[2].hidden.shape).bfloat16()
    (gradient,) = torch.autograd.grad(expected.hidden_states[2], expected.hidden_states[1], above.float())
    assert typical_error(model.backward(model.layer(1), states[1], above), gradient) < 0.03

    layer, modules = model.layer(1), describe_model(tmp_path).layout.layers[1]
    in_sampler = model.forward(layer, states[1], sampler=True).hidden
    assert not in_sampler.equal(states[2].hidden) and typical_error(in_sampler, states[2].hidden) < 0.01
    for module in modules:
        changed = model.forward(layer, states[1], form("nvfp4-rl", module)).hidden
        assert not changed.equal(states[2].hidden) and typical_error(changed, states[2].hidden) < 0.3


@pytest.mark.parametrize("recipe", ["nvfp4-rl", "nvfp4-naive", "mxfp8"])
def test_quantized_layers_equal_whole_fused_matrices_under_the_trainers_linear(recipe, tmp_path):
    whole = save_model(tmp_path, "qwen2_moe")
    numerics = load_recipe(recipe).precisions[0].numerics

    def fuse(*parts):
        weight = torch.cat([part.weight for part in parts])
        bias = None if parts[0].bias is None else torch.cat([part.bias for part in parts])
        sizes = [part.out_features for part in parts]
        for index, part in enumerate(parts):
            part.forward = lambda x, at=index: linear(x, weight, numerics, bias=bias).split(sizes, -1)[at]

    def experts(x, chosen, probs):
        out = x.new_zeros(*chosen.shape, x.shape[1])
        for index, (fc1, fc2) in enumerate(zip(*block.mlp.experts.parameters(), strict=True)):
            place = (chosen == index).nonzero(as_tuple=True)
            gate, up = linear(x[place[0]], fc1, numerics).float().chunk(2, -1)
            inner = torch.nn.functional.silu(gate) * up * probs[place][:, None]
            out[place] = linear(inner.bfloat16(), fc2, numerics)
        return out.sum(1)

    block = whole.model.layers[0]
    attention, shared = block.self_attn, block.mlp.shared_expert
    fuse(attention.q_proj, attention.k_proj, attention.v_proj)
    fuse(shared.gate_proj, shared.up_proj)
    fuse(attention.o_proj)
    fuse(shared.down_proj)
    block.mlp.experts.forward = experts
    whole.model.rotary_emb = type(whole.model.rotary_emb)(whole.config)  # its table had become BF16
    with torch.no_grad():
        expected = whole(WINDOWS[:4], output_hidden_states=True, use_cache=False).hidden_states

    model, everything = open_model(tmp_path), form(recipe, *describe_model(tmp_path).layout.layers[0])
    assert model.forward(model.layer(0), State(expected[0]), everything).hidden.equal(expected[1])


def test_a_samplers_per_tensor_scale_sees_no_later_token_and_a_trainers_does(qwen):
    model = open_model(qwen)
    layer, hidden = model.layer(0), model.embed(WINDOWS[:4]).hidden
    naive = form("nvfp4-naive", "routed_experts.fc1", "routed_experts.fc2", "attention.proj")
    later, beside = hidden.clone(), hidden.clone()
    later[:, 4:], beside[1:] = hidden[0, 0], hidden[0]

    def start(x, sampler):
        return model.forward(layer, State(x), naive, sampler).hidden[0, :4]

    assert start(later, True).equal(start(hidden, True))
    assert not start(beside, True).equal(start(hidden, True))
    assert not start(later, False).equal(start(hidden, False))


def test_figures_follow_from_the_variants_logits_and_routes(qwen):
    report = probe(qwen, "nvfp4-rl", "bf16")
    model = open_model(qwen)
    trainer = Variant.of(read_request(str(qwen), ["nvfp4-rl"], qwen / "text.txt").plans["nvfp4-rl"])

    @float32_products()
    def run(forms, sampler=False):
        state, routes = model.embed(WINDOWS), []
        for index in range(3):
            state = model.forward(model.layer(index), state, forms[index], sampler)
            routes += [] if state.chosen is None else [set(row) for row in state.chosen.tolist()]
        logprobs = model.head()(state.hidden[:, :-1]).double().log_softmax(-1)
        return logprobs, logprobs.gather(2, WINDOWS[:, 1:, None])[..., 0], routes

    def flips(first, second):
        return sum(a != b for a, b in zip(first, second, strict=True)) / len(first)

    p, p_text, p_routes = run([frozenset()] * 3)
    q, q_text, q_routes = run(trainer.forms)
    s, _, s_routes = run(trainer.forms, sampler=True)
    expected = {
        "perplexity": (-q_text.mean()).exp(),
        "kl": (p.exp() * (p - q)).sum(-1).mean(),
        "logprob_gap": (p_text - q_text).abs().mean(),
        "score_correlation": torch.cosine_similarity(
            *(x.sum(1) - x.sum(1).mean() for x in (p_text, q_text)), 0
        ),
        "routing_flips": flips(p_routes, q_routes),
        "mismatch_kl": (s.exp() * (s - q)).sum(-1).mean(),
        "mismatch_gap": (s.exp() * (s - q).abs()).sum(-1).mean(),
        "mismatch_routing_flips": flips(s_routes, q_routes),
    }
    found, bf16 = report["recipes"].values()
    for key, value in expected.items():
        assert found[key] == pytest.approx(float(value), rel=1e-3) and value > 0, key
    assert [layer["kl"] > 0 for layer in found["layers"]] == [True, False, False]
    assert bf16["kl"] == bf16["logprob_gap"] == bf16["routing_flips"] == 0
    assert bf16["perplexity"] == report["bf16_perplexity"] == pytest.approx(float((-p_text.mean()).exp()))
    assert 0 < bf16["mismatch_kl"] < found["mismatch_kl"]


def test_estimated_layer_kl_is_near_the_exact_one(tmp_path):
    # With every expert chosen no route flips, which is what the estimate leaves out.
    save_model(tmp_path, "granitemoe", num_experts_per_tok=4)
    estimated, exact = (
        [
            layer["kl"]
            for layer in probe(tmp_path, "nvfp4-baseline", exact=exact)["recipes"]["nvfp4-baseline"]["layers"]
        ]
        for exact in (False, True)
    )
    assert estimated == pytest.approx(exact, rel=0.35) and estimated != exact


def test_exact_kl_of_the_only_quantized_layer_is_the_recipes(qwen):
    found = probe(qwen, "nvfp4-rl", exact=True, windows=2)["recipes"]["nvfp4-rl"]
    assert found["layers"][0]["kl"] == found["kl"] > 0 and found["score_correlation"] is None


def test_a_block_fp8_checkpoint_gives_the_figures_of_its_values(tmp_path):
    save_model(tmp_path, "deepseek_v3", num_hidden_layers=2)
    file, config = tmp_path / "model.safetensors", json.loads((tmp_path / "config.json").read_text())
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
    codes = {name: (64 * t).to(torch.float8_e4m3fn) for name, t in tensors.items() if ".experts." in name}
    save_file(tensors | {name: code.bfloat16() / 64 for name, code in codes.items()}, file)
    expected = probe(tmp_path, "nvfp4-baseline", windows=1)

    save_file(tensors | codes | {f"{name}_scale_inv": torch.full((1, 1), 1 / 64) for name in codes}, file)
    (tmp_path / "config.json").write_text(
        json.dumps(config | {"quantization_config": {"quant_method": "fp8"}})
    )
    assert codes and probe(tmp_path, "nvfp4-baseline", windows=1) == expected


def test_fisher_gradient_predicts_the_kl_of_a_small_change():
    torch.manual_seed(0)
    weight, hidden = torch.randn(50, 8), torch.randn(20, 300, 8)
    change, a, b = 0.02 * torch.randn_like(hidden), Variant(()), Variant((), sampler=True)

    def head(rows):
        return rows @ weight.T

    differences = compare(head, {a: hidden, b: hidden + change}, torch.zeros(20, 300).long(), [(a, b)])[1]
    gradient = fisher_gradient(head, hidden, torch.device("cpu"))
    assert float((gradient * change).sum(-1).square().sum()) / 2 / (20 * 299) == pytest.approx(
        differences[a, b].kl, rel=0.08
    )


@pytest.mark.parametrize("block", ["1x16", "16x16"])
def test_weight_error_and_share_of_four(block, device):
    torch.manual_seed(0)
    weights = [scale * torch.randn(128, 256, device=device).bfloat16() for scale in (1, 30)]
    fmt = NVFP4(block=block, four_over_six="mse", e4m3_max=256)
    packed, matrices = [quantize(weight, fmt) for weight in weights], Matrices("attention.qkv", weights)
    exact = torch.cat(weights).float()
    error = (torch.cat([part.dequantize(torch.float32) for part in packed]) - exact).norm() / exact.norm()
    values = minifloat.decode_e2m1(minifloat.unpack_nibbles(torch.cat([part.codes for part in packed])))
    peaks = values.abs().view(-1, int(block.split("x")[0]), 16, 16).amax((1, 3))

    assert matrices.rounding(fmt).relative_error == pytest.approx(float(error), rel=1e-4)
    assert matrices.rounding(fmt).share_of_four == int((peaks == 4).sum()) / peaks.numel()
    assert matrices.rounding(NVFP4()).share_of_four is matrices.rounding(MXFP8()).share_of_four is None


def test_one_layer_is_held_at_a_time_and_no_work_is_repeated(qwen, monkeypatch):
    alive, most, packings, runs = weakref.WeakSet(), [], [], []
    make, pack, run = Matrices.__init__, matrices_module.quantize_experts, layer_module.Layer.run

    def counted_make(self, module, weights):
        make(self, module, weights)
        alive.add(self)
        most.append(len(alive))

    monkeypatch.setattr(Matrices, "__init__", counted_make)
    monkeypatch.setattr(matrices_module, "quantize_experts", lambda *a: packings.append(1) or pack(*a))
    monkeypatch.setattr(layer_module.Layer, "run", lambda *a: runs.append(1) or run(*a))
    probe(qwen, "nvfp4-rl", "nvfp4-rl-no-dequantized-backward", "nvfp4-rl-no-bf16-tail", windows=1)
    assert max(most) == 6  # attention, shared and routed experts
    assert len(packings) == 2 * 2
    # BF16 forward and backward; two engines, which branch at the last layer; that layer alone.
    assert len(runs) == 3 + 2 + 2 * (3 + 1) + 1


@pytest.mark.gpu
def test_a_gpu_gives_the_figures_of_a_cpu(qwen, monkeypatch):
    recipes = ("nvfp4-baseline", "nvfp4-naive", "mxfp8")
    on_gpu = probe(qwen, *recipes)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    on_cpu = probe(qwen, *recipes)
    assert (on_gpu["device"], on_cpu["device"]) == ("cuda", "cpu")
    for found, expected in zip(on_gpu["recipes"].values(), on_cpu["recipes"].values(), strict=True):
        assert found["perplexity"] == pytest.approx(expected["perplexity"], rel=0.02)
        assert found["kl"] == pytest.approx(expected["kl"], rel=0.3)  # a few flipped routes move it
        for layer, same in zip(found["layers"], expected["layers"], strict=True):
            assert layer["weight_error"] == pytest.approx(same["weight_error"], rel=1e-4)
