"""What `doctor` reports."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Finding:
    subject: str
    found: str
    verdict: str = "ok"  # "warning": some uses will suffer; "problem": placement or training will
    remedy: str | None = None
