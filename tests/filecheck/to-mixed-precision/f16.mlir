// RUN: meshloom-opt %s -p 'to-mixed-precision{dtype=f16}' | filecheck %s

// A product of f16 values can exceed f16.
// CHECK-LABEL: @product_gives_f32
// CHECK-NEXT:  %[[X:.*]] = relax.cast %x attributes {relax.narrowed = {{.*}} : {{.*}} f16>
// CHECK-NEXT:  relax.matmul %[[X]], %[[X]] : {{.*}} f32>
!t = !relax.tensor<[4, 4], f32>
func.func @product_gives_f32(%x: !t) -> !t {
  %y = relax.matmul %x, %x : !t
  func.return %y : !t
}
