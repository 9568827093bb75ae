"""Which modules are the user's, and what their author calls them."""

import contextlib
import inspect
import weakref

from torch import nn

from . import torch_private
from .nodes import Label, unique_name
from .torch_private import authors_class


def source_of(cls: type, method: str) -> str | None:
    """The file and line of a class's method, read from its code object so that no file is opened."""
    with contextlib.suppress(Exception):
        code = inspect.unwrap(inspect.getattr_static(cls, method)).__code__
        if code.co_name == "_forward_unimplemented":
            code = inspect.getattr_static(cls, "__init__").__code__
        return f"{code.co_filename}:{code.co_firstlineno}"
    return None


def unwrap(module: nn.Module) -> tuple[nn.Module, list[nn.Module]]:
    """The user's module inside any wrappers, and all the layers from the outermost to it."""
    layers = [module]
    while (inner := torch_private.wrapped_by(layers[-1])) is not None:
        layers.append(inner)
    return layers[-1], layers


class Catalog:
    """Labels modules by identity, without keeping them alive or leaving anything on them.

    Without a model, each outermost module that is called is adopted as one. `show_root` is false under
    Lightning, where the step hook stands for the model's own call.
    """

    def __init__(self, model: nn.Module | None, *, show_root: bool) -> None:
        self.model = None if model is None else weakref.ref(model)
        self.model_name = None if model is None else authors_class(unwrap(model)[0]).__name__
        self._show_root = show_root
        self._known: dict[int, tuple[weakref.ref[nn.Module], Label | None]] = {}
        self._sources: dict[type, str | None] = {}
        self._labels: dict[tuple[str, str, bool], Label] = {}
        self._adopted: dict[str, weakref.ref[nn.Module]] = {}
        self._stale = True

    def allow_rescan(self) -> None:
        """Modules can be added or wrapped at any time; an unknown one causes one scan a step."""
        self._stale = True

    def find(self, module: nn.Module) -> Label | None:
        known = self._known.get(id(module))
        if known is not None and known[0]() is module:
            return known[1]
        if self.model is None:
            self._adopt(module)
        elif self._stale and (model := self.model()) is not None:
            self._stale = False
            self._scan(model, "", self.model_name or "")
        else:
            return None
        known = self._known.get(id(module))
        if known is None or known[0]() is not module:
            # A wrapper around the whole model, such as torch.compile's or DDP's, is not part of it.
            inner = self._known.get(id(unwrap(module)[0]))
            is_compiled = inner is not None and inner[1] is not None and torch_private.is_compiled(module)
            known = (
                weakref.ref(module),
                _compiled_twin(inner[1]) if inner and inner[1] and is_compiled else None,
            )
            self._remember(module, known[1])
        return known[1]

    def _remember(self, module: nn.Module, label: Label | None) -> None:
        key, known = id(module), self._known
        known[key] = weakref.ref(module, lambda _: known.pop(key, None)), label

    def _adopt(self, module: nn.Module) -> None:
        inner = unwrap(module)[0]
        living = {name for name, ref in self._adopted.items() if ref() is not None}
        name = unique_name(authors_class(inner).__name__, living)
        self._adopted[name] = weakref.ref(module)
        is_model = self.model_name in (None, name) and next(inner.parameters(), None) is not None
        if is_model:
            self.model_name = name
        self._scan(module, "" if is_model else name, name)

    def _scan(self, root: nn.Module, root_path: str, root_name: str) -> None:
        """Depth first, as `named_modules()` goes, so that a shared module gets the same name."""
        seen: dict[int, Label | None] = {}
        stack: list[tuple[nn.Module, Label | None, str, str]] = [(root, None, root_name, root_path)]
        while stack:
            outer, holder, name, path = stack.pop()
            module, layers = unwrap(outer)
            if id(module) in seen:
                if shared := seen[id(module)]:
                    shared.homes.append((holder, name))
                continue
            compiled = any(map(torch_private.is_compiled, layers))
            label = None
            if outer is not root or self._show_root or compiled:
                label = self._label(module, path, path or name, compiled)
                label.homes = [(holder, name)]
            seen[id(module)] = label
            for layer in layers:
                self._remember(layer, label)
            holder = label if outer is not root or self._show_root else None
            for child_name, child in reversed(torch_private.children(module).items()):
                stack.append((child, holder, child_name, f"{path}.{child_name}" if path else child_name))

    def _label(self, module: nn.Module, path: str, name: str, compiled: bool) -> Label:
        cls = authors_class(module)
        class_name = module.original_name if hasattr(cls, "original_name") else cls.__name__
        key = path, str(class_name), compiled
        if key not in self._labels:
            if cls not in self._sources:
                self._sources[cls] = source_of(cls, "forward")
            self._labels[key] = Label(name, "module", path, key[1], self._sources[cls], compiled=compiled)
        return self._labels[key]


def _compiled_twin(label: Label) -> Label:
    twin = Label(label.name, "module", label.module, label.class_name, label.source, compiled=True)
    twin.homes = label.homes
    return twin
