// RUN: meshloom-opt %s -p convert-tir-to-tile --split-input-file | filecheck %s

// CHECK-LABEL: tile.kernel @full
// CHECK-NEXT:  tile.launch 2 warps 8
// CHECK:       tile.load %a, %{{[^ ,]*}} : !tile.tile<[4], f32>
// CHECK:       tile.map "exp"
tir.func @full(%a: !tir.buffer<[8], f32>) -> (%b: !tir.buffer<[8], f32>) {
  tir.grid (t: 2) warps 8 {
    tir.block spatial(i: 4) {
      %v = tir.load %a[4 * t + i]
      %e = math.exp %v : f32
      tir.store %e, %b[4 * t + i]
    }
  }
}
!t = !relax.tensor<[8], f32>
func.func @full_tile_has_no_mask(%x: !t) -> !t {
  %y = relax.call_tir @full(%x) : !t
  func.return %y : !t
}

// -----

// CHECK-LABEL: tile.kernel @greatest
// CHECK:       tile.load %a, %{{.*}}, %{{.*}} : !tile.tile<[8], f32>
// CHECK:       tile.constant {value = -inf}
// CHECK:       tile.map "select"
// CHECK:       tile.reduce "max"
tir.func @greatest(%a: !tir.buffer<[5], f32>) -> (%b: !tir.buffer<[], f32>) {
  tir.grid () {
    tir.block reduce(k: 5) {
      %v = tir.load %a[k]
      tir.store max %v, %b[]
    }
  }
}
func.func @padding_takes_the_identity(%x: !relax.tensor<[5], f32>) -> !relax.tensor<[], f32> {
  %y = relax.call_tir @greatest(%x) : !relax.tensor<[], f32>
  func.return %y : !relax.tensor<[], f32>
}

// -----

// CHECK-LABEL: tile.kernel @total
// CHECK:       %[[SUM:.*]] = tile.for %{{.*}} (%{{.*}})
// CHECK:       tile.yield
// CHECK:       tile.store %b, %{{.*}}, %[[SUM]]
tir.func @total(%a: !tir.buffer<[n, 4], f32>) -> (%b: !tir.buffer<[4], f32>) {
  tir.grid () {
    %sum = tir.alloc : !tir.buffer<[4], f32>
    tir.block spatial(j: 4) {
      %zero = arith.constant 0.0 : f32
      tir.store %zero, %sum[j]
    }
    tir.for (row: n) {
      tir.block spatial(j: 4) {
        %v = tir.load %a[row, j]
        tir.store sum %v, %sum[j] accumulate
      }
    }
    tir.block spatial(j: 4) {
      %v = tir.load %sum[j]
      tir.store %v, %b[j]
    }
  }
}
func.func @scratch_is_carried_by_the_loop(%x: !relax.tensor<[batch, 4], f32>) -> !relax.tensor<[4], f32> {
  %y = relax.call_tir @total(%x) : !relax.tensor<[4], f32>
  func.return %y : !relax.tensor<[4], f32>
}
