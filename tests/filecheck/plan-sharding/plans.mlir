// RUN: meshloom-opt %s -p plan-sharding --split-input-file | filecheck %s

// CHECK-LABEL: @columns_then_rows
// CHECK-NOT:   dist.auto
// CHECK:       dist.annotate %x mesh<tp=2>, "R"
// CHECK-NEXT:  dist.annotate %v mesh<tp=2>, "S[1]"
// CHECK-NEXT:  dist.annotate %w mesh<tp=2>, "S[0]"
// CHECK-NOT:   dist.annotate
!t = !relax.tensor<[8, 8], f32>
builtin.module attributes {dist.mesh = #dist.mesh<tp=2>} {
  func.func @columns_then_rows(%x: !t, %v: !t {relax.weight = "v", dist.auto}, %w: !t {relax.weight = "w", dist.auto}) -> !t {
    %a = relax.matmul %x, %v : !t
    %b = relax.relu %a : !t
    %y = relax.matmul %b, %w : !t
    func.return %y : !t
  }
}

// -----

// CHECK-LABEL: @an_annotation_is_kept
// CHECK-DAG:   dist.annotate %v mesh<tp=2>, "S[1]"
// CHECK-DAG:   dist.annotate %w mesh<tp=2>, "S[0: 4 x 2]"
!t = !relax.tensor<[8, 8], f32>
func.func @an_annotation_is_kept(%x: !t, %v: !t {relax.weight = "v", dist.auto}, %w: !t {relax.weight = "w"}) -> !t {
  %rows = dist.annotate %w mesh<tp=2>, "S[0: 4 x 2]"
  %a = relax.matmul %x, %v : !t
  %y = relax.matmul %a, %rows : !t
  func.return %y : !t
}

// -----

// CHECK-LABEL: @a_small_weight_is_not_worth_a_collective
// CHECK:       dist.annotate %w mesh<tp=2>, "S[{{.}}]"
// CHECK-NEXT:  dist.annotate %gain mesh<tp=2>, "R"
!t = !relax.tensor<[64, 64], f32>
builtin.module attributes {dist.mesh = #dist.mesh<tp=2>} {
  func.func @a_small_weight_is_not_worth_a_collective(%x: !t, %w: !t {relax.weight = "w", dist.auto}, %gain: !relax.tensor<[64], f32> {relax.weight = "gain", dist.auto}) -> !t {
    %a = relax.matmul %x, %w : !t
    %b = relax.cumsum %a {axis = 1} : !t
    %y = relax.multiply %b, %gain : !t
    func.return %y : !t
  }
}

// -----

// CHECK-LABEL: @what_fits_whole_is_faster_whole
// CHECK:       dist.annotate %w mesh<tp=2>, "R"
!t = !relax.tensor<[8, 8], f32>
builtin.module attributes {dist.mesh = #dist.mesh<tp=2>, dist.memory_limit = 256 : i64} {
  func.func @what_fits_whole_is_faster_whole(%x: !t, %w: !t {relax.weight = "w", dist.auto}) -> !t {
    %y = relax.matmul %x, %w : !t
    func.return %y : !t
  }
}

// -----

// CHECK-LABEL: @one_byte_less_divides_it
// CHECK:       dist.annotate %w mesh<tp=2>, "S[1]"
!t = !relax.tensor<[2, 8], f32>
builtin.module attributes {dist.mesh = #dist.mesh<tp=2>, dist.memory_limit = 255 : i64} {
  func.func @one_byte_less_divides_it(%x: !t, %w: !relax.tensor<[8, 8], f32> {relax.weight = "w", dist.auto}) -> !t {
    %y = relax.matmul %x, %w : !t
    func.return %y : !t
  }
}

// -----

// CHECK-LABEL: @a_large_batch_is_divided
// CHECK:       dist.annotate %x mesh<dp=2, tp=2>, "S[0], {{.*}}"
// CHECK-NEXT:  dist.annotate %w mesh<dp=2, tp=2>, "R, S[{{.}}]"
!t = !relax.tensor<[n, 1024], f32>
builtin.module attributes {dist.mesh = #dist.mesh<dp=2, tp=2>, dist.usual_sizes = {n = 65536 : i64}} {
  func.func @a_large_batch_is_divided(%x: !t {dist.auto}, %w: !relax.tensor<[1024, 1024], f32> {relax.weight = "w", dist.auto}) -> !relax.tensor<[n], f32> {
    %a = relax.matmul %x, %w : !t
    %y = relax.max %a {axes = [1]} : !relax.tensor<[n], f32>
    func.return %y : !relax.tensor<[n], f32>
  }
}

// -----

// CHECK-LABEL: @nothing_is_marked
// CHECK-NOT:   dist.annotate
!t = !relax.tensor<[8, 8], f32>
builtin.module attributes {dist.mesh = #dist.mesh<tp=2>} {
  func.func @nothing_is_marked(%x: !t, %w: !t {relax.weight = "w"}) -> !t {
    %y = relax.matmul %x, %w : !t
    func.return %y : !t
  }
}

// -----

// CHECK-LABEL: @one_workers_kernel_gets_its_pieces_without_a_collective
// CHECK:       dist.annotate %w mesh<tp=2>, "S[0]"
tir.func @total(%a: !tir.buffer<[4], f32>) -> (%b: !tir.buffer<[], f32>) {
  tir.block reduce(r: 4) {
    %v = tir.load %a[r]
    tir.store sum %v, %b[]
  }
}
!pieces = !dist.tensor<[8], f32, mesh<tp=2>, "S[0]">
!partial = !dist.tensor<[], f32, mesh<tp=2>, "P(sum)">
func.func @one_workers_kernel_gets_its_pieces_without_a_collective(%x: !relax.tensor<[8], f32>, %w: !relax.tensor<[8, 8], f32> {relax.weight = "w", dist.auto}) -> !relax.tensor<[], f32> {
  %y = relax.linear %x, %w : !relax.tensor<[8], f32>
  %own = relax.call_tir_local_view @total(%y as !pieces) : !partial
  %z = relax.tanh %own : !relax.tensor<[], f32>
  func.return %z : !relax.tensor<[], f32>
}

// -----

// An earlier attempt held the weight whole, and its arena then passed the limit.
// CHECK-LABEL: @a_known_arena_leaves_less_room
// CHECK:       dist.annotate %w mesh<tp=2>, "S[{{.}}]"
!t = !relax.tensor<[2, 8], f32>
builtin.module attributes {dist.mesh = #dist.mesh<tp=2>, dist.memory_limit = 300 : i64, dist.arenas = [64 : i64]} {
  func.func @a_known_arena_leaves_less_room(%x: !t, %w: !relax.tensor<[8, 8], f32> {relax.weight = "w", dist.auto}) -> !t {
    %h = relax.matmul %x, %w : !t
    %y = relax.softmax %h {axis = 0} : !t
    func.return %y : !t
  }
}

// -----

// CHECK-LABEL: @a_halo_makes_a_long_convolution_worth_sharding
// CHECK:       dist.annotate %x mesh<tp=4>, "S[2]"
!t = !relax.tensor<[1, 1, n], f32>
builtin.module attributes {dist.mesh = #dist.mesh<tp=4>, dist.usual_sizes = {n = 100000000 : i64}} {
  func.func @a_halo_makes_a_long_convolution_worth_sharding(%x: !t {dist.auto}, %w: !relax.tensor<[1, 1, 3], f32>) -> !relax.tensor<[], f32> {
    %h = relax.convolution %x, %w {padding = [1]} : !t
    %g = relax.convolution %h, %w {padding = [1]} : !t
    %y = relax.max %g {axes = [0, 1, 2]} : !relax.tensor<[], f32>
    func.return %y : !relax.tensor<[], f32>
  }
}
