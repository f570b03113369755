// RUN: meshloom-opt %s -p legalize-ops,lift-weight-transforms --split-input-file | filecheck %s

// CHECK-LABEL: @steps_nest
// CHECK-SAME:  %w: !relax.tensor<[3, 2], bf16>
// CHECK-SAME:  #relax.recipe<transpose[1, 0](cast["bf16"]("w" : !relax.tensor<[2, 3], f32>))>
// CHECK-NEXT:  func.return %w
func.func @steps_nest(%w: !relax.tensor<[2, 3], f32> {relax.weight = "w"}) -> !relax.tensor<[3, 2], bf16> {
  %narrow = relax.cast %w : !relax.tensor<[2, 3], bf16>
  %turned = relax.transpose %narrow {order = [1, 0]} : !relax.tensor<[3, 2], bf16>
  func.return %turned : !relax.tensor<[3, 2], bf16>
}

// -----

// CHECK-LABEL: @two_weights_become_one
// CHECK-SAME:  #relax.recipe<concatenate[1]("a" : {{.*}}, "b" : {{.*}})>
// CHECK-NEXT:  func.return
!t = !relax.tensor<[2, 3], f32>
func.func @two_weights_become_one(%a: !t {relax.weight = "a"}, %b: !t {relax.weight = "b"}) -> !relax.tensor<[2, 6], f32> {
  %both = relax.concat %a, %b {axis = 1} : !relax.tensor<[2, 6], f32>
  func.return %both : !relax.tensor<[2, 6], f32>
}

// -----

// Lifting a transform of the tied weight would keep two copies resident.
// CHECK-LABEL: @inputs_and_tied_weights_stay
// CHECK-NEXT:  relax.call_tir @cast(%x)
// CHECK-NEXT:  relax.call_tir @cast(%tied)
// CHECK-NEXT:  func.return
!t = !relax.tensor<[4], f32>
!half = !relax.tensor<[4], f16>
func.func @inputs_and_tied_weights_stay(%x: !t, %tied: !t {relax.weight = "tied"}, %w: !t {relax.weight = "w"}) -> (!half, !half, !half, !t) {
  %a = relax.cast %x : !half
  %b = relax.cast %tied : !half
  %c = relax.cast %w : !half
  func.return %a, %b, %c, %tied : !half, !half, !half, !t
}
