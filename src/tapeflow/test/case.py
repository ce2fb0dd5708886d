"""A base class for tests of numerical code."""

import contextlib
import functools
import operator
import random
import tempfile
import unittest
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from tapeflow._src._native import VariableBase
from tapeflow._src.dispatch.convert import to_tensor
from tapeflow._src.dispatch.scopes import executing_eagerly
from tapeflow._src.graph_mode.graph import reset_default_graph
from tapeflow._src.graph_mode.operation import default_sessions
from tapeflow._src.graph_mode.session import Session
from tapeflow._src.ir import dtypes
from tapeflow._src.ir.types import Tensor
from tapeflow._src.ops.random.streams import set_seed
from tapeflow._src.util import nest
from tapeflow._src.util.errors import OpError

_SEED = 0


def evaluate(tensors: Any) -> Any:
    """Returns a nest with NumPy values for its tensors. In a graph, a session computes them."""
    if not executing_eagerly():
        return (default_sessions.stack[-1] if default_sessions.stack else Session()).run(tensors)
    return nest.map_structure(lambda x: x.numpy() if hasattr(x, "numpy") else x, tensors)


def _to_array(value: Any) -> np.ndarray:
    if any(isinstance(leaf, Tensor | VariableBase) for leaf in nest.flatten(value)):
        value = nest.map_structure(
            lambda x: evaluate(x) if isinstance(x, Tensor | VariableBase) else x, value
        )
    array = np.asarray(value)
    if array.dtype.kind in "SU":
        return np.asarray(to_tensor(array))
    return array.astype(np.float32) if array.dtype.name == "bfloat16" else array


def _comparison(holds: Callable[..., Any], relation: str) -> Callable[..., None]:
    def check(self: "TestCase", a: Any, comparison_target: Any) -> None:
        a, target = _to_array(a), _to_array(comparison_target)
        self.assertTrue(holds(a, target).all(), f"not all of {a} are {relation} {target}")

    check.__doc__ = f"Fails unless every element is {relation} the target."
    return check


class TestCase(unittest.TestCase):
    """Adds assertions on tensors and arrays. Each test starts with the same random seeds."""

    def setUp(self) -> None:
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
        """Returns a directory that lasts as long as this test."""
        return self._temp_dir

    def session(self, graph: Any = None, config: Any = None, use_gpu: bool = True) -> Any:
        """Returns a context in which `graph` and a new session of it are the defaults."""
        return Session(graph=graph, config=config)

    @contextlib.contextmanager
    def cached_session(
        self, graph: Any = None, config: Any = None, use_gpu: bool = True
    ) -> Iterator[Any]:
        """Like `session`, but the session and its variables last as long as this test."""
        if "_session" not in vars(self):
            self._session = self.session(graph, config)
            self.addCleanup(self._session.close)
        if graph not in (None, self._session.graph):
            raise ValueError("the cached session belongs to another graph")
        with self._session.graph.as_default(), self._session.as_default():
            yield self._session

    def _array_pairs(self, a: Any, b: Any, msg: Any, path: str = "") -> Iterator[Any]:
        """The arrays to compare, found inside dicts and ragged lists, with a message for each."""
        a, b = (x._asdict() if hasattr(x, "_asdict") and _keyed(a, b) else x for x in (a, b))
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
        self, a: Any, b: Any, rtol: float = 1e-6, atol: float = 1e-6, msg: Any = None
    ) -> None:
        """Fails unless the shapes are equal and `|a - b| <= atol + rtol * |b|`. NaN equals NaN."""
        for x, y, where in self._array_pairs(a, b, msg):
            np.testing.assert_allclose(x, y, rtol, atol, err_msg=where)

    def assertAllCloseAccordingToType(
        self,
        a: Any,
        b: Any,
        rtol: float = 1e-6,
        atol: float = 1e-6,
        float_rtol: float = 1e-6,
        float_atol: float = 1e-6,
        half_rtol: float = 1e-3,
        half_atol: float = 1e-3,
        bfloat16_rtol: float = 1e-2,
        bfloat16_atol: float = 1e-2,
        msg: Any = None,
    ) -> None:
        """Like `assertAllClose`, with the widest tolerances that a dtype of `a` or `b` has."""
        limits = {
            dtypes.float32: (float_rtol, float_atol),
            dtypes.float16: (half_rtol, half_atol),
            dtypes.bfloat16: (bfloat16_rtol, bfloat16_atol),
        }
        found = {dtypes.as_dtype(x.dtype) for x in nest.flatten([a, b]) if hasattr(x, "dtype")}
        rtol, atol = np.max([(rtol, atol), *(limits.get(d.real_dtype, (0, 0)) for d in found)], 0)
        self.assertAllClose(a, b, rtol, atol, msg)

    def assertAllEqual(self, a: Any, b: Any, msg: Any = None) -> None:
        """Fails unless the shapes and all elements are equal. NaN equals NaN."""
        for x, y, where in self._array_pairs(a, b, msg):
            np.testing.assert_array_equal(x, y, err_msg=where)

    def assertNotAllClose(
        self, a: Any, b: Any, rtol: float = 1e-6, atol: float = 1e-6, msg: Any = None
    ) -> None:
        """Fails if `assertAllClose` does not."""
        with self.assertRaises(AssertionError, msg=msg or "all elements are close"):
            self.assertAllClose(a, b, rtol, atol)

    def assertNotAllEqual(self, a: Any, b: Any, msg: Any = None) -> None:
        """Fails if `assertAllEqual` does not."""
        with self.assertRaises(AssertionError, msg=msg or "all elements are equal"):
            self.assertAllEqual(a, b)

    assertAllGreater = _comparison(operator.gt, "greater than")  # noqa: N815
    assertAllGreaterEqual = _comparison(operator.ge, "at least")  # noqa: N815
    assertAllLess = _comparison(operator.lt, "less than")  # noqa: N815
    assertAllLessEqual = _comparison(operator.le, "at most")  # noqa: N815

    def assertAllInRange(
        self,
        target: Any,
        lower_bound: Any,
        upper_bound: Any,
        open_lower_bound: bool = False,
        open_upper_bound: bool = False,
    ) -> None:
        """Fails unless every element is between the bounds."""
        target = _to_array(target)
        (self.assertAllGreater if open_lower_bound else self.assertAllGreaterEqual)(
            target, lower_bound
        )
        (self.assertAllLess if open_upper_bound else self.assertAllLessEqual)(target, upper_bound)

    def assertAllInSet(self, target: Any, expected_set: Any) -> None:
        """Fails unless every element is one of `expected_set`."""
        others = np.setdiff1d(_to_array(target), _to_array(list(expected_set)))
        self.assertFalse(others.size, f"{others} are not in {expected_set}")

    def assertNear(self, f1: Any, f2: Any, err: float, msg: Any = None) -> None:
        """Fails unless two numbers are at most `err` apart."""
        self.assertAlmostEqual(_to_array(f1).item(), _to_array(f2).item(), msg=msg, delta=err)

    def assertArrayNear(self, farray1: Any, farray2: Any, err: float, msg: Any = None) -> None:
        """Fails unless each pair of elements is at most `err` apart."""
        self.assertAllClose(farray1, farray2, 0, err, msg)

    def assertNDArrayNear(self, ndarray1: Any, ndarray2: Any, err: float, msg: Any = None) -> None:
        """Fails unless the norm of the difference is below `err`."""
        self.assertLess(np.linalg.norm(_to_array(ndarray1) - _to_array(ndarray2)), err, msg)

    def assertShapeEqual(self, input_a: Any, input_b: Any, msg: Any = None) -> None:
        """Fails unless two arrays or tensors have the same shape."""
        self.assertEqual(list(input_a.shape), list(input_b.shape), msg)

    def assertDTypeEqual(self, target: Any, expected_dtype: Any) -> None:
        """Fails unless `target` has the dtype."""
        dtype = target.dtype if hasattr(target, "dtype") else _to_array(target).dtype
        self.assertEqual(dtypes.as_dtype(dtype), dtypes.as_dtype(expected_dtype))

    @contextlib.contextmanager
    def assertRaisesOpError(self, expected_err_re_or_predicate: Any) -> Iterator[None]:
        """Fails unless the block raises an OpError that matches a pattern or a predicate."""
        with self.assertRaises(OpError) as caught:
            yield
        if callable(expected_err_re_or_predicate):
            self.assertTrue(expected_err_re_or_predicate(caught.exception), caught.exception)
        else:
            self.assertRegex(str(caught.exception), expected_err_re_or_predicate)


def _keyed(*values: Any) -> bool:
    return all(isinstance(x, Mapping) or hasattr(x, "_asdict") for x in values)
