// RUN: meshloom-opt %s -p 'merge-collectives{max_bytes=8 bucket_bytes=48}' --split-input-file | filecheck %s

// CHECK-LABEL: @gradients_fill_buckets_in_order
// CHECK:       ccl.all_reduce sum {{.*}} : !relax.tensor<[12], f32>
// CHECK:       ccl.all_reduce sum %z
// CHECK-NOT:   ccl.
!t = !relax.tensor<[2, 3], f32>
builtin.module attributes {dist.mesh = #dist.mesh<dp=2>, dist.local_view, dist.training} {
func.func @gradients_fill_buckets_in_order(%x: !t, %y: !t, %z: !t) -> (!t, !t, !t) {
  %a = ccl.all_reduce sum %x along "dp" : !t
  %b = ccl.all_reduce sum %y along "dp" : !t
  %c = ccl.all_reduce sum %z along "dp" : !t
  func.return %a, %b, %c : !t, !t, !t
}
}

// -----

// CHECK-LABEL: @what_a_matmul_waits_for_joins_no_bucket
// CHECK-NEXT:  ccl.all_reduce sum %x
// CHECK-NEXT:  relax.linear
// CHECK-NEXT:  ccl.all_reduce sum %y
!t = !relax.tensor<[2, 2], f32>
builtin.module attributes {dist.mesh = #dist.mesh<dp=2>, dist.local_view, dist.training} {
func.func @what_a_matmul_waits_for_joins_no_bucket(%x: !t, %y: !t) -> (!t, !t) {
  %a = ccl.all_reduce sum %x along "dp" : !t
  %p = relax.linear %a, %y : !t
  %b = ccl.all_reduce sum %y along "dp" : !t
  func.return %p, %b : !t, !t
}
}
