// The MLP of docs/internals/tutorial.md: it looks up 4 tokens, and has one hidden layer and two heads.

!embedded = !relax.tensor<[4, 32], f32>
!hidden = !relax.tensor<[4, 128], f32>
!head = !relax.tensor<[4, 16], f32>
!scalar = !relax.tensor<[], f32>

builtin.module attributes {dist.mesh = #dist.mesh<tp=2>} {
  func.func private @activation(%x: !hidden) -> !hidden {
    %y = relax.relu %x : !hidden
    func.return %y : !hidden
  }

  func.func @main(
    %tokens: !relax.tensor<[4], i64>,
    %table: !relax.tensor<[10, 32], f32> {relax.weight = "embed.weight"},
    %w1: !relax.tensor<[128, 32], f32> {relax.weight = "fc1.weight"},
    %w2: !relax.tensor<[16, 128], f32> {relax.weight = "policy.weight", dist.auto},
    %w3: !relax.tensor<[16, 128], f32> {relax.weight = "value.weight", dist.auto}
  ) -> (!head, !head) {
    %rows = dist.annotate %w1 mesh<tp=2>, "S[0]"
    %x = relax.take %table, %tokens : !embedded
    %up = relax.linear %x, %rows : !hidden
    %unused = relax.exp %up : !hidden
    %h = func.call @activation(%up) : (!hidden) -> !hidden
    %again = func.call @activation(%up) : (!hidden) -> !hidden
    %policy = relax.linear %h, %w2 : !head
    %value = relax.linear %again, %w3 : !head
    %half = relax.constant {values = [0.5]} : !scalar
    %quarter = relax.multiply %half, %half : !scalar
    %logits = relax.multiply %policy, %quarter : !head
    %odds = relax.softmax %logits {axis = 1} : !head
    func.return %odds, %value : !head, !head
  }
}
