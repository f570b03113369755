// RUN: meshloom-opt %s -p propagate-sharding,lower-global-view-to-local-view --split-input-file | filecheck %s

// CHECK:       dist.mesh = #dist.mesh<tp=2>, dist.local_view
// CHECK:       tir.block spatial({{.*}}: 4, {{.*}}: 6)
// CHECK-LABEL: @even_pieces_shrink
// CHECK-SAME:  %x: !relax.tensor<[4, 6], f32> {{.*}}dist.global = !dist.tensor<[8, 6], f32, mesh<tp=2>, "S[0]">
// CHECK-NOT:   ccl.
// CHECK:       func.return
!t = !relax.tensor<[8, 6], f32>
func.func @even_pieces_shrink(%x: !t) -> !t {
  %rows = dist.annotate %x mesh<tp=2>, "S[0]"
  %y = relax.exp %rows : !t
  %kept = dist.annotate %y mesh<tp=2>, "S[0]"
  func.return %kept : !t
}

// -----

// CHECK:       reduce({{.*}}: 4 - rank(tp, 2))
// CHECK-LABEL: @uneven_pieces_depend_on_the_rank
// CHECK-SAME:  %x: !relax.tensor<[4 - rank(tp, 2)], f32>
// CHECK:       ccl.all_reduce sum {{.*}} along "tp"
func.func @uneven_pieces_depend_on_the_rank(%x: !relax.tensor<[7], f32>) -> !relax.tensor<[], f32> {
  %pieces = dist.annotate %x mesh<tp=2>, "S[0]"
  %y = relax.sum %pieces {axes = [0]} : !relax.tensor<[], f32>
  func.return %y : !relax.tensor<[], f32>
}

// -----

// CHECK:       arith.constant 7.0{{.*}} : f32
// CHECK-LABEL: @mean_divides_by_the_global_count
// CHECK:       ccl.all_reduce sum
func.func @mean_divides_by_the_global_count(%x: !relax.tensor<[7], f32>) -> !relax.tensor<[], f32> {
  %pieces = dist.annotate %x mesh<tp=2>, "S[0]"
  %y = relax.mean %pieces {axes = [0]} : !relax.tensor<[], f32>
  func.return %y : !relax.tensor<[], f32>
}

// -----

// CHECK-LABEL: @empty_worker_gives_the_identity
// CHECK:       ccl.all_reduce min
func.func @empty_worker_gives_the_identity(%x: !relax.tensor<[2], i32>) -> !relax.tensor<[], i32> {
  %pieces = dist.annotate %x mesh<tp=3>, "S[0]"
  %y = relax.min %pieces {axes = [0]} : !relax.tensor<[], i32>
  func.return %y : !relax.tensor<[], i32>
}

// -----

// CHECK:       tir.index {{.*}}4 * rank(tp, 2)
// CHECK-LABEL: @index_used_as_a_value_is_global
tir.func @add_position(%a: !tir.buffer<[n], i64>) -> (%b: !tir.buffer<[n], i64>) {
  tir.block spatial(i: n) {
    %v = tir.load %a[i]
    %position = tir.index i
    %sum = arith.addi %v, %position : i64
    tir.store %sum, %b[i]
  }
}
!t = !relax.tensor<[8], i64>
func.func @index_used_as_a_value_is_global(%x: !t) -> !t {
  %pieces = dist.annotate %x mesh<tp=2>, "S[0]"
  %y = relax.call_tir @add_position(%pieces) : !t
  func.return %y : !t
}

// -----

// CHECK:       tir.load %key[{{.*}}rank(tp, 2)
// CHECK-LABEL: @nine_query_heads_find_their_key_heads
// CHECK-SAME:  %q: !relax.tensor<[5 - rank(tp, 2), n, 4], f32>
// CHECK-SAME:  %k: !relax.tensor<[2, n, 4], f32>
// CHECK-NEXT:  relax.call_tir @attention(%q, %k, %v)
!q = !relax.tensor<[9, n, 4], f32>
!kv = !relax.tensor<[3, n, 4], f32>
func.func @nine_query_heads_find_their_key_heads(%q: !q, %k: !kv, %v: !kv) -> !q {
  %heads = dist.annotate %q mesh<tp=2>, "S[0]"
  %y = relax.attention %heads, %k, %v {causal = true, scale = 0.5} : !q
  func.return %y : !q
}

// -----

// Both workers hold the middle element, which must count once.
// CHECK-LABEL: @shared_unit_is_reduced_once
// CHECK-SAME:  %x: !relax.tensor<[2], f32>
// CHECK:       ccl.
func.func @shared_unit_is_reduced_once(%x: !relax.tensor<[3], f32>) -> !relax.tensor<[], f32> {
  %pieces = dist.annotate %x mesh<tp=2>, "S[0: ~3]"
  %y = relax.sum %pieces {axes = [0]} : !relax.tensor<[], f32>
  func.return %y : !relax.tensor<[], f32>
}

// -----

// CHECK:       tir.index {{.*}}rank(tp, 2)
// CHECK:       arith.subi
// CHECK-LABEL: @lookup_subtracts_the_first_row
// CHECK:       ccl.all_reduce sum
!y = !relax.tensor<[8, 4], f32>
func.func @lookup_subtracts_the_first_row(%table: !relax.tensor<[9, 4], f32>, %ids: !relax.tensor<[8], i64>) -> !y {
  %rows = dist.annotate %table mesh<tp=2>, "S[0]"
  %y = relax.take %rows, %ids : !y
  func.return %y : !y
}

// -----

// CHECK-LABEL: @state_is_updated_in_its_pieces
// CHECK-SAME:  %cache: !relax.tensor<[2 - rank(tp, 2), 8], f32>
// CHECK-NEXT:  relax.call_tir @update(%cache, %at, %x) in_place [0]
!cache = !relax.tensor<[3, 8], f32>
func.func @state_is_updated_in_its_pieces(%cache: !cache {relax.state = "cache"}, %at: !relax.tensor<[n], i64>, %x: !relax.tensor<[3, n], f32>) -> !cache {
  %heads = dist.annotate %x mesh<tp=2>, "S[0]"
  %new = relax.update %cache, %at, %heads {axis = 1} : !cache
  func.return %new : !cache
}

// -----

// CHECK:       tir.for (t: 6)
// CHECK-LABEL: @kernel_with_a_loop_keeps_it
// CHECK-SAME:  %x: !relax.tensor<[2, 6], f32>
tir.func @running_sum(%a: !tir.buffer<[rows, n], f32>) -> (%b: !tir.buffer<[rows, n], f32>) {
  tir.for (t: n) {
    tir.block spatial(i: rows) {
      %before = tir.load %b[i, t - 1]
      %v = tir.load %a[i, t]
      %sum = arith.addf %before, %v : f32
      tir.store %sum, %b[i, t]
    }
  }
}
!t = !relax.tensor<[4, 6], f32>
func.func @kernel_with_a_loop_keeps_it(%x: !t) -> !t {
  %rows = dist.annotate %x mesh<tp=2>, "S[0]"
  %y = relax.call_tir @running_sum(%rows) : !t
  func.return %y : !t
}

// -----

// CHECK:       tir.func @add_rows(%total: !tir.buffer<[3 - rank(tp, 2)], f32>, {{.*}}) -> (%total)
// CHECK-LABEL: @written_update_runs_on_pieces
// CHECK-NEXT:  relax.call_tir @add_rows(%sums, %x) in_place [0]
tir.func @add_rows(%total: !tir.buffer<[m], f32>, %a: !tir.buffer<[m, n], f32>) -> (%total) {
  tir.block spatial(i: m) reduce(k: n) {
    %v = tir.load %a[i, k]
    tir.store sum %v, %total[i] accumulate
  }
}
!t = !relax.tensor<[5], f32>
func.func @written_update_runs_on_pieces(%sums: !t {relax.state = "sums"}, %x: !relax.tensor<[5, 4], f32>) -> !t {
  %rows = dist.annotate %x mesh<tp=2>, "S[0]"
  %new = relax.call_tir @add_rows(%sums, %rows) in_place [0] : !t
  func.return %new : !t
}
