"""The `dpx` command."""

import argparse
import io
import json
import math
import sys
from collections.abc import Sequence

from lightning_dpx.report.diagnosis import FEWEST_STEPS
from lightning_dpx.report.model import Report, ReportError
from lightning_dpx.report.text import comparison, printable

_RUN = "a log folder, of which the newest run is taken, or a report.json"


def _amount(text: str) -> float:
    if not 0 <= (value := float(text)) < math.inf:
        raise argparse.ArgumentTypeError(f"use 0 or more, not {text}")
    return value


_amount.__name__ = "number"


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="dpx", description="See where a Lightning run's time goes, and whether its result is one device's."
    )
    commands = parser.add_subparsers(required=True, metavar="{report,compare,scan,check}")

    report = commands.add_parser("report", help="print a run's phases and verdict")
    report.add_argument("run", metavar="RUN", help=_RUN)
    report.add_argument("--json", action="store_true", help="print the report's data")
    report.set_defaults(command=_report)

    compare = commands.add_parser("compare", help="show what changed from run A to run B")
    compare.add_argument("a", metavar="A", help=_RUN)
    compare.add_argument("b", metavar="B")
    help_gate = "exit with 1 if B takes more than this much longer than A for each sample"
    compare.add_argument("--fail-slower", type=_amount, metavar="PERCENT", help=help_gate)
    compare.set_defaults(command=_compare)

    scan = commands.add_parser("scan", help="measure a training script on 1, 2, 4, ... devices")
    scan.add_argument("--json", action="store_true", help="print only the runs, as JSON")
    scan.add_argument("--logdir", default="lightning_logs", help="where the result goes (default: lightning_logs)")
    scan.set_defaults(command=_scan)

    epilog = "Exits with 0 if the result is one device's, 1 if it differs, and 2 if it could not tell."
    check = commands.add_parser("check", help="try whether a training script gives one device's result", epilog=epilog)
    check.add_argument("--json", action="store_true", help="print the answer as JSON")
    check.set_defaults(command=_check)

    for command in (scan, check):
        help_timeout = "for each trial (default: 120)"
        command.add_argument("--timeout", type=_amount, default=120, metavar="SECONDS", help=help_timeout)
        command.add_argument("script", help="a script that trains with DPXStrategy")
        command.add_argument("args", nargs=argparse.REMAINDER, help="passed on to the script")
    return parser


def _report(options: argparse.Namespace) -> int:
    report = Report.load(options.run)
    if options.json:
        json.dump(report, sys.stdout, indent=2)
    print("" if options.json else report)
    return 0


def _compare(options: argparse.Namespace) -> int:
    a, b = Report.load(options.a), Report.load(options.b)
    if options.fail_slower is not None and min(a["steps"], b["steps"]) < FEWEST_STEPS:
        raise ReportError("A run has too few steps after warm-up for `--fail-slower`. Train for at least 10 batches.")
    print(comparison(a, b))
    if options.fail_slower is None:
        return 0
    slower = (a["samples_per_s"] / b["samples_per_s"] - 1) * 100 if b["samples_per_s"] else math.inf
    if slower > options.fail_slower:
        print(
            f"dpx: B takes {slower:.1f}% longer for each sample, over the {options.fail_slower:g}% allowed.",
            file=sys.stderr,
        )
    return int(slower > options.fail_slower)


def _scan(options: argparse.Namespace) -> int:
    from lightning_dpx.cli.scan import scan

    return scan(options.script, options.args, options.timeout, options.logdir, options.json)


def _check(options: argparse.Namespace) -> int:
    from lightning_dpx.cli.check import check

    return check(options.script, options.args, options.timeout, options.json)


def main(argv: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")
    try:
        return options.command(options)
    except (ReportError, OSError) as error:
        print(f"dpx: {printable(str(error))}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
