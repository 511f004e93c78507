import json
from dataclasses import asdict
from functools import cache

from megatron_nvfp4.audit import audit
from megatron_nvfp4.audit.launch_files.launch_file import read_launch
from megatron_nvfp4.models import describe_model, plan_model
from megatron_nvfp4.targets.checkpoint import checkpoint_metadata
from megatron_nvfp4.targets.emit import emit
from megatron_nvfp4.targets.settings import Request
from tests.models.configs import deep_config


@cache
def deep_model():
    return describe_model(deep_config())


def emitted(target, recipe="nvfp4-rl", shapes=None, **options):
    shapes = shapes or deep_model()
    return emit(target, Request(plan=plan_model(recipe, shapes), shapes=shapes, **options))


def flag(settings, name):
    return settings.args[settings.args.index(name) + 1]


def write_checkpoint_json(folder, recipe="nvfp4-rl", shapes=None, **changes):
    shapes = shapes or deep_model()
    folder.mkdir(exist_ok=True)
    config = {key: value for key, value in shapes.config.items() if key != "quantization_config"}
    if metadata := checkpoint_metadata(plan_model(recipe, shapes), shapes):
        config["quantization_config"] = metadata.quantization_config | changes
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def launch_from(folder, content, name="launch.sh", role=None):
    """From Settings, a dictionary of variables, or a file's text."""
    if isinstance(content, dict):
        content = "".join(f"{key}={value}\n" for key, value in content.items() if value is not None)
    elif not isinstance(content, str | bytes):
        content = json.dumps(asdict(content))
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_launch(folder / name, None, role)


def run_audit(folder, trainer=None, rollout=None, shapes=None, **inputs):
    launches = {"trainer": trainer, "rollout": rollout}
    roles = {"trainer": "trainer", "rollout": "sampler"}
    launches = {
        side: launch_from(folder, each, side, roles[side])
        for side, each in launches.items()
        if each is not None
    }
    return audit(shapes or deep_model(), **launches, **inputs)


def found(report, severity="error"):
    """The messages of one severity, by check."""
    messages = {}
    for finding in report.findings:
        if finding.severity == severity:
            messages[finding.check] = messages.get(finding.check, "") + finding.message
    return messages
