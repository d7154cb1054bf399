"""The report, and its file."""

import json
import os
from pathlib import Path
from typing import Any, Literal, Protocol

from lightning_dpx.report.phases import PHASES

FORMAT = 1
FILE_NAME, TRACE_NAME = "report.json", "trace.json"
#: Begins the name of a folder inside `dpx/` that keeps the files of an earlier run.
EARLIER = "earlier_"
# Limits that keep any file within 1 GB of memory. A rank takes at most 9 kB, 3 objects and 1,800 values.
_MOST_MB, _MOST_OBJECTS, _MOST_VALUES = 32, 200_000, 6_000_000
_MOST_LEVELS, _MOST_TEXT, _LARGEST = 16, 100_000, 1e18


class ReportError(ValueError):
    """A file that cannot be read as a report. The message is one line."""


class Readable(Protocol):
    """A file, which shows as its name."""

    def open(self, mode: Literal["rb"], /) -> Any: ...


class Record(dict[str, Any]):
    """A JSON object whose keys can also be read as attributes."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(name)
        value = self[name]
        if isinstance(value, list):
            return [Record(item) if isinstance(item, dict) else item for item in value]
        return Record(value) if isinstance(value, dict) else value


class Report(Record):
    """The contents of `report.json`. `print(report)` gives the table and the verdict."""

    def to_dict(self) -> dict[str, Any]:
        return dict(self)

    def __str__(self) -> str:
        from lightning_dpx.report.text import render

        return render(self)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Report":
        """Read a `report.json`, or the newest one in a log folder."""
        return cls.read(find(Path(path)))

    @classmethod
    def read(cls, path: Readable) -> "Report":
        data = read_json(path)
        try:
            _check(data)
        except (KeyError, TypeError, AttributeError) as error:
            raise ReportError(f"{path} is not a whole DPX report. Train again to write a new one.") from error
        return cls(data)


def find(path: Path) -> Path:
    if not path.exists():
        raise ReportError(f"{path} does not exist. Give a log folder, such as lightning_logs, or a {FILE_NAME}.")
    if not path.is_dir():
        return path
    near = [place for place in (path / FILE_NAME, path / "dpx" / FILE_NAME) if place.is_file()]
    if not (found := near or list(path.rglob(f"dpx/{FILE_NAME}")) or list(path.rglob(FILE_NAME))):
        raise ReportError(f"{path} holds no {FILE_NAME}. Train with DPXStrategy or PhaseMonitor, and with a logger.")
    return max(found, key=lambda place: place.stat().st_mtime)


def read_json(path: Readable) -> dict[str, Any]:
    """One of our files, in a format that this release knows."""
    try:
        with path.open("rb") as file:
            text = file.read((_MOST_MB << 20) + 1)
        if (
            len(text) > _MOST_MB << 20
            or text.count(b"{") > _MOST_OBJECTS
            or text.count(b",") + text.count(b"[") > _MOST_VALUES
        ):
            raise ReportError(
                f"{path} is too large to be a DPX report: the limits are {_MOST_MB} MB, {_MOST_OBJECTS:,} objects and"
                f" {_MOST_VALUES:,} values."
            )
        data = json.loads(text)
        _check_values(data)
    except OSError as error:
        raise ReportError(f"{path} cannot be read: {error.strerror or error}.") from error
    except ReportError:
        raise
    except (ValueError, RecursionError) as error:
        raise ReportError(f"{path} is damaged, or is not JSON. Give a {FILE_NAME} or its log folder.") from error
    if not isinstance(data, dict) or type(data.get("format")) is not int:
        raise ReportError(f"{path} is not a DPX report. Give a {FILE_NAME} or its log folder.")
    if data["format"] > FORMAT:
        raise ReportError(
            f"{path} has format {data['format']}, from a newer release. Upgrade lightning-dpx to read it."
        )
    return data


def _check_values(value: Any, level: int = 0) -> None:
    if level > _MOST_LEVELS:
        raise ValueError("nested too deeply")
    for item in value.values() if type(value) is dict else value if type(value) is list else ():
        if type(item) in (int, float):
            if not abs(item) <= _LARGEST:
                raise ValueError("not a number that a run could give")
        elif item and type(item) is not str:
            _check_values(item, level + 1)


def _check(data: dict[str, Any]) -> None:
    numbers = [data[key] for key in ("devices", "global_batch", "steps", "step_ms", "samples_per_s")]
    for part in (data, *data["ranks"]):
        numbers += [part["phases_ms"].get(name, 0) for name in PHASES]
    numbers += [rank["rank"] for rank in data["ranks"]]
    numbers += [*data.get("aside_s", {}).values(), *data.get("communication", {}).values()]
    for key in ("host_phases_ms", "median_ms", "p95_ms"):
        numbers += (data.get(key) or {}).values()
    numbers += [
        data.get(key) or 0 for key in ("products_per_step", "peak_memory_bytes", "break_even_batch", "noise_scale")
    ]
    verdict = data["verdict"]
    texts = [data["mode"], *data.get("unseen", ())]
    texts += [] if verdict is None else [verdict["kind"], verdict["message"], *verdict["advice"]]
    texts += [
        *data.get("aside_s", {}),
        *(data.get(key) or "" for key in ("status", "error", "stuck", "folder", "workload")),
    ]
    numbers += [data.get(key) or 0 for key in ("updated", "started", "step_spread")]
    if since := data.get("since"):
        numbers += [since["step"], since["steps"], since["step_ms"], *since["phases_ms"].values()]
    texts += [each[key] for each in data.get("differences", ()) for key in ("cause", "message")]
    if not all(type(n) in (int, float) and n >= 0 for n in numbers) or not all(type(t) is str for t in texts):
        raise TypeError
    if len(texts) + sum(map(len, texts)) > _MOST_TEXT:
        raise TypeError


def write_json(data: Any, path: str) -> None:
    """Replace the file in one move, so that a reader never sees half of it."""
    text = json.dumps(data, separators=(",", ":"), allow_nan=False)
    if "://" in path:
        import fsspec

        with fsspec.open(path, "w") as remote:
            remote.write(text)
        return
    target = Path(path)
    target.parent.mkdir(parents=True, exist_ok=True)
    draft = target.with_name(f".{target.name}.{os.getpid()}")
    try:
        draft.write_text(text)
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)
