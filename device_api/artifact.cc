#include "crossfuse/device_api/artifact.h"

#include <algorithm>
#include <bit>

#include "artifact_generated.h"
#include "crossfuse/device_api/status.h"
#include "wire.h"

namespace crossfuse::plugin {
namespace {

constexpr uint32_t kVersion = 1;

bool IsValid(const Parameter& parameter, const Kernel& kernel) {
  using enum Parameter::Kind;
  const size_t index = parameter.index;
  switch (parameter.kind) {
    case kBuffer: return index < kernel.buffers.size() && parameter.bytes == 8;
    case kScalar:
      return index < kernel.scalars.size() &&
             (parameter.bytes == 8 || parameter.bytes == ByteSize(kernel.scalars[index]));
    case kWorkspace:
    case kFaults:
    case kChecks:
    case kOffset:
    case kTicket: return parameter.bytes == 8;
    case kValue:
    case kMultiplier:
    case kShift: return parameter.bytes == 4 || parameter.bytes == 8;
  }
  return false;
}

}  // namespace

uint64_t Evaluate(const Parameter& parameter, absl::Span<const int64_t> symbols) {
  using enum Parameter::Kind;
  const int64_t value = Evaluate(parameter.value, symbols);
  if (parameter.kind != kMultiplier && parameter.kind != kShift) return value;
  const uint64_t divisor = std::max<int64_t>(value, 1);
  const int shift = static_cast<int>(std::bit_width(divisor - 1));
  if (parameter.kind == kShift) return shift;
  const unsigned __int128 excess = (uint64_t{1} << shift) - divisor;
  return static_cast<uint64_t>((excess << 8 * parameter.bytes) / divisor) + 1;
}

std::string WriteArtifact(const Artifact& artifact) {
  flatbuffers::FlatBufferBuilder out(artifact.binary.size() + 1024);
  const auto write_bytes = [&](const std::string& bytes) {
    return out.CreateVector(reinterpret_cast<const uint8_t*>(bytes.data()), bytes.size());
  };
  std::vector<Expr> exprs = {artifact.geometry.workspace_bytes};
  const auto add = [&](const Expr& e) {
    exprs.push_back(e);
    return static_cast<uint32_t>(exprs.size() - 1);
  };
  const auto binary = write_bytes(artifact.binary);
  std::vector<flatbuffers::Offset<wire::DeviceKernel>> kernels;
  for (const DeviceKernel& k : artifact.geometry.kernels) {
    const uint32_t blocks = add(k.blocks), dynamic = add(k.dynamic_shared_bytes);
    kernels.push_back(wire::CreateDeviceKernelDirect(out, k.name.c_str(), blocks, k.threads,
                                                     k.cluster, k.shared_bytes, dynamic));
  }
  std::vector<flatbuffers::Offset<wire::Parameter>> parameters;
  for (const Parameter& p : artifact.geometry.parameters) {
    parameters.push_back(
        wire::CreateParameter(out, static_cast<uint8_t>(p.kind), p.bytes, p.index, add(p.value)));
  }
  const auto kernel_list = out.CreateVector(kernels);
  const auto parameter_list = out.CreateVector(parameters);
  const auto expr_list = write_bytes(Serialize(exprs));
  return FinishBuffer(
      out, wire::CreateArtifact(out, kVersion, expr_list, kernel_list, parameter_list, 0, binary),
      wire::ArtifactIdentifier());
}

absl::StatusOr<Artifact> ReadArtifact(absl::string_view bytes, const Kernel& kernel) {
  std::vector<uint64_t> aligned;
  const auto* in = VerifyBuffer<wire::Artifact>(bytes, wire::ArtifactIdentifier(), aligned);
  if (in == nullptr) return Invalid("the bytes are no artifact");
  if (in->version() > kVersion) {
    return absl::UnimplementedError(absl::StrCat("the artifact has version ", in->version(),
                                                 ", and this reader knows ", kVersion));
  }
  const auto view = [](const flatbuffers::Vector<uint8_t>* v) {
    return absl::string_view(reinterpret_cast<const char*>(v->data()), v->size());
  };
  XF_ASSIGN_OR_RETURN(const std::vector<Expr> exprs, DeserializeExprs(view(in->exprs())));
  bool valid = true;
  const auto at = [&](uint32_t number) {
    valid &= number < exprs.size();
    Expr e = valid ? exprs[number] : 0;
    Walk(e, [&](const Expr& part) {
      valid &= part.kind() != Expr::Kind::kVar || std::ranges::count(kernel.symbols, part) != 0;
    });
    return e;
  };

  Artifact artifact = {{.workspace_bytes = at(in->workspace_bytes())},
                       std::string(view(in->binary()))};
  for (const wire::DeviceKernel* k : *in->kernels()) {
    valid &= k->threads() >= 1 && k->cluster() >= 1 && k->shared_bytes() >= 0;
    artifact.geometry.kernels.push_back({k->name()->str(), at(k->blocks()), k->threads(),
                                         k->cluster(), k->shared_bytes(),
                                         at(k->dynamic_shared_bytes())});
  }
  for (const wire::Parameter* p : *in->parameters()) {
    const Parameter parameter = {Parameter::Kind{p->kind()}, p->bytes(), p->index(),
                                 at(p->value())};
    valid &= IsValid(parameter, kernel);
    artifact.geometry.parameters.push_back(parameter);
  }
  if (!valid) return Invalid("the artifact's launch geometry does not fit the kernel");
  return artifact;
}

}  // namespace crossfuse::plugin
