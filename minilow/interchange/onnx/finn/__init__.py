"""QONNX that FINN's default steps compute exactly, in one dataflow partition.

FINN's hardware multiplies integers, compares the sums with thresholds, and pools. It gets there from Quant
nodes by rearranging floats, which moves ties, and it pads bits with −1. So the file has the integers already.

    chain.py        checks that the graph is one chain of nodes
    activations.py  what stands between two layers, as a monotone function of each sum
    layers.py       a layer's weights and window, and the codes that stand for its input
    thresholds.py   the sums at which those codes change
    pipeline.py     puts those together for each layer
    writer.py       the ONNX nodes
"""
