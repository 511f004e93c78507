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
        pytest.param(
            b"a: &a " + b"x" * 90_000 + b"\nb: [" + b"*a," * 30_000 + b"]", "1,048,576 characters", id="text"
        ),
        (b"a: !!python/name:os.system", "tag 'python/name:os.system' is not supported"),
        (b"a: 1\nb: 2\na: 3", ":3: the key 'a' is repeated"),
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


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_a_file_opens_however_an_editor_saved_it(encoding, line_end, tmp_path):
    (tmp_path / "file.yaml").write_bytes(f"\ufeffa: caf\u00e9{line_end}1: 2".encode(encoding))
    assert read_yaml(tmp_path / "file.yaml").data == {"a": "caf\u00e9", "1": 2}


def test_merged_keys_yield_to_written_ones_and_keep_their_lines():
    document = parse_yaml("a: &a {x: 1, y: 1}\nb: &b {x: 2, z: 2}\nc:\n  <<: [*a, *b]\n  y: 3", "f")
    assert document.data["c"] == {"x": 1, "y": 3, "z": 2}
    assert [document.place(("c", key)) for key in "xyz"] == ["f:1", "f:5", "f:2"]
