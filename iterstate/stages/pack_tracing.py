"""The tracers of `pack`, which follow the sequences into their rows."""

from typing import Any

from ..engine.tracers import Origin, Tracer


class PackTracer(Tracer):
    holds_origins = True

    def __init__(self, stage: Any) -> None:
        super().__init__(stage)
        self.arrived = [self.restored for held in stage.held() if stage.has_place(held)]

    def add(self, element: Any, origin: Origin, upstream: Any) -> None:
        if self.stage.node.call(upstream.position - 1, self.stage.has_place, element):
            self.arrived.append(origin)

    def take(self, position: int) -> Origin:
        origins = super().take(position)
        if self.stage.rest:
            self.arrived.append(origins[-1] if self.stage.split else origins.pop())
        return origins


class BestFitTracer(PackTracer):
    """The window numbers its sequences from 1, those of a restored state first."""

    def __init__(self, stage: Any) -> None:
        super().__init__(stage)
        self.waiting: dict[int, Origin] = dict.fromkeys(stage.window.held, self.restored)
        self.arrived, self.count = [], stage.window.added
        stage.window.traced = []

    def take(self, position: int) -> Origin:
        self.waiting.update(enumerate(self.arrived, self.count + 1))
        self.arrived, self.count = [], self.count + len(self.arrived)
        taken, self.stage.window.traced = self.stage.window.traced, []
        return list(map(self.waiting.pop, taken))
