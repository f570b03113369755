// RUN: meshloom-opt %s -p 'legalize-ops,join-updates{count=2}' --split-input-file | filecheck %s

// CHECK-LABEL: @tiny_updates_join_and_the_rest_stay
// CHECK-NEXT:  relax.call_tir @{{.*}}(%large, %y) in_place [0]
// CHECK-NEXT:  relax.call_tir @{{.*}}(%a, %x, %b) in_place [0, 2]
// CHECK-NEXT:  relax.call_tir @{{.*}}(%c, %x) in_place [0]
!t = !relax.tensor<[8], f32>
!large = !relax.tensor<[10000], f32>
builtin.module attributes {dist.training} {
func.func @tiny_updates_join_and_the_rest_stay(%x: !t, %y: !large, %a: !t {relax.state = "a"}, %b: !t {relax.state = "b"}, %c: !t {relax.state = "c"}, %large: !large {relax.state = "large"}) -> !t {
  %0 = relax.assign %a, %x : !t
  %1 = relax.assign %large, %y : !large
  %2 = relax.assign %b, %x : !t
  %3 = relax.assign %c, %x : !t
  func.return %x : !t
}
}

// -----

// CHECK-LABEL: @no_update_moves_past_one_of_what_it_reads
// CHECK-NEXT:  relax.call_tir @assign(%a, %b) in_place [0]
// CHECK-NEXT:  relax.call_tir @assign(%b, %x) in_place [0]
!t = !relax.tensor<[8], f32>
builtin.module attributes {dist.training} {
func.func @no_update_moves_past_one_of_what_it_reads(%x: !t, %a: !t {relax.state = "a"}, %b: !t {relax.state = "b"}) -> !t {
  %0 = relax.assign %a, %b : !t
  %1 = relax.assign %b, %x : !t
  func.return %x : !t
}
}
