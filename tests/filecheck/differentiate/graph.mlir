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

// -----

// The model's own backward pass gets the real cotangent: gradient reversal.
// CHECK-LABEL: func.func @own_backward
// CHECK-NOT:   relax.cotangent
// CHECK:       %[[G:.*]] = relax.call_tir @sin_backward
// CHECK-NEXT:  %[[D:.*]] = relax.negative %[[G]]
// CHECK-NEXT:  func.return %z, %[[D]]
!t = !relax.tensor<[4], f32>
func.func @own_backward(%x: !t) -> !t {
  %g = relax.cotangent %x {number = 0} : !t
  %dx = relax.negative %g : !t
  %own = relax.own_backward %g, %x, %dx : !t
  %y = relax.detach %x, %own : !t
  %z = relax.sin %y : !t
  func.return %z : !t
}

// -----

// A cross-entropy's gradient is one kernel, with no cotangent of the logarithms before it.
// CHECK-LABEL: func.func @likelihood
// CHECK:       %[[ONES:.*]] = relax.constant {values = [1.0]}
// CHECK-NEXT:  %[[D:.*]] = relax.call_tir @log_softmax_backward(%logs, %labels, %[[ONES]])
// CHECK-NEXT:  func.return %picked, %[[D]]
!t = !relax.tensor<[4, 9], f32>
func.func @likelihood(%x: !t, %labels: !relax.tensor<[4, 1], i64>) -> !relax.tensor<[4, 1], f32> {
  %logs = relax.log_softmax %x {axis = 1} : !t
  %picked = relax.take_along %logs, %labels {axis = 1} : !relax.tensor<[4, 1], f32>
  func.return %picked : !relax.tensor<[4, 1], f32>
}
