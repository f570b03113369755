// RUN: meshloom-opt %s -p legalize-ops,fuse-kernels | filecheck %s

// A loop absorbs its producer. Its step becomes one update of the state, in place.
// CHECK:      tir.for (t: n)
// CHECK-NEXT:   tir.block spatial(i: 4)
// CHECK:          math.exp
// CHECK:          tir.store %{{.*}}, %state[i]
// CHECK-NOT:    tir.store %{{.*}}, %next
// CHECK:      func.func @main
// CHECK-NEXT:   relax.call_tir
// CHECK-NEXT:   func.return
tir.func @decayed(%x: !tir.buffer<[n, 4], f32>) -> (%last: !tir.buffer<[4], f32>) {
  %one = arith.constant 1.0 : f32
  %state = tir.alloc : !tir.buffer<[4], f32>
  tir.block spatial(i: 4) { tir.store %one, %state[i] }
  tir.for (t: n) {
    %next = tir.alloc : !tir.buffer<[4], f32>
    tir.block spatial(i: 4) {
      %old = tir.load %state[i]
      %decay = tir.load %x[t, i]
      %new = arith.mulf %old, %decay : f32
      tir.store %new, %next[i]
    }
    tir.block spatial(i: 4) {
      %new = tir.load %next[i]
      tir.store %new, %state[i]
    }
  }
  tir.block spatial(i: 4) {
    %value = tir.load %state[i]
    tir.store %value, %last[i]
  }
}
func.func @main(%x: !relax.tensor<[n, 4], f32>) -> !relax.tensor<[4], f32> {
  %decay = relax.exp %x : !relax.tensor<[n, 4], f32>
  %last = relax.call_tir @decayed(%decay) : !relax.tensor<[4], f32>
  func.return %last : !relax.tensor<[4], f32>
}
