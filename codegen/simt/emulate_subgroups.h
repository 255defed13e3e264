// Gives subgroups to a device that has none, by passing each shuffle through shared memory:
//
//   u32 const a = xf_shuffle_xor(x, 1);        exchange[thread] = x;
//   u32 const b = xf_shuffle_xor(y, 1);   =>   exchange[256 + thread] = y;
//                                              xf_barrier();
//                                              u32 const a = exchange[thread ^ 1];
//                                              u32 const b = exchange[256 + (thread ^ 1)];
//
// That is lawful because all threads of a block shuffle together. Barriers are what it costs, so
// shuffles that do not depend on each other share one, and rounds take turns in the two halves of
// the array, so that none has to wait for the reads of the last.
#pragma once

#include "c/code.h"

namespace crossfuse::simt {

inline constexpr char kExchangeArray[] = "exchange";  // Of kExchangeBytes.

// Whether the threads of a block wait for each other anywhere in the code, if only to shuffle.
bool Synchronizes(const c::Block& code);

// `thread` is the name of the thread's number. False if the code has no shuffle and no ballot.
bool EmulateSubgroups(c::Statement& code, const c::Value& thread, int threads, int subgroup_width);

}  // namespace crossfuse::simt
