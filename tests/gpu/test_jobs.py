"""The tests' own way to start a server, with a script in SGLang's place whose later nodes are slow."""

import sys

import pytest

from tests.gpu import jobs

NODE = """
import http.server, socket, sys, time
flags = dict(zip(sys.argv, sys.argv[1:]))
port_base = "127.0.0.1", int(flags["--dist-init-addr"].split(":")[1]) + 1
is_first = flags["--node-rank"] == "0"
time.sleep(0 if is_first else 0.5)
socket.create_server(port_base).close()
print("server_args={}")
if is_first:
    held = socket.create_server(port_base)
    time.sleep(1)
class Healthy(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.end_headers()
http.server.HTTPServer(("127.0.0.1", int(flags["--port"])), Healthy).serve_forever()
"""


@pytest.mark.long
def test_the_first_node_binds_its_ports_after_the_others_have_checked_them(tmp_path, monkeypatch):
    (tmp_path / "node.py").write_text(NODE)
    monkeypatch.setattr(jobs, "SGLANG", f"{sys.executable} {tmp_path / 'node.py'}")
    with jobs.GpuServer(jobs.places("cpu", 3), tmp_path / "export", ["--attn-dp-size=3"], {}) as server:
        server.wait()
    assert ["server_args=" in log.read_text() for log in tmp_path.glob("server-*.log")] == [True] * 3
