"""Finding reports and scans under TensorBoard's log directories."""

import os
from collections.abc import Iterator, Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any

from lightning_dpx.report.model import FILE_NAME, Report, ReportError, read_json
from lightning_dpx.report.scaling import SCANS

_SUMMARY = ("mode", "devices", "global_batch", "step_ms", "samples_per_s", "phases_ms")


def _files(root: Path) -> Iterator[tuple[str, Path]]:
    visited = set()
    for folder, subfolders, files in os.walk(root, followlinks=True):
        if (real := os.path.realpath(folder)) in visited:
            subfolders.clear()
            continue
        visited.add(real)
        place = Path(folder)
        if FILE_NAME in files and (place.name == "dpx" or "trace.json" in files or place == root or len(files) == 1):
            run = place.parent if place.name == "dpx" and place != root else place
            yield run.relative_to(root).as_posix(), place / FILE_NAME
        if place.name == SCANS:
            yield from (
                ((place / name).relative_to(root).as_posix()[:-5], place / name)
                for name in files
                if name.endswith(".json")
            )


def find(roots: Mapping[str, str]) -> dict[str, Path]:
    """Each run's file, by the name that TensorBoard gives the run."""
    return {
        f"{prefix}/{name}" if prefix else name: path
        for prefix, root in roots.items()
        for name, path in _files(Path(root).expanduser())
    }


def load(path: Path) -> dict[str, Any]:
    """The run as `report` or `scan`, or as `error` if its file cannot be read."""
    try:
        return {"scan": read_json(path)} if path.parent.name == SCANS else {"report": Report.load(path)}
    except ReportError as error:
        return {"error": str(error)}


@lru_cache(maxsize=4096)
def _summary(path: Path, changed: int) -> dict[str, Any]:
    run = load(path)
    if report := run.get("report"):
        return {"report": {**{key: report[key] for key in _SUMMARY}, "kind": (report["verdict"] or {}).get("kind")}}
    return {"scan": True} if "scan" in run else run


def summaries(roots: Mapping[str, str]) -> list[dict[str, Any]]:
    """All runs, newest first."""
    runs = []
    for name, path in find(roots).items():
        try:
            changed = path.stat().st_mtime_ns
        except OSError:  # deleted since it was found
            continue
        runs.append({"name": name, "changed": changed / 1e9, **_summary(path, changed)})
    return sorted(runs, key=lambda run: -run["changed"])
