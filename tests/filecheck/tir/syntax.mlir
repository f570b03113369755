// RUN: meshloom-opt %s | meshloom-opt | filecheck %s
// RUN: meshloom-opt %s --print-op-generic | meshloom-opt | filecheck %s

// CHECK-LABEL: tir.func @scalars_and_scratch(%a: !tir.buffer<[m, n], f16>, %s: f32) -> (%b: !tir.buffer<[m], f32>) {
// CHECK-NEXT:  %unused = tir.alloc : !tir.buffer<[m + 1], f32>
// CHECK-NEXT:  tir.block spatial(i: m) reduce(k: n) {
// CHECK-NEXT:  %v = tir.load %a[i, n - k - 1]
// CHECK:       tir.store max %scaled, %b[i]
tir.func @scalars_and_scratch(%a: !tir.buffer<[m, n], f16>, %s: f32) -> (%b: !tir.buffer<[m], f32>) {
  %unused = tir.alloc : !tir.buffer<[1 + m], f32>
  tir.block spatial(i: m) reduce(k: n) {
    %v = tir.load %a[i, n - 1 - k]
    %wide = arith.extf %v : f16 to f32
    %scaled = arith.mulf %wide, %s : f32
    tir.store max %scaled, %b[i]
  }
}

// CHECK-LABEL: tir.func @scatter_in_place
// CHECK-SAME:  -> (%table) {
// CHECK:       %position = tir.index 2 * i
// CHECK-NEXT:  tir.store %position, %table[%id, 1]
tir.func @scatter_in_place(%table: !tir.buffer<[8, 2], i64>, %ids: !tir.buffer<[n], i32>) -> (%table) {
  tir.block spatial(i: n) {
    %id = tir.load %ids[i]
    %position = tir.index i + i
    tir.store %position, %table[%id, 1]
  }
}

// CHECK-LABEL: tir.func @loops
// CHECK-NEXT:  tir.grid (p: 4) if (2 <= n, n <= 64) warps 8 stages 3 {
// CHECK-NEXT:  tir.bind used: n = %count
// CHECK-NEXT:  tir.for (t: used, u: 2) {
// CHECK:       tir.store sum %v, %b[p] accumulate
tir.func @loops(%a: !tir.buffer<[n], f32>, %count: !tir.buffer<[], i32>, %b: !tir.buffer<[4], f32>) -> (%b) {
  tir.grid (p: 4) if (2 <= n, n <= 64) warps 8 stages 3 {
    tir.bind used: n = %count
    tir.for (t: used, u: 2) {
      tir.block {
        %v = tir.load %a[t + u]
        tir.store sum %v, %b[p] accumulate
      }
    }
  }
}

// CHECK-LABEL: tir.func @register_tile
// CHECK-NEXT:  tir.block spatial(i: m, j: 64) reduce(k: 32) vectorize(j: 8) unroll(i: 6, j: 2, k: 4) {
tir.func @register_tile(%a: !tir.buffer<[m, 32, 64], f32>) -> (%b: !tir.buffer<[m, 64], f32>) {
  tir.block spatial(i: m, j: 64) reduce(k: 32) vectorize(j: 8) unroll(i: 6, j: 2, k: 4) {
    %v = tir.load %a[i, k, j]
    tir.store sum %v, %b[i, j]
  }
}
