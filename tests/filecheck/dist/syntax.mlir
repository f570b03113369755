// RUN: meshloom-opt %s | meshloom-opt | filecheck %s
// RUN: meshloom-opt %s --print-op-generic | meshloom-opt | filecheck %s

// CHECK-LABEL: @ops
// CHECK-NEXT:  %a = dist.annotate %x mesh<dp=2, tp=4>, "R, S[0]"
// CHECK-NEXT:  %b = dist.reshard %y : !dist.tensor<[8], f32, mesh<dp=2, tp=4>, "R, R">
func.func @ops(%x: !relax.tensor<[8], f32>, %y: !dist.tensor<[8], f32, mesh<dp=2, tp=4>, "P(max), S[0]">) {
  %a = dist.annotate %x mesh<dp=2,tp=4>, "r,s[0]"
  %b = dist.reshard %y : !dist.tensor<[8], f32, mesh<dp=2, tp=4>, "R">
  func.return
}

// CHECK-LABEL: @cuts
// CHECK-SAME:  "S[0: 9 x 64]"
// CHECK-SAME:  "S[0: 9 x 4 | ~3 x 4 | ~3 x 4]"
// CHECK-SAME:  "S[0: 2 times 6]"
// CHECK-SAME:  "S[0: n x 3]"
func.func @cuts(
  %heads: !dist.tensor<[576], f32, mesh<tp=2>, "S[0: 9x64]">,
  %qkv: !dist.tensor<[60], f32, mesh<tp=2>, "S[0: 9 x 4 | ~3 x 4 | ~3 x 4]">,
  %gate_and_up: !dist.tensor<[12], f32, mesh<tp=2>, "S[0: 6 | 6]">,
  %symbolic: !dist.tensor<[3 * n], f32, mesh<tp=2>, "S[0: n x 3]">
) {
  func.return
}

// CHECK-LABEL: @equal_layouts_print_alike
// CHECK-SAME:  %even: !dist.tensor<[32], f32, mesh<tp=2>, "S[0]">
// CHECK-SAME:  %one_unit: !dist.tensor<[32], f32, mesh<tp=2>, "R">
// CHECK-SAME:  %one_worker: !dist.tensor<[32], f32, mesh<tp=1>, "R">
func.func @equal_layouts_print_alike(
  %even: !dist.tensor<[32], f32, mesh<tp=2>, "S[0: ~4 x 8]">,
  %one_unit: !dist.tensor<[32], f32, mesh<tp=2>, "S[0: 1 x 32]">,
  %one_worker: !dist.tensor<[32], f32, mesh<tp=1>, "S[0]">
) {
  func.return
}
