// RUN: meshloom-opt %s -p check-indices --run --verify-diagnostics | filecheck %s

// CHECK: the input "ids" holds the index 7, outside [0, 2)
func.func @index_outside_its_table_is_refused(%table: !relax.tensor<[2], f32>, %ids: !relax.tensor<[8], i64>) -> !relax.tensor<[8], f32> {
  %y = relax.take %table, %ids : !relax.tensor<[8], f32>
  func.return %y : !relax.tensor<[8], f32>
}
