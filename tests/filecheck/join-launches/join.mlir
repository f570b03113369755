// RUN: meshloom-opt %s -p legalize-ops,fuse-kernels,join-launches --split-input-file | filecheck %s

// What both tables are made from is computed for each, and has no launch left.
// CHECK-LABEL: @tables_join_the_first_gemv
// CHECK-NEXT:  %{{.*}}, %{{.*}}, %{{.*}} = relax.call_tir @{{.*}}(%x, %w, %position, %speeds)
// CHECK-NEXT:  func.return
!row = !relax.tensor<[n, 8], f32>
func.func @tables_join_the_first_gemv(%x: !row, %w: !relax.tensor<[8, 8], f32>, %position: !relax.tensor<[n, 1], f32>, %speeds: !relax.tensor<[8], f32>) -> (!row, !row, !row) {
  %angle = relax.multiply %position, %speeds : !row
  %cos = relax.cos %angle : !row
  %y = relax.linear %x, %w : !row
  %sin = relax.sin %angle : !row
  func.return %y, %cos, %sin : !row, !row, !row
}

// -----

// CHECK-LABEL: @what_is_read_before_the_gemv_stays
// CHECK-NEXT:  relax.call_tir @exp
// CHECK-NEXT:  relax.call_tir @softmax
// CHECK-NEXT:  relax.call_tir @linear
!row = !relax.tensor<[1, 8], f32>
func.func @what_is_read_before_the_gemv_stays(%x: !row, %w: !relax.tensor<[8, 8], f32>, %z: !row) -> (!row, !row, !row) {
  %a = relax.exp %z : !row
  %b = relax.softmax %a {axis = 1} : !row
  %y = relax.linear %x, %w : !row
  func.return %y, %a, %b : !row, !row, !row
}

// -----

// CHECK-LABEL: @large_work_and_work_on_results_stay
// CHECK-NEXT:  relax.call_tir @linear
// CHECK-NEXT:  relax.call_tir @exp
// CHECK-NEXT:  relax.call_tir @tanh
!row = !relax.tensor<[1, 8], f32>
!large = !relax.tensor<[2000], f32>
func.func @large_work_and_work_on_results_stay(%x: !row, %w: !relax.tensor<[8, 8], f32>, %z: !large) -> (!row, !large, !row) {
  %y = relax.linear %x, %w : !row
  %a = relax.exp %z : !large
  %b = relax.tanh %y : !row
  func.return %y, %a, %b : !row, !large, !row
}

// -----

// CHECK-LABEL: @many_rows_are_no_gemv
// CHECK-NEXT:  relax.call_tir @linear
// CHECK-NEXT:  relax.call_tir @exp
!rows = !relax.tensor<[5, 8], f32>
func.func @many_rows_are_no_gemv(%x: !rows, %w: !relax.tensor<[8, 8], f32>, %z: !rows) -> (!rows, !rows) {
  %y = relax.linear %x, %w : !rows
  %a = relax.exp %z : !rows
  func.return %y, %a : !rows, !rows
}
