// RUN: meshloom-opt %s -p canonicalize --verify-diagnostics | filecheck %s

// CHECK: @recursion calls itself; a graph cannot recurse
!t = !relax.tensor<[4], f32>
func.func @recursion(%x: !t) -> !t {
  %y = func.call @recursion(%x) : (!t) -> !t
  func.return %y : !t
}
