// RUN: meshloom-opt %s -p dce --split-input-file | filecheck %s

// CHECK-LABEL: @unused_chain_is_dropped
// CHECK-NEXT:  func.return %x
!t = !relax.tensor<[4], f32>
func.func @unused_chain_is_dropped(%x: !t) -> !t {
  %a = relax.exp %x : !t
  %b = relax.relu %a : !t
  func.return %x : !t
}

// -----

// CHECK-LABEL: @update_of_state_stays
// CHECK-NEXT:  relax.update
// CHECK-NEXT:  func.return
!cache = !relax.tensor<[8], f32>
!t = !relax.tensor<[2], f32>
func.func @update_of_state_stays(%cache: !cache {relax.state = "cache"}, %at: !relax.tensor<[2], i64>, %x: !t) -> !t {
  %new = relax.update %cache, %at, %x {axis = 0} : !cache
  %unused = relax.exp %new : !cache
  func.return %x : !t
}

// -----

// CHECK-LABEL: tir.func @copy
// CHECK-NOT:   math.exp
// CHECK:       tir.store
// CHECK-LABEL: @unused_call_and_scalar_are_dropped
// CHECK-NEXT:  %y = relax.call_tir
// CHECK-NEXT:  func.return
tir.func @copy(%a: !tir.buffer<[n], f32>) -> (%b: !tir.buffer<[n], f32>) {
  tir.block spatial(i: n) {
    %v = tir.load %a[i]
    %unused = math.exp %v : f32
    tir.store %v, %b[i]
  }
}
!t = !relax.tensor<[4], f32>
func.func @unused_call_and_scalar_are_dropped(%x: !t) -> !t {
  %y = relax.call_tir @copy(%x) : !t
  %unused = relax.call_tir @copy(%y) : !t
  func.return %y : !t
}
