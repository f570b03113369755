// RUN: meshloom-opt %s -p pack-weights | filecheck %s
// RUN: meshloom-opt %s -p 'pack-weights{panel=16}' | filecheck %s --check-prefix PANELS

// Two shifts take a value out of its word, with its sign.
// CHECK:       tir.load %w[n, floordiv(k, 8)]
// CHECK:       tir.index {{.*}}mod(k, 8)
// CHECK:       arith.shli
// CHECK:       arith.shrsi
// CHECK-NEXT:  arith.sitofp {{.*}} : i32 to f32
// CHECK:       %w: !relax.tensor<[24, 3], i32> {{.*}}words[4]("w" :
// PANELS:      %w: !relax.tensor<[2, 3, 16], i32> {{.*}}panels[0, 16](words[4]("w" :
tir.func @gemv(%x: !tir.buffer<[20], f32>, %w: !tir.buffer<[24, 20], i8>) -> (%y: !tir.buffer<[24], f32>) {
  tir.block spatial(n: 24) reduce(k: 20) {
    %a = tir.load %x[k]
    %level = tir.load %w[n, k]
    %b = arith.sitofp %level : i8 to f32
    %product = arith.mulf %a, %b : f32
    tir.store sum %product, %y[n]
  }
}
func.func @eight_values_share_a_word(%x: !relax.tensor<[20], f32>, %w: !relax.tensor<[24, 20], i8> {relax.weight = "w", relax.quantized = #relax.quantized<"w" int4 values [1, 20] f32>}) -> !relax.tensor<[24], f32> {
  %y = relax.call_tir @gemv(%x, %w) : !relax.tensor<[24], f32>
  func.return %y : !relax.tensor<[24], f32>
}
