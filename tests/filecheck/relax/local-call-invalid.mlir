// RUN: meshloom-opt %s --split-input-file --verify-diagnostics --parsing-diagnostics | filecheck %s

// CHECK: @copy needs <[8], f32> where the call has <[4], f32>, one worker's shard of !dist.tensor<[8], f32, mesh<tp=2>, "S[0]">
tir.func @copy(%a: !tir.buffer<[8], f32>) -> (%b: !tir.buffer<[8], f32>) {
  tir.block spatial(i: 8) {
    %v = tir.load %a[i]
    tir.store %v, %b[i]
  }
}
!pieces = !dist.tensor<[8], f32, mesh<tp=2>, "S[0]">
func.func @global_shape(%x: !pieces) {
  %y = relax.call_tir_local_view @copy(%x) : !pieces
  func.return
}

// -----

// CHECK: @copy needs <[5], f32> where the call has <[{{.*}}rank(tp, 2){{.*}}], f32>
tir.func @copy(%a: !tir.buffer<[5], f32>) -> (%b: !tir.buffer<[5], f32>) {
  tir.block spatial(i: 5) {
    %v = tir.load %a[i]
    tir.store %v, %b[i]
  }
}
!pieces = !dist.tensor<[9], f32, mesh<tp=2>, "S[0]">
func.func @right_for_one_worker_only(%x: !pieces) {
  %y = relax.call_tir_local_view @copy(%x) : !pieces
  func.return
}

// -----

// CHECK: @copy needs <[4], f32> where the call has <[8], f32>, one worker's shard of !dist.tensor<[8], f32, mesh<tp=2>, "P(sum)">
tir.func @copy(%a: !tir.buffer<[n], f32>) -> (%b: !tir.buffer<[n], f32>) {
  tir.block spatial(i: n) {
    %v = tir.load %a[i]
    tir.store %v, %b[i]
  }
}
func.func @result_of_another_shape(%x: !dist.tensor<[8], f32, mesh<tp=2>, "S[0]">) {
  %y = relax.call_tir_local_view @copy(%x) : !dist.tensor<[8], f32, mesh<tp=2>, "P(sum)">
  func.return
}

// -----

// CHECK: @copy needs <[5], f32> where the call has <[{{.*}}rank(tp, 2){{.*}}], f32>
!piece = !relax.tensor<[5 - rank(tp, 2)], f32>
builtin.module attributes {dist.mesh = #dist.mesh<tp=2>, dist.local_view} {
tir.func @copy(%a: !tir.buffer<[5], f32>) -> (%b: !tir.buffer<[5], f32>) {
  tir.block spatial(i: 5) {
    %v = tir.load %a[i]
    tir.store %v, %b[i]
  }
}
func.func @call_tir_in_the_local_view(%x: !piece) {
  %y = relax.call_tir @copy(%x) : !piece
  func.return
}
}

// -----

// CHECK: %b of @copy differs between the workers along tp, so it cannot be R there
tir.func @copy(%a: !tir.buffer<[4], f32>) -> (%b: !tir.buffer<[4], f32>) {
  tir.block spatial(i: 4) {
    %v = tir.load %a[i]
    tir.store %v, %b[i]
  }
}
func.func @replica_of_pieces(%x: !dist.tensor<[8], f32, mesh<tp=2>, "S[0]">) {
  %y = relax.call_tir_local_view @copy(%x) : !dist.tensor<[4], f32, mesh<tp=2>, "R">
  func.return
}

// -----

// CHECK: %b of @copy differs between the workers along dp
tir.func @copy(%a: !tir.buffer<[4], f32>) -> (%b: !tir.buffer<[4], f32>) {
  tir.block spatial(i: 4) {
    %v = tir.load %a[i + rank(dp, 2)]
    tir.store %v, %b[i]
  }
}
!whole = !dist.tensor<[4], f32, mesh<dp=2, tp=2>, "R">
func.func @replica_of_the_rank(%x: !whole) {
  %y = relax.call_tir_local_view @copy(%x) : !whole
  func.return
}

// -----

// CHECK: this operand needs a placement: write `as !dist.tensor<...>` after it, or annotate it
tir.func @copy(%a: !tir.buffer<[4], f32>) -> (%b: !tir.buffer<[4], f32>) {
  tir.block spatial(i: 4) {
    %v = tir.load %a[i]
    tir.store %v, %b[i]
  }
}
func.func @unplaced_operand(%x: !relax.tensor<[8], f32>) {
  %y = relax.call_tir_local_view @copy(%x) : !dist.tensor<[8], f32, mesh<tp=2>, "S[0]">
  func.return
}

// -----

// CHECK: each result needs a !dist.tensor type
tir.func @copy(%a: !tir.buffer<[4], f32>) -> (%b: !tir.buffer<[4], f32>) {
  tir.block spatial(i: 4) {
    %v = tir.load %a[i]
    tir.store %v, %b[i]
  }
}
func.func @unplaced_result(%x: !dist.tensor<[8], f32, mesh<tp=2>, "S[0]">) {
  %y = relax.call_tir_local_view @copy(%x) : !relax.tensor<[4], f32>
  func.return
}

// -----

// CHECK: <[4], f32> cannot be taken as !dist.tensor<[8]
tir.func @copy(%a: !tir.buffer<[4], f32>) -> (%b: !tir.buffer<[4], f32>) {
  tir.block spatial(i: 4) {
    %v = tir.load %a[i]
    tir.store %v, %b[i]
  }
}
!pieces = !dist.tensor<[8], f32, mesh<tp=2>, "S[0]">
func.func @another_tensor(%x: !relax.tensor<[4], f32>) {
  %y = relax.call_tir_local_view @copy(%x as !pieces) : !pieces
  func.return
}

// -----

// CHECK: the meshes differ
tir.func @copy(%a: !tir.buffer<[4], f32>) -> (%b: !tir.buffer<[4], f32>) {
  tir.block spatial(i: 4) {
    %v = tir.load %a[i]
    tir.store %v, %b[i]
  }
}
func.func @two_meshes(%x: !dist.tensor<[8], f32, mesh<tp=2>, "S[0]">) {
  %y = relax.call_tir_local_view @copy(%x) : !dist.tensor<[16], f32, mesh<tp=4>, "S[0]">
  func.return
}
