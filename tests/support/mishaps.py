"""Things that go wrong between a sync and an engine with the serving plugin."""

from megatron_nvfp4 import RunError

MISHAPS = ("request lost", "answer lost", "request repeated", "old request replayed", "sender killed")


class Mishap:
    """Stands between the sync and the ranks, and strikes once, at a request that chance picks."""

    def __init__(self, kind, chance, earlier):
        """`earlier` collects every request, for later mishaps to replay."""
        self.kind, self._chance, self._earlier = kind, chance, earlier
        self._action = chance.choice(["begin", "receive", "receive", "commit", "accept"])
        self._passes = chance.randrange(2) if self._action == "receive" else 0
        self.struck = False

    def __call__(self, request, forward):
        if self.struck and self.kind == "sender killed":
            raise RunError("The sender is dead.")
        if self.struck or request["action"] != self._action or self._pass():
            self._earlier.append(request)
            return forward(request)
        self.struck = True
        if self.kind == "old request replayed":
            forward(self._chance.choice(self._earlier or [request]))
        elif self.kind in ("answer lost", "request repeated"):
            forward(request)
        if self.kind in ("request repeated", "old request replayed"):
            return forward(request)
        raise RunError(f"A mishap: {self.kind}.")

    def _pass(self):
        self._passes -= 1
        return self._passes >= 0
