"""The experts' state dict: it has checkpoint layout, and loading one writes in place, or not at all."""

from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache, partial
from typing import Any

import torch

from ..convert.quantization import quantize_into
from ..formats import PACKED, stored_name
from ..formats.strips import is_deinterleaved
from .atomic_load import all_or_nothing, once_all_fits
from .attachments import changed_names
from .distributed import gathered, is_sharded, on_shards, sharded_like
from .holder import ExpertsHolder
from .names import FROZEN, SUFFIXES, TENSOR_NAMES, Tensors, holds_codes, named_projections
from .patching import patch
from .state_checks import find_copy_problem, find_mismatch, find_problem, find_values_problem, is_dense
from .write_through import unwrapped

_saves_prepared = ContextVar("saves_prepared", default=True)
_WHOLE = "all of the experts"
_RECORD = "_turnout_record"  # on the tensors too, as a state dict loses its metadata when it is rebuilt


class SavedExperts(ExpertsHolder):
    placement_map: torch.Tensor | None
    shared: "SavedExperts | None"
    num_experts: int
    is_transposed = False  # dense weights come input-major from the module that this one stands for
    _version = 2  # its metadata records the layout of the rows and the share

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False) -> Any:
        """Dense weights are rounded into quantised experts. If this raises, the experts are as they were."""
        with all_or_nothing(self):
            return super().load_state_dict(state_dict, strict, assign)

    def _record(self) -> dict[str, str]:
        """What the tensors' names and shapes do not say."""
        placement, share = self._placement, _WHOLE
        if placement is not None and placement.map is not None:
            share = f"a map's choice of {placement.total} experts"
        elif placement is not None and placement.total != self.num_experts:
            share = f"experts {placement.offset} to {placement.offset + self.num_experts - 1} of {placement.total}"
        if placement is not None and placement.channels is not None:
            share += ", channels {} up to {} of {}".format(*placement.channels)
        return {"layout": self._options["layout"], "share": share}

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        for projection in self._blocks if self._format in PACKED else ():
            for name in self._codes(projection):
                del destination[prefix + name]
            if _saves_prepared.get():
                destination.update({prefix + name: each for name, each in self._unpacked(projection).items()})
        record = self._record()
        if record["share"] != _WHOLE and torch.distributed.is_available():
            _guard_distributed_checkpoints()
        getattr(destination, "_metadata", {}).get(prefix[:-1], {}).update(record)
        for key in (prefix + name for name in (*self._names, *self._unpacked_forms)):
            if key in destination and not is_sharded(destination[key]):
                vars(unwrapped(destination[key]))[_RECORD] = record

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, metadata: Any, *rest: Any) -> None:  # type: ignore[override]
        """PyTorch runs the user's hooks, and loads whatever else is attached. The last hook takes our tensors away."""
        *_, missing, _, errors = rest
        writes = vars(self).pop("_earlier_writes", [])
        changed, saved, given = changed_names(self), self._saved(), dict[str, Any]()
        if self.placement_map is not None:
            saved["placement_map"] = self.placement_map

        def take(*_: Any) -> None:
            names = (*saved, *(name for name in self._blocks if name not in changed))
            given.update(
                {name: unwrapped(state_dict.pop(prefix + name)) for name in names if prefix + name in state_dict}
            )

        with self.register_load_state_dict_pre_hook(take):
            super()._load_from_state_dict(state_dict, prefix, metadata, *rest)
        for name in given.keys() & self._unpacked_forms:  # `set_model_state_dict` shards only what a parameter names
            given[name] = sharded_like(given[name], next(self.parameters()))
        records = [metadata, *(getattr(tensor, _RECORD, {}) for tensor in given.values())]
        values = self._take_values(given, metadata)
        own = {prefix + name for name in (*self._names, *saved) if name not in changed}
        rounded = {name + suffix for name in values for suffix in SUFFIXES[stored_name(self._format)].values()}
        missing[:] = [key for key in missing if key not in own]
        missing += [prefix + name for name in saved if name not in given and name not in rounded]

        assign = metadata.get("assign_to_params_buffers", False)
        others = [name for name in TENSOR_NAMES.difference(self._names) if prefix + name in state_dict]
        mismatches = (find_mismatch(record, self._record()) for record in records if given or values)
        if foreign := sorted(name for name in others if not name.endswith("_bias")):
            errors.append(f"{prefix}{foreign[0]}: is of another format or layout; expected {', '.join(saved)}")
        elif mismatch := next(filter(None, mismatches), None):
            errors.append(f"{prefix}down_proj: {mismatch}")
        elif problems := self._problems(given, values, saved, assign):
            errors.extend(f"{prefix}{name}: {problem}" for name, problem in problems.items())
        elif not errors:
            exact = {name: each.to(saved[name].dtype) for name, each in given.items() if self._is_kept_exact(name)}
            writes.append(partial(self._write, given | exact, values, assign))
            if self.shared is not None:  # it is loaded next, and may not fit
                vars(self.shared)["_earlier_writes"] = writes
            else:
                once_all_fits(*writes)

    def _is_kept_exact(self, name: str) -> bool:
        return name == "placement_map" or holds_codes(name, self._format)

    def _take_values(self, given: dict[str, Any], metadata: Mapping[str, Any]) -> dict[str, Any]:
        """The dense weights [E, out, in] that are to be rounded. Codes that were cast still come with their scales."""
        values = {}
        for name in [name for name in self._blocks if name in given]:
            tensor = given[name]
            if name in self._names and self._format in FROZEN and (_has_codes(given, name) or not is_dense(tensor)):
                continue
            is_ours = "layout" in metadata or hasattr(tensor, _RECORD)
            if self.is_transposed and not is_ours and is_dense(tensor) and tensor.ndim == 3:
                given[name] = tensor.mT
            if self._format in FROZEN:
                values[name] = given.pop(name)
        return values

    def _problems(self, given: Any, values: Any, saved: Tensors, assign: bool) -> dict[str, str]:
        if not given and not values:
            return {}
        held, problems = next(self.parameters()), {}
        for name, tensor in given.items():
            like = held if name in self._unpacked_forms else getattr(self, name)
            problem = find_problem(tensor, saved[name], self._is_kept_exact(name))
            problems[name] = problem or (None if assign else find_copy_problem(tensor, like))
        for name, tensor in values.items():
            shape = named_projections(self.on_meta())[name].shape
            if problem := find_values_problem(tensor, shape, held):
                problems[name] = problem
            elif _has_codes(given, name):
                problems[name] = "expected dense values or codes and scales, got both"
        return {name: problem for name, problem in problems.items() if problem}

    @torch.no_grad()
    def _write(self, given: Tensors, values: Tensors, assign: bool) -> None:
        for projection in self._blocks:
            names = [name for name in self._unpacked_forms if name.startswith(projection)]
            if codes := {name: given.pop(name) for name in names if name in given}:
                given |= self._repack(projection, codes, is_whole=len(codes) == len(names))
        for name, tensor in given.items():
            held = getattr(self, name)
            if not assign:
                held.copy_(tensor)
            elif isinstance(held, torch.nn.Parameter):
                setattr(self, name, _as_parameter(tensor, held))
            else:
                setattr(self, name, tensor)
        for name, tensor in values.items():
            quantize_into(self._weight(name, self._codes(name), self._format), gathered(tensor.detach()))

    def _repack(self, projection: str, given: Tensors, is_whole: bool) -> Tensors:
        data = next(iter(self._codes(projection).values()))
        device = None if data.is_meta else data.device  # `assign=True` fills a module on meta
        tensors = {name: tensor.to(device) for name, tensor in given.items()}
        if not is_whole:
            tensors = {name: unwrapped(each) for name, each in self._unpacked(projection).items()} | tensors
        return on_shards(partial(self._pack, projection, is_deinterleaved(data)), tensors)


@contextmanager
def without_prepared_weights() -> Iterator[None]:
    """Leaves them out of state dicts. Their copy doubles the memory, in vain if only an adapter is saved."""
    token = _saves_prepared.set(False)
    try:
        yield
    finally:
        _saves_prepared.reset(token)


@cache
def _guard_distributed_checkpoints() -> None:
    from torch.distributed.checkpoint import DefaultSavePlanner

    patch(DefaultSavePlanner, "create_global_plan", _refuse_shares)


def _refuse_shares(stock: Any, planner: Any, all_plans: list[Any]) -> Any:
    """`torch.distributed.checkpoint` takes plain tensors of one name for replicas, and saves any one of them."""
    holders = Counter(item.index.fqn for plan in all_plans for item in plan.items)
    for key, tensor in planner.state_dict.items():
        if holders[key] > 1 and (share := getattr(tensor, _RECORD, {}).get("share", _WHOLE)) != _WHOLE:
            raise ValueError(
                f"{key}: holds {share}, and a distributed checkpoint would keep one rank's share for all. Save each "
                "rank's state dict by itself, or shard whole layers with turnout.nn.shard_experts."
            )
    return stock(planner, all_plans)


def _as_parameter(tensor: torch.Tensor, held: torch.nn.Parameter) -> torch.nn.Parameter:
    """What `assign=True` puts in the place of `held`."""
    if torch.__future__.get_swap_module_params_on_conversion():
        torch.utils.swap_tensors(held, torch.nn.Parameter(tensor.detach(), held.requires_grad))
        return held
    is_parameter = isinstance(tensor, torch.nn.Parameter)
    return tensor.requires_grad_(held.requires_grad) if is_parameter else torch.nn.Parameter(tensor, held.requires_grad)  # type: ignore[return-value]


def _has_codes(given: Mapping[str, Any], name: str) -> bool:
    return any(other.startswith(f"{name}_") and other != f"{name}_bias" for other in given)
