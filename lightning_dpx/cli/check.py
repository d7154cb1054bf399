"""`dpx check`: whether an unchanged script gives on replicas what it gives on one device."""

import json
import math
import shutil
import sys
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

from lightning_dpx.cli.findings import Finding, explanation, findings, records_in
from lightning_dpx.cli.launch import launch, never_fitted, require_script
from lightning_dpx.report.model import ReportError
from lightning_dpx.report.text import wrapped

_STATUSES = {"same": 0, "differs": 1, "unknown": 2}
#: The precisions to try in turn, None being the script's own, and how far rounding may take two runs apart in each.
#: A model in float64 may still take its loss in float32.
_TOLERANCES = {"64-true": 1e-5, "32-true": 2e-3, None: 5e-2}


class Run(NamedTuple):
    """What a trial has noted and recorded."""

    result: dict[str, Any]
    records: list[dict[str, Any]]

    @property
    def ok(self) -> bool:
        return self.result["status"] == "ok"

    @property
    def out_of_memory(self) -> bool:
        return self.result["status"] == "out of memory"


class Check:
    """The runs of one script, at one precision and on one kind of device. They follow each other, to save memory."""

    def __init__(self, command: list[str], folder: Path, timeout_s: float, precision: str | None, on_cpu: bool) -> None:
        self._command, self._folder, self._timeout_s, self.precision = command, folder, timeout_s, precision
        self._setting = {"shared": str(folder / "shared"), "precision": precision, "on_cpu": on_cpu}
        shutil.rmtree(folder, ignore_errors=True)
        (folder / "shared").mkdir(parents=True)
        self.alone = self._run("one device", "single", seed=1)
        self.mode = "dp" if self.alone.result.get("asked", {}).get("mode") == "dp" else "ddp"
        self.replicas = (
            self._run(f"2 replicas under {self.mode.upper()}", self.mode, seed=1) if self.alone.ok else self.alone
        )

    def _run(self, name: str, mode: str, seed: int) -> Run:
        setting = {**self._setting, "devices": 1 if mode == "single" else 2, "mode": mode, "seed": seed}
        result = launch("check", setting, self._command, self._folder / name, self._timeout_s)
        outcome = "ran" if result["status"] == "ok" else result["status"]
        print(f"{name}, precision {self.precision or 'as set'}: {outcome}", file=sys.stderr)
        return Run(result, records_in(self._folder / name))

    def _first_difference(self, other: Run) -> Finding | None:
        precise = self.precision == "64-true"
        return next(findings(self.alone.records, other.records, _TOLERANCES[self.precision], precise), None)

    def answer(self) -> dict[str, Any]:
        alone, replicas = self.alone, self.replicas
        if not alone.ok:
            where = "" if alone.result["status"] == "uncheckable" else "The run on one device failed: "
            return _answer("unknown", f"{where}{alone.result['error']}")
        if (finding := self._first_difference(replicas)) is not None:
            return self._explained(finding)
        if not replicas.ok:
            return _answer("unknown", f"The run on replicas failed: {replicas.result['error']}")
        if not any(record["kind"] in ("gradient", "weight") for record in alone.records):
            return _answer("unknown", "`fit` ran no steps.")
        if compression := alone.result["asked"]["compression"]:
            fix = "All else matches. Drop `compression` for one device's result."
            return _answer("differs", f'`compression="{compression}"` rounds the gradients.', "compression", fix)
        stages = {record["where"] for record in alone.records}
        batches = f"{sum(stage.startswith('training') for stage in stages)} training batches"
        validation = " and a validation pass" * ("validation" in stages)
        return _answer("same", f"The loss, gradients, buffers and logged values agree over {batches}{validation}.")

    def _explained(self, finding: Finding) -> dict[str, Any]:
        again = self._run("one device again", "single", seed=2)
        noise = self._first_difference(again)
        noticed = self.replicas.result.get("differences", [])
        if not again.ok:
            return _answer("unknown", f"The second run on one device failed: {again.result['error']}")
        if noise is None or noise.position > finding.position:
            pads = any(run.result.get("pads") for run in (self.alone, self.replicas))
            return _answer("differs", str(finding), *explanation(finding, noticed, pads), finding)
        if self.replicas.result.get("permutes_shard"):
            message = "The step shuffles its shard, as mixup does, so samples meet only those on the same device."
            return _answer("differs", message, "mixing", "Shuffle the batch from `lightning_dpx.gather(...)`.", finding)
        message = (
            f"The script draws random numbers, or reads a clock: even two runs on one device disagree. {noise.subject}"
            f" is the first to, in {noise.where}."
        )
        fix = "Turn the noise off for the check, for instance by an argument of the script. Dropout is off already."
        return _answer("unknown", message, "random", fix)


def _answer(
    result: str, message: str, cause: str | None = None, fix: str | None = None, finding: Finding | None = None
) -> dict[str, Any]:
    first = finding and {
        "kind": finding.kind,
        "name": finding.name or None,
        "where": finding.where,
        "relative": finding.relative if math.isfinite(finding.relative) else None,
    }
    return {"result": result, "message": message, "cause": cause, "fix": fix, "first": first}


def _checked(script: str, args: list[str], timeout_s: float) -> dict[str, Any]:
    require_script(script)
    with tempfile.TemporaryDirectory(prefix="dpx-check-") as scratch:
        for on_cpu in (False, True):
            for precision in _TOLERANCES:
                runs = Check([script, *args], Path(scratch, "runs"), timeout_s, precision, on_cpu)
                if "asked" not in runs.alone.result:
                    raise never_fitted(script, runs.alone.result)
                if runs.alone.result["status"] != "failed" and not runs.replicas.out_of_memory:
                    break
            if not (runs.replicas.out_of_memory and runs.alone.result["asked"]["cuda"]):
                break
        noticed = runs.replicas.result.get("differences", [])
        return {**runs.answer(), "mode": runs.mode, "precision": runs.precision, "differences": noticed}


def check(script: str, args: list[str], timeout_s: float, as_json: bool) -> int:
    try:
        answer = _checked(script, args, timeout_s)
    except ReportError as error:
        if not as_json:
            raise
        answer = {**_answer("unknown", str(error)), "mode": None, "precision": None, "differences": []}
    if as_json:
        print(json.dumps(answer))
    else:
        title = {"same": "One device's result", "differs": "Not one device's result", "unknown": "Could not tell"}
        lines = [f"{title[answer['result']]}. {answer['message']}"]
        lines += [
            f"Likely cause ({answer['cause']}): {answer['fix']}" if answer["result"] == "differs" else answer["fix"]
        ]
        lines += [
            f"The run also noticed ({d['cause']}): {d['message']}"
            for d in answer["differences"]
            if d["cause"] != answer["cause"]
        ]
        print("\n" + "\n".join(wrapped(line, "") for line in lines if line))
    return _STATUSES[answer["result"]]
