"""What an audit found."""

from dataclasses import dataclass, field
from typing import Literal

type Severity = Literal["error", "warning"]


@dataclass(frozen=True)
class Finding:
    severity: Severity
    check: str
    message: str
    """What disagrees, what follows from it, and the fix."""


@dataclass
class Report:
    findings: list[Finding] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    """What could not be checked, and what was assumed."""

    @property
    def failed(self) -> bool:
        return any(finding.severity == "error" for finding in self.findings)

    def add(self, severity: Severity, check: str, message: str) -> None:
        if (finding := Finding(severity, check, message)) not in self.findings:
            self.findings.append(finding)

    def error(self, check: str, message: str) -> None:
        self.add("error", check, message)

    def warning(self, check: str, message: str) -> None:
        self.add("warning", check, message)

    def note(self, message: str) -> None:
        if message not in self.notes:
            self.notes.append(message)


def some(names: list[str]) -> str:
    return names[0] if len(names) == 1 else f"{names[0]} (and {len(names) - 1:,} more)"
