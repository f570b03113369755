// RUN: meshloom-opt %s -p legalize-ops,fuse-kernels,schedule-kernels,compact-buffers,convert-tir-to-tile,chain-launches,chain-launches --split-input-file | filecheck %s

// CHECK:       tile.load "once" %weight
// CHECK-NEXT:  tile.wait
// CHECK-NOT:   tile.wait
// CHECK:       tile.load %x
// CHECK:       tile.store
// CHECK-LABEL: @weights_are_fetched_before_the_wait
!x = !relax.tensor<[1, 64], f32>
func.func @weights_are_fetched_before_the_wait(%x: !x, %w: !relax.tensor<[64, 64], f32> {relax.weight = "w"}) -> !x {
  %y = relax.linear %x, %w : !x
  func.return %y : !x
}

// -----

// CHECK:       tile.launch
// CHECK-NEXT:  tile.wait
// CHECK-LABEL: @one_call_on_a_new_result_makes_a_shared_kernel_wait
!t = !relax.tensor<[64], f32>
func.func @one_call_on_a_new_result_makes_a_shared_kernel_wait(%w: !t {relax.weight = "w"}) -> (!t, !t) {
  %a = relax.exp %w : !t
  %b = relax.exp %a : !t
  func.return %a, %b : !t, !t
}

// -----

// CHECK:       tile.launch
// CHECK-NEXT:  tile.wait
// CHECK-LABEL: @a_lookup_waits_for_its_index
!rows = !relax.tensor<[2, 4], f32>
func.func @a_lookup_waits_for_its_index(%ids: !relax.tensor<[2], i64>, %table: !relax.tensor<[8, 4], f32> {relax.weight = "table"}) -> !rows {
  %y = relax.take %table, %ids : !rows
  func.return %y : !rows
}

// -----

// CHECK:       tile.if
// CHECK-NEXT:  tile.wait
// CHECK:       tile.if
// CHECK:       tile.load "once" %weight
// CHECK-NEXT:  tile.wait
// CHECK-LABEL: @each_joined_grid_waits
!x = !relax.tensor<[1, 64], f32>
func.func @each_joined_grid_waits(%x: !x, %w: !relax.tensor<[64, 64], f32> {relax.weight = "w"}) -> (!x, !x) {
  %sum = relax.add %x, %x : !x
  %y = relax.linear %sum, %w : !x
  func.return %y, %sum : !x, !x
}

// -----

// CHECK:       tile.kernel @add
// CHECK:       tile.load %b
// CHECK-NEXT:  tile.wait
// CHECK:       tile.load %a
// CHECK-LABEL: @only_what_the_last_launch_wrote_waits
!w = !relax.tensor<[64, 64], f32>
func.func @only_what_the_last_launch_wrote_waits(%x: !w) -> (!w, !w, !w) {
  %old = relax.exp %x : !w
  %new = relax.sin %x : !w
  %y = relax.add %new, %old : !w
  func.return %old, %new, %y : !w, !w, !w
}

// -----

// With no rows, the sine launches nothing, and the sum directly follows the exponential.
// CHECK:       tile.kernel @add
// CHECK-NEXT:  tile.launch
// CHECK-NEXT:  tile.wait
// CHECK-LABEL: @a_launch_that_may_be_skipped_settles_nothing
!t = !relax.tensor<[n, 64], f32>
!w = !relax.tensor<[64, 64], f32>
func.func @a_launch_that_may_be_skipped_settles_nothing(%x: !w, %rows: !t) -> (!w, !t, !w) {
  %old = relax.exp %x : !w
  %new = relax.sin %rows : !t
  %y = relax.add %old, %old : !w
  func.return %old, %new, %y : !w, !t, !w
}

// -----

// CHECK:       tile.kernel @attention
// CHECK:       tile.load %value
// CHECK:       tile.load %key
// CHECK-NEXT:  tile.wait
// CHECK:       tile.load %query
// CHECK:       tile.for
// CHECK:       tile.load %key
// CHECK-NEXT:  tile.yield
// CHECK-LABEL: @the_first_keys_come_before_the_wait
!q = !relax.tensor<[2, 1, 64], f32>
!kv = !relax.tensor<[2, n, 64], f32>
func.func @the_first_keys_come_before_the_wait(%x: !q, %k: !kv, %v: !kv) -> (!q, !q) {
  %q = relax.softmax %x {axis = 2} : !q
  %y = relax.attention %q, %k, %v {scale = 0.125} : !q
  func.return %q, %y : !q, !q
}
