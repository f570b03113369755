// RUN: meshloom-opt %s -t numpy --split-input-file | filecheck %s --check-prefix NUMPY
// RUN: meshloom-opt %s -t triton --split-input-file | filecheck %s --check-prefix TRITON

// NUMPY:        def exp{{\w*}}(x{{\w*}}, out{{\w*}}, n{{\w*}}):
// NUMPY-NEXT:   # From exp.
// NUMPY:        np.exp(
// TRITON:       def exp{{\w*}}(x{{\w*}}, out{{\w*}}, n{{\w*}}):
// TRITON-NEXT:  # From exp.
// TRITON:       tl.program_id(0)
// TRITON:       tl.store(out{{\w*}} + {{.*}}exp(
!t = !relax.tensor<[n], f32>
func.func @symbols_are_arguments(%x: !t) -> !t {
  %y = relax.exp %x : !t
  func.return %y : !t
}

// -----

// NUMPY:        def linear{{\w*}}(
// NUMPY:        {{matmul| @ }}
// TRITON:       def linear{{\w*}}(
// TRITON:       tl.dot({{.*}}"ieee"
!t = !relax.tensor<[64, 64], f32>
func.func @product_is_a_library_call_in_full_precision(%x: !t, %w: !t) -> !t {
  %y = relax.linear %x, %w : !t
  func.return %y : !t
}

// -----

// NUMPY:        def lambda{{.+}}(
// TRITON:       def lambda{{.+}}(
tir.func @lambda(%np: !tir.buffer<[4], f32>) -> (%tl: !tir.buffer<[4], f32>) {
  tir.block spatial(range: 4) {
    %v = tir.load %np[range]
    tir.store %v, %tl[range]
  }
}
!t = !relax.tensor<[4], f32>
func.func @python_names_are_avoided(%x: !t) -> !t {
  %y = relax.call_tir @lambda(%x) : !t
  func.return %y : !t
}
