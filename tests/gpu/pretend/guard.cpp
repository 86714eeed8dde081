// PyTorch switches to a tensor's device around most ops. The pretend device needs no switching.
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <algorithm>

namespace {

struct Guard : c10::impl::NoOpDeviceGuardImpl<c10::DeviceType::CUDA> {
  c10::Device getDevice() const override { return {c10::DeviceType::CUDA, 0}; }
  c10::Stream getStream(c10::Device) const noexcept override { return c10::Stream(c10::Stream::DEFAULT, getDevice()); }
  c10::Stream exchangeStream(c10::Stream stream) const noexcept override { return stream; }
  // Autograd orders streams with events. The pretend device runs each op at once, so they have nothing to do.
  void record(void**, const c10::Stream&, c10::DeviceIndex, c10::EventFlag) const override {}
  void block(void*, const c10::Stream&) const override {}
};

// Autograd asks these hooks about the driver before it runs a backward pass.
struct Hooks : at::CUDAHooksInterface {
  bool isBuilt() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
};

}  // namespace

C10_REGISTER_GUARD_IMPL(CUDA, Guard)

// Exchanges PyTorch's hooks with ours, so a second call puts them back. It has no setter for them, but the object holds
// only the pointer to its virtual functions.
extern "C" void swap_hooks() {
  static Hooks other;
  auto* const own = reinterpret_cast<char*>(const_cast<at::CUDAHooksInterface*>(&at::detail::getCUDAHooks()));
  std::swap_ranges(own, own + sizeof(Hooks), reinterpret_cast<char*>(&other));
}
