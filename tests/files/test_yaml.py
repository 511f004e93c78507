import pytest
from pydantic import BaseModel, ConfigDict

from megatron_nvfp4 import InputError
from megatron_nvfp4.files.document import validate
from megatron_nvfp4.files.yaml import parse_override, parse_yaml, read_yaml


class Optimizer(BaseModel):
    model_config = ConfigDict(extra="forbid")
    lr: float = 1.0
    fused: bool = True


class Run(BaseModel):
    optimizer: Optimizer | None = None


@pytest.mark.parametrize(
    ("written", "value"),
    [
        ("1e-5", 1e-5),
        ("010", "010"),
        ("1:30", "1:30"),
        ("no", "no"),
        ("TRUE", True),
        ("'7'", "7"),
        ("~", None),
    ],
)
def test_scalars_mean_what_they_look_like(written, value):
    found = parse_yaml(f"key: {written}", "text").data["key"]
    assert (found, type(found)) == (value, type(value))


def test_overrides_merge_and_errors_name_the_option():
    base = parse_yaml("optimizer:\n  fused: off", "run.yaml")
    run = validate(base.merged(parse_override("optimizer.lr=1e-5")), Run)
    assert run.optimizer == Optimizer(lr=1e-5, fused=False)
    with pytest.raises(InputError, match=r"^--set optimizer.lrr=1: optimizer.lrr: .*Did you mean 'lr'"):
        validate(base.merged(parse_override("optimizer.lrr=1")), Run)
    with pytest.raises(InputError, match="expected key=value"):
        parse_override("optimizer.lr")


def _bomb(item):
    return "a0: &a0 {x: 1}\n" + "".join(
        f"a{n}: &a{n} {item(', '.join([f'*a{n - 1}'] * 9))}\n" for n in range(1, 12)
    )


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        pytest.param(_bomb(lambda aliases: f"[{aliases}]").encode(), "limit of 50,000 values", id="aliases"),
        pytest.param(_bomb(lambda aliases: f"{{<<: [{aliases}]}}").encode(), "limit of 50,000", id="merges"),
        pytest.param(b"a: &a [*a]", "contain themselves", id="recursive"),
        pytest.param(b"a: " + b"[" * 5000, "limit of 32 levels", id="deep"),
        pytest.param(b"#" * 300_000, "limit of 256 KiB", id="large"),
        (b"a: 1\nb: caf\xe9", ":2: this is not UTF-8"),
        (b"a: \x00", "control character"),
        ("a: 1\nb:\u00a02\nc: 3".encode(), "no-break spaces"),
        (b"# nothing", "is empty"),
        (b"- a", "key: value"),
        (b"a: 1\n---\nb: 2", "single document"),
    ],
)
def test_unusable_files_are_refused_with_the_cause(content, expected, tmp_path):
    (tmp_path / "file.yaml").write_bytes(content)
    with pytest.raises(InputError, match=expected):
        read_yaml(tmp_path / "file.yaml")
