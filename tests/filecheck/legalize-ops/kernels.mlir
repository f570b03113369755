// RUN: meshloom-opt %s -p legalize-ops --split-input-file | filecheck %s

// CHECK:       tir.block spatial([[I:.*]]: n, [[J:.*]]: 3) reduce([[K:.*]]: 4)
// CHECK-NEXT:  tir.load %a[[[I]], [[K]]]
// CHECK-NEXT:  tir.load %b[[[K]], [[J]]]
// CHECK:       tir.store sum
// CHECK-LABEL: @product_is_one_reducing_block
// CHECK-NEXT:  relax.call_tir @matmul(%x, %w)
func.func @product_is_one_reducing_block(%x: !relax.tensor<[n, 4], f32>, %w: !relax.tensor<[4, 3], f32>) -> !relax.tensor<[n, 3], f32> {
  %y = relax.matmul %x, %w : !relax.tensor<[n, 3], f32>
  func.return %y : !relax.tensor<[n, 3], f32>
}

// -----

// CHECK:       tir.func @tanh(
// CHECK-NOT:   tir.func
// CHECK-LABEL: @equal_kernels_are_shared
// CHECK-NEXT:  relax.call_tir @tanh(%x)
// CHECK-NEXT:  relax.call_tir @tanh(%a)
!t = !relax.tensor<[4], f32>
func.func @equal_kernels_are_shared(%x: !t) -> !t {
  %a = relax.tanh %x : !t
  %b = relax.tanh %a : !t
  func.return %b : !t
}

// -----

// CHECK:       arith.extf {{.*}} bf16 to f32
// CHECK-NEXT:  tir.store sum
// CHECK:       arith.truncf {{.*}} f32 to bf16
// CHECK-LABEL: @narrow_floats_accumulate_wide
func.func @narrow_floats_accumulate_wide(%x: !relax.tensor<[64], bf16>) -> !relax.tensor<[], bf16> {
  %y = relax.sum %x {axes = [0]} : !relax.tensor<[], bf16>
  func.return %y : !relax.tensor<[], bf16>
}

// -----

// CHECK:       tir.func @update({{.*}}) -> (%state)
// CHECK-LABEL: @update_is_in_place
// CHECK-NEXT:  relax.call_tir @update(%cache, %at, %x) in_place [0]
!cache = !relax.tensor<[8], f32>
func.func @update_is_in_place(%cache: !cache {relax.state = "cache"}, %at: !relax.tensor<[n], i64>, %x: !relax.tensor<[n], f32>) -> !cache {
  %new = relax.update %cache, %at, %x {axis = 0} : !cache
  func.return %new : !cache
}

// -----

// CHECK-LABEL: @name_of_a_written_kernel_is_not_reused
// CHECK-NEXT:  relax.call_tir @exp(%x)
// CHECK-NEXT:  relax.call_tir @exp{{.+}}(%a)
tir.func @exp(%a: !tir.buffer<[4], f32>) -> (%b: !tir.buffer<[4], f32>) {
  tir.block spatial(i: 4) {
    %v = tir.load %a[3 - i]
    tir.store %v, %b[i]
  }
}
!t = !relax.tensor<[4], f32>
func.func @name_of_a_written_kernel_is_not_reused(%x: !t) -> !t {
  %a = relax.call_tir @exp(%x) : !t
  %b = relax.exp %a : !t
  func.return %b : !t
}

// -----

// CHECK:       %[[X:.*]] = tir.load %a[i]
// CHECK-NEXT:  tir.store %[[X]], %b[i]
// CHECK-LABEL: @a_detach_in_a_kernel_is_its_first_operand
tir.func @straight_through(%a: !tir.buffer<[4], f32>) -> (%b: !tir.buffer<[4], f32>) {
  tir.block spatial(i: 4) {
    %v = tir.load %a[i]
    %stand_in = math.tanh %v : f32
    %w = tir.detach %v, %stand_in : f32
    tir.store %w, %b[i]
  }
}
!t = !relax.tensor<[4], f32>
func.func @a_detach_in_a_kernel_is_its_first_operand(%x: !t) -> !t {
  %y = relax.call_tir @straight_through(%x) : !t
  func.return %y : !t
}
