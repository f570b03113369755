// RUN: meshloom-opt %s -p legalize-ops,fuse-kernels,schedule-kernels --split-input-file | filecheck %s

// CHECK:       tir.grid {{.*}} streaming
// CHECK-NOT:   math.rsqrt
// CHECK:       tir.for
// CHECK-COUNT-2: tir.store sum {{.*}} accumulate
// CHECK-NOT:   tir.for
// CHECK:       math.rsqrt
// CHECK-LABEL: @squares_are_summed_in_the_loop_of_the_product
!x = !relax.tensor<[1, 3072], f32>
!y = !relax.tensor<[1, 4], f32>
func.func @squares_are_summed_in_the_loop_of_the_product(%x: !x, %w: !relax.tensor<[4, 3072], f32>) -> !y {
  %normed = relax.rms_norm %x {axis = 1, epsilon = 1.0e-5} : !x
  %y = relax.linear %normed, %w : !y
  func.return %y : !y
}

// -----

// CHECK:       tir.grid
// CHECK:       tir.grid {{.*}} joined
// CHECK-NOT:   tir.grid
// CHECK-LABEL: @further_result_joins_a_product_of_one_row
!t = !relax.tensor<[1, 8], f32>
func.func @further_result_joins_a_product_of_one_row(%x: !t, %r: !t, %w: !relax.tensor<[8, 8], f32>) -> (!t, !t) {
  %sum = relax.add %x, %r : !t
  %y = relax.linear %sum, %w : !t
  func.return %y, %sum : !t, !t
}

// -----

// CHECK:       tir.grid
// CHECK:       tir.store {{.*}}, %t[
// CHECK-NOT:   tir.grid
// CHECK:       tir.store {{.*}}, %operand[
// CHECK:       tir.grid
// CHECK-NOT:   tir.grid
// CHECK-LABEL: @further_result_shares_the_loops_of_a_norm
!t = !relax.tensor<[20, 16], f32>
func.func @further_result_shares_the_loops_of_a_norm(%x: !t, %r: !t, %w: !relax.tensor<[16, 16], f32>) -> (!t, !t) {
  %sum = relax.add %x, %r : !t
  %normed = relax.rms_norm %sum {axis = 1, epsilon = 1.0e-5} : !t
  %y = relax.linear %normed, %w : !t
  func.return %y, %sum : !t, !t
}

// -----

// CHECK:       tir.grid {{.*}} reversed
// CHECK:       tir.bind clear
// CHECK:       tir.for
// CHECK-NOT:   arith.cmpi
// CHECK:       tir.for
// CHECK:       arith.cmpi
// CHECK-LABEL: @only_the_diagonal_is_masked
!t = !relax.tensor<[1, 300, 16], f16>
func.func @only_the_diagonal_is_masked(%q: !t) -> !t {
  %zero = relax.subtract %q, %q : !t
  %y = relax.attention %zero, %q, %q {causal = true, scale = 0.25} : !t
  func.return %y : !t
}

// -----

// CHECK:       tir.grid (chunk{{.*}}: 32)
// CHECK:       tir.grid ()
// CHECK-LABEL: @one_long_row_is_reduced_in_pieces
func.func @one_long_row_is_reduced_in_pieces(%x: !relax.tensor<[65536], f32>) -> !relax.tensor<[], f32> {
  %y = relax.max %x {axes = [0]} : !relax.tensor<[], f32>
  func.return %y : !relax.tensor<[], f32>
}
