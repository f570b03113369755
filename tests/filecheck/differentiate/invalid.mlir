// RUN: meshloom-opt %s -p differentiate --split-input-file --verify-diagnostics | filecheck %s

// CHECK: update has no gradient: it updates an operand in place
!cache = !relax.tensor<[8], f32>
func.func @in_place(%cache: !cache {relax.state = "cache"}, %at: !relax.tensor<[2], i64>, %x: !relax.tensor<[2], f32>) -> !cache {
  %new = relax.update %cache, %at, %x {axis = 0} : !cache
  func.return %new : !cache
}

// -----

// CHECK: only floats have gradients, and not <[], i64>
func.func @integer_loss(%x: !relax.tensor<[4], f32>) -> !relax.tensor<[], i64> {
  %y = relax.argmax %x {axes = [0]} : !relax.tensor<[], i64>
  func.return %y : !relax.tensor<[], i64>
}
