"""Keeping a user's module-level state from carrying over between decisions.

A restart loses that state, so a strategy that depended on it would give one ledger live and another in a
replay. Executing the module again for each decision would be too slow. Instead, the objects that are
reachable from the module are recorded once and restored in place after each decision.
"""

import gc
import io
import operator
import pickle
import random
import sqlite3
import sys
import types
import zlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import _lru_cache_wrapper, cache, partial
from itertools import batched, chain
from typing import Any, NamedTuple

import numpy as np

from paperdesk.market.calendar import Day

_IMMUTABLE_TYPES = frozenset({str, bytes, int, float, complex, bool, type(None), range, types.CodeType})
# These packages' objects are immutable, or track threads, handles or compiled code. Restoring their
# attributes would make them inconsistent with the resources that they track.
_SKIPPED_PACKAGES = frozenset(
    {
        *("_io", "asyncio", "concurrent", "ctypes", "multiprocessing", "socket", "subprocess", "threading"),
        *("enum", "logging", "os", "pathlib", "tempfile", "typing", "weakref"),
        *("joblib", "loky", "numba", "pandas", "pydantic_core", "structlog"),
    }
)
_CONTAINERS_PER_GROUP = 256
_ITERATOR_DEPTH = 3
_UNSET = object()

type _Container = dict[Any, Any] | list[Any] | set[Any] | deque[Any]


class UnrestorableStateError(Exception):
    """A decision modified an object that only executing the module again can restore."""


def seed_global_generators(seed: int) -> None:
    """Seed `random`, `numpy.random` and, if it is loaded, PyTorch. `seed` has 32 bits."""
    random.seed(seed)
    np.random.seed(seed)
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(seed)


def compute_global_seed() -> int:
    """Return a seed from the state of the global generators, so that a module's `seed` call has effect."""
    return _compute_seed((random.getstate(), np.random.get_state()))


class _Fingerprint(NamedTuple):
    """Detects a change in an object that cannot be restored."""

    name: str
    compute: Callable[[], object]
    value: object


class ModuleSnapshot:
    """The state that is reachable from a user's `modules` right after they were executed."""

    def __init__(self, modules: Mapping[str, types.ModuleType], global_seed: int) -> None:
        self._modules = modules
        self._namespaces: list[_NamespaceSnapshot] = []
        self._containers: list[tuple[str, _Container]] = []
        self._restore_callbacks: list[Callable[[], object]] = []
        self._fingerprints: list[_Fingerprint] = []
        self._global_seed = global_seed
        self._generator_seeds: list[tuple[random.Random | np.random.BitGenerator, int]] = []

        pending: list[tuple[str, Any]] = [*modules.items()]
        # The values keep temporary objects alive, so that no id is reused.
        visited: dict[int, object] = {id(random._inst): None, id(np.random.mtrand._rand): None}
        while pending:
            name, value = pending.pop()
            if id(value) in visited:
                continue
            visited[id(value)] = value
            if isinstance(value, types.ModuleType | type):
                pending += self._record_namespace(value)
            else:
                children = self._record_object(name, value)
                pending += [(name, child) for child in children if type(child) not in _IMMUTABLE_TYPES]
        self._groups = [
            _ContainerGroup(group) for group in batched(self._containers, _CONTAINERS_PER_GROUP, strict=False)
        ]
        self._fingerprints = [entry._replace(value=entry.compute()) for entry in self._fingerprints]

    def seed_generators(self, day: Day) -> None:
        """Seed the global and the module-level generators from their loaded state and `day`."""
        day_bytes = str(day).encode()
        seed_global_generators(zlib.crc32(day_bytes, self._global_seed))
        for generator, loaded_seed in self._generator_seeds:
            seed = zlib.crc32(day_bytes, loaded_seed)
            if isinstance(generator, random.Random):
                generator.seed(seed)
            else:
                generator.state = type(generator)(seed).state

    def restore_state(self) -> list[str]:
        """Undo all changes, and return the names of the variables and containers that had changed."""
        changed_names = [name for namespace in self._namespaces for name in namespace.restore_variables()]
        changed_names += [name for group in self._groups for name in group.restore_containers()]
        for restore in self._restore_callbacks:
            restore()
        for name, compute, value in self._fingerprints:
            if compute() != value:
                raise UnrestorableStateError(
                    f"decide modified the module-level `{name}`, which cannot be restored for the next "
                    "decision; create it inside decide, or keep the value in view.state"
                )
        return changed_names

    def _record_namespace(self, owner: types.ModuleType | type) -> Iterable[tuple[str, Any]]:
        if (owner.__module__ if isinstance(owner, type) else owner.__name__) not in self._modules:
            return ()
        self._namespaces.append(namespace := _NamespaceSnapshot(owner))
        # A base class may be reachable only through its subclass.
        bases = owner.__bases__ if isinstance(owner, type) else ()
        return [*namespace.variables.items(), *((base.__name__, base) for base in bases)]

    def _record_object(self, name: str, value: Any) -> Iterable[Any]:
        """Record the state that `value` itself holds, and return the objects that it refers to."""
        value_type = type(value)
        if value_type in (tuple, frozenset):
            return [*value]
        if value_type in (dict, list, set):
            return self._record_container(name, value)
        pandas = sys.modules.get("pandas")
        match value:
            case random.SystemRandom():
                pass
            case random.Random():
                self._generator_seeds.append((value, _compute_seed(value.getstate())))
            case np.random.BitGenerator():
                self._generator_seeds.append((value, _compute_seed(value.state)))
            case np.random.Generator():
                return [value.bit_generator]
            case np.random.RandomState():
                # It also caches every second normal variate, which its bit generator does not hold.
                self._restore_callbacks.append(partial(value.set_state, value.get_state(legacy=False)))
                return [value._bit_generator]
            case np.ndarray():
                if value.flags.writeable and not isinstance(value, np.memmap):
                    self._restore_callbacks.append(partial(np.copyto, value, value.copy()))
                return value.ravel().tolist() if value.dtype == object else ()
            case _ if pandas and isinstance(value, pandas.DataFrame | pandas.Series):
                # With copy-on-write, neither the shallow copy nor the reinitialization copies data.
                base_type = pandas.Series if value.ndim == 1 else pandas.DataFrame
                self._restore_callbacks.append(partial(base_type.__init__, value, value.copy(deep=False)))
            case types.FunctionType():
                return [value.__dict__, value.__defaults__, value.__kwdefaults__, value.__closure__]
            case types.CellType():
                return [self._record_attribute(types.CellType.cell_contents, value)]
            case types.MethodType():
                return [value.__self__, value.__func__]
            case types.BuiltinMethodType() | types.MethodWrapperType():
                return [value.__self__]
            case staticmethod() | classmethod() | property() | partial() | frozendict():
                return gc.get_referents(value)
            case _lru_cache_wrapper():
                return self._record_cache(name, value)
            case _ if str(value_type.__module__).partition(".")[0] not in _SKIPPED_PACKAGES:
                return self._record_instance(name, value)
        return ()

    def _record_container(self, name: str, container: _Container) -> list[Any]:
        self._containers.append((name, container))
        if isinstance(container, set):
            # Refilling a set can change its order, so the first decision also gets a refilled one.
            _refill_container(container, [*container])
        return _list_contents(container)

    def _record_attribute(self, descriptor: Any, owner: object) -> object:
        """Record a slot or a closure variable, which may be unset, and return its value."""

        def get_value() -> object:
            try:
                return descriptor.__get__(owner)
            except AttributeError, ValueError:
                return _UNSET

        def restore_value() -> None:
            if get_value() is value:
                return
            if value is _UNSET:
                descriptor.__delete__(owner)
            else:
                descriptor.__set__(owner, value)

        value = get_value()
        self._restore_callbacks.append(restore_value)
        return value

    def _record_cache(self, name: str, function: _lru_cache_wrapper[Any]) -> list[Any]:
        if not function.cache_info().currsize:
            self._restore_callbacks.append(function.cache_clear)
            return [function.__wrapped__]
        # Clearing would discard results that the module computed while loading, possibly at great cost.
        # Entries of an unbounded cache are in a dict. A bounded one links its entries in native code.
        if function.cache_info().maxsize is None:
            return gc.get_referents(function)
        self._fingerprints.append(_Fingerprint(name, lambda: function.cache_info().misses, None))
        return [referent for referent in gc.get_referents(function) if not _is_cache_index(referent)]

    def _record_instance(self, name: str, instance: Any) -> list[Any]:
        children = [getattr(instance, "__dict__", None)] if type(instance).__dictoffset__ else []
        instance_type: type = type(instance)
        for descriptor in _get_slot_descriptors(instance_type):
            children.append(self._record_attribute(descriptor, instance))
        if isinstance(instance, dict | list | set | deque):
            children += self._record_container(name, instance)
        elif isinstance(instance, tuple | frozenset):
            children += instance
        elif _has_native_state(instance_type) and _compute_fingerprint(instance) is not None:
            self._fingerprints.append(_Fingerprint(name, partial(_compute_fingerprint, instance), None))
        return [*children, instance_type]


class _NamespaceSnapshot:
    """The variables of a module or a class, except the dunder names that Python and pydantic set lazily."""

    def __init__(self, owner: types.ModuleType | type) -> None:
        self._owner = owner
        self._entries = dict(vars(owner))
        self.variables = {name: value for name, value in self._entries.items() if not name.startswith("__")}

    def restore_variables(self) -> list[str]:
        entries = vars(self._owner)
        if len(entries) == len(self._entries) and _are_identical(entries.values(), self._entries.values()):
            return []
        changed_names = []
        for name in [*(self.variables | dict.fromkeys(entries))]:
            value = self.variables.get(name, _UNSET)
            # A lazy import is replaced by its module on first use.
            is_internal = name.startswith("__") or type(value) is types.LazyImportType
            if is_internal or entries.get(name, _UNSET) is value:
                continue
            changed_names.append(name)
            if value is _UNSET:
                delattr(self._owner, name)
            else:
                setattr(self._owner, name, value)
        self._entries = dict(entries)
        return changed_names


class _ContainerGroup:
    """Containers that are compared in one native loop, since a module may hold very many small ones."""

    def __init__(self, named_containers: Iterable[tuple[str, _Container]]) -> None:
        self._snapshots = [
            (name, container, _list_contents(container)) for name, container in named_containers
        ]
        self._iterables: list[Any] = [container for _, container, _ in self._snapshots]
        self._iterables += [
            container.values() for container in self._iterables if isinstance(container, dict)
        ]
        self._lengths = [*map(len, self._iterables)]
        self._elements = [*chain.from_iterable(self._iterables)]

    def restore_containers(self) -> list[str]:
        has_same_lengths = [*map(len, self._iterables)] == self._lengths
        if has_same_lengths and _are_identical(chain.from_iterable(self._iterables), self._elements):
            return []
        changed_names = []
        for name, container, saved_contents in self._snapshots:
            contents = _list_contents(container)
            if len(contents) != len(saved_contents) or not _are_identical(contents, saved_contents):
                _refill_container(container, saved_contents)
                changed_names.append(name)
        return changed_names


def _are_identical(first: Iterable[object], second: Iterable[object]) -> bool:
    return all(map(operator.is_, first, second))  # noqa: B912


def _list_contents(container: _Container) -> list[Any]:
    """Return the elements, or for a dict the keys followed by the values."""
    return [*container, *container.values()] if isinstance(container, dict) else [*container]


def _refill_container(container: _Container, contents: list[Any]) -> None:
    container.clear()
    if isinstance(container, dict):
        key_count = len(contents) // 2
        for key, value in zip(contents[:key_count], contents[key_count:], strict=True):
            container[key] = value
    elif isinstance(container, set):
        container.update(contents)
    else:
        container.extend(contents)


def _is_cache_index(value: object) -> bool:
    return type(value) is dict and any(type(link).__name__ == "_lru_list_elem" for link in value.values())


@cache
def _get_python_bases(instance_type: type) -> list[type]:
    """Only a `class` statement sets `__static_attributes__`."""
    return [base for base in instance_type.__mro__ if "__static_attributes__" in vars(base)]


@cache
def _get_slot_descriptors(instance_type: type) -> list[types.MemberDescriptorType]:
    attributes = (value for base in _get_python_bases(instance_type) for value in vars(base).values())
    return [value for value in attributes if isinstance(value, types.MemberDescriptorType)]


def _has_native_state(instance_type: type) -> bool:
    """Return whether the type has a base other than `object` that is not written in Python."""
    return len(_get_python_bases(instance_type)) < len(instance_type.__mro__) - 1


def _compute_seed(state: object) -> int:
    with np.printoptions(threshold=sys.maxsize):
        return zlib.crc32(repr(state).encode())


def _compute_fingerprint(instance: object) -> object:
    """Return a value that changes with the state of `instance`, or None if that state is not visible."""
    if isinstance(instance, Iterator):
        return _describe_iterator(instance, _ITERATOR_DEPTH)
    with suppress(Exception):
        if isinstance(instance, sqlite3.Connection):
            return instance.total_changes
        buffer = io.BytesIO()
        pickler = pickle.Pickler(buffer)
        # The memo makes the bytes depend on reference counts.
        pickler.fast = True
        pickler.dump(instance)
        return zlib.crc32(buffer.getbuffer())
    return None


def _describe_iterator(value: object, depth: int) -> object:
    """Most iterators cannot be pickled, but their position shows in one of these properties."""
    if not isinstance(value, Iterator) or not depth:
        return len(value) if type(value) is list else id(value)
    referents = [_describe_iterator(referent, depth - 1) for referent in gc.get_referents(value)]
    return repr(value), operator.length_hint(value), getattr(value, "gi_suspended", None), referents
