// RUN: meshloom-opt %s -p 'legalize-ops,schedule-kernels{target=numpy}' | filecheck %s

// CHECK-NOT:   if (
// CHECK:       tir.grid
// CHECK-NOT:   if (
// CHECK-LABEL: @product_has_no_buckets
!t = !relax.tensor<[n, 40], f32>
func.func @product_has_no_buckets(%x: !t, %w: !relax.tensor<[40, 40], f32>) -> !t {
  %y = relax.linear %x, %w : !t
  func.return %y : !t
}
