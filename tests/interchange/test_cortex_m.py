"""Exported C on emulated Cortex-M cores, with and without their DSP instructions."""

import numpy as np
import pytest

from benchmarks import cortex_m, firmware
from minilow import inference
from tests.inference.models import on_purpose, trained
from tests.interchange.test_c_export import WHOLE, pixels, random_integers, random_quantizers, stated
from tests.support.exported_c import STRICT, tool

pytestmark = [on_purpose, pytest.mark.native]


def check(frozen, x, folder, core, *flags):
    tool("qemu-system-arm", "--version")
    inference.export_c(frozen, x, folder, "net")
    tool(*cortex_m.compiler(core), *STRICT, *flags, "-c", "net.c", cwd=folder)
    expected = frozen(x).reshape(len(x), -1)
    usage = cortex_m.measure(folder, core, x, expected.dtype, flags)
    np.testing.assert_array_equal(usage.outputs, expected)
    return usage


@pytest.mark.parametrize("core", ["M4", "M0+"])
@pytest.mark.parametrize("name", WHOLE)
def test_every_kind_of_layer(name, core, tmp_path):
    x = pixels(16, 3, 11, 9)
    check(inference.freeze(trained(WHOLE[name](), x), x[:2]), x, tmp_path, core)


@pytest.mark.parametrize("seed", range(12))
def test_ragged_shapes_at_any_optimisation(seed, tmp_path):
    core, level = ["M4", "M4", "M3"][seed % 3], ["-O0", "-Os", "-O2", "-O3"][seed % 4]
    make = random_integers if seed < 6 else random_quantizers
    check(*make(seed), tmp_path, core, level)


@pytest.mark.parametrize(("core", "has_dsp"), [("M4", True), ("M3", False)])
def test_dsp_instructions_are_used_where_they_exist(core, has_dsp, tmp_path):
    frozen, x = random_integers(0)
    inference.export_c(frozen, x, tmp_path)
    assert ("smladx" in tool(*cortex_m.compiler(core), "-S", "-o", "-", "model.c", cwd=tmp_path)) == has_dsp


def test_the_header_states_the_sizes_of_the_examples_network(tmp_path):
    frozen, x = firmware.binary_cnn(steps=1)
    usage = check(frozen, x, tmp_path, "M4")
    inference.export_c(frozen, x, tmp_path)
    assert 0 <= usage.ram - stated(tmp_path, "RAM_BYTES") < 256
    assert 0 < usage.flash - stated(tmp_path, "FLASH_BYTES") < 8000
