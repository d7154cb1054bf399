"""The TensorBoard plugin. It reads `report.json` itself, so it works under either data loader and any logger."""

from functools import partial
from pathlib import Path
from typing import Any

from tensorboard.backend.http_util import Respond
from tensorboard.plugins.base_plugin import FrontendMetadata, TBContext, TBPlugin
from werkzeug.wrappers import Request, Response

from lightning_dpx.compat.tensorboard import log_directories
from lightning_dpx.dashboard import runs
from lightning_dpx.report import text
from lightning_dpx.report.scaling import DOUBT

_STATIC = Path(__file__).parent / "static"
_TYPES = {".js": "text/javascript", ".css": "text/css"}


class DPXPlugin(TBPlugin):
    """Serves the tab's files and the runs' reports."""

    plugin_name = "dpx"

    def __init__(self, context: TBContext) -> None:
        self._roots = log_directories(context)
        #: As of the latest listing.
        self._found: dict[str, runs.Run] = {}

    def is_active(self) -> bool:
        return True  # with no runs, the tab says how to get some

    def frontend_metadata(self) -> FrontendMetadata:
        return FrontendMetadata(es_module_path="/static/index.js", tab_name="DPX", disable_reload=True)

    def get_plugin_apps(self) -> dict[str, Any]:
        routes: dict[str, Any] = {f"/static/{path.name}": partial(self._static, path) for path in _STATIC.iterdir()}
        routes.update({"/runs": self._runs, "/run": self._run})
        return {route: Request.application(view) for route, view in routes.items()}

    def _static(self, path: Path, request: Request) -> Response:
        return Respond(request, path.read_bytes(), _TYPES[path.suffix])

    def _runs(self, request: Request) -> Response:
        try:
            self._found = runs.find(self._roots)
        except Exception as error:  # each remote file system has errors of its own
            return Respond(request, {"error": f"The log directory cannot be read: {error}"}, "application/json")
        return Respond(request, {"runs": runs.summaries(self._found)}, "application/json")

    def _load(self, key: str) -> dict[str, Any]:
        run = self._found.get(key) or runs.find(self._roots).get(key)
        return runs.load(run) if run else {"error": "This run is gone."}

    def _run(self, request: Request) -> Response:
        """With `beside`, also what has changed from that run to this one."""
        run = self._load(request.args.get("id", ""))
        if "report" in run and (other := "beside" in request.args and self._load(request.args["beside"]).get("report")):
            a, b = other, run["report"]
            run["beside"] = {"phases_ms": a["phases_ms"], "changes": text.changes(a, b), "remarks": text.remarks(a, b)}
        return Respond(request, {**run, "doubt": DOUBT}, "application/json")
