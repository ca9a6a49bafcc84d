// The stand-in accelerator's operators: memory, views and copies, and the CPU's for all the rest.

#include <algorithm>
#include <iterator>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "ATen/EmptyTensor.h"
#include "ATen/native/CPUFallback.h"
#include "ATen/ops/_reshape_alias_native.h"
#include "ATen/ops/as_strided_native.h"
#include "ATen/ops/unfold_native.h"
#include "ATen/ops/view_native.h"
#include "c10/core/DeviceGuard.h"
#include "c10/util/ScopeExit.h"
#include "tests/support/stand_in_runtime.h"

namespace lockstep::stand_in {
namespace {

constexpr c10::DispatchKeySet kKeys(c10::DispatchKey::PrivateUse1);

// The copies that lend an operation to the CPU are none of the program's.
thread_local bool lending = false;

at::Tensor Empty(at::IntArrayRef shape, std::optional<at::ScalarType> dtype,
                 std::optional<at::Layout> /*layout*/, std::optional<at::Device> device,
                 std::optional<bool> /*pinned*/, std::optional<at::MemoryFormat> format) {
  const c10::DeviceGuard guard(*device);
  return at::detail::empty_generic(shape, DeviceAllocator(), kKeys, c10::dtype_or_default(dtype),
                                   format);
}

at::Tensor EmptyStrided(at::IntArrayRef shape, at::IntArrayRef strides,
                        std::optional<at::ScalarType> dtype, std::optional<at::Layout> /*layout*/,
                        std::optional<at::Device> device, std::optional<bool> /*pinned*/) {
  const c10::DeviceGuard guard(*device);
  return at::detail::empty_strided_generic(shape, strides, DeviceAllocator(), kKeys,
                                           c10::dtype_or_default(dtype));
}

const at::Tensor& Resize(const at::Tensor& tensor, at::IntArrayRef shape,
                         std::optional<at::MemoryFormat> /*format*/) {
  if (tensor.sizes() == shape) return tensor;
  const size_t bytes = at::detail::computeStorageNbytesContiguous(shape, tensor.element_size(),
                                                                  tensor.storage_offset());
  if (const c10::Storage& storage = tensor.storage(); bytes > storage.nbytes()) {
    const c10::DeviceGuard guard(tensor.device());
    c10::DataPtr larger = DeviceAllocator()->allocate(bytes);
    DeviceAllocator()->copy_data(larger.get(), storage.data(), storage.nbytes());
    storage.set_data_ptr_noswap(std::move(larger));
    storage.set_nbytes(bytes);
  }
  tensor.unsafeGetTensorImpl()->set_sizes_contiguous(shape);
  return tensor;
}

at::Tensor Copy(const at::Tensor& from, const at::Tensor& to, bool non_blocking) {
  if (from.is_cpu() == to.is_cpu()) {
    TORCH_CHECK(from.device() == to.device(), "a copy mixes devices: ", from.device(), " and ",
                to.device());
  } else if (!lending && to.numel() > 0) {
    const at::Tensor& host = to.is_cpu() ? to : from;
    // CUDA converts and gathers in pageable memory.
    const bool direct = from.dtype() == to.dtype() && host.is_non_overlapping_and_dense();
    if (!non_blocking || !direct || !IsPinned(host)) {
      Stall((to.is_cpu() ? from : to).device(),
            to.is_cpu() ? "copy to the host" : "copy from the host");
    } else if (to.is_cpu()) {
      QueueRead(to, from);
      return to;
    }
  }
  OnHost(to).copy_(OnHost(from));
  return to;
}

at::Tensor CopyAndResize(const at::Tensor& from, const at::Tensor& to) {
  return Copy(from, to.resize_(from.sizes()), /*non_blocking=*/false);
}

at::Scalar Item(const at::Tensor& tensor) {
  Stall(tensor.device(), "item");
  return OnHost(tensor).item();
}

std::vector<at::Tensor> TensorsOf(c10::ArrayRef<c10::IValue> values) {
  std::vector<at::Tensor> tensors;
  for (const c10::IValue& value : values) {
    if (value.isList()) {
      std::ranges::move(TensorsOf(value.toListRef()), std::back_inserter(tensors));
    } else if (value.isTensor() && value.toTensor().defined()) {
      tensors.push_back(value.toTensor());
    }
  }
  return tensors;
}

// Whether CUDA's kernel has to read values to know the shape of its result, or the result.
bool ReadsValues(const c10::OperatorHandle& op, const std::vector<at::Tensor>& tensors) {
  const std::string& name = op.schema().name();
  if (name == "aten::index" || name == "aten::_index_put_impl_") {
    return std::any_of(tensors.begin() + 1, tensors.end(),
                       [](const at::Tensor& index) { return index.scalar_type() == at::kBool; });
  }
  return op.hasTag(at::Tag::dynamic_output_shape) || op.hasTag(at::Tag::data_dependent_output);
}

void LendToCpu(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const std::vector<at::Tensor> tensors =
      TensorsOf(torch::jit::last(*stack, op.schema().arguments().size()));
  if (const auto own = std::ranges::find_if_not(tensors, &at::Tensor::is_cpu);
      own != tensors.end()) {
    for (const at::Tensor& tensor : tensors) {
      // A number on the host can travel as an argument of an elementwise kernel.
      const bool number =
          tensor.is_cpu() && tensor.dim() == 0 &&
          (op.hasTag(at::Tag::pointwise) || tensor.unsafeGetTensorImpl()->is_wrapped_number());
      TORCH_CHECK(number || tensor.device() == own->device(), op.schema().name(),
                  " mixes devices: ", own->device(), " and ", tensor.device());
    }
    if (ReadsValues(op, tensors)) Stall(own->device(), op.schema().name());
  }
  const auto restore =
      c10::make_scope_exit([was = std::exchange(lending, true)] { lending = was; });
  at::native::cpu_fallback(op, stack, /*error_on_views=*/true);
}

// As on an H100, where only bf16 has a kernel that reads the ends of the groups on the device.
void GroupedProduct(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const std::vector<at::Tensor> tensors =
      TensorsOf(torch::jit::last(*stack, op.schema().arguments().size()));
  if (tensors.front().scalar_type() != at::kBFloat16)
    Stall(tensors.front().device(), "_grouped_mm");
  TORCH_CHECK(!OnHost(tensors.back()).remainder(8).any().item<bool>(),
              "_grouped_mm needs groups that are multiples of 16 bytes long");
  LendToCpu(op, stack);
}

TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
  library.impl("empty.memory_format", Empty);
  library.impl("empty_strided", EmptyStrided);
  library.impl("resize_", Resize);
  library.impl("_copy_from", Copy);
  library.impl("_copy_from_and_resize", CopyAndResize);
  library.impl("_local_scalar_dense", Item);
  library.impl("as_strided", at::native::as_strided_tensorimpl);
  library.impl("view", at::native::view);
  library.impl("_reshape_alias", at::native::_reshape_alias);
  library.impl("unfold", at::native::unfold);
  library.impl("_grouped_mm", torch::CppFunction::makeFromBoxedFunction<GroupedProduct>());
}

TORCH_LIBRARY_IMPL(_, PrivateUse1, library) {
  library.fallback(torch::CppFunction::makeFromBoxedFunction<LendToCpu>());
}

}  // namespace
}  // namespace lockstep::stand_in
