"""Ways to put a recipe into a launch that someone else wrote. docs/megatron.md shows each."""

import argparse
import os
from collections.abc import Callable
from typing import Any

from megatron_nvfp4.errors import InputError
from megatron_nvfp4.models import describe_model
from megatron_nvfp4.recipe import Recipe, load_recipe

__all__ = ["add_recipe_arguments", "miles_init", "pre_wrap_hook", "register_nemo_rl_worker"]


def pre_wrap_hook(
    recipe: str | os.PathLike[str] | Recipe, **options: Any
) -> Callable[[list[Any]], list[Any]]:
    """For Megatron's `pre_wrap_hooks` and Bridge's `register_pre_wrap_hook`; options as in `apply_recipe`."""
    loaded = load_recipe(recipe)

    def hook(chunks: list[Any]) -> list[Any]:
        from megatron_nvfp4.trainer.quantize.apply import applied_to, apply_recipe

        earlier = applied_to(chunks)
        if earlier is None or earlier.numbered.plan.recipe != loaded:
            apply_recipe(chunks, loaded, **options)
        return chunks

    return hook


def add_recipe_arguments(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
    """An `extra_args_provider`. Giving `--nvfp4-recipe` is enough: it cannot be parsed and then forgotten."""
    group = parser.add_argument_group("megatron_nvfp4")
    group.add_argument("--nvfp4-recipe", action=_SelectRecipe, help="A shipped recipe's name, or a path.")
    group.add_argument("--nvfp4-backend", default="auto", help="auto, te, triton or reference.")
    group.add_argument("--nvfp4-hf-layers", type=int, help="Hugging Face's layer count, for a HybridModel.")
    group.add_argument(
        "--nvfp4-allow-split-scales", action="store_true", help="Let TE scale each shard alone."
    )
    group.add_argument(
        "--nvfp4-change-recipe", action="store_true", help="Allow resuming under another recipe."
    )
    group.add_argument("--nvfp4-bitwise", action="store_true", help="Share every kernel with the sampler.")
    return parser


def miles_init(args: argparse.Namespace) -> None:
    """For miles' `--custom-megatron-init-path`."""
    from megatron_nvfp4.hosts.rollout import engine_quantizes, require_recipe_s_format
    from megatron_nvfp4.hosts.selection import select_from_environment

    select_from_environment("miles")
    if engine_quantizes():
        from megatron_nvfp4.hosts.miles import prove_updates

        prove_updates(args)
    elif getattr(args, "hf_checkpoint", None) and not args.debug_train_only:
        require_recipe_s_format("miles", _served_by_miles(args))


def register_nemo_rl_worker() -> None:
    """Tells NeMo-RL's driver that our worker runs in the environment of the worker that it extends."""
    from nemo_rl.distributed.ray_actor_environment_registry import ACTOR_ENVIRONMENT_REGISTRY as environments

    parent = "nemo_rl.models.policy.workers.megatron_policy_worker.MegatronPolicyWorker"
    environments[f"{__name__}.nemo_rl.PolicyWorker"] = environments[parent]


def _served_by_miles(args: argparse.Namespace) -> str:
    from megatron_nvfp4.checkpoints.hugging_face import declared_quantization

    declared = declared_quantization(describe_model(args.hf_checkpoint))
    method = args.sglang_quantization or declared.get("quant_method") or "bf16"
    if "fp4" in f"{method} {declared.get('quant_algo')}".lower():
        return "nvfp4"
    return "mxfp8" if "mxfp8" in f"{method} {declared.get('quant_algo')}".lower() else method


class _SelectRecipe(argparse.Action):
    def __call__(self, parser: Any, args: argparse.Namespace, value: Any, option_string: Any = None) -> None:
        from megatron_nvfp4.hosts.selection import Selection, select

        args.nvfp4_recipe = value
        try:
            select(Selection(load_recipe(value), _Flags(args)))
        except InputError as error:
            parser.error(str(error))


class _Flags:
    """Reads the other flags when the model is built, since they may follow on the command line."""

    def __init__(self, args: argparse.Namespace) -> None:
        self._args = args

    def __getattr__(self, name: str) -> Any:
        return getattr(self._args, f"nvfp4_{name}")
