// Autograd asks C++ for a CUDA device's streams and context. This answers for a device that is not there.
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/impl/FakeGuardImpl.h>

namespace at {
struct AbsentDevice : CUDAHooksInterface {
  explicit AbsentDevice(CUDAHooksArgs) {}
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return false; }
  long versionCuDNN() const override { return 0; }
  long versionRuntimeCuDNN() const override { return 0; }
};
// Preferred, so that it also wins over the hooks of a CUDA build.
C10_REGISTER_CLASS_WITH_PRIORITY(CUDAHooksRegistry, CUDAHooks, c10::REGISTRY_PREFERRED, AbsentDevice)
}  // namespace at

extern "C" void install_device_guard() {
  static c10::impl::FakeGuardImpl<c10::kCUDA> guard;
  c10::impl::DeviceGuardImplRegistrar(c10::kCUDA, &guard);
}
