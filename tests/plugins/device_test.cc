// What the conformance suite does not reach: a plugin's own streams and events, and its second
// device.
#include "crossfuse/device.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <cstdlib>

#include "absl/strings/str_cat.h"

namespace crossfuse {
namespace {

using ::testing::HasSubstr;

constexpr xf_sink kErrors = {nullptr, [](void*, const void* text, size_t size) {
                               ADD_FAILURE() << std::string(static_cast<const char*>(text), size);
                             }};

Device& Get(int index) {
  return *FindDevice(absl::StrCat(std::getenv("CROSSFUSE_SIMULATE"), ":", index)).value();
}

const xf_streams_extension& Streams() {
  return *static_cast<const xf_streams_extension*>(
      Get(1).plugin().table().extension(XF_EXTENSION_STREAMS, 1));
}

// Sends a number to the device and back.
struct RoundTrip {
  absl::Status Start(xf_stream stream) {
    absl::Status status = Get(1).Copy(XF_COPY_TO_DEVICE, {memory.get()}, {&sent}, 4, stream);
    status.Update(Get(1).Copy(XF_COPY_TO_HOST, {&received}, {memory.get()}, 4, stream));
    return status;
  }
  std::shared_ptr<void> memory = Get(1).Allocate(4).value();
  int32_t sent = 7, received = 0;
};

TEST(Streams, KeepOrderAndAreIndependent) {
  xf_stream stream = nullptr;
  ASSERT_EQ(Streams().stream_create(Get(1).handle(), &stream, &kErrors), XF_OK);
  EXPECT_FALSE(Get(1).IsCapturing(stream).value());
  RoundTrip trip;
  ASSERT_EQ(trip.Start(stream), absl::OkStatus());
  ASSERT_EQ(Get(1).Synchronize(), absl::OkStatus());
  EXPECT_EQ(trip.received, 0);  // A simulator runs only what is waited for.
  ASSERT_EQ(Get(1).Synchronize(stream), absl::OkStatus());
  EXPECT_EQ(trip.received, 7);
  Streams().stream_destroy(Get(1).handle(), stream);
}

TEST(Events, TimeTheWorkBetweenThem) {
  for (int repeat = 0; repeat < 2; ++repeat) {
    RoundTrip trip;
    const absl::StatusOr<double> seconds = Get(1).Time([&] {
      absl::Status status;
      for (int i = 0; i < 100; ++i) status.Update(trip.Start(nullptr));  // Many ticks of the clock.
      return status;
    });
    ASSERT_EQ(seconds.status(), absl::OkStatus());
    EXPECT_GT(*seconds, 0);
    EXPECT_EQ(trip.received, 7);
  }
}

TEST(Events, CanBeRecordedAgainAndDestroyedBeforeTheyAreReached) {
  xf_event event = nullptr;
  ASSERT_EQ(Streams().event_create(Get(1).handle(), &event, &kErrors), XF_OK);
  EXPECT_EQ(Streams().event_record(Get(1).handle(), event, nullptr, &kErrors), XF_OK);
  EXPECT_EQ(Streams().event_record(Get(1).handle(), event, nullptr, &kErrors), XF_OK);
  Streams().event_destroy(Get(1).handle(), event);
  EXPECT_EQ(Get(1).Synchronize(), absl::OkStatus());
}

TEST(Devices, CloseWithoutLeavingAnythingInUse) {
  std::unique_ptr<Device> device = Device::Open(Get(1).plugin(), 1).value();
  ASSERT_EQ(device->Time([] { return absl::OkStatus(); }).status(), absl::OkStatus());
  device->Allocate(100).value();
  testing::internal::CaptureStderr();
  device.reset();
  EXPECT_EQ(testing::internal::GetCapturedStderr(), "");
}

TEST(Copies, ThatOverrunNameTheirAction) {
  char bytes[8] = {};
  EXPECT_THAT(Get(0).Copy(XF_COPY_TO_DEVICE, {Get(0).Allocate(4)->get()}, {bytes}, 8).ToString(),
              HasSubstr("copying failed"));
}

TEST(ForeignMemory, IsReachedOnlyIfTheDriverSaysSo) {
  if (Get(0).plugin().name() != "level_zero") GTEST_SKIP() << "HIP has no contexts";
  const std::shared_ptr<void> memory = Get(0).Allocate(4).value();
  const auto reaches = [](int device, const void* address) {
    const std::string key = absl::StrCat("reaches:", reinterpret_cast<uintptr_t>(address));
    return Get(device).Query(key.c_str()).value();
  };
  EXPECT_EQ(reaches(0, memory.get()), "1");
  EXPECT_EQ(reaches(1, memory.get()), "0");
  EXPECT_EQ(reaches(0, &memory), "0");
}

}  // namespace
}  // namespace crossfuse
