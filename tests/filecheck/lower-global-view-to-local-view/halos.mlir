// RUN: meshloom-opt %s -p propagate-sharding,lower-global-view-to-local-view --split-input-file | filecheck %s

// The first worker sends its last row, and only the second takes one.
// CHECK-LABEL: @a_causal_convolution_looks_one_way
// CHECK-NEXT:  relax.call_tir @pack
// CHECK-NEXT:  ccl.halo_exchange {{.*}} along "tp" gives {{.*}} takes {{.*}} : !relax.tensor<[{{.*}}rank(tp, 2){{.*}}, 1, 1], f32>
// CHECK-NEXT:  relax.call_tir @unpack
// CHECK-NEXT:  relax.call_tir @convolution{{.*}} : !relax.tensor<[1, 1, 4], f32>
// CHECK-NEXT:  func.return
!t = !relax.tensor<[1, 1, 8], f32>
func.func @a_causal_convolution_looks_one_way(%x: !t, %w: !relax.tensor<[1, 1, 2], f32>) -> !t {
  %shards = dist.annotate %x mesh<tp=2>, "S[2]"
  %y = relax.convolution %shards, %w {padding = [1]} : !t
  %kept = dist.annotate %y mesh<tp=2>, "S[2]"
  func.return %kept : !t
}

// -----

// CHECK-LABEL: @a_stride_that_stays_inside_its_shard_sends_nothing
// CHECK-NOT:   ccl.
!t = !relax.tensor<[1, 1, 4], f32>
func.func @a_stride_that_stays_inside_its_shard_sends_nothing(%x: !relax.tensor<[1, 1, 8], f32>) -> !t {
  %shards = dist.annotate %x mesh<tp=2>, "S[2]"
  %y = relax.slice %shards {axis = 2, start = 1, step = 2} : !t
  %kept = dist.annotate %y mesh<tp=2>, "S[2]"
  func.return %kept : !t
}

// -----

// CHECK-LABEL: @a_running_sum_gathers_totals
// CHECK-NEXT:  relax.call_tir @total(%x) : !relax.tensor<[], f64>
// CHECK-NEXT:  ccl.all_gather {{.*}} : !relax.tensor<[3], f64>
// CHECK-NEXT:  relax.call_tir @cumsum
// CHECK-NEXT:  func.return
!t = !relax.tensor<[n], f32>
func.func @a_running_sum_gathers_totals(%x: !t) -> !t {
  %shards = dist.annotate %x mesh<tp=3>, "S[0]"
  %y = relax.cumsum %shards {axis = 0} : !t
  %kept = dist.annotate %y mesh<tp=3>, "S[0]"
  func.return %kept : !t
}

// -----

// CHECK-LABEL: @any_other_carry_goes_from_worker_to_worker
// CHECK-NEXT:  relax.call_tir @carry
// CHECK-NEXT:  ccl.halo_exchange {{.*}} gives rank(tp, 3) takes rank(tp, 3) - 1
// CHECK-NEXT:  relax.call_tir @carry
// CHECK-NEXT:  ccl.halo_exchange
// CHECK-NEXT:  relax.call_tir @logcumsumexp
!t = !relax.tensor<[n], f32>
func.func @any_other_carry_goes_from_worker_to_worker(%x: !t) -> !t {
  %shards = dist.annotate %x mesh<tp=3>, "S[0]"
  %y = relax.logcumsumexp %shards {axis = 0} : !t
  %kept = dist.annotate %y mesh<tp=3>, "S[0]"
  func.return %kept : !t
}

// -----

// A row's 4 weighted values, its greatest score and its total are one result, and no score is.
// CHECK-LABEL: @sharded_keys_leave_accumulators
// CHECK-NEXT:  relax.call_tir @attention{{.*}} : !relax.tensor<[1, 3], f32>, !relax.tensor<[1, 3, 6], f32>{{$}}
// CHECK-NEXT:  ccl.all_reduce max
// CHECK-NOT:   ccl.all_gather
!q = !relax.tensor<[1, 3, 4], f32>
func.func @sharded_keys_leave_accumulators(%q: !q, %k: !relax.tensor<[1, n, 4], f32>) -> !q {
  %keys = dist.annotate %k mesh<tp=2>, "S[1]"
  %y = relax.attention %q, %keys, %keys {scale = 0.5} : !q
  func.return %y : !q
}

// -----

// CHECK-LABEL: @a_mask_that_is_a_band_gives_a_halo_of_keys
// CHECK-NOT:   relax.call_tir @{{arange|less}}
// CHECK:       ccl.halo_exchange
// CHECK-NOT:   ccl.all_
!t = !relax.tensor<[1, 8, 4], f32>
func.func @a_mask_that_is_a_band_gives_a_halo_of_keys(%x: !t) -> !t {
  %shards = dist.annotate %x mesh<tp=2>, "S[1]"
  %keys = relax.arange : !relax.tensor<[8], i64>
  %firsts = relax.arange {start = -1} : !relax.tensor<[8], i64>
  %column = relax.reshape %firsts : !relax.tensor<[8, 1], i64>
  %mask = relax.less_equal %column, %keys : !relax.tensor<[8, 8], i1>
  %y = relax.attention %shards, %shards, %shards, %mask {scale = 0.5, causal = true} : !t
  %kept = dist.annotate %y mesh<tp=2>, "S[1]"
  func.return %kept : !t
}

// -----

// CHECK-LABEL: @rows_stay_with_their_experts
// CHECK-NOT:   ccl.
// CHECK:       relax.call_tir @own_rows
// CHECK-NEXT:  relax.call_tir @sum
// CHECK-NEXT:  ccl.all_reduce sum {{.*}} : !relax.tensor<[3, 4], f32>
// CHECK-NEXT:  func.return
!rows = !relax.tensor<[3, 2, 4], f32>
func.func @rows_stay_with_their_experts(%x: !rows, %w: !relax.tensor<[8, 4, 4], f32>, %chosen: !relax.tensor<[3, 2], i64>) -> !relax.tensor<[3, 4], f32> {
  %experts = dist.annotate %w mesh<ep=2>, "S[0]"
  %products = relax.routed_matmul %x, %experts, %chosen : !rows
  %active = relax.sigmoid %products : !rows
  %y = relax.sum %active {axes = [1]} : !relax.tensor<[3, 4], f32>
  func.return %y : !relax.tensor<[3, 4], f32>
}
