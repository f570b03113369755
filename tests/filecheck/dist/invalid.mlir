// RUN: meshloom-opt %s --split-input-file --verify-diagnostics --parsing-diagnostics | filecheck %s

// CHECK: the size of tp must be 1 or more, not 0
func.func @empty_axis(%x: !relax.tensor<[8], f32>) {
  %y = dist.annotate %x mesh<tp=0>, "R"
  func.return
}

// -----

// CHECK: names the axis tp twice
func.func @repeated_axis(%x: !relax.tensor<[8], f32>) {
  %y = dist.annotate %x mesh<tp=2, tp=2>, "R"
  func.return
}

// -----

// CHECK: 8192 workers exceed 4096
func.func @too_many_workers(%x: !relax.tensor<[8], f32>) {
  %y = dist.annotate %x mesh<dp=64, tp=128>, "R"
  func.return
}

// -----

// CHECK: cannot read the placement "P(mean)"
func.func @unknown_reduction(%x: !relax.tensor<[8], f32>) {
  %y = dist.annotate %x mesh<tp=2>, "P(mean)"
  func.return
}

// -----

// CHECK: it needs one entry for each mesh axis
func.func @entry_count(%x: !relax.tensor<[8], f32>) {
  %y = dist.annotate %x mesh<dp=2, tp=2>, "S[0]"
  func.return
}

// -----

// CHECK: "S[1]" does not fit the shape [8]: there is no dimension 1
func.func @dimension(%x: !relax.tensor<[8], f32>) {
  %y = dist.annotate %x mesh<tp=2>, "S[1]"
  func.return
}

// -----

// CHECK: it cuts 9 elements, and dimension 0 has 8
func.func @cut_length(%x: !relax.tensor<[8], f32>) {
  %y = dist.annotate %x mesh<tp=2>, "S[0: 3 x 3]"
  func.return
}

// -----

// CHECK: cuts dimension 0 in two different ways
func.func @two_cuts(%x: !relax.tensor<[8], f32>) {
  %y = dist.annotate %x mesh<dp=2, tp=2>, "S[0: 2 x 4], S[0: 4 x 2]"
  func.return
}

// -----

// CHECK: there is no dimension 0
func.func @placement_in_a_type(%x: !dist.tensor<[], f32, mesh<tp=2>, "S[0]">) {
  func.return
}

// -----

// CHECK: a reshard keeps shape and type
func.func @reshard_casts(%x: !dist.tensor<[8], f32, mesh<tp=2>, "R">) {
  %y = dist.reshard %x : !dist.tensor<[8], f16, mesh<tp=2>, "R">
  func.return
}

// -----

// CHECK: the meshes differ
func.func @reshard_between_meshes(%x: !dist.tensor<[8], f32, mesh<tp=2>, "R">) {
  %y = dist.reshard %x : !dist.tensor<[8], f32, mesh<tp=4>, "R">
  func.return
}

// -----

// CHECK: dist.global needs a module with dist.local_view and dist.mesh = #dist.mesh<tp=2>
!whole = !dist.tensor<[8], f32, mesh<tp=2>, "S[0]">
func.func @global_type_outside_the_local_view(%x: !relax.tensor<[4], f32> {dist.global = !whole}) {
  func.return
}

// -----

// CHECK: a shard of {{.*}} is !relax.tensor<[4], f32>, not !relax.tensor<[8], f32>
!whole = !dist.tensor<[8], f32, mesh<tp=2>, "S[0]">
builtin.module attributes {dist.mesh = #dist.mesh<tp=2>, dist.local_view} {
  func.func @piece_of_another_size(%x: !relax.tensor<[8], f32> {dist.global = !whole}) {
    func.return
  }
}
