"""What is being timed: the kind of CPU, the kernel family and the versions."""

import functools
import platform
import subprocess
from importlib.metadata import version
from pathlib import Path

import minilow
from minilow import kernels

PEERS = ("numpy", "torch", "brevitas", "numkong", "onnxruntime", "openvino")
# A virtual machine calls all of these "AMD EPYC". The rows are (family, first model, last model, core).
AMD_CORES = (
    (23, 0x30, 0xAF, "Zen 2"),
    (25, 0x00, 0x0F, "Zen 3"),
    (25, 0x10, 0x1F, "Zen 4"),
    (25, 0x20, 0x5F, "Zen 3"),
    (25, 0x60, 0xAF, "Zen 4"),
    (26, 0x00, 0x4F, "Zen 5"),
    (26, 0x60, 0x7F, "Zen 5"),
)


@functools.cache
def cpuinfo():
    """Return the fields of /proc/cpuinfo, or none where there is no such file."""
    path = Path("/proc/cpuinfo")
    fields = (line.partition(":") for line in path.read_text().splitlines()) if path.exists() else ()
    return {name.strip(): value.strip() for name, _, value in fields}


def has(flag):
    return flag in cpuinfo().get("flags", "").split()


def cpu_name(info):
    """Return the CPU's name with its generation."""
    name = info.get("model name") or platform.processor() or platform.machine()
    if not (info.get("cpu family", "").isdecimal() and info.get("model", "").isdecimal()):
        return name
    family, model = int(info["cpu family"]), int(info["model"])
    cores = AMD_CORES if info.get("vendor_id") == "AuthenticAMD" else ()
    known = (core for each, first, last, core in cores if each == family and first <= model <= last)
    return f"{name} ({next(known, f'family {family}, model {model}')})"


def is_forced():
    """Return whether MINILOW_ISA has chosen other kernels than the CPU's best."""
    return kernels.info()["isa"] != kernels.info()["available"][0]


def kind():
    """Return the heading of this machine's figures."""
    forced = " by `MINILOW_ISA`, with unrestricted peers" * is_forced()
    return f"{cpu_name(cpuinfo())}, `{kernels.info()['isa']}` kernels{forced}"


def stamp(cores):
    """Return a line that says which code was timed."""
    try:
        command = ["git", "-C", Path(__file__).parent, "rev-parse", "--short", "HEAD"]
        code = "at commit " + subprocess.check_output(command, text=True, stderr=subprocess.DEVNULL).strip()
    except (OSError, subprocess.CalledProcessError):
        code = minilow.__version__
    peers = ", ".join(f"{name} {version(name)}" for name in PEERS)
    return f"minilow {code}, on {cores} cores; Python {platform.python_version()}, {peers}."
