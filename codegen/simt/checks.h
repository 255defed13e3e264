// What a thread does about a failed check. Where the dialect has xf_abort, it keeps the lowest
// check that failed in registers, and reports it when it has nothing else left to do:
//
//   u32 failed = ~0u; i64 bad_value = 0;
//   ... if (index >= size && 2 <= failed) { failed = 2; bad_value = index; } ...
//   if (failed != ~0u) xf_report(faults, checks, failed, bad_value, size);
//
// So a loop gains no store, call or branch, and its loads still overlap. In other dialects the
// thread sets a fault word at once.
#pragma once

#include <string>

#include "crossfuse/codegen/simt/dialect.h"
#include "crossfuse/device_api/kernel.h"
#include "simt/code.h"

namespace crossfuse::simt {

// The statement for a check, numbered by its tag, that fails where `condition` holds. `value` is
// the index, and is not used for a division.
std::string FailCheck(const Section& section, const Instr& check, const std::string& condition,
                      const std::string& value, const Dialect& dialect, Resources& resources);

// A device kernel's body, with what the statements of FailCheck need before and after it.
std::string WithReport(const std::string& body, const Resources& resources);

// The definition of xf_report.
std::string ReportFunction();

}  // namespace crossfuse::simt
