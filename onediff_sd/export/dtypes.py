"""The two passes on types that PyTorch's exporter lacks."""

import numpy as np
import onnx_ir as ir

DOUBLE = ir.DataType.DOUBLE
FLOAT = ir.DataType.FLOAT


def promote_concats(model: ir.Model) -> None:
    """Finds a Concat of mixed types, as of SDXL's text and time embeddings. Leaves a Cast before each odd input."""
    for node in model.graph:
        dtype = node.outputs[0].dtype
        if node.op_type != "Concat" or dtype is None:
            continue
        for index, value in enumerate(node.inputs):
            if value is not None and value.dtype not in (None, dtype):
                cast = ir.node("Cast", [value], {"to": dtype})
                cast.outputs[0].dtype = dtype
                cast.outputs[0].shape = value.shape
                node.prepend(cast)
                node.replace_input_with(index, cast.outputs[0])


def narrow_doubles(model: ir.Model) -> None:
    """Finds float64, as in Flux's rotary embedding. Leaves float32, since TensorRT has no float64."""
    graph = model.graph
    for value in graph.initializers.values():
        if value.const_value is not None and value.const_value.dtype == DOUBLE:
            value.const_value = _narrowed(value.const_value)
            value.dtype = FLOAT
    for node in graph:
        for name, attribute in list(node.attributes.items()):
            if name in ("to", "dtype") and attribute.value == DOUBLE:
                node.attributes[name] = ir.AttrInt64(name, FLOAT)
            elif attribute.type == ir.AttributeType.TENSOR and attribute.value.dtype == DOUBLE:
                node.attributes[name] = ir.AttrTensor(name, _narrowed(attribute.value))
        for value in node.outputs:
            if value.dtype == DOUBLE:
                value.dtype = FLOAT


def _narrowed(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
    return ir.tensor(tensor.numpy().astype(np.float32), name=tensor.name)
