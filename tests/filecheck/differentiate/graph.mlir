// RUN: meshloom-opt %s -p canonicalize,differentiate --split-input-file | filecheck %s

// No gradient passes a detach, which is then gone.
// CHECK-LABEL: func.func @detached
// CHECK-NOT:   relax.detach
// CHECK:       %[[ZERO:.*]] = relax.constant {values = [0.0]}
// CHECK-NEXT:  func.return %y, %{{.*}}, %[[ZERO]]
!t = !relax.tensor<[4], f32>
func.func @detached(%a: !t, %b: !t) -> !t {
  %fixed = relax.detach %b : !t
  %y = relax.multiply %a, %fixed : !t
  func.return %y : !t
}

// -----

// A stand-in gets the gradient, and is never computed: the straight-through estimator.
// CHECK-LABEL: func.func @stand_in
// CHECK-NEXT:  %[[Y:.*]] = relax.floor %x
// CHECK-NEXT:  %[[ONES:.*]] = relax.constant {values = [1.0]}
// CHECK-NEXT:  func.return %[[Y]], %[[ONES]]
!t = !relax.tensor<[4], f32>
func.func @stand_in(%x: !t) -> !t {
  %rounded = relax.floor %x : !t
  %y = relax.detach %rounded, %x : !t
  func.return %y : !t
}

// -----

// The cotangents of a split's parts are concatenated.
// CHECK-LABEL: func.func @split
// CHECK:       %[[D:.*]] = relax.concat
// CHECK-NEXT:  func.return %y, %[[D]]
!half = !relax.tensor<[2], f32>
func.func @split(%x: !relax.tensor<[4], f32>) -> !half {
  %a = relax.slice %x {axis = 0} : !half
  %b = relax.slice %x {axis = 0, start = 2} : !half
  %y = relax.multiply %a, %b : !half
  func.return %y : !half
}

// -----

// The backward pass holds %h anyway, so it computes the activation again.
// CHECK-LABEL: func.func @recomputed
// CHECK:       %a = relax.silu %h
// CHECK:       %[[AGAIN:.*]] = relax.silu %h attributes {relax.backward, relax.recomputed
// CHECK-NEXT:  relax.call_tir @linear_backward{{.*}}%[[AGAIN]])
!t = !relax.tensor<[8, 4], f32>
func.func @recomputed(%x: !t, %w: !relax.tensor<[4, 4], f32> {relax.weight = "w"}) -> !t {
  %h = relax.linear %x, %w : !t
  %a = relax.silu %h : !t
  %y = relax.linear %a, %w : !t
  func.return %y : !t
}

// -----

// A gradient has its value's placement.
// CHECK-LABEL: func.func @annotated
// CHECK:       relax.call_tir @sin_backward
// CHECK-NEXT:  dist.annotate %{{.*}} mesh<tp=2>, "S[0]"
!t = !relax.tensor<[4], f32>
func.func @annotated(%x: !t) -> !t {
  %placed = dist.annotate %x mesh<tp=2>, "S[0]"
  %y = relax.sin %placed : !t
  func.return %y : !t
}

// -----

// State is copied before it is overwritten, if the backward pass reads it.
// CHECK-LABEL: func.func @overwritten
// CHECK:       %[[OLD:.*]] = relax.reshape %s
// CHECK-NEXT:  relax.assign %s
// CHECK:       relax.call_tir @multiply_backward(%{{.*}}, %[[OLD]])
!t = !relax.tensor<[4], f32>
func.func @overwritten(%x: !t, %s: !t {relax.state = "s"}) -> !t {
  %y = relax.multiply %x, %s : !t
  %new = relax.assign %s, %x : !t
  func.return %y : !t
}
