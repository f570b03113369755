// RUN: meshloom-opt %s --split-input-file | meshloom-opt --split-input-file | filecheck %s
// RUN: meshloom-opt %s --split-input-file --print-op-generic | meshloom-opt --split-input-file | filecheck %s

// CHECK-LABEL: @sizes_are_canonical
// CHECK-SAME:  !relax.tensor<[2 * past + 2 * seq, 6, n + 1], f16>
// CHECK-SAME:  !relax.tensor<[n + floordiv(m, 2), mod(m, 4), min(n, 8), max(m, n)], i1>
// CHECK-SAME:  !relax.tensor<[], f64>
func.func @sizes_are_canonical(
  %a: !relax.tensor<[(seq + past) * 2, 2 * 3, 2 + n - 1], f16>,
  %b: !relax.tensor<[floordiv(2 * n + m, 2), mod(m + 8, 4), min(8, n), max(n, m)], i1>,
  %c: !relax.tensor<[], f64>
) {
  func.return
}

// -----

// CHECK-LABEL: @options_are_sorted_and_exact
// CHECK-NEXT:  relax.sum %x {axes = [-1], keepdims = true} : !relax.tensor<[n, 1], f32>
// CHECK-NEXT:  relax.rms_norm %x {axis = 1, epsilon = 1.0e-05}
// CHECK-NEXT:  relax.constant {values = [-0.0, inf, -inf, nan, 0.1, 1.0e+30]}
// CHECK-NEXT:  relax.arange {start = 3 - n, step = -2}
!t = !relax.tensor<[n, 4], f32>
func.func @options_are_sorted_and_exact(%x: !t) {
  %a = relax.sum %x {keepdims = true, axes = [-1]} : !relax.tensor<[n, 1], f32>
  %b = relax.rms_norm %x {epsilon = 0.00001, axis = 1} : !t
  %c = relax.constant {values = [-0.0, inf, -inf, nan, 0.1, 1.0e30]} : !relax.tensor<[6], f32>
  %d = relax.arange {start = -n + 3, step = -2} : !relax.tensor<[n], i64>
  func.return
}

// -----

// CHECK-LABEL: @tuples
// CHECK-NEXT:  %pair = relax.tuple(%x, %x)
// CHECK-NEXT:  %second = relax.tuple_get %pair[1]
func.func @tuples(%x: !relax.tensor<[4], f32>) {
  %pair = relax.tuple(%x, %x)
  %second = relax.tuple_get %pair[1]
  func.return
}

// -----

// CHECK-LABEL: @call_with_two_results
// CHECK-SAME:  {relax.state = "count"}
// CHECK-SAME:  attributes {relax.requires = #relax.sizes<[n - 1]>}
// CHECK-NEXT:  %new, %copy = relax.call_tir @step(%count) in_place [0] : !relax.tensor<[], i32>, !relax.tensor<[], i32>
tir.func @step(%a: !tir.buffer<[], i32>) -> (%a, %b: !tir.buffer<[], i32>) {
  %one = arith.constant 1 : i32
  tir.block { tir.store sum %one, %a[] accumulate }
  tir.block { tir.store %one, %b[] }
}
!t = !relax.tensor<[], i32>
func.func @call_with_two_results(%count: !t {relax.state = "count"}, %x: !relax.tensor<[n], f32>)
    attributes {relax.requires = #relax.sizes<[n - 1]>} {
  %new, %copy = relax.call_tir @step(%count) in_place [0] : !t, !t
  func.return
}

// -----

// CHECK-LABEL: @recipe
// CHECK-SAME:  #relax.recipe<transpose[1, 0](cast["f16"]("w" : !relax.tensor<[2, 3], f32>))>
func.func @recipe(%w: !relax.tensor<[3, 2], f16> {
  relax.weight = "w",
  relax.load = #relax.recipe<transpose[1, 0](cast["f16"]("w" : !relax.tensor<[2, 3], f32>))>
}) {
  func.return
}
