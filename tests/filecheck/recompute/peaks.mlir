// RUN: meshloom-opt %s -p 'legalize-ops,recompute{min_bytes=1}' --split-input-file | filecheck %s

// CHECK-LABEL: @memory_bound_kernel_runs_again_after_the_peak
// CHECK-NEXT:  @tanh(%x)
// CHECK-NEXT:  @relu(%a)
// CHECK-NEXT:  @multiply
// CHECK-NEXT:  @sum
// CHECK-NEXT:  [[AGAIN:%\w+]] = relax.call_tir @tanh(%x)
// CHECK-NEXT:  @add(%d, [[AGAIN]])
!t = !relax.tensor<[64], f32>
builtin.module attributes {dist.training} {
  func.func @memory_bound_kernel_runs_again_after_the_peak(%x: !t, %w: !relax.tensor<[8, 64], f32>) -> !t {
    %a = relax.tanh %x : !t
    %b = relax.relu %a : !t
    %c = relax.multiply %b, %w : !relax.tensor<[8, 64], f32>
    %d = relax.sum %c {axes = [0]} : !t
    %y = relax.add %d, %a : !t
    func.return %y : !t
  }
}

// -----

// Dropping either %a or %b is enough, and %a has the shorter sums.
// CHECK-LABEL: @cheaper_matmul_runs_again_to_meet_a_limit
// CHECK:       @softmax
// CHECK-NOT:   (%long, %long)
// CHECK:       (%short, %short)
// CHECK-NOT:   (%long, %long)
!t = !relax.tensor<[64, 64], f32>
builtin.module attributes {dist.training, dist.memory_limit = 50000 : i64} {
  func.func @cheaper_matmul_runs_again_to_meet_a_limit(%short: !relax.tensor<[64, 256], f32>, %long: !relax.tensor<[64, 512], f32>) -> !t {
    %a = relax.linear %short, %short : !t
    %b = relax.linear %long, %long : !t
    %c = relax.subtract %a, %b : !t
    %d = relax.softmax %c {axis = 1} : !t
    %e = relax.multiply %d, %b : !t
    %y = relax.add %e, %a : !t
    func.return %y : !t
  }
}

// -----

// CHECK-LABEL: @state_is_not_read_again_after_its_update
// CHECK:       @tanh
// CHECK-NOT:   @tanh
!t = !relax.tensor<[64], f32>
builtin.module attributes {dist.training} {
  func.func @state_is_not_read_again_after_its_update(%s: !t {relax.state = "s"}, %w: !relax.tensor<[8, 64], f32>) -> !t {
    %a = relax.tanh %s : !t
    %b = relax.relu %w : !relax.tensor<[8, 64], f32>
    %c = relax.sum %b {axes = [0]} : !t
    %d = relax.assign %s, %c : !t
    %y = relax.add %d, %a : !t
    func.return %y : !t
  }
}
