"""QONNX that FINN's default steps compute exactly, in one dataflow partition.

FINN's hardware multiplies integers, compares the sums with thresholds, and pools. From a file of Quant nodes
it gets there by rearranging floats, which moves ties, and it pads signs with −1. So this file holds the
integers and the thresholds already. The integers that pass from layer to layer in FINN are called codes.

    chain.py        checks that the graph is one chain of nodes
    layers.py       reads a dense or convolutional layer
    activations.py  reads what stands between two layers, with the help of:
        moves.py        casts, reshapes and transposes
        elementwise.py  norms, activation functions and other functions of each value
        pooling.py      max pooling
    coding.py       chooses the codes for a layer's input, and the weights that go with them
    thresholds.py   finds the sums at which those codes change
    pipeline.py     puts all that together for each layer
    writer.py       writes the nodes that become hardware
    host.py         writes the nodes that stay on the host
"""
