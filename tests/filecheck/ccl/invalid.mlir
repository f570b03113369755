// RUN: meshloom-opt %s --split-input-file --verify-diagnostics --parsing-diagnostics | filecheck %s

// CHECK: the module's dist.mesh has no axis dp
!t = !relax.tensor<[4], f32>
builtin.module attributes {dist.mesh = #dist.mesh<tp=2>} {
  func.func @unknown_axis(%x: !t) {
    %y = ccl.all_reduce sum %x along "dp" : !t
    func.return
  }
}

// -----

// CHECK: ccl.all_reduce takes one of sum, prod, min, max
!t = !relax.tensor<[4], f32>
builtin.module attributes {dist.mesh = #dist.mesh<tp=2>} {
  func.func @no_reduction(%x: !t) {
    %y = ccl.all_reduce %x along "tp" : !t
    func.return
  }
}

// -----

// CHECK: ccl.all_gather takes no reduction
!t = !relax.tensor<[4], f32>
builtin.module attributes {dist.mesh = #dist.mesh<tp=2>} {
  func.func @needless_reduction(%x: !t) {
    %y = ccl.all_gather sum %x along "tp" : !t
    func.return
  }
}

// -----

// CHECK: ccl.broadcast takes a root
!t = !relax.tensor<[4], f32>
builtin.module attributes {dist.mesh = #dist.mesh<tp=2>} {
  func.func @no_root(%x: !t) {
    %y = ccl.broadcast %x along "tp" : !t
    func.return
  }
}

// -----

// CHECK: ccl.all_to_all takes no root
!t = !relax.tensor<[4], f32>
builtin.module attributes {dist.mesh = #dist.mesh<tp=2>} {
  func.func @needless_root(%x: !t) {
    %y = ccl.all_to_all %x along "tp" root 0 : !t
    func.return
  }
}

// -----

// CHECK: there is no worker 2 along tp
!t = !relax.tensor<[4], f32>
builtin.module attributes {dist.mesh = #dist.mesh<tp=2>} {
  func.func @root_outside(%x: !t) {
    %y = ccl.broadcast %x along "tp" root 2 : !t
    func.return
  }
}

// -----

// CHECK: there is no worker 3 along tp
!t = !relax.tensor<[4], f32>
builtin.module attributes {dist.mesh = #dist.mesh<tp=2>} {
  func.func @receiver_outside(%x: !t) {
    ccl.send %x along "tp" to 3 : !t
    func.return
  }
}

// -----

// CHECK: there is no worker -1 along tp
!t = !relax.tensor<[4], f32>
builtin.module attributes {dist.mesh = #dist.mesh<tp=2>} {
  func.func @sender_outside(%x: !t) {
    %y = ccl.recv along "tp" from -1 : !t
    func.return
  }
}

// -----

// CHECK: the workers of a collective must pass the same shape
!t = !relax.tensor<[4 - rank(tp, 2)], f32>
builtin.module attributes {dist.mesh = #dist.mesh<tp=2>} {
  func.func @uneven_operand(%x: !t) {
    %y = ccl.all_reduce sum %x along "tp" : !t
    func.return
  }
}

// -----

// CHECK: the operand needs a leading dimension of 2
!t = !relax.tensor<[4], f32>
builtin.module attributes {dist.mesh = #dist.mesh<tp=2>} {
  func.func @unstacked_operand(%x: !t) {
    %y = ccl.reduce_scatter sum %x along "tp" : !t
    func.return
  }
}

// -----

// CHECK: ccl.all_gather gives <[2, 4], f32>
!t = !relax.tensor<[4], f32>
builtin.module attributes {dist.mesh = #dist.mesh<tp=2>} {
  func.func @unstacked_result(%x: !t) {
    %y = ccl.all_gather %x along "tp" : !t
    func.return
  }
}

// -----

// CHECK: only the number of rows may differ
builtin.module attributes {dist.mesh = #dist.mesh<tp=2>} {
  func.func @wider_halo(%x: !relax.tensor<[1, 4], f32>) {
    %y = ccl.halo_exchange %x along "tp" gives rank(tp, 2) takes 1 - rank(tp, 2) : !relax.tensor<[1, 5], f32>
    func.return
  }
}
