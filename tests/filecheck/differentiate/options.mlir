// RUN: meshloom-opt %s -p 'differentiate{loss=1 wrt="b" seed="scale"}' | filecheck %s

// CHECK-LABEL: func.func @second_result_with_a_seed
// CHECK:       %[[D:.*]] = relax.call_tir @multiply_backward(%scale, %a)
// CHECK-NEXT:  func.return %first, %second, %[[D]]
!t = !relax.tensor<[], f32>
func.func @second_result_with_a_seed(%a: !t, %b: !t, %scale: !t) -> (!t, !t) {
  %first = relax.exp %b : !t
  %second = relax.multiply %a, %b : !t
  func.return %first, %second : !t, !t
}
