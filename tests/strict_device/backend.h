// What PyTorch asks of any device: a current index, memory and generators.
#pragma once

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <cstring>

namespace strict {

inline constexpr c10::DeviceType kType = c10::DeviceType::PrivateUse1;
inline constexpr c10::DeviceIndex kDevices = 2;

inline thread_local c10::DeviceIndex current_index = 0;

inline c10::Device with_index(c10::DeviceIndex index) {
  return {kType, index < 0 ? current_index : index};
}

// All work is done when its operator returns, so streams and events have nothing to do.
class Guard final : public c10::impl::DeviceGuardImplInterface {
 public:
  using Device = c10::Device;
  using Stream = c10::Stream;

  c10::DeviceType type() const override { return kType; }
  c10::DeviceIndex deviceCount() const noexcept override { return kDevices; }
  Device getDevice() const override { return with_index(-1); }
  void setDevice(Device device) const override { uncheckedSetDevice(device); }
  void uncheckedSetDevice(Device device) const noexcept override {
    current_index = device.has_index() ? device.index() : current_index;
  }
  Device exchangeDevice(Device device) const override {
    const Device before = getDevice();
    setDevice(device);
    return before;
  }
  Stream getStream(Device device) const override { return Stream(Stream::DEFAULT, device); }
  Stream getDefaultStream(Device device) const override { return getStream(device); }
  Stream exchangeStream(Stream stream) const override { return stream; }
  bool queryStream(const Stream& /*stream*/) const override { return true; }
  void synchronizeStream(const Stream& /*stream*/) const override {}
  void synchronizeDevice(c10::DeviceIndex /*index*/) const override {}
  bool queryEvent(void* /*event*/) const override { return true; }
  void block(void* /*event*/, const Stream& /*stream*/) const override {}
  void record(void** /*event*/, const Stream& /*stream*/, c10::DeviceIndex /*index*/,
              c10::EventFlag /*flag*/) const override {}
};

// The device's memory is a storage of the host under another name, and owns that storage.
class Memory final : public c10::Allocator {
 public:
  static c10::DataPtr renamed(const c10::Storage& on_host, c10::Device device) {
    return {on_host.mutable_data(), new c10::Storage(on_host), release, device};
  }

  static c10::Storage behind(const c10::Storage& on_device) {
    if (const auto* on_host = on_device.data_ptr().cast_context<c10::Storage>(release)) {
      return *on_host;
    }
    // A slice of a storage, which keeps the whole alive.
    return {c10::Storage::use_byte_size_t(), on_device.nbytes(),
            c10::DataPtr(on_device.mutable_data(), c10::kCPU)};
  }

  c10::DataPtr allocate(size_t bytes) override {
    const c10::Storage on_host(c10::Storage::use_byte_size_t(), static_cast<int64_t>(bytes),
                               c10::GetCPUAllocator(), /*resizable=*/true);
    return renamed(on_host, with_index(-1));
  }

  void copy_data(void* to, const void* from, size_t bytes) const override {
    std::memcpy(to, from, bytes);
  }

 private:
  static void release(void* on_host) { delete static_cast<c10::Storage*>(on_host); }
};

inline Memory memory;

class Generator final : public at::CPUGeneratorImpl {
 public:
  explicit Generator(c10::DeviceIndex index) { device_ = with_index(index); }
};

inline const at::Generator& default_generator(c10::DeviceIndex index) {
  static const at::Generator all[kDevices] = {at::make_generator<Generator>(0),
                                              at::make_generator<Generator>(1)};
  return all[with_index(index).index()];
}

class Hooks final : public at::PrivateUse1HooksInterface {
 public:
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex /*index*/) const override { return true; }
  c10::Allocator* getPinnedMemoryAllocator() const override { return c10::GetCPUAllocator(); }
  const at::Generator& getDefaultGenerator(c10::DeviceIndex index) const override {
    return default_generator(index);
  }
  at::Generator getNewGenerator(c10::DeviceIndex index) const override {
    return at::make_generator<Generator>(index);
  }
};

}  // namespace strict
