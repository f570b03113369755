// RUN: meshloom-opt %s -p legalize-ops,schedule-kernels --split-input-file | filecheck %s

// CHECK:       tir.grid ([[TILE:.*]]: floordiv(n + {{.*}}))
// CHECK-NEXT:  tir.block spatial({{.*}}: min(n - {{.*}} * [[TILE]], {{.*}}))
// CHECK-LABEL: @last_tile_is_cut_short
!t = !relax.tensor<[n], f32>
func.func @last_tile_is_cut_short(%x: !t) -> !t {
  %y = relax.exp %x : !t
  func.return %y : !t
}

// -----

// CHECK:       tir.grid
// CHECK-NOT:   tir.grid
// CHECK:       tir.store max
// CHECK-NOT:   tir.grid
// CHECK-LABEL: @row_reductions_share_one_launch
!t = !relax.tensor<[n, 100], f32>
func.func @row_reductions_share_one_launch(%x: !t) -> !t {
  %y = relax.softmax %x {axis = 1} : !t
  func.return %y : !t
}

// -----

// CHECK:       tir.grid {{.*}} if (n <= {{[0-9]+}})
// CHECK:       tir.grid {{.*}} if ({{[0-9]+}} <= n)
// CHECK-LABEL: @product_has_a_launch_for_each_bucket_of_rows
!t = !relax.tensor<[n, 40], f32>
func.func @product_has_a_launch_for_each_bucket_of_rows(%x: !t, %w: !relax.tensor<[40, 40], f32>) -> !t {
  %y = relax.linear %x, %w : !t
  func.return %y : !t
}

// -----

// CHECK:       tir.grid
// CHECK:       tir.for
// CHECK:       tir.store sum {{.*}} accumulate
// CHECK-LABEL: @long_contraction_accumulates_in_a_loop
!t = !relax.tensor<[40, 1000], f32>
func.func @long_contraction_accumulates_in_a_loop(%x: !t, %w: !t) -> !relax.tensor<[40, 40], f32> {
  %y = relax.linear %x, %w : !relax.tensor<[40, 40], f32>
  func.return %y : !relax.tensor<[40, 40], f32>
}

// -----

// CHECK:       tir.grid ([[TILES:.*]])
// CHECK-NOT:   tir.grid
// CHECK:       tir.for
// CHECK-NOT:   tir.grid
// CHECK-LABEL: @attention_is_one_pass_over_the_keys
!t = !relax.tensor<[2, 300, 16], f32>
func.func @attention_is_one_pass_over_the_keys(%q: !t, %k: !t, %v: !t) -> !t {
  %y = relax.attention %q, %k, %v {causal = true, scale = 0.25} : !t
  func.return %y : !t
}

// -----

// CHECK-COUNT-2: tir.grid
// CHECK-LABEL: @one_query_splits_the_keys_through_workspace
// CHECK-NEXT:  %y, %{{.*}} = relax.call_tir
!q = !relax.tensor<[9, 1, 16], f32>
!kv = !relax.tensor<[3, 1000, 16], f32>
func.func @one_query_splits_the_keys_through_workspace(%q: !q, %k: !kv, %v: !kv) -> !q {
  %y = relax.attention %q, %k, %v {scale = 0.25} : !q
  func.return %y : !q
}

// -----

// CHECK:       tir.grid ()
// CHECK-NEXT:  tir.for (t: 6)
// CHECK-LABEL: @written_loop_runs_in_order
tir.func @running_sum(%a: !tir.buffer<[n], f32>) -> (%b: !tir.buffer<[n], f32>) {
  tir.for (t: n) {
    tir.block {
      %before = tir.load %b[t - 1]
      %v = tir.load %a[t]
      %sum = arith.addf %before, %v : f32
      tir.store %sum, %b[t]
    }
  }
}
!t = !relax.tensor<[6], f32>
func.func @written_loop_runs_in_order(%x: !t) -> !t {
  %y = relax.call_tir @running_sum(%x) : !t
  func.return %y : !t
}

// -----

// CHECK:       tir.grid
// CHECK-LABEL: @unused_scratch_is_no_workspace
// CHECK-NEXT:  %y = relax.call_tir
tir.func @fill(%s: f32) -> (%b: !tir.buffer<[4], f32>) {
  %unused = tir.alloc : !tir.buffer<[4], f32>
  tir.for (t: 4) {
    tir.block { tir.store %s, %b[t] }
  }
}
func.func @unused_scratch_is_no_workspace(%x: !relax.tensor<[], f32>) -> !relax.tensor<[4], f32> {
  %y = relax.call_tir @fill(%x) : !relax.tensor<[4], f32>
  func.return %y : !relax.tensor<[4], f32>
}
