// RUN: meshloom-opt %s -p compact-buffers --split-input-file | filecheck %s

// CHECK-LABEL: tir.func @reverse_rows
// CHECK-NEXT:  tir.for
// CHECK-NEXT:  %copy = tir.alloc : !tir.buffer<[1, 4], f32>
// CHECK:       tir.store %{{.*}}, %copy[0, j]
// CHECK:       tir.load %copy[0, 3 - j]
tir.func @reverse_rows(%a: !tir.buffer<[n, 4], f32>) -> (%b: !tir.buffer<[n, 4], f32>) {
  %copy = tir.alloc : !tir.buffer<[n, 4], f32>
  tir.for (row: n) {
    tir.block spatial(j: 4) {
      %v = tir.load %a[row, j]
      tir.store %v, %copy[row, j]
    }
    tir.block spatial(j: 4) {
      %v = tir.load %copy[row, 3 - j]
      tir.store %v, %b[row, j]
    }
  }
}
!t = !relax.tensor<[batch, 4], f32>
func.func @scratch_shrinks_to_one_iteration(%x: !t) -> !t {
  %y = relax.call_tir @reverse_rows(%x) : !t
  func.return %y : !t
}

// -----

// CHECK-LABEL: tir.func @delay
// CHECK-NEXT:  %seen = tir.alloc
// CHECK-NEXT:  tir.for
tir.func @delay(%a: !tir.buffer<[8], f32>) -> (%b: !tir.buffer<[8], f32>) {
  %seen = tir.alloc : !tir.buffer<[8], f32>
  %unused = tir.alloc : !tir.buffer<[8], f32>
  tir.for (t: 8) {
    tir.block {
      %v = tir.load %a[t]
      tir.store %v, %seen[t]
    }
    tir.block {
      %v = tir.load %seen[t - 1]
      tir.store %v, %b[t]
    }
  }
}
!t = !relax.tensor<[8], f32>
func.func @carried_scratch_stays_outside_and_unused_scratch_goes(%x: !t) -> !t {
  %y = relax.call_tir @delay(%x) : !t
  func.return %y : !t
}
