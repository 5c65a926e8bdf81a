"""What the doctor found, with like nodes shown once."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from grug.text import count

CHECKS = ("cluster", "versions", "allocator", "devices", "memory", "port", "storage", "save")
_NAMES_SHOWN = 6


@dataclass(frozen=True)
class Finding:
    check: str
    status: Literal["ok", "failed", "skipped"]
    detail: str
    """For a failure, the cause and then what to do."""


def grouped(findings: Iterable[tuple[str | None, Finding]]) -> list[dict[str, Any]]:
    """Each distinct finding once, with its nodes. One about the whole cluster has None for its node."""
    nodes: dict[Finding, list[str]] = {}
    for node, finding in findings:
        nodes.setdefault(finding, []).extend([node] if node else [])
    order = sorted(nodes, key=lambda finding: (CHECKS.index(finding.check), finding.status != "ok"))
    return [vars(finding) | {"nodes": nodes[finding]} for finding in order]


def names_text(names: Sequence[str]) -> str:
    more = len(names) - _NAMES_SHOWN
    return ", ".join(names[:_NAMES_SHOWN]) + f" and {more} more" * (more > 0)


def render(report: Mapping[str, Any]) -> str:
    lines, everyone = [], len(report["nodes"])
    for row in report["checks"]:
        nodes = row["nodes"]
        if not nodes or everyone == 1:
            where = ""
        elif len(nodes) == everyone:
            where = f"all {everyone} nodes: "
        else:
            where = f"{count(len(nodes), 'node') if row['status'] == 'ok' else names_text(nodes)}: "
        status = "FAILED" if row["status"] == "failed" else row["status"]
        lines.append(f"{status:9}{row['check']:11}{where}{row['detail']}".replace("\n", "\n" + " " * 20))
    failed, skipped = (
        list(dict.fromkeys(row["check"] for row in report["checks"] if row["status"] == status))
        for status in ("failed", "skipped")
    )
    verdict = f"Failed: {', '.join(failed)}." if failed else f"No check failed on {count(everyone, 'node')}."
    return "\n".join([*lines, "", verdict + f" Skipped: {', '.join(skipped)}." * bool(skipped)])
