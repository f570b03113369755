// RUN: meshloom-opt %s -p 'legalize-ops,fuse-kernels,lift-weight-transforms,pack-weights{panel=16}' --split-input-file | filecheck %s

// The last panel is padded.
// CHECK:       tir.load %weight[floordiv([[N:.*]], 16), {{.*}}, mod([[N]], 16)]
// CHECK-LABEL: func.func @linear(
// CHECK-SAME:  !relax.tensor<[3, 24, 16], f32> {{.*}}panels[0, 16]("w" :
func.func @linear(%x: !relax.tensor<[m, 24], f32>, %w: !relax.tensor<[40, 24], f32> {relax.weight = "w"}) -> !relax.tensor<[m, 40], f32> {
  %y = relax.linear %x, %w : !relax.tensor<[m, 40], f32>
  func.return %y : !relax.tensor<[m, 40], f32>
}

// -----

// CHECK-LABEL: func.func @columns_last_give_the_same_layout(
// CHECK-SAME:  !relax.tensor<[3, 24, 16], f32> {{.*}}panels[0, 16](transpose[1, 0]("w" :
func.func @columns_last_give_the_same_layout(%x: !relax.tensor<[m, 24], f32>, %w: !relax.tensor<[24, 40], f32> {relax.weight = "w"}) -> !relax.tensor<[m, 40], f32> {
  %y = relax.matmul %x, %w : !relax.tensor<[m, 40], f32>
  func.return %y : !relax.tensor<[m, 40], f32>
}

// -----

// CHECK-LABEL: func.func @a_convolution_has_its_input_channels_last(
// CHECK-SAME:  !relax.tensor<[2, 3, 2, 4, 16], f32> {{.*}}panels[0, 16](transpose[0, 2, 3, 1]("w" :
func.func @a_convolution_has_its_input_channels_last(%x: !relax.tensor<[1, 8, 5, 5], f32>, %w: !relax.tensor<[32, 4, 3, 2], f32> {relax.weight = "w"}) -> !relax.tensor<[1, 32, 3, 4], f32> {
  %y = relax.convolution %x, %w {groups = 2} : !relax.tensor<[1, 32, 3, 4], f32>
  func.return %y : !relax.tensor<[1, 32, 3, 4], f32>
}

// -----

// CHECK-LABEL: func.func @a_depthwise_convolution_has_no_columns(
// CHECK-NOT:   panels
// CHECK:       func.return
func.func @a_depthwise_convolution_has_no_columns(%x: !relax.tensor<[1, 64, 9], f32>, %w: !relax.tensor<[64, 1, 7], f32> {relax.weight = "w"}) -> !relax.tensor<[1, 64, 3], f32> {
  %y = relax.convolution %x, %w {groups = 64} : !relax.tensor<[1, 64, 3], f32>
  func.return %y : !relax.tensor<[1, 64, 3], f32>
}

// -----

// The lookup divides the row that it has loaded.
// CHECK:       arith.shrsi
// CHECK:       arith.andi
// CHECK-LABEL: func.func @a_tied_table_is_held_once(
// CHECK-SAME:  %table: !relax.tensor<[3, 24, 16], f32>
// CHECK-NOT:   relax.weight = "table"{{.*}}relax.weight
func.func @a_tied_table_is_held_once(%ids: !relax.tensor<[m], i64>, %table: !relax.tensor<[40, 24], f32> {relax.weight = "table"}) -> !relax.tensor<[m, 40], f32> {
  %x = relax.take %table, %ids : !relax.tensor<[m, 24], f32>
  %y = relax.linear %x, %table : !relax.tensor<[m, 40], f32>
  func.return %y : !relax.tensor<[m, 40], f32>
}

// -----

// CHECK-LABEL: func.func @a_weight_that_is_returned_stays(
// CHECK-NOT:   panels
// CHECK:       func.return
!w = !relax.tensor<[40, 24], f32>
func.func @a_weight_that_is_returned_stays(%x: !relax.tensor<[m, 24], f32>, %w: !w {relax.weight = "w"}) -> (!relax.tensor<[m, 40], f32>, !w) {
  %y = relax.linear %x, %w : !relax.tensor<[m, 40], f32>
  func.return %y, %w : !relax.tensor<[m, 40], f32>, !w
}
