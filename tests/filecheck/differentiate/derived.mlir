// RUN: meshloom-opt %s -p differentiate --split-input-file | filecheck %s

// A load that many points make becomes a sum over them.
// CHECK:       tir.func @linear_backward(
// CHECK:         tir.block spatial(i0: 3, i1: 4) reduce(r0: n) {
// CHECK-NEXT:      tir.load %d_product[r0, i0]
// CHECK-NEXT:      tir.load %x[r0, i1]
// CHECK-LABEL: func.func @weight_of_a_matmul
// CHECK:       func.return %y, %{{[0-9]+}}
!y = !relax.tensor<[n, 3], f32>
func.func @weight_of_a_matmul(%x: !relax.tensor<[n, 4], f32>, %w: !relax.tensor<[3, 4], f32> {relax.weight = "w"}) -> !y {
  %y = relax.linear %x, %w : !y
  func.return %y : !y
}

// -----

// An index `i // 3` is inverted: each element sums the three that copy it.
// CHECK:       tir.block spatial(i0: 4) reduce(r0: 3) {
// CHECK-NEXT:    tir.load %d_out[3 * i0 + r0]
// CHECK-LABEL: func.func @divided_index
func.func @divided_index(%x: !relax.tensor<[4], f32>) -> !relax.tensor<[12], f32> {
  %y = relax.repeat %x {axis = 0, times = 3} : !relax.tensor<[12], f32>
  func.return %y : !relax.tensor<[12], f32>
}

// -----

// An index that is data cannot be inverted, so the gradient is a combining store.
// CHECK:       tir.store sum %{{.*}}, %d_table[%{{.*}}, i1] accumulate
// CHECK-LABEL: func.func @looked_up
!y = !relax.tensor<[n, 8], f32>
func.func @looked_up(%table: !relax.tensor<[100, 8], f32>, %ids: !relax.tensor<[n], i64>) -> !y {
  %y = relax.take %table, %ids : !y
  func.return %y : !y
}

// -----

// A kernel's own loop runs again, and then backwards.
// CHECK:       tir.func @running_product_backward(
// CHECK:         tir.for (t: 5) {
// CHECK:           tir.store %{{.*}}, %tape[t]
// CHECK:         tir.for (t_back: 5) {
// CHECK:           tir.load %tape[4 - t_back]
// CHECK-LABEL: func.func @loop
tir.func @running_product(%a: !tir.buffer<[5], f32>) -> (%b: !tir.buffer<[5], f32>) {
  tir.for (t: 5) {
    tir.block {
      %before = tir.load %b[t - 1]
      %v = tir.load %a[t]
      %product = arith.mulf %before, %v : f32
      %sum = arith.addf %product, %v : f32
      tir.store %sum, %b[t]
    }
  }
}
!t = !relax.tensor<[5], f32>
func.func @loop(%x: !t) -> !t {
  %y = relax.call_tir @running_product(%x) : !t
  func.return %y : !t
}
