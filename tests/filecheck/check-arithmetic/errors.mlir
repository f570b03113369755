// RUN: meshloom-opt %s -p legalize-ops,check-arithmetic --run --verify-diagnostics | filecheck %s

// CHECK: an integer is divided by zero
!ids = !relax.tensor<[8], i64>
func.func @division_by_zero_is_refused(%ids: !ids) -> !ids {
  %zeros = relax.subtract %ids, %ids : !ids
  %y = relax.floor_divide %ids, %zeros : !ids
  func.return %y : !ids
}
