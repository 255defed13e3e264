#include "files.h"

#include <cerrno>
#include <cstdio>
#include <cstring>
#include <filesystem>
#include <memory>

#include "absl/strings/str_join.h"
#include "crossfuse/conformance/arguments.h"
#include "crossfuse/device_api/status.h"
#include "tensor_files.h"

namespace crossfuse::cli {
namespace {

using conformance::Case;

constexpr size_t kMaxTensorFileMebibytes = 4096;

struct Close {
  void operator()(std::FILE* file) const { std::fclose(file); }
};
using File = std::unique_ptr<std::FILE, Close>;

absl::Status Cannot(absl::string_view verb, const std::string& path) {
  return Invalid("cannot ", verb, " ", path, ": ", std::strerror(errno));
}

// Gives an input or scalar the tensor's elements and layout, and the symbols in its shape their
// values.
absl::Status SetInput(const std::string& name, const Tensor& tensor, Case& c) {
  int id = 0;
  while (id < c.graph.size() && (name.empty() || c.graph.node(id).name != name ||
                                 c.graph.node(id).kind == NodeKind::kCall))
    ++id;
  if (id == c.graph.size()) return Invalid("the graph has no input called '", name, "'");
  const Node& node = c.graph.node(id);
  const absl::Status mismatch =
      Invalid("'", name, "' is ", c.graph.Describe(Value{id}), ", but this holds ",
              Name(tensor.dtype), "[", absl::StrJoin(tensor.sizes, ", "), "]");
  if (node.dtype != tensor.dtype || node.rank() != tensor.rank()) return mismatch;
  for (int d = 0; d < node.rank(); ++d) {
    const Expr& size = node.shape[d];
    if (size.is_constant() && size != tensor.sizes[d]) return mismatch;
    if (size.kind() == Expr::Kind::kVar) {
      c.rounds[0][c.graph.symbols()[size.var().index].name] = tensor.sizes[d];
    }
    // Another file, or --let, may yet give these symbols other values.
    const std::string message =
        absl::StrCat("dim ", d, " of '", name, "', ", c.graph.Describe(size), ", must be ",
                     tensor.sizes[d], " as in its file");
    c.graph.Require(size - tensor.sizes[d], message);
    c.graph.Require(tensor.sizes[d] - size, message);
  }
  conformance::InputSpec& spec = c.inputs[name] = {};
  spec.strides.assign(tensor.strides.begin(), tensor.strides.end());
  XF_ASSIGN_OR_RETURN(spec.data, conformance::DataOf(tensor));
  return c.graph.status();
}

absl::Status LoadInputs(const std::string& argument, Case& c) {
  const size_t equals = argument.find('=');
  const bool named = equals < argument.find('/');
  const std::string path = named ? argument.substr(equals + 1) : argument;
  XF_ASSIGN_OR_RETURN(const std::string bytes, ReadFile(path, kMaxTensorFileMebibytes));
  absl::StatusOr<NamedTensors> tensors = DecodeTensors(bytes);
  XF_RETURN_IF_ERROR(WithContext(tensors.status(), path));
  if (named && tensors->size() != 1) {
    return Invalid(path, " holds ", tensors->size(), " tensors, so it takes no name");
  }
  c.rounds.resize(1);
  for (auto& [name, tensor] : *tensors) {
    if (named) name = argument.substr(0, equals);
    if (name.empty()) name = std::filesystem::path(path).stem().string();
    XF_RETURN_IF_ERROR(WithContext(SetInput(name, tensor, c), path));
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<std::string> ReadFile(const std::string& path, size_t max_mebibytes) {
  const File file(std::fopen(path.c_str(), "rb"));
  if (!file) return Cannot("read", path);
  std::string contents;
  char block[1 << 16];
  while (const size_t count = std::fread(block, 1, sizeof(block), file.get())) {
    contents.append(block, count);
    if (contents.size() > max_mebibytes << 20) {
      return Invalid(path, " is larger than ", max_mebibytes, " MiB");
    }
  }
  if (std::ferror(file.get()) != 0) return Cannot("read", path);
  return contents;
}

absl::Status CreateFolder(const std::string& path) {
  std::error_code error;
  if (!path.empty()) std::filesystem::create_directories(path, error);
  return error ? Invalid("cannot create ", path, ": ", error.message()) : absl::OkStatus();
}

absl::Status WriteFile(const std::string& path, absl::string_view contents) {
  if (path.empty()) return absl::OkStatus();
  const File file(std::fopen(path.c_str(), "wb"));
  if (!file || std::fwrite(contents.data(), 1, contents.size(), file.get()) != contents.size() ||
      std::fflush(file.get()) != 0) {
    return Cannot("write", path);
  }
  return absl::OkStatus();
}

absl::StatusOr<std::vector<Case>> LoadCases(const std::string& path) {
  XF_ASSIGN_OR_RETURN(const std::string text, ReadFile(path));
  auto cases = conformance::ParseCases(text, std::filesystem::path(path).stem().string());
  if (!cases.ok()) return Invalid(path, ":", cases.status().message());
  return cases;
}

absl::Status SetSymbols(const std::vector<std::string>& assignments, Case& c) {
  for (conformance::Round& round : c.rounds) {
    for (const std::string& assignment : assignments) {
      XF_RETURN_IF_ERROR(conformance::ParseSymbolValue(c.graph, assignment, round));
    }
  }
  return absl::OkStatus();
}

absl::StatusOr<Case> LoadCase(const CaseOptions& options) {
  XF_ASSIGN_OR_RETURN(std::vector<Case> cases, LoadCases(options.file));
  if (cases.size() != 1) {
    return Invalid(options.file, " holds ", cases.size(),
                   " cases; 'crossfuse conformance FILE' runs them all");
  }
  Case& c = cases[0];
  c.seed = options.seed.value_or(c.seed);
  for (const std::string& argument : options.inputs) XF_RETURN_IF_ERROR(LoadInputs(argument, c));
  XF_RETURN_IF_ERROR(SetSymbols(options.symbols, c));
  return std::move(c);
}

}  // namespace crossfuse::cli
