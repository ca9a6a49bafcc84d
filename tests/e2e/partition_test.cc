// Workers in network namespaces of their own, whose links are cut. The test first moves itself into
// a new namespace, so it never touches the machine's network.
#include <sched.h>
#include <unistd.h>

#include <cerrno>
#include <deque>
#include <fstream>
#include <system_error>

#include "absl/strings/str_cat.h"
#include "absl/strings/substitute.h"
#include "tests/support/cluster.h"
#include "tests/support/status_matchers.h"

namespace lockstep {
namespace {

using ::testing::AllOf;
using ::testing::HasSubstr;

constexpr const char* kSwitch = "10.77.0.254";

std::vector<std::string> Shell(const std::string& script) {
  return {"/bin/sh", "-ec", "PATH=$PATH:/usr/sbin:/sbin; " + script, "sh"};
}

// Gives what is missing, if anything. Only threads that start afterwards follow.
std::string EnterOwnNetwork() {
  if (unshare(CLONE_NEWNET) != 0) {
    const std::string user = absl::StrCat("0 ", getuid(), " 1");
    const std::string group = absl::StrCat("0 ", getgid(), " 1");
    if (unshare(CLONE_NEWUSER | CLONE_NEWNET) != 0) {
      return "no right to make a network namespace: " + std::generic_category().message(errno);
    }
    std::ofstream("/proc/self/setgroups") << "deny";
    std::ofstream("/proc/self/uid_map") << user;
    std::ofstream("/proc/self/gid_map") << group;
  }
  const Outcome made = RunProgram(Shell(absl::Substitute(
      "unshare --net nsenter --version; ip link set lo up; ip link add switch type bridge;"
      "ip address add $0/24 dev switch; ip link set switch up;"
      "ip link add trial type veth; ip link delete trial",
      kSwitch)));
  return made.status == 0 ? "" : "cannot make a bridge and links with ip and nsenter: " + made.err;
}

class Partition : public testing::Test {
 protected:
  void SetUp() override {
    static const std::string kMissing = EnterOwnNetwork();
    if (!kMissing.empty()) GTEST_SKIP() << "NOT RUN: " << kMissing;
    cluster_.emplace(kSwitch);
    WriteText(tiny_.trouble + "/pace", "");
  }

  // The next test uses the addresses again, and the kernel is in no hurry to remove the links.
  void TearDown() override {
    for (const Process& host : hosts_) Run(absl::StrCat("ip link delete port", host.pid()));
  }

  static void Run(const std::string& script) {
    const Outcome outcome = RunProgram(Shell(script));
    if (outcome.status != 0) throw std::runtime_error(script + ": " + outcome.err);
  }

  static std::string AddressOf(int host) { return absl::StrCat("10.77.0.", host + 1); }
  static int HostOf(const v1::Job& job, int rank) { return job.ranks(rank).worker().back() - '0'; }

  // A command's prefix.
  std::string On(int host) const { return absl::StrCat("nsenter -n -t ", hosts_[host].pid(), " "); }

  void AddHost(const std::vector<std::string>& flags = {}) {
    const int host = static_cast<int>(hosts_.size());
    hosts_.emplace_back(Shell("exec unshare --net sh -c 'echo ready; exec sleep 3600'"))
        .AwaitOutput("ready");
    Run(absl::Substitute(
        "ip link add port$0 type veth peer name eth0 netns $0; ip link set port$0 master switch up;"
        "$1 ip link set lo up; $1 ip address add $2/24 dev eth0; $1 ip link set eth0 up;"
        "ip neighbour flush dev switch",
        hosts_[host].pid(), On(host), AddressOf(host)));
    std::vector<std::string> command = Shell("exec " + On(host) + "\"$@\"");
    command.emplace_back(kTroubledWorkerProgram);
    command.insert(command.end(), flags.begin(), flags.end());
    cluster_->AddWorker(command);
  }

  // The host's own link stays up, so its packets just vanish.
  void Plug(int host, bool in) const {
    Run(absl::StrCat("ip link set port", hosts_[host].pid(), in ? " master switch" : " nomaster"));
  }

  // Isolated ports reach the controller, but not each other.
  void Isolate(bool on) const {
    for (const Process& host : hosts_) {
      Run(absl::StrCat("bridge link set dev port", host.pid(), " isolated ", on ? "on" : "off"));
    }
  }

  v1::Job Start(int hosts) {
    cluster_->StartController({"--insecure", "--worker-timeout", "4s"});
    for (int i = 0; i < hosts; ++i) AddHost();
    cluster_->AwaitIdleWorkers(hosts);
    return cluster_->AwaitStep(cluster_->Submit(tiny_), 12);
  }

  TinyJob tiny_ = {.steps = kEndless,
                   .parallelism = "dp: 2",
                   .checkpoint = "every_steps: 10, directory: " + NewFolder(),
                   .trouble = NewFolder()};
  std::deque<Process> hosts_;
  std::optional<Cluster> cluster_;
};

TEST_F(Partition, CutOffWorkerIsReplacedAndLaterReturns) {
  const v1::Job first = Start(3);
  Plug(HostOf(first, 0), /*in=*/false);
  const v1::Job moved = cluster_->AwaitRecovery(first.id(), first.attempt());
  EXPECT_THAT(EventsOf(moved, v1::JobEvent::KIND_RESTARTED).at(0),
              AllOf(HasSubstr("rank 0"), HasSubstr("silent for 4s")));

  // Now there is no spare, and the job needs the first one back.
  Plug(HostOf(first, 0), /*in=*/true);
  Plug(HostOf(moved, 1), /*in=*/false);
  const v1::Job back = cluster_->AwaitRecovery(first.id(), moved.attempt());
  EXPECT_THAT((std::vector{HostOf(back, 0), HostOf(back, 1)}), testing::Contains(HostOf(first, 0)));
  ExpectUndisturbedResult(cluster_->Finish(first.id()), tiny_);
}

TEST_F(Partition, WorkersThatLoseOnlyEachOtherGoOnOnceTheLinkIsBack) {
  tiny_.recovery = "step_timeout_seconds: 4";
  const v1::Job first = Start(2);
  Isolate(true);
  const v1::Job apart = cluster_->AwaitJob(
      first.id(), [&](const v1::Job& job) { return job.restarts() >= first.restarts() + 2; });
  EXPECT_THAT(
      EventsOf(apart, v1::JobEvent::KIND_RESTARTED),
      testing::IsSupersetOf({HasSubstr("was stuck for 4s"), HasSubstr("cannot reach rank 0")}));
  Isolate(false);
  cluster_->AwaitRecovery(first.id(), first.attempt());
  ExpectUndisturbedResult(cluster_->Finish(first.id()), tiny_);
}

TEST_F(Partition, AddressThatPeersCannotReachFailsTheJobWithTheAddressAndTheFlag) {
  cluster_->StartController({"--insecure"});
  AddHost();
  AddHost({"--advertise-address", "127.0.0.9"});
  cluster_->AwaitIdleWorkers(2);
  const v1::Job job = cluster_->AwaitEnd(cluster_->Submit(tiny_));
  EXPECT_EQ(job.state(), v1::Job::FAILED);
  EXPECT_THAT(job.error(), AllOf(HasSubstr("127.0.0.9"), HasSubstr("--advertise-address")));
  EXPECT_EQ(job.attempt(), 1);
  cluster_->AwaitIdleWorkers(2);
}

}  // namespace
}  // namespace lockstep
