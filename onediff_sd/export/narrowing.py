"""Finds float64 values, as in Flux's rotary embedding. Leaves float32 ones, since TensorRT has no float64."""

import numpy as np
import onnx_ir as ir

DOUBLE, FLOAT = ir.DataType.DOUBLE, ir.DataType.FLOAT


def narrow_doubles(model: ir.Model) -> None:
    """After constant folding, so that tables are computed in float64 and rounded once."""
    graph = model.graph
    for value in graph.initializers.values():
        if value.const_value is not None and value.const_value.dtype == DOUBLE:
            value.const_value, value.dtype = _narrowed(value.const_value), FLOAT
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
