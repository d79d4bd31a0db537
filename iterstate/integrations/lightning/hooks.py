"""Runs the hooks that end a batch, a validation and an epoch so that no checkpoint misses one.

`Requeue` likewise chooses the moment for the handler of Slurm's signal, which saves a checkpoint.
"""

import collections
import contextlib
import functools
import random
import signal
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import xxhash

from ...errors import warn
from ...store import generators
from ..common import replaced
from .shared import Method, lightning, torch

_MODULE = "LightningModule"  # Its name among those of the callbacks.
_MONITORS = lightning.callbacks.Checkpoint, lightning.callbacks.EarlyStopping
_Handlers = lightning.trainer.connectors.signal_connector._HandlersCompose


class Wrappers:
    """Wraps methods of Lightning's objects, where it has no hook, until `undo` is closed."""

    def __init__(self) -> None:
        self.undo = contextlib.ExitStack()

    def wrap(self, owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
        """Replace a method by `wrapper`, which gets the original as its first argument."""
        if name in vars(owner):
            self.undo.callback(vars(owner).__setitem__, name, vars(owner)[name])
        else:
            self.undo.callback(vars(owner).pop, name, None)
        vars(owner)[name] = functools.partial(wrapper, getattr(owner, name))


class Hooks(Wrappers):
    """Orders the hooks, keeps their random draws from training, and notes which have begun."""

    def __init__(self, trainer: Any) -> None:
        super().__init__()
        self.trainer = trainer
        self.held: dict[str, Any] | None = None  # The generators' state that training goes on with.
        self.postponed: list[Callable[[], None]] = []
        self.callbacks: list[str] = []  # A name for each.
        self.ended: list[str] = []  # Whose `on_train_epoch_end` has begun in this epoch.
        self.before_module = False  # Whether the running callback's turn precedes the module's.
        self.makes_up = False  # Whether all of this epoch's batches were trained by an earlier run.

    def attach(self) -> None:
        """Wrap the hooks of the callbacks that the trainer has now."""
        self.undo.close()
        self.callbacks.clear()
        seen: collections.Counter[str] = collections.Counter()
        for callback in self.trainer.callbacks:
            seen[key := callback.state_key] += 1
            name, monitors = f"{key} {seen[key]}", isinstance(callback, _MONITORS)
            self.callbacks.append(name)
            self.wrap(callback, "on_train_epoch_end", functools.partial(self.ends, name, monitors))
        for callback in self.trainer.checkpoint_callbacks:
            # Lightning calls these before the module's own hook, whose work they would not save.
            self.wrap(callback, "on_train_batch_end", self.postpone)
            self.wrap(callback, "on_validation_end", self.postpone)

    def postpone(self, original: Method, *args: Any, **kwargs: Any) -> None:
        self.postponed.append(functools.partial(original, *args, **kwargs))

    def run_postponed(self, hook: str) -> None:
        module, calls, self.postponed = self.trainer.lightning_module, self.postponed, []
        with replaced(module, "_current_fx_name", hook):  # `self.log` needs it.
            for call in calls:
                call()

    @contextlib.contextmanager
    def isolating_draws(self, name: str | None = None) -> Iterator[None]:
        """Keep what a block draws from affecting training. With a name, it gets its own seed."""
        outer, before = self.held, generators.capture()
        self.held = outer or before
        try:
            if name:  # Otherwise a hook would get the next step's numbers, or always the same.
                if outer:
                    generators.put_back(outer)
                _seed_anew(f"{name} {self.trainer.fit_loop.epoch_loop.total_batch_idx}")
            yield
        finally:
            self.held = outer
            generators.put_back(before)

    def end_epoch(self, original: Callable[[], None]) -> None:
        """Run the hooks that end an epoch, but for those that came before the loaded checkpoint."""
        module, once = self.trainer.lightning_module, Wrappers()

        def own_hook(hook: Callable[[], None]) -> None:
            once.undo.close()  # The module may be copied or pickled, which a wrapper would hinder.
            if _MODULE not in self.ended:
                self.call(_MODULE, hook)

        with once.undo, self.isolating_draws(_MODULE):
            if self.makes_up:
                once.wrap(module, "on_train_epoch_end", own_hook)
            original()
        self.ended, self.makes_up = [], False

    def ends(self, name: str, monitors: bool, original: Method, *args: Any) -> None:
        if name in self.ended:
            return
        self.ended.append(name)
        self.before_module = not monitors
        with self.isolating_draws(name):
            if monitors:
                original(*args)
            else:
                self.call(name, functools.partial(original, *args))
        self.before_module = False

    def call(self, name: str, hook: Callable[[], None]) -> None:
        try:
            hook()
        except Exception as error:
            # A hook often averages a list that the steps have filled, and which is empty now.
            if not self.makes_up:
                raise
            warn(
                f"on_train_epoch_end of {name.rsplit(' ', 1)[0]} raised {error!r} for the epoch "
                "that the checkpoint had finished, and the run goes on without it. If it needs "
                "what the steps have collected, save that in on_save_checkpoint"
            )

    def names(self) -> list[str]:
        return [*self.callbacks, _MODULE]

    def begun(self) -> list[str]:
        """Return whose `on_train_epoch_end` a run that resumes from this moment must leave out."""
        epochs = self.trainer.fit_loop.epoch_progress.total
        reached_module = epochs.processed > epochs.completed and not self.before_module
        return sorted({*self.ended, *[_MODULE] * reached_module})


class Requeue:
    """Keeps the checkpoint that Lightning saves at Slurm's signal out of the middle of a step.

    Lightning saves inside the signal's handler, when the optimizer may have changed half the
    weights. This calls that handler, which saves and requeues the job, once the batch is done.
    """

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
        with replaced(self, "is_safe", is_safe):
            if is_safe and self.is_asked:
                self.run()
            yield

    def run(self) -> None:
        handler, self.handler = self.handler, None
        if handler:
            handler()


def _seed_anew(text: str) -> None:
    """Seed each global generator from `text` and from itself, so its own seed still decides."""

    def word(own: object) -> int:
        return xxhash.xxh64_intdigest(f"{text} {own}".encode())

    random.seed(word(random.random()))
    np.random.seed(word(np.random.random()) >> 32)
    torch.default_generator.manual_seed(word(torch.randint(2**62, (), device="cpu").item()))
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed(word(torch.cuda.initial_seed()))
