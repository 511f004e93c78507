"""verl's client of SGLang, which also asks whether the first update was proved.

An SGLang without the plugin skips the digests without a word, where vLLM fails on their name.
"""

from typing import Any

from verl.workers.rollout.sglang_rollout.sglang_rollout import ServerAdapter

from megatron_nvfp4.errors import RunError
from megatron_nvfp4.targets.engine import CONFIRM_ACTION, UNCONFIRMED


class ConfirmingAdapter(ServerAdapter):
    _is_confirmed = False

    async def update_weights(self, *arguments: Any, **options: Any) -> None:
        await super().update_weights(*arguments, **options)
        if self._engine is not None and not self._is_confirmed:  # one rank talks to each engine
            try:
                await self._engine._make_async_request("weights_checker", {"action": CONFIRM_ACTION})
            except Exception as error:
                raise RunError(UNCONFIRMED) from error
            self._is_confirmed = True
