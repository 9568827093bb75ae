"""Finds the transforms that a dataset may call, without running any of the user's code."""

import dis
import sys
from collections import deque
from collections.abc import Iterable, Iterator
from functools import lru_cache, partial
from itertools import islice, pairwise
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from torch import Tensor, nn
from torch.utils.data import Subset

# A dataset can hold millions of objects, and touching one makes a forked worker copy its page.
_MAX_OBJECTS = 400
_MAX_MEMBERS = 8
MAX_TRANSFORMS = 64

_PLAIN = {str, bytes, int, float, bool, type(None), Tensor}
_FOREIGN = {*sys.stdlib_module_names, "torch", "numpy", __name__.partition(".")[0]}
_ENTRIES = ("__getitem__", "__getitems__", "__iter__", "__next__", "__call__", "forward")


def dataset_class(dataset: object) -> type:
    while type(dataset) is Subset:
        dataset = dataset.dataset
    return type(dataset)


def attributes(thing: object) -> dict[str, Any]:
    try:
        found = object.__getattribute__(thing, "__dict__")
    except AttributeError:
        return {}
    return found if type(found) is dict else {}


def home_of(cls: type, name: str) -> type | None:
    """The class that defines an attribute of `cls`."""
    return next((base for base in cls.__mro__ if name in vars(base)), None)


def _is_foreign(cls: type) -> bool:
    return str(cls.__module__).partition(".")[0] in _FOREIGN


def can_time(cls: type) -> bool:
    """Whether calling an object of this class runs a Python method that can be replaced."""
    home = home_of(cls, "__call__")
    if home is None or home is nn.Module:
        return home is not None
    is_plain = type(vars(home)["__call__"]) is FunctionType and home_of(type(home), "__setattr__") is type
    return is_plain and not _is_foreign(home) and not issubclass(cls, type)


def reachable(root: object) -> Iterator[list[Any]]:
    """What `root` holds, and what its methods name, nearest first. One list for each holder."""
    queue, seen = deque([root]), {id(root)}
    yield [root]
    while queue:
        held = [item for item in _held_by(queue.popleft()) if type(item) not in _PLAIN]
        yield held
        for item in held:
            if id(item) not in seen and len(seen) < _MAX_OBJECTS:
                seen.add(id(item))
                queue.append(item)


def _held_by(thing: Any) -> Iterable[Any]:
    cls = type(thing)
    if cls in (list, tuple, dict):
        members = list(islice(thing.values() if cls is dict else thing, MAX_TRANSFORMS))
        return members if any(map(callable, members[:2])) else members[:_MAX_MEMBERS]
    if cls is partial:
        return thing.func, *thing.args, *thing.keywords.values()
    if cls is MethodType:
        return thing.__self__, thing.__func__
    if cls is FunctionType:
        return _named_by(thing)
    if issubclass(cls, type | ModuleType):
        return ()
    if issubclass(cls, nn.Module):
        own = attributes(thing)
        return [*own.get("_modules", {}).values(), *(own[name] for name in own if name[:1] != "_")]
    return [*islice(attributes(thing).values(), MAX_TRANSFORMS), *_methods(cls)]


def _methods(cls: type) -> list[Any]:
    """Those through which a loader enters the class, and the class's attributes that they name."""
    members = {
        name: vars(base)[name] for base in cls.__mro__[::-1] if not _is_foreign(base) for name in vars(base)
    }
    names = [name for name in _ENTRIES if name in members]
    for name in names:
        if type(member := members[name]) is FunctionType:
            names += [used for used in _names(member.__code__) if used in members and used not in names]
    return [members[name] for name in names]


def _named_by(function: FunctionType) -> Iterator[Any]:
    """Its closure, and the globals that it names. Other files' functions would lead too far."""
    for cell in function.__closure__ or ():
        try:
            yield cell.cell_contents
        except ValueError:
            continue
    names, scopes = _names(function.__code__), [function.__globals__]
    for scope in islice(scopes, _MAX_MEMBERS):
        for value in [scope[name] for name in names if name in scope]:
            if type(value) is ModuleType:
                if value.__name__.partition(".")[0] not in _FOREIGN:
                    scopes.append(vars(value))
            elif type(value) is not FunctionType or value.__globals__ is function.__globals__:
                yield value


@lru_cache(maxsize=_MAX_OBJECTS)
def looks_at_identity(cls: type) -> bool:
    """Whether its methods, or the functions that they name, use `is`, `id` or `type` on anything."""
    methods = [method for method in _methods(cls) if type(method) is FunctionType]
    named = [item for method in methods for item in _named_by(method) if type(item) is FunctionType]
    codes = [function.__code__ for function in methods + named]
    for code in codes:
        codes += [constant for constant in code.co_consts if type(constant) is CodeType]
        for before, this in pairwise(dis.get_instructions(code)):
            if this.opname == "IS_OP" and before.opname != "LOAD_CONST":
                return True
            if before.opname == "LOAD_GLOBAL" and before.argval in ("id", "type"):
                return True
    return False


@lru_cache(maxsize=_MAX_OBJECTS)
def _names(code: CodeType) -> tuple[str, ...]:
    inner = [name for constant in code.co_consts if type(constant) is CodeType for name in _names(constant)]
    return tuple(dict.fromkeys([*code.co_names, *inner]))
