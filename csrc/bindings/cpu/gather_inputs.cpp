// Puts the inputs of x in the order of a weight's. Other devices use PyTorch's gather, which a CPU's recording cannot
// hold.
#include "bindings/backend.h"
#include "bindings/checker.h"

namespace fusedops {

namespace {

struct GatherParams {
  int64_t rows, inputs, width, matrices;
  View x, order, group_sizes, out;
};

template <typename Bits>
void gather(const GatherParams& p) {
  cpu::parallel_for(p.rows, cpu::grain_for(p.width), [&](int64_t begin, int64_t end) {
    int64_t matrix = 0, group_end = p.group_sizes ? p.group_sizes.index(0) : p.rows;
    for (int64_t row = begin; row < end; ++row) {
      while (row >= group_end && matrix + 1 < p.matrices) group_end += p.group_sizes.index(++matrix);
      const Bits* const source = &p.x.get<Bits>(row);
      const int32_t* const order = &p.order.get<int32_t>(matrix);
      Bits* const target = &p.out.get<Bits>(row);
      for (int64_t i = 0; i < p.width; ++i) target[i] = source[clamped<int64_t>(order[i], 0, p.inputs - 1)];
    }
  });
}

Tensor gather_inputs(const Tensor& x, const Tensor& order, const OptionalTensor& group_sizes) {
  const Checker check("gather_inputs", "x", x);
  check.rank("x", x, 2, "[M, K]");
  check.rank("order", order, 2, "[matrices, inputs]");
  const Dtype dtype = check.dtype("x", x, kFloatDtypes);
  check.dtype("order", order, {Dtype::kInt32});
  check.tensor("group_sizes", group_sizes, {order.size(0)}, "the matrices of order", kIndexDtypes);
  check.that(x.is_cpu() && x.size(1) > 0 && order.numel() > 0 && order.is_contiguous(),
             "needs CPU tensors with inputs");
  const Tensor out = allocate(x, {x.size(0), order.size(1)}, dtype);
  Inputs inputs;
  const GatherParams p = {x.size(0),
                          x.size(1),
                          order.size(1),
                          order.size(0),
                          inputs.rows(x),
                          view_of(order),
                          group_sizes ? view_of(*group_sizes) : View{},
                          view_of(out)};
  launch(dtype == Dtype::kFloat32 ? gather<uint32_t> : gather<uint16_t>, p, x);
  return out;
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(fusedops_recording, m) {
  m.def("gather_inputs(Tensor x, Tensor order, Tensor? group_sizes) -> Tensor");
}

STABLE_TORCH_LIBRARY_IMPL(fusedops_recording, CompositeExplicitAutograd, m) {
  m.impl("gather_inputs", TORCH_BOX(&gather_inputs));
}

}  // namespace fusedops
