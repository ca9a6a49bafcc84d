#include "worker/daemon/launcher.h"

#include <fstream>
#include <map>

#include "common/base/gpus.h"
#include "tests/support/folder.h"
#include "tests/support/status_matchers.h"

namespace lockstep {
namespace {

absl::StatusOr<LauncherHints> HintsOf(const std::map<std::string, std::string>& variables) {
  return LauncherHints::Read([&](const char* name) {
    return variables.contains(name) ? variables.at(name).c_str() : nullptr;
  });
}

TEST(LauncherTest, FindsTheController) {
  EXPECT_EQ(HintsOf({})->controller, "127.0.0.1:7470");
  EXPECT_EQ(HintsOf({{"MASTER_ADDR", "head"}})->controller, "head:7470");
  EXPECT_EQ(HintsOf({{"MASTER_ADDR", "fd00::1"}, {"MASTER_PORT", "9"}})->controller, "[fd00::1]:9");
  EXPECT_EQ(HintsOf({{"MASTER_ADDR", "head"}, {"MASTER_PORT", "9"}, {"TORCHELASTIC_RUN_ID", "x"}})
                ->controller,
            "head:7470");
}

TEST(LauncherTest, FindsTheGpu) {
  const std::pair<std::string, std::string> four = {"CUDA_VISIBLE_DEVICES", "4,5,6,7"};
  EXPECT_EQ(HintsOf({four})->Device(), "auto");
  EXPECT_EQ(HintsOf({four, {"SLURM_LOCALID", "2"}})->Device(), "cuda:2");
  EXPECT_EQ(HintsOf({four, {"SLURM_LOCALID", "0"}, {"LOCAL_RANK", "3"}})->Device(), "cuda:3");
  EXPECT_EQ(HintsOf({{"CUDA_VISIBLE_DEVICES", "6"}, {"SLURM_LOCALID", "2"}})->Device(), "auto");
  EXPECT_THAT(HintsOf({{"LOCAL_RANK", "first"}}), FailsWith(testing::HasSubstr("LOCAL_RANK")));
}

TEST(LauncherTest, CountsGpus) {
  const std::filesystem::path devices = NewFolder();
  for (const char* name : {"nvidia0", "nvidia11", "nvidiactl", "nvidia-uvm"}) {
    std::ofstream(devices / name).put('\n');
  }
  EXPECT_EQ(CountGpus(nullptr, devices), 2);
  EXPECT_EQ(CountGpus("", devices), 0);
  EXPECT_EQ(CountGpus("0, GPU-8932f937,-1,2", devices), 2);
}

}  // namespace
}  // namespace lockstep
