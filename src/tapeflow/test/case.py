"""A base class for tests of numerical code."""

from __future__ import annotations

import contextlib
import functools
import operator
import random
import tempfile
import unittest
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from tapeflow._src._native import VariableBase
from tapeflow._src.dispatch.aliases import DTypeLike, Nest, TensorLike
from tapeflow._src.dispatch.convert import is_wrapper, to_tensor
from tapeflow._src.dispatch.scopes import executing_eagerly
from tapeflow._src.graph_mode.graph import OperationGraph, reset_default_graph
from tapeflow._src.graph_mode.operation import Feeds, Fetch, graph_of
from tapeflow._src.graph_mode.session import Session
from tapeflow._src.ir import arrays, dtypes
from tapeflow._src.ir.composites import CompositeTensor
from tapeflow._src.ir.types import Tensor
from tapeflow._src.ops.ragged.tensor import RaggedTensor
from tapeflow._src.ops.random.streams import set_seed
from tapeflow._src.state.variables import Variable
from tapeflow._src.util import nest
from tapeflow._src.util.errors import OpError
from tapeflow.test.checks import session_or_new

_SEED = 0
_Shaped = Tensor | Variable | np.ndarray


def evaluate(tensors: Nest[Fetch]) -> Any:
    """Computes the values of tensors, eagerly or in a `tf.Graph`.

    In a graph it uses the default session, or else a new one.

    Args:
        tensors: A tensor or variable, or a nest of them.

    Returns:
        The same nest, with NumPy values.
    """
    if not executing_eagerly() and not all(type(x) is Tensor for x in nest.flatten(tensors, True)):
        return session_or_new().run(tensors)
    return _as_numpy(tensors)


def _as_numpy(tensors: Nest[Fetch]) -> Any:
    return nest.map_structure(_evaluated, tensors)


def _evaluated(leaf: Any) -> object:
    """A sparse or ragged tensor stays as it is, as in a session."""
    return (
        leaf.numpy() if hasattr(leaf, "numpy") and not isinstance(leaf, CompositeTensor) else leaf
    )


class _EagerSession(Session):
    """A session that fetches eager values too, so that a test runs eagerly or in a graph."""

    def run(
        self,
        fetches: Nest[Fetch],
        feed_dict: Feeds | None = None,
        options: object = None,
        run_metadata: None = None,
    ) -> Any:
        leaves = nest.flatten(fetches, expand_composites=True)
        in_graph = any(isinstance(x, str) or graph_of(x) is not None for x in leaves)
        if feed_dict or in_graph or not executing_eagerly():
            return super().run(fetches, feed_dict, options, run_metadata)
        return _as_numpy(fetches)


def _to_array(value: TensorLike) -> np.ndarray:
    if is_wrapper(value):
        value = to_tensor(value)
    if any(isinstance(leaf, Tensor | VariableBase) for leaf in nest.flatten(value)):
        value = nest.map_structure(
            lambda x: evaluate(x) if isinstance(x, Tensor | VariableBase) else x, value
        )
    array = np.asarray(value)
    if array.dtype.kind in "SU":
        return arrays.to_array(array)
    return array.astype(np.float32) if array.dtype.name == "bfloat16" else array


def _comparison(
    holds: Callable[[np.ndarray, np.ndarray], np.ndarray], relation: str
) -> Callable[..., None]:
    def check(self: TestCase, a: TensorLike, comparison_target: TensorLike) -> None:
        a, target = _to_array(a), _to_array(comparison_target)
        self.assertTrue(holds(a, target).all(), f"not all of {a} are {relation} {target}")

    check.__doc__ = f"""Fails unless every element is {relation} the target.

    Args:
        a: A tensor or an array.
        comparison_target: A number, or an array that broadcasts with `a`.
    """
    return check


class TestCase(unittest.TestCase):
    """A `unittest.TestCase` with assertions on tensors and arrays.

    Each test starts with the same random seeds, and with an empty default graph.

    Args:
        methodName: The test method to run. A test runner passes it.

    Examples:
        >>> class SquareTest(tf.test.TestCase):
        ...     def test_values(self):
        ...         self.assertAllClose(tf.square([2.0, 3.0]), [4.0, 9.0])
        >>> SquareTest("test_values").run().wasSuccessful()
        True
    """

    def setUp(self) -> None:
        """Seeds Python, NumPy and tapeflow, and resets the default graph. Overrides call it."""
        super().setUp()
        random.seed(_SEED)
        np.random.seed(_SEED)
        reset_default_graph()
        set_seed(_SEED)

    evaluate = staticmethod(evaluate)

    @functools.cached_property
    def _temp_dir(self) -> str:
        return self.enterContext(tempfile.TemporaryDirectory())

    def get_temp_dir(self) -> str:
        """Gives the test a directory, which is removed when the test ends.

        Returns:
            Its path, which is the same for every call in one test.
        """
        return self._temp_dir

    def session(
        self, graph: OperationGraph | None = None, config: object = None, use_gpu: bool = True
    ) -> Session:
        """Makes a new session, for a `with` block in which it and its graph are the defaults.

        Args:
            graph: The graph to run. By default, the default graph.
            config: Has no effect.
            use_gpu: Has no effect.

        Returns:
            The session.
        """
        return Session(graph=graph, config=config)

    @contextlib.contextmanager
    def cached_session(
        self, graph: OperationGraph | None = None, config: object = None, use_gpu: bool = True
    ) -> Iterator[Session]:
        """Like `session`, but the session and its variables last as long as this test.

        Eager code stays eager in the block unless `graph` is given, and the session's `run` gives
        the values of its tensors.

        Args:
            graph: The graph to run. By default, the default graph.
            config: Has no effect.
            use_gpu: Has no effect.

        Returns:
            A context manager that gives the same session each time.

        Raises:
            ValueError: If an earlier call was for another graph.
        """
        if "_session" not in vars(self):
            self._session = _EagerSession(graph=graph, config=config)
            self.addCleanup(self._session.close)
        if graph not in (None, self._session.graph):
            raise ValueError("the cached session belongs to another graph")
        stays_eager = executing_eagerly() and graph is None
        scope = contextlib.nullcontext() if stays_eager else self._session.graph.as_default()
        with scope, self._session.as_default():
            yield self._session

    def _array_pairs(
        self, a: Any, b: Any, msg: str | None, path: str = ""
    ) -> Iterator[tuple[np.ndarray, np.ndarray, str]]:
        """The arrays to compare, found inside dicts and ragged lists, with a message for each."""
        a, b = (x._asdict() if hasattr(x, "_asdict") and _keyed(a, b) else x for x in (a, b))
        a, b = (evaluate(x).to_list() if isinstance(x, RaggedTensor) else x for x in (a, b))
        where = f"{f'at {path} ' if path else ''}{msg or ''}"
        if isinstance(a, Mapping) or isinstance(b, Mapping):
            self.assertTrue(_keyed(a, b), f"only one of the two is a dict {where}")
            self.assertEqual(set(a), set(b), where)
            keys: Any = list(a)
        elif all(isinstance(x, list | tuple) for x in (a, b)) and not all(map(np.isscalar, a)):
            self.assertEqual(len(a), len(b), f"the lengths differ {where}")
            keys = range(len(a))
        else:
            a, b, keys = _to_array(a), _to_array(b), ()
            self.assertEqual(a.shape, b.shape, f"the shapes differ {where}")
            yield a, b, where
        for key in keys:
            yield from self._array_pairs(a[key], b[key], msg, f"{path}[{key!r}]")

    def assertAllClose(
        self,
        a: Nest[TensorLike],
        b: Nest[TensorLike],
        rtol: float = 1e-6,
        atol: float = 1e-6,
        msg: str | None = None,
    ) -> None:
        """Fails unless the shapes are equal and `|a - b| <= atol + rtol * |b|`. NaN equals NaN.

        Args:
            a: A tensor, an array or a number, or a nest of them.
            b: The expected values, in the same structure.
            rtol: The tolerance relative to `b`.
            atol: The absolute tolerance.
            msg: Text to add to the failure.
        """
        for x, y, where in self._array_pairs(a, b, msg):
            np.testing.assert_allclose(x, y, rtol, atol, err_msg=where)

    def assertAllCloseAccordingToType(
        self,
        a: Nest[TensorLike],
        b: Nest[TensorLike],
        rtol: float = 1e-6,
        atol: float = 1e-6,
        float_rtol: float = 1e-6,
        float_atol: float = 1e-6,
        half_rtol: float = 1e-3,
        half_atol: float = 1e-3,
        bfloat16_rtol: float = 1e-2,
        bfloat16_atol: float = 1e-2,
        msg: str | None = None,
    ) -> None:
        """Like `assertAllClose`, with the widest tolerances that a dtype of `a` or `b` has.

        Args:
            a: A tensor, an array or a number, or a nest of them.
            b: The expected values, in the same structure.
            rtol: The least relative tolerance, for any dtype.
            atol: The least absolute tolerance, for any dtype.
            float_rtol: The relative tolerance for float32 and complex64.
            float_atol: The absolute tolerance for those.
            half_rtol: The relative tolerance for float16.
            half_atol: The absolute tolerance for float16.
            bfloat16_rtol: The relative tolerance for bfloat16.
            bfloat16_atol: The absolute tolerance for bfloat16.
            msg: Text to add to the failure.
        """
        limits = {
            dtypes.float32: (float_rtol, float_atol),
            dtypes.float16: (half_rtol, half_atol),
            dtypes.bfloat16: (bfloat16_rtol, bfloat16_atol),
        }
        found = {dtypes.as_dtype(x.dtype) for x in nest.flatten([a, b]) if hasattr(x, "dtype")}
        rtol, atol = np.max([(rtol, atol), *(limits.get(d.real_dtype, (0, 0)) for d in found)], 0)
        self.assertAllClose(a, b, rtol, atol, msg)

    def assertAllEqual(
        self, a: Nest[TensorLike], b: Nest[TensorLike], msg: str | None = None
    ) -> None:
        """Fails unless the shapes and all elements are equal. NaN equals NaN.

        Args:
            a: A tensor, an array or a number, or a nest of them.
            b: The expected values, in the same structure.
            msg: Text to add to the failure.
        """
        for x, y, where in self._array_pairs(a, b, msg):
            np.testing.assert_array_equal(x, y, err_msg=where)

    def assertNotAllClose(
        self,
        a: Nest[TensorLike],
        b: Nest[TensorLike],
        rtol: float = 1e-6,
        atol: float = 1e-6,
        msg: str | None = None,
    ) -> None:
        """Fails if `assertAllClose` does not.

        Args:
            a: A tensor, an array or a number, or a nest of them.
            b: The values that it should differ from.
            rtol: The tolerance relative to `b`.
            atol: The absolute tolerance.
            msg: Text to add to the failure.
        """
        with self.assertRaises(AssertionError, msg=msg or "all elements are close"):
            self.assertAllClose(a, b, rtol, atol)

    def assertNotAllEqual(
        self, a: Nest[TensorLike], b: Nest[TensorLike], msg: str | None = None
    ) -> None:
        """Fails if `assertAllEqual` does not.

        Args:
            a: A tensor, an array or a number, or a nest of them.
            b: The values that it should differ from.
            msg: Text to add to the failure.
        """
        with self.assertRaises(AssertionError, msg=msg or "all elements are equal"):
            self.assertAllEqual(a, b)

    assertAllGreater = _comparison(operator.gt, "greater than")  # noqa: N815
    assertAllGreaterEqual = _comparison(operator.ge, "at least")  # noqa: N815
    assertAllLess = _comparison(operator.lt, "less than")  # noqa: N815
    assertAllLessEqual = _comparison(operator.le, "at most")  # noqa: N815

    def assertAllInRange(
        self,
        target: TensorLike,
        lower_bound: TensorLike,
        upper_bound: TensorLike,
        open_lower_bound: bool = False,
        open_upper_bound: bool = False,
    ) -> None:
        """Fails unless every element is between the bounds. NaN is not.

        Args:
            target: A tensor or an array.
            lower_bound: The least value allowed.
            upper_bound: The greatest value allowed.
            open_lower_bound: Whether the lower bound itself is excluded.
            open_upper_bound: Whether the upper bound itself is excluded.
        """
        target = _to_array(target)
        (self.assertAllGreater if open_lower_bound else self.assertAllGreaterEqual)(
            target, lower_bound
        )
        (self.assertAllLess if open_upper_bound else self.assertAllLessEqual)(target, upper_bound)

    def assertAllInSet(self, target: TensorLike, expected_set: Iterable[TensorLike]) -> None:
        """Fails unless every element is one of `expected_set`.

        Args:
            target: A tensor or an array.
            expected_set: The values allowed.
        """
        others = np.setdiff1d(_to_array(target), _to_array(list(expected_set)))
        self.assertFalse(others.size, f"{others} are not in {expected_set}")

    def assertNear(
        self, f1: TensorLike, f2: TensorLike, err: float, msg: str | None = None
    ) -> None:
        """Fails unless two numbers are at most `err` apart.

        Args:
            f1: A number, or a tensor with one element.
            f2: Another.
            err: The greatest difference allowed.
            msg: Text to add to the failure.
        """
        self.assertAlmostEqual(_to_array(f1).item(), _to_array(f2).item(), msg=msg, delta=err)

    def assertArrayNear(
        self, farray1: TensorLike, farray2: TensorLike, err: float, msg: str | None = None
    ) -> None:
        """Fails unless each pair of elements is at most `err` apart.

        Args:
            farray1: A tensor, an array or a list.
            farray2: Another, of the same shape.
            err: The greatest difference allowed.
            msg: Text to add to the failure.
        """
        self.assertAllClose(farray1, farray2, 0, err, msg)

    def assertNDArrayNear(
        self, ndarray1: TensorLike, ndarray2: TensorLike, err: float, msg: str | None = None
    ) -> None:
        """Fails unless the Euclidean norm of the difference is below `err`.

        Args:
            ndarray1: A tensor or an array.
            ndarray2: Another, which broadcasts with it.
            err: The bound on the norm.
            msg: Text to add to the failure.
        """
        self.assertLess(np.linalg.norm(_to_array(ndarray1) - _to_array(ndarray2)), err, msg)

    def assertShapeEqual(self, input_a: _Shaped, input_b: _Shaped, msg: str | None = None) -> None:
        """Fails unless two arrays or tensors have the same static shape.

        Args:
            input_a: A tensor, a variable or an array.
            input_b: Another.
            msg: Text to add to the failure.
        """
        self.assertEqual(list(input_a.shape), list(input_b.shape), msg)

    def assertDTypeEqual(self, target: TensorLike, expected_dtype: DTypeLike) -> None:
        """Fails unless `target` has the dtype.

        Args:
            target: A tensor or an array. Python numbers have the dtype that NumPy gives them.
            expected_dtype: A dtype of tapeflow or of NumPy.
        """
        dtype = target.dtype if hasattr(target, "dtype") else _to_array(target).dtype
        self.assertEqual(dtypes.as_dtype(dtype), dtypes.as_dtype(expected_dtype))

    @contextlib.contextmanager
    def assertRaisesOpError(
        self, expected_err_re_or_predicate: str | Callable[[OpError], bool]
    ) -> Iterator[None]:
        """Fails unless a `with` block raises a matching OpError.

        Args:
            expected_err_re_or_predicate: A regular expression to search the message for, or a
                predicate on the error.

        Returns:
            A context manager.
        """
        with self.assertRaises(OpError) as caught:
            yield
        if callable(expected_err_re_or_predicate):
            self.assertTrue(expected_err_re_or_predicate(caught.exception), caught.exception)
        else:
            self.assertRegex(str(caught.exception), expected_err_re_or_predicate)


def _keyed(*values: object) -> bool:
    """Whether all values are mappings or named tuples."""
    return all(isinstance(x, Mapping) or hasattr(x, "_asdict") for x in values)
