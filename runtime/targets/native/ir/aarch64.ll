; What pool.ll needs of an AArch64 processor.

; `yield` takes no time on most cores, and `isb` takes about as long as x86's `pause`.
define internal void @relax() {
  call void @llvm.aarch64.isb(i32 15)
  ret void
}

; Rounds to nearest, keeps subnormals and traps nothing. Gives the mode that it replaces.
define internal i64 @reset_float_mode() {
  %mode = call i64 @llvm.aarch64.get.fpcr()
  call void @set_float_mode(i64 0)
  ret i64 %mode
}

define internal void @set_float_mode(i64 %mode) {
  call void @llvm.aarch64.set.fpcr(i64 %mode)
  ret void
}
