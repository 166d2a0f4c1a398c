"""Keeps the module paths of release 0.1.0 that began with an underscore importable."""

import importlib.util
import sys
from types import ModuleType
from typing import Any

# The modules that changed by more than the loss of their underscore.
_MOVED = {
    "functions._elementwise": "operators",
    "functions._product": "functions.quantized_product",
    "functions._steps": "functions.time_steps",
    "inference._builtins": "inference.records",
    "inference._check": "inference.checking",
    "inference._file": "inference.files",
    "inference._fold": "inference.folding",
    "inference._formats": "inference.records.constants",
    "inference._lower": "inference.lowering",
    "inference._onnx": "inference.onnx_export",
    "inference._packed": "inference.records.packed",
    "inference._recurrent": "inference.records.recurrent",
    "inference._trace": "inference.tracing",
    "optimizers._state": "optimizers.update_rule",
    "training.extensions._snapshot": "training.extensions.snapshots",
}


class ReleasedPaths:
    """An import hook that answers such a path with the module as it is called now."""

    def find_spec(self: Any, path: str, *ignored: Any) -> Any:
        top, _, old = path.partition(".")
        if top != "minilow" or "._" not in old:
            return None
        now = f"minilow.{_MOVED.get(old, old.replace('._', '.'))}"
        return importlib.util.find_spec(now) and importlib.util.spec_from_loader(path, self, origin=now)

    def create_module(self, spec: Any) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = importlib.import_module(getattr(module.__spec__, "origin", ""))


sys.meta_path.append(ReleasedPaths())
