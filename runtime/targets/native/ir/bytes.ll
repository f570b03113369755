; Kernels that copy and fill memory. Their arguments are the target, the source or the byte,
; the number of bytes, and how many of them make a program.

define void @copy(ptr %arguments, i64 %first, i64 %last, ptr %scratch, ptr %stop) {
  %source.at = getelementptr i64, ptr %arguments, i64 1
  %target = load ptr, ptr %arguments
  %source = load ptr, ptr %source.at
  %begin = call i64 @boundary(ptr %arguments, i64 %first)
  %end = call i64 @boundary(ptr %arguments, i64 %last)
  %count = sub i64 %end, %begin
  %to = getelementptr i8, ptr %target, i64 %begin
  %from = getelementptr i8, ptr %source, i64 %begin
  call void @llvm.memmove.p0.p0.i64(ptr %to, ptr %from, i64 %count, i1 false)
  ret void
}

define void @fill(ptr %arguments, i64 %first, i64 %last, ptr %scratch, ptr %stop) {
  %word.at = getelementptr i64, ptr %arguments, i64 1
  %target = load ptr, ptr %arguments
  %word = load i64, ptr %word.at
  %byte = trunc i64 %word to i8
  %begin = call i64 @boundary(ptr %arguments, i64 %first)
  %end = call i64 @boundary(ptr %arguments, i64 %last)
  %count = sub i64 %end, %begin
  %to = getelementptr i8, ptr %target, i64 %begin
  call void @llvm.memset.p0.i64(ptr %to, i8 %byte, i64 %count, i1 false)
  ret void
}

; The byte at which a program begins.
define internal i64 @boundary(ptr %arguments, i64 %program) {
  %total.at = getelementptr i64, ptr %arguments, i64 2
  %each.at = getelementptr i64, ptr %arguments, i64 3
  %total = load i64, ptr %total.at
  %each = load i64, ptr %each.at
  %start = mul i64 %program, %each
  %byte = call i64 @llvm.umin.i64(i64 %start, i64 %total)
  ret i64 %byte
}
