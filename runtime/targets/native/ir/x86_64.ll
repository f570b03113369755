; What pool.ll needs of an x86-64 processor.

define internal void @relax() {
  call void @llvm.x86.sse2.pause()
  ret void
}

; Rounds to nearest, keeps subnormals and traps nothing. Gives the mode that it replaces.
define internal i64 @reset_float_mode() {
  %word = alloca i32
  call void @llvm.x86.sse.stmxcsr(ptr %word)
  %old = load i32, ptr %word
  %mode = zext i32 %old to i64
  call void @set_float_mode(i64 u0x1F80)
  ret i64 %mode
}

define internal void @set_float_mode(i64 %mode) {
  %word = alloca i32
  %new = trunc i64 %mode to i32
  store i32 %new, ptr %word
  call void @llvm.x86.sse.ldmxcsr(ptr %word)
  ret void
}
