"""Core ML's stand-in: each op of a MIL program is built again on constants, and coremltools infers its value."""

import numpy as np

from adjudge.backends.coreml.package import CONTENT, coremltools


def load_program(package):
    """coremltools checks every op's types and shapes as it reads them."""
    ct = coremltools()
    from coremltools.converters.mil.frontend.milproto.load import load

    spec = ct.utils.load_spec(str(package / CONTENT / "model.mlmodel"))
    return spec, load(spec, spec.specificationVersion, str(package / CONTENT / "weights"))


def allowed_shapes(spec):
    (feature,) = spec.description.input
    array = feature.type.multiArrayType
    return [tuple(each.shape) for each in array.enumeratedShapes.shapes or [array]]


def evaluate(program, inputs):
    """A float16 op computes in float32 and rounds its result, since NumPy's float16 products are very slow."""
    from coremltools.converters.mil import Builder
    from coremltools.converters.mil.mil import Function, types

    main = program.functions["main"]
    values = {var: inputs[name] for name, var in main.inputs.items()}

    def operand(var):
        if isinstance(var, list | tuple):
            return [operand(each) for each in var]
        value = values.get(var, var.val)
        if isinstance(value, np.bool_):  # NumPy refuses its own as `keepdims`
            return bool(value)
        return value.astype(np.float32) if var.dtype == types.fp16 else value

    def infer(op):
        operands = {name: operand(var) for name, var in op.inputs.items()}
        with Function({}), np.errstate(over="ignore", invalid="ignore"):
            if op.op_type == "silu":  # it infers no value
                results = Builder.mul(x=operands["x"], y=Builder.sigmoid(**operands))
            else:
                results = getattr(Builder, op.op_type)(**operands)
            pairs = zip(op.outputs, results if isinstance(results, list | tuple) else [results], strict=True)
            return {var: result.val.astype(types.nptype_from_builtin(var.dtype)) for var, result in pairs}

    operations = [op for op in main.operations if op.op_type != "const"]
    last_reader = {var: op for op in operations for var in op.get_flattened_inputs()}
    for op in operations:
        values = {var: value for var, value in (values | infer(op)).items() if last_reader.get(var) is not op}
    return {var.name: values[var] for var in main.outputs}


def predictor(package):
    """As strict about its input as Core ML."""
    spec, program = load_program(package)

    def predict(inputs):
        (tokens,) = inputs.values()
        assert tokens.dtype == np.int32 and tokens.flags.c_contiguous and tokens.shape in allowed_shapes(spec)
        return evaluate(program, inputs)

    return predict
