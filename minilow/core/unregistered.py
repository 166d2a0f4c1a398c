"""The search for links and parameters that a model uses but does not own."""

import gc
import weakref
from collections.abc import Iterator
from typing import Any

from minilow.core.containers import Sequential
from minilow.core.link import Link
from minilow.core.variable import Parameter
from minilow.utils.references import held_by

live_optimizers: weakref.WeakSet[Any] = weakref.WeakSet()  # each has a `target`


def check_children(model: Link, through_functions: bool = True) -> None:
    """Raise if `model` holds a parameter that is not among its own, and so would not be trained or saved.

    One whose updates are disabled is exempt, and so is one whose own optimiser still exists.
    """
    own = {*model.links(), *model.params()}
    strays = []
    for path, link in model.namedlinks():
        for place, holder, member, is_layer in _holdings(link, through_functions):
            if member in own or (isinstance(member, Link) and link in member.links()):
                continue  # a link above this one, as a lambda's `self` may be
            params = _left_out(member, holder, is_layer) - own
            if params:
                fault = f"{type(link).__name__} {path} holds a {type(member).__name__} only in {place}"
                strays.append((fault, link, holder, params))
    if strays:
        gc.collect()  # a dropped optimiser may linger in a cycle
    for fault, link, holder, params in strays:
        if not params <= _trained_elsewhere(link, holder):
            raise ValueError(
                f"{fault}, so it would be neither trained nor saved. Make it a child: an attribute, or an "
                "item of a ChainList or Sequential. If it is to stay as it is, disable its updates. In a "
                "copy of a model, a lambda still uses the original's links: use a method instead"
            )


def _holdings(link: Link, through_functions: bool) -> Iterator[tuple[str, object, Link | Parameter, bool]]:
    """Yield a place in the link, its value, a link or parameter in that, and whether it is surely a layer.

    A function or object may refer to a link for other reasons, so outside a Sequential only a gradient tells.
    """
    kinds: tuple[type[Link | Parameter], ...] = Link, Parameter
    for name, value in vars(link).items():
        for member in held_by(value, kinds, through_functions=False):
            yield f"its plain {type(value).__name__} {name!r}", value, member, True
    if not through_functions:
        return
    for position, layer in enumerate(link) if isinstance(link, Sequential) else ():
        for member in held_by(layer, kinds, through_functions=True):
            is_layer = any(member is x for x in held_by(layer, kinds, through_functions=True, surely=True))
            yield f"the function at index {position}", layer, member, is_layer
    for name, value in [*vars(link).items(), ("forward", link.forward)]:
        if name != "_items" or not isinstance(link, Sequential):
            for member in held_by(value, kinds, through_functions=True):
                yield f"a function or object in its {name!r}", value, member, False


def _left_out(member: Link | Parameter, holder: object, is_layer: bool) -> set[Parameter]:
    """Return the parameters of `member` that seem to need training."""
    params = list(member.params()) if isinstance(member, Link) else [member]
    if isinstance(member, Link) and _has(member, holder):
        # This is the `self` of a copied lambda, whose own training leaves gradients too.
        params = [param for param in params if param.update_rule is None or param.update_rule.t == 0]
        is_layer = False
    return {param for param in params if param.update_enabled and (is_layer or param.grad is not None)}


def _trained_elsewhere(link: Link, holder: object) -> set[Parameter]:
    """Return what optimisers train, but not in the model from which `link` and its function were copied."""
    targets = [optimizer.target for optimizer in live_optimizers]
    others = [target for target in targets if link in target.links() or not _has(target, holder)]
    return {param for target in others for param in target.params()}


def _has(model: Link, function: object) -> bool:
    """Return whether `function` is an attribute or item in `model`. Copies share their functions."""
    for link in model.links():
        items = link if isinstance(link, Sequential) else ()
        if any(value is function for value in (*vars(link).values(), *items)):
            return True
    return False
