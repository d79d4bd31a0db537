"""What TRL's trainers keep from one step to the next, and leave out of their checkpoints.

Those that generate, such as `GRPOTrainer`, train on one round of completions for several steps.
With `sync_ref_model`, their reference model also changes as they train.
"""

import copy
from pathlib import Path
from typing import Any

from ...errors import CorruptError, need, quoted, warn
from ...store import frames

_torch = need("torch", "torch")
_COUNTERS = "_step", "_buffer_step", "_xtoken_buffer_step"
_REFERENCE = "iterstate-reference-model.pt"


def capture(trainer: Any) -> dict[str, Any]:
    """Return the present round and the place in it. The tensors are not copies."""
    if not hasattr(trainer, "_buffered_inputs"):
        return {}
    names = [name for name in vars(trainer) if name in _COUNTERS or name.startswith("_buffered_")]
    return {name: copy.copy(vars(trainer)[name]) for name in names}


def check(trainer: Any) -> None:
    """Refuse a run whose reference model changes and cannot be saved."""
    is_sharded = trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled
    if _reference(trainer) is not None and is_sharded and trainer.args.save_strategy != "no":
        raise ValueError(
            "sync_ref_model changes the reference model, which cannot be saved under FSDP or "
            "DeepSpeed, so a resumed run would train against the first one again. Turn it off"
        )


def save(trainer: Any, folder: Path, present_round: dict[str, Any]) -> None:
    if present_round:
        _file(trainer, folder).write_bytes(frames.dumps("round", present_round))
    if (model := _reference(trainer)) is not None and trainer.args.should_save:
        _torch.save(model.state_dict(), folder / _REFERENCE)


def load(trainer: Any, folder: Path) -> None:
    if hasattr(trainer, "_buffered_inputs") and not trainer.args.ignore_data_skip:
        if (path := _file(trainer, folder)).exists():
            try:
                vars(trainer).update(frames.loads(path.read_bytes()))
            except CorruptError as error:
                raise CorruptError(f"{quoted(path)} is damaged: {error}") from error
        elif _is_inside_round(trainer):
            warn(f"{quoted(folder)} lacks its round's completions, so they are generated again")
    if (model := _reference(trainer)) is not None:
        if (path := folder / _REFERENCE).exists():
            model.load_state_dict(_torch.load(path, map_location="cpu", weights_only=True))
        else:
            warn(f"{quoted(folder)} lacks the reference model, which therefore starts afresh")


def _file(trainer: Any, folder: Path) -> Path:
    return folder / f"iterstate-round-{trainer.args.process_index}-of-{trainer.args.world_size}"


def _reference(trainer: Any) -> Any:
    """Return the reference model, if training changes it."""
    if not getattr(trainer.args, "sync_ref_model", False) or trainer.ref_model is None:
        return None
    return trainer.accelerator.unwrap_model(trainer.ref_model, keep_torch_compile=False)


def _is_inside_round(trainer: Any) -> bool:
    args = trainer.args
    length = getattr(args, "steps_per_generation", 1) * getattr(args, "num_iterations", 1)
    return bool(trainer.state.global_step * args.gradient_accumulation_steps % length)
