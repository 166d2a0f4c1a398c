"""Exported C, compiled for the host, against the frozen model."""

import re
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
from tests.interchange import test_import_model, test_tflite
from tests.interchange.test_onnx_import import File
from tests.support.exported_c import STRICT, in_c, tool
from tests.support.random_graphs import RandomGraph

pytestmark = on_purpose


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
    steps = re.findall(r"^APART void step.*?^}", (tmp_path / "model.c").read_text(), re.S | re.M)
    assert ["float" in step for step in steps] == [False] * (len(steps) - 1) + [True]
    assert name == "floor" or "math.h" not in (tmp_path / "model.c").read_text()


def random_integers(seed):
    """Return a frozen network that was quantised with `integer_only`, and samples."""
    model = RandomGraph(seed, rounds=False)
    bits = np.random.default_rng(seed).choice([2, 3, 4, 8, 8], 2).tolist()
    small = minilow.quantize(model, [model.x[:8]], *bits, integer_only=True)
    return inference.freeze(small, model.x[:2]), model.x


def random_quantizers(seed):
    """Return a frozen network with quantisers of all kinds and floats between them, and samples."""
    model = RandomGraph(seed)
    return inference.freeze(model, model.x[:2]), model.x


def stored_as_floats(folder):
    return re.findall(r"to (\w+): .* as floats", (folder / "model.c").read_text())


@pytest.mark.parametrize("seed", range(20))
def test_random_integer_networks_are_exact_and_store_no_floats(seed, tmp_path):
    frozen, x = random_integers(seed)
    np.testing.assert_array_equal(in_c(frozen, x, tmp_path), frozen(x), strict=True)
    assert set(stored_as_floats(tmp_path)) <= {"output"}
    assert "math.h" not in (tmp_path / "model.c").read_text()


@pytest.mark.parametrize("seed", range(30))
def test_random_networks_with_any_quantisers_are_exact(seed, tmp_path):
    frozen, x = random_quantizers(seed)
    np.testing.assert_array_equal(in_c(frozen, x, tmp_path, "-O2"), frozen(x), strict=True)


MIXED = [
    Precision.binary(),
    Precision.xnor(),
    Precision(None, Q.Sign()),
    Precision(Q.Sign(), Q.Ternary()),
    Precision(Q.Fixed(4, 2), Q.Sign()),
    Precision.integer(4, 8),
]


@pytest.mark.parametrize("seed", range(18))
def test_random_networks_with_float_shortcuts(seed, tmp_path):
    model = RandomGraph(seed, rounds=False)
    minilow.set_precision(model, MIXED[seed % len(MIXED)], exclude=["/0"] * (seed % 4 == 0))
    model(x := model.x)
    frozen = inference.freeze(model, x[:2])
    np.testing.assert_allclose(in_c(frozen, x, tmp_path), frozen(x), rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("level", ["-O1", "-O2", "-O3"])
def test_an_optimiser_keeps_every_loop(level, tmp_path):
    """GCC 12 takes the last loop for one that stores nothing."""

    def centred(x):
        h = Q.Fixed(8, 7)(F.transpose(Q.Fixed(8, 7)(scaled(x)), (0, 3, 1, 2)))
        return F.transpose(h - F.broadcast_to(h[:, :1], h.shape), (0, 2, 3, 1))

    frozen = inference.freeze(Sequential(centred), x := pixels(4, 2, 12, 8))
    np.testing.assert_array_equal(in_c(frozen, x, tmp_path, level), frozen(x))


def channels_last(x):
    return F.transpose(x, (0, 2, 3, 1))


@pytest.mark.parametrize("quantizer", [Q.DoReFaActivation(1), Q.Sign(), Q.Fixed(4, 2)], ids=repr)
def test_a_quantiser_may_follow_the_last_transpose(quantizer, tmp_path):
    model = Sequential(scaled, conv(4, Precision.integer()), channels_last, lambda h: quantizer(h))
    x = pixels(8, 3, 7, 6)
    frozen = inference.freeze(trained(model, x), x)
    np.testing.assert_array_equal(in_c(frozen, x, tmp_path), frozen(x))


BETWEEN_LAYERS = {
    "sigmoid": F.sigmoid,
    "pooled SiLU": lambda h: F.max_pooling_2d(F.silu(h), 2),
    "tanh of a pooling": lambda h: F.tanh(F.max_pooling_2d(h, 2)),
    "pooled magnitude": lambda h: F.max_pooling_2d(F.absolute(h), 2),
    "softmax": F.softmax,
    "maximum of a slice": lambda h: F.max(h[:, 1:], (2, 3)),
    "squeeze and excite": lambda h: h * F.sigmoid(3 * F.mean(h, (2, 3), keepdims=True)),
}


@pytest.mark.parametrize("name", BETWEEN_LAYERS)
def test_integer_only_needs_neither_stored_floats_nor_math_h(name, tmp_path):
    model = Sequential(scaled, L.Convolution2D(3, 4, 3), BETWEEN_LAYERS[name], L.Linear(None, 3))
    model(x := pixels(32, 3, 8, 8))
    frozen = inference.freeze(minilow.quantize(model, [x], integer_only=True), x)
    np.testing.assert_array_equal(in_c(frozen, x, tmp_path), frozen(x))
    assert stored_as_floats(tmp_path) == ["output"]
    assert "math.h" not in (tmp_path / "model.c").read_text()


@pytest.mark.parametrize("form", ["QDQ", "QOperator", "dynamic", None])
def test_an_onnx_file_is_exact(form, tmp_path):
    path = test_import_model.resnet(File(tmp_path / "model.onnx"))
    model = minilow.import_model(test_import_model.quantized(path, form) if form else path)
    x = normal(100, 3, 8, 8)
    if form in ("dynamic", None):
        model = minilow.quantize(model, [x], integer_only=True)
    frozen = model.freeze()
    np.testing.assert_array_equal(in_c(frozen, x, tmp_path), frozen(x))
    assert stored_as_floats(tmp_path) == ["output"]


def stated(folder, what):
    return int(re.search(rf"#define MODEL_{what} \(?(-?\d+)", (folder / "model.h").read_text())[1])


def test_depthwise_layers_additions_and_narrowing_layers_work_in_place(tmp_path):
    def forward(m, x):
        h = F.relu(m.first(x))
        h = F.relu(m.depthwise(h))
        return m.last(F.max_pooling_2d(F.relu(h + m.mixing(h)), 2))

    layers = {"first": L.Convolution2D(1, 16, 3, pad=1), "mixing": L.Convolution2D(16, 16, 1)}
    layers |= {"depthwise": L.Convolution2D(16, 16, 3, pad=1, groups=16), "last": L.Linear(None, 3)}
    (model := Lambda(forward, **layers))(x := normal(8, 1, 32, 32))
    frozen = inference.freeze(minilow.quantize(model, [x], integer_only=True), x)
    np.testing.assert_array_equal(in_c(frozen, x, tmp_path), frozen(x))
    assert stated(tmp_path, "RAM_BYTES") < 1.15 * 16 * 32 * 32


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


@pytest.mark.native
@pytest.mark.parametrize("name", WHOLE | NETWORKS)
def test_under_clang_and_its_sanitizers(name, tmp_path):
    x = pixels(8, 3, 11, 9) if name in WHOLE else normal(8, 3, 6, 8)
    (model := (WHOLE | NETWORKS)[name]())(x)
    inference.export_c(model, x, tmp_path, test=True)
    checks = "-fsanitize=address,undefined", "-fno-sanitize-recover=all"
    tool("clang", *STRICT, *checks, "model.c", "model_test.c", "-lm", cwd=tmp_path)
    assert "8 of 8" in tool(str(tmp_path / "a.out"))


@pytest.mark.native
@pytest.mark.parametrize("seed", range(30, 42))
def test_random_networks_under_the_sanitizers(seed, tmp_path):
    frozen, x = random_quantizers(seed)
    inference.export_c(frozen, x, tmp_path, test=True)
    checks = "-fsanitize=address,undefined", "-fno-sanitize-recover=all"
    tool("clang", *STRICT, *checks, "model.c", "model_test.c", "-lm", cwd=tmp_path)
    assert "24 of 24" in tool(str(tmp_path / "a.out"))


@pytest.mark.native
@pytest.mark.parametrize("name", ["binary", "4 bits", "zero points"])
def test_it_compiles_where_an_int_has_16_bits(name, tmp_path):
    x = pixels(8, 3, 11, 9)
    inference.export_c(trained(WHOLE[name](), x), x, tmp_path)
    avr = "--target=avr", "-mmcu=atmega2560", "-ffreestanding", "-nostdlib"
    tool("clang", *avr, *STRICT, "-fsyntax-only", "model.c", cwd=tmp_path)


@pytest.mark.native
def test_two_models_serve_one_program_in_cpp(tmp_path):
    x = pixels(8, 3, 11, 9)
    classes = 'a "b"\\', "*/ ??/", "é1\n", "%s"
    scores = []
    for name, kind in ("first", "binary"), ("second", "8 bits"):
        frozen = inference.freeze(trained(WHOLE[kind](), x), x, classes=classes)
        inference.export_c(frozen, None, tmp_path, name)
        tool("cc", *STRICT, "-c", f"{name}.c", cwd=tmp_path)
        scores.append(frozen(0 * x)[0, 0])
    (tmp_path / "main.cpp").write_text("""#include <cstdio>
        #include "first.h"
        #include "second.h"
        int main() {
            static const uint8_t black[FIRST_INPUT_SIZE] = {};
            const char *const names[SECOND_CLASS_COUNT] = SECOND_CLASSES;
            float a[FIRST_OUTPUT_SIZE], b[SECOND_OUTPUT_SIZE];
            first_run(black, a);
            second_run(black, b);
            std::printf("%.9g|%.9g", a[0], b[0]);
            for (const char *name : names) std::printf("|%s", name);
        }
        """)
    tool("c++", "-std=c++11", *STRICT[1:], "main.cpp", "first.o", "second.o", cwd=tmp_path)
    printed = subprocess.run(tmp_path / "a.out", capture_output=True, encoding="utf-8").stdout.split("|")
    assert np.float32(printed[:2]).tolist() == scores and tuple(printed[2:]) == classes


def channels_first(x):
    return F.transpose(x, (0, 3, 1, 2))


def macros(model, x, folder):
    model(x)
    inference.export_c(model, x, folder)
    return dict(re.findall(r"#define MODEL_(\w+) (.*)", (folder / "model.h").read_text()))


@pytest.mark.parametrize("is_last", [False, True])
def test_the_layers_tell_where_the_channels_are(is_last, tmp_path):
    """The lengths alone would suggest the other layout."""
    if is_last:
        model, x = Sequential(channels_first, L.Convolution2D(8, 5, 1), channels_last), normal(2, 3, 6, 8)
    else:
        model, x = Sequential(L.Convolution2D(8, 5, 1)), normal(2, 8, 6, 3)
    found = macros(model, x, tmp_path)
    height_and_width = [3, 6] if is_last else [6, 3]
    for end, channels in ("INPUT", 8), ("OUTPUT", 5):
        layout = [int(found[f"{end}_{what}"]) for what in ("CHANNELS_LAST", "CHANNELS", "HEIGHT", "WIDTH")]
        assert layout == [is_last, channels, *height_and_width]


def test_a_signal_has_a_width_and_a_dense_layers_input_no_layout(tmp_path):
    found = macros(L.Convolution1D(2, 4, 3), normal(2, 2, 9), tmp_path)
    assert (found["INPUT_CHANNELS"], found["INPUT_WIDTH"], found["OUTPUT_WIDTH"]) == ("2", "9", "7")
    assert "INPUT_HEIGHT" not in found
    assert "INPUT_CHANNELS" not in macros(L.Linear(None, 3), normal(2, 5, 6, 7), tmp_path)


def test_the_scales_are_those_of_the_models_own_arithmetic(tmp_path):
    def to_bytes(h):
        return F.cast(F.clip(h * 16 + 100, 0.0, 255.0), np.uint8)

    found = macros(Sequential(scaled, L.Linear(5, 3), to_bytes), pixels(2, 5), tmp_path)
    assert np.float32(found["INPUT_SCALE"][:-1]) == np.float32(1 / 127.5)
    assert found["INPUT_ZERO_POINT"] == "(127.5f)"
    assert (found["OUTPUT_SCALE"], found["OUTPUT_ZERO_POINT"]) == ("0.0625f", "(100)")


def test_the_test_program_notices_a_nan(tmp_path):
    inference.export_c(Sequential(lambda x: 2 * x), normal(1, 2), tmp_path, test=True)
    broken = "void model_run(const float *x, float *y) { y[0] = 0.0f / 0.0f; y[1] = 2.000001f * x[1]; }"
    (tmp_path / "model.c").write_text(broken)
    tool("cc", "model.c", "model_test.c", cwd=tmp_path)
    assert "0 of 1" in subprocess.run(tmp_path / "a.out", capture_output=True, text=True).stdout


def test_the_test_program_notices_a_changed_weight(tmp_path):
    inference.export_c(
        L.Linear(3, 2, initialW=np.float32([[1, 2, 3], [4, 5, 6.5]])), normal(4, 3), tmp_path, test=True
    )
    for verdict, status in ("4 of 4", 0), ("0 of 4", 1):
        tool("cc", *STRICT, "model.c", "model_test.c", "-lm", cwd=tmp_path)
        done = subprocess.run(tmp_path / "a.out", capture_output=True, text=True)
        assert verdict in done.stdout and done.returncode == status
        assert ("sample 3 differs by up to" in done.stdout) == bool(status)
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
    inference.export_c(Sequential(lambda x: 1.1 * x + 0.3), normal(1, 20), tmp_path)
    assembly = tool(*compiler, "-O2", "-S", "-o", "-", "model.c", cwd=tmp_path)
    assert not re.search(r"\b(vfma|fmadd|fmla)\b", assembly)
    assert re.search(r"\b(vmla|vmul|fmul)\b", assembly)


@pytest.mark.parametrize("dtype", ["int8", "uint8"])
@pytest.mark.parametrize("last", [None, "SOFTMAX"])
def test_a_tflite_file_keeps_its_integers_at_both_ends(dtype, last, tmp_path):
    file = test_tflite.network()
    if last:
        file.add(last, file.graph.outputs[0], table="Softmax", beta=1.0)
    content, x = file.quantize(dtype)
    (tmp_path / "model.tflite").write_bytes(content)
    frozen = minilow.import_model(tmp_path / "model.tflite").freeze()
    x = np.random.default_rng(0).permuted(np.tile(x, (50, 1, 1, 1)))
    np.testing.assert_array_equal(in_c(frozen, x, tmp_path), frozen(x), strict=True)
    assert not stored_as_floats(tmp_path) and "math.h" not in (tmp_path / "model.c").read_text()
    layout = [stated(tmp_path, f"INPUT_{what}") for what in ("CHANNELS_LAST", "HEIGHT", "WIDTH", "CHANNELS")]
    assert layout == [1, 7, 6, 4]
    for end, number in ("INPUT", 0), ("OUTPUT", file.graph.outputs[0]):
        levels = file.graph.tensors[number].quantization
        scale = re.search(rf"{end}_SCALE (.*)f", (tmp_path / "model.h").read_text())[1]
        assert (np.float32(scale), stated(tmp_path, f"{end}_ZERO_POINT")) == (
            levels.scale[0],
            levels.zeroPoint[0],
        )


def test_a_tflite_file_that_ends_in_a_pooled_image_stores_no_floats(tmp_path):
    file = test_tflite.File(test_tflite.IMAGES)
    window = {"strideH": 2, "strideW": 2, "filterHeight": 2, "filterWidth": 2}
    file.add("MAX_POOL_2D", test_tflite.conv(file, 0, (4, 3, 3, 4)), table="Pool2D", **window)
    content, x = file.quantize()
    (tmp_path / "model.tflite").write_bytes(content)
    frozen = minilow.import_model(tmp_path / "model.tflite").freeze()
    np.testing.assert_array_equal(in_c(frozen, x, tmp_path), frozen(x), strict=True)
    assert not stored_as_floats(tmp_path) and stated(tmp_path, "OUTPUT_CHANNELS_LAST") == 1


TFLITE_REFUSED = (
    *("transposed", "bilinear", "nearest", "dense on pixels", "unit length", "mean of rows", "greatest of"),
    *("reflect", "split", "uneven split", "unpack", "gather", "label"),
)


@pytest.mark.parametrize("name", test_tflite.CASES)
def test_an_int8_operator_of_tflite_is_exact_or_refused(name, tmp_path):
    file = test_tflite.File(test_tflite.IMAGES)
    test_tflite.CASES[name](file, test_tflite.conv(file, 0, (4, 3, 3, 4)))
    content, x = file.quantize()
    (tmp_path / "model.tflite").write_bytes(content)
    frozen = minilow.import_model(tmp_path / "model.tflite").freeze()
    if name.startswith(TFLITE_REFUSED):
        with pytest.raises(ValueError, match="cannot export to C"):
            inference.export_c(frozen, None, tmp_path)
    else:
        np.testing.assert_array_equal(in_c(frozen, x, tmp_path), frozen(x), strict=True)
