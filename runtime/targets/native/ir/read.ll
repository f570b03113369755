; A kernel that only reads, as a decode step nearly does. Its arguments are two tensors, and the
; bytes of each that make a program, which are a multiple of 64.

define void @read(ptr %arguments, i64 %first, i64 %last, ptr %scratch, ptr %stop) {
entry:
  %right.at = getelementptr i64, ptr %arguments, i64 1
  %each.at = getelementptr i64, ptr %arguments, i64 2
  %left = load ptr, ptr %arguments
  %right = load ptr, ptr %right.at
  %each = load i64, ptr %each.at
  %begin = mul i64 %first, %each
  %end = mul i64 %last, %each
  br label %line
line:
  %i = phi i64 [%begin, %entry], [%next, %line]
  %a = getelementptr i8, ptr %left, i64 %i
  %b = getelementptr i8, ptr %right, i64 %i
  load volatile i64, ptr %a
  load volatile i64, ptr %b
  %next = add i64 %i, 64
  %more = icmp ult i64 %next, %end
  br i1 %more, label %line, label %done
done:
  ret void
}
