// RUN: meshloom-opt %s -p legalize-ops,fuse-kernels,choose-layouts --split-input-file | filecheck %s

// The tensor in the middle has its 16 channels last. The result keeps its layout.
// CHECK-LABEL: func.func @between_convolutions(
// CHECK-NEXT:  relax.call_tir {{.*}} : !relax.tensor<[1, 5, 4, 16], f32>
// CHECK-NEXT:  relax.call_tir {{.*}} : !relax.tensor<[1, 8, 3, 2], f32>
func.func @between_convolutions(%x: !relax.tensor<[1, 3, 5, 4], f32>, %v: !relax.tensor<[16, 3, 1, 1], f32> {relax.weight = "v"}, %w: !relax.tensor<[8, 16, 3, 3], f32> {relax.weight = "w"}) -> !relax.tensor<[1, 8, 3, 2], f32> {
  %h = relax.convolution %x, %v : !relax.tensor<[1, 16, 5, 4], f32>
  %y = relax.convolution %h, %w : !relax.tensor<[1, 8, 3, 2], f32>
  func.return %y : !relax.tensor<[1, 8, 3, 2], f32>
}

// -----

// A depthwise convolution runs its vectors along the image.
// CHECK-LABEL: func.func @before_a_depthwise_one(
// CHECK-NEXT:  relax.call_tir {{.*}} : !relax.tensor<[1, 16, 5, 4], f32>
func.func @before_a_depthwise_one(%x: !relax.tensor<[1, 3, 5, 4], f32>, %v: !relax.tensor<[16, 3, 1, 1], f32> {relax.weight = "v"}, %w: !relax.tensor<[16, 1, 3, 3], f32> {relax.weight = "w"}) -> !relax.tensor<[1, 16, 3, 2], f32> {
  %h = relax.convolution %x, %v : !relax.tensor<[1, 16, 5, 4], f32>
  %y = relax.convolution %h, %w {groups = 16} : !relax.tensor<[1, 16, 3, 2], f32>
  func.return %y : !relax.tensor<[1, 16, 3, 2], f32>
}
