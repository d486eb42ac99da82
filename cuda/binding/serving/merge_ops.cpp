// The private ops that merge attention states, in the namespace ATTNMUX_OPS. They fill tensors that Python allocated.
#include <numeric>

#include "binding/call_scope.h"
#include "binding/registration.h"
#include "binding/serving/arrays.h"

namespace attnmux::binding {
namespace {

using portable::kMostMergedParts;
using Tensors = std::vector<Tensor>;

// Lays the rows of a call's tensors, of any rank, over the kernel's three axes. Axes are taken in the first tensor's
// memory order and joined where every tensor allows it. Those still left over are looped over, a launch at a time.
class RowAxes {
 public:
  RowAxes(const Tensor& first, portable::MergeParams& params) : arrays_(first), params_(params) {
    STD_TORCH_CHECK(first.dim() > 1, "attnmux: an output needs two dimensions or more");
    const auto sizes = first.sizes();
    shape_.assign(sizes.begin(), sizes.end());
    params.width = count_of(shape_.back());
    count_of(first.numel() / params.width);
  }

  void add(portable::State& state, const Tensor& values, const MaybeTensor& lse) {
    add(state.values, values, Holds::Floats);
    state.values.strides[3] = values.strides().back() * bytes_of(state.values.type);
    if (lse) add(state.lse, *lse, Holds::Fp32);
  }

  template <typename Run>
  void for_each_launch(Run run) {
    const std::vector<Axis> axes = joined_axes();
    for (size_t i = 0; i < 3; ++i) {
      params_.sizes[2 - i] = i < axes.size() ? axes[i].size : 1;
      for (View& view : views_) view.kernel_strides[2 - i] = i < axes.size() ? view.strides[axes[i].innermost] : 0;
    }
    loop(axes, 3, run);
  }

 private:
  struct View {
    char** data;
    int64_t* kernel_strides;
    std::vector<int64_t> strides;
  };

  struct Axis {
    int innermost;
    int64_t size;
  };

  template <int kRank>
  void add(Array<kRank>& array, const Tensor& tensor, Holds holds) {
    const auto sizes = tensor.sizes(), strides = tensor.strides();
    STD_TORCH_CHECK(std::equal(sizes.begin(), sizes.end(), shape_.begin(), shape_.end() - (kRank == 3)),
                    "attnmux: the shapes of the parts differ");
    array = {static_cast<char*>(tensor.data_ptr()), {}, arrays_.check("a part", tensor, holds)};
    View& view = views_.emplace_back(View{&array.data, array.strides, {strides.begin(), strides.end()}});
    for (int64_t& stride : view.strides) stride *= bytes_of(array.type);
  }

  // The innermost first.
  std::vector<Axis> joined_axes() const {
    std::vector<int> order(shape_.size() - 1);
    std::iota(order.rbegin(), order.rend(), 0);
    std::stable_sort(order.begin(), order.end(),
                     [&](int a, int b) { return views_[0].strides[a] < views_[0].strides[b]; });
    std::vector<Axis> axes;
    for (const int axis : order) {
      if (shape_[axis] == 1) continue;
      const auto follows = [&](const View& view) {
        return view.strides[axis] == view.strides[axes.back().innermost] * axes.back().size;
      };
      if (axes.empty() || !std::all_of(views_.begin(), views_.end(), follows)) axes.push_back({axis, 1});
      axes.back().size *= shape_[axis];
    }
    return axes;
  }

  template <typename Run>
  void loop(const std::vector<Axis>& axes, size_t level, Run run) {
    if (level >= axes.size()) return run();
    const auto [axis, size] = axes[level];
    for (int64_t i = 1; i <= size; ++i) {
      loop(axes, level + 1, run);
      for (View& view : views_) *view.data += view.strides[axis] * (i < size ? 1 : 1 - size);
    }
  }

  Arrays arrays_;
  portable::MergeParams& params_;
  std::vector<int64_t> shape_;
  std::vector<View> views_;
};

void add_parts(RowAxes& axes, portable::State* states, const Tensors& values, const Tensors& lses, size_t count) {
  STD_TORCH_CHECK(count <= kMostMergedParts && values.size() == count && lses.size() == count,
                  "attnmux: a merge takes one LSE for each of at most ", kMostMergedParts, " outputs");
  for (size_t i = 0; i < count; ++i) axes.add(states[i], values[i], lses[i]);
}

void merge(Tensors outputs, Tensors lses, Tensor out, Tensor lse) {
  portable::MergeParams params{};
  params.count = outputs.size();
  RowAxes axes(out, params);
  axes.add(params.whole, out, lse);
  add_parts(axes, params.parts, outputs, lses, outputs.size());
  CallScope scope(out);
  axes.for_each_launch([&] { portable::run_merge(params, scope.launch()); });
}

void merge_backward(Tensor grad_out, MaybeTensor grad_lse, Tensors outputs, Tensors lses, Tensors grad_outputs,
                    Tensors grad_lses) {
  portable::MergeBackwardParams params{};
  params.merge.count = outputs.size();
  RowAxes axes(grad_out, params.merge);
  add_parts(axes, params.gradients, grad_outputs, grad_lses, outputs.size());
  add_parts(axes, params.merge.parts, outputs, lses, outputs.size());
  axes.add(params.merge.whole, grad_out, grad_lse);
  CallScope scope(grad_out);
  axes.for_each_launch([&] { portable::run_merge_backward(params, scope.launch()); });
}

}  // namespace

ATTNMUX_FRAGMENT(ATTNMUX_OPS, library) {
  library.def("merge(Tensor[] outputs, Tensor[] lses, Tensor(a!) out, Tensor(b!) lse) -> ()");
  library.def(
      "merge_backward(Tensor grad_out, Tensor? grad_lse, Tensor[] outputs, Tensor[] lses, Tensor(a!)[] grad_outputs, "
      "Tensor(b!)[] grad_lses) -> ()");
}

ATTNMUX_FRAGMENT_IMPL(ATTNMUX_OPS, CUDA, library) {
  library.impl("merge", TORCH_BOX(&merge));
  library.impl("merge_backward", TORCH_BOX(&merge_backward));
}

}  // namespace attnmux::binding
