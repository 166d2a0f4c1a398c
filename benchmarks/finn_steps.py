"""Take ONNX files through FINN's default steps as far as the dataflow partition, and execute the result.

It does not import minilow, so it can run under the older NumPy that FINN pins. For each NAME.onnx it reads
the inputs from NAME.npy, and writes NAME.npz: the outputs, and the operators in the hardware and on the host.
"""

import argparse
import sys
import tempfile
import warnings
from pathlib import Path
from unittest import mock

import numpy as np
import onnxruntime

# FINN imports these for simulation and for its own tests. The steps below call none of them.
UNUSED = ("pyverilator", "pyverilator.util", "pyverilator.util.axi_utils", "finn.util.test")
STEPS = ("qonnx_to_finn", "tidy_up", "streamline", "convert_to_hw", "create_dataflow_partition")


def check_types(model, names, values):
    """Fail if a value does not fit its integer type, which the hardware would then cut short.

    This takes the place of qonnx's own pass, which rounds such values, and needs seconds for each image.
    """
    for name in names:
        kind = model.get_tensor_datatype(name)
        if not kind.is_integer():
            continue
        distinct = np.unique(values[name])
        ends = float(distinct[0]), float(distinct[-1])
        if (distinct % 1).any() or not all(map(kind.allowed, ends)):
            raise ValueError(f"{name} has values that are not {kind.name}")
    return values


def run(path, folder):
    from finn.builder import build_dataflow_steps
    from finn.builder.build_dataflow_config import DataflowBuildConfig
    from finn.core.onnx_exec import execute_onnx
    from qonnx.core.modelwrapper import ModelWrapper

    config = DataflowBuildConfig(output_dir=folder, synth_clk_period_ns=10, generate_outputs=[])
    model = ModelWrapper(str(path))
    for step in STEPS:
        model = getattr(build_dataflow_steps, f"step_{step}")(model, config)
    parent = ModelWrapper(f"{folder}/intermediate_models/dataflow_parent.onnx")
    source = parent.graph.input[0].name
    result = parent.graph.output[0].name
    inputs = np.load(path.with_suffix(".npy"))
    with mock.patch("qonnx.core.onnx_exec.sanitize_quant_values", check_types):
        outputs = [execute_onnx(parent, {source: x[None]})[result] for x in inputs]
    return {
        "outputs": np.concatenate(outputs),
        "hardware": [node.op_type for node in model.graph.node],
        "host": [node.op_type for node in parent.graph.node if node.op_type != "StreamingDataflowPartition"],
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("finn", type=Path, help="a checkout of Xilinx/finn")
    parser.add_argument("files", type=Path, nargs="+")
    args = parser.parse_args()
    sys.path.insert(0, str(args.finn / "src"))
    sys.modules.update({name: mock.MagicMock() for name in UNUSED})
    warnings.simplefilter("ignore")
    onnxruntime.set_default_logger_severity(3)  # errors only: it warns at each of FINN's 1-D poolings
    for path in args.files:
        with tempfile.TemporaryDirectory() as folder:
            try:
                result = run(path, folder)
            except ImportError:
                raise
            except Exception as error:  # FINN refuses a network with any kind
                result = {"error": f"{type(error).__name__}: {error}"}
        np.savez(path.with_suffix(".npz"), **result)


if __name__ == "__main__":
    main()
