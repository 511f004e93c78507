"""miles' own parser, model set-up, weight updater and SGLang client, under the settings of `emit`. No Ray."""

import socket
import sys
from functools import partial
from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest
import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.pipeline_parallel import get_forward_backward_func

from megatron_nvfp4 import RunError
from megatron_nvfp4.engines.http import in_background
from megatron_nvfp4.trainer.quantize.apply import applied_to
from tests.interop.hosts import rollouts
from tests.interop.hosts.absent import mock_packages
from tests.interop.te.without_gpu import PRODUCTS, QUANTIZED, blackwell
from tests.support.models import config_of, save_model_of

pytestmark = pytest.mark.filterwarnings("ignore")

ARGUMENTS = """
    --num-layers 4 --hidden-size 64 --ffn-hidden-size 128 --num-attention-heads 4 --kv-channels 32
    --group-query-attention --num-query-groups 2 --qk-layernorm --disable-bias-linear --swiglu
    --normalization RMSNorm --norm-epsilon 1e-6 --position-embedding-type rope --rotary-base 10000
    --untie-embeddings-and-output-weights --vocab-size 128 --tokenizer-type NullTokenizer
    --num-experts 4 --moe-router-topk 2 --moe-ffn-hidden-size 64 --moe-grouped-gemm --moe-aux-loss-coeff 0
    --moe-token-dispatcher-type alltoall --attention-dropout 0 --hidden-dropout 0 --no-rope-fusion
    --use-cpu-initialization --lr 1e-2 --actor-num-nodes 1 --actor-num-gpus-per-node 1 --rollout-num-gpus 1
    --num-rollout 2 --rollout-batch-size 2 --n-samples-per-prompt 2 --global-batch-size 4
    --no-gradient-accumulation-fusion --debug-disable-optimizer --colocate
"""
UPDATERS = "miles.backends.megatron_utils.update_weight"
TOKENS = list(range(3, 128, 4))


class Actor:
    """Calls an object's methods as Ray would."""

    def __init__(self, target):
        self._target = target

    def __getattr__(self, name):
        method = getattr(self._target, name)
        return SimpleNamespace(remote=lambda *given, **named: in_background(partial(method, *given, **named)))


def ray_get(calls):
    return [call.result() for call in calls] if isinstance(calls, list) else calls.result()


def gloo_on_loopback(stock, *, backend, init_method, **group):
    """miles' own group, but not of NCCL, and with a store that listens on no other interface."""
    port = int(init_method.rpartition(":")[2])
    with socket.create_server(("127.0.0.1", port)) as listener:
        store = dist.TCPStore("127.0.0.1", port, 2, True, master_listen_fd=listener.detach())
    return stock(backend="gloo", store=dist.PrefixStore(group["group_name"], store), **group)


def client_of(server):
    from miles.backends.sglang_utils.sglang_engine import SGLangEngine

    engine = SGLangEngine.__new__(SGLangEngine)
    engine.node_rank, engine.server_host, engine.server_port = 0, "127.0.0.1", server.wait().port
    # These two routes are only in miles' branch of SGLang.
    engine.begin_weight_update = engine.end_weight_update = lambda **_: None
    join = engine.init_weights_update_group
    engine.init_weights_update_group = lambda *group, backend: join(*group, backend="gloo")
    return Actor(engine)


def test_miles_trains_under_the_recipe_and_sglang_holds_its_bytes(tmp_path, monkeypatch):
    mock_packages("polars", "sglang_router", "torch_memory_saver", "mooncake")
    # Its RDMA updater imports what only miles' branch of SGLang has.
    monkeypatch.setitem(sys.modules, f"{UPDATERS}.update_weight_from_distributed.p2p", MagicMock())
    weights = save_model_of(tmp_path / "model", config_of("qwen3_moe", vocab_size=128))
    settings = rollouts.emitted("miles", weights)
    paths = ["--hf-checkpoint", str(weights), "--ref-load", str(tmp_path)]
    monkeypatch.setattr(sys, "argv", ["train.py", *ARGUMENTS.split(), *paths, *settings.args])
    flags = [word.replace("--sglang-", "--") for word in settings.args]
    flags = flags[flags.index("--moe-runner-backend") :]
    flags = [word.replace("--rollout-num-gpus-per-engine", "--tp-size") for word in flags]
    flags.append("--enable-memory-saver")
    with_plugin, without = (
        rollouts.sglang_server(weights, flags, variables) for variables in (settings.env, {})
    )
    for name, value in settings.env.items():
        monkeypatch.setenv(name, value)

    from miles.backends.megatron_utils import actor, initialize, model
    from miles.backends.megatron_utils.update_weight.common import named_params_and_buffers
    from miles.backends.megatron_utils.update_weight.update_weight_from_distributed import broadcast
    from miles.utils.arguments import parse_args
    from miles.utils.distributed_utils import init_gloo_group

    with with_plugin, without, blackwell():
        args = parse_args()
        parallel_state.destroy_model_parallel()  # miles makes its own groups
        initialize.init(args)
        chunks, _, _ = model.setup_model_and_optimizer(args)
        assert applied_to(chunks).backend.name == "te"
        tokens = torch.randint(128, (1, 11))

        def step(_, chunk):
            return chunk(tokens, None, None, labels=tokens), lambda loss: (
                loss.mean(),
                {"loss": loss.mean().item()},
            )

        def take_step():
            PRODUCTS.clear(), QUANTIZED.clear()
            chunks[0].zero_grad_buffer()
            results = get_forward_backward_func()(
                forward_step_func=step,
                data_iterator=None,
                model=chunks,
                num_microbatches=2,
                seq_length=11,
                micro_batch_size=1,
            )
            chunks[0].finish_grad_sync()
            for parameter in chunks[0].parameters():  # miles' optimizers are GPU kernels
                parameter.data -= 0.01 * parameter.main_grad
            assert sum(product.recipe is not None for product in PRODUCTS) == 2 * 3 * 4 * 2
            assert sum(isinstance(tensor, torch.nn.Parameter) for tensor in QUANTIZED) == 3 * 4 * 2
            return results[0]["loss"]

        @torch.no_grad()
        def gap():
            logits = chunks[0](torch.tensor([TOKENS[:-1]]), None, None)[0].float()
            trained = logits.log_softmax(-1).gather(1, torch.tensor(TOKENS[1:])[:, None])[:, 0]
            return (torch.tensor(with_plugin.logprobs(TOKENS)[0]) - trained).abs().mean()

        rollouts.share_cpu_tensors_with_sglang(monkeypatch)
        monkeypatch.setattr("torch.cuda.current_device", lambda: "cpu")
        monkeypatch.setattr("torch.cuda.synchronize", lambda: None)
        monkeypatch.setattr("ray.get", ray_get)
        monkeypatch.setattr("ray._private.services.get_node_ip_address", lambda: "127.0.0.1")
        on_gloo = partial(gloo_on_loopback, broadcast.init_process_group)
        monkeypatch.setattr(broadcast, "init_process_group", on_gloo)
        init_gloo_group()
        args.update_weight_buffer_size = 40_000
        held = lambda: dict(named_params_and_buffers(args, chunks))  # noqa: E731
        remote, colocated = (
            updater(args, chunks, held, model_name="qwen3moeconfig", quantization_config=None)
            for updater in (actor.UpdateWeightFromDistributed, actor.UpdateWeightFromTensor)
        )
        engine, lock = client_of(with_plugin), Actor(SimpleNamespace(acquire=lambda: True, release=lambda: 0))
        ray_get(engine.update_weights_from_disk.remote(str(weights)))  # as engines that only evaluate are
        before, losses = gap(), []
        for updater in (remote, colocated):
            updater.connect_rollout_engines([engine], lock)
            for _ in range(2):
                ray_get(engine.release_memory_occupation.remote())
                losses.append(take_step())
                ray_get(engine.resume_memory_occupation.remote())
                updater.update_weights()
                assert with_plugin.log.read_text().count(rollouts.PROVED) == 1
                print(f"The gap after {type(updater).__name__}: {gap():.4f}, at first {before:.4f}")
                assert gap() < before / 10
        assert losses == sorted(set(losses), reverse=True)

        colocated.connect_rollout_engines([client_of(without)], lock)
        with pytest.raises(RunError, match="did not confirm"):
            colocated.update_weights()
