"""An RL framework starts both sides from one command line. This gives each side its own flags."""

from megatron_nvfp4.audit.frameworks import miles, nemo_rl, verl
from megatron_nvfp4.audit.frameworks.overrides import Overrides
from megatron_nvfp4.audit.launch import Launch
from megatron_nvfp4.models.shapes import ModelShapes


def trainer_launch(launch: Launch) -> Launch:
    keys = Overrides(launch)
    if keys.has_section(verl.ROOT):
        return verl.trainer(keys)
    return nemo_rl.trainer(keys) if keys.has_section(nemo_rl.ROOT) else launch


def sampler_launch(launch: Launch, shapes: ModelShapes) -> Launch:
    if miles.is_miles(launch):
        return miles.sampler(launch)
    keys = Overrides(launch)
    if keys.has_section(verl.ROOT):
        return verl.sampler(keys)
    return nemo_rl.sampler(keys, shapes) if keys.has_section(nemo_rl.ROOT) else launch
