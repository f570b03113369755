// RUN: meshloom-opt %s -p 'to-mixed-precision{weights=int8}' --split-input-file | filecheck %s

// CHECK:      relax.floats = {head = "it is the output layer, and the norm before it has outlier channels"}
// CHECK:      func.func @an_output_layer_behind_outliers_stays_floats
// CHECK-NOT:  relax.quantized
// CHECK:      relax.linear
!x = !relax.tensor<[2, 16], f32>
func.func @an_output_layer_behind_outliers_stays_floats(%x: !x, %gain: !relax.tensor<[16], f32> {relax.weight = "gain", relax.outliers}, %head: !relax.tensor<[16, 16], f32> {relax.weight = "head"}) -> !x {
  %normed = relax.rms_norm %x, %gain {axis = 1, epsilon = 1.0e-5} : !x
  %y = relax.linear %normed, %head : !x
  func.return %y : !x
}
