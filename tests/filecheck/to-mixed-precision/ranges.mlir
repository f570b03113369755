// RUN: meshloom-opt %s -p 'to-mixed-precision{dtype=f16}' --split-input-file | filecheck %s

// CHECK-LABEL: @large_weight_stays_wide
// CHECK-NEXT:  relax.linear %x, %w : {{.*}} f32>
!t = !relax.tensor<[4, 4], f32>
func.func @large_weight_stays_wide(%x: !t, %w: !t {relax.weight = "w", relax.magnitude = 1.0e5}) -> !t {
  %y = relax.linear %x, %w : !t
  func.return %y : !t
}

// -----

// CHECK-LABEL: @softmax_brings_a_masked_value_back_into_range
// CHECK:       relax.matmul %masked, %x
// CHECK:       %[[P:.*]] = relax.cast %p attributes {relax.narrowed = {{.*}} : {{.*}} f16>
// CHECK:       relax.matmul %[[P]]
!t = !relax.tensor<[4, 4], f32>
func.func @softmax_brings_a_masked_value_back_into_range(%x: !t) -> (!t, !t) {
  %least = relax.constant {values = [-1.0e30]} : !t
  %masked = relax.add %x, %least : !t
  %a = relax.matmul %masked, %x : !t
  %p = relax.softmax %masked {axis = 1} : !t
  %b = relax.matmul %p, %x : !t
  func.return %a, %b : !t, !t
}
