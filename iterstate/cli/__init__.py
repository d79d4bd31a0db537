"""The `iterstate` command. Begin with `main`.

Each command is a function that returns a `Report`, in the file of its name. `inspect.py` has `ls`
and `verify`, and `common.py` what several need.
"""

import argparse
import contextlib
import json
import os
import sys
from collections.abc import Callable, Sequence
from typing import NoReturn

from .. import __version__
from ..errors import CorruptError, Error, printable
from . import audit, check, demo, inspect, profile, replay, show
from .common import Report, UsageError


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message} (see {self.prog} --help)")


def _parser() -> _Parser:
    """Build the parser. Each command's function takes that command's arguments by name."""
    parser = _Parser(prog="iterstate", description="Input pipelines that resume exactly.")
    parser.add_argument("--version", action="version", version=f"iterstate {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def add_command(name: str, run: Callable[..., Report], text: str) -> Callable[..., object]:
        command = commands.add_parser(name, help=text, description=text)
        command.set_defaults(run=run)
        if name in ("ls", "show", "verify"):
            command.add_argument("directory", metavar="DIR", help="a saver's folder or URL")
        if name != "demo":
            command.add_argument("--json", action="store_true", help="print JSON")
        return command.add_argument

    demo_help = "train a small model, kill it again and again, and compare the result"
    argument = add_command("demo", demo.run, demo_help)
    argument("files", nargs="*", metavar="FILE", help="text (default: Python's library)")
    add_command("ls", inspect.ls, "list the checkpoints")
    argument = add_command("show", show.run, "draw what a checkpoint holds")
    argument("--step", type=int, metavar="N", help="default: the newest")
    add_command("verify", inspect.verify, "check every byte of every checkpoint")
    argument = add_command("check", check.run, "test that a pipeline resumes exactly")
    argument("target", metavar="MODULE:FUNCTION", help="a function that makes it")
    argument("--limit", type=int, default=200, metavar="N", help="elements to test")
    argument("--no-fresh-process", action="store_true", help="stay in this one")
    argument = add_command("audit", audit.run, "find overlaps, gaps, leaks and poor shuffles")
    argument("target", metavar="MODULE:FUNCTION", help="a function of the rank and the world size")
    argument("--ranks", type=int, default=1, metavar="N", help="the world size (default: 1)")
    argument("--epochs", type=int, default=1, metavar="N", help="default: 1")
    argument("--steps", type=int, metavar="N", help="stop each rank after this many")
    argument("--against", metavar="MODULE:FUNCTION", help="what must share no record with it")
    argument("--plot", metavar="FILE", help="draw the order and the shares, as in audit.png")
    argument = add_command("profile", profile.run, "find the stage that slows a pipeline down")
    argument("target", metavar="MODULE:FUNCTION", help="a function that makes it")
    argument("--seconds", type=float, default=5.0, metavar="S", help="how long (default: 5)")
    argument("--elements", type=int, metavar="N", help="stop after this many, if that is sooner")
    argument = add_command("replay", replay.run, "print the element that a step was given")
    argument("target", metavar="MODULE:FUNCTION", help="a function that makes the pipeline")
    argument("directory", metavar="DIR", help="a saver's folder or URL")
    argument("--step", type=int, required=True, metavar="N", help="as loop() gave it")
    argument("--item", metavar="NAME", help="default: the loop's source")
    argument("--rank", type=int, metavar="N", help="default: the one that it is built for")
    argument("--origins", action="store_true", help="print its records instead")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command. Return 0 if all is well, 1 if it found a problem, and 2 on bad usage."""
    try:
        options = vars(_parser().parse_args(argv))
        run, as_json = options.pop("run"), options.pop("json", False)
        # Keep the prints of the user's code out of the report. The demo has prints of its own.
        with contextlib.redirect_stdout(sys.stdout if run is demo.run else sys.stderr):
            report: Report = run(**options)
        lines = [json.dumps(report.data, indent=2)] if as_json else map(printable, report.lines)
        encoding = sys.stdout.encoding or "utf-8"
        for line in lines:
            print(line.encode(encoding, "backslashreplace").decode(encoding), flush=True)
    except BrokenPipeError:  # As in `iterstate show | head`.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except KeyboardInterrupt:
        return 130
    except (UsageError, Error, OSError, ImportError, ValueError) as error:
        print(f"iterstate: {printable(str(error))}", file=sys.stderr)
        return 1 if isinstance(error, CorruptError) else 2
    return int(not report.ok)
