"""A predictor together with its loss."""

from collections.abc import Callable
from typing import Any

from minilow.core.containers import Chain
from minilow.core.function import Arrays, Function
from minilow.core.hooks import FunctionHook
from minilow.core.reporter import report
from minilow.core.variable import Variable
from minilow.functions.losses import LabelMean, accuracy, softmax_cross_entropy


class IgnoredLabel(FunctionHook):
    """Notes the `label` that the last loss in its `with` block ignores, even if no graph is recorded."""

    def __init__(self) -> None:
        self.name = f"IgnoredLabel {id(self)}"  # a loss may itself call a Classifier
        self.label: int | None = None

    def forward_preprocess(self, function: Function, in_data: Arrays) -> None:
        if isinstance(function, LabelMean):
            self.label = function.ignore_label


class Classifier(Chain):
    """Called with inputs and labels, it returns the predictor's loss and reports 'loss' and 'accuracy'.

    Args:
        predictor: The model. It gets every argument but the labels.
        lossfun: Computes the loss from (prediction, labels).
        accfun: Computes the accuracy from the same. The default leaves out the labels that the loss ignores.
        label_key: The position of the labels among the arguments, or their keyword.

    Attributes:
        compute_accuracy: Set it to False to skip `accfun`.
        y, loss, accuracy: The results of the last call. The next call drops them before it computes.
    """

    compute_accuracy = True

    def __init__(
        self,
        predictor: Callable[..., Any],
        lossfun: Callable[..., Variable] = softmax_cross_entropy,
        accfun: Callable[..., Variable] = accuracy,
        label_key: int | str = -1,
    ) -> None:
        super().__init__()
        if not callable(predictor):
            raise TypeError(f"predictor must be a Link or a function, got {type(predictor).__name__}")
        if not isinstance(label_key, (int, str)):
            raise TypeError(f"label_key must be an integer or a string, got {label_key!r}")
        self.predictor = predictor
        self.lossfun = lossfun
        self.accfun = accfun
        self.label_key = label_key
        self.y: Any = None
        self.loss: Variable | None = None
        self.accuracy: Variable | None = None

    def forward(self, *args: Any, **kwargs: Any) -> Variable:
        inputs = list(args)
        key = self.label_key
        try:
            t = kwargs.pop(key) if isinstance(key, str) else inputs.pop(key)
        except LookupError:
            raise ValueError(
                f"the labels must be argument {key!r}, got {len(args)} positional arguments "
                f"and the keywords {list(kwargs)}"
            ) from None
        self.y = self.loss = self.accuracy = None  # so that two graphs are never alive at once
        self.y = self.predictor(*inputs, **kwargs)
        with IgnoredLabel() as ignored:
            self.loss = self.lossfun(self.y, t)
        report({"loss": self.loss}, self)
        if self.compute_accuracy:
            if self.accfun is accuracy:
                self.accuracy = accuracy(self.y, t, ignored.label)
            else:
                self.accuracy = self.accfun(self.y, t)
            report({"accuracy": self.accuracy}, self)
        return self.loss
