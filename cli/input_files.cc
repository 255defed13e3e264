#include "input_files.h"

#include <filesystem>
#include <map>
#include <optional>
#include <utility>

#include "absl/strings/str_join.h"
#include "crossfuse/conformance/arguments.h"
#include "crossfuse/device_api/status.h"
#include "files.h"
#include "tensor_files.h"

namespace crossfuse::cli {
namespace {

using conformance::Case;

bool Exists(const std::string& path) {
  std::error_code error;
  return std::filesystem::exists(path, error);
}

class InputLoader {
 public:
  InputLoader(Case& c, bool elements) : c_(c), elements_(elements) {
    for (const auto* arguments : {&c.graph.inputs(), &c.graph.scalars()}) {
      for (const Value x : *arguments) {
        if (const std::string& name = c.graph.node(x).name; !name.empty())
          by_name_.emplace(name, x);
      }
    }
  }

  absl::Status Load(const std::string& argument) {
    XF_ASSIGN_OR_RETURN(const Source source, Interpret(argument));
    const std::string& path = source.path;
    XF_ASSIGN_OR_RETURN(const FileContents file, ReadFile(path, kMaxTensorFileMebibytes));
    absl::StatusOr<NamedTensors> tensors = DecodeTensors(file.bytes, elements_);
    XF_RETURN_IF_ERROR(WithContext(tensors.status(), path));
    if (tensors->empty()) return Invalid(path, " holds no tensor");
    if (source.name && tensors->size() != 1) {
      return Invalid(path, " holds ", tensors->size(), " tensors, so it takes no name");
    }
    c_.rounds.resize(1);
    for (auto& [name, tensor] : *tensors) {
      name = source.name.value_or(name);
      if (name.empty()) name = std::filesystem::path(path).stem().string();
      // One tensor of an earlier file of many may be replaced on purpose.
      const auto [earlier, fresh] = origins_.try_emplace(name);
      if (!fresh && !(source.name && earlier->second.among_others)) {
        return Invalid("'", name, "' is given twice, by ", earlier->second.path, " and ", path);
      }
      earlier->second = {path, tensors->size() > 1};
      XF_RETURN_IF_ERROR(WithContext(Set(name, std::exchange(tensor, {})), path));
    }
    return absl::OkStatus();
  }

  std::vector<std::string> LeftOut() const {
    std::vector<std::string> names;
    for (int id = 0; id < c_.graph.size(); ++id) {
      const Node& node = c_.graph.node(id);
      if (node.kind != NodeKind::kInput && node.kind != NodeKind::kScalar) continue;
      const auto spec = c_.inputs.find(node.name);
      const bool directed =
          spec != c_.inputs.end() && !(spec->second.fill.empty() && spec->second.data.empty());
      if (directed || origins_.contains(node.name)) continue;
      names.push_back(node.name.empty() ? absl::StrCat(Name(node.kind), " ", node.ref)
                                        : absl::StrCat("'", node.name, "'"));
    }
    return names;
  }

 private:
  struct Source {
    std::optional<std::string> name;
    std::string path;
  };
  struct Origin {
    std::string path;
    bool among_others = false;
  };

  // Names and paths may both hold '=', so the graph and the file system decide what is meant.
  absl::StatusOr<Source> Interpret(const std::string& argument) const {
    std::vector<Source> readings;
    Source likeliest{.path = argument};  // For the error, if no file exists.
    if (Exists(argument)) readings.push_back(likeliest);
    for (size_t at = argument.find('='); at != argument.npos; at = argument.find('=', at + 1)) {
      const Source split{argument.substr(0, at), argument.substr(at + 1)};
      const bool known = by_name_.contains(*split.name), exists = Exists(split.path);
      if (known && exists) readings.push_back(split);
      if (known || (exists && !likeliest.name)) likeliest = split;
    }
    if (readings.size() < 2) return readings.empty() ? likeliest : readings[0];
    return Invalid("--input ", argument, " may mean the file ", readings[0].path, " or the file ",
                   readings[1].path, "; start the path with ./");
  }

  absl::Status Set(const std::string& name, const Tensor& tensor) {
    const auto [first, last] = by_name_.equal_range(name);
    if (first == last) return Invalid("the graph has no input called '", name, "'");
    for (auto it = first; it != last; ++it) XF_RETURN_IF_ERROR(Match(it->second, tensor));
    conformance::InputSpec& spec = c_.inputs[name] = {};
    spec.strides.assign(tensor.strides.begin(), tensor.strides.end());
    if (elements_) {
      XF_ASSIGN_OR_RETURN(spec.data, conformance::DataOf(tensor));
    }
    return c_.graph.status();
  }

  // Checks the tensor's type, and gives the symbols in the input's shape their values.
  absl::Status Match(Value input, const Tensor& tensor) {
    Graph& graph = c_.graph;
    const Node& node = graph.node(input);
    const auto mismatch = [&] {
      return Invalid("'", node.name, "' is ", graph.Describe(input), ", but this holds ",
                     Name(tensor.dtype), "[", absl::StrJoin(tensor.sizes, ", "), "]");
    };
    if (node.dtype != tensor.dtype || node.rank() != tensor.rank()) return mismatch();
    for (int d = 0; d < node.rank(); ++d) {
      const Expr& size = node.shape[d];
      if (size.is_constant() && size != tensor.sizes[d]) return mismatch();
      if (size.kind() == Expr::Kind::kVar) {
        c_.rounds[0][graph.symbols()[size.var().index].name] = tensor.sizes[d];
      }
      // Another file, or --let, may yet give these symbols other values.
      const std::string message =
          absl::StrCat("dim ", d, " of '", node.name, "', ", graph.Describe(size), ", must be ",
                       tensor.sizes[d], " as in its file");
      graph.Require(size - tensor.sizes[d], message);
      graph.Require(tensor.sizes[d] - size, message);
    }
    return absl::OkStatus();
  }

  Case& c_;
  const bool elements_;
  std::multimap<std::string, Value> by_name_;
  std::map<std::string, Origin> origins_;
};

}  // namespace

absl::StatusOr<std::vector<std::string>> LoadInputs(const std::vector<std::string>& arguments,
                                                    bool elements, Case& c) {
  InputLoader loader(c, elements);
  for (const std::string& argument : arguments) XF_RETURN_IF_ERROR(loader.Load(argument));
  return loader.LeftOut();
}

}  // namespace crossfuse::cli
