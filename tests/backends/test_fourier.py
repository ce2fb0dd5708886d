"""Native Fourier transforms: every radix and method, at every width of vector."""

import numpy as np
import pytest

import tapeflow as tf
from tapeflow._src.backends.cpu import target
from tapeflow._src.backends.cpu.program import compile_program
from tapeflow._src.ir.arrays import from_numpy, to_numpy
from tapeflow._src.ir.interpreter import build
from tapeflow._src.primitives import fourier

pytestmark = pytest.mark.usefixtures("forbid_references")

# A batch, and lengths. Beyond 61 a prime needs a convolution, and a long signal becomes a matrix.
SHAPES = [(19, (n,)) for n in (*range(1, 19), 30, 61, 64, 67, 128, 134, 154, 243, 625, 1024)]
SHAPES += [(1, (n,)) for n in (256, 600, 1009, 2018, 2187, 1 << 15)]
SHAPES += [(5, (4100,)), (3, (6, 5)), (2, (67, 36)), (1, (300, 2)), (2, (3, 1, 8)), (1, (4, 9, 7))]


def transformed(primitive, x, lengths):
    tensor = from_numpy(x)
    graph = build(lambda x: [primitive(x, lengths)], [tensor.type])
    return to_numpy(compile_program(graph)(tensor)[0])


@pytest.mark.parametrize("vector_bytes", [16, 32, 64])
@pytest.mark.parametrize("dtype", [np.complex64, np.complex128])
def test_transforms_are_within_a_few_roundings(dtype, vector_bytes):
    rng = np.random.default_rng(0)
    for batch, lengths in SHAPES:
        z = (rng.normal(size=(batch, *lengths, 2)) @ [1, 1j]).astype(dtype)
        half = z[..., : lengths[-1] // 2 + 1]
        cases = {fourier.fft: z, fourier.ifft: z, fourier.rfft: z.real, fourier.irfft: half}
        for primitive, x in cases.items():
            wide = x.astype(np.result_type(x, np.longdouble))
            want = getattr(np.fft, f"{primitive.name}n")(wide, lengths, range(-len(lengths), 0))
            with target.overridden(target.like_host(vector_bytes, 32)):
                got = transformed(primitive, np.ascontiguousarray(x), lengths)
            error = np.linalg.norm(got - want) / np.linalg.norm(want)
            assert error < 4 * np.finfo(dtype).eps, (primitive, batch, lengths)


def test_a_nan_stays_in_its_own_signal():
    x = np.ones((5, 12), np.float32)
    x[2, 3] = np.nan
    spoiled = np.isnan(tf.signal.rfft(x).numpy()).any(1)
    assert spoiled.tolist() == [False, False, True, False, False]
