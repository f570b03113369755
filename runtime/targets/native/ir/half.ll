; The conversions of `half` that LLVM calls where the processor has no instruction for them.
; They belong to a C compiler's support library, which a machine need not have.

define float @__extendhfsf2(half %x) {
  %narrow = bitcast half %x to i16
  %bits = zext i16 %narrow to i32
  %magnitude = and i32 %bits, u0x7FFF
  %shifted = shl i32 %magnitude, 13
  ; Multiplying by 2 ** 112 moves the exponent's bias, and normalises a subnormal.
  %small = bitcast i32 %shifted to float
  %scaled = fmul float %small, 0x46F0000000000000
  %finite = bitcast float %scaled to i32
  %special = or i32 %shifted, u0x7F800000
  %is_finite = icmp ult i32 %magnitude, u0x7C00
  %unsigned = select i1 %is_finite, i32 %finite, i32 %special
  %top = and i32 %bits, u0x8000
  %sign = shl i32 %top, 16
  %signed = or i32 %unsigned, %sign
  %result = bitcast i32 %signed to float
  ret float %result
}

define double @__extendhfdf2(half %x) {
  %single = call float @__extendhfsf2(half %x)
  %result = fpext float %single to double
  ret double %result
}

define half @__truncsfhf2(float %x) {
  %wide = fpext float %x to double
  %result = call half @__truncdfhf2(double %wide)
  ret half %result
}

define half @__truncdfhf2(double %x) {
  %bits = bitcast double %x to i64
  %magnitude = and i64 %bits, u0x7FFFFFFFFFFFFFFF
  %size = bitcast i64 %magnitude to double
  ; A normal result drops 42 bits, rounding to nearest and ties to even. Too large gives infinity.
  %kept = lshr i64 %magnitude, 42
  %odd = and i64 %kept, 1
  %almost = add i64 %magnitude, u0x1FFFFFFFFFF
  %rounded = add i64 %almost, %odd
  %dropped = lshr i64 %rounded, 42
  %rebiased = sub i64 %dropped, u0xFC000
  %normal = call i64 @llvm.umin.i64(i64 %rebiased, i64 u0x7C00)
  ; Beside 2 ** 28, the last bit of a double is worth the least subnormal.
  %aligned = fadd double %size, 0x41B0000000000000
  %subnormal = bitcast double %aligned to i64
  %is_tiny = fcmp olt double %size, 0x3F10000000000000
  %number = select i1 %is_tiny, i64 %subnormal, i64 %normal
  %is_nan = fcmp uno double %x, %x
  %unsigned = select i1 %is_nan, i64 u0x7E00, i64 %number
  %high = lshr i64 %bits, 48
  %sign = and i64 %high, u0x8000
  %signed = or i64 %unsigned, %sign
  %narrow = trunc i64 %signed to i16
  %result = bitcast i16 %narrow to half
  ret half %result
}
