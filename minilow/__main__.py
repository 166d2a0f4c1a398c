"""`python -m minilow` prints what this installation runs on."""

import platform

import numpy as np

import minilow
from minilow.kernels import gpu


def main() -> None:
    info = minilow.kernels.info()
    try:
        card = gpu.describe()
    except (ImportError, RuntimeError, ValueError) as error:
        card = f"none: {error}"
    print(f"minilow  {minilow.__version__}")
    print(f"Python   {platform.python_version()} on {platform.system()} {platform.machine()}")
    print(f"NumPy    {np.__version__}")
    print(f"kernels  {info['isa']} (available: {', '.join(info['available'])})")
    print(f"threads  {info['threads']}")
    print(f"GPU      {card}")


if __name__ == "__main__":
    main()
