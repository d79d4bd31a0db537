"""Divides one thread's time among the stages that it runs.

Timing a call takes longer than a quick stage does. So the clock earns credit as time passes, spends
it on timing, and is off while it has none. That times every call of a slow pipeline, and bursts of
a quick one. The elements between two bursts are charged at the rates of the second.
"""

import math
import resource
from collections import Counter, defaultdict
from time import perf_counter

from .table import Row

_BUDGET = 0.005  # The share of the time that may go into timing.
_SWITCH_SECONDS = 0.5e-6  # About what one `switch` costs. A tick costs three times as much.
_BURST_SECONDS = 100e-6  # The credit at which the clock starts.
_MOST_CREDIT = 0.25
_MOST_UNTIMED = 2048  # Elements between two ticks.
# A stall may be a rare slow call. It earns much more, so that the next such call is timed.
_STALL_SECONDS, _STALL_FACTOR, _STALL_BUDGET = 0.015, 8, 0.25
_PREEMPTION_SECONDS = 0.002  # A gap as long as this may have gone to another process.
# A loop is too quick to time to its end if this many switches take less than this long.
_LOOP_SWITCHES, _LOOP_SECONDS = 256, 0.003
_LOOP_TURNS = 6  # A stage that ran less often than this among those is outside the loop.
_THIS_THREAD = getattr(resource, "RUSAGE_THREAD", resource.RUSAGE_SELF)


class Clock:
    """Whoever reads the last node calls `tick` first, if that node's position has reached `due`.

    While the clock is on, each node calls `switch` as a read starts and as it ends.
    """

    def __init__(self) -> None:
        self.is_on, self.credit, self.due = True, _BURST_SECONDS, 0
        self.running: Row | None = None
        self.switched_at = self.ticked_at = 0.0
        self.position: int | None = None  # That of the last node, at the last tick.
        self.pace = math.inf  # The seconds for each element between the last two ticks.
        self.usage = 0, 0.0  # How often the thread had slept, and its CPU time.
        self.burst: defaultdict[Row, float] = defaultdict(float)  # The seconds of each stage.
        self.timed = self.untimed = 0  # The elements in the burst, and before it.
        self.uncharged = 0.0  # The time that passed while it was off, which bounds an estimate.
        # See `leave_quick_loop`.
        self.recent: list[Row] = []
        self.recent_since = 0.0
        self.looping: Row | None = None
        self.loop_rates: dict[Row, float] = {}

    def switch(self, row: Row | None) -> Row | None:
        """Charge the time from here on to `row`, and return the row that had it so far."""
        now, running = perf_counter(), self.running
        seconds, self.running, self.switched_at = now - self.switched_at, row, now
        self.credit -= _SWITCH_SECONDS
        if running is None:
            return None
        if running is self.looping:
            self.end_loop(seconds)
            return running
        running.seconds += seconds
        self.burst[running] += seconds
        self.recent.append(running)
        if len(self.recent) >= _LOOP_SWITCHES:
            self.leave_quick_loop(now)
        return running

    def leave_quick_loop(self, now: float) -> None:
        """Turn off until a stage returns that is reading many quick elements one at a time.

        One element can take thousands of reads, as when a mix fills a buffer. The rest of such a
        loop is charged at the rates so far.
        """
        rows = {row for row, count in Counter(self.recent).items() if count >= _LOOP_TURNS}
        if self.is_on and self.running in rows and now - self.recent_since < _LOOP_SECONDS:
            total = sum(self.burst[row] for row in rows) or 1.0
            self.loop_rates = {row: self.burst[row] / total for row in rows}
            self.looping = min(rows, key=lambda row: row.distance)
            self.turn(on=False)
        self.recent, self.recent_since = [], now

    def end_loop(self, seconds: float) -> None:
        self.looping = None
        for row, rate in self.loop_rates.items():
            row.seconds += seconds * rate
            self.burst[row] += seconds * rate
        self.turn(on=True)
        self.recent, self.recent_since = [], self.switched_at

    def tick(self, position: int) -> None:
        """Earn credit for the time since the last tick, and turn on or off."""
        now, before = perf_counter(), self.position
        gap, self.ticked_at, self.position = now - self.ticked_at, now, position
        if self.looping:
            self.end_loop(0.0)
        self.recent, self.recent_since = [], now
        if before is None or (count := position - before) <= 0:
            return
        self.credit += self.earnings(gap, count) - 3 * _SWITCH_SECONDS
        is_first, self.pace = self.pace == math.inf, gap / count
        if is_first:  # The first element opens files and fills buffers, so it stands for no other.
            self.burst.clear()
            self.credit = max(self.credit, _BURST_SECONDS / 2)
        elif self.is_on:
            self.timed += count
            if self.credit <= 0 or 0 < self.untimed <= self.timed:
                self.estimate()
            if self.credit <= 0:
                self.turn(on=False)
        else:
            self.untimed += count
            self.uncharged += gap
            if self.credit > _BURST_SECONDS:
                self.burst.clear()
                self.timed = 0
                self.turn(on=True)
        self.due = position + 1
        if not self.is_on:
            wait = (_BURST_SECONDS - self.credit) / _BUDGET
            self.due += int(min(wait / max(self.pace, 1e-9), 8 * count, _MOST_UNTIMED))

    def leave_out(self, seconds: float) -> None:
        """Earn no credit for time in which this thread waited, or worked for another pipeline."""
        self.ticked_at += seconds

    def earnings(self, gap: float, count: int) -> float:
        """Return the credit for a gap, leaving out time in which another process had the core."""
        if gap < _PREEMPTION_SECONDS:
            return gap * _BUDGET
        usage, (sleeps, cpu) = resource.getrusage(_THIS_THREAD), self.usage
        self.usage = usage.ru_nvcsw, usage.ru_utime + usage.ru_stime
        if self.usage[0] == sleeps:
            gap = min(gap, self.usage[1] - cpu)
        is_stall = gap > max(_STALL_SECONDS, _STALL_FACTOR * count * self.pace)
        return min(gap * (_STALL_BUDGET if is_stall else _BUDGET), _MOST_CREDIT - self.credit)

    def turn(self, on: bool) -> None:
        self.is_on = on
        self.credit -= 8 * _SWITCH_SECONDS

    def estimate(self) -> None:
        """Charge for the elements that were not timed."""
        if self.untimed and self.timed and (total := sum(self.burst.values())):
            factor = min(self.untimed / self.timed, self.uncharged / total)
            for row, seconds in list(self.burst.items()):
                row.seconds += seconds * factor
            self.untimed, self.uncharged = 0, min(self.uncharged - factor * total, 1.0)
