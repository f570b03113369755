; Runs a kernel so that a fault in it gives an error, and does not kill the process.

@resume = internal global [128 x i64] zeroinitializer, align 16

declare i32 @_setjmp(ptr) returns_twice
declare void @_longjmp(ptr, i32) noreturn

; The handler of each signal that a fault raises.
define void @escape(i32 %signal) {
  call void @_longjmp(ptr @resume, i32 %signal)
  unreachable
}

; Calls the kernel for `step` programs at a time, from the last to the first, and fills the scratch
; with poison before each call. `step` divides `programs`. Gives the number of a signal, or zero.
define i32 @attempt(
  ptr %kernel, ptr %arguments, i64 %programs, i64 %step, ptr %scratch, i64 %bytes, ptr %stop
) {
entry:
  %mode = call i64 @reset_float_mode()
  %signal = call i32 @_setjmp(ptr @resume) returns_twice
  %is_first = icmp eq i32 %signal, 0
  br i1 %is_first, label %call, label %end
call:
  %last = phi i64 [%programs, %entry], [%first, %call]
  %first = sub i64 %last, %step
  call void @llvm.memset.p0.i64(ptr %scratch, i8 -1, i64 %bytes, i1 false)
  call void %kernel(ptr %arguments, i64 %first, i64 %last, ptr %scratch, ptr %stop)
  %more = icmp sgt i64 %first, 0
  br i1 %more, label %call, label %end
end:
  call void @set_float_mode(i64 %mode)
  ret i32 %signal
}
