import copy
import json
import pickle
import sys
import zipfile

import numpy as np
import pytest
from safetensors.numpy import save_file

import minilow
import minilow.functions as F
import minilow.links as L
import minilow.quantizers as Q
from minilow import Chain, Parameter, Sequential, cuda
from minilow.serializers import collect, load_state_dict

SHAPES = {
    "0.weight": (4, 3, 3, 3),
    "1.weight": (4,),
    "1.bias": (4,),
    "1.running_mean": (4,),
    "1.running_var": (4,),
    "4.weight": (2, 4),
    "4.bias": (2,),
}
X = np.random.default_rng(1).normal(size=(5, 3, 3, 3)).astype(np.float32)


def arrays(shapes=SHAPES):
    """Eighths, which every float format holds exactly."""
    rng = np.random.default_rng(0)
    return {name: np.asarray(rng.integers(1, 17, shape) / 8, np.float32) for name, shape in shapes.items()}


def network(lazy=False):
    """PyTorch's Sequential(Conv2d, BatchNorm2d, ReLU, Flatten, Linear), which here needs no Flatten."""
    three, four = (None, None) if lazy else (3, 4)
    return Sequential(
        L.Convolution2D(three, 4, 3, nobias=True), L.BatchNormalization(four), F.relu, L.Linear(four, 2)
    )


def scores(model):
    with minilow.using_config("train", False):
        return cuda.to_cpu(model(cuda.to_device(model.device, X)).array)


def expected_scores():
    w = arrays()
    h = np.einsum("bchw,ochw->bo", X, w["0.weight"])
    h = (h - w["1.running_mean"]) / np.sqrt(w["1.running_var"] + 2e-5) * w["1.weight"] + w["1.bias"]
    return h.clip(0) @ w["4.weight"].T + w["4.bias"]


def state(model):
    return copy.deepcopy(collect(model.serialize))


def save_raw(path, dtype, tensors):
    """Write a dtype that NumPy lacks, given unsigned integers with its bits."""
    header, end = {}, 0
    for name, x in tensors.items():
        header[name] = {"dtype": dtype, "shape": x.shape, "data_offsets": [end, end := end + x.nbytes]}
    text = json.dumps(header).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + b"".join(x.tobytes() for x in tensors.values()))


@pytest.mark.parametrize("lazy", [False, True])
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
def test_a_file_gives_the_scores(tmp_path, device, dtype, lazy):
    path, model = tmp_path / "model.safetensors", network(lazy).to_device(device)
    if dtype == "bfloat16":
        save_raw(path, "BF16", {name: x.view("<u2")[..., 1::2] for name, x in arrays().items()})
    else:
        save_file({name: x.astype(dtype) for name, x in arrays().items()}, path)
    load_state_dict(path, model)
    np.testing.assert_allclose(scores(model), expected_scores(), rtol=1e-5, strict=True)
    minilow.optimizers.SGD().setup(model).update(lambda: F.sum(model(cuda.to_device(device, X))))


def test_a_dict_is_neither_changed_nor_kept():
    source, model = arrays() | {"1.num_batches_tracked": np.array(7)}, network(lazy=True)
    load_state_dict(source, model)
    minilow.optimizers.SGD().setup(model).update(lambda: F.sum(model(X)))
    np.testing.assert_equal(source, arrays() | {"1.num_batches_tracked": 7})
    assert model[1].N == 7


@pytest.mark.parametrize(
    "link, shapes",
    [
        (lambda: L.EmbedID(5, 3), {"weight": (5, 3)}),
        (lambda: L.BinaryLinear(3, 2), {"weight": (2, 3)}),
        (lambda: L.Convolution2D(None, 6, (1, 3), groups=2), {"weight": (6, 2, 1, 3), "bias": (6,)}),
        (lambda: L.Convolution1D(None, 4, 3, nobias=True), {"weight": (4, 2, 3)}),
        (lambda: L.Deconvolution2D(None, 6, 2, groups=2), {"weight": (4, 3, 2, 2), "bias": (6,)}),
        (lambda: L.GroupNormalization(2), {"weight": (4,), "bias": (4,)}),
        (lambda: L.PReLU(3), {"weight": (3,)}),
        (lambda: L.RMSNormalization(3), {"weight": (3,)}),
        (L.LayerNormalization, {"weight": (3,), "bias": (3,)}),
    ],
)
def test_links_with_pytorchs_layout(link, shapes):
    source = arrays({f"a.{name}": shape for name, shape in shapes.items()})
    load_state_dict(source, model := Chain(a=link()))
    names = {"W": "a.weight", "gamma": "a.weight", "b": "a.bias", "beta": "a.bias"}
    np.testing.assert_equal({names[param.name]: param.array for param in model.params()}, source)


@pytest.mark.parametrize("channels", [3, None])
@pytest.mark.parametrize("multiplier", [1, 2])
def test_a_depthwise_layer_takes_the_filters_of_a_grouped_one(channels, multiplier):
    source = arrays({"weight": (3 * multiplier, 1, 2, 3), "bias": (3 * multiplier,)})
    load_state_dict(source, layer := L.DepthwiseConvolution2D(channels, multiplier, (2, 3)))
    expected = F.convolution_2d(X, source["weight"], source["bias"], groups=3).array
    np.testing.assert_allclose(layer(X).array, expected, atol=1e-5)


def test_a_single_slope():
    load_state_dict({"weight": [0.5]}, layer := L.PReLU())
    np.testing.assert_array_equal(layer(X).array, np.maximum(X, X / 2))


def test_a_users_own_attributes_keep_their_names():
    model = Chain(norm=L.BatchNormalization(2, use_gamma=False, use_beta=False))
    model.gamma = Parameter(0.0, (2,))
    model.add_persistent("mask", np.zeros(2, np.float32))
    source = arrays(dict.fromkeys(["gamma", "mask", "norm.running_mean", "norm.running_var"], 2))
    load_state_dict(source, model)
    np.testing.assert_equal([model.gamma.array, model.mask, model.norm.avg_mean], list(source.values())[:3])


def test_layers_are_matched_in_numerical_order():
    model = Sequential(*[L.Linear(1, 1, nobias=True) for _ in range(3)])
    load_state_dict({f"{n}.weight": [[float(n)]] for n in (10, 2, 9)}, model)
    assert [layer.W.item() for layer in model] == [2, 9, 10]


def test_a_tied_weight_needs_one_name():
    model = Chain(embed=L.EmbedID(5, 3), head=L.Linear(3, 5, nobias=True))
    model.head.W = model.embed.W
    load_state_dict(source := arrays({"head.weight": (5, 3)}), model)
    np.testing.assert_equal(model.embed.W.array, source["head.weight"])
    with pytest.raises(ValueError, match="missing: embed.weight, head.weight"):
        load_state_dict({}, model)


@pytest.mark.parametrize("lazy", [False, True])
def test_quantisers_need_no_state_and_are_calibrated_afterwards(lazy):
    model = network(lazy)
    model.insert(0, Q.LearnedInteger(8))
    minilow.set_precision(model, minilow.Precision.integer())
    load_state_dict(arrays(), model)
    minilow.calibrate(model, [X])
    np.testing.assert_allclose(scores(model), expected_scores(), rtol=0.05)
    before = state(model)
    load_state_dict(arrays(), model)
    np.testing.assert_equal(state(model), before)


def test_a_quantisers_state_is_taken_if_it_is_there():
    model = L.Linear(2, 1, nobias=True, precision=minilow.Precision.xnor())
    load_state_dict(source := arrays({"weight": (1, 2), "input_quantizer.tau": (2,)}), model)
    np.testing.assert_equal(model.input_quantizer.tau.array, source["input_quantizer.tau"])


@pytest.mark.parametrize("lazy", [False, True])
@pytest.mark.parametrize(
    "changes, words",
    [
        (
            {"1.bias": None, "4.weight": np.ones((3, 4)), "extra.weight": 1.0, "0/W": 1.0},
            r"misshapen: 4.weight \(.*got \(3, 4\)\)\n  missing: 1.bias\n  unexpected: 0/W, extra.weight$",
        ),
        ({"4.weight": None, "4.bias": None}, "missing: 3.weight, 3.bias$"),
        ({"1.running_var": -np.ones(4)}, "unusable, at or before 1.*must not be negative"),
        ({"4.weight": np.full((2, 4), 1e300)}, "unusable, at or before 4.weight"),
    ],
)
def test_a_misfit_is_named_and_changes_nothing(changes, words, lazy):
    before = state(model := network(lazy))
    with pytest.raises(ValueError, match=words):
        load_state_dict({name: x for name, x in (arrays() | changes).items() if x is not None}, model)
    np.testing.assert_equal(state(model), before)


def test_ignored_names_leave_room_for_a_new_head():
    model = network()
    model[3] = L.Linear(4, 7)
    head = state(model[3])
    load_state_dict(arrays() | {"ids": 0}, model, ignore_names=["ids", lambda name: name.startswith("4.")])
    np.testing.assert_equal([state(model[3]), model[0].W.array], [head, arrays()["0.weight"]])


def test_ignored_names_drop_a_head():
    source = {"1.weight": np.ones((8, 4)), "1.bias": np.ones(8), "3.weight": np.ones((2, 8))}
    load_state_dict(source, model := Sequential(L.Linear(4, 8), F.relu), ignore_names="3.weight")
    assert (model[0].W.array == 1).all()


def test_files_that_are_refused(tmp_path):
    (tmp_path / "old.pth").write_bytes(pickle.dumps(arrays(), 2))
    with zipfile.ZipFile(tmp_path / "new.pt", "w") as archive:
        archive.writestr("new/data.pkl", pickle.dumps({}))
    save_file(arrays(), whole := tmp_path / "whole")
    (tmp_path / "cut").write_bytes(whole.read_bytes()[:-1])
    (tmp_path / "empty").touch()
    save_raw(tmp_path / "fp8", "F8_E4M3", {"weight": np.zeros(2, np.uint8)})
    advice = "never unpickles.*save_file"
    cases = {"old.pth": advice, "new.pt": advice, "cut": "truncated", "empty": "truncated", "fp8": "F8_E4M3"}
    for name, words in cases.items():
        with pytest.raises(ValueError, match=f"{name} .*{words}"):
            load_state_dict(tmp_path / name, network())


@pytest.mark.parametrize(
    "source, model, words",
    [
        (network(), {}, "model must be a Link"),
        ([], network(), "source must be"),
        ({0: 1.0}, network(), "keys of source"),
        ({"state_dict": arrays()}, network(), "'state_dict'.*Pass the state dict itself"),
    ],
)
def test_bad_arguments(source, model, words):
    with pytest.raises(TypeError, match=words):
        load_state_dict(source, model)


def test_only_a_file_needs_the_extra(tmp_path, monkeypatch):
    save_file(arrays(), tmp_path / "a")
    monkeypatch.setitem(sys.modules, "safetensors", None)
    load_state_dict(arrays(), network())
    with pytest.raises(ImportError, match="'safetensors' extra"):
        load_state_dict(tmp_path / "a", network())


def sharded(folder, stem="model"):
    from safetensors.numpy import save_file

    weight_map = {name: f"{stem}-0000{i % 2 + 1}-of-00002.safetensors" for i, name in enumerate(SHAPES)}
    for file in set(weight_map.values()):
        save_file({name: x for name, x in arrays().items() if weight_map[name] == file}, folder / file)
    index = folder / f"{stem}.safetensors.index.json"
    index.write_text(json.dumps({"metadata": {"total_size": 1}, "weight_map": weight_map}))
    (folder / "config.json").write_text("{}")
    return index


@pytest.mark.parametrize("stem", ["model", "diffusion_pytorch_model"])
def test_a_sharded_checkpoint_loads_by_its_index_or_its_folder(tmp_path, stem):
    index = sharded(tmp_path, stem)
    for source in (index, str(index), tmp_path):
        load_state_dict(source, model := network())
        np.testing.assert_allclose(scores(model), expected_scores(), rtol=1e-5)


def test_a_folder_with_one_file_loads(tmp_path):
    from safetensors.numpy import save_file

    save_file(arrays(), tmp_path / "weights.safetensors")
    (tmp_path / "._weights.safetensors").write_bytes(b"from macOS")
    load_state_dict(tmp_path, model := network())
    np.testing.assert_allclose(scores(model), expected_scores(), rtol=1e-5)


def test_a_sharded_checkpoint_that_is_not_whole_names_the_cause(tmp_path):
    index, model = sharded(tmp_path), network()
    with pytest.raises(ValueError, match="config.json is no index"):
        load_state_dict(tmp_path / "config.json", model)
    text = index.read_text()
    for old, new, error, words in (
        ("00002-of", "00003-of", FileNotFoundError, "needs model-00003-of-00002.safetensors beside it"),
        ("00002-of", "00001-of", ValueError, "00001-of-00002.safetensors lacks 1.weight"),
        ("model-00002", "../model-00002", ValueError, "outside its folder"),
    ):
        index.write_text(text.replace(old, new))
        with pytest.raises(error, match=words):
            load_state_dict(index, model)
    index.unlink()
    with pytest.raises(ValueError, match="need their .safetensors.index.json"):
        load_state_dict(tmp_path, model)
    (empty := tmp_path / "empty").mkdir()
    with pytest.raises(FileNotFoundError, match="holds no .safetensors file"):
        load_state_dict(empty, model)


@pytest.mark.parametrize("count, kept", [(1200, 1200), (np.inf, 65504)])
def test_a_checkpoint_whose_every_entry_was_halved_loads(count, kept):
    halves = {name: x.astype(np.float16) for name, x in arrays().items()}
    load_state_dict(halves | {"1.num_batches_tracked": np.float16(count)}, model := network())
    np.testing.assert_allclose(scores(model), expected_scores(), rtol=1e-5)
    assert kept == model[1].N
