"""Small binary networks, trained on both devices."""

import contextlib
import json
import sys

import numpy as np
import pytest

import minilow
from examples import mnist_bnn
from minilow import Sequential, cuda, optimizers, serializers
from minilow import functions as F
from minilow import links as L
from minilow.iterators import SerialIterator
from minilow.training import Trainer, extensions, updaters
from tests.support.devices import assert_same


def mlp():
    first, second = L.BinaryLinear(None, 40, binarize_input=False), L.BinaryLinear(40, 33)
    layers = first, L.BatchNormalization(40), second, L.BatchNormalization(33), L.BinaryLinear(33, 3)
    return L.Classifier(Sequential(*layers, L.BatchNormalization(3)))


def cnn():
    first = L.BinaryConvolution2D(1, 5, 3, pad=1, binarize_input=False), L.BatchNormalization(5)
    second = L.BinaryConvolution2D(5, 6, 3, pad=1), lambda h: F.max_pooling_2d(h, 2), L.BatchNormalization(6)
    return L.Classifier(Sequential(*first, *second, L.BinaryLinear(None, 3), L.BatchNormalization(3)))


def examples(count=13):
    rng = np.random.default_rng(0)
    return rng.standard_normal((count, 1, 6, 6)).astype(np.float32), rng.integers(0, 3, count, np.int32)


def adam():
    return optimizers.Adam(0.01, eps=1e-3)  # a small eps would turn rounding noise into whole steps


def trained(make, device, no_sync=contextlib.nullcontext):
    minilow.random.seed(0)
    model = make()
    model.to_device(device)
    optimizer, batch = adam().setup(model), cuda.to_device(device, examples())
    optimizer.update(model, *batch)  # makes the lazy weights and the window tables, on the host
    first_loss = model.loss.array
    with no_sync():
        for _ in range(4):
            optimizer.update(model, *batch)
    assert float(model.loss.array) < float(first_loss)
    return dict(model.namedparams())


def assert_same_weights(there, here):
    for name, param in here.items():
        assert_same(there[name].array, param.array, name)


@pytest.mark.parametrize("make", [mlp, cnn])
def test_weights_agree_after_several_steps_without_a_wait(gpu, make):
    assert_same_weights(trained(make, 0, gpu.no_sync), trained(make, -1))


def test_with_cudnn(gpu_with_cudnn):
    assert_same_weights(trained(cnn, 0, gpu_with_cudnn.no_sync), trained(cnn, -1))


@pytest.mark.parametrize("current", [0, 1])
def test_on_the_second_gpu(emulated, current):
    with emulated.xp.cuda.Device(current):
        there = trained(cnn, 1)
    assert_same_weights(there, trained(cnn, -1))
    assert {param.array.device.id for param in there.values()} == {1}


def trainer_on(device, out):
    minilow.random.seed(0)
    model, data = mlp(), list(zip(*examples(21)))
    updater = updaters.StandardUpdater(SerialIterator(data, 7), adam().setup(model), device=device)
    trainer = Trainer(updater, (2, "epoch"), out)
    trainer.extend(extensions.Evaluator(SerialIterator(data, 16, repeat=False), model, device=device))
    trainer.extend(extensions.CosineShift("alpha"))
    trainer.extend(extensions.FlipRatio(None))
    trainer.extend(extensions.LogReport())
    trainer.extend(extensions.PrintReport(["epoch", "main/loss"]))
    trainer.extend(extensions.snapshot(filename="{.updater.epoch}.npz"))
    return trainer


def test_the_trainer_logs_the_same_and_resumes_on_the_other_device(gpu, tmp_path):
    logs = []
    for number, (device, resume) in enumerate([(-1, None), (0, None), (0, "0/1.npz"), (-1, "1/1.npz")]):
        trainer = trainer_on(device, tmp_path / str(number))
        if resume:
            serializers.load_npz(tmp_path / resume, trainer)
        trainer.run()
        logs.append({**trainer.get_extension("LogReport").log[1], "elapsed_time": 0})
    assert logs[1:] == [pytest.approx(logs[0], rel=1e-4)] * 3


def test_the_mnist_example_trains_and_saves_a_model(gpu, tmp_path, monkeypatch, capsys):
    labels = np.arange(40, dtype=np.uint8) % 2
    noise = np.random.default_rng(0).integers(100, size=(40, 28, 28), dtype=np.uint8)
    images = noise + 150 * labels[:, None, None]
    np.savez(tmp_path / "mnist.npz", x_train=images, y_train=labels, x_test=images[:9], y_test=labels[:9])
    options = ["--gpu=0", "--unit=33", "--epoch=2", "--batchsize=20", f"--data={tmp_path}"]
    monkeypatch.setattr(sys, "argv", ["mnist_bnn.py", *options, f"--out={tmp_path}"])
    monkeypatch.setattr(extensions.PlotReport, "available", lambda: False)
    mnist_bnn.main()
    assert "test accuracy: " in capsys.readouterr().out
    first, last = json.loads((tmp_path / "log").read_text())
    assert last["main/loss"] < first["main/loss"]
    frozen = minilow.inference.load(tmp_path / "model.npz")
    scores = frozen(images[:9].reshape(9, -1) * np.float32(2 / 255) - 1)
    assert (scores.argmax(axis=1) == labels[:9]).mean() == pytest.approx(last["validation/main/accuracy"])


def test_the_trainer_waits_only_to_upload_a_batch_and_to_log(emulated, tmp_path):
    model, batch = mlp(), cuda.to_gpu(examples())
    updater = updaters.StandardUpdater(SerialIterator(range(9), 1), adam().setup(model), lambda *_: batch, 0)
    updater.update()
    trainer = Trainer(updater, (4, "iteration"), tmp_path)
    for extension in (extensions.LogReport(), extensions.FlipRatio(None), extensions.CosineShift("alpha")):
        trainer.extend(extension)
    with contextlib.ExitStack() as stack:
        stack.enter_context(emulated.no_sync())
        trainer.extend(lambda _: stack.close(), name="allow", trigger=(4, "iteration"), priority=1000)
        trainer.run()
    assert updater.iteration == 4
