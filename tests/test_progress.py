"""The commands' progress bars. That of an index is tested beside the indexes."""

import contextlib
import json
import os
import pty
import subprocess
import sys
import termios

import pytest

import iterstate as its

from .support import ROOT


def on_a_terminal(command):
    """Return what a command prints, and what it shows on the terminal that is its stderr."""
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (24, 80))
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=theirs, cwd=ROOT) as process:
        os.close(theirs)
        shown = b""
        with contextlib.suppress(OSError):  # Linux reports the end as an error.
            while more := os.read(ours, 4096):
                shown += more
        os.close(ours)
        return process.stdout.read(), shown.decode()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["verify", "profile"])
def test_progress_shows_on_a_terminal_and_not_in_a_pipe(name, tmp_path):
    with its.Saver(tmp_path, {"values": {"a": 1}}) as saver:
        saver.save(7)
    words, text = {
        "verify": ([tmp_path], "Verifying step 7 (1 of 1)"),
        "profile": (["tests.cli.planted:waiting_map", "--seconds", "0.2"], "Profiling"),
    }[name]
    command = [sys.executable, "-m", "iterstate", name, *words, "--json"]
    printed, shown = on_a_terminal(command)
    assert json.loads(printed)["ok"] and text in shown and shown.endswith(" \r")
    piped = subprocess.run(command, capture_output=True, cwd=ROOT, check=True)
    assert json.loads(piped.stdout)["ok"] and piped.stderr == b""
