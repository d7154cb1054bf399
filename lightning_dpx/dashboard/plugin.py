"""The TensorBoard plugin. It reads `report.json` itself, so it works under either data loader and any logger."""

from functools import partial
from pathlib import Path
from typing import Any

from tensorboard.backend.http_util import Respond
from tensorboard.plugins.base_plugin import FrontendMetadata, TBContext, TBPlugin
from werkzeug.wrappers import Request, Response

from lightning_dpx.dashboard import runs

_STATIC = Path(__file__).parent / "static"
_TYPES = {".js": "text/javascript", ".css": "text/css"}


class DPXPlugin(TBPlugin):
    """Serves the tab's files and the runs' reports."""

    plugin_name = "dpx"

    def __init__(self, context: TBContext) -> None:
        self._roots = {"": context.logdir or ""}
        if spec := getattr(context.flags, "logdir_spec", ""):
            parts = (part.partition(":") for part in spec.split(","))
            self._roots = {name: path or name for name, _, path in parts}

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
        return Respond(request, runs.summaries(self._roots), "application/json")

    def _run(self, request: Request) -> Response:
        path = runs.find(self._roots).get(request.args.get("name", ""))
        return Respond(request, runs.load(path) if path else {"error": "This run is gone."}, "application/json")
