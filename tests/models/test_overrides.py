"""An override changes only what it names."""

import pytest

from megatron_nvfp4 import InputError
from megatron_nvfp4.models.overrides import with_overrides

PLAIN = {"rope_type": "default", "rope_theta": 5e5}
YARN = PLAIN | {"rope_type": "yarn", "factor": 2}


@pytest.mark.parametrize(
    ("written", "overrides", "changed"),
    [
        (
            {"rope_parameters": PLAIN},
            {"rope_parameters": {"rope_type": "yarn", "factor": 2}},
            {"rope_parameters": YARN},
        ),
        (
            {"rope_parameters": PLAIN},
            {"rope_parameters": {"type": "yarn", "factor": 2}},
            {"rope_parameters": YARN | {"type": "yarn"}},
        ),
        ({"rope_parameters": YARN}, {"rope_parameters": None}, {"rope_parameters": PLAIN}),
        ({"rope_scaling": {"factor": 2}, "rope_theta": 9}, {"rope_scaling": None}, {"rope_scaling": None}),
        (
            {"rope_parameters": PLAIN, "rope_scaling": None},
            {"rope_scaling": {"rope_type": "yarn", "factor": 2}},
            {"rope_parameters": YARN, "rope_scaling": YARN},
        ),
        (
            {"rope_parameters": PLAIN, "rope_theta": 5e5},
            {"rope_theta": 7},
            {"rope_parameters": PLAIN | {"rope_theta": 7}, "rope_theta": 7},
        ),
        ({"text_config": {"a": 1, "b": 2}}, {"text_config": {"a": 3}}, {"text_config": {"a": 3, "b": 2}}),
        ({"a": 1, "text_config": {"a": 1}}, {"a": 3}, {"a": 3, "text_config": {"a": 3}}),
        (
            {"num_hidden_layers": 3, "layer_types": ["x", "y", "x"]},
            {"num_hidden_layers": 2},
            {"num_hidden_layers": 2, "layer_types": ["x", "y"]},
        ),
    ],
)
def test_the_rest_stays(written, overrides, changed):
    assert with_overrides(written, overrides) == written | changed


def test_a_misspelt_key_in_a_section_is_refused():
    with pytest.raises(InputError, match=r"no 'text_config\.hiden'. Did you mean 'hidden'"):
        with_overrides({"text_config": {"hidden": 1}}, {"text_config": {"hiden": 2}})
