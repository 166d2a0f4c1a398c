"""Links: objects that own parameters, saved values and other links."""

from __future__ import annotations

import contextlib
import copy
import io
import textwrap
from collections.abc import Callable, Iterator, Sequence
from types import ModuleType
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar

import numpy as np
from numpy.typing import DTypeLike

from minilow import cuda
from minilow.core import hooks
from minilow.core.configuration import config
from minilow.core.serializer import Pattern, Serializer, is_loading
from minilow.core.variable import InitialValue, Parameter
from minilow.cuda import Array
from minilow.utils import mistakes
from minilow.utils.arguments import choice, integer
from minilow.utils.arrays import plain

if TYPE_CHECKING:
    from minilow.core.containers import Sequential

LinkT = TypeVar("LinkT", bound="Link")
Member = TypeVar("Member", "Link", Parameter)
_LAYER_SETTINGS = ["precision", "quantize_input", "quantize_weight", "input_quantizer", "weight_quantizer"]
_LAYER_SETTINGS += ["binarize_input", "surrogate", "momentum"]

_changes = 0


def structure_version() -> int:
    """Return a number that changes when any link gains or loses an attribute, parameter or function."""
    return _changes


def note_structure_change() -> None:
    """Make `structure_version` change."""
    global _changes
    _changes += 1


class _Listing:
    """What lies in and below a link. It is kept until the structure changes, so no step walks the tree."""

    def __init__(self, link: Link) -> None:
        self.version = _changes
        self.named_links: list[tuple[str, Link]] = []  # without `link`, which would make a cycle
        self.named_params = [(f"/{name}", param) for name, param in own_params(link)]
        for name, child in link._members(Link):
            self.named_links += [(f"/{name}{path}".rstrip("/"), below) for path, below in child.namedlinks()]
            self.named_params += [(f"/{name}{path}", param) for path, param in child._list().named_params]
        self.links = list({id(below): below for _, below in self.named_links}.values())
        self.params = list(dict.fromkeys(param for _, param in self.named_params))

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return type(None), ()  # a copied or unpickled link makes its own


class SharedFlag:
    """A link's flag about its parameters, such as whether data have set them. `copy('share')` shares it."""

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, link: Link | None, owner: type) -> Any:
        return self if link is None else vars(link)["_flags"][self.name]

    def __set__(self, link: Link, value: bool) -> None:
        vars(link).setdefault("_flags", {})[self.name] = value


class Link:
    """A building block of a model. Calling it runs `forward`.

    Assigning a Parameter or a Link to an attribute registers it, inside `init_scope()` or not.
    Parameters and links have paths such as '/l1/W'.
    """

    name: str | None = None
    _device = cuda.CPU
    _local_link_hooks: dict[str, hooks.LinkHook] | None = None
    _children_checked = False
    _listing: _Listing | None = None
    _persistent: tuple[str, ...] = ()
    _switches: tuple[str, ...] = ()  # flags that are saved only when false, so that Chainer's files fit

    def __setattr__(self, name: str, value: object) -> None:
        is_new = name not in self.__dict__
        old = self.__dict__.get(name)
        if isinstance(value, (Parameter, Link)):
            value.name = name
        elif name in self._persistent:
            value = plain(value, writable=True)
        elif is_new:
            mistakes.warn_if_misspelt(self, name, Link, _LAYER_SETTINGS)
        super().__setattr__(name, value)
        if is_new or callable(value) or isinstance(value, Parameter) or isinstance(old, (Parameter, Link)):
            note_structure_change()

    def __delattr__(self, name: str) -> None:
        super().__delattr__(name)
        note_structure_change()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if hooks.entered.interceptor is not None:  # which is the caller's alone
            with hooks.intercepted_by(None):
                return Link.__call__(self, *args, **kwargs)
        if self.name is None and not self._children_checked and config.train and config.enable_backprop:
            from minilow.core.unregistered import check_children  # which imports this module

            check_children(self, through_functions=False)
            self._children_checked = True
        if self._local_link_hooks or hooks.entered.link_hooks:
            return hooks.call_link(self, self.forward, args, kwargs)
        if self._device >= 0:
            with cuda.using_device(self._device):
                return self.forward(*args, **kwargs)
        return self.forward(*args, **kwargs)

    def _no_forward(self, *args: object, **kwargs: object) -> NoReturn:
        raise NotImplementedError(f"{type(self).__name__} must define forward")

    forward: Callable[..., Any] = _no_forward

    @property
    def local_link_hooks(self) -> dict[str, hooks.LinkHook]:
        """The hooks that were added to this link, by name."""
        if self._local_link_hooks is None:
            self._local_link_hooks = {}
        return self._local_link_hooks

    def add_hook(self: LinkT, hook: hooks.LinkHook, name: str | None = None) -> LinkT:
        """Have `hook` watch this link's calls, under `name` or its own; return self."""
        hooks.add_hook(self.local_link_hooks, hooks.LinkHook, hook, name, self)
        return self

    def delete_hook(self, name: str) -> None:
        """Remove the hook called `name`."""
        hooks.delete_hook(self.local_link_hooks, name, self)

    def init_scope(self) -> contextlib.AbstractContextManager[None]:
        """Do nothing: assignment registers anyway. Models written for Chainer use it."""
        return contextlib.nullcontext()

    def add_param(
        self,
        name: str,
        shape: int | Pattern | None = None,
        dtype: DTypeLike = np.float32,
        initializer: InitialValue = None,
    ) -> None:
        """Register a new Parameter as attribute `name`."""
        param = Parameter(initializer, shape)
        param.default_dtype = dtype
        if param.array is not None:
            param.array = param.array.astype(dtype, copy=False)
        setattr(self, name, param)

    def add_persistent(self, name: str, value: object) -> None:
        """Set attribute `name` to an array or number that is saved and moved with the link, not trained."""
        vars(self)[name] = None  # so that its name is not taken for a misspelling
        self.register_persistent(name)
        setattr(self, name, value)

    def register_persistent(self, name: str) -> None:
        """Make the existing attribute `name` persistent."""
        value = getattr(self, name)
        self._persistent = tuple(sorted({*self._persistent, name}))
        if plain(value, writable=True) is not value:
            setattr(self, name, value)

    def _members(self, kind: type[Member]) -> list[tuple[str, Member]]:
        """Return the link's own parameters or children, in the order of their names."""
        attributes = vars(self).copy()  # another thread may be adding the listing
        return sorted(item for item in attributes.items() if isinstance(item[1], kind))

    def _list(self) -> _Listing:
        listing = self._listing
        if listing is None or listing.version != _changes:
            listing = vars(self)["_listing"] = _Listing(self)
        return listing

    def children(self) -> Iterator[Link]:
        """Yield the links directly below this one."""
        return (child for _, child in self._members(Link))

    def namedlinks(self, skipself: bool = False) -> Iterator[tuple[str, Link]]:
        """Yield (path, link) for this link, whose path is '/', and for all below it."""
        if not skipself:
            yield "/", self
        yield from self._list().named_links

    def links(self, skipself: bool = False) -> Iterator[Link]:
        """Yield this link and all below it, each once."""
        below = self._list().links
        return iter(below if skipself else [self, *below])

    def namedparams(self, include_uninit: bool = True) -> Iterator[tuple[str, Parameter]]:
        """Yield (path, parameter) for every parameter in and below this link."""
        for path, param in self._list().named_params:
            if include_uninit or param.array is not None:
                yield path, param

    def params(self, include_uninit: bool = True) -> Iterator[Parameter]:
        """Yield every parameter in and below this link; a shared one comes once."""
        params = self._list().params
        return iter(params if include_uninit else [param for param in params if param.array is not None])

    def count_params(self) -> int:
        """Return the number of trainable values; parameters with no array yet count as 0."""
        return sum(param.size for param in self.params(include_uninit=False))

    def cleargrads(self) -> None:
        """Forget all gradients. Call it before each backward pass, which adds to them."""
        for param in self.params():
            param.cleargrad()

    def zerograds(self) -> None:
        """Set all gradients to zeros."""
        for param in self.params():
            param.zerograd()

    def enable_update(self) -> None:
        """Let optimisers change the parameters again."""
        for param in self.params():
            param.update_enabled = True

    def disable_update(self) -> None:
        """Keep optimisers from changing the parameters."""
        for param in self.params():
            param.update_enabled = False

    @property
    def update_enabled(self) -> bool:
        """Whether optimisers may change any of the parameters. Setting it sets them all."""
        return any(param.update_enabled for param in self.params())

    @update_enabled.setter
    def update_enabled(self, value: bool) -> None:
        (self.enable_update if value else self.disable_update)()

    @property
    def xp(self) -> ModuleType:
        """`numpy` or `cupy`, whichever holds the link's arrays."""
        return np if self._device == cuda.CPU else cuda.load_cupy()

    @property
    def device(self) -> int:
        """The number of the link's GPU, or -1 for the CPU."""
        return self._device

    def to_device(self: LinkT, device: int | str) -> LinkT:
        """Move parameters, persistent arrays and optimiser state to the CPU (-1) or a GPU; return self."""
        number = cuda.device_number(device)
        for link in self.links():
            link._device = number
            for name in link._persistent:
                if cuda.is_array(value := getattr(link, name)):
                    setattr(link, name, cuda.to_device(number, value))
        for param in self.params():
            param.to_device(number)
        return self

    def to_cpu(self: LinkT) -> LinkT:
        """Move the link to the CPU and return it."""
        return self.to_device(cuda.CPU)

    def to_gpu(self: LinkT, device: int | str | None = None) -> LinkT:
        """Move the link to a GPU, by default the current one, and return it."""
        return self.to_device(cuda.gpu_number(device))

    def copy(self: LinkT, mode: str = "share") -> LinkT:
        """Return a copy with no gradients and no optimiser state.

        Its parameters' arrays are the same objects ('share'), copies ('copy') or drawn afresh ('init').
        'share' shares persistent arrays too, and what data set in them later. But a layer that still waits
        for its input size shares nothing.
        """
        choice("mode", mode, ("share", "copy", "init"))
        replacements: dict[int, object] = {}
        for param in self.params():
            replacements[id(param.grad)] = replacements[id(param.update_rule)] = None
        if mode == "share":
            replacements |= {id(value): value for value in self._shared_values()}
        for link in self.links():
            for hook in (link._local_link_hooks or {}).values():
                replacements |= {id(x): x for x in vars(hook).values() if isinstance(x, io.IOBase)}
        twin = copy.deepcopy(self, replacements)
        twin.name = None
        if mode == "init":
            for param in twin.params(include_uninit=False):
                if param.initializer is not None:
                    param.initialize(param.shape)
            for link in twin.links():
                link._restart()
        return twin

    def _shared_values(self) -> Iterator[object]:
        lazy = [link for link in self.links() if any(p.array is None for _, p in link._members(Parameter))]
        its_quantizers = [child for link in lazy for child in link.children() if "_flags" in vars(child)]
        for link in set(self.links()).difference(lazy, its_quantizers):
            for _, param in link._members(Parameter):
                yield from (param.array, param._changes)
            yield from (value for name in link._persistent if cuda.is_array(value := getattr(link, name)))
            if "_flags" in vars(link):
                yield vars(link)["_flags"]

    def _restart(self) -> None:
        """Forget that parameters were set from data, now that they have their initial values again."""

    def copyparams(self, link: Link, copy_persistent: bool = True) -> None:
        """Copy the values of `link`, which has the same structure, into this link."""
        sources = dict(link.namedparams())
        targets = dict(self.namedparams())
        for path, param in targets.items():
            if path not in sources:
                raise ValueError(f"link must have the parameter {path}; it has {', '.join(sources)}")
            theirs = sources[path].array
            if param.array is not None and theirs is not None and theirs.shape != param.shape:
                raise ValueError(f"link must have {path} of shape {param.shape}, got {theirs.shape}")
        others = dict(link.namedlinks())
        for path, mine in self.namedlinks():
            if path in others:
                mine._check_source(others[path])
        for path, param in targets.items():
            param.array = _assigned(param.array, sources[path].array, param._device)
        if copy_persistent:
            for path, mine in self.namedlinks():
                for name in mine._persistent + mine._switches:
                    value = _assigned(getattr(mine, name), getattr(others[path], name), mine._device)
                    setattr(mine, name, value)

    def _check_source(self, link: Link) -> None:
        """Raise if the values of `link` would mean something else here, though their shapes fit."""

    def repeat(self, n_repeat: int, mode: str = "init") -> Sequential:
        """Return a Sequential of `n_repeat` copies of this link; `mode` is that of `copy`."""
        from minilow.core.containers import Sequential  # which imports this module

        return Sequential(*(self.copy(mode) for _ in range(integer("n_repeat", n_repeat, 0))))

    def serialize(self, serializer: Serializer) -> None:
        """Save or load the parameters, persistent values and children."""
        serializer.note_link(self)
        for name, param in self._members(Parameter):
            loaded = serializer(name, param.array, shape=param._pattern)
            if param.array is None and loaded is not None:
                param.array = cuda.to_device(param._device, loaded.astype(param.initial_dtype()))
            elif loaded is None and is_loading(serializer):  # a failed load is being undone
                param.array = None
            elif is_loading(serializer):
                param.note_change()
        for name in self._persistent:
            value = getattr(self, name)
            loaded = serializer(name, value, shape=self._persistent_shape(name))
            setattr(self, name, cuda.to_device(self._device, loaded) if value is None else loaded)
        for name, child in self._saved_children(serializer):
            child.serialize(serializer[name])
        for name in self._switches:
            setattr(self, name, bool(serializer(name, bool(getattr(self, name)), default=True)))

    def _saved_children(self, serializer: Serializer) -> list[tuple[str, Link]]:
        """Return the children under the names that they have in the serializer's file."""
        return self._members(Link)

    def _persistent_shape(self, name: str) -> Pattern | None:
        """Return the shape that a file must give a persistent value that is still None."""
        return None

    def _settings(self) -> dict[str, object]:
        """Return what printing the link shows between its brackets."""
        return {}

    def __repr__(self) -> str:
        settings = ", ".join(f"{name}={value!r}" for name, value in self._settings().items())
        children = "".join(f"{name}: {child!r}\n" for name, child in self._printed_children())
        body = "\n" + textwrap.indent(children, "  ") if children else ""
        return f"{type(self).__name__}({settings}{body})"

    def _printed_children(self) -> Sequence[tuple[str, object]]:
        return self._members(Link)


def restart(link: Link) -> None:
    """Let the link set from its next batch, once more, whatever it set from the first."""
    link._restart()


def persistent_names(link: Link) -> tuple[str, ...]:
    """Return the names of the link's own attributes that are saved but not trained."""
    return link._persistent


def own_params(link: Link) -> list[tuple[str, Parameter]]:
    """Return the names and parameters of the link itself, without those of its children."""
    return link._members(Parameter)


def saved_params(link: Link, serializer: Serializer, path: str = "") -> Iterator[tuple[str, Parameter]]:
    """Yield what `namedparams` does, under the paths of the serializer's file."""
    for name, param in own_params(link):
        yield f"{path}/{name}", param
    for name, child in link._saved_children(serializer):
        yield from saved_params(child, serializer, f"{path}/{name}")


def _assigned(target: Array, source: Array, device: int) -> Array:
    """Return `target` holding the value of `source`, in place where both are arrays."""
    if not cuda.is_array(source):
        return target if source is None else copy.deepcopy(source)
    if target is None:
        with cuda.using_device(device):
            return cuda.to_device(device, source).copy()
    cuda.assign(target, source)
    return target
