"""A small language for kernels: Python that runs once and emits LLVM IR.

A `Value` is a scalar, vector or pointer of the compiled code. Python's own loops and conditions act while emitting,
so they unroll and specialise; `loop`, `when` and `repeat` are the ones that the compiled code runs.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from llvmlite import ir

from mlxrunner.models.cpu.target import Target

Type = Any
I8, I16, I32, I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
F16, F32, PTR = ir.HalfType(), ir.FloatType(), ir.PointerType()

_builder: Any = None
_target: Target | None = None


def target() -> Target:
    assert _target
    return _target


def vector(element: Type, width: int | None = None) -> Type:
    return ir.VectorType(element, width or target().lanes)


def _element(kind: Type) -> Type:
    return kind.element if isinstance(kind, ir.VectorType) else kind


def _is_float(kind: Type) -> bool:
    return _element(kind) in (F16, F32)


def _operator(integer: str, floating: str | None = None, *, swap: bool = False) -> Callable[["Value", Any], "Value"]:
    def apply(self: "Value", other: Any) -> "Value":
        left, right = unify(other, self) if swap else unify(self, other)
        return Value(getattr(_builder, floating if floating and _is_float(left.type) else integer)(left.ir, right.ir))

    return apply


def _comparison(sign: str) -> Callable[["Value", Any], "Value"]:
    def apply(self: "Value", other: Any) -> "Value":
        left, right = unify(self, other)
        floats = _builder.fcmp_unordered if sign == "!=" else _builder.fcmp_ordered
        return Value((floats if _is_float(left.type) else _builder.icmp_signed)(sign, left.ir, right.ir))

    return apply


class Value:
    """Integer division and `>>` are unsigned; comparisons are signed. Adding to a pointer counts bytes."""

    def __init__(self, value: Any) -> None:
        self.ir, self.type = value, value.type

    @property
    def width(self) -> int | None:
        return self.type.count if isinstance(self.type, ir.VectorType) else None

    @property
    def is_float(self) -> bool:
        return _is_float(self.type)

    def __add__(self, other: "Value | float") -> "Value":
        if isinstance(self.type, ir.PointerType):
            return Value(_builder.gep(self.ir, [constant(other, I64).ir], source_etype=I8))
        return _operator("add", "fadd")(self, other)

    def __radd__(self, other: float) -> "Value":
        return self + other

    __sub__ = _operator("sub", "fsub")
    __rsub__ = _operator("sub", "fsub", swap=True)
    __mul__ = __rmul__ = _operator("mul", "fmul")
    __truediv__, __rtruediv__ = _operator("fdiv"), _operator("fdiv", swap=True)
    __floordiv__, __rfloordiv__, __mod__ = _operator("udiv"), _operator("udiv", swap=True), _operator("urem")
    __and__, __or__, __xor__ = _operator("and_"), _operator("or_"), _operator("xor")
    __lshift__, __rshift__ = _operator("shl"), _operator("lshr")
    __lt__ = _comparison("<")
    __le__ = _comparison("<=")
    __gt__ = _comparison(">")
    __ge__ = _comparison(">=")
    equals, differs = _comparison("=="), _comparison("!=")
    signed_quotient = _operator("sdiv")

    def __neg__(self) -> "Value":
        return Value((_builder.fneg if self.is_float else _builder.neg)(self.ir))

    def __bool__(self) -> bool:
        raise TypeError("a kernel's value is not known while emitting: use `when`")

    def load(self, kind: Type) -> "Value":
        loaded = _builder.load(self.ir, typ=kind, align=1)
        loaded.type = kind
        return Value(loaded)

    def store(self, value: "Value") -> None:
        _builder.store(value.ir, self.ir, align=1)

    def word(self, index: "Value | int", kind: Type = I64) -> "Value":
        """Entry `index` of a table of 64-bit integers and pointers."""
        return (self + index * 8).load(kind)

    def to(self, element: Type, *, signed: bool = True) -> "Value":
        """Converts each element. Floats are truncated towards zero."""
        source, kind = _element(self.type), vector(element, self.width) if self.width else element
        if source == element:
            return self
        if _is_float(source):
            name = "fptosi" if not _is_float(element) else "fpext" if element == F32 else "fptrunc"
        elif _is_float(element):
            name = "sitofp" if signed else "uitofp"
        else:
            name = "trunc" if element.width < source.width else "sext" if signed else "zext"
        return Value(getattr(_builder, name)(self.ir, kind))

    def view(self, element: Type) -> "Value":
        """The same bits as other elements."""
        count = self.width and self.width * _bits(self.type) // _bits(element)
        return Value(_builder.bitcast(self.ir, vector(element, count) if count else element))

    def splat(self, width: int | None = None) -> "Value":
        one = _builder.insert_element(ir.Constant(vector(self.type, 1), ir.Undefined), self.ir, I32(0))
        return Value(one).pick([0] * (width or target().lanes))

    def pick(self, lanes: Sequence[int], other: "Value | None" = None) -> "Value":
        """A vector of these lanes; those past this one's end are `other`'s."""
        mask = ir.Constant(vector(I32, len(lanes)), list(lanes))
        return Value(_builder.shuffle_vector(self.ir, (self if other is None else other).ir, mask))

    def lane(self, index: int) -> "Value":
        return Value(_builder.extract_element(self.ir, I32(index)))

    def with_lane(self, index: int, value: "Value") -> "Value":
        return Value(_builder.insert_element(self.ir, value.ir, I32(index)))


def _bits(kind: Type) -> int:
    element = _element(kind)
    return 32 if element == F32 else 16 if element == F16 else int(element.width)


def constant(value: Any, kind: Type) -> Value:
    """A Python number, or a list of them for a vector. A Value passes through."""
    if isinstance(value, Value):
        return value
    cast = float if _is_float(kind) else int
    if isinstance(kind, ir.VectorType):
        return Value(ir.Constant(kind, [cast(v) for v in (value if isinstance(value, list) else [value] * kind.count)]))
    return Value(ir.Constant(kind, cast(value)))


def unify(*values: Any) -> list[Value]:
    """Gives numbers the type of the Values among them, and scalars the width of the vectors."""
    kind = max((v for v in values if isinstance(v, Value)), key=lambda v: v.width or 0).type
    typed = [constant(value, kind) for value in values]
    return [v.splat(kind.count) if v.width is None and isinstance(kind, ir.VectorType) else v for v in typed]


def select(condition: Value, yes: Any, no: Any) -> Value:
    yes, no = unify(yes, no)
    if condition.width and not yes.width:
        yes, no = yes.splat(condition.width), no.splat(condition.width)
    return Value(_builder.select(condition.ir, yes.ir, no.ir))


def minimum(a: Any, b: Any) -> Value:
    """`b` if either is NaN."""
    a, b = unify(a, b)
    return select(a < b, a, b)


def maximum(a: Any, b: Any) -> Value:
    """`b` if either is NaN."""
    a, b = unify(a, b)
    return select(a > b, a, b)


def call(name: str, returns: Type, *args: Value) -> Value:
    """Calls an LLVM intrinsic or a function of the C library."""
    module = _builder.module
    signature = ir.FunctionType(returns or ir.VoidType(), [arg.type for arg in args])
    return Value(_builder.call(module.globals.get(name) or ir.Function(module, signature, name), [a.ir for a in args]))


def float_intrinsic(name: str, *args: Any) -> Value:
    args = tuple(unify(*args))
    width = args[0].width
    return call(f"llvm.{name}.{f'v{width}' if width else ''}f32", args[0].type, *args)


def call_pointer(function: Value, *args: Value) -> Value:
    """Calls a kernel by its address; kernels return an integer."""
    signature = ir.FunctionType(I64, [arg.type for arg in args])
    callee = _builder.inttoptr(function.ir, signature.as_pointer())
    return Value(_builder.call(callee, [arg.ir for arg in args]))


def prefetch(address: Value, *, level: int = 1) -> None:
    call("llvm.prefetch.p0", None, address, *(constant(v, I32) for v in (0, 4 - level, 1)))


def atomic_add(address: Value, amount: Any) -> Value:
    """Returns the value before."""
    return Value(_builder.atomic_rmw("add", address.ir, constant(amount, I64).ir, "seq_cst"))


def atomic_load(address: Value) -> Value:
    return Value(_builder.load_atomic(address.ir, "seq_cst", 8, typ=I64))


def stack(nbytes: int) -> Value:
    with _builder.goto_entry_block():
        memory = _builder.alloca(I8, nbytes)
        memory.align, memory.type = 64, PTR
    return Value(memory)


class Var:
    """A variable that can be assigned inside loops and branches."""

    def __init__(self, initial: Any, kind: Type = I64) -> None:
        initial = constant(initial, kind)
        self._kind = initial.type
        with _builder.goto_entry_block():
            self._slot = _builder.alloca(self._kind)
        self.value = initial

    @property
    def value(self) -> Value:
        return Value(_builder.load(self._slot, typ=self._kind))

    @value.setter
    def value(self, new: Any) -> None:
        _builder.store(constant(new, self._kind).ir, self._slot)


@contextlib.contextmanager
def when(condition: Value) -> Iterator[None]:
    with _builder.if_then(condition.ir):
        yield


def repeat(condition: Callable[[], Value]) -> Iterator[None]:
    """`for _ in repeat(lambda: ...)` is a while loop."""
    test, body, end = (_builder.append_basic_block() for _ in range(3))
    _builder.branch(test)
    _builder.position_at_end(test)
    _builder.cbranch(condition().ir, body, end)
    _builder.position_at_end(body)
    yield
    _builder.branch(test)
    _builder.position_at_end(end)


def loop(start: Any, stop: Any, step: Any = 1) -> Iterator[Value]:
    index = Var(start)
    for _ in repeat(lambda: index.value < stop):
        current = index.value
        yield current
        index.value = current + step


def chunks(count: int, width: int | None = None) -> Iterator[tuple[Any, int]]:
    """(first element, width) of whole vectors in a loop, then of one narrower vector for the rest."""
    width = width or target().lanes
    whole = count - count % width
    if whole:
        for index in loop(0, whole, width):
            yield index, width
    if count > whole:
        yield whole, count - whole


def emit(name: str, chosen: Target, parameters: Sequence[Type], body: Callable[..., Any]) -> str:
    """The IR of a function that returns what `body` does, or 0."""
    global _builder, _target
    module = ir.Module()
    function = ir.Function(module, ir.FunctionType(I64, list(parameters)), name)
    _builder, _target = ir.IRBuilder(function.append_basic_block()), chosen
    start = function.append_basic_block()
    _builder.branch(start)
    _builder.position_at_end(start)
    result = body(*map(Value, function.args))
    _builder.ret(constant(0 if result is None else result, I64).ir)
    return str(module)
