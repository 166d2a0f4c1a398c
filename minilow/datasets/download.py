"""Fetching one checked file from a list of mirrors."""

import http.client
import sys
import urllib.request
from collections.abc import Callable, Sequence
from pathlib import Path

from minilow.utils.files import atomic_write

TIMEOUT = 30.0  # seconds of silence after which a mirror is given up
MAX_BYTES = 256 << 20  # more than any of the files; CIFAR-10 has 170 MB


def download(mirrors: Sequence[str], path: Path, is_genuine: Callable[[bytes], bool]) -> None:
    """Save the file `path.name` from the first mirror whose copy has the right checksum."""
    path.parent.mkdir(parents=True, exist_ok=True)
    failures = []
    for mirror in mirrors:
        url = mirror + path.name
        try:
            content = _fetch(url, path.name)
            if not is_genuine(content):
                raise ValueError("the reply has the wrong SHA-256 checksum")
        except (OSError, ValueError, http.client.HTTPException) as error:
            failures.append(f"\n  {url}: {error}")
        else:
            with atomic_write(path) as file:
                file.write(content)
            return
    raise OSError(f"could not download {path.name}; put a copy in {path.parent}. Tried:{''.join(failures)}")


def _fetch(url: str, label: str) -> bytes:
    from tqdm import tqdm

    content = bytearray()
    with (
        urllib.request.urlopen(url, timeout=TIMEOUT) as response,
        tqdm(desc=label, total=response.length, unit="B", unit_scale=True, disable=None) as bar,
    ):
        if bar.disable:  # the bar is for a terminal; a log gets one line
            print(f"downloading {url}", file=sys.stderr)
        while chunk := response.read(1 << 16):
            content += chunk
            bar.update(len(chunk))
            if len(content) > MAX_BYTES:
                raise ValueError(f"the reply is longer than {MAX_BYTES} bytes")
    return bytes(content)
