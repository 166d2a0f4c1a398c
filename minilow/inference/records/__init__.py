"""Every operation's record, by its name in a file and by the Function that it comes from."""

from minilow.functions import losses
from minilow.functions.batch_normalization import BatchNormalization
from minilow.functions.dropout import Dropout
from minilow.functions.recurrence import Unpad
from minilow.inference.records import (
    attention,
    constants,
    elementwise,
    integers,
    layers,
    packed,
    products,
    recurrent,
    shapes,
)

_MODULES = (attention, constants, elementwise, integers, layers, packed, products, recurrent, shapes)
_RECORDS = [record for module in _MODULES for record in module.RECORDS]
OPERATIONS = {record.name: record for record in _RECORDS if record.name}
BY_FUNCTION = {record.function: record for record in _RECORDS if record.function}

_LOSS = "a loss serves training alone; freeze the model that makes the predictions"
# The built-in Functions that have no frozen form, and why.
TRAINING_ONLY = {
    losses.SoftmaxCrossEntropy: _LOSS,
    losses.SigmoidCrossEntropy: _LOSS,
    losses.SoftCrossEntropy: _LOSS,
    losses.Hinge: _LOSS,
    losses.HuberLoss: _LOSS,
    losses.MeanError: _LOSS,
    losses.Accuracy: "it needs labels; freeze the model that makes the predictions",
    BatchNormalization: "it uses the batch's own statistics; evaluation uses fixed_batch_normalization",
    Dropout: "it draws random numbers, and in evaluation it is left out",
    Unpad: "a recurrent layer is traced with its padding",
}
