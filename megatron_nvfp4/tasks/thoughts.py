"""Where a model's scratchpad begins and ends."""

import re

_MARKER = re.compile(r"<(/?)(?:\w+:)?think(?:ing)?>|\[(/?)THINK\]|◁(/?)think▷", re.IGNORECASE)


def after_thinking(response: str, in_thought: bool = False) -> str | None:
    """None while a thought is open. With `in_thought`, the prompt has opened one."""
    markers = list(_MARKER.finditer(response))
    if not markers:
        return None if in_thought else response
    return response[markers[-1].end() :] if any(markers[-1].groups()) else None


def ends_with_opening(text: str) -> bool:
    markers = list(_MARKER.finditer(text))
    return bool(markers) and not any(markers[-1].groups()) and not text[markers[-1].end() :].strip()


def before_thinking(text: str) -> str:
    return _MARKER.split(text, maxsplit=1)[0]
