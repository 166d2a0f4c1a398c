"""The instructions, flash and RAM that a model's C takes on a Cortex-M, under QEMU.

With `-icount`, each instruction takes the same emulated time, so the board's timer counts them.
"""

import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np

from minilow.interchange.c.source import c_type, declaration

# The compiler's flags, and the board. An M3 runs an M0+'s code as it is.
CORES = {
    "M4": (["-mcpu=cortex-m4", "-mfloat-abi=hard", "-mfpu=fpv4-sp-d16"], "mps2-an386"),
    "M3": (["-mcpu=cortex-m3"], "mps2-an385"),
    "M0+": (["-mcpu=cortex-m0plus"], "mps2-an385"),
}
NANOSECONDS_A_TICK, ICOUNT_SHIFT = 40, 6
MAIN = """#include <stdio.h>
#include "net.h"

{inputs}
static {type} output[NET_OUTPUT_SIZE];
#define TIMER ((volatile uint32_t *)0x40000000) /* control, value and reload; it counts down */
#define PAINTED 4096

int main(void) {{
    for (int sample = 0; sample < {count}; sample++) {{
        volatile uint32_t *stack;
        __asm volatile("mov %0, sp" : "=r"(stack));
        for (int i = 1; i <= PAINTED; i++) stack[-i] = 0xabad1dea;
        TIMER[2] = TIMER[1] = ~0u;
        TIMER[0] = 1;
        net_run(inputs + sample * NET_INPUT_SIZE, output);
        const uint32_t ticks = ~TIMER[1];
        int depth = PAINTED;
        while (depth && stack[-depth] == 0xabad1dea) depth--;
        printf("%lu %d ", (unsigned long)ticks, 4 * depth);
        for (unsigned i = 0; i < sizeof output; i++) printf("%02x", ((uint8_t *)output)[i]);
        puts("");
    }}
}}

void _start(void);
static void reset(void) {{
    *(volatile uint32_t *)0xE000ED88 |= 15u << 20; /* switches on any floating-point unit */
    _start();
}}
__attribute__((section(".vectors"), used))
void (*const vectors[])(void) = {{(void (*)(void))0x20400000, reset}};
"""


class Usage(NamedTuple):
    """Bytes count what the linker adds for the model, and RAM the stack too, but not the input and output."""

    instructions: int
    flash: int
    ram: int
    outputs: np.ndarray


def run(*command, cwd=None):
    done = subprocess.run(command, capture_output=True, text=True, cwd=cwd, timeout=600)
    if done.returncode:
        raise RuntimeError(f"{command[0]} failed:\n{done.stdout}{done.stderr}")
    return done.stdout


def compiler(core):
    return ["arm-none-eabi-gcc", "-mthumb", *CORES[core][0], "-O2", "-ffunction-sections", "-fdata-sections"]


def measure(folder, core, x, dtype, more=()):
    """Run net.c of a folder on the samples x. `more` has further flags and files for the compiler."""
    flags = [*compiler(core), f"-I{folder}", "--specs=nano.specs", "--specs=rdimon.specs"]
    flags.append("-Wl,--gc-sections,--undefined=vectors,--section-start=.vectors=0")
    with tempfile.TemporaryDirectory() as scratch:
        main = MAIN.format(inputs=declaration("inputs", x), type=c_type(dtype), count=len(x))
        Path(scratch, "main.c").write_text(main)
        Path(scratch, "empty.c").write_text("void net_run(const void *input, void *output) {}")

        def sizes(*sources):
            run(*flags, "main.c", *sources, "-lm", cwd=scratch)
            return np.array(run("arm-none-eabi-size", "a.out", cwd=scratch).splitlines()[1].split()[:3], int)

        empty = sizes("empty.c")
        text, data, bss = sizes(Path(folder, "net.c").resolve(), *more) - empty
        quiet = "-display", "none", "-serial", "none", "-monitor", "none", "-nic", "none"
        options = "-M", CORES[core][1], "-semihosting", "-icount", f"shift={ICOUNT_SHIFT}", "-kernel", "a.out"
        printed = run("qemu-system-arm", *quiet, *options, cwd=scratch)
    ticks, stacks, outputs = zip(*(line.split() for line in printed.splitlines()))
    instructions = np.array(ticks, int).mean() * NANOSECONDS_A_TICK / 2**ICOUNT_SHIFT
    y = np.frombuffer(bytes.fromhex("".join(outputs)), dtype).reshape(len(x), -1)
    return Usage(round(instructions), int(text + data), int(data + bss) + max(map(int, stacks)), y)
