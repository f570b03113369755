// RUN: meshloom-opt %s -p 'legalize-ops,fuse-kernels{rolling=true},schedule-kernels{target=numpy},compact-buffers' | filecheck %s --check-prefix=CPU
// RUN: meshloom-opt %s -p legalize-ops,fuse-kernels,schedule-kernels,compact-buffers | filecheck %s --check-prefix=GPU

// On the CPU, the first pool runs two rows ahead, and each strip adds 16 to a window of 18.
// CPU:      tir.alloc : !tir.buffer<[18, 4094], f32>
// CPU:      tir.for (strip_0: 4)
// CPU:      tir.store %{{.*}}, %t[mod(i0 + 16 * strip_0 + 2, 18), i1]
// CPU:      func.func @chained_pools
// CPU-NEXT: relax.call_tir
// CPU-NEXT: func.return

// On a GPU, one launch computes the overlaps again.
// GPU:      tir.grid
// GPU-NOT:  tir.alloc
// GPU-NOT:  tir.grid
// GPU:      func.func @chained_pools
// GPU-NEXT: %{{[a-z_0-9]*}} = relax.call_tir
// GPU-NEXT: func.return
!out = !relax.tensor<[64, 4092], f32>
func.func @chained_pools(%x: !relax.tensor<[68, 4096], f32>) -> !out {
  %a = relax.max_pool %x {window = [3, 3]} : !relax.tensor<[66, 4094], f32>
  %b = relax.max_pool %a {window = [3, 3]} : !out
  func.return %b : !out
}
