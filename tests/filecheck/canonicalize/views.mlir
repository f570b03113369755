// RUN: meshloom-opt %s -p canonicalize --split-input-file | filecheck %s

// CHECK-LABEL: @identities_are_dropped
// CHECK-NEXT:  func.return %x
!t = !relax.tensor<[n, 4], f32>
func.func @identities_are_dropped(%x: !t) -> !t {
  %a = relax.reshape %x : !t
  %b = relax.cast %a : !t
  %c = relax.slice %b {axis = 1} : !t
  func.return %c : !t
}

// -----

// CHECK-LABEL: @reshapes_merge
// CHECK-NEXT:  relax.reshape %x : !relax.tensor<[6 * n], f32>
// CHECK-NEXT:  func.return
func.func @reshapes_merge(%x: !relax.tensor<[n, 6], f32>) -> !relax.tensor<[6 * n], f32> {
  %a = relax.reshape %x : !relax.tensor<[n, 2, 3], f32>
  %b = relax.reshape %a : !relax.tensor<[6 * n], f32>
  func.return %b : !relax.tensor<[6 * n], f32>
}

// -----

// CHECK-LABEL: @transposes_compose
// CHECK-NEXT:  relax.transpose %x {order = [1, 0, 2]}
// CHECK-NEXT:  func.return
!t = !relax.tensor<[3, 3, 3], f32>
func.func @transposes_compose(%x: !t) -> !t {
  %a = relax.transpose %x {order = [1, 2, 0]} : !t
  %b = relax.transpose %a {order = [0, 2, 1]} : !t
  func.return %b : !t
}

// -----

// CHECK-LABEL: @only_an_exact_cast_is_skipped
// CHECK-NEXT:  relax.cast %x : !relax.tensor<[4], f16>
// CHECK-NEXT:  %[[BACK:.*]] = relax.cast {{.*}} f32>
// CHECK-NEXT:  func.return %x, %[[BACK]]
!t = !relax.tensor<[4], f32>
func.func @only_an_exact_cast_is_skipped(%x: !t) -> (!t, !t) {
  %wide = relax.cast %x : !relax.tensor<[4], f64>
  %same = relax.cast %wide : !t
  %narrow = relax.cast %x : !relax.tensor<[4], f16>
  %rounded = relax.cast %narrow : !t
  func.return %same, %rounded : !t, !t
}

// -----

// CHECK-LABEL: @matmul_of_transpose_is_linear
// CHECK-NEXT:  relax.linear %x, %w
!t = !relax.tensor<[4, 4], f32>
func.func @matmul_of_transpose_is_linear(%x: !t, %w: !t) -> !t {
  %wt = relax.transpose %w {order = [1, 0]} : !t
  %y = relax.matmul %x, %wt : !t
  func.return %y : !t
}

// -----

// CHECK-LABEL: @broadcast_then_merge_is_repeat
// CHECK-NOT:   relax.broadcast
// CHECK:       relax.repeat {{.*}} {axis = 0, times = 2}
func.func @broadcast_then_merge_is_repeat(%x: !relax.tensor<[3, 1, 4], f32>) -> !relax.tensor<[6, 4], f32> {
  %a = relax.broadcast %x : !relax.tensor<[3, 2, 4], f32>
  %b = relax.reshape %a : !relax.tensor<[6, 4], f32>
  func.return %b : !relax.tensor<[6, 4], f32>
}

// -----

// CHECK-LABEL: @attention_absorbs_repeated_heads
// CHECK-NEXT:  relax.attention %q, %k, %v
!q = !relax.tensor<[9, n, 4], f32>
!kv = !relax.tensor<[3, n, 4], f32>
func.func @attention_absorbs_repeated_heads(%q: !q, %k: !kv, %v: !kv) -> !q {
  %keys = relax.repeat %k {axis = 0, times = 3} : !q
  %values = relax.repeat %v {axis = 0, times = 3} : !q
  %y = relax.attention %q, %keys, %values {scale = 0.5} : !q
  func.return %y : !q
}
