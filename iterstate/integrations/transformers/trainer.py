"""`resumable`, which makes a trainer class save its position in the data with each checkpoint."""

import functools
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from ... import args as checks
from ...api.loader import Loader
from ...engine.resumable import allowances
from ...errors import MismatchError, need, quoted, warn
from ...store import generators
from .. import common
from ..torch import DataLoader
from . import checkpoints, dataset, rounds
from .evaluation import EvaluatesPipelines

_transformers = need("transformers", "transformers")


class _Resumes(EvaluatesPipelines):
    """The mixin that `resumable` puts in front of a trainer class."""

    def __init__(
        self,
        *args: Any,
        train_pipeline: common.PerRank | None = None,
        allow: Iterable[str] = (),
        **kwargs: Any,
    ) -> None:
        if train_pipeline is not None:
            checks.function("train_pipeline", train_pipeline)
        self._train_pipeline, self._allow = train_pipeline, allowances(allow)
        self._loader: Loader[Any] | None = None  # The one that `train` reads.
        self._awaits_loader, self._resume_from = False, None
        self._rng_is_loaded = False
        # The latest step, with the result of `_present` before its reads.
        self._step_start: dict[int, tuple[Any, dict[str, Any], dict[str, Any]]] = {}
        # The latest event that began or ended an epoch, by its step, and the checkpoint's.
        self._epoch_event: dict[int, str] = {}
        self._saved_after: str | None = None
        self._only_ends_epoch = False  # Whether a resumed run has yet to end the saved epoch.
        super().__init__(*args, **kwargs)
        # Some subclasses, such as TRL's, cannot be made without a train_dataset.
        if train_pipeline and self.train_dataset is not None and isinstance(self, Trainer):
            raise ValueError("give train_pipeline or train_dataset, not both")

    def _rank_and_size(self) -> tuple[int, int]:
        """Return the data-parallel rank and size. Ranks that split one model are neighbours."""
        per_model = self.get_tp_size() * self.get_cp_size()
        return self.args.process_index // per_model, self.args.world_size // per_model

    def _data_seed(self) -> int:
        return int(self.args.seed if self.args.data_seed is None else self.args.data_seed)

    def _settings(self) -> dict[str, Any]:
        """Return what decides the batches of a `train_dataset`, and their division into steps."""
        if self._train_pipeline:
            return {}
        names = "gradient_accumulation_steps", "train_sampling_strategy", "dataloader_drop_last"
        return {name: getattr(self.args, name) for name in names} | {
            "world_size": self._rank_and_size()[1],
            "train_batch_size": self._train_batch_size,
            "data_seed": self._data_seed(),
        }

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        """Train as the base class does. A resumed run goes on from the saved position in the data.

        Args:
            resume_from_checkpoint: A checkpoint's folder, or True for the latest whole one in
                `output_dir`.
            *args: Passed on to the base class.
            **kwargs: Passed on likewise.

        Returns:
            The `TrainOutput` of transformers. `resumable` has an example.

        Raises:
            MismatchError: If the checkpoint has no state of the data, or one that does not fit.
            CorruptError: If the checkpoint was cut short, or a rank's state file is damaged.
        """
        folder = resume_from_checkpoint
        if folder is True:
            folder = checkpoints.latest(self.args.output_dir)
        if folder:
            checkpoints.check_whole(Path(folder))
        return super().train(str(folder) if folder else resume_from_checkpoint, *args, **kwargs)

    def _inner_training_loop(self, batch_size: int | None = None, **kwargs: Any) -> Any:
        rounds.check(self)
        self._resume_from, self._rng_is_loaded = kwargs.get("resume_from_checkpoint"), False
        self._loader, self._awaits_loader, self._step_start = None, True, {}
        self._epoch_event, self._saved_after, self._only_ends_epoch = {}, None, False
        handler, call_event = self.callback_handler, self.callback_handler.call_event
        handler.call_event = functools.partial(self._call_event, call_event)
        try:
            return super()._inner_training_loop(batch_size, **kwargs)
        finally:
            self._awaits_loader, handler.call_event = False, call_event
            if self._loader:
                self._loader.close()

    def _init_training_state(
        self, max_steps: int, per_epoch: int, epochs: int, *args: Any, **kwargs: Any
    ) -> Any:
        """Return the epoch to begin in, and how many of its batches are done.

        A checkpoint of an epoch's last step comes before that epoch's end and its evaluation, so
        the run goes on in that epoch, with no steps left in it.
        """
        start = super()._init_training_state(max_steps, per_epoch, epochs, *args, **kwargs)
        step = self.state.global_step
        is_last = step >= max_steps or (step > 0 and step % per_epoch == 0)
        if is_last and self._saved_after == "on_step_end" and not self.args.ignore_data_skip:
            self._only_ends_epoch = True
            self.control.should_save = False  # It may have been restored from the checkpoint.
            return (step - 1) // per_epoch, per_epoch * self.args.gradient_accumulation_steps
        if step % per_epoch:  # If max_steps had ended this epoch early, it is now begun again.
            self._saved_after = None
        return (epochs, 0) if step >= max_steps else start

    def _call_event(self, original: Callable[..., Any], event: str, *args: Any, **kw: Any) -> Any:
        """Call the callbacks, with the generators as an unbroken run has them."""
        if event == "on_save":  # It comes after the checkpoint, and a resumed run leaves it out.
            with generators.preserved():
                return original(event, *args, **kw)
        control, step = original(event, *args, **kw), self.state.global_step
        if event == "on_train_begin" and self._saved_after == "on_epoch_end":
            self._load_rng_state(self._resume_from)
        elif event == "on_epoch_begin" and self._only_ends_epoch:
            self._load_rng_state(self._resume_from)
            self._only_ends_epoch = False
            control.should_training_stop = step >= self.state.max_steps
        elif event in ("on_epoch_begin", "on_epoch_end"):
            self._epoch_event = {step: event}
        return control

    def _prepare_for_training(self, *args: Any, **kwargs: Any) -> Any:
        """Give callbacks a `train_dataloader` that they can read without moving the real one."""
        prepared = super()._prepare_for_training(*args, **kwargs)
        if self._resume_from:
            rounds.load(self, Path(self._resume_from))
        if self._loader:
            self.callback_handler.train_dataloader = _batches(self._loader, common.extra_pass)
        return prepared

    def _new_loader(self) -> Loader[Any]:
        rank, size = self._rank_and_size()
        if self._train_pipeline:
            return Loader(common.for_torch(self._train_pipeline, "train_pipeline", rank, size))
        collator = self.data_collator
        with common.replaced(self, "data_collator", dataset.without_own_seed(collator)):
            prepared = super().get_train_dataloader()
        seed = self._data_seed() + (collator.seed if dataset.has_own_seed(collator) else 0)
        return dataset.loader_like(prepared, seed, rank, size)

    def get_train_dataloader(self) -> Any:
        """Return this rank's training batches, which go on from one epoch into the next.

        They are not given to accelerate, which would shard them again and read ahead.
        """
        loader = self._new_loader()
        if self._awaits_loader:
            if self._resume_from:
                self._restore(loader, Path(self._resume_from))
            self._loader, self._awaits_loader = loader, False
        elif self.is_in_train:  # A callback is asking, and its loader has the same data set.
            return _batches(loader, common.extra_pass)
        return _batches(loader, self._endless)

    def _endless(self, loader: Loader[Any]) -> Iterator[Any]:
        """Yield the training batches. The ranks compare their streams in a run's first step."""
        for batch in common.endless(loader):
            is_first_step = loader is self._loader and not self.state.global_step
            if is_first_step and isinstance(batch, dataset.Part):
                dataset.check_same_stream(batch)
            yield batch

    def set_initial_training_values(self, args: Any, dataloader: Any) -> Any:
        """Count the steps as the base class does, if `dataloader` is one that will be saved."""
        if getattr(dataloader, "source", None) is not self._loader or self._awaits_loader:
            raise TypeError(
                f"{type(self).__name__}.get_train_dataloader replaces the loader that resumes. "
                "Define that method first, and pass its class to resumable()"
            )
        return super().set_initial_training_values(args, dataloader)

    def _restore(self, loader: Loader[Any], folder: Path) -> None:
        if not common.rank_files(folder):
            text = f"{quoted(folder)} has no state of the data, so the data would start again"
            if not self.args.ignore_data_skip:
                raise MismatchError(f"{text}. To accept that, set ignore_data_skip=True")
            warn(text)
            return
        states, resized = common.read_rank_files(folder, *self._rank_and_size())
        if self.args.ignore_data_skip and not self._train_pipeline:
            warn("ignore_data_skip is set, so the epoch starts again. Unset it to resume exactly")
            state = _transformers.TrainerState.load_from_json(folder / checkpoints.LAST_FILE)
            loader.set_epoch(int(state.epoch or 0))
        else:
            checkpoints.load(loader, states, resized, self._settings(), self._allow)
            self._saved_after = states[0].get("after")

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        """Return `dataloader` as it is. Its position has been restored, so nothing is skipped.

        Args:
            dataloader: What `get_train_dataloader` returned.
            num_batches: How many batches transformers would skip. It is ignored.
        """
        return dataloader

    def get_batch_samples(self, epoch_iterator: Iterator[Any], *args: Any, **kwargs: Any) -> Any:
        """Note the position, and read one step's batches as the base class does.

        A save that comes before the step is finished stores the noted position.
        """
        if self._loader:
            self._load_rng_state(self._resume_from)  # The base class does it after the first reads.
            self._step_start = {self.state.global_step: self._present(self._loader)}
        return super().get_batch_samples(epoch_iterator, *args, **kwargs)

    def _present(self, loader: Loader[Any]) -> tuple[Any, dict[str, Any], dict[str, Any]]:
        return loader._snapshot(), generators.capture(), rounds.capture(self)

    def _load_callback_state(self) -> None:
        """Give callbacks what they had counted, such as the patience that early stopping has used.

        By default transformers restores none of it. The callbacks keep their present arguments.
        """
        super()._load_callback_state()
        callbacks = self.callback_handler.callbacks
        for name, states in self.state.stateful_callbacks.items():
            alike = [callback for callback in callbacks if type(callback).__name__ == name]
            states = states if isinstance(states, list) else [states]  # Each save appends to it.
            for callback, state in zip(alike[::-1], states[::-1], strict=False):
                for attribute, value in state.get("attributes", {}).items():
                    setattr(callback, attribute, value)

    def _load_rng_state(self, checkpoint: str | None) -> None:
        if not self._rng_is_loaded:
            super()._load_rng_state(checkpoint)
            self._rng_is_loaded = True

    def _evaluate(self, *args: Any, **kwargs: Any) -> Any:
        """Evaluate, and put the generators back. A resumed run may not evaluate at this step."""
        if dataset.has_own_seed(self.data_collator):
            self.data_collator.generator = None  # Each evaluation then starts from the seed.
        with generators.preserved():
            return super()._evaluate(*args, **kwargs)

    def _save_rng_state(self, output_dir: str) -> None:
        if not self._loader:  # Otherwise `_save_checkpoint` has done it.
            super()._save_rng_state(output_dir)

    def _save_checkpoint(self, model: Any, trial: Any, *args: Any, **kwargs: Any) -> None:
        """Write each rank's position and generators before transformers fills the checkpoint.

        The checkpoint is then whole once rank 0 has finished. A callback would not do: a
        just-in-time save calls none, and older checkpoints are deleted before callbacks run.
        """
        if self._loader:
            step, (rank, size) = self.state.global_step, self._rank_and_size()
            start = self._step_start.get(step) or self._present(self._loader)
            snapshot, generator_state, present_round = start
            folder = Path(self._get_output_dir(trial=trial), f"checkpoint-{step}")
            folder.mkdir(parents=True, exist_ok=True)
            if self.args.should_save:
                checkpoints.begin(folder, size)
            if not self.args.save_only_model:
                with generators.preserved(generator_state):
                    super()._save_rng_state(str(folder))
                rounds.save(self, folder, present_round)
            state = {
                "loader": self._loader._state_at(snapshot),
                "settings": self._settings(),
                "after": self._epoch_event.get(step, "on_step_end"),
            }
            common.write_rank_file(folder, rank, size, state)
            if not self.args.enable_jit_checkpoint:  # Those saves come at different times.
                self.accelerator.wait_for_everyone()
        super()._save_checkpoint(model, trial, *args, **kwargs)


def _batches(loader: Loader[Any], iterate: Callable[[Loader[Any]], Iterator[Any]]) -> Any:
    def for_model() -> Iterator[Any]:
        for batch in iterate(loader):
            yield batch.batch if isinstance(batch, dataset.Part) else batch

    batches: Any = common.Batches(loader, for_model)
    if isinstance(loader, DataLoader):
        batches.dataset = loader.dataset  # The trainer counts the examples in it.
    return batches


class Trainer(_Resumes, _transformers.Trainer):  # type: ignore[misc, name-defined]
    """`transformers.Trainer`, made `resumable`. It trains on a `train_dataset` or on a pipeline.

    Args:
        *args: The arguments of `transformers.Trainer`.
        train_pipeline: A function `(rank, world_size) -> Pipeline` that returns the batches of one
            data-parallel rank. They go to the model with no collator and no further sharding.
            NumPy arrays become tensors. A pipeline of unknown length needs `max_steps`.
        allow: The changes to accept when it resumes, with a warning: "data" for changed input data,
            "mix" for changed sources or weights of a mix, "stages" for stages that were added,
            removed or resized, and "functions" to vouch that edited functions give the same
            results.
        **kwargs: The keyword arguments of `transformers.Trainer`. `eval_dataset` may also be a
            pipeline, or a function like `train_pipeline`, which is called with `(0, 1)`.

    Raises:
        TypeError: If `train_pipeline` is not a function.
        ValueError: If both `train_pipeline` and `train_dataset` are given, or `allow` has an
            unknown name.

    Example:
        >>> import torch, transformers
        >>> import iterstate as its
        >>> from iterstate.integrations.transformers import Trainer
        >>> class Model(torch.nn.Linear):
        ...     def forward(self, x):
        ...         return {"loss": super().forward(x.float()).square().sum()}
        >>> def batches(rank, world_size):
        ...     return its.range(8).shard(rank, world_size).map(lambda x: {"x": x}).batch(2)
        >>> args = transformers.TrainingArguments("run", max_steps=3, use_cpu=True)
        >>> trainer = Trainer(Model(2, 1), args, train_pipeline=batches)
        >>> trainer.remove_callback(transformers.ProgressCallback)
        >>> trainer.remove_callback(transformers.PrinterCallback)
        >>> trainer.train().global_step
        3
        >>> args.max_steps = 5
        >>> trainer.train(resume_from_checkpoint=True).global_step
        5
    """


@functools.cache
def resumable(trainer_class: type) -> type:
    """Return a subclass of a trainer class whose `resume_from_checkpoint` is exact and immediate.

    It takes the arguments of `trainer_class`, and trains on its ordinary `train_dataset`, with its
    sampler and its collator. It also takes `train_pipeline` and `allow`, which `Trainer` describes.

    Args:
        trainer_class: `transformers.Trainer` or a subclass, such as TRL's `SFTTrainer`.

    Returns:
        The subclass, which has the same name.

    Raises:
        TypeError: If `trainer_class` is not such a class.

    Example:
        >>> import torch, transformers
        >>> from iterstate.integrations.transformers import resumable
        >>> class Model(torch.nn.Linear):
        ...     def forward(self, x):
        ...         return {"loss": super().forward(x).square().sum()}
        >>> rows = [{"x": torch.rand(2)} for _ in range(40)]
        >>> args = transformers.TrainingArguments("run", max_steps=3, use_cpu=True)
        >>> trainer = resumable(transformers.Trainer)(Model(2, 1), args, train_dataset=rows)
        >>> trainer.remove_callback(transformers.ProgressCallback)
        >>> trainer.remove_callback(transformers.PrinterCallback)
        >>> trainer.train().global_step
        3
        >>> args.max_steps = 5
        >>> trainer.train(resume_from_checkpoint=True).global_step
        5
    """
    if not (isinstance(trainer_class, type) and issubclass(trainer_class, _transformers.Trainer)):
        raise TypeError(
            f"resumable takes transformers.Trainer or a subclass, not {trainer_class!r}"
        )
    if trainer_class is _transformers.Trainer:
        return Trainer
    if issubclass(trainer_class, _Resumes):
        return trainer_class
    namespace = {"__doc__": trainer_class.__doc__, "__module__": __name__}
    return type(trainer_class.__name__, (_Resumes, trainer_class), namespace)
