"""The results of the checks, and their text and JSON forms."""

from collections import defaultdict
from collections.abc import Iterable
from enum import StrEnum
from typing import Any

from pydantic import BaseModel, computed_field

from stillroom.common.version import VERSION

ALL_NODES = "all nodes"


class Status(StrEnum):
    """The outcome of a check, in order of increasing severity."""

    SKIP = "skip"
    PASS = "pass"
    WARN = "warn"
    FAIL = "fail"


class Finding(BaseModel):
    """What a check found on one rank or node. `details` holds the measurements."""

    status: Status
    summary: str
    remedy: str | None = None
    details: dict[str, Any] = {}


class CheckResult(Finding):
    """A finding of the check named `check`. `rank` is None unless it concerns a single worker."""

    check: str
    node: str = ALL_NODES
    rank: int | None = None


class DoctorReport(BaseModel):
    """All results. This is what `--json` writes."""

    version: str = VERSION
    results: list[CheckResult] = []

    @computed_field  # type: ignore[prop-decorator]
    @property
    def passed(self) -> bool:
        """Whether no check failed. Warnings do not count."""
        return all(result.status != Status.FAIL for result in self.results)

    def format_summary(self) -> str:
        """Return one line that names the checks that failed or warned."""
        sentences = ["No check failed."] if self.passed else []
        for status, label in ((Status.FAIL, "Failed"), (Status.WARN, "Warnings")):
            if names := dict.fromkeys(result.check for result in self.results if result.status == status):
                sentences.append(f"{label}: {', '.join(names)}.")
        return " ".join(sentences)


def format_results(results: Iterable[CheckResult]) -> str:
    """Return a line for the most severe of `results` for each check and node, followed by its remedy."""
    results_by_line = defaultdict(list)
    for result in results:
        results_by_line[result.check, result.node].append(result)
    lines = []
    for node_results in results_by_line.values():
        result = max(node_results, key=lambda result: list(Status).index(result.status))
        location = f"{result.node}, rank {result.rank}" if result.remedy and result.rank is not None else result.node
        lines.append(f"{result.status.upper()}  {result.check:<12} {location}: {result.summary}")
        if result.remedy:
            lines.append(f"      Remedy: {result.remedy}")
    return "\n".join(lines)
