"""Finding reports and scans under TensorBoard's log directories, be they local or remote."""

import os
import posixpath
import time
from collections.abc import Iterator, Mapping
from functools import lru_cache
from typing import Any, NamedTuple
from urllib.parse import quote, unquote

from fsspec.core import url_to_fs

from lightning_dpx.report.costs import steady
from lightning_dpx.report.model import EARLIER, FILE_NAME, TRACE_NAME, Report, ReportError, read_json
from lightning_dpx.report.scaling import SCANS

_SUMMARY = ("mode", "devices", "global_batch", "step_ms", "samples_per_s", "phases_ms")
_DETAILS = ("status", "workload", "started", "updated")
# Where a server does not say when a file has changed, it is read again this often.
_REREAD_S = 10
_MOST_LEVELS = 32
NO_REPORT = (
    "It has no DPX report. It was trained without DPXStrategy and PhaseMonitor or with profile=False, only evaluated,"
    " or has not finished its first steps."
)


class File(NamedTuple):
    """A report or a scan, as it was when it was found."""

    files: Any
    path: str
    changed: float

    def open(self, mode: str) -> Any:
        try:
            return self.files.open(self.path, mode)
        except OSError:
            raise
        except Exception as error:  # each remote file system has errors of its own
            raise OSError(str(error)) from error

    def __str__(self) -> str:
        return _readable(self.path)


class Run(NamedTuple):
    """What TensorBoard lists as a run, or one of our scans."""

    name: str
    #: None if it has only events.
    file: File | None
    changed: float


def _readable(name: str) -> str:
    return os.fsencode(name).decode(errors="replace")


def _changed(entry: Mapping[str, Any]) -> float:
    stamp = entry.get("mtime") or entry.get("LastModified")
    stamp = stamp.timestamp() if hasattr(stamp, "timestamp") else stamp  # type: ignore[union-attr]
    return stamp if isinstance(stamp, int | float) else time.time() // _REREAD_S * _REREAD_S


def _walk(
    files: Any, folder: str, names: tuple[str, ...], above: tuple[str, ...]
) -> Iterator[tuple[tuple[str, ...], Any]]:
    """Each folder's names below the root, and its files by name. Links are followed, except into a circle."""
    local = "file" in files.protocol
    real = os.path.realpath(folder) if local else folder.rstrip("/")
    if real in above or len(above) > _MOST_LEVELS:
        return
    try:
        entries = files.ls(folder, detail=True)
    except (FileNotFoundError, NotADirectoryError, PermissionError):
        return
    found: dict[str, Any] = {}
    folders: dict[str, Any] = {}
    for entry in entries:
        name = posixpath.basename(entry["name"].rstrip("/"))
        is_folder = os.path.isdir(entry["name"]) if local else entry["type"] == "directory"
        (folders if is_folder else found)[unquote(name) if "://" in entry["name"] else name] = entry
    yield names, found
    for name, entry in folders.items():
        yield from _walk(files, entry["name"], (*names, name), (*above, real))


def _runs_under(root: str) -> Iterator[tuple[str, File | None, float]]:
    files, path = url_to_fs(os.path.expanduser(root), use_listings_cache=False)
    for names, found in _walk(files, path if "://" not in path or path.endswith("/") else f"{path}/", (), ()):
        last = names[-1] if names else ""
        if events := [entry for name, entry in found.items() if "tfevents" in name]:
            yield "/".join(names), None, max(map(_changed, events))
        if (entry := found.get(FILE_NAME)) and (last in ("dpx", "") or TRACE_NAME in found or len(found) == 1):
            earlier = names[-2:-1] == ("dpx",) and last.startswith(EARLIER)
            name = "/".join(names[:-2] if earlier else names[:-1] if last == "dpx" else names)
            yield (
                f"{name or '.'} ({last.replace('_', ' ')})" if earlier else name,
                File(files, entry["name"], _changed(entry)),
                _changed(entry),
            )
        for name, entry in found.items() if last == SCANS else ():
            if name.endswith(".json"):
                yield "/".join((*names, name[:-5])), File(files, entry["name"], _changed(entry)), _changed(entry)


def find(roots: Mapping[str, str]) -> dict[str, Run]:
    """Each run by an id that is safe in a URL. `roots` gives the prefix of each log directory."""
    runs: dict[str, Run] = {}
    for number, (root, prefix) in enumerate(roots.items()):
        own: dict[str, Run] = {}
        for relative, file, changed in _runs_under(root):
            name = posixpath.join(prefix, relative or ".")
            if file or name not in own:
                own[name] = Run(_readable(name), file, changed)
        for name, run in own.items():
            key = quote(os.fsencode(name))
            runs.update(
                {f"{key}~{number}": run._replace(name=f"{run.name} (in {root})")} if key in runs else {key: run}
            )
    return runs


def load(run: Run) -> dict[str, Any]:
    """As `report` or `scan`, or as `error` if there is none to show. `basis` has the figures of a report's verdict."""
    if run.file is None:
        return {"error": NO_REPORT}
    try:
        if posixpath.basename(posixpath.dirname(run.file.path)) == SCANS:
            return {"scan": read_json(run.file)}
        report = Report.read(run.file)
        return {"report": report, "basis": {key: steady(report)[key] for key in ("step_ms", "samples_per_s")}}
    except (ReportError, KeyError, TypeError, AttributeError) as error:
        return {"error": str(error) if isinstance(error, ReportError) else f"{run.file} is damaged."}


@lru_cache(maxsize=4096)
def _summary(run: Run) -> dict[str, Any]:
    loaded = load(run)
    if report := loaded.get("report"):
        figures = {key: report.get(key) for key in (*_SUMMARY, *_DETAILS)}
        return {"report": {**figures, "kind": (report["verdict"] or {}).get("kind")}}
    return {"scan": True} if "scan" in loaded else {**loaded, "missing": run.file is None}


def summaries(runs: Mapping[str, Run]) -> list[dict[str, Any]]:
    """Newest first."""
    listed = [{"id": key, "name": run.name, "changed": run.changed, **_summary(run)} for key, run in runs.items()]
    return sorted(listed, key=lambda run: -((run.get("report") or {}).get("updated") or run["changed"]))
