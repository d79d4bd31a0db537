"""Python imports this at its start if this folder is on PYTHONPATH. See the fixture `no_alarms`.

It appends to a file each warning that iterstate shows or logs.
"""

import logging
import os
import sys
import warnings

show = warnings._showwarnmsg


def note(text):
    with open(os.environ["ALARMS_FILE"], "a") as file:
        print(repr(text), file=file)


def show_and_note(warning):
    # A warning names the caller's file, so only the stack tells whose it is.
    if sys._getframe(1).f_globals.get("__name__", "").startswith("iterstate."):
        note(str(warning.message))
    show(warning)


def note_record(record):
    if record.levelno >= logging.WARNING:
        note(record.getMessage())
    return True


warnings._showwarnmsg = show_and_note
logging.getLogger("iterstate").addFilter(note_record)
