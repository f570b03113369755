// RUN: meshloom-opt %s -p propagate-sharding,legalize-ops,lower-global-view-to-local-view,accumulate-locally | filecheck %s

// The all-reduce follows the accumulator, and so does what no accumulator needs.
// CHECK-LABEL: func.func @reduced_once
// CHECK-NEXT:  %[[PART:.*]] = relax.call_tir @sum
// CHECK-NEXT:  %[[OWN:.*]] = relax.call_tir @accumulate(%total, %[[PART]]) in_place [0]
// CHECK-NEXT:  relax.call_tir @exp
// CHECK-NEXT:  ccl.all_reduce sum %[[OWN]]
!t = !relax.tensor<[4], f32>
tir.func @accumulate(%total: !tir.buffer<[4], f32>, %part: !tir.buffer<[4], f32>) -> (%total) {
  tir.block spatial(i: 4) {
    %number = tir.index microbatch_number
    %one = arith.constant 1 : i64
    %first = arith.cmpi slt, %number, %one : i64
    %new = tir.load %part[i]
    %old = tir.load %total[i]
    %sum = arith.addf %old, %new : f32
    %kept = arith.select %first, %new, %sum : f32
    tir.store %kept, %total[i]
  }
}
func.func @reduced_once(%x: !relax.tensor<[6, 4], f32>, %y: !t, %total: !t {relax.state = "total", relax.accumulator = 3 : i64}) -> (!t, !t) {
  %rows = dist.annotate %x mesh<dp=2>, "S[0]"
  %other = relax.exp %y : !t
  %part = relax.sum %rows {axes = [0]} : !t
  %new = relax.call_tir @accumulate(%total, %part) in_place [0] : !t
  func.return %new, %other : !t, !t
}
