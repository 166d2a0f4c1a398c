"""The C kernels, of which an exported file gets those that it uses.

Blank lines part their files into pieces. A piece defines some names, and uses only those of earlier pieces.
"""

import functools
import importlib.resources
import re

_FILES = "compilers.c", "products.c", "rounding.c"
_DEFINED = re.compile(r"^(?:#define |\} |(?:KERNEL|SHARED|static) \w+ )(\w+)", re.MULTILINE)


def names_in(text: str) -> set[str]:
    """Return the words of some C, apart from its comments."""
    return set(re.findall(r"\w+", re.sub(r"/\*.*?\*/", "", text, flags=re.DOTALL)))


@functools.cache
def _pieces() -> list[tuple[str, set[str]]]:
    """Return each piece, and what it defines. A file's heading goes with all that the file defines."""
    pieces = []
    for name in _FILES:
        text = (importlib.resources.files(__package__) / name).read_text("ascii")
        for piece in text.strip().split("\n\n"):
            pieces.append((piece, set(_DEFINED.findall(piece) or _DEFINED.findall(text))))
    return pieces


def pieces_for(names: set[str]) -> list[str]:
    """Return, in order, the pieces that code with these names needs."""
    needed = []
    for piece, defined in reversed(_pieces()):
        if defined & names:
            needed.append(piece)
            names = names | names_in(piece)
    return needed[::-1]
