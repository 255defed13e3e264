#include "context.h"

namespace crossfuse::cuda {

PrimaryContext::~PrimaryContext() {
  if (retained()) driver_.release_context(device_);
}

CUresult PrimaryContext::Get(CUcontext* context) {
  *context = context_.load(std::memory_order_acquire);
  if (*context != nullptr) return CUDA_SUCCESS;
  const std::lock_guard lock(mutex_);
  *context = context_;
  if (*context != nullptr) return CUDA_SUCCESS;
  const CUresult result = driver_.retain_context(context, device_);
  if (result == CUDA_SUCCESS) context_.store(*context, std::memory_order_release);
  return result;
}

ScopedContext::ScopedContext(PrimaryContext& context) : driver_(context.driver()) {
  CUcontext wanted = nullptr, current = nullptr;
  result_ = context.Get(&wanted);
  if (result_ == CUDA_SUCCESS) result_ = driver_.current_context(&current);
  if (result_ != CUDA_SUCCESS || current == wanted) return;
  result_ = driver_.push_context(wanted);
  pushed_ = result_ == CUDA_SUCCESS;
}

ScopedContext::~ScopedContext() {
  CUcontext popped = nullptr;
  if (pushed_) driver_.pop_context(&popped);
}

}  // namespace crossfuse::cuda
