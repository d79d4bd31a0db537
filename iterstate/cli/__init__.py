"""The `iterstate` command. It exits with 0 if all is well, 1 on a finding, and 2 on bad usage."""

import argparse
import json
import os
import sys
from collections.abc import Sequence
from typing import NoReturn

from .. import __version__
from ..errors import CorruptError, Error, printable
from . import check, demo, inspect, show
from .report import Report, UsageError


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message} (see {self.prog} --help)")


def _parser() -> _Parser:
    parser = _Parser(prog="iterstate", description="Input pipelines that resume exactly.")
    parser.add_argument("--version", action="version", version=f"iterstate {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def add(name: str, text: str, folder: bool = False) -> argparse.ArgumentParser:
        command = commands.add_parser(name, help=text, description=text)
        if folder:
            command.add_argument("directory", metavar="DIR", help="a saver's folder or URL")
        if name != "demo":
            command.add_argument("--json", action="store_true", help="print JSON")
        return command

    command = add("demo", "train a small model, kill it again and again, and compare the result")
    command.add_argument(
        "files", nargs="*", metavar="FILE", help="text (default: Python's library)"
    )
    command.set_defaults(run=lambda given: demo.run(given.files), json=False)
    command = add("ls", "list the checkpoints", folder=True)
    command.set_defaults(run=lambda given: inspect.ls(given.directory))
    command = add("show", "draw what a checkpoint holds", folder=True)
    command.add_argument("--step", type=int, metavar="N", help="default: the newest")
    command.set_defaults(run=lambda given: show.run(given.directory, given.step))
    command = add("verify", "check every byte of every checkpoint", folder=True)
    command.set_defaults(run=lambda given: inspect.verify(given.directory))
    command = add("check", "test that a pipeline resumes exactly")
    command.add_argument("target", metavar="MODULE:FUNCTION", help="a function that makes it")
    command.add_argument("--limit", type=int, default=200, metavar="N", help="elements to test")
    command.add_argument(
        "--no-fresh-process", dest="fresh", action="store_false", help="stay in this one"
    )
    command.set_defaults(run=lambda given: check.run(given.target, given.limit, given.fresh))
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    try:
        given = _parser().parse_args(argv)
        report: Report = given.run(given)
        lines = [json.dumps(report.data, indent=2)] if given.json else map(printable, report.lines)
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
