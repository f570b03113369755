// A two-layer MLP for any batch size. Only the first weight is placed: the rest is inferred.
//
//   meshloom-opt examples/mlp.mlir -p propagate-sharding
//   meshloom-opt examples/mlp.mlir -p propagate-sharding --run

func.func @main(
  %x: !relax.tensor<[batch, 16], f32>,
  %w1: !relax.tensor<[32, 16], f32> {relax.weight = "fc1.weight"},
  %b1: !relax.tensor<[32], f32> {relax.weight = "fc1.bias"},
  %w2: !relax.tensor<[8, 32], f32> {relax.weight = "fc2.weight"},
  %b2: !relax.tensor<[8], f32> {relax.weight = "fc2.bias"}
) -> !relax.tensor<[batch, 8], f32> {
  %rows = dist.annotate %w1 mesh<tp=2>, "S[0]"
  %up = relax.linear %x, %rows : !relax.tensor<[batch, 32], f32>
  %biased = relax.add %up, %b1 : !relax.tensor<[batch, 32], f32>
  %hidden = relax.relu %biased : !relax.tensor<[batch, 32], f32>
  %down = relax.linear %hidden, %w2 : !relax.tensor<[batch, 8], f32>
  %y = relax.add %down, %b2 : !relax.tensor<[batch, 8], f32>
  func.return %y : !relax.tensor<[batch, 8], f32>
}
