// RUN: meshloom-opt %s -p plan-sharding --split-input-file --verify-diagnostics | filecheck %s

// CHECK: does not fit: in the tightest plan, a worker holds 128 bytes of weights and state alone, which is 28 bytes over the memory limit of 100 bytes
!t = !relax.tensor<[8, 8], f32>
builtin.module attributes {dist.mesh = #dist.mesh<tp=2>, dist.memory_limit = 100 : i64} {
  func.func @too_large(%x: !t, %w: !t {relax.weight = "w", dist.auto}) -> !t {
    %y = relax.matmul %x, %w : !t
    func.return %y : !t
  }
}

// -----

// CHECK: dist.usual_sizes: "n" needs a size, not "many"
!t = !relax.tensor<[n], f32>
builtin.module attributes {dist.mesh = #dist.mesh<tp=2>, dist.usual_sizes = {n = "many"}} {
  func.func @no_size(%x: !t {dist.auto}) -> !t {
    func.return %x : !t
  }
}
