// RUN: meshloom-opt %s -p legalize-ops,group-matmuls --split-input-file | filecheck %s

// 80 rows of 8 experts fill at most 9 tiles of 64.
// CHECK-LABEL: @two_matmuls_share_one_routing
// CHECK-NEXT:  relax.call_tir @route(%chosen)
// CHECK-NEXT:  relax.call_tir @routed_matmul{{.*}} : !relax.tensor<[9, 64, 4], f32>
// CHECK-NOT:   @route(
// CHECK:       relax.call_tir @routed_matmul{{.*}} : !relax.tensor<[9, 64, 4], f32>
!rows = !relax.tensor<[40, 2, 4], f32>
func.func @two_matmuls_share_one_routing(%x: !rows, %w: !relax.tensor<[8, 4, 4], f32>, %chosen: !relax.tensor<[40, 2], i64>) -> !rows {
  %h = relax.routed_matmul %x, %w, %chosen : !rows
  %y = relax.routed_matmul %h, %w, %chosen : !rows
  func.return %y : !rows
}

// -----

// CHECK-LABEL: @a_few_rows_read_their_own_experts
// CHECK-NEXT:  relax.call_tir @routed_matmul(%x, %w, %chosen)
// CHECK-NEXT:  func.return
!rows = !relax.tensor<[4, 2, 4], f32>
func.func @a_few_rows_read_their_own_experts(%x: !rows, %w: !relax.tensor<[8, 4, 4], f32>, %chosen: !relax.tensor<[4, 2], i64>) -> !rows {
  %y = relax.routed_matmul %x, %w, %chosen : !rows
  func.return %y : !rows
}

// -----

// CHECK-LABEL: @any_number_of_rows_takes_both_ways
// CHECK:       relax.call_tir @route(%chosen)
// CHECK:       relax.call_tir @routed_matmul{{.*}} : !relax.tensor<[min(n, 4), 2, 4], f32>
!rows = !relax.tensor<[n, 2, 4], f32>
func.func @any_number_of_rows_takes_both_ways(%x: !rows, %w: !relax.tensor<[8, 4, 4], f32>, %chosen: !relax.tensor<[n, 2], i64>) -> !rows {
  %y = relax.routed_matmul %x, %w, %chosen : !rows
  func.return %y : !rows
}
