"""Turns source text into kernels, so that one compile can check many expressions."""

import hashlib
import linecache
import textwrap

import ml_dtypes
import numpy as np

import tegula
import tegula.language as tl

NUMPY_TYPES = {
    "int1": np.bool_,
    **{name: np.dtype(name).type for name in tl.dtype.SINT_TYPES + tl.dtype.UINT_TYPES[1:]},
    "float8e4nv": ml_dtypes.float8_e4m3fn,
    "float8e5": ml_dtypes.float8_e5m2,
    "float16": np.float16,
    "bfloat16": ml_dtypes.bfloat16,
    "float32": np.float32,
    "float64": np.float64,
}
INTEGERS = [name for name in NUMPY_TYPES if "int" in name and name != "int1"]
FLOATS = ["float16", "bfloat16", "float32", "float64"]


def define(source, **names):
    """Runs source text as a notebook runs a cell, and returns what it defines."""
    text = textwrap.dedent(source).lstrip("\n")
    filename = f"<cell {hashlib.sha256(text.encode()).hexdigest()[:12]}>"
    linecache.cache[filename] = len(text), None, text.splitlines(keepends=True), filename
    namespace = {"tegula": tegula, "tl": tl, "__name__": "cell", **names}
    exec(compile(text, filename, "exec"), namespace)
    return namespace


def kernel_of(parameters, body, **names):
    lines = textwrap.indent(textwrap.dedent(body).strip("\n"), "    ")
    return define(f"@tegula.jit\ndef kernel({parameters}):\n{lines}\n", **names)["kernel"]


@tegula.jit
def cells(pointer, shape: tl.constexpr):
    """Pointers to a contiguous array, written as kernels usually write them."""
    for axis in tl.static_range(len(shape)):
        stride = 1
        for size in shape[axis + 1 :]:
            stride *= size
        others: tl.constexpr = [each for each in range(len(shape)) if each != axis]
        pointer += tl.expand_dims(tl.arange(0, shape[axis]), others) * stride
    return pointer


@tegula.jit
def put(pointer, value, shape: tl.constexpr):
    value = tl.to_tensor(value)
    tl.static_assert(value.shape == shape, f"the shape is {value.shape}, not {shape}")
    tl.static_assert(
        value.dtype == pointer.dtype.element_ty, f"the type is {value.dtype}, not {pointer.dtype.element_ty}"
    )
    tl.store(cells(pointer, shape), value)


def evaluate(like, inputs, setup="", names=None, **options):
    """The value of each expression in `like`, which must have the shape and type of its entry there."""
    inputs = {name: np.array(value, order="C") for name, value in inputs.items()}
    outputs = {text: np.zeros(np.shape(array), np.asarray(array).dtype) for text, array in like.items()}
    lines = [f"{name} = tl.load(cells({name}_pointer, {value.shape}))" for name, value in inputs.items()]
    lines.append(textwrap.dedent(setup))
    lines += [f"put(out{n}, {text}, {array.shape})" for n, (text, array) in enumerate(outputs.items())]
    parameters = [f"{name}_pointer" for name in inputs] + [f"out{n}" for n in range(len(outputs))]
    kernel = kernel_of(", ".join(parameters), "\n".join(lines), cells=cells, put=put, **(names or {}))
    kernel[(1,)](*(array.reshape(-1) for array in (*inputs.values(), *outputs.values())), **options)
    return outputs


def comparable(array):
    """NumPy's checks do not know the floats of ml_dtypes."""
    array = np.asarray(array)
    return array if array.dtype.kind in "iub" else array.astype(np.float64)


def check(expected, inputs, *, setup="", names=None, rtol=0, atol=0, **options):
    """Compares each expression's shape, type and values with its entry in `expected`."""
    with np.errstate(all="ignore"):
        for text, found in evaluate(expected, inputs, setup, names, **options).items():
            found, wanted = comparable(found), comparable(expected[text])
            if (rtol or atol) and wanted.dtype.kind == "f":
                np.testing.assert_allclose(found, wanted, rtol=rtol, atol=atol, err_msg=text)
            else:
                np.testing.assert_array_equal(found, wanted, err_msg=text)


def sample(rng, name, shape):
    """Integers over their whole range with the extremes among them, or floats of moderate size."""
    dtype = NUMPY_TYPES[name]
    if name == "int1":
        return rng.random(shape) < 0.5
    if name not in INTEGERS:
        return (rng.standard_normal(shape) * 4).astype(dtype)
    limits = np.iinfo(dtype)
    values = rng.integers(limits.min, limits.max, shape, dtype, endpoint=True)
    values >>= rng.integers(0, limits.bits, shape).astype(dtype) * (rng.random(shape) < 0.5)
    edges = np.array([limits.min, limits.max, 0, 1], dtype)[: values.size]
    values.flat[rng.choice(values.size, len(edges), replace=False)] = edges
    return values
