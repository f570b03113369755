// RUN: meshloom-opt %s --split-input-file --verify-diagnostics --parsing-diagnostics | filecheck %s

// CHECK: ccl.all_gather gives shards of <[2, 4], f32>, and those of its result are <[8], f32>
func.func @pieces_are_stacked(%x: !dist.tensor<[8], f32, mesh<tp=2>, "S[0]">) {
  %y = ccl.all_gather %x along "tp" : !dist.tensor<[8], f32, mesh<tp=2>, "R">
  func.return
}

// -----

// CHECK: the operand is P(max) along tp, not P(sum)
func.func @another_reduction(%x: !dist.tensor<[8], f32, mesh<tp=2>, "P(max)">) {
  %y = ccl.all_reduce sum %x along "tp" : !dist.tensor<[8], f32, mesh<tp=2>, "R">
  func.return
}

// -----

// CHECK: the operand is already whole along tp
func.func @reduced_twice(%x: !dist.tensor<[8], f32, mesh<tp=2>, "R">) {
  %y = ccl.all_reduce sum %x along "tp" : !dist.tensor<[8], f32, mesh<tp=2>, "R">
  func.return
}

// -----

// CHECK: the result is R along tp
func.func @still_partial(%x: !dist.tensor<[8], f32, mesh<tp=2>, "P(sum)">) {
  %y = ccl.all_reduce sum %x along "tp" : !dist.tensor<[8], f32, mesh<tp=2>, "P(sum)">
  func.return
}

// -----

// CHECK: the result cannot be R along tp
func.func @scattered(%x: !dist.tensor<[2, 4], f32, mesh<tp=2>, "P(sum)">) {
  %y = ccl.reduce_scatter sum %x along "tp" : !dist.tensor<[4], f32, mesh<tp=2>, "R">
  func.return
}

// -----

// CHECK: along dp, the result must be P(sum), not R
func.func @another_axis(%x: !dist.tensor<[8], f32, mesh<dp=2, tp=2>, "P(sum), P(sum)">) {
  %y = ccl.all_reduce sum %x along "tp" : !dist.tensor<[8], f32, mesh<dp=2, tp=2>, "R, R">
  func.return
}

// -----

// CHECK: its operand and its result both need a !dist.tensor type
func.func @unplaced_result(%x: !dist.tensor<[8], f32, mesh<tp=2>, "P(sum)">) {
  %y = ccl.all_reduce sum %x along "tp" : !relax.tensor<[8], f32>
  func.return
}

// -----

// CHECK: the workers of a collective must pass the same shape
func.func @uneven(%x: !dist.tensor<[9], f32, mesh<tp=2>, "S[0]">) {
  %y = ccl.all_gather %x along "tp" : !dist.tensor<[2, 5], f32, mesh<tp=2>, "R">
  func.return
}
