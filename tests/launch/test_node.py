"""How a node starts its servers, with a module in SGLang's place that notes what it was given."""

import json
import sys
from argparse import Namespace
from pathlib import Path

import pytest

from megatron_nvfp4 import RunError
from megatron_nvfp4.launch import ports
from megatron_nvfp4.launch.job import NODES_VARIABLES
from megatron_nvfp4.launch.node import Node
from megatron_nvfp4.launch.processes import Processes
from megatron_nvfp4.targets.engine import KEY_VARIABLE

SERVER = """
import json, os, pathlib, sys, time
flags = dict(word.split("=") for word in sys.argv if "=" in word)
notes = pathlib.Path(__file__).parent
(notes / f"{flags['--port']}.note").write_text(json.dumps([flags, os.get_exec_path()[0]]))
while sum(note.stat().st_size > 0 for note in notes.glob("*.note")) < 4:
    time.sleep(0.01)
"""


@pytest.fixture
def node(tmp_path, monkeypatch):
    def of(*command, doctor=False):
        options = {
            "checkpoint": tmp_path,
            "servers": 4,
            "port": 31000,
            "server_gpus": 0,
            "server_nodes": 1,
            "doctor": doctor,
        }
        return Node(Namespace(role="engine", folder=tmp_path, **options), list(command), processes)

    (tmp_path / "job").mkdir()
    (tmp_path / "job/run.yaml").write_text("extends: tiny")
    (tmp_path / "config.json").touch()
    monkeypatch.setattr(Node, "_audit", lambda *_: None)
    for name, value in {NODES_VARIABLES["engine"]: "here=127.0.0.1", KEY_VARIABLE: "key"}.items():
        monkeypatch.setenv(name, value)
    processes = Processes()
    yield of
    processes.kill_all()


def test_servers_get_ports_of_their_own_and_find_their_environment_s_programs(node, tmp_path, monkeypatch):
    (tmp_path / "server.py").write_text(SERVER)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setenv("PATH", "/usr/bin")
    monkeypatch.setattr(ports, "_PORTS", range(31000, 31085))  # so that a careless draw would collide
    with pytest.raises(RunError, match="server ended"):
        node(sys.executable, "-m", "server", "--attn-dp-size=2").run()
    given, folders = zip(*(json.loads(note.read_text()) for note in tmp_path.glob("*.note")), strict=True)
    used = []
    for flags in given:
        host, meeting = flags["--dist-init-addr"].split(":")
        used += [int(flags["--port"]), int(flags["--nccl-port"]), *range(int(meeting), int(meeting) + 14)]
        assert host == "127.0.0.1"
    assert len(set(used)) == 4 * 16
    assert set(folders) == {str(Path(sys.executable).parent)}


def test_doctor_checks_the_engine_s_interpreter(node, monkeypatch):
    def stop(_, *arguments):
        raise RunError(" ".join(arguments))

    monkeypatch.setattr(Node, "_run_ours", stop)
    with pytest.raises(RunError, match=r"^doctor .* --engine sglang --engine-python /its/python --plugin$"):
        node(
            "/its/python", "-m", "sglang.launch_server", "--quantization", "megatron_nvfp4", doctor=True
        ).run()
