// RUN: meshloom-opt %s -p cse --split-input-file | filecheck %s

// CHECK-LABEL: @equal_operators_merge
// CHECK-NEXT:  %a = relax.exp
// CHECK-NEXT:  relax.add %a, %a
!t = !relax.tensor<[4], f32>
func.func @equal_operators_merge(%x: !t) -> !t {
  %a = relax.exp %x : !t
  %b = relax.exp %x : !t
  %y = relax.add %a, %b : !t
  func.return %y : !t
}

// -----

// CHECK-LABEL: @options_and_result_types_tell_ops_apart
// CHECK:       func.return %rows, %rows, %columns, %half, %double
!t = !relax.tensor<[4, 4], f32>
!half = !relax.tensor<[4, 4], f16>
!double = !relax.tensor<[4, 4], f64>
func.func @options_and_result_types_tell_ops_apart(%x: !t) -> (!t, !t, !t, !half, !double) {
  %rows = relax.softmax %x {axis = 1} : !t
  %again = relax.softmax %x {axis = 1} : !t
  %columns = relax.softmax %x {axis = 0} : !t
  %half = relax.cast %x : !half
  %double = relax.cast %x : !double
  func.return %rows, %again, %columns, %half, %double : !t, !t, !t, !half, !double
}

// -----

// CHECK-LABEL: @zeros_keep_their_sign
// CHECK:       func.return %plus, %plus, %minus
!t = !relax.tensor<[], f32>
func.func @zeros_keep_their_sign() -> (!t, !t, !t) {
  %plus = relax.constant {values = [0.0]} : !t
  %again = relax.constant {values = [0.0]} : !t
  %minus = relax.constant {values = [-0.0]} : !t
  func.return %plus, %again, %minus : !t, !t, !t
}
