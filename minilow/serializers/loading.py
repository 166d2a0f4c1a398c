"""Checking that a file fits an object, and then loading all of it or nothing."""

import dataclasses
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator

import numpy as np

from minilow import cuda, random
from minilow.core.containers import Sequential
from minilow.core.link import Link, own_params, persistent_names, restart
from minilow.core.unregistered import check_children
from minilow.cuda import Array
from minilow.links.quantized import QuantizedLink, forward_formats
from minilow.quantizers.slots import is_quantizer
from minilow.quantizers.stored import format_name
from minilow.serializers.visitors import Checker, Contents, Keeper, Loader, Restorer, Serialize, joined

Links = dict[str, Link]  # by the prefix of their entries, such as 'predictor/0/'
NameRule = str | Callable[[str], bool]
IgnoredNames = NameRule | Collection[NameRule] | None
_SLOTS = ("input_quantizer", "weight_quantizer", "output_quantizer", "sum_quantizer")


def name_filter(ignore_names: IgnoredNames) -> Callable[[str], bool]:
    """Return the argument `ignore_names` as one function."""
    rules = ignore_names if isinstance(ignore_names, (list, tuple, set)) else [ignore_names]
    if not all(rule is None or isinstance(rule, str) or callable(rule) for rule in rules):
        raise TypeError(f"ignore_names must be a name, a function or a list of them, got {ignore_names!r}")
    return lambda key: any(rule(key) if callable(rule) else rule == key for rule in rules)


def formats_of(links: Links) -> dict[str, str]:
    """Return the format of each forward quantiser, under a path such as 'predictor/0/input_quantizer'."""
    return {
        (prefix + name).rstrip("/"): text
        for prefix, link in links.items()
        for name, text in (_plain_formats(link) | forward_formats(link)).items()
    }


def _plain_formats(link: Link) -> dict[str, str]:
    """Return the formats of the link's attributes and items that are quantisers, but no links."""
    held = {name: value for name, value in vars(link).items() if not name.startswith("_")}
    if isinstance(link, Sequential):
        # Functions are not counted, so that adding a dropout changes no name.
        layers = [item for item in link if isinstance(item, Link) or is_quantizer(item)]
        held |= {f"quantizer_{position}": item for position, item in enumerate(layers)}
    return {name: format_name(x) for name, x in held.items() if is_quantizer(x) and not isinstance(x, Link)}


def check_models(links: Links) -> None:
    """Raise if one of the outermost links holds a layer that its file would lack."""
    for prefix, link in links.items():
        if not any(above in links for above in _prefixes(prefix) if above != prefix):
            check_children(link)


def _prefixes(key: str) -> list[str]:
    """Return '', 'a/' and 'a/b/' for 'a/b/c'."""
    return ["", *(key[: i + 1] for i, letter in enumerate(key) if letter == "/")]


def _parent(key: str) -> str:
    """Return 'a/' for 'a/b' and for 'a/b/'."""
    return _prefixes(key.rstrip("/"))[-1]


def _owners(link: Link) -> Iterator[tuple[str, Hashable]]:
    """Yield the name of each of the link's own entries, with what is equal for all the names of one value."""
    for name, param in own_params(link):
        yield name, id(param if param.array is None else param.array)
    for name in persistent_names(link):
        value = getattr(link, name)
        yield name, id(value) if cuda.is_array(value) else (id(link), name)


def _same(a: Array | float | None, b: Array | float | None) -> bool:
    a, b = (np.asarray(cuda.to_cpu(x) if cuda.on_gpu(x) else x) for x in (a, b))
    return np.array_equal(a, b, equal_nan=a.dtype.kind == b.dtype.kind == "f")


class Check:
    """How a file fits an object. Making one changes nothing."""

    def __init__(self, serialize: Serialize, source: Contents, prefix: str, strict: bool) -> None:
        self.serialize = serialize
        self.source = source
        self.strict = strict
        self.checker = Checker(source, prefix)
        self.error: ValueError | None = None
        try:
            serialize(self.checker)
        except ValueError as error:
            self.error = error
        self.links = self.checker.links
        self.quantizers = {prefix: link for prefix, link in self.links.items() if is_quantizer(link)}
        saved_formats = self._saved_formats()
        self.other_formats = self._differences(saved_formats) if saved_formats else {}
        absent: set[str] = set()
        if not any(map(self._is_slot, saved_formats)):  # float weights load into any precision
            self.other_formats = {k: why for k, why in self.other_formats.items() if not self._is_slot(k)}
            absent = self._absent_slots()
        # The prefixes of the quantisers whose entries are passed over.
        self.left_out = absent | {joined("", key) for key in self.other_formats}

    def places(self) -> dict[str, int]:
        """Return which link takes the entries under each prefix."""
        return {prefix: id(link) for prefix, link in self.links.items() if any(_owners(link))}

    def _saved_formats(self) -> dict[str, str]:
        """Return the formats that the file gives to the object's links."""
        return {
            key: text
            for key, text in self.source.formats.items()
            if joined("", key) in self.links or _parent(key) in self.links
        }

    def _differences(self, saved: dict[str, str]) -> dict[str, str]:
        own = formats_of(self.links)
        return {
            key: f"saved as {saved.get(key, 'floats')}, here {own.get(key, 'floats')}"
            for key in sorted(own.keys() | saved.keys())
            if own.get(key) != saved.get(key)
        }

    def _is_slot(self, key: str) -> bool:
        """Return whether the path is that of a quantiser in a layer's precision."""
        layer = _parent(key)
        return isinstance(self.links.get(layer), QuantizedLink) and key[len(layer) :].rstrip("/") in _SLOTS

    def _absent_slots(self) -> set[str]:
        """Return all the layers' quantisers if the file has none, as one of float weights has not."""
        stored = {prefix for key in self.source.entries for prefix in _prefixes(key)}
        slots = set(filter(self._is_slot, self.quantizers))
        return slots if stored.isdisjoint(slots) else set()

    def _is_passed_over(self, key: str) -> bool:
        return self.source.ignored(key) or not self.left_out.isdisjoint(_prefixes(key))

    def _broken_ties(self) -> list[str]:
        source = self.source
        broken = []
        firsts: dict[Hashable, str] = {}
        for prefix, link in self.links.items():
            for name, owner in _owners(link):
                key = prefix + name
                if key in source.entries and not self._is_passed_over(key):
                    first = firsts.setdefault(owner, key)
                    if first != key and not _same(source.entries[first], source.entries[key]):
                        broken.append(f"{source.shown(first)} and {source.shown(key)}")
        return broken

    def faults(self, strict: bool) -> str:
        """Return a line for each way in which the file does not fit."""
        if self.error is not None:
            return f"\n  {self.error}"
        source = self.source
        checker = self.checker

        def shown(keys: Iterable[str]) -> list[str]:
            return [source.shown(key) for key in keys if not self._is_passed_over(key)]

        misshapen = [(key, why) for key, why in checker.misshapen if not self._is_passed_over(key)]
        faults = {"misshapen": [f"{source.shown(key)} ({why})" for key, why in misshapen]}
        if strict:
            own = [key for key in source.entries if key.startswith(checker.prefix)]
            faults["missing"] = shown(checker.missing)
            faults["unexpected"] = shown(key for key in own if key not in checker.seen)
        faults["tied here, but different in the file"] = self._broken_ties()
        lines = "".join(f"\n  {kind}: {', '.join(names)}" for kind, names in faults.items() if names)
        return lines + self._precision_faults() if strict else lines

    def _precision_faults(self) -> str:
        ignored = self.source.ignored
        keys = [k for k in self.other_formats if not any(map(ignored, (k, f"{k}/", _parent(k) + "W")))]
        if not keys:
            return ""
        more = f", and {len(keys) - 1} more" if len(keys) > 1 else ""
        rule = 'lambda name: "quantizer" in name'
        if paths := [repr(key) for key in keys if "quantizer" not in key]:
            rule = f"[{', '.join(paths)}, {rule}]"
        return (
            f"\n  of another precision: {keys[0] or 'the quantiser'} ({self.other_formats[keys[0]]}){more}. "
            "Give the model the precision that it was saved with. Or load the weights without the "
            f"quantisers, with ignore_names={rule}, or with strict=False, and then calibrate or fine-tune"
        )

    def load(self, refusal: str) -> None:
        """Load all of the file, or raise a ValueError that starts with `refusal`."""
        check_models(self.links)
        if faults := self.faults(self.strict):
            raise ValueError(refusal + faults)
        stale = self._stale_quantizers()
        random_state = random.get_state()
        before = Keeper()
        self.serialize(before)
        loader = Loader(dataclasses.replace(self.source, ignored=self._is_passed_over), self.checker.prefix)
        try:
            with np.errstate(over="raise"):  # a number too large for the dtype that it is loaded into
                self.serialize(loader)
        except BaseException as error:  # a user's own `serialize` may fail in any way
            self.serialize(Restorer(Contents(before.entries)))
            random.set_state(random_state)
            if not isinstance(error, Exception):
                raise
            last = self.source.shown(loader.last[0])
            raise ValueError(f"{refusal}\n  unusable, at or before {last}: {error}") from error
        for quantizer in stale:
            restart(quantizer)

    def _stale_quantizers(self) -> list[Link]:
        """Return the quantisers that take nothing from the file, but were started for the present weights."""
        loaded = (
            key for key in self.checker.seen & self.source.entries.keys() if not self._is_passed_over(key)
        )
        filled = {prefix for key in loaded for prefix in _prefixes(key)}
        # A quantiser with several paths is loaded through any of them.
        fresh = {quantizer for prefix, quantizer in self.quantizers.items() if prefix in filled}
        started = {
            prefix: quantizer
            for prefix, quantizer in self.quantizers.items()
            if quantizer not in fresh and getattr(quantizer, "initialized", False)
        }
        changed: set[str] = set()
        for prefix, link in self.links.items() if started else ():
            weights = [] if prefix in self.quantizers else own_params(link)
            if any(self._would_change(prefix + name, param.array) for name, param in weights):
                changed.update(_prefixes(prefix))
        return [quantizer for prefix, quantizer in started.items() if _parent(prefix) in changed]

    def _would_change(self, key: str, array: cuda.Array) -> bool:
        stored = self.source.entries.get(key)
        if stored is None or self._is_passed_over(key):
            return False
        with np.errstate(over="ignore"):
            return array is None or not _same(stored.astype(array.dtype), array)
