"""A user's function of parameters and one example, with the blocks that its graph shows."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

import tapeflow as tf
from tapeflow import func
from tapeflow._src._native import VariableBase
from tapeflow._src.dispatch.tracing import Traced
from tapeflow._src.ir.composites import holds_composite
from tapeflow._src.ir.types import Tensor, TensorType
from tapeflow._src.primitives import layout
from tapeflow._src.primitives.elementwise import cast
from tapeflow._src.state.nests import ParameterNest, TensorNest
from tapeflow._src.util import nest
from tapeflow._src.util.cache import remember
from tapeflow.curvature.batches import Signature, distinct_examples, unpack
from tapeflow.curvature.coordinates import as_real, common_dtype, from_real, real_parts, real_type
from tapeflow.curvature.gradients import Gradients, Outer
from tapeflow.curvature.memory import total_bytes
from tapeflow.curvature.passes import SIGNATURE_LIMIT
from tapeflow.curvature.staging import Model, all_nodes, for_each_shape, trace_read_only
from tapeflow.curvature.taps import Use, find_uses, replay_with_probes
from tapeflow.curvature.views import Block, View, is_partition
from tapeflow.func.parameters import Parameters, substituted

RANDOM_MODEL = (
    "the model is random from call to call, so its curvature is not one matrix; turn dropout off "
    "with training=False, or draw the noise beforehand and put it in the batches"
)
TRIED_EXAMPLES = 4  # Enough to show that examples affect each other.


def has_plain_leaves(params: ParameterNest) -> bool:
    """Whether each parameter can be one input of a graph."""
    variables = [id(x) for x in Parameters(params).leaves if isinstance(x, VariableBase)]
    return not holds_composite(params) and len(set(variables)) == len(variables)


class Parts:
    """How the parameters divide into blocks, and into *loose* parameters, which have none."""

    def __init__(self, types: Sequence[TensorType], found: Iterable[Use | int]) -> None:
        self.types, others = list(types), set()
        self._places: dict[Hashable, tuple[int, bool]] = {}
        uses: list[list[Use]] = [[] for _ in types]
        for use in found:
            if isinstance(use, int):
                others.add(use)
            else:
                uses[use.block.parameter].append(use)
        self.blocks: list[Block] = []
        self.loose: list[int] = []
        for parameter, own in enumerate(uses):
            blocks: dict[Hashable, Block] = {}
            for block in (use.block for use in own):
                if block.transposed_key not in blocks:
                    blocks.setdefault(block.key, block)
            if blocks and parameter not in others and is_partition(list(blocks.values())):
                self.blocks += blocks.values()
            else:
                self.loose.append(parameter)
        for i, block in enumerate(self.blocks):
            self._places |= {block.transposed_key: (i, True), block.key: (i, False)}
        loose = set(self.loose)
        factored = [use for own in uses for use in own if use.block.parameter not in loose]
        # The blocks and orientations that occur, and those in which rows are looked up.
        self.used = {self.place(use) for use in factored}
        self.looked_up = {self.place(use) for use in factored if use.is_lookup}

    def place(self, use: Use) -> tuple[int, bool]:
        """The number of a use's block, and whether the use has it transposed."""
        return self._places[use.block.key]

    def allows(self, use: Use | int) -> bool:
        if isinstance(use, int):
            return False
        return self._places.get(use.block.key) in (self.looked_up if use.is_lookup else self.used)

    @property
    def dims(self) -> list[tuple[int, ...]]:
        """The shape of each part."""
        return [*(block.dims for block in self.blocks), *(self.types[i].dims for i in self.loose)]

    def split(self, rows: Tensor) -> list[Tensor]:
        """A stack for each part, from vectors in rows."""
        stacks = real_parts(rows, self.types)
        blocks = [block.take(stacks[block.parameter]) for block in self.blocks]
        return [*blocks, *(stacks[i] for i in self.loose)]

    def join(self, parts: Sequence[Tensor]) -> Tensor:
        """The inverse of `split`."""
        stacks = dict(zip(self.loose, parts[len(self.blocks) :], strict=True))
        for block, part in zip(self.blocks, parts, strict=False):
            placed, earlier = block.place(part), stacks.get(block.parameter)
            stacks[block.parameter] = placed if earlier is None else earlier + placed
        ordered = (stacks[i] for i in range(len(self.types)))
        return layout.concat([layout.flatten_axes(x, 1, len(x.dims)) for x in ordered], 1)

    def vector(self, parts: Sequence[Tensor]) -> Tensor:
        """One vector, from a value for each part."""
        return self.join([part[None] for part in parts])[0]


class Outputs(NamedTuple):
    """How a row of real numbers stands for the outputs of one example."""

    structure: nest.Structure
    types: list[TensorType]  # Of each tensor, for a batch of one.

    @property
    def size(self) -> int:
        return sum(real_type(x).size for x in self.types)

    def split(self, rows: Tensor) -> list[Tensor]:
        return real_parts(rows, [real_type(x) for x in self.types])

    def join(self, stacks: Sequence[Tensor]) -> Tensor:
        return layout.concat([layout.flatten_axes(x, 1, len(x.dims)) for x in stacks], 1)

    def pack(self, rows: Tensor) -> TensorNest:
        """What the function returns for a whole batch, given a row for each example."""
        leaves = []
        for stack, like in zip(self.split(rows), self.types, strict=True):
            stack = from_real(cast(stack, like.dtype.real_dtype), like.dtype)
            leaves.append(layout.flatten_axes(stack, 0, 2) if like.dims else stack)
        packed: TensorNest = self.structure.unflatten(leaves)
        return packed


class _Example(NamedTuple):
    traced: Traced  # It takes the parameters as real tensors, and then a batch of one.
    found: list[Use | int]
    outputs: Outputs


class Linearized(NamedTuple):
    """The function at a batch."""

    rows: Tensor  # The outputs, with a row for each example.
    outputs: Outputs
    pull_back: Callable[[Tensor], Gradients]  # From a stack of cotangents of the rows.


class Network:
    """Traces a function on batches of one, and runs it on many with probes at its blocks."""

    def __init__(
        self,
        function: Model,
        params: ParameterNest,
        signatures: Iterable[Signature],
        parts: Parts | None = None,
    ) -> None:
        if not has_plain_leaves(params):
            raise TypeError("the parameters must be dense, and no variable may occur twice")
        self._function, self._params = function, params
        leaves = Parameters(params).leaves
        self.dtype, self._types = common_dtype(leaves), [real_type(x.type) for x in leaves]
        self._examples: dict[Signature, _Example] = {}
        found = [use for signature in signatures for use in self._example(signature).found]
        self.parts = parts or Parts(self._types, found)

    def _call(self, values: Sequence[Tensor], batch: TensorNest) -> TensorNest:
        """The function, at parameters that are given as real tensors."""
        parameters = Parameters(self._params)
        pairs = [
            (leaf, from_real(x, leaf.dtype))
            for leaf, x in zip(parameters.leaves, values, strict=True)
        ]
        tensors = {id(leaf): x for leaf, x in pairs if isinstance(leaf, Tensor)}
        leaves, structure = nest.split(parameters.value)
        params = structure.unflatten([tensors.get(id(leaf), leaf) for leaf in leaves])
        variables = [leaf for leaf, _ in pairs if isinstance(leaf, VariableBase)]
        given = [x for leaf, x in pairs if isinstance(leaf, VariableBase)]
        result: TensorNest = substituted(lambda: self._function(params, batch), variables, given)
        return result

    def _values(self) -> list[Tensor]:
        return [as_real(x) for x in Parameters(self._params).leaves]

    def _example(self, signature: Signature) -> _Example:
        signature = signature.resized(1)
        if signature not in self._examples:
            count = len(self._types)
            traced = trace_read_only(
                lambda *inputs: self._call(inputs[:count], signature.pack(inputs[count:])),
                [*self._types, *signature.types],
                RANDOM_MODEL,
            )
            graph = traced.graph
            if not all(traced.present) or not all(y.dtype.differentiable for y in graph.outputs):
                raise TypeError("the model's outputs must all be floats or complex numbers")
            if not all(y.type.concrete for y in graph.outputs):
                raise ValueError("the shapes of the model's outputs must not depend on the data")
            views = {x: View.of(i, x.dims) for i, x in enumerate(graph.inputs[:count])}
            outputs = Outputs(traced.structure, graph.output_types)
            example = _Example(traced, list(find_uses(graph, views)), outputs)
            remember(self._examples, signature, example, SIGNATURE_LIMIT)
        return self._examples[signature]

    def outputs(self, signature: Signature) -> Outputs:
        return self._example(signature).outputs

    def _uses(self, signature: Signature) -> list[Use]:
        """The uses of the blocks."""
        loose, uses = set(self.parts.loose), []
        for use in self._example(signature).found:
            if (use if isinstance(use, int) else use.block.parameter) in loose:
                continue
            if isinstance(use, int) or not self.parts.allows(use):
                raise ValueError(
                    "for this batch the model uses a parameter in another way than for those from "
                    "which its blocks were found; make the operator anew"
                )
            uses.append(use)
        return uses

    def bytes_needed(self, signature: Signature, forms_gradients: bool) -> tuple[int, int]:
        """Estimates for a batch: what its forward pass keeps, and what each cotangent adds."""
        example, uses = self._example(signature), self._uses(signature)
        values = total_bytes(example.traced.graph)
        inputs = sum(u.rows * u.block.size // u.block.dims[2] for u in uses if not u.is_lookup)
        cotangents = sum(use.rows * use.block.size // use.block.dims[1] for use in uses)
        cotangents += 2 * sum(self._types[i].size for i in self.parts.loose)
        cotangents += 3 * example.outputs.size
        if forms_gradients:  # One block at a time, and only where it has several rows.
            formed = [use.block.size for use in uses if use.rows > 1 and not use.is_lookup]
            cotangents += 2 * max(formed, default=0)
        kept, each = values + inputs * self.dtype.size, values // 2 + cotangents * self.dtype.size
        return signature.count * kept, signature.count * each

    def linearize(self, signature: Signature, batch: Sequence[Tensor]) -> Linearized:
        (traced, _, outputs), uses = self._example(signature), self._uses(signature)
        values, captures, count = self._values(), traced.captured_values(), signature.count

        def one(
            probes: Sequence[Tensor], loose: Sequence[Tensor], example: Sequence[Tensor]
        ) -> tuple[Tensor, list[Tensor]]:
            own = dict(enumerate(values)) | dict(zip(self.parts.loose, loose, strict=True))
            inputs = [*own.values(), *(x[None] for x in example), *captures]
            by_use = dict(zip(uses, probes, strict=True))
            results, heard = replay_with_probes(traced.graph, inputs, by_use)
            row = outputs.join([cast(as_real(y), self.dtype)[None] for y in results])[0]
            return row, [
                cast(heard[use], tf.int64 if use.is_lookup else self.dtype) for use in uses
            ]

        probes = [layout.full((count, *use.probe_dims), 0, self.dtype) for use in uses]
        # Each example has its own copy of a loose parameter, which gives it its own gradient.
        copies = [layout.broadcast(values[i], (count, *values[i].dims)) for i in self.parts.loose]
        if not probes and not copies:
            raise ValueError("for this batch the model uses none of the parameters")
        rows, pull, heard = func.vjp(
            lambda *given: func.vmap(one)(*given, list(batch)), probes, copies, has_aux=True
        )

        def pull_back(cotangents: Tensor) -> Gradients:
            if cotangents.dims[0] == 1:
                found = tf.nest.map_structure(lambda x: x[None], pull(cotangents[0]))
            else:
                found = func.vmap(pull)(cotangents)
            return Gradients(self._outers(uses, heard, found[0], cotangents.dims[:2]), found[1])

        return Linearized(rows, outputs, pull_back)

    def _outers(
        self,
        uses: Sequence[Use],
        inputs: Sequence[Tensor],
        cotangents: Sequence[Tensor],
        counts: Sequence[int],
    ) -> list[list[Outer]]:
        """For each block its uses, of which those of one kind are joined along their rows."""
        kinds: dict[tuple[int, bool, bool], list[int]] = {}
        for j, use in enumerate(uses):
            kinds.setdefault((*self.parts.place(use), use.is_lookup), []).append(j)
        outers: list[list[Outer]] = [[] for _ in self.parts.blocks]
        for (i, flipped, _), members in kinds.items():
            left = layout.concat([inputs[j] for j in members], 1)
            right = layout.concat([cotangents[j] for j in members], 2)
            outers[i].append(Outer(left, right, uses[members[0]].block.dims[1], flipped))
        for block, found in zip(self.parts.blocks, outers, strict=True):
            if not found:  # Only other batches use this block.
                groups, size, width = block.dims
                left = layout.full((counts[1], 0, groups, size), 0, self.dtype)
                right = layout.full((*counts, 0, groups, width), 0, self.dtype)
                found.append(Outer(left, right, size, False))
        return outers

    def separates(self, batches: Iterable[TensorNest]) -> bool:
        """Whether a few examples get the same outputs together as they do alone.

        That is tried away from the parameters too, which may be as special as all zeros.
        """
        for signature, tensors in map(unpack, batches):
            if len(chosen := distinct_examples(tensors)[:TRIED_EXAMPLES]) > 1:
                few = [tf.gather(x, chosen) for x in tensors]
                return self._agrees(signature.resized(len(chosen)), few)
        signature, tensors = unpack(next(iter(batches)))
        return self._agrees(signature, tensors)

    def _agrees(self, signature: Signature, tensors: Sequence[Tensor]) -> bool:
        traced, _, outputs = self._example(signature)
        dtypes = {y.dtype for node in all_nodes(traced.graph) for y in node.outputs}
        precision = max(float(d.info.eps) for d in {self.dtype, *dtypes} if d.is_floating)

        @for_each_shape
        def both_ways(shift: Tensor, tensors: Sequence[Tensor]) -> tuple[TensorNest, TensorNest]:
            values = [_nudged(x, shift) for x in self._values()]

            def alone(example: Sequence[Tensor]) -> Tensor:
                results = nest.flatten(traced(*values, *(x[None] for x in example)))
                return outputs.join([cast(as_real(y), self.dtype)[None] for y in results])[0]

            call = functools.partial(self._call, values, signature.pack(tensors))
            together = trace_read_only(call, [], RANDOM_MODEL)()
            return together, outputs.pack(func.vmap(alone)(list(tensors)))

        results = (both_ways(tf.constant(shift, self.dtype), tensors) for shift in (0.0, 0.01))
        return all(
            _agree(np.asarray(a), np.asarray(b), precision)
            for pair in results
            for a, b in zip(*map(nest.flatten, pair), strict=True)
        )


def _nudged(x: Tensor, shift: Tensor) -> Tensor:
    """`x`, moved by up to `shift` in a fixed direction that has no short period."""
    positions = tf.reshape(tf.range(x.type.size, dtype=tf.int64), x.dims)
    return x + shift * (tf.cast(positions * 40503 % 65521, x.dtype) / 65521 - 0.5)


def _agree(a: np.ndarray, b: np.ndarray, precision: float) -> bool:
    if a.shape != b.shape:
        raise ValueError(
            f"a few examples together give an output of shape {list(a.shape)}, and one by one "
            f"{list(b.shape)}; the examples must lie along its first axis, even in a batch of one"
        )
    a, b = a.astype(np.complex128), b.astype(np.complex128)
    scale = np.abs(a[np.isfinite(a)]).max(initial=0)
    return bool(np.allclose(a, b, 0, precision**0.5 * scale, equal_nan=True))
