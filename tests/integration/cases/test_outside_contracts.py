"""What the libraries, formats and launchers that tapeflow uses really promise."""

import collections
import ctypes
import json
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest

import tapeflow as tf
from tapeflow import curvature


def run(code, *launcher, **env):
    command = [*launcher, sys.executable, "-c", code]
    return subprocess.run(
        command, env=os.environ | env, capture_output=True, text=True, timeout=180
    )


# llvmlite

FAR_APART = """
import ctypes, mmap, numpy as np, tapeflow as tf
x = np.linspace(-1, 1, 40, dtype="f")
tf.tanh(x)
data = np.empty(5 << 30, np.uint8)  # Never touched, so it takes no memory.
pages = [mmap.mmap(-1, 1)]
while ctypes.addressof(ctypes.c_char.from_buffer(pages[-1])) > data.ctypes.data:
    pages.append(mmap.mmap(-1, 1))
pages[0].close()  # One page is free above the array. All others are below it.
assert np.allclose(tf.exp(x), np.exp(x))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's order of mappings")
def test_kernels_link_beside_a_large_array():
    done = run(FAR_APART)
    assert done.returncode == 0, done.stderr


# SciPy


def hessian_of(matrix):
    a = tf.constant(matrix)

    def loss(w, _):
        return 0.5 * tf.reduce_sum(w * tf.linalg.matvec(a, w))

    return curvature.Hessian(loss, tf.ones_like(a[0]), [np.zeros(1)], progress=False)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_smallest_eigenvalue_with_a_dead_parameter(dtype):
    hessian = hessian_of(np.diag(np.r_[0, np.linspace(1, 2, 99)]).astype(dtype))
    assert abs(float(hessian.eigh(1, "SA")[0][0])) < 1e-3


def test_top_eigenvalues_of_softmax_regression_repeat():
    random = np.random.default_rng(0)
    x = random.normal(size=(200, 20)) * np.linspace(0.2, 1, 20)
    x[:, -1] *= 3

    def loss(w, batch):
        losses = tf.nn.sparse_softmax_cross_entropy_with_logits(batch[1], batch[0] @ w)
        return tf.reduce_mean(losses)

    batches = [(x, random.integers(0, 10, 200))]
    hessian = curvature.Hessian(loss, tf.zeros([20, 10], tf.float64), batches, progress=False)
    expected = np.linalg.eigvalsh(hessian.dense())[::-1]
    for k in range(2, 10):
        np.testing.assert_allclose(hessian.eigh(k)[0], expected[:k], 1e-2)


def test_eigh_keeps_its_tolerance_on_a_small_loss():
    matrix = np.diag(np.linspace(0.1, 1, 200) * 1e-8).astype("f")
    values, vectors = (x.numpy() for x in hessian_of(matrix).eigh(3))
    residuals = np.linalg.norm(matrix @ vectors - vectors * values, axis=0) / values
    assert residuals.max() < 2 * np.sqrt(np.finfo("f").eps)


def test_solve_with_a_singular_matrix_does_not_blame_the_model():
    hessian = hessian_of(np.diag(np.r_[np.zeros(50), np.linspace(1, 2, 150)]))
    with pytest.raises(curvature.ConvergenceError):
        hessian.solve(np.ones(200))


@pytest.mark.parametrize("scale", [1e-25, 1e-20])
def test_solve_with_a_tiny_right_side(scale):
    diagonal = np.linspace(0.1, 1, 200, dtype="f")
    x = hessian_of(np.diag(diagonal)).solve(np.full(200, scale, "f"))
    np.testing.assert_allclose(x, scale / diagonal, 1e-2)


# DLPack and the buffer protocol


def test_a_dlpack_copy_is_flagged_as_one():
    capsule = tf.ones([3]).__dlpack__(max_version=(1, 0), copy=True)
    pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
        ("PyCapsule_GetPointer", ctypes.pythonapi)
    )
    assert ctypes.c_uint64.from_address(pointer(capsule, b"dltensor_versioned") + 24).value & 2


def test_a_dlpack_copy_can_be_written():
    assert np.from_dlpack(tf.ones([3]), copy=True).flags.writeable


def test_a_string_tensor_does_not_give_out_its_pointers():
    import io

    with pytest.raises((BufferError, TypeError)):
        io.BytesIO().write(tf.constant(["abc", "de"]))


# safetensors


def test_a_checkpoint_that_was_written_can_be_read(tmp_path):
    checkpoint = tf.train.Checkpoint(**{"__metadata__": tf.Variable(1.0)})
    try:
        path = checkpoint.write(tmp_path / "model")
    except ValueError:
        return  # Refusing the reserved name would do.
    checkpoint.read(path).assert_consumed()


def test_a_sound_float8_file_is_not_called_damaged(tmp_path):
    header = json.dumps({"a": {"dtype": "F8_E4M3", "shape": [2], "data_offsets": [0, 2]}}).encode()
    (path := tmp_path / "a.safetensors").write_bytes(
        len(header).to_bytes(8, "little") + header + b"\0\0"
    )
    module = tf.Module()
    module.a = tf.Variable([1.0, 1.0])
    try:
        tf.models.load_weights(module, path)
    except Exception as error:
        assert not isinstance(error, tf.errors.DataLossError), error
    else:
        assert module.a.numpy().tolist() == [0, 0]


# optree


def test_a_subclass_of_defaultdict_is_a_nest():
    class Counts(collections.defaultdict):
        pass

    assert tf.nest.map_structure(lambda x: x + 1, Counts(int, a=1)) == {"a": 2}


# MPI


def test_ranks_are_found_when_hydra_uses_a_port():
    pytest.importorskip("mpi4py")
    mpiexec = shutil.which("mpiexec.hydra", path=os.path.dirname(sys.executable))
    if not mpiexec:
        pytest.skip("needs MPICH")
    code = "from tapeflow import distribute; assert distribute.size() == 2"
    done = run(code, mpiexec, "-pmi-port", "-n", "2")
    assert done.returncode == 0, done.stderr


def test_curvature_imports_in_independent_slurm_tasks():
    """`srun -n 4 python sweep.py` starts four tasks, which need not be an MPI job."""
    done = run("import tapeflow.curvature", SLURM_STEP_NUM_TASKS="4", SLURM_PROCID="0")
    assert done.returncode == 0, done.stderr
