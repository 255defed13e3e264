#include "crossfuse/conformance/runner.h"

#include <poll.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <chrono>
#include <csignal>
#include <cstdio>
#include <cstring>
#include <new>
#include <optional>

#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "crossfuse/conformance/arguments.h"
#include "crossfuse/conformance/models.h"
#include "crossfuse/device_api/status.h"
#include "crossfuse/internal/planning.h"

namespace crossfuse::conformance {
namespace {

using Clock = std::chrono::steady_clock;

// One end of the connection between the runner and a worker. Both are the same program, so plain
// values cross as their bytes.
class Channel {
 public:
  explicit Channel(int fd) : fd_(fd) {}

  template <typename... Fields>
  bool Send(const Fields&... fields) {
    return (Write(fields) && ...);
  }
  template <typename... Fields>
  bool Receive(Fields&... fields) {
    return (Read(fields) && ...);
  }

 private:
  template <typename Byte, typename Move>
  static bool MoveAll(Byte* data, size_t size, Move move) {
    while (size > 0) {
      const ssize_t moved = move(data, size);
      if (moved < 0 && errno == EINTR) continue;
      if (moved <= 0) return false;
      data += moved;
      size -= moved;
    }
    return true;
  }
  bool WriteBytes(const void* data, size_t size) const {
    return MoveAll(static_cast<const char*>(data), size,
                   [&](const char* p, size_t n) { return send(fd_, p, n, MSG_NOSIGNAL); });
  }
  bool ReadBytes(void* data, size_t size) const {
    return MoveAll(static_cast<char*>(data), size,
                   [&](char* p, size_t n) { return recv(fd_, p, n, 0); });
  }

  template <typename T>
  bool Write(const T& value) {
    return WriteBytes(&value, sizeof(T));
  }
  template <typename T>
  bool Read(T& value) {
    return ReadBytes(&value, sizeof(T));
  }
  bool Write(const std::string& text) {
    return Write(text.size()) && WriteBytes(text.data(), text.size());
  }
  bool Read(std::string& text) {
    size_t size = 0;
    if (!Read(size)) return false;
    text.resize(size);
    return ReadBytes(text.data(), size);
  }

  int fd_;
};

enum class Request : uint8_t { kSummary, kJudge, kCode, kKernelCases };

// What the plugin makes of the launches of the case's first round.
absl::StatusOr<std::string> GeneratedCode(const Case& c, const Device& device) {
  XF_ASSIGN_OR_RETURN(const CaseArguments arguments, LayOutArguments(c, c.rounds[0]));
  XF_ASSIGN_OR_RETURN(
      const auto launches,
      PlanLaunches(c.graph, arguments.View(), {.numerics = {.deterministic = c.deterministic}},
                   &device.plugin(), device.target()));
  LaunchCompiler compiler(device.plugin(), device.target());
  std::string code;
  for (const PlannedLaunch& launch : launches) {
    XF_ASSIGN_OR_RETURN(const CompiledKernel kernel, compiler.Compile(launch));
    absl::StrAppend(&code, code.empty() ? "" : "\n", kernel.source);
  }
  return code;
}

// They cross as one text, in which each is its name, a line feed, its own text and a zero.
Verdict PackKernelCases(const Case& model, const Device& device) {
  const absl::StatusOr<std::vector<Case>> cases = KernelCases(model, device);
  if (!cases.ok()) {
    return {absl::IsInvalidArgument(cases.status()) ? Outcome::kInvalid : Outcome::kFail,
            std::string(cases.status().message())};
  }
  Verdict answer;
  for (const Case& c : *cases) answer.message += absl::StrCat(c.name, "\n", PrintCase(c)) + '\0';
  return answer;
}

absl::StatusOr<std::vector<Case>> UnpackKernelCases(absl::string_view text) {
  std::vector<Case> cases;
  for (absl::string_view each : absl::StrSplit(text, '\0', absl::SkipEmpty())) {
    const std::pair<absl::string_view, absl::string_view> parts =
        absl::StrSplit(each, absl::MaxSplits('\n', 1));
    XF_ASSIGN_OR_RETURN(std::vector<Case> parsed, ParseCases(parts.second, parts.first));
    cases.push_back(std::move(parsed.front()));
  }
  return cases;
}

Verdict Answer(Request request, const std::string& text, Device& device, bool general) {
  if (request == Request::kSummary) return {};
  const absl::StatusOr<std::vector<Case>> cases = ParseCases(text, "");
  if (!cases.ok()) return {Outcome::kInvalid, std::string(cases.status().message())};
  if (request == Request::kJudge) return Judge(cases->front(), device, general);
  if (request == Request::kKernelCases) return PackKernelCases(cases->front(), device);
  return {Outcome::kPass, GeneratedCode(cases->front(), device).value_or("")};
}

constexpr int kExitForLackOfMemory = 99;

// What it means that a worker ended with this status, as waitpid gives it.
Verdict VerdictOnEnd(int status) {
  if (WIFEXITED(status) && WEXITSTATUS(status) == kExitForLackOfMemory) {
    return {Outcome::kOutOfMemory, "the host is out of memory"};
  }
  if (WIFEXITED(status)) {
    return {Outcome::kCrash, absl::StrCat("the process exited with status ", WEXITSTATUS(status))};
  }
  // No fault of its own raises this signal.
  if (WTERMSIG(status) == SIGKILL) {
    return {Outcome::kOutOfMemory, "the process was killed, as happens when memory runs out"};
  }
  return {Outcome::kCrash,
          absl::StrCat("the process was ended by a signal: ", strsignal(WTERMSIG(status)))};
}

// A worker's whole life. No exception may carry it into the frames that it shares with its parent.
void Serve(Channel channel, const RunnerOptions& options) noexcept {
  std::set_new_handler([] { _exit(kExitForLackOfMemory); });
  const absl::StatusOr<Device*> device = OpenDevice(options);
  Request request = Request::kSummary;
  for (std::string text; channel.Receive(request, text);) {
    const Verdict v = device.ok() ? Answer(request, text, **device, options.general)
                                  : Verdict{Outcome::kFail, std::string(device.status().message())};
    const DeviceSummary d =
        device.ok() && request == Request::kSummary ? Summarize(**device) : DeviceSummary();
    std::fflush(nullptr);
    channel.Send(v.outcome, v.message, v.launches, v.coverage, d.id, d.name, d.target,
                 d.plugin_path, d.fingerprint, d.simulated);
  }
}

}  // namespace

class Runner::Worker {
 public:
  Worker() = default;
  Worker(const Worker&) = delete;
  ~Worker() { Stop(); }

  bool busy() const { return task_.has_value(); }
  int64_t task() const { return *task_; }
  int fd() const { return fd_; }
  double seconds() const { return std::chrono::duration<double>(Clock::now() - start_).count(); }

  bool late() const { return seconds() >= limit_; }

  void Begin(int64_t task, Request request, const Case& c, const RunnerOptions& options) {
    // The reference alone takes a minute or more on the largest cases, and a driver is slow to
    // open.
    limit_ = options.timeout_seconds * (c.tier == Tier::kFull ? 10 : 1);
    if (request == Request::kSummary) limit_ = std::max(limit_, 60.0);
    task_ = task;
    start_ = Clock::now();
    if (pid_ <= 0) Spawn(options);
    Channel(fd_).Send(request, PrintCase(c));  // If the worker has died, End finds out how.
  }

  // Waits for the verdict, unless the worker has run out of time.
  Verdict End(DeviceSummary& d) {
    task_.reset();
    if (pid_ <= 0) return {Outcome::kOutOfMemory, "cannot start a process"};
    Verdict v;
    pollfd ready{fd_, POLLIN};
    while (poll(&ready, 1, Milliseconds()) <= 0 && !late()) {
    }
    if (ready.revents == 0) {
      v = {Outcome::kTimeout, absl::StrCat("no result after ", limit_, " s")};
    } else if (!Channel(fd_).Receive(v.outcome, v.message, v.launches, v.coverage, d.id, d.name,
                                     d.target, d.plugin_path, d.fingerprint, d.simulated)) {
      v = VerdictOnEnd(Stop());
    }
    // A failure may have damaged the device's state, and the next case must not inherit that.
    if (v.outcome != Outcome::kPass && v.outcome != Outcome::kInvalid) Stop();
    v.seconds = seconds();
    return v;
  }

  int Milliseconds() const {
    return static_cast<int>(std::clamp((limit_ - seconds()) * 1000 + 1, 0.0, 1e6));
  }

 private:
  void Spawn(const RunnerOptions& options) {
    int ends[2];
    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends) != 0) return;
    std::fflush(nullptr);
    pid_ = fork();
    if (pid_ == 0) {
      prctl(PR_SET_PDEATHSIG, SIGKILL);
      close(ends[0]);
      Serve(Channel(ends[1]), options);
      _exit(0);
    }
    close(ends[1]);
    fd_ = ends[0];
    if (pid_ < 0) Stop();
  }

  // Returns how the process ended, as waitpid gives it.
  int Stop() {
    int status = 0;
    if (pid_ > 0) {
      kill(pid_, SIGKILL);
      while (waitpid(pid_, &status, 0) < 0 && errno == EINTR) {
      }
    }
    if (fd_ >= 0) close(fd_);
    pid_ = fd_ = -1;
    return status;
  }

  pid_t pid_ = -1;
  int fd_ = -1;
  std::optional<int64_t> task_;
  Clock::time_point start_;
  double limit_ = 0;  // In seconds.
};

absl::StatusOr<Device*> OpenDevice(const RunnerOptions& options) {
  if (options.plugin.empty()) return FindDevice(options.device.empty() ? "cpu" : options.device);
  XF_ASSIGN_OR_RETURN(Plugin* const plugin, LoadPlugin(options.plugin));
  XF_ASSIGN_OR_RETURN(const std::vector<Device*> devices, plugin->Devices());
  for (Device* device : devices) {
    if (options.device.empty() || options.device == device->id() ||
        options.device == plugin->name()) {
      return device;
    }
  }
  return absl::NotFoundError(absl::StrCat(options.plugin, " has no device ", options.device));
}

DeviceSummary Summarize(const Device& device) {
  return {.id = device.id(),
          .name = device.name(),
          .target = device.target(),
          .plugin_path = device.plugin().path(),
          .fingerprint = device.plugin().Fingerprint().value_or(""),
          .simulated = device.simulated()};
}

Runner::Runner(RunnerOptions options)
    : options_(std::move(options)), workers_(std::max(options_.jobs, 1)) {}

Runner::~Runner() = default;

absl::StatusOr<std::unique_ptr<Runner>> Runner::Create(const RunnerOptions& options) {
  std::unique_ptr<Runner> runner(new Runner(options));
  Worker& worker = runner->workers_[0];
  worker.Begin(0, Request::kSummary, Case(), options);
  const Verdict verdict = worker.End(runner->device_);
  if (verdict.outcome == Outcome::kPass) return runner;
  return absl::UnavailableError(absl::StrCat("cannot open the device: ", verdict.message));
}

void Runner::Run(int64_t count, absl::FunctionRef<Case(int64_t)> make,
                 absl::FunctionRef<bool(int64_t, const Verdict&)> done) {
  for (int64_t next = 0;;) {
    std::vector<Worker*> busy;
    std::vector<pollfd> ready;
    int wait = 1000;
    for (Worker& worker : workers_) {
      if (!worker.busy() && next < count) {
        worker.Begin(next, Request::kJudge, make(next), options_);
        ++next;
      }
      if (!worker.busy()) continue;
      busy.push_back(&worker);
      ready.push_back({worker.fd(), POLLIN});
      wait = std::min(wait, worker.Milliseconds());
    }
    if (busy.empty()) return;
    poll(ready.data(), ready.size(), wait);
    for (size_t i = 0; i < busy.size(); ++i) {
      Worker& worker = *busy[i];
      if (ready[i].revents == 0 && worker.fd() >= 0 && !worker.late()) continue;
      const int64_t task = worker.task();
      DeviceSummary unused;
      if (!done(task, worker.End(unused))) count = 0;
    }
  }
}

Verdict Runner::Run(const Case& c) {
  DeviceSummary unused;
  workers_[0].Begin(0, Request::kJudge, c, options_);
  return workers_[0].End(unused);
}

ModelVerdict Runner::RunModel(const Case& model) {
  const auto start = Clock::now();
  DeviceSummary unused;
  workers_[0].Begin(0, Request::kKernelCases, model, options_);
  const Verdict answer = workers_[0].End(unused);
  if (answer.outcome != Outcome::kPass) return {answer};
  const absl::StatusOr<std::vector<Case>> kernels = UnpackKernelCases(answer.message);
  if (!kernels.ok()) return {{Outcome::kInvalid, std::string(kernels.status().message())}};

  ModelVerdict result;
  Coverage coverage;
  int64_t first = std::ssize(*kernels);
  Run(
      first, [&](int64_t i) { return (*kernels)[i]; },
      [&](int64_t i, const Verdict& verdict) {
        coverage += verdict.coverage;
        if (IsFailure(verdict.outcome) && i < first) {
          first = i;
          result.verdict = verdict;
        }
        return !IsFailure(verdict.outcome);
      });
  Verdict& verdict = result.verdict;
  if (IsFailure(verdict.outcome)) {
    result.culprit = (*kernels)[first];
    verdict.message = absl::StrCat("kernel ", result.culprit->name, ": ", verdict.message);
  } else if (verdict = Run(model); IsFailure(verdict.outcome)) {
    result.culprit = model;
    verdict.message = absl::StrCat("each kernel passes alone, but in the whole: ", verdict.message);
  }
  if (result.culprit) {
    result.culprit->about = absl::StrReplaceAll(
        absl::StrCat("From ", model.name, " on ", device_.id, ", ", verdict.message),
        {{"\n", " "}});
  }
  verdict.coverage += coverage;
  verdict.seconds = std::chrono::duration<double>(Clock::now() - start).count();
  return result;
}

std::string Runner::Code(const Case& c) {
  DeviceSummary unused;
  workers_[0].Begin(0, Request::kCode, c, options_);
  const Verdict answer = workers_[0].End(unused);
  return answer.outcome == Outcome::kPass ? answer.message : "";
}

}  // namespace crossfuse::conformance
