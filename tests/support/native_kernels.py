"""Native kernels that are written by hand, for the tests of the runtime."""

import ctypes

from meshloom.core.dtypes import DType

_KERNEL = """
define void @{name}(ptr %arguments, i64 %first, i64 %last, ptr %scratch, ptr %stop) {{
entry:
{loads}
  br label %program
program:
  %i = phi i64 [%first, %entry], [%following, %next]
{body}
  br label %next
next:
  %following = add i64 %i, 1
  %more = icmp slt i64 %following, %last
  br i1 %more, label %program, label %end
end:
  ret void
}}
"""


def kernel(name, arguments, body):
    """`body` is program `%i`. `arguments` is such as "ptr %x, i64 %n"."""
    loads = "\n".join(
        f"  {value}.at = getelementptr i64, ptr %arguments, i64 {n}\n"
        f"  {value} = load {kind}, ptr {value}.at"
        for n, (kind, value) in enumerate(map(str.split, arguments.split(",")))
    )
    return _KERNEL.format(name=name, loads=loads, body=body)


def mapping(name, source, target, body):
    """From `%x`, an element of the type `source`, to `%y`, for one element in each program."""
    return kernel(
        name,
        "ptr %source, ptr %target",
        f"""
  %from = getelementptr {source}, ptr %source, i64 %i
  %to = getelementptr {target}, ptr %target, i64 %i
  %x = load {source}, ptr %from
  {body}
  store {target} %y, ptr %to""",
    )


def copy(dtype):
    bits = f"i{8 * dtype.itemsize}"
    return mapping("copy", bits, bits, f"%y = or {bits} %x, 0")


def add(dtype):
    kind, op = {DType.F32: ("float", "fadd"), DType.I64: ("i64", "add")}[dtype]
    return kernel(
        "add",
        "ptr %left, ptr %right, ptr %out",
        f"""
  %a.at = getelementptr {kind}, ptr %left, i64 %i
  %b.at = getelementptr {kind}, ptr %right, i64 %i
  %to = getelementptr {kind}, ptr %out, i64 %i
  %a = load {kind}, ptr %a.at
  %b = load {kind}, ptr %b.at
  %sum = {op} {kind} %a, %b
  store {kind} %sum, ptr %to""",
    )


CALLBACK = kernel("callback", "ptr %out, ptr %function", "  call void %function(i64 %i)")

UNTIL_STOPPED = kernel(
    "until_stopped",
    "ptr %forever, ptr %out",
    """
  %spins = load i64, ptr %forever
  store i64 7, ptr %out
  br label %spin
spin:
  %stopped = load atomic i32, ptr %stop monotonic, align 4
  %goes_on = icmp eq i32 %stopped, 0
  %is_long = icmp ne i64 %spins, 0
  %again = and i1 %goes_on, %is_long
  br i1 %again, label %spin, label %leave
leave:""",
)

_CALLBACKS = []
"""Native code holds only their addresses."""


def call_back(b, function, tensor, programs):
    """Adds a launch whose programs call `function` with their numbers, on the pool's threads."""
    _CALLBACKS.append(pointer := ctypes.CFUNCTYPE(None, ctypes.c_int64)(function))
    address = ctypes.cast(pointer, ctypes.c_void_p).value
    b.launch("callback", CALLBACK, tensor, sizes=(address,), programs=programs, language="llvm")
