"""AWS's error replies, for hooks that need their codes."""

from __future__ import annotations

from mlfleet.core.errors import TryAgain, WrongRequest


class AwsRefusal(WrongRequest):
    """AWS answered with a 3xx or 4xx. Hooks pick out the codes that mean something else, such as absence."""

    def __init__(self, call: str, code: str, text: str, status: int) -> None:
        super().__init__(f"AWS refused {call}: {code}: {text}")
        self.code, self.text, self.status = code, text, status


class AwsOutage(TryAgain):
    """AWS answered with a 5xx. EC2 reports a stockout this way, so the code is kept."""

    def __init__(self, call: str, code: str, text: str) -> None:
        super().__init__(f"AWS could not serve {call}: {code}: {text}")
        self.code = code
