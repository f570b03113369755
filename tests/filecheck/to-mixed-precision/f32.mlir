// RUN: meshloom-opt %s -p 'to-mixed-precision{dtype=f32}' | filecheck %s

// CHECK-LABEL: @narrow_model_is_widened
// CHECK-NEXT:  relax.cast %x : {{.*}} f32>
// CHECK-NEXT:  relax.matmul {{.*}} f32>
// CHECK-NEXT:  relax.tanh {{.*}} f32>
// CHECK-NEXT:  relax.cast {{.*}} bf16>
!t = !relax.tensor<[4, 4], bf16>
func.func @narrow_model_is_widened(%x: !t) -> !t {
  %p = relax.matmul %x, %x : !t
  %y = relax.tanh %p : !t
  func.return %y : !t
}
