// RUN: meshloom-opt %s -p propagate-sharding --split-input-file | filecheck %s
// RUN: meshloom-opt %s -p legalize-ops,propagate-sharding --split-input-file | filecheck %s

// CHECK-LABEL: @smaller_operand_is_sent
// CHECK-NEXT:  dist.reshard %x : {{.*}} "R">
// CHECK-NEXT:  %y = {{.*}} "S[1]">
!y = !relax.tensor<[4, 512], f32>
func.func @smaller_operand_is_sent(%x: !relax.tensor<[4, 8], f32>, %w: !relax.tensor<[512, 8], f32>) -> !y {
  %tokens = dist.annotate %x mesh<tp=2>, "S[0]"
  %rows = dist.annotate %w mesh<tp=2>, "S[0]"
  %y = relax.linear %tokens, %rows : !y
  %kept = dist.annotate %y mesh<tp=2>, "S[1]"
  func.return %kept : !y
}

// -----

// CHECK-LABEL: @later_annotation_decides
// CHECK-NEXT:  dist.reshard %a : {{.*}} "S[1]">
// CHECK-NEXT:  %sum = {{.*}} "S[1]">
// CHECK-NEXT:  %y =
// CHECK-NEXT:  func.return
!t = !relax.tensor<[4, 4], f32>
func.func @later_annotation_decides(%a: !t, %b: !t) -> !t {
  %rows = dist.annotate %a mesh<tp=2>, "S[0]"
  %columns = dist.annotate %b mesh<tp=2>, "S[1]"
  %sum = relax.add %rows, %columns : !t
  %y = relax.exp %sum : !t
  %kept = dist.annotate %y mesh<tp=2>, "S[1]"
  func.return %kept : !t
}

// -----

// Either way, the operand is gathered and nothing else is sent.
// CHECK-LABEL: @tie_leaves_the_arithmetic_divided
// CHECK-NEXT:  dist.reshard %x : {{.*}} "R">
// CHECK-NEXT:  %y = {{.*}} "S[0]">
tir.func @mirrored(%a: !tir.buffer<[8], f32>) -> (%b: !tir.buffer<[8], f32>) {
  tir.block spatial(i: 8) {
    %here = tir.load %a[i]
    %opposite = tir.load %a[7 - i]
    %v = arith.mulf %here, %opposite : f32
    tir.store %v, %b[i]
  }
}
!t = !relax.tensor<[8], f32>
func.func @tie_leaves_the_arithmetic_divided(%x: !t) -> !t {
  %pieces = dist.annotate %x mesh<tp=2>, "S[0]"
  %y = relax.call_tir @mirrored(%pieces) : !t
  %kept = dist.annotate %y mesh<tp=2>, "S[0]"
  func.return %kept : !t
}

// -----

// CHECK-LABEL: @replicated_is_binding
// CHECK-SAME:  %b: !dist.tensor<[8], f32, mesh<tp=2>, "R">
// CHECK-NEXT:  dist.reshard %b : {{.*}} "S[0]">
!t = !relax.tensor<[8], f32>
func.func @replicated_is_binding(%a: !t, %b: !t) -> !t {
  %pieces = dist.annotate %a mesh<tp=2>, "S[0]"
  %whole = dist.annotate %b mesh<tp=2>, "R"
  %y = relax.add %pieces, %whole : !t
  func.return %y : !t
}

// -----

// CHECK-LABEL: @gathered_value_is_sliced_for_other_readers
// CHECK-NEXT:  %[[WHOLE:.*]] = dist.reshard %x : {{.*}} "R">
// CHECK-NEXT:  dist.reshard %[[WHOLE]] : {{.*}} "S[1]">
// CHECK-NEXT:  func.return
!t = !relax.tensor<[4, 4], f32>
func.func @gathered_value_is_sliced_for_other_readers(%x: !t) -> (!t, !t) {
  %rows = dist.annotate %x mesh<tp=2>, "S[0]"
  %columns = dist.annotate %rows mesh<tp=2>, "S[1]"
  %whole = dist.annotate %rows mesh<tp=2>, "R"
  func.return %columns, %whole : !t, !t
}

// -----

// CHECK-LABEL: @bias_joins_a_sum_of_partials
// CHECK:       dist.reshard %bias : {{.*}} "P(sum)">
// CHECK-NEXT:  %biased = {{.*}} "P(sum)">
// CHECK-NEXT:  %y = {{.*}} "P(sum)">
!t = !relax.tensor<[8, 8], f32>
func.func @bias_joins_a_sum_of_partials(%x: !t, %u: !t, %v: !t, %bias: !t) -> !t {
  %columns = dist.annotate %x mesh<tp=2>, "S[1]"
  %a = relax.matmul %columns, %u : !t
  %b = relax.matmul %columns, %v : !t
  %biased = relax.add %a, %bias : !t
  %y = relax.add %biased, %b : !t
  func.return %y : !t
}

// -----

// CHECK-LABEL: @range_is_made_again_and_never_sent
// CHECK-NOT:   dist.reshard
// CHECK:       func.return {{.*}} "S[0]">, {{.*}} "R">
!t = !relax.tensor<[8], f32>
func.func @range_is_made_again_and_never_sent() -> (!t, !t) {
  %ramp = relax.arange : !t
  %pieces = dist.annotate %ramp mesh<tp=2>, "S[0]"
  %y = relax.exp %pieces : !t
  func.return %pieces, %y : !t, !t
}

// -----

// CHECK-LABEL: @main
// CHECK-SAME:  "S[0]"> {relax.input = "x.0"}
// CHECK-NEXT:  %y = {{.*}} "S[0]">
!t = !relax.tensor<[8], f32>
func.func private @first_negated(%pair: tuple<!t, tuple<!t>>) -> !t {
  %first = relax.tuple_get %pair[0]
  %y = relax.negative %first : !t
  func.return %y : !t
}
func.func @main(%x: tuple<!t, tuple<!t>>) -> !t {
  %called = func.call @first_negated(%x) : (tuple<!t, tuple<!t>>) -> !t
  %pieces = dist.annotate %called mesh<tp=2>, "S[0]"
  func.return %pieces : !t
}
