"""Putting off the loop's saves while a script accumulates gradients, which no checkpoint holds."""

import logging
import time

from ...errors import Error
from ..coordinator import Coordinator
from ..signals import Signals

log = logging.getLogger("iterstate")

_MOST_STEPS = 64
_SECONDS_AFTER_SIGNAL = 15.0  # This leaves half of a launcher's usual 30 seconds for the save.
_ADVICE = "Give loop() accumulate=, so that each of its steps is one step of the optimizer"


class Accumulation:
    """Decides, alike on all ranks, how long a save waits for the optimizer's next step.

    Attributes:
        waits_since: The step at which the save that is still owed fell due.
        step_began: When the present step was given, or None before the first.
    """

    def __init__(self, coordinator: Coordinator, signals: Signals) -> None:
        self.writer, self.ranks = coordinator.writer, coordinator.ranks
        self.optimizers, self.signals = coordinator.optimizers, signals
        self.waits_since: int | None = None
        self.step_began: float | None = None

    def begin_step(self) -> None:
        self.step_began = time.monotonic()
        self.optimizers.begin_step()

    def is_under_way(self) -> bool:
        """Say whether a save would now lose gradients on any rank."""
        own = self.step_began is not None and self.optimizers.are_accumulating()
        return any(self.ranks.gather("loop accumulates", own))

    def put_off(self, step: int, is_due: bool) -> None:
        if is_due:
            self.writer.put_off.append(step)
        if self.waits_since is None:
            self.waits_since = step

    def is_overdue(self, step: int) -> bool:
        return self.waits_since is not None and step - self.waits_since >= _MOST_STEPS

    def overdue_error(self) -> Error:
        return Error(
            f"the save of step {self.waits_since} has waited for {_MOST_STEPS} steps, in which an "
            f"optimizer held gradients and none stepped. A checkpoint would lose them. {_ADVICE}. "
            "If the script updates the weights itself, call zero_grad() after that"
        )

    def has_time_for_a_step(self) -> bool:
        """After a signal, say whether a step as long as the last would end in time."""
        now, signals = time.monotonic(), self.signals
        ends_at = now + (now - (self.step_began or now))
        is_late = bool(signals.received) and ends_at > signals.received_at + _SECONDS_AFTER_SIGNAL
        return not any(self.ranks.gather("loop is late", is_late))

    def report_no_save(self) -> None:
        log.error(
            "the optimizer did not step in time after the signal, and a checkpoint would lose its "
            "gradients. Exiting without a new checkpoint. %s",
            _ADVICE,
        )
