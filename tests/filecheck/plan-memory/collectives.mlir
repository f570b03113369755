// RUN: meshloom-opt %s -p propagate-sharding,lower-global-view-to-local-view,plan-memory | filecheck %s

// CHECK-LABEL: @all_reduce_is_in_place
// CHECK-NEXT:  relax.call_tir {{.*}} #tir.subscript<[0]>
// CHECK-NEXT:  ccl.all_reduce {{.*}} #tir.subscript<[0]>
!row = !relax.tensor<[4], f32>
func.func @all_reduce_is_in_place(%x: !relax.tensor<[4, 7], f32>) -> !row {
  %columns = dist.annotate %x mesh<tp=2>, "S[1]"
  %sum = relax.sum %columns {axes = [1]} : !row
  %y = relax.tanh %sum : !row
  func.return %y : !row
}
