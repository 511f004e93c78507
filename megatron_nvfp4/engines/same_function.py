"""Equal weights are not enough: a server's config must make the same function of them as the trainer's."""

import logging
from copy import deepcopy
from typing import Any

from megatron_nvfp4.errors import InputError
from megatron_nvfp4.models.shapes import ModelShapes, describe_model

# These change no logit.
_HARMLESS = {
    "attention_dropout",
    "bos_token_id",
    "eos_token_id",
    "hidden_dropout",
    "initializer_range",
    "max_position_embeddings",
    "max_window_layers",
    "num_mtp_layers",
    "num_nextn_predict_layers",
    "output_router_logits",
    "pad_token_id",
    "pretraining_tp",
    "router_aux_loss_coef",
    "router_jitter_noise",
    "use_cache",
}
# Engines read these even where transformers' class of the family has no such key.
_READ_BY_ENGINES = ("attention_chunk_size", "dual_chunk_attention_config", "final_logit_softcapping")
_logger = logging.getLogger(__name__)


def require_same_function(
    engine: str, ours: ModelShapes, config: dict[str, Any], overrides: dict[str, Any]
) -> None:
    """`config` is the file that the engine started on, and `overrides` what its flags changed in it."""
    section = ours.family.config_section or ""
    nested = overrides.get(section, {})
    theirs = describe_model(config).text_config | overrides | nested
    if theirs == ours.text_config:
        return
    wanted, found = (_function_of(one, ours) for one in (ours.text_config, theirs))
    for key in sorted(wanted.keys() | found.keys()):
        if wanted.get(key) != found.get(key):
            raise InputError(
                f"{engine} computes another function than the trainer: its config has {key} = "
                f"{found.get(key)!r}, and the trainer's {wanted.get(key)!r}. Start it on an export of this "
                "model, with no override of its config."
            )


def say_unchecked(engine: str, what: str) -> None:
    _logger.warning("Cannot read %s of %s, so only its logprobs can show a difference there.", what, engine)


def _function_of(written: dict[str, Any], shapes: ModelShapes) -> dict[str, Any]:
    """With transformers' defaults and spellings, and each rotary setting under a key of its own."""
    from transformers import CONFIG_MAPPING, PretrainedConfig

    family = shapes.family
    kind = CONFIG_MAPPING[family.transformers_type or written["model_type"]]
    given = {key: value for key, value in written.items() if not key.endswith("_config")}
    complete = kind(**deepcopy(given)).to_dict()
    keys = kind().to_dict().keys() - PretrainedConfig().to_dict().keys() - _HARMLESS
    function = {key: complete.get(key) for key in keys} | {key: written.get(key) for key in _READ_BY_ENGINES}
    for key, formula in family.engine_keys.items():
        function[key] = written[key] if key in written else shapes.formulas().value(formula)
    rotary = {"partial_rotary_factor": 1} | (function.pop("rope_parameters", None) or {})
    rotary.pop("type", None)  # the older spelling of rope_type
    if rotary.get("rope_type") in ("dynamic", "longrope"):
        function["max_position_embeddings"] = complete["max_position_embeddings"]
    function.pop("partial_rotary_factor", None)
    return function | {f"rope_parameters.{key}": value for key, value in rotary.items()}
