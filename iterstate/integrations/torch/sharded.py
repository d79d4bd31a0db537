"""A saver item for a model and optimizer whose tensors are spread over the ranks."""

from collections.abc import Callable
from typing import Any

from ...checkpoint.items.external import Destination, FileItem, PendingFiles
from ...checkpoint.ranks import Ranks
from ...errors import MismatchError, UnstorableError, need, quoted, warn
from ...store import trees
from ...store.buffers import Buffers
from ...store.storage import Folder
from .shard_files import Reader, State, is_dtensor, start_save

torch = need("torch", "torch")

_CLASS, _GROUPS = ("optimizer", "class"), ("optimizer", "param_groups")


class Sharded(FileItem):
    """A saver item for an FSDP2 or tensor-parallel model, and for its optimizer.

    `torch.distributed.checkpoint` writes each rank's shards, in the background if the save is, and
    a restore works at any world size. Give the saver a `Group()` of all ranks. Of a value that is
    not sharded, such as a buffer, each rank gets its own back, or rank 0's at another world size.

    The files hold pickles, so a restore can run code from them. Restore only checkpoints you trust.

    Args:
        model: The module, after `fully_shard` or `parallelize_module`. It may also be unsharded.
        optimizer: An optimizer of the model's parameters. It needs no state before a restore.
            Without it, a restore loads only the model, even if an optimizer was saved.

    Raises:
        TypeError: If `model` is not a module or uses the older `FullyShardedDataParallel`, or if
            `optimizer` is not an optimizer.

    Example:
        >>> import iterstate as its
        >>> import torch
        >>> from iterstate.integrations.torch import Group, Sharded
        >>> model = torch.nn.Linear(2, 2)
        >>> item = Sharded(model, torch.optim.AdamW(model.parameters()))
        >>> saver = its.Saver("checkpoints", {"model": item}, group=Group())
        >>> saver.save(1, wait=False)
        >>> saver.restore()
        1
    """

    def __init__(self, model: Any, optimizer: Any = None) -> None:
        if not isinstance(model, torch.nn.Module):
            raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
        if optimizer is not None and not isinstance(optimizer, torch.optim.Optimizer):
            raise TypeError(f"optimizer must be a torch optimizer, not {type(optimizer).__name__}")
        if need("torch.distributed.fsdp", "torch").FullyShardedDataParallel.fsdp_modules(model):
            raise TypeError(
                "Sharded does not take the older FullyShardedDataParallel. Use fully_shard, or "
                "save the model through its.External"
            )
        self.model = model
        self.optimizer: Any = optimizer

    def _check_savable(self, store: Folder, ranks: Ranks) -> None:
        for path, value in self._state().items():
            name = quoted(".".join(path))
            if is_dtensor(value) and (size := value.device_mesh.size()) > ranks.size:
                raise ValueError(
                    f"{name} is spread over {size} ranks, but the saver has {ranks.size}. Give "
                    "the saver group=iterstate.integrations.torch.Group()"
                )
            if any(inner and is_dtensor(leaf) for inner, leaf in trees.leaves(value)):
                raise UnstorableError(
                    f"{name} holds sharded tensors inside a container. Use an its.External"
                )

    def _start_save(self, where: Destination, background: bool, buffers: Buffers) -> PendingFiles:
        return start_save(self._state(), where, buffers if background else None)

    def _prepare_load(self, where: Destination, files: set[str]) -> Callable[[], object]:
        weights = self._weights()
        devices = [w.device for w in weights.values() if torch.is_tensor(w) and not w.is_cpu]
        saved = Reader(where, files, devices[0] if devices else torch.device("cpu"))
        _check_weights(saved.tensors, weights)
        # Extra state may be anything, so it is read into new values and not in place.
        targets = {p: w for p, w in weights.items() if not p[-1].endswith("_extra_state")}
        optimizer_paths = self._check_optimizer(saved) if self.optimizer else []

        def load() -> None:
            extra = {path: _blank(saved.tensors[path]) for path in weights.keys() - targets}
            loaded = saved.read(targets | extra)
            for path in extra:
                if torch.is_tensor(loaded[path]) and torch.is_tensor(weights[path]):
                    loaded[path] = loaded[path].to(weights[path].device)
            state = {name: value for (_, name), value in loaded.items()}
            _state_dicts().set_model_state_dict(self.model, state)
            if self.optimizer:
                self._load_optimizer(saved, optimizer_paths)
            names = self._parameter_names().values() if saved.left_behind else ()
            if lost := [name for name in names if ("model", name) in saved.left_behind]:
                warn(
                    f"the parameter {quoted(min(lost))} is not sharded, and differed between the "
                    "ranks that saved it. At this world size, all ranks get rank 0's"
                )

        return load

    def _parameter_names(self) -> dict[Any, str]:
        """Return the name of each of the model's parameters, without those of its wrappers."""
        named = self.model.named_parameters()
        return {value: min(_state_dicts()._get_fqns(self.model, name)) for name, value in named}

    def _weights(self) -> State:
        """Return the model's state. This also makes FSDP put its sharded parameters back."""
        state = _state_dicts().get_model_state_dict(self.model)
        for name, value in state.items():
            if torch.is_tensor(value) and value.is_meta:
                raise ValueError(f"{quoted(name)} is on the meta device. Call to_empty() first")
        return {("model", name): value for name, value in state.items()}

    def _parameter_groups(self) -> list[dict[str, Any]]:
        """Return the parameters of each optimizer group, by their names without wrappers."""
        names = self._parameter_names()
        groups = [group["params"] for group in self.optimizer.param_groups]
        if not all(parameter in names for group in groups for parameter in group):
            raise ValueError(
                "the optimizer has a parameter that the model lacks. Make the optimizer after "
                "sharding the model, and give Sharded a module that holds all its parameters"
            )
        return [{names[parameter]: parameter for parameter in group} for group in groups]

    def _state(self) -> State:
        # torch's get_optimizer_state_dict is of no use here: it makes a new optimizer take a step.
        state = self._weights()
        if self.optimizer:
            names = [name for group in self._parameter_groups() for name in group]
            own = self.optimizer.state_dict()
            state[_CLASS] = type(self.optimizer).__name__
            state[_GROUPS] = [
                group | {"params": [names[index] for index in group["params"]]}
                for group in own["param_groups"]
            ]
            for index, values in own["state"].items():
                state |= {("optimizer", "state", names[index], k): v for k, v in values.items()}
        return state

    def _check_optimizer(self, saved: Reader) -> list[tuple[str, ...]]:
        """Check the optimizer's class and parameters, and return the paths of its saved state."""
        if _CLASS not in saved.tensors:
            raise MismatchError("it was saved without an optimizer. Use Sharded(model) to load it")
        found, now = saved.read({_CLASS: None, _GROUPS: None}), type(self.optimizer).__name__
        if (before := found[_CLASS]) != now:
            raise MismatchError(
                f"its optimizer was {quoted(before)} and now is {quoted(now)}. Put that back, or "
                "use Sharded(model) to load only the model"
            )
        old, new = [set(group["params"]) for group in found[_GROUPS]], self._parameter_groups()
        if len(old) != len(new):
            problem = f"its optimizer had {len(old)} parameter groups and now has {len(new)}"
            raise MismatchError(f"{problem}. Put the saved groups back")
        for number, (names, group) in enumerate(zip(old, new, strict=True)):
            if changed := names ^ group.keys():
                name = min(changed)
                problem = f"{'has left' if name in names else 'is new in'} parameter group {number}"
                raise MismatchError(f"{quoted(name)} {problem}. Put the saved groups back")
        return [path for path in saved.tensors if path[:2] == ("optimizer", "state")]

    def _load_optimizer(self, saved: Reader, paths: list[tuple[str, ...]]) -> None:
        groups = self._parameter_groups()
        parameters = {name: parameter for group in groups for name, parameter in group.items()}
        indices = {name: index for index, name in enumerate(parameters)}
        blanks = {path: _blank(saved.tensors[path], parameters[path[2]]) for path in paths}
        loaded, state = saved.read(blanks | {_GROUPS: None}), dict[int, dict[str, Any]]()
        for path in paths:
            state.setdefault(indices[path[2]], {})[path[3]] = loaded[path]
        settings = [
            old | {"params": [indices[name] for name in group]}
            for old, group in zip(loaded[_GROUPS], groups, strict=True)
        ]
        earlier, filled = list(map(dict, self.optimizer.param_groups)), set[int]()
        self.optimizer.load_state_dict({"state": state, "param_groups": settings})
        for group, old in zip(self.optimizer.param_groups, earlier, strict=True):
            for key in (group.keys() & old.keys()) - {"params"}:
                group[key] = _put_back(group[key], old[key], filled)


def _check_weights(saved: State, weights: State) -> None:
    """Compare names, shapes and dtypes. torch would skip a saved weight, or cast it, in silence."""
    advice = "Give the model its saved structure to resume"
    if changed := {path for path in saved if path[0] == "model"} ^ weights.keys():
        path, more = min(changed), f" ({len(changed)} names differ)" * (len(changed) > 1)
        side = "the model has {} and the checkpoint does not"
        side = side if path in weights else "the checkpoint has {} and the model does not"
        raise MismatchError(f"{side.format(quoted(path[1]))}{more}. {advice}")
    for path, weight in weights.items():
        before, now = _describe(saved[path]), _describe(weight)
        if before != now and not path[1].endswith("_extra_state"):
            raise MismatchError(f"{quoted(path[1])} was {before} and now is {now}. {advice}")


def _describe(value: Any) -> str:
    return f"{value.dtype}{list(value.shape)}" if torch.is_tensor(value) else "not a tensor"


def _blank(saved: Any, parameter: Any = None) -> Any:
    """Return a tensor to read a saved one into, placed as an optimizer would for `parameter`."""
    if saved is None:
        return None
    if parameter is None or not saved.ndim:
        return torch.empty_like(saved, device="cpu")
    if saved.shape == parameter.shape:
        return torch.empty_like(parameter, dtype=saved.dtype)
    return parameter.new_empty(saved.shape, dtype=saved.dtype)


def _put_back(loaded: Any, present: Any, filled: set[int]) -> Any:
    """Put a loaded setting, such as a tensor for `lr`, into the tensor that the optimizer had.

    So it stays on this rank's device, and a schedule or a CUDA graph that refers to it still works.
    `filled` has the ids of those that are done, since several groups may share one.
    """
    is_same_container = type(loaded) in (tuple, list) and type(present) is type(loaded)
    if is_same_container and len(loaded) == len(present):
        return type(loaded)(_put_back(*pair, filled) for pair in zip(loaded, present, strict=True))
    if not (torch.is_tensor(loaded) and torch.is_tensor(present)):
        return loaded
    loaded = loaded.to(present.device)
    if _describe(loaded) != _describe(present):
        return loaded
    if id(present) in filled and not torch.equal(loaded, present):
        return loaded
    filled.add(id(present))
    present.detach().copy_(loaded.detach())
    return present


def _state_dicts() -> Any:
    return need("torch.distributed.checkpoint.state_dict", "torch")
