// RUN: meshloom-opt %s -p legalize-ops,fuse-kernels --split-input-file | filecheck %s

// CHECK-LABEL: @reader_of_state_fuses_before_the_update
// CHECK-NEXT:  relax.call_tir @linear.relu(%x, %w)
// CHECK-NEXT:  relax.call_tir @assign(%w,
!t = !relax.tensor<[8, 8], f32>
builtin.module attributes {dist.training} {
func.func @reader_of_state_fuses_before_the_update(%x: !t, %w: !t {relax.state = "w"}) -> !t {
  %a = relax.linear %x, %w : !t
  %b = relax.relu %a : !t
  %new = relax.assign %w, %b : !t
  func.return %new : !t
}
}
