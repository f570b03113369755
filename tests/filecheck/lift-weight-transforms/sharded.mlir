// RUN: meshloom-opt %s -p propagate-sharding,lower-global-view-to-local-view,fuse-kernels,lift-weight-transforms | filecheck %s

// CHECK-LABEL: @each_worker_stacks_its_own_uneven_pieces
// CHECK-SAME:  concatenate[0]("gate" : {{.*}} "S[0]">, "up" : {{.*}} "S[0]">)
!w = !relax.tensor<[7, 8], f32>
!y = !relax.tensor<[n, 7], f32>
func.func @each_worker_stacks_its_own_uneven_pieces(%x: !relax.tensor<[n, 8], f32>, %gate: !w {relax.weight = "gate"}, %up: !w {relax.weight = "up"}) -> !y {
  %rows = dist.annotate %gate mesh<tp=2>, "S[0]"
  %a = relax.linear %x, %rows : !y
  %b = relax.linear %x, %up : !y
  %y = relax.subtract %a, %b : !y
  func.return %y : !y
}
