// RUN: meshloom-opt %s -p vectorize-blocks --split-input-file | filecheck %s -DLANES=8
// RUN: meshloom-opt %s -p 'vectorize-blocks{arch=avx512}' --split-input-file | filecheck %s -DLANES=16
// RUN: meshloom-opt %s -p 'vectorize-blocks{arch=neon}' --split-input-file | filecheck %s -DLANES=4

// CHECK:       tir.block spatial(i: n, j: 100) vectorize(j: [[LANES]])
// CHECK-LABEL: @vectors_follow_memory
tir.func @pointwise(%x: !tir.buffer<[n, 100], f32>) -> (%y: !tir.buffer<[n, 100], f32>) {
  tir.block spatial(j: 100, i: n) {
    %v = tir.load %x[i, j]
    %w = math.exp %v : f32
    tir.store %w, %y[i, j]
  }
}
!t = !relax.tensor<[n, 100], f32>
func.func @vectors_follow_memory(%x: !t) -> !t {
  %y = relax.call_tir @pointwise(%x) : !t
  func.return %y : !t
}

// -----

// The rows are the inner loop, and share each vector of the right factor.
// CHECK:       tir.block spatial(j: 70, i: 25) reduce(k: 32) vectorize(j: [[LANES]]) unroll(i: {{[0-9]+}}, j: {{[0-9]+}}
// CHECK-LABEL: @matmul_gets_a_register_tile
tir.func @matmul(%a: !tir.buffer<[25, 32], f32>, %b: !tir.buffer<[32, 70], f32>) -> (%c: !tir.buffer<[25, 70], f32>) {
  tir.block spatial(i: 25, j: 70) reduce(k: 32) {
    %l = tir.load %a[i, k]
    %r = tir.load %b[k, j]
    %p = arith.mulf %l, %r : f32
    tir.store sum %p, %c[i, j]
  }
}
func.func @matmul_gets_a_register_tile(%a: !relax.tensor<[25, 32], f32>, %b: !relax.tensor<[32, 70], f32>) -> !relax.tensor<[25, 70], f32> {
  %c = relax.call_tir @matmul(%a, %b) : !relax.tensor<[25, 70], f32>
  func.return %c : !relax.tensor<[25, 70], f32>
}

// -----

// CHECK:       tir.block spatial(row: 300) reduce(k: 300) vectorize(k: [[LANES]]) unroll(k:
// CHECK:       tir.block spatial(column: 300) reduce(k: 300) vectorize(column: [[LANES]]) unroll(column:
// CHECK-LABEL: @reductions_read_whole_vectors
tir.func @sums(%x: !tir.buffer<[300, 300], f32>) -> (%y: !tir.buffer<[2, 300], f32>) {
  tir.block spatial(row: 300) reduce(k: 300) {
    %v = tir.load %x[row, k]
    tir.store sum %v, %y[0, row]
  }
  tir.block spatial(column: 300) reduce(k: 300) {
    %v = tir.load %x[k, column]
    tir.store sum %v, %y[1, column]
  }
}
func.func @reductions_read_whole_vectors(%x: !relax.tensor<[300, 300], f32>) -> !relax.tensor<[2, 300], f32> {
  %y = relax.call_tir @sums(%x) : !relax.tensor<[2, 300], f32>
  func.return %y : !relax.tensor<[2, 300], f32>
}

// -----

// CHECK:       vectorize(j: [[LANES]]) unroll(i: [[LANES]]) {
// CHECK-LABEL: @transposition_gets_a_square
tir.func @transpose(%x: !tir.buffer<[35, 35], f32>) -> (%y: !tir.buffer<[35, 35], f32>) {
  tir.block spatial(i: 35, j: 35) {
    %v = tir.load %x[j, i]
    tir.store %v, %y[i, j]
  }
}
!t = !relax.tensor<[35, 35], f32>
func.func @transposition_gets_a_square(%x: !t) -> !t {
  %y = relax.call_tir @transpose(%x) : !t
  func.return %y : !t
}

// -----

// CHECK:       tir.block spatial(i: 40) {
// CHECK-LABEL: @gather_stays_scalar
tir.func @gather(%x: !tir.buffer<[40], f32>, %ids: !tir.buffer<[40], i64>) -> (%y: !tir.buffer<[40], f32>) {
  tir.block spatial(i: 40) {
    %id = tir.load %ids[i]
    %v = tir.load %x[%id]
    tir.store %v, %y[i]
  }
}
!t = !relax.tensor<[40], f32>
func.func @gather_stays_scalar(%x: !t, %ids: !relax.tensor<[40], i64>) -> !t {
  %y = relax.call_tir @gather(%x, %ids) : !t
  func.return %y : !t
}

// -----

// CHECK:       tir.block spatial(i: 7, j: 64) vectorize(i: 2) unroll(j: 3) {
// CHECK-LABEL: @written_choice_is_kept
tir.func @copy(%x: !tir.buffer<[7, 64], f32>) -> (%y: !tir.buffer<[7, 64], f32>) {
  tir.block spatial(i: 7, j: 64) vectorize(i: 2) unroll(j: 3) {
    %v = tir.load %x[i, j]
    tir.store %v, %y[i, j]
  }
}
!t = !relax.tensor<[7, 64], f32>
func.func @written_choice_is_kept(%x: !t) -> !t {
  %y = relax.call_tir @copy(%x) : !t
  func.return %y : !t
}
