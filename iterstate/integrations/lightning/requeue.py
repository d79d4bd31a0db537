"""Keeps the checkpoint that Lightning saves at Slurm's signal out of the middle of a step.

Lightning saves inside the signal's handler, when the optimizer may have changed half the weights.
"""

import contextlib
import functools
import signal
from collections.abc import Iterator
from typing import Any

from .shared import lightning

_Handlers = lightning.trainer.connectors.signal_connector._HandlersCompose


class Requeue:
    """Calls Lightning's handler, which saves and requeues the job, once the batch is done."""

    def __init__(self, trainer: Any) -> None:
        self.trainer = trainer
        self.handler: Any = None  # Lightning's, until it has been called.
        self.is_asked = self.is_safe = False

    def attach(self) -> None:
        """Take the handler's place, if there is one. Lightning puts back the one before its own."""
        cluster = self.trainer._accelerator_connector.cluster_environment
        number = getattr(cluster, "requeue_signal", None)
        if number and isinstance(handler := signal.getsignal(number), _Handlers):
            self.handler = functools.partial(handler, number, None)
            signal.signal(number, self.on_signal)

    def on_signal(self, *_: Any) -> None:
        self.is_asked = True
        if self.is_safe:
            self.run()

    def between_steps(self) -> None:
        """Run the handler if any rank has had the signal. Every rank must call this."""
        if self.handler and self.trainer.strategy.reduce_boolean_decision(self.is_asked, all=False):
            self.run()

    @contextlib.contextmanager
    def at_once(self, is_safe: bool) -> Iterator[None]:
        """Do not let the signal wait during validation, which may outlast the job."""
        self.is_safe = is_safe
        try:
            if is_safe and self.is_asked:
                self.run()
            yield
        finally:
            self.is_safe = False

    def run(self) -> None:
        handler, self.handler = self.handler, None
        if handler:
            handler()
