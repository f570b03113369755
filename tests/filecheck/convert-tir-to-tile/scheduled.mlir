// RUN: meshloom-opt %s -p legalize-ops,schedule-kernels,compact-buffers,convert-tir-to-tile --split-input-file | filecheck %s

// CHECK:       tile.dot
// CHECK-LABEL: @many_rows_use_a_dot
!t = !relax.tensor<[40, 40], f32>
func.func @many_rows_use_a_dot(%x: !t, %w: !t) -> !t {
  %y = relax.linear %x, %w : !t
  func.return %y : !t
}

// -----

// CHECK-NOT:   tile.dot
// CHECK:       tile.reduce "sum"
// CHECK-LABEL: @one_row_streams_the_matrix
!t = !relax.tensor<[1, 40], f32>
func.func @one_row_streams_the_matrix(%x: !t, %w: !relax.tensor<[40, 40], f32>) -> !t {
  %y = relax.linear %x, %w : !t
  func.return %y : !t
}

// -----

// CHECK:       tile.for
// CHECK:       tile.dot
// CHECK:       tile.reduce "max"
// CHECK:       tile.dot
// CHECK-LABEL: @attention_is_two_dots_in_a_loop
!q = !relax.tensor<[2, 100, 16], f32>
!kv = !relax.tensor<[1, 100, 16], f32>
func.func @attention_is_two_dots_in_a_loop(%q: !q, %k: !kv, %v: !kv) -> !q {
  %y = relax.attention %q, %k, %v {causal = true, scale = 0.25} : !q
  func.return %y : !q
}

// -----

// Indices that are data may point outside the buffer.
// CHECK:       tile.load %indices
// CHECK:       tile.map "lt"
// CHECK:       tile.store %state, %{{.*}}, %{{.*}}, %{{.*}}
// CHECK-LABEL: @scatter_is_masked
!cache = !relax.tensor<[4], f32>
func.func @scatter_is_masked(%cache: !cache {relax.state = "cache"}, %at: !relax.tensor<[8], i64>, %x: !relax.tensor<[8], f32>) -> !cache {
  %new = relax.update %cache, %at, %x {axis = 0} : !cache
  func.return %new : !cache
}

// -----

// CHECK:       tile.for
// CHECK:       tile.barrier
// CHECK-LABEL: @loop_through_memory_has_a_barrier
tir.func @running_sum(%a: !tir.buffer<[rows, n], f32>) -> (%b: !tir.buffer<[rows, n], f32>) {
  tir.for (t: n) {
    tir.block spatial(i: rows) {
      %before = tir.load %b[i, t - 1]
      %v = tir.load %a[i, t]
      %sum = arith.addf %before, %v : f32
      tir.store %sum, %b[i, t]
    }
  }
}
!t = !relax.tensor<[3, length], f32>
func.func @loop_through_memory_has_a_barrier(%x: !t) -> !t {
  %y = relax.call_tir @running_sum(%x) : !t
  func.return %y : !t
}

// -----

// CHECK:       tile.reduce "sum"
// CHECK-LABEL: @integer_sum_wraps
func.func @integer_sum_wraps(%x: !relax.tensor<[64], i8>) -> !relax.tensor<[], i8> {
  %y = relax.sum %x {axes = [0]} : !relax.tensor<[], i8>
  func.return %y : !relax.tensor<[], i8>
}
