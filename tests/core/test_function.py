import numpy as np
import pytest

from minilow import Function, Variable, no_backprop_mode
from minilow.gradient_check import check_backward
from minilow.utils import type_check

X = np.array([1.0, 2.0])


class MulAdd(Function):
    """x·y + z, written as it would be for Chainer."""

    def check_type_forward(self, in_types):
        type_check.expect(in_types.size() == 3)
        x_type, y_type, _ = in_types
        type_check.expect(x_type.dtype.kind == "f", x_type.shape == y_type.shape)

    def forward_cpu(self, inputs):
        x, y, z = inputs
        return (x * y + z,)

    def backward_cpu(self, inputs, grad_outputs):
        x, y, _ = inputs
        (g,) = grad_outputs
        return y * g, x * g, g


class Scripted(Function):
    def __init__(self, forward, backward=None):
        self.forward = lambda inputs: forward(self, *inputs)
        self.backward = lambda inputs, grad_outputs: backward(self, inputs, grad_outputs)


def test_a_chainer_style_function():
    assert MulAdd()(X, X, Variable(X)).array.tolist() == [2, 6]
    check_backward(MulAdd(), (X, X + 1, X + 2), -X)
    with pytest.raises(type_check.InvalidType, match="MulAdd expected"):
        MulAdd()(X, X)


def test_one_instance_can_be_applied_again():
    function, x = MulAdd(), Variable(np.array(3.0))
    function(function(x, x, x), x, x).backward()
    assert x.grad == 3 * 9 + 2 * 3 + 1


def test_a_second_application_retains_afresh():
    class Square(Function):
        def forward(self, inputs):
            if not inputs[0]:
                self.retain_inputs(())
            return (inputs[0] ** 2,)

        def backward(self, inputs, grad_outputs):
            return (2 * inputs[0] * grad_outputs[0],)

    function, x = Square(), Variable(np.array(3.0))
    function(np.array(0.0))
    function(x).backward()
    assert x.grad == 6


def test_backward_sees_only_what_was_retained_and_used():
    seen = {}

    def forward(self, a, b):
        self.retain_inputs((1,))
        self.retain_outputs((0,))
        return [a + b, a - b, np.arange(2)]

    def backward(self, inputs, grad_outputs):
        seen.update(inputs=inputs, outputs=self.output_data, gradients=grad_outputs, needs=self.needs_grad)
        return [grad_outputs[1], None]

    a = Variable(np.array(5.0))
    _, difference, integers = Scripted(forward, backward)(a, np.array(2.0))
    difference.backward()
    assert seen == {
        "inputs": (None, 2),
        "outputs": (7, None, None),
        "gradients": (None, 1, None),
        "needs": (True, False),
    }
    assert a.grad == 1 and integers.creator is None


def test_needs_grad_is_false_without_backprop():
    function = MulAdd()
    with no_backprop_mode():
        function(Variable(X), X, X)
    assert function.needs_grad == (False, False, False)


@pytest.mark.parametrize(
    ("result", "message"), [(X, "a tuple"), ((1.0,), "got float"), ((None,), "NoneType")]
)
def test_bad_results_of_forward(result, message):
    with pytest.raises(TypeError, match=f"Scripted.forward must return.*{message}"):
        Scripted(lambda self, x: result)(X)


@pytest.mark.parametrize(
    ("result", "error", "message"),
    [
        (X, TypeError, "a tuple"),
        ((X, X), ValueError, "1 gradients, got 2"),
        (([1.0, 2.0],), TypeError, "got list"),
        ((X[:1],), ValueError, r"shape \(2,\) for input 0"),
        ((X.astype(np.float32),), TypeError, "got float32"),
    ],
)
def test_bad_results_of_backward(result, error, message):
    y = Scripted(lambda self, x: (x.sum(),), lambda *_: result)(Variable(X))
    with pytest.raises(error, match=f"Scripted.backward must return.*{message}"):
        y.backward()


def test_a_missing_method_is_named():
    with pytest.raises(NotImplementedError, match="forward_cpu"):
        Function()(X)
