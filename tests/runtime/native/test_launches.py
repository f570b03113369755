import numpy as np

from meshloom.core.sizes import symbol

DOUBLE = """
declare float @expf(float)

define void @double(ptr %arguments, i64 %first, i64 %last, ptr %scratch, ptr %stop) {
entry:
  %source = load ptr, ptr %arguments
  %second = getelementptr ptr, ptr %arguments, i64 1
  %target = load ptr, ptr %second
  br label %loop
loop:
  %i = phi i64 [%first, %entry], [%next, %loop]
  %from = getelementptr float, ptr %source, i64 %i
  %to = getelementptr float, ptr %target, i64 %i
  %x = load float, ptr %from
  %e = call float @expf(float %x)
  %y = fmul float %e, 3.0
  store float %y, ptr %to
  %next = add i64 %i, 1
  %more = icmp slt i64 %next, %last
  br i1 %more, label %loop, label %end
end:
  ret void
}
"""


def test_a_native_kernel_runs(build):
    b, n = build("cpu"), symbol("n")
    x, y = b.input("x", [n]), b.tensor([n])
    b.launch("double", DOUBLE, x, y, programs=n, language="llvm")
    b.output(y, [n])
    values = np.arange(5, dtype=np.float32)
    np.testing.assert_allclose(b.open().call([values])[0], 3 * np.exp(values), rtol=1e-6)
