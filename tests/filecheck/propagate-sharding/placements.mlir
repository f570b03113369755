// The checks name values and not ops, since the placements are the same on operators and kernels.
// RUN: meshloom-opt %s -p propagate-sharding --split-input-file | filecheck %s
// RUN: meshloom-opt %s -p legalize-ops,propagate-sharding --split-input-file | filecheck %s

// CHECK-LABEL: @contract_sharded_axis
// CHECK-SAME:  %w: !dist.tensor<[8, 8], f32, mesh<tp=2>, "S[0]">
// CHECK-NEXT:  %y = {{.*}} "P(sum)">
// CHECK-NEXT:  dist.reshard %y : {{.*}} "R">
!t = !relax.tensor<[8, 8], f32>
func.func @contract_sharded_axis(%x: !t, %w: !t) -> !t {
  %columns = dist.annotate %x mesh<tp=2>, "S[1]"
  %y = relax.matmul %columns, %w : !t
  func.return %y : !t
}

// -----

// CHECK-LABEL: @annotated_result_spreads_backward
// CHECK-SAME:  %x: !dist.tensor<[4, 6], f32, mesh<tp=2>, "S[1]">
// CHECK-NOT:   dist.reshard
// CHECK:       func.return {{.*}} "S[0]">
func.func @annotated_result_spreads_backward(%x: !relax.tensor<[4, 6], f32>) -> !relax.tensor<[6, 4], f32> {
  %y = relax.transpose %x {order = [1, 0]} : !relax.tensor<[6, 4], f32>
  %rows = dist.annotate %y mesh<tp=2>, "S[0]"
  func.return %rows : !relax.tensor<[6, 4], f32>
}

// -----

// CHECK-LABEL: @partial_sums_add_before_they_are_reduced
// CHECK-NOT:   dist.reshard
// CHECK:       %both = {{.*}} "P(sum)">
// CHECK-NEXT:  dist.reshard %both
// CHECK-NEXT:  %y = {{.*}} "R">
!t = !relax.tensor<[8, 8], f32>
func.func @partial_sums_add_before_they_are_reduced(%x: !t, %u: !t, %v: !t) -> !t {
  %columns = dist.annotate %x mesh<tp=2>, "S[1]"
  %a = relax.matmul %columns, %u : !t
  %b = relax.matmul %columns, %v : !t
  %both = relax.add %a, %b : !t
  %y = relax.relu %both : !t
  func.return %y : !t
}

// -----

// CHECK-LABEL: @partial_maximum_does_not_pass_negation
// CHECK-NEXT:  %top = {{.*}} "P(max)">
// CHECK-NEXT:  dist.reshard %top
// CHECK-NEXT:  %y = {{.*}} "R">
!row = !relax.tensor<[4], f32>
func.func @partial_maximum_does_not_pass_negation(%x: !relax.tensor<[4, 7], f32>) -> !row {
  %columns = dist.annotate %x mesh<tp=2>, "S[1]"
  %top = relax.max %columns {axes = [1]} : !row
  %y = relax.negative %top : !row
  func.return %y : !row
}

// -----

// CHECK-LABEL: @softmax_keeps_its_rows_divided
// CHECK-NEXT:  %y = {{.*}} "S[1]">
!t = !relax.tensor<[4, 8], f32>
func.func @softmax_keeps_its_rows_divided(%x: !t) -> !t {
  %columns = dist.annotate %x mesh<tp=2>, "S[1]"
  %y = relax.softmax %columns {axis = 1} : !t
  func.return %y : !t
}

// -----

// CHECK-LABEL: @product_with_own_transpose_gathers_one_side
// CHECK-NEXT:  dist.reshard %x : {{.*}} "R">
// CHECK-NEXT:  %y = {{.*}} "S[0]">
// CHECK-NEXT:  func.return
func.func @product_with_own_transpose_gathers_one_side(%x: !relax.tensor<[6, 2], f32>) -> !relax.tensor<[6, 6], f32> {
  %rows = dist.annotate %x mesh<tp=2>, "S[0]"
  %y = relax.linear %rows, %rows : !relax.tensor<[6, 6], f32>
  %kept = dist.annotate %y mesh<tp=2>, "S[0]"
  func.return %kept : !relax.tensor<[6, 6], f32>
}

// -----

// CHECK-LABEL: @reshape_cuts_at_whole_heads
// CHECK-SAME:  "S[1: 9 x 4]"
// CHECK-NEXT:  %heads = {{.*}} "S[1]">
func.func @reshape_cuts_at_whole_heads(%x: !relax.tensor<[n, 36], f32>) -> !relax.tensor<[n, 9, 4], f32> {
  %columns = dist.annotate %x mesh<tp=2>, "S[1]"
  %heads = relax.reshape %columns : !relax.tensor<[n, 9, 4], f32>
  func.return %heads : !relax.tensor<[n, 9, 4], f32>
}

// -----

// Five and four query heads both need the middle key head.
// CHECK-LABEL: @nine_query_heads_share_three_key_heads
// CHECK-SAME:  %k: !dist.tensor<[3, n, 4], f32, mesh<tp=2>, "S[0: ~3]">
// CHECK-SAME:  %v: !dist.tensor<[3, n, 4], f32, mesh<tp=2>, "S[0: ~3]">
// CHECK-NEXT:  %y = {{.*}} "S[0]">
!q = !relax.tensor<[9, n, 4], f32>
!kv = !relax.tensor<[3, n, 4], f32>
func.func @nine_query_heads_share_three_key_heads(%q: !q, %k: !kv, %v: !kv) -> !q {
  %heads = dist.annotate %q mesh<tp=2>, "S[0]"
  %y = relax.attention %heads, %k, %v {scale = 0.5} : !q
  func.return %y : !q
}

// -----

// CHECK-LABEL: @lookup_in_sharded_table_is_partial
// CHECK-NEXT:  %y = {{.*}} "P(sum)">
!y = !relax.tensor<[n, 4], f32>
func.func @lookup_in_sharded_table_is_partial(%table: !relax.tensor<[9, 4], f32>, %ids: !relax.tensor<[n], i64>) -> !y {
  %rows = dist.annotate %table mesh<tp=2>, "S[0]"
  %y = relax.take %rows, %ids : !y
  func.return %y : !y
}

// -----

// CHECK-LABEL: @state_follows_its_update
// CHECK-SAME:  %cache: !dist.tensor<[3, 8], f32, mesh<tp=2>, "S[0]">
// CHECK-NEXT:  %new = {{.*}} "S[0]">
!cache = !relax.tensor<[3, 8], f32>
func.func @state_follows_its_update(%cache: !cache {relax.state = "cache"}, %at: !relax.tensor<[n], i64>, %x: !relax.tensor<[3, n], f32>) -> !cache {
  %heads = dist.annotate %x mesh<tp=2>, "S[0]"
  %new = relax.update %cache, %at, %heads {axis = 1} : !cache
  func.return %new : !cache
}

// -----

// CHECK-LABEL: @mesh_axes_are_independent
// CHECK-NEXT:  %y = {{.*}} "S[0], S[1]">
!t = !relax.tensor<[4, 4], f32>
func.func @mesh_axes_are_independent(%x: !t, %w: !t) -> !t {
  %batch = dist.annotate %x mesh<dp=2, tp=2>, "S[0], R"
  %rows = dist.annotate %w mesh<dp=2, tp=2>, "R, S[0]"
  %y = relax.linear %batch, %rows : !t
  func.return %y : !t
}

// -----

// CHECK-LABEL: @written_kernel_is_placed_by_its_indices
// CHECK-SAME:  %scale: !dist.tensor<[], f32, mesh<tp=2>, "R">
// CHECK-NEXT:  %y = {{.*}} "P(sum)">
tir.func @scaled_sum(%a: !tir.buffer<[rows, width], f32>, %s: f32) -> (%b: !tir.buffer<[rows], f32>) {
  tir.block spatial(i: rows) reduce(k: width) {
    %v = tir.load %a[i, k]
    %scaled = arith.mulf %v, %s : f32
    tir.store sum %scaled, %b[i]
  }
}
func.func @written_kernel_is_placed_by_its_indices(%x: !relax.tensor<[n, 7], f32>, %scale: !relax.tensor<[], f32>) -> !relax.tensor<[n], f32> {
  %columns = dist.annotate %x mesh<tp=2>, "S[1]"
  %y = relax.call_tir @scaled_sum(%columns, %scale) : !relax.tensor<[n], f32>
  func.return %y : !relax.tensor<[n], f32>
}

// -----

// CHECK-LABEL: @stencil_keeps_its_operand_sharded
// CHECK-NEXT:  relax.call_tir @difference(%x) : {{.*}} "S[0]">
tir.func @difference(%a: !tir.buffer<[n], f32>) -> (%b: !tir.buffer<[n], f32>) {
  tir.block spatial(i: n) {
    %here = tir.load %a[i]
    %before = tir.load %a[i - 1]
    %step = arith.subf %here, %before : f32
    tir.store %step, %b[i]
  }
}
!t = !relax.tensor<[8], f32>
func.func @stencil_keeps_its_operand_sharded(%x: !t) -> !t {
  %pieces = dist.annotate %x mesh<tp=2>, "S[0]"
  %y = relax.call_tir @difference(%pieces) : !t
  func.return %y : !t
}

// -----

// CHECK-LABEL: @one_worker_needs_no_placements
// CHECK-NOT:   dist.
// CHECK:       func.return
!t = !relax.tensor<[4], f32>
func.func @one_worker_needs_no_placements(%x: !t) -> !t {
  %whole = dist.annotate %x mesh<>, "R"
  func.return %whole : !t
}

// -----

// An input is known by its argument's name, so it must not take the annotation's.
// CHECK-LABEL: @unnamed_argument_stays_unnamed
// CHECK-SAME:  (%0: !dist.tensor
!t = !relax.tensor<[4], f32>
func.func @unnamed_argument_stays_unnamed(%0: !t) -> !t {
  %pieces = dist.annotate %0 mesh<tp=2>, "S[0]"
  func.return %pieces : !t
}
