// RUN: meshloom-opt %s -p legalize-ops,check-arithmetic --split-input-file | filecheck %s

// CHECK-LABEL: func.func @marked_casts_of_equal_rows_share_one_result
// CHECK-SAME:  i32> {relax.check, relax.faults = ["first overflows f16{{.*}}", "second overflows f16
// CHECK:       %[[FIRST:.*]] = relax.call_tir @check(%x)
// CHECK:       %[[BOTH:.*]] = relax.call_tir @check_1(%y, %[[FIRST]])
// CHECK:       func.return %a, %b, %[[BOTH]]
!wide = !relax.tensor<[n, 4], f32>
!narrow = !relax.tensor<[n, 4], f16>
func.func @marked_casts_of_equal_rows_share_one_result(%x: !wide, %y: !wide) -> (!narrow, !narrow) {
  %a = relax.cast %x attributes {relax.narrowed = "first"} : !narrow
  %b = relax.cast %y attributes {relax.narrowed = "second"} : !narrow
  func.return %a, %b : !narrow, !narrow
}

// -----

// CHECK-LABEL: func.func @the_models_own_cast_and_a_constant_divisor_are_not_checked
// CHECK-NOT:   check
!ids = !relax.tensor<[4], i64>
!narrow = !relax.tensor<[4], f16>
func.func @the_models_own_cast_and_a_constant_divisor_are_not_checked(%x: !relax.tensor<[4], f32>, %ids: !ids) -> (!narrow, !ids) {
  %a = relax.cast %x : !narrow
  %two = relax.constant {values = [2]} : !relax.tensor<[], i64>
  %half = relax.floor_divide %ids, %two : !ids
  func.return %a, %half : !narrow, !ids
}
