import random

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from onnx.reference import ReferenceEvaluator

from onediff_sd.export.dtypes import narrow_doubles, promote_concats

STEPS = [
    "{y} = Sin({x})",
    "{y} = Mul({x}, table)",
    "{y}c = Constant<value = double {{0.3}}>() {y} = Add({x}, {y}c)",
    "{y}s = Shape({x}) {y}c = ConstantOfShape<value = double[1] {{2.5}}>({y}s) {y} = Div({x}, {y}c)",
    "{y}f = Cast<to = 1>({x}) {y} = Cast<to = 11>({y}f)",
]


@pytest.mark.parametrize("seed", range(20))
def test_any_chain_of_doubles_computes_the_same_in_floats(seed):
    steps = random.Random(seed).choices(STEPS, k=4)
    body = " ".join(step.format(x=f"v{index}", y=f"v{index + 1}") for index, step in enumerate(steps))
    before = onnx.parser.parse_model(
        '<ir_version: 10, opset_import: ["" : 20]> g (float[3] x) => (float[3] y) <double[3] table = {0.1, 2, 3}>'
        f"{{ v0 = Cast<to = 11>(x) {body} y = Cast<to = 1>(v4) }}"
    )
    narrow_doubles(model := ir.from_proto(onnx.shape_inference.infer_shapes(before)))
    onnx.checker.check_model(after := ir.to_proto(model), full_check=True)

    x = {"x": np.float32([0.5, -1, 2])}
    values = ReferenceEvaluator(after).run(None, x, intermediate=True)
    assert all(value.dtype != np.float64 for value in values.values() if value is not None)
    np.testing.assert_allclose(values["y"], ReferenceEvaluator(before).run(None, x)[0], atol=1e-4)


@pytest.mark.parametrize("types", [("float16", "float"), ("float", "int64", "float16"), ("float", "float")])
def test_a_concat_casts_only_its_odd_inputs(types):
    inputs = {
        f"x{index}": np.full(1, index, "float32" if kind == "float" else kind) for index, kind in enumerate(types)
    }
    declared = ", ".join(f"{kind}[1] {name}" for kind, name in zip(types, inputs))
    model = ir.from_onnx_text(
        f'<ir_version: 10, opset_import: ["" : 20]> g ({declared}) => (float[{len(types)}] y)'
        f"{{ y = Concat<axis = 0>({', '.join(inputs)}) }}"
    )
    promote_concats(model)
    onnx.checker.check_model(after := ir.to_proto(model), full_check=True)
    assert len(model.graph) == 1 + sum(kind != "float" for kind in types)
    assert ReferenceEvaluator(after).run(None, inputs)[0].tolist() == list(range(len(types)))
