// RUN: meshloom-opt %s -p 'vectorize-blocks{arch=avx512}' --split-input-file | filecheck %s

// Four vectors by six rows need the fewest loads. Other widths would leave sums unused.
// CHECK:       spatial(j: 128, i: 48) reduce(k: 32) vectorize(j: 16) unroll(i: 6, j: 4,
// CHECK:       spatial(j: 96, i: 48) reduce(k: 32) vectorize(j: 16) unroll(i: 12, j: 2,
// CHECK-LABEL: @register_tile_follows_the_columns
tir.func @matmuls(%a: !tir.buffer<[48, 32], f32>, %b: !tir.buffer<[32, 128], f32>) -> (%c: !tir.buffer<[48, 224], f32>) {
  tir.block spatial(i: 48, j: 128) reduce(k: 32) {
    %l = tir.load %a[i, k]
    %r = tir.load %b[k, j]
    %p = arith.mulf %l, %r : f32
    tir.store sum %p, %c[i, j]
  }
  tir.block spatial(i: 48, j: 96) reduce(k: 32) {
    %l = tir.load %a[i, k]
    %r = tir.load %b[k, j]
    %p = arith.mulf %l, %r : f32
    tir.store sum %p, %c[i, j + 128]
  }
}
func.func @register_tile_follows_the_columns(%a: !relax.tensor<[48, 32], f32>, %b: !relax.tensor<[32, 128], f32>) -> !relax.tensor<[48, 224], f32> {
  %c = relax.call_tir @matmuls(%a, %b) : !relax.tensor<[48, 224], f32>
  func.return %c : !relax.tensor<[48, 224], f32>
}

// -----

// Lanes store one by one along either axis. Along j they would all share one set of the cache.
// CHECK:       vectorize(i: 16) unroll(j: 16)
// CHECK-LABEL: @scattered_lanes_stay_near
tir.func @phase(%x: !tir.buffer<[512, 64], f32>, %bias: !tir.buffer<[64], f32>) -> (%y: !tir.buffer<[64, 1024], f32>) {
  tir.block spatial(j: 64, i: 1024) {
    %zero = arith.constant 0.0 : f32
    tir.store %zero, %y[j, i]
  }
  tir.block spatial(i: 512, j: 64) {
    %v = tir.load %x[i, j]
    %b = tir.load %bias[j]
    %w = arith.addf %v, %b : f32
    tir.store %w, %y[j, 2 * i]
  }
}
func.func @scattered_lanes_stay_near(%x: !relax.tensor<[512, 64], f32>, %bias: !relax.tensor<[64], f32>) -> !relax.tensor<[64, 1024], f32> {
  %y = relax.call_tir @phase(%x, %bias) : !relax.tensor<[64, 1024], f32>
  func.return %y : !relax.tensor<[64, 1024], f32>
}
