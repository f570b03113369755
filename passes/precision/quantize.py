"""Replacing the weights of matmuls and lookups with values and scales that the loader makes."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from xdsl.dialects import func
from xdsl.dialects.builtin import DictionaryAttr, ModuleOp, StringAttr
from xdsl.ir import Operation, SSAValue
from xdsl.rewriter import InsertPoint, Rewriter

from meshloom.core.bounds import typical
from meshloom.core.dtypes import DType
from meshloom.core.placement import Partial
from meshloom.core.precision import Precision
from meshloom.core.quantization import MIN_BLOCK, Quantized, WeightEncoding
from meshloom.core.sizes import evaluate_shape, leaves, product
from meshloom.dialects.dist import AUTO, AnnotateOp
from meshloom.dialects.recipes import ENCODING, QUANTIZED, EncodingAttr, QuantizedAttr
from meshloom.dialects.relax.function import Parameter, entry_function, parameters, update_signature
from meshloom.dialects.relax.marks import LEFT_AS_FLOATS, MAGNITUDE, OUTLIERS, mark, marked_rule
from meshloom.dialects.relax.operator import NEVER, TensorOp
from meshloom.dialects.relax.types import TensorType, spec_of
from meshloom.dialects.rewriting import Kernels, editing_kernels, kernel_name, rewrite_graphs
from meshloom.dialects.syntax import Spec
from meshloom.dialects.tir.kernel import Block, Kernel
from meshloom.dialects.tir.terms import Load, Subscript, Term, substitute_term
from meshloom.passes.precision.angles import angle_ops
from meshloom.passes.precision.retyping import with_input
from meshloom.passes.precision.sensitivity import output_layers
from meshloom.passes.precision.widening import widening

_LEAST_TABLE_SHARE = 0.01
"""A lookup reads few rows, so bytes save a small table, such as one of rotary angles, nothing."""

_INT4_GROUP = 32

_READERS = {
    "linear": (0, 1),
    "matmul": (0, 1),
    "routed_matmul": (1,),
    "convolution": (1,),
    "take": (0,),
}
_VIEWS = frozenset({"cast", "reshape", "transpose", "slice", "broadcast", "repeat"})


class _Reader(NamedTuple):
    """An op that reads a weight through `views`, the last of which is its operand `position`."""

    op: TensorOp
    position: int
    views: tuple[TensorOp, ...]

    def kernel(self) -> Kernel:
        """The op's kernel, on the weight itself, in the type in which the op reads it."""
        kernel = self.op.kernel
        for view in (view for view in reversed(self.views) if kernel_name(view) != "cast"):
            kernel = _through(kernel, self.position, view.kernel)
        return kernel

    def access(self) -> tuple[Block, Load]:
        """Where that kernel reads the weight."""
        kernel = self.kernel()
        weight = kernel.inputs[self.position]
        return next((b, r) for b in kernel.blocks for r in b.reads if r.buffer is weight)


def _through(kernel: Kernel, position: int, view: Kernel) -> Kernel:
    (block,) = view.blocks
    new = replace(kernel.inputs[position], shape=view.inputs[0].shape)

    def element(index: Subscript) -> Term:
        # A transpose only moves an index, so that may be one that is looked up.
        moved = dict(zip(block.target.index, index, strict=True))
        if any(isinstance(at, Term) for at in index):
            return new[tuple(at if at == 0 else moved[at] for at in block.reads[0].index)]
        return substitute_term(new[block.reads[0].index], block.position(index))

    return with_input(kernel, position, [new], element)


def _readers(value: SSAValue, views: tuple[TensorOp, ...] = ()) -> Iterator[_Reader | None]:
    """None for each use that needs the weight as floats."""
    for use in value.uses:
        op = use.operation
        if not isinstance(op, TensorOp):
            yield None
        elif (name := kernel_name(op)) in _VIEWS and spec_of(op.result).dtype.is_float:
            yield from _readers(op.result, (*views, op))
        else:
            looks_up = name in ("take", "routed_matmul")
            rearranged = looks_up and not {*map(kernel_name, views)} <= {"cast", "transpose"}
            is_read = use.index in _READERS.get(name, ()) and not rearranged
            yield _Reader(op, use.index, views) if is_read else None


def _group(length: int, wanted: int) -> int:
    """Their greatest common divisor, unless that is tiny: then the next divisor of `length`."""
    if (common := math.gcd(length, wanted)) >= MIN_BLOCK:
        return common
    return next((n for n in range(wanted, length) if length % n == 0), length)


def _block(reader: _Reader, shape: tuple[int, ...], group_size: int | None) -> tuple[int, ...]:
    """A scale spans what one element of a matmul sums over, or a row that is looked up."""
    block, read = reader.access()
    summed = {axis.var for axis in block.reduce or block.spatial}
    spanned = [
        dim
        for dim, entry in enumerate(read.index)
        if not (isinstance(entry, Term) or summed.isdisjoint(leaves(entry)))
    ]
    spanned = spanned if block.reduce else spanned[-1:]
    sizes = [size if dim in spanned else 1 for dim, size in enumerate(shape)]
    if group_size and spanned:
        sizes[spanned[0]] = _group(shape[spanned[0]], group_size)
    return tuple(sizes)


class _Quantizer:
    def __init__(self, function: func.FuncOp, kernels: Kernels, precision: Precision) -> None:
        self._function, self._kernels, self._precision = function, kernels, precision
        self._angles = angle_ops(function)
        weights = [p for p in parameters(function) if p.role == "weight"]
        self._elements = sum(typical(product(spec_of(p.value).shape)) for p in weights)
        self._outputs = output_layers(function)
        self._outliers = {p.value for p in weights if OUTLIERS in p.attributes}
        self.left: dict[str, str] = {}

    def _may_round(self, reader: _Reader) -> bool:
        rule, dtype = marked_rule(reader.op), spec_of(reader.op.inputs[reader.position]).dtype
        is_converted = self._precision.dtype in (None, dtype) and dtype is not DType.F64
        return is_converted and reader.op not in self._angles and not (rule and rule.kind is NEVER)

    def parts(self, weight: Parameter) -> list[Parameter]:
        """The arguments that take its place: itself, unless every use can do without floats."""
        spec, value, annotation = spec_of(weight.value), weight.value, None
        if isinstance(user := value.get_user_of_unique_use(), AnnotateOp):
            annotation = user
        if not (spec.dtype.is_float and all(isinstance(n, int) and n for n in spec.shape)):
            return [weight]
        found = list(_readers(annotation.result if annotation else value))
        readers = [reader for reader in found if reader]
        placement = annotation.sharding.data.placement if annotation else ()
        choice: WeightEncoding | str
        if not 0 < len({reader.op for reader in readers}) == len(found):
            choice = "it is not only multiplied or looked up"
        elif not all(map(self._may_round, readers)):
            choice = "an op that reads it is kept in f32"
        elif any(isinstance(entry, Partial) for entry in placement):
            choice = "it is placed as a partial sum"
        else:
            choice = self._encoding(weight, readers)
        if isinstance(choice, WeightEncoding) and not all(_can_widen(r, choice) for r in readers):
            choice = "it is looked up along the dimension that its groups divide"
        if isinstance(choice, str):
            if found and len(spec.shape) > 1:
                self.left[weight.name] = choice
            return [weight]
        dtype = min((spec_of(r.op.inputs[r.position]).dtype for r in readers), key=_range)
        parts = self._arguments(weight, choice, dtype)
        operands: list[SSAValue] = [part.value for part in parts]
        if annotation:
            new = AnnotateOp(operands[0], annotation.sharding.data)
            Rewriter.insert_op(new, InsertPoint.before(annotation))
            operands[0] = new.result
        for reader in readers:
            self._widen(reader, operands, choice)
        return parts

    def _encoding(self, weight: Parameter, readers: list[_Reader]) -> WeightEncoding | str:
        """Or else why it is better left as floats."""
        if isinstance(stored := weight.attributes.get(ENCODING), EncodingAttr):
            return stored.data
        format, group = self._precision.weights, self._precision.group_size
        assert format is not None
        shape = evaluate_shape(spec_of(weight.value).shape, {})
        is_table = all(kernel_name(reader.op) == "take" for reader in readers)
        if is_table and math.prod(shape) < _LEAST_TABLE_SHARE * self._elements:
            return "it is a small table"
        gains = [gain for reader in readers for gain in self._outputs.get(reader.op, ())]
        if not self._outliers.isdisjoint(gains):
            return "it is the output layer, and the norm before it has outlier channels"
        # Nothing damps an output layer's error, and int8 has the least.
        format = "int8" if gains else format
        group = group or (_INT4_GROUP if format == "int4" else None)
        blocks = {reader: _block(reader, shape, group) for reader in readers}
        # A tied table is laid out for its matmul.
        block = blocks[min(readers, key=lambda r: (kernel_name(r.op) == "take", blocks[r]))]
        if math.prod(block) < MIN_BLOCK:
            return f"its channels have fewer than {MIN_BLOCK} elements"
        # Beside an error of 4 bits, that of a scale with 8 is nothing.
        return WeightEncoding(format, block, DType.BF16 if format == "int4" else DType.F32)

    def _arguments(
        self, weight: Parameter, encoding: WeightEncoding, dtype: DType
    ) -> list[Parameter]:
        """One for each part of the encoding, and one for its groups if it is reordered."""
        shape, found = spec_of(weight.value).shape, []
        for part, held in encoding.parts.items():
            how = Quantized(**vars(encoding), source=weight.name, part=part, dtype=dtype)
            counts = tuple(size // n for size, n in zip(shape, how.strides, strict=True))
            found.append(self._argument(weight, part, Spec(counts, held), how))
        if encoding.reordered:
            spec = Spec((shape[encoding.grouped],), DType.I32)
            found.append(self._argument(weight, "groups", spec, None))
        return found

    def _argument(
        self, weight: Parameter, part: str, spec: Spec, how: Quantized | None
    ) -> Parameter:
        is_values = part == "values"
        value = self._function.body.block.insert_arg(TensorType(spec), weight.value.index)
        value.name_hint = weight.value.name_hint if is_values else part
        name = weight.name if is_values else f"{weight.name}.{part}"
        dropped = (MAGNITUDE, ENCODING) if is_values else (MAGNITUDE, ENCODING, AUTO)
        attributes = {key: item for key, item in weight.attributes.items() if key not in dropped}
        attributes["relax.weight"] = StringAttr(name)
        if how:
            attributes[QUANTIZED] = QuantizedAttr(how)
        return Parameter(value, "weight", name, attributes)

    def _widen(self, reader: _Reader, parts: list[SSAValue], encoding: WeightEncoding) -> None:
        op, position = reader.op, reader.position
        kernel = widening(reader.kernel(), position, encoding)
        inputs = [*op.inputs[:position], *parts, *op.inputs[position + 1 :]]
        call: Operation = self._kernels.call(kernel_name(op), kernel, inputs)
        call.location = op.location
        call.attributes |= op.attributes
        mark(call, "never")
        Rewriter.replace_op(op, call)


def _range(dtype: DType) -> float:
    return dtype.limits[1]


def _can_widen(reader: _Reader, encoding: WeightEncoding) -> bool:
    """An index that is looked up cannot be divided to find its scale."""
    _, read = reader.access()
    dims = zip(read.index, encoding.block, read.buffer.shape, strict=True)
    return all(block in (1, size) for at, block, size in dims if isinstance(at, Term))


def _drop_unread(value: SSAValue) -> None:
    for user in {use.operation for use in value.uses}:
        _drop_unread(user.results[0])
        Rewriter.erase_op(user)


def quantize(module: ModuleOp, precision: Precision) -> None:
    """Runs after the conversion, whose choices it follows: what stayed f32 is not quantised."""
    function, arguments = entry_function(module), list[Parameter]()

    def is_wanted(argument: Parameter) -> bool:
        is_plain = argument.role == "weight" and QUANTIZED not in argument.attributes
        return is_plain and bool(precision.weights or ENCODING in argument.attributes)

    if not any(map(is_wanted, before := parameters(function))):
        return
    rewrite_graphs(module)
    with editing_kernels(module) as kernels:
        quantizer = _Quantizer(function, kernels, precision)
        for old in before:
            arguments += quantizer.parts(old) if is_wanted(old) else [old]
    if quantizer.left:
        reasons = {name: StringAttr(reason) for name, reason in quantizer.left.items()}
        module.attributes.setdefault(LEFT_AS_FLOATS, DictionaryAttr(reasons))
    kept = {argument.value for argument in arguments}
    for value in (old.value for old in before if old.value not in kept):
        _drop_unread(value)
        function.body.block.erase_arg(value)
    update_signature(function, [argument.attributes for argument in arguments])
