// RUN: meshloom-opt %s -t llvm --split-input-file | filecheck %s

// The sums stay in a register until the loop ends.
// CHECK-LABEL: define void @dot(
// CHECK:       k_loop:
// CHECK:       %[[SUMS:[a-z0-9.]+]] = phi <8 x float>
// CHECK-NOT:   store
// CHECK:       call <8 x float> @llvm.fma.v8f32({{.*}}, <8 x float> %[[SUMS]])
// CHECK-NOT:   store
// CHECK:       k_loop.end:
// CHECK:       store <8 x float>
tir.func @dot(%a: !tir.buffer<[n], f32>, %b: !tir.buffer<[n, 8], f32>) -> (%c: !tir.buffer<[8], f32>) {
  tir.grid () {
    tir.block spatial(j: 8) reduce(k: n) vectorize(j: 8) {
      %l = tir.load %a[k]
      %r = tir.load %b[k, j]
      %p = arith.mulf %l, %r : f32
      tir.store sum %p, %c[j]
    }
  }
}

// -----

// Whole vectors need no mask, and the last five elements have one.
// CHECK-LABEL: define void @tail(
// CHECK:       i_loop:
// CHECK:       load <8 x float>
// CHECK:       store <8 x float>
// CHECK:       i_loop.end:
// CHECK-NEXT:  @llvm.masked.load.v8f32.p0(ptr %{{.*}}, <8 x i1> [[MASK:[^,]+]], <8 x float>
// CHECK-NEXT:  @llvm.masked.store.v8f32.p0({{.*}}, <8 x i1> [[MASK]])
tir.func @tail(%x: !tir.buffer<[21], f32>) -> (%y: !tir.buffer<[21], f32>) {
  tir.grid () {
    tir.block spatial(i: 21) vectorize(i: 8) {
      %v = tir.load %x[i]
      tir.store %v, %y[i]
    }
  }
}

// -----

// With an index outside the buffer, a load reads a zero and a store goes to a spare slot.
// CHECK-LABEL: define void @guarded(
// CHECK:       %[[INSIDE:[a-z0-9.]+]] = icmp ult i64 %{{.*}}, 40
// CHECK:       %[[FROM:[a-z0-9.]+]] = select i1 %[[INSIDE]], ptr %{{.*}}, ptr @zeros
// CHECK-NEXT:  load float, ptr %[[FROM]],
// CHECK:       %[[TO:[a-z0-9.]+]] = select i1 %[[INSIDE]], ptr %{{.*}}, ptr %scratch
// CHECK-NEXT:  store float %{{.*}}, ptr %[[TO]],
tir.func @guarded(%x: !tir.buffer<[40], f32>, %at: !tir.buffer<[], i64>) -> (%y: !tir.buffer<[40], f32>) {
  tir.grid () {
    tir.block {
      %id = tir.load %at[]
      %v = tir.load %x[%id]
      tir.store %v, %y[%id]
    }
  }
}
