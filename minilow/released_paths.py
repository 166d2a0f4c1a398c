"""Keeps the module paths of release 0.1.0 that began with an underscore importable."""

import importlib.util
import sys
from types import ModuleType
from typing import Any

# The modules that changed by more than the loss of their underscore.
_RENAMED = {
    "minilow.functions._product": "quantized_product",
    "minilow.functions._steps": "time_steps",
    "minilow.inference._builtins": "records",
    "minilow.inference._formats": "records.constants",
    "minilow.inference._packed": "records.packed",
    "minilow.inference._recurrent": "records.recurrent",
    "minilow.inference._check": "checking",
    "minilow.inference._file": "files",
    "minilow.inference._fold": "folding",
    "minilow.inference._lower": "lowering",
    "minilow.inference._onnx": "onnx_export",
    "minilow.inference._trace": "tracing",
    "minilow.optimizers._state": "update_rule",
    "minilow.training.extensions._snapshot": "snapshots",
}


class ReleasedPaths:
    """An import hook that answers such a path with the module as it is called now."""

    def find_spec(self: Any, path: str, *ignored: Any) -> Any:
        package, _, name = path.rpartition(".")
        if not package.startswith("minilow.") or not name.startswith("_"):
            return None
        current = f"{package}.{_RENAMED.get(path, name[1:])}"
        return importlib.util.find_spec(current) and importlib.util.spec_from_loader(
            path, self, origin=current
        )

    def create_module(self, spec: Any) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = importlib.import_module(getattr(module.__spec__, "origin", ""))


sys.meta_path.append(ReleasedPaths())
