"""Exported C, compiled for the host and for a Cortex-M, against the frozen model."""

import ctypes
import re
import shutil
import subprocess

import numpy as np
import pytest

import minilow
import minilow.functions as F
import minilow.links as L
import minilow.quantizers as Q
from minilow import Precision, Sequential, inference
from minilow import models as zoo
from tests.inference import models
from tests.inference.models import Lambda, build, conv, dense, norm, normal, on_purpose, pool, trained
from tests.support.devices import missing

pytestmark = on_purpose
STRICT = "-std=c99", "-pedantic", "-Wall", "-Wextra", "-Werror"
# The first two words of a Cortex-M's memory are its stack and its first instruction.
VECTORS = """void _start(void);
__attribute__((section(".vectors"), used)) void (*const vectors[])(void) = {(void (*)(void))0x20400000,
_start};
"""


def tool(*command, cwd=None):
    if not shutil.which(command[0]):
        missing(command[0])
    done = subprocess.run(command, capture_output=True, text=True, cwd=cwd, timeout=300)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def in_c(frozen, x, folder):
    inference.export_c(frozen, x, folder)
    tool("cc", *STRICT, "-shared", "-fPIC", "model.c", "-o", "model.so", "-lm", cwd=folder)
    run, y = ctypes.CDLL(str(folder / "model.so")).model_run, np.full(frozen(x).shape, np.nan, np.float32)
    for sample, result in zip(np.ascontiguousarray(x), y):
        run(*(ctypes.c_void_p(each.ctypes.data) for each in (sample, result)))
    return y


def pixels(*shape):
    return np.random.default_rng(shape).integers(256, size=shape, dtype=np.uint8)


def scaled(x):
    return F.cast(x, np.float32) / 127.5 - 1


def chain(precision, activation=F.relu, first=None):
    return Sequential(
        *(scaled, conv(6, first or precision, pad=1), norm(), activation, pool(2)),
        *(conv(6, precision, pad=1, groups=6), norm(), activation),
        *(conv(35, precision, pad=1, stride=2), pool(2), norm(), activation),
        *(dense(9, precision), norm(), activation, dense(4, precision)),
    )


WHOLE = {
    "binary": lambda: chain(Precision.binary(), F.identity, Precision(Q.Fixed(8, 7), Q.Sign())),
    "2 bits": lambda: chain(Precision.integer(2, 2)),
    "4 bits": lambda: chain(Precision.integer(4, 4), F.leaky_relu),
    "8 bits": lambda: chain(Precision.integer()),
    "8 bits, leaky": lambda: chain(Precision.integer(), F.leaky_relu),
    "zero points": lambda: chain(
        Precision(Q.LearnedInteger(8, asymmetric=True), Q.LearnedInteger(3, "channel", asymmetric=True))
    ),
    "floor": lambda: chain(Precision(Q.Fixed(7, 4, rounding="down"), Q.Ternary())),
    "dorefa": lambda: chain(Precision(Q.DoReFaActivation(5), Q.DoReFa(2))),
}


@pytest.mark.parametrize("name", WHOLE)
def test_an_integer_network_is_exact_and_has_floats_only_at_its_end(name, tmp_path):
    x = pixels(200, 3, 11, 9)
    frozen = inference.freeze(trained(WHOLE[name](), x[:16]), x[:2])
    np.testing.assert_array_equal(in_c(frozen, x, tmp_path), frozen(x))
    steps = re.findall(r"^static void step.*?^}", (tmp_path / "model.c").read_text(), re.S | re.M)
    assert ["float" in step for step in steps] == [False] * (len(steps) - 1) + [True]


def branches(m, x):
    h = F.concat([m.a(x), F.pad(x[:, 1:, ::2, 1::2], [(0, 0), (0, 1), (1, 2), (2, 2)], "constant")])
    h = h * F.sigmoid(m.b(F.mean(h, (2, 3), keepdims=True)))
    return F.log_softmax(
        m.c(F.tanh(F.average_pooling_2d(h, 2) - F.max_pooling_2d(h, 2)).transpose(0, 2, 3, 1))
    )


def arithmetic(x):
    h = Q.Fixed(16, 8, rounding="down")(x - normal(6, 1)) * Q.Sign()(x) + Q.DoReFaActivation(3)(x)
    gate = F.broadcast_to(F.max(h, (2, 3), keepdims=True), h.shape)
    return F.maximum(1 / (1 + h**2), gate * x[:, :1])


NETWORKS = {
    "arithmetic": lambda: Sequential(arithmetic),
    "rotated": lambda: Sequential(L.Convolution2D(3, 4, 1), models.rotated),
    "ReActNet": lambda: zoo.BiRealNet(20, 5, react=True),
    "int8 ResNet": lambda: zoo.ResNet(20, 5, precision=Precision.integer()),
    "MobileNet": lambda: zoo.MobileNet(5, width=1 / 8),
    "branches": lambda: Lambda(
        branches, a=L.Convolution2D(3, 4, 3, pad=1), b=L.Convolution2D(7, 7, 1), c=L.Linear(None, 5)
    ),
}


@pytest.mark.parametrize("name", NETWORKS)
def test_networks_with_floats(name, tmp_path):
    model, x = NETWORKS[name](), normal(5, 3, 6, 8)
    model(x)
    frozen = inference.freeze(model, x)
    np.testing.assert_allclose(in_c(frozen, x, tmp_path), frozen(x), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", models.FOLDED | models.STATIC)
def test_small_models_agree_or_name_their_fault(name, tmp_path):
    model, x = build(name)
    frozen = inference.freeze(model, x)
    if name in REFUSED:
        with pytest.raises(ValueError, match=REFUSED[name]):
            inference.export_c(frozen, None, tmp_path)
        assert not list(tmp_path.iterdir())
    else:
        np.testing.assert_allclose(in_c(frozen, x, tmp_path), frozen(x), rtol=1e-4, atol=1e-4)


REFUSED = {
    "padded integers": "in /0: a pad_value",
    **dict.fromkeys(("bitnet", "samples"), "in /0: .*one fixed step"),
    "tokens": "in /0: its weights must have one scale",
    **dict.fromkeys(("wrapping", "wrapping bits"), "no accumulator"),
    **dict.fromkeys(("integer products", "wrapping products"), "no form in C"),
    "wrapping levels": "must saturate",
}


def digits_cnn():
    """That of examples/mnist_bnn.py."""
    binary, first = Precision.binary(), Precision(Q.Fixed(8, 7), Q.Sign())
    layers = scaled, conv(64, first, pad=1), norm(), conv(64, binary, pad=1), pool(2), norm()
    layers += conv(128, binary, pad=1), norm(), conv(128, binary, pad=1), pool(2), norm(), dense(10), norm()
    x = np.uint8(255 * np.stack([x for x, _ in minilow.datasets.get_mnist_sample(ndim=3)[1][:100]]))
    return inference.freeze(trained(Sequential(*layers), x[:4]), x[:1]), x


def stated(folder, what):
    return int(re.search(rf"#define NET_{what}_BYTES (\d+)", (folder / "net.h").read_text())[1])


@pytest.mark.native
def test_on_a_cortex_m(tmp_path):
    frozen, x = digits_cnn()
    inference.export_c(frozen, x, tmp_path, "net", test=True)
    (tmp_path / "vectors.c").write_text(VECTORS)
    gcc = "arm-none-eabi-gcc", "-mcpu=cortex-m3", "-mthumb", "-O2"
    tool(*gcc, *STRICT, "-c", "net.c", "net_test.c", cwd=tmp_path)
    flash, data, ram = map(int, tool("arm-none-eabi-size", "net.o", cwd=tmp_path).splitlines()[1].split()[:3])
    assert (data, ram) == (0, stated(tmp_path, "RAM")) and ram <= 48_000
    assert stated(tmp_path, "FLASH") <= flash <= min(96_000, stated(tmp_path, "FLASH") + 8000)
    link = "--specs=rdimon.specs", "-Wl,--section-start=.vectors=0", "-lm", "-o", "net.elf"
    tool(*gcc, "net.o", "net_test.o", "vectors.c", *link, cwd=tmp_path)
    board = "-M", "mps2-an385", "-display", "none", "-serial", "none", "-monitor", "none", "-semihosting"
    assert "100 of 100" in tool("qemu-system-arm", *board, "-kernel", "net.elf", cwd=tmp_path)


@pytest.mark.native
@pytest.mark.parametrize("name", WHOLE | NETWORKS)
def test_under_clang_and_its_sanitizers(name, tmp_path):
    x = pixels(8, 3, 11, 9) if name in WHOLE else normal(8, 3, 6, 8)
    (model := (WHOLE | NETWORKS)[name]())(x)
    inference.export_c(model, x, tmp_path, test=True)
    checks = "-fsanitize=address,undefined", "-fno-sanitize-recover=all"
    tool("clang", *STRICT, *checks, "model.c", "model_test.c", "-lm", cwd=tmp_path)
    assert "8 of 8" in tool(str(tmp_path / "a.out"))


def test_the_test_program_notices_a_changed_weight(tmp_path):
    inference.export_c(
        L.Linear(3, 2, initialW=np.float32([[1, 2, 3], [4, 5, 6.5]])), normal(4, 3), tmp_path, test=True
    )
    for verdict, status in ("4 of 4", 0), ("0 of 4", 1):
        tool("cc", *STRICT, "model.c", "model_test.c", "-lm", cwd=tmp_path)
        done = subprocess.run(tmp_path / "a.out", capture_output=True, text=True)
        assert verdict in done.stdout and done.returncode == status
        (tmp_path / "model.c").write_text((tmp_path / "model.c").read_text().replace("6.5f", "7.5f"))


@pytest.mark.native
def test_verilog_reads_the_memories_back(tmp_path):
    """It works a binary layer out again from the files."""
    x = normal(1, 20)
    inference.export_c(trained(models.mlp(norm()), normal(8, 20)), x, tmp_path, readmemh=True)
    (tmp_path / "check.v").write_text("""module check;
        reg x [0:39], w [0:33*40-1], flip [0:32], y [0:32];
        reg signed [31:0] threshold [0:32], sums [0:32];
        integer c, i, sum, right = 0;
        initial begin
            $readmemh("2_input.mem", x); $readmemh("2_weight.mem", w); $readmemh("2_flip.mem", flip);
            $readmemh("2_threshold.mem", threshold); $readmemh("2_sums.mem", sums); $readmemh("2_output.mem",
            y); for (c = 0; c < 33; c = c + 1) begin
                sum = 0;
                for (i = 0; i < 40; i = i + 1) sum = sum + (x[i] === w[c * 40 + i] ? 1 : -1);
                if (sum === sums[c] && ((sum >= threshold[c]) ^ flip[c]) === y[c]) right = right + 1;
            end
            $display("%0d right", right);
        end
    endmodule""")
    tool("iverilog", "check.v", "-o", "check", cwd=tmp_path)
    assert tool("vvp", "../check", cwd=tmp_path / "model_mem").strip() == "33 right"


def test_names_stay_text(tmp_path):
    name = "a*/ #error ??/\nü\\"
    model = Lambda(lambda m, x: getattr(m, name)(x), **{name: L.BinaryLinear(3, 2)})
    frozen, x = inference.freeze(model, x := normal(2, 3)), x
    np.testing.assert_array_equal(in_c(frozen, x, tmp_path), frozen(x))
    frozen._graph.nodes[-1].layer = "../../up"
    inference.export_c(frozen, x, tmp_path / "deep", readmemh=True)
    assert (tmp_path / "deep/model_mem/up_weight.mem").exists()


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (L.Linear(3, 2), {"name": "my model"}, "name must be a C identifier"),
        (Sequential(L.Linear(3, 2), F.sin), {}, "Sin after /0: it has no form in C"),
        (Sequential(L.Linear(3, 2, precision=Precision.bitnet())), {}, "Linear in /0: .*one fixed step"),
        (Sequential(lambda x: (x + 1, -x)), {}, "one input and one output, got 1 and 2"),
    ],
)
def test_a_refusal_writes_nothing(model, options, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        inference.export_c(model, normal(2, 3), tmp_path / "out", **options)
    assert not list(tmp_path.iterdir())


def test_the_example_fixes_a_dynamic_axis(tmp_path):
    frozen = inference.freeze(L.BinaryConvolution2D(2, 3, 3), normal(1, 2, 5, 5), dynamic=(2, 3))
    np.testing.assert_array_equal(in_c(frozen, x := normal(2, 2, 7, 4), tmp_path), frozen(x))


def test_a_failed_export_leaves_the_earlier_one_whole(tmp_path):
    resource = pytest.importorskip("resource")
    inference.export_c(L.Linear(4, 2), normal(1, 4), tmp_path, test=True)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (4096, limits[1]))  # room for the header alone
    try:
        with pytest.raises(OSError, match="model.c: the file would pass the size limit"):
            inference.export_c(L.Linear(100, 20), normal(1, 100), tmp_path, test=True, readmemh=True)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


@pytest.mark.native
@pytest.mark.parametrize(
    "compiler",
    [
        ("arm-none-eabi-gcc", "-mcpu=cortex-m4", "-mfloat-abi=hard"),
        ("clang", "--target=aarch64-none-elf", "-ffreestanding"),
    ],
    ids=["gcc", "clang"],
)
def test_a_compilers_defaults_fuse_no_multiply_add(compiler, tmp_path):
    inference.export_c(L.Linear(20, 3), normal(1, 20), tmp_path)
    (tmp_path / "math.h").touch()  # this model needs nothing of it, and the target may have no C library
    assembly = tool(*compiler, "-O2", "-I.", "-S", "-o", "-", "model.c", cwd=tmp_path)
    assert not re.search(r"\b(vfma|fmadd|fmla)\b", assembly)
    assert re.search(r"\b(vmla|vmul|fmul)\b", assembly)
