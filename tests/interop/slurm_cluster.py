"""A real Slurm of three nodes on this machine, installed from Debian's packages where it is missing.

It lives in network and process namespaces of its own: the only interface is loopback, and when the first
process goes, which it does with the tests, the kernel ends every daemon and job.
"""

import os
import shutil
import socket
import subprocess
from functools import partial
from pathlib import Path

import pytest

from tests.support.waiting import wait_until

PACKAGES = {
    "slurmctld": "slurmctld",
    "slurmd": "slurmd",
    "sbatch": "slurm-client",
    "munged": "munge",
    "ip": "iproute2",
    "ps": "procps",
    "nsenter": "util-linux",
    "sshd": "openssh-server",
}
NODES = ("n1", "n2", "n3")

_CONFIG = """\
ClusterName=tests
SlurmctldHost={host}(127.0.0.1)
SlurmUser=root
AuthInfo=socket={folder}/munge.socket,cred_expire=20
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/%n.pid
SlurmctldLogFile={folder}/slurmctld.log
SlurmdLogFile={folder}/%n.log
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=2,batch_sched_delay=0
MessageTimeout=60
KillWait=5
ReturnToService=2
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
{nodes}
PartitionName=main Nodes=ALL Default=YES PriorityTier=1 GraceTime=900
PartitionName=urgent Nodes=ALL PriorityTier=2
"""

_SSH_CONFIG = """\
ListenAddress 127.0.0.1:2222
HostKey {folder}/host
PidFile {folder}/sshd.pid
AuthorizedKeysFile {folder}/user.pub
AuthenticationMethods publickey
StrictModes no
SetEnv SLURM_CONF={folder}/slurm.conf
Subsystem sftp internal-sftp
"""

_START = """\
set -e
ip link set lo up
ip address add 127.0.0.2/8 dev lo  # with one address, not even 127.0.0.1 resolves
munged --force --key-file=munge.key --socket="$PWD/munge.socket" --pid-file="$PWD/munge.pid" \
    --log-file="$PWD/munge.log" --seed-file="$PWD/munge.seed"
slurmctld
for node in "$@"; do slurmd -N "$node"; done
echo started
read -r  # until the tests close the pipe, or die
"""


class SlurmCluster:
    def __init__(self, folder):
        self.folder = Path(folder)
        _install()
        self._configure()
        self.env = {
            **{name: value for name, value in os.environ.items() if not name.startswith(("SLURM", "SBATCH"))},
            "SLURM_CONF": str(self.folder / "slurm.conf"),
            "GLOO_SOCKET_IFNAME": "lo",
            "OMP_NUM_THREADS": "1",
        }
        self._namespaces = subprocess.Popen(
            ["unshare", "--net", "--pid", "--mount-proc", "--kill-child", "bash", "-c", _START, "-", *NODES],
            cwd=self.folder,
            env=self.env,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )

    def __enter__(self):
        try:
            assert self._namespaces.stdout.readline() == "started\n", "Slurm's daemons did not start"
            until(lambda: self.output("sinfo", "-h", "-p", "main", "-o", "%D %T") == "3 idle", seconds=120)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self._namespaces.stdin.close()
        self._namespaces.stdout.close()
        self._namespaces.wait(60)

    def start(self, *command, **options):
        """On the cluster's login node."""
        inside = f"/proc/{self._namespaces.pid}/ns"
        enter = [
            "nsenter",
            f"--net={inside}/net",
            f"--pid={inside}/pid_for_children",
            f"--mount={inside}/mnt",
        ]
        return subprocess.Popen(
            [*enter, f"--wd={self.folder}", *map(str, command)],
            **{"env": self.env, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, **options},
            stdin=subprocess.DEVNULL,
            text=True,
        )

    def output(self, *command):
        return self.start(*command).communicate(timeout=300)[0].strip()

    def serve_ssh(self):
        """Starts an SSH server on the login node, with its own keys. Returns a cluster's `ssh` section."""
        for name in ("host", "user"):
            subprocess.run(["ssh-keygen", "-qt", "ed25519", "-N", "", "-f", self.folder / name], check=True)
        (self.folder / "sshd.conf").write_text(_SSH_CONFIG.format(folder=self.folder))
        Path("/run/sshd").mkdir(exist_ok=True)
        assert not self.output(shutil.which("sshd"), "-f", self.folder / "sshd.conf")
        until(lambda: "127.0.0.1:2222" in self.output("ss", "-Hltn"), seconds=30)
        return {"host": "127.0.0.1", "port": 2222, "user": "root", "identity": str(self.folder / "user")}

    def _configure(self):
        host = socket.gethostname().partition(".")[0]
        nodes = "\n".join(
            f"NodeName={name} NodeHostname={host} NodeAddr=127.0.0.1 Port={port} CPUs=1"
            for port, name in enumerate(NODES, 17001)
        )
        (self.folder / "slurm.conf").write_text(_CONFIG.format(host=host, folder=self.folder, nodes=nodes))
        (self.folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
        (self.folder / "munge.key").touch(0o600)
        (self.folder / "munge.key").write_bytes(os.urandom(128))


until = partial(wait_until, seconds=900, pause=0.3)


def _install():
    if os.geteuid() != 0 or not shutil.which("apt-get"):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("a private Slurm needs root on Debian")
    missing = [package for program, package in PACKAGES.items() if not shutil.which(program)]
    if not missing:
        return
    # Debian starts a package's services unless this file forbids it.
    policy = Path("/usr/sbin/policy-rc.d")
    if ours := not policy.exists():
        policy.write_text("#!/bin/sh\nexit 101\n")
        policy.chmod(0o755)
    try:
        apt = ["apt-get", "-qq", "-o", "DPkg::Lock::Timeout=300"]
        env = {**os.environ, "DEBIAN_FRONTEND": "noninteractive"}
        subprocess.run([*apt, "update"], env=env, check=True)
        subprocess.run([*apt, "install", "-y", "--no-install-recommends", *missing], env=env, check=True)
    finally:
        if ours:
            policy.unlink()
