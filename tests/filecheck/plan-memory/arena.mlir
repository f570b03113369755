// RUN: meshloom-opt %s -p legalize-ops,plan-memory --split-input-file | filecheck %s

// CHECK-LABEL: @pointwise_kernel_overwrites_a_dead_operand
// CHECK-SAME:  relax.arena = #relax.sizes<[1024]>
// CHECK-NEXT:  relax.offsets = #tir.subscript<[0]>
// CHECK-NEXT:  relax.offsets = #tir.subscript<[0]>
// CHECK-NOT:   relax.offsets
// CHECK:       func.return
!t = !relax.tensor<[256], f32>
func.func @pointwise_kernel_overwrites_a_dead_operand(%x: !t) -> !t {
  %a = relax.exp %x : !t
  %b = relax.tanh %a : !t
  %c = relax.relu %b : !t
  func.return %c : !t
}

// -----

// CHECK-LABEL: @transposes_alternate_between_two_slots
// CHECK-SAME:  relax.arena = #relax.sizes<[2048]>
// CHECK-NEXT:  <[0]>
// CHECK-NEXT:  <[1024]>
// CHECK-NEXT:  <[0]>
!t = !relax.tensor<[16, 16], f32>
func.func @transposes_alternate_between_two_slots(%x: !t) -> !t {
  %a = relax.transpose %x {order = [1, 0]} : !t
  %b = relax.transpose %a {order = [1, 0]} : !t
  %c = relax.transpose %b {order = [1, 0]} : !t
  %d = relax.transpose %c {order = [1, 0]} : !t
  func.return %d : !t
}

// -----

// CHECK-LABEL: @live_operand_keeps_its_slot_of_symbolic_size
// CHECK-SAME:  relax.arena = #relax.sizes<[2048 * n]>
// CHECK-NEXT:  <[0]>
// CHECK-NEXT:  <[1024 * n]>
!t = !relax.tensor<[n, 256], f32>
func.func @live_operand_keeps_its_slot_of_symbolic_size(%x: !t) -> !t {
  %a = relax.exp %x : !t
  %b = relax.tanh %a : !t
  %c = relax.subtract %a, %b : !t
  func.return %c : !t
}

// -----

// CHECK-LABEL: @state_is_not_in_the_arena
// CHECK-SAME:  relax.arena = #relax.sizes<[0]>
// CHECK-NEXT:  in_place [0] :
!t = !relax.tensor<[256], f32>
func.func @state_is_not_in_the_arena(%cache: !t {relax.state = "cache"}, %at: !relax.tensor<[2], i64>, %x: !relax.tensor<[2], f32>) -> !t {
  %new = relax.update %cache, %at, %x {axis = 0} : !t
  %y = relax.exp %new : !t
  func.return %y : !t
}
