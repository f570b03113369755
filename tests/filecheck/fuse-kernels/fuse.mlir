// RUN: meshloom-opt %s -p legalize-ops,fuse-kernels --split-input-file | filecheck %s

// CHECK:       math.exp
// CHECK-NEXT:  math.tanh
// CHECK-LABEL: @pointwise_chain
// CHECK-NEXT:  relax.call_tir
// CHECK-NEXT:  func.return
!t = !relax.tensor<[n, 4], f32>
func.func @pointwise_chain(%x: !t) -> !t {
  %a = relax.exp %x : !t
  %b = relax.tanh %a : !t
  func.return %b : !t
}

// -----

// CHECK-LABEL: @norm_before_and_bias_after_a_product
// CHECK-NEXT:  relax.call_tir @{{.*}}(%x, %w, %b)
// CHECK-NEXT:  func.return
!t = !relax.tensor<[n, 8], f32>
func.func @norm_before_and_bias_after_a_product(%x: !t, %w: !relax.tensor<[8, 8], f32>, %b: !relax.tensor<[8], f32>) -> !t {
  %normed = relax.rms_norm %x {axis = 1, epsilon = 1.0e-5} : !t
  %p = relax.linear %normed, %w : !t
  %y = relax.add %p, %b : !t
  func.return %y : !t
}

// -----

// CHECK-LABEL: @chained_products_stay_two
// CHECK-NEXT:  %[[HIDDEN:.*]] = relax.call_tir @{{.*}}(%x, %u)
// CHECK-NEXT:  relax.call_tir @{{.*}}(%[[HIDDEN]], %v)
// CHECK-NEXT:  func.return
!t = !relax.tensor<[8, 8], f32>
func.func @chained_products_stay_two(%x: !t, %u: !t, %v: !t) -> !t {
  %a = relax.matmul %x, %u : !t
  %b = relax.relu %a : !t
  %c = relax.matmul %b, %v : !t
  func.return %c : !t
}

// -----

// CHECK-LABEL: @view_is_copied_into_each_reader
// CHECK-NEXT:  relax.call_tir @{{.*}}(%x)
// CHECK-NEXT:  relax.call_tir @{{.*}}(%x)
// CHECK-NEXT:  func.return
!t = !relax.tensor<[4, 4], f32>
func.func @view_is_copied_into_each_reader(%x: !t) -> (!t, !t) {
  %view = relax.transpose %x {order = [1, 0]} : !t
  %a = relax.exp %view : !t
  %b = relax.tanh %view : !t
  func.return %a, %b : !t, !t
}

// -----

// CHECK-LABEL: @sibling_products_stack_their_weights
// CHECK-NEXT:  %[[BOTH:.*]] = relax.call_tir @{{.*}}(%gate, %up) : !relax.tensor<[12, 8], f32>
// CHECK-NEXT:  relax.call_tir @{{.*}}(%x, %[[BOTH]])
!w = !relax.tensor<[6, 8], f32>
!y = !relax.tensor<[n, 6], f32>
func.func @sibling_products_stack_their_weights(%x: !relax.tensor<[n, 8], f32>, %gate: !w {relax.weight = "gate"}, %up: !w {relax.weight = "up"}) -> !y {
  %a = relax.linear %x, %gate : !y
  %b = relax.linear %x, %up : !y
  %y = relax.multiply %a, %b : !y
  func.return %y : !y
}

// -----

// CHECK-LABEL: @read_of_state_stays_before_its_update
// CHECK-NEXT:  %old = relax.call_tir @{{.*}}(%cache)
// CHECK-NEXT:  relax.call_tir @{{.*}}%x{{.*}} in_place
!cache = !relax.tensor<[8], f32>
!t = !relax.tensor<[n], f32>
func.func @read_of_state_stays_before_its_update(%cache: !cache {relax.state = "cache"}, %at: !relax.tensor<[n], i64>, %x: !t) -> !cache {
  %old = relax.exp %cache : !cache
  %values = relax.tanh %x : !t
  %new = relax.update %cache, %at, %values {axis = 0} : !cache
  %y = relax.add %old, %new : !cache
  func.return %y : !cache
}

// -----

// The load at -1 must still give zero, and not the exponential of zero.
// CHECK:       math.exp
// CHECK:       arith.select
// CHECK-LABEL: @load_outside_a_fused_buffer_gives_zero
// CHECK-NEXT:  relax.call_tir @{{.*}}(%x)
// CHECK-NEXT:  func.return
tir.func @shift(%a: !tir.buffer<[length], f32>) -> (%b: !tir.buffer<[length], f32>) {
  tir.block spatial(i: length) {
    %v = tir.load %a[i - 1]
    tir.store %v, %b[i]
  }
}
!t = !relax.tensor<[n], f32>
func.func @load_outside_a_fused_buffer_gives_zero(%x: !t) -> !t {
  %a = relax.tanh %x : !t
  %b = relax.exp %a : !t
  %y = relax.call_tir @shift(%b) : !t
  func.return %y : !t
}

// -----

// CHECK-LABEL: @written_kernel_with_a_scalar_fuses
// CHECK-NEXT:  relax.call_tir @{{.*}}(%x, %factor)
// CHECK-NEXT:  func.return
tir.func @scale(%a: !tir.buffer<[length], f32>, %s: f32) -> (%b: !tir.buffer<[length], f32>) {
  tir.block spatial(i: length) {
    %v = tir.load %a[i]
    %scaled = arith.mulf %v, %s : f32
    tir.store %scaled, %b[i]
  }
}
!t = !relax.tensor<[n], f32>
func.func @written_kernel_with_a_scalar_fuses(%x: !t, %factor: !relax.tensor<[], f32>) -> !t {
  %a = relax.call_tir @scale(%x, %factor) : !t
  %y = relax.softmax %a {axis = 0} : !t
  func.return %y : !t
}

// -----

// CHECK-LABEL: @sibling_products_stack_their_biases
// CHECK-NEXT:  %[[WEIGHTS:.*]] = relax.call_tir @{{.*}}(%u, %v)
// CHECK-NEXT:  %[[BIASES:.*]] = relax.call_tir @{{.*}}(%b, %c) : !relax.tensor<[16], f32>
// CHECK-NEXT:  relax.call_tir @linear.add(%x, %[[WEIGHTS]], %[[BIASES]])
!t = !relax.tensor<[8, 8], f32>
!b = !relax.tensor<[8], f32>
func.func @sibling_products_stack_their_biases(%x: !t, %u: !t {relax.weight = "u"}, %v: !t {relax.weight = "v"}, %b: !b {relax.weight = "b"}, %c: !b {relax.weight = "c"}) -> !t {
  %xu = relax.linear %x, %u : !t
  %left = relax.add %xu, %b : !t
  %xv = relax.linear %x, %v : !t
  %right = relax.add %xv, %c : !t
  %y = relax.matmul %left, %right : !t
  func.return %y : !t
}

// -----

// CHECK-LABEL: @shared_sum_is_a_further_result_of_the_product
// CHECK-NEXT:  %y, %sum = relax.call_tir @{{.*}}(%x, %r, %w)
// CHECK-NEXT:  func.return
!t = !relax.tensor<[n, 8], f32>
func.func @shared_sum_is_a_further_result_of_the_product(%x: !t, %r: !t, %w: !relax.tensor<[8, 8], f32>) -> (!t, !t) {
  %sum = relax.add %x, %r : !t
  %y = relax.linear %sum, %w : !t
  func.return %y, %sum : !t, !t
}

// -----

// CHECK-LABEL: @shared_sum_stays_before_an_earlier_reader
// CHECK-NEXT:  %sum = relax.call_tir
// CHECK-NEXT:  %early = relax.call_tir @{{.*}}(%sum)
// CHECK-NEXT:  %y = relax.call_tir @{{.*}}(%sum, %w)
!t = !relax.tensor<[n, 8], f32>
func.func @shared_sum_stays_before_an_earlier_reader(%x: !t, %r: !t, %w: !relax.tensor<[8, 8], f32>) -> (!t, !t) {
  %sum = relax.add %x, %r : !t
  %early = relax.tanh %sum : !t
  %y = relax.linear %sum, %w : !t
  func.return %y, %early : !t, !t
}

// -----

// CHECK-LABEL: @attention_takes_in_the_updates_of_its_cache
// CHECK-NEXT:  %y, %{{.*}}, %{{.*}} = relax.call_tir @{{.*}} in_place
// CHECK-NEXT:  func.return
!cache = !relax.tensor<[2, 8, 4], f32>
!t = !relax.tensor<[2, n, 4], f32>
func.func @attention_takes_in_the_updates_of_its_cache(%keys: !cache {relax.state = "keys"}, %values: !cache {relax.state = "values"}, %at: !relax.tensor<[n], i64>, %q: !t, %k: !t, %v: !t) -> !t {
  %all_keys = relax.update %keys, %at, %k {axis = 1} : !cache
  %all_values = relax.update %values, %at, %v {axis = 1} : !cache
  %y = relax.attention %q, %all_keys, %all_values {scale = 0.5} : !t
  func.return %y : !t
}

// -----

// Each tile of queries would compute all the keys again.
// CHECK-LABEL: @keys_of_many_queries_are_computed_once
// CHECK-NEXT:  %keys = relax.call_tir @{{.*}}(%k)
// CHECK-NEXT:  relax.call_tir @{{.*}}(%q, %keys, %v)
!t = !relax.tensor<[2, n, 4], f32>
func.func @keys_of_many_queries_are_computed_once(%q: !t, %k: !t, %v: !t) -> !t {
  %queries = relax.tanh %q : !t
  %keys = relax.tanh %k : !t
  %y = relax.attention %queries, %keys, %v {scale = 0.5} : !t
  func.return %y : !t
}

// -----

// Siblings merge whatever the layout of their weights, which the loader then transposes.
// CHECK-LABEL: func.func @siblings_of_both_layouts_merge
// CHECK:       relax.call_tir @transpose(%b)
// CHECK:       relax.call_tir @concat{{.*}} : !relax.tensor<[10, 8], f32>
!y = !relax.tensor<[n, 5], f32>
func.func @siblings_of_both_layouts_merge(%x: !relax.tensor<[n, 8], f32>, %a: !relax.tensor<[5, 8], f32> {relax.weight = "a"}, %b: !relax.tensor<[8, 5], f32> {relax.weight = "b"}) -> !y {
  %p = relax.linear %x, %a : !y
  %q = relax.matmul %x, %b : !y
  %y = relax.multiply %p, %q : !y
  func.return %y : !y
}
