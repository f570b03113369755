// RUN: meshloom-opt %s | meshloom-opt | filecheck %s
// RUN: meshloom-opt %s --print-op-generic | meshloom-opt | filecheck %s

!piece = !relax.tensor<[n], f32>
!stack = !relax.tensor<[2, n], f32>
builtin.module attributes {dist.mesh = #dist.mesh<pp=3, tp=2>, dist.local_view} {
  // CHECK-LABEL: @symmetric
  // CHECK-NEXT:  ccl.all_reduce max %x along "tp" : !relax.tensor<[n], f32>
  // CHECK-NEXT:  ccl.all_gather %a along "tp" : !relax.tensor<[2, n], f32>
  // CHECK-NEXT:  ccl.all_to_all %b along "tp" : !relax.tensor<[2, n], f32>
  // CHECK-NEXT:  ccl.reduce_scatter sum %c along "tp" : !relax.tensor<[n], f32>
  func.func @symmetric(%x: !piece) -> !piece {
    %a = ccl.all_reduce max %x along "tp" : !piece
    %b = ccl.all_gather %a along "tp" : !stack
    %c = ccl.all_to_all %b along "tp" : !stack
    %d = ccl.reduce_scatter sum %c along "tp" : !piece
    func.return %d : !piece
  }

  // CHECK-LABEL: @rooted
  // CHECK-NEXT:  ccl.broadcast %x along "pp" root 2
  // CHECK-NEXT:  ccl.gather %a along "tp" root 0
  // CHECK-NEXT:  ccl.scatter %b along "tp" root 0
  // CHECK-NEXT:  ccl.send %c along "pp" to 1 : !relax.tensor<[n], f32>
  // CHECK-NEXT:  ccl.recv along "pp" from 0 : !relax.tensor<[n], f32>
  func.func private @rooted(%x: !piece) {
    %a = ccl.broadcast %x along "pp" root 2 : !piece
    %b = ccl.gather %a along "tp" root 0 : !stack
    %c = ccl.scatter %b along "tp" root 0 : !piece
    ccl.send %c along "pp" to 1 : !piece
    %d = ccl.recv along "pp" from 0 : !piece
    func.return
  }
}
