// RUN: meshloom-opt %s -p legalize-ops,schedule-kernels,compact-buffers | filecheck %s

// CHECK:       tir.func
// CHECK-NEXT:  tir.grid
// CHECK-NEXT:  tir.alloc : !tir.buffer<[{{[0-9]+}}], f32>
// CHECK-LABEL: @row_statistics_shrink_to_a_tile
!t = !relax.tensor<[n, 100], f32>
func.func @row_statistics_shrink_to_a_tile(%x: !t) -> !t {
  %y = relax.layer_norm %x {axis = 1, epsilon = 1.0e-5} : !t
  func.return %y : !t
}
