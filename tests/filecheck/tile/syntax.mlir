// RUN: meshloom-opt %s | meshloom-opt | filecheck %s
// RUN: meshloom-opt %s --print-op-generic | meshloom-opt | filecheck %s

// CHECK-LABEL: tile.kernel @row_sums
// CHECK-NEXT:  tile.launch n if (1 <= n) warps 2 {
// CHECK-NEXT:  %row = tile.program_id : !tile.tile<[], i32>
// CHECK-NEXT:  %lane = tile.arange : !tile.tile<[16], i32>
// CHECK:       %zero = tile.constant {value = 0.0} : !tile.tile<[16], f32>
// CHECK-NEXT:  %sums = tile.for %count (%zero) {
// CHECK:       tile.index %row, %t, %lane {names = [r, t, k], value = k + 32 * r + 16 * t}
// CHECK-NEXT:  %v = tile.load %a, %at : !tile.tile<[16], f32>
// CHECK-NEXT:  %next = tile.map "add" %sum, %v
// CHECK-NEXT:  tile.yield %next
// CHECK:       tile.reduce "sum" %sums {axis = 0} : !tile.tile<[], f32>
// CHECK-NEXT:  tile.barrier
// CHECK-NEXT:  tile.store %b, %row, %total
!int = !tile.tile<[], i32>
!lanes = !tile.tile<[16], f32>
tile.kernel @row_sums(%a: !tir.buffer<[n, 32], f32>) -> (%b: !tir.buffer<[n], f32>) {
  tile.launch n if (1 <= n) warps 2 {
    %row = tile.program_id : !int
    %lane = tile.arange : !tile.tile<[16], i32>
    %count = tile.constant {value = 2} : !int
    %zero = tile.constant {value = 0.0} : !lanes
    %sums = tile.for %count (%zero) {
    ^bb0(%t: !int, %sum: !lanes):
      %at = tile.index %row, %t, %lane {names = [r, t, k], value = 32 * r + 16 * t + k} : !tile.tile<[16], i32>
      %v = tile.load %a, %at : !lanes
      %next = tile.map "add" %sum, %v : !lanes
      tile.yield %next
    }
    %total = tile.reduce "sum" %sums {axis = 0} : !tile.tile<[], f32>
    tile.barrier
    tile.store %b, %row, %total
  }
}
func.func @main(%x: !relax.tensor<[batch, 32], f32>) -> !relax.tensor<[batch], f32> {
  %y = relax.call_tir @row_sums(%x) : !relax.tensor<[batch], f32>
  func.return %y : !relax.tensor<[batch], f32>
}

// CHECK-LABEL: tile.kernel @matrices
// CHECK:       tile.arrange %line {dims = [-1, 0]} : !tile.tile<[1, 16], f32>
// CHECK-NEXT:  tile.broadcast %row : !tile.tile<[16, 16], f32>
// CHECK-NEXT:  tile.dot %square, %square, %square : !tile.tile<[16, 16], f32>
tile.kernel @matrices() -> (%b: !tir.buffer<[], f32>) {
  tile.launch 1 {
    %line = tile.constant {value = 1.0} : !lanes
    %row = tile.arrange %line {dims = [-1, 0]} : !tile.tile<[1, 16], f32>
    %square = tile.broadcast %row : !tile.tile<[16, 16], f32>
    %product = tile.dot %square, %square, %square : !tile.tile<[16, 16], f32>
  }
}
