"""Runs one of NeMo-RL's driver scripts, unedited, with our worker.

python -m megatron_nvfp4.hosts.nemo_rl_driver examples/run_grpo.py [its arguments]
"""

import runpy
import sys
from functools import partialmethod
from pathlib import Path

from megatron_nvfp4.hosts import register_nemo_rl_worker


def main() -> None:
    if len(sys.argv) < 2 or not Path(sys.argv[1]).is_file():
        print("error: Name one of NeMo-RL's scripts, such as examples/run_grpo.py.", file=sys.stderr)
        sys.exit(2)
    from nemo_rl.models.policy.lm_policy import Policy

    register_nemo_rl_worker()
    worker = "megatron_nvfp4.hosts.nemo_rl.PolicyWorker"
    Policy.__init__ = partialmethod(Policy.__init__, worker_extension_cls_fqn=worker)
    sys.argv = sys.argv[1:]
    sys.path.insert(0, str(Path(sys.argv[0]).parent))
    runpy.run_path(sys.argv[0], run_name="__main__")


if __name__ == "__main__":
    main()
