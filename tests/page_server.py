"""Runs pages of the manual, each in a fork of one process, which imports a heavy library only once.

A page ends as any script does, through the interpreter's own exit or by a signal.
"""

import contextlib
import gc
import itertools
import json
import os
import runpy
import signal
import subprocess
import sys
from pathlib import Path


class PageServer:
    """The test's end. The process starts at the first page, and is ended by `close`."""

    process = None

    def run(self, folder, imports=(), stop_at=0, number=signal.SIGTERM):
        """Run page.py in `folder`, and return its exit code, its output and its errors.

        The server first runs the statements in `imports`. The page gets the signal `number` at
        the step `stop_at`, which is counted over all of its loops.
        """
        self.process = self.process or subprocess.Popen(
            [sys.executable, "-P", __file__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )
        request = [imports, str(folder), dict(os.environ), stop_at, number]
        try:
            print(json.dumps(request), file=self.process.stdin, flush=True)
            code = int(self.process.stdout.readline())
        except BaseException:  # After a timeout, the page would still be running.
            self.close()
            raise
        return code, *(Path(folder, name).read_text() for name in (".stdout", ".stderr"))

    def close(self):
        if process := self.process:
            self.process = None
            with process, contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def serve():
    """Answer requests until there are no more. Only a fork returns, with its request."""
    for line in sys.stdin:
        imports, *request = json.loads(line)
        for statement in imports:
            # If it fails, the page will fail too, and say why.
            with contextlib.suppress(Exception), contextlib.redirect_stdout(sys.stderr):
                exec(statement, {})
        gc.freeze()  # The fork's garbage collector need not visit the libraries.
        if not (child := os.fork()):
            return request
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
    sys.exit()


def run_page(folder, environment, stop_at, number):
    os.chdir(folder)
    os.environ.update(environment)
    sys.path.insert(0, folder)
    for target, (name, mode) in enumerate([(os.devnull, "r"), (".stdout", "w"), (".stderr", "w")]):
        with open(name, mode) as file:
            os.dup2(file.fileno(), target)
    if stop_at:
        signal_at(stop_at, number)
    runpy.run_path(os.path.join(folder, "page.py"), run_name="__main__")


def signal_at(step_number, number):
    from iterstate import Saver

    loop, count = Saver.loop, itertools.count(1)

    def signalled(steps):
        for step in steps:
            if next(count) == step_number:
                os.kill(os.getpid(), number)
            yield step

    Saver.loop = lambda *args, **options: signalled(loop(*args, **options))


if __name__ == "__main__":
    run_page(*serve())
