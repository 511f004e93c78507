"""The class for vLLM's `--worker-extension-cls`, by which /collective_rpc reaches each rank's receiver."""

import json
from typing import Any

from megatron_nvfp4.targets.engine import PLUGIN


class Updates:
    def megatron_nvfp4(self: Any, request: str) -> dict[str, Any]:
        return getattr(self.get_model(), PLUGIN).receiver.handle(json.loads(request))
