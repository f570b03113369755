// RUN: meshloom-opt %s -p fold-constants --split-input-file | filecheck %s

// CHECK-LABEL: @chain_folds
// CHECK-NEXT:  relax.constant {values = [12.0]} : !relax.tensor<[], f32>
// CHECK-NEXT:  func.return
func.func @chain_folds() -> !relax.tensor<[], f32> {
  %a = relax.constant {values = [1.0, 2.0, 3.0]} : !relax.tensor<[3], f32>
  %b = relax.add %a, %a : !relax.tensor<[3], f32>
  %c = relax.sum %b {axes = [0]} : !relax.tensor<[], f32>
  func.return %c : !relax.tensor<[], f32>
}

// -----

// CHECK-LABEL: @integers_round_down_and_compare
// CHECK-NEXT:  relax.constant {values = [-4, 3]}
// CHECK-NEXT:  relax.constant {values = [true, false]}
!t = !relax.tensor<[2], i32>
func.func @integers_round_down_and_compare() -> (!t, !relax.tensor<[2], i1>) {
  %a = relax.constant {values = [-7, 7]} : !t
  %two = relax.constant {values = [2]} : !t
  %half = relax.floor_divide %a, %two : !t
  %less = relax.less %a, %two : !relax.tensor<[2], i1>
  func.return %half, %less : !t, !relax.tensor<[2], i1>
}

// -----

// CHECK-LABEL: @infinities_survive
// CHECK-NEXT:  relax.constant {values = [-inf]}
!t = !relax.tensor<[], bf16>
func.func @infinities_survive() -> !t {
  %zero = relax.constant {values = [0.0]} : !t
  %y = relax.log %zero : !t
  func.return %y : !t
}

// -----

// CHECK-LABEL: @large_and_symbolic_results_stay
// CHECK-NEXT:  relax.constant {values = [-1.0]}
// CHECK-NEXT:  relax.broadcast
// CHECK-NEXT:  relax.broadcast
func.func @large_and_symbolic_results_stay(%x: !relax.tensor<[n], f32>) -> (!relax.tensor<[64], f32>, !relax.tensor<[n], f32>) {
  %one = relax.constant {values = [1.0]} : !relax.tensor<[], f32>
  %minus = relax.negative %one : !relax.tensor<[], f32>
  %large = relax.broadcast %minus : !relax.tensor<[64], f32>
  %symbolic = relax.broadcast %minus : !relax.tensor<[n], f32>
  func.return %large, %symbolic : !relax.tensor<[64], f32>, !relax.tensor<[n], f32>
}
