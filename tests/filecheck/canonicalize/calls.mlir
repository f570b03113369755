// RUN: meshloom-opt %s -p canonicalize --split-input-file | filecheck %s

// CHECK-NOT:   @twice
// CHECK-LABEL: @calls_are_inlined
// CHECK-NEXT:  %[[ONCE:.*]] = relax.add %x, %x
// CHECK-NEXT:  relax.add %[[ONCE]], %[[ONCE]]
!t = !relax.tensor<[4], f32>
func.func private @twice(%a: !t) -> !t {
  %b = relax.add %a, %a : !t
  func.return %b : !t
}
func.func @calls_are_inlined(%x: !t) -> !t {
  %y = func.call @twice(%x) : (!t) -> !t
  %z = func.call @twice(%y) : (!t) -> !t
  func.return %z : !t
}

// -----

// CHECK-LABEL: @tuples_are_flattened
// CHECK-SAME:  relax.input = "pair.0"{{.*}}relax.input = "pair.1"
// CHECK-NOT:   tuple
// CHECK:       func.return %{{.*}}, %{{.*}} :
!t = !relax.tensor<[4], f32>
func.func @tuples_are_flattened(%pair: tuple<!t, !t>) -> tuple<!t, !t> {
  %a = relax.tuple_get %pair[0]
  %b = relax.tuple_get %pair[1]
  %swapped = relax.tuple(%b, %a)
  func.return %swapped : tuple<!t, !t>
}
