/* Runs a model on a vector that is already in a GPU's memory, and prints the result from there. */
#include <crossfuse/xf_model.h>
#include <stdio.h>
#include <stdlib.h>

/* From CUDA's driver. */
int cuDevicePrimaryCtxRetain(void** context, int device);
int cuCtxPushCurrent_v2(void* context);
int cuMemAlloc_v2(void** address, size_t bytes);
int cuMemcpyHtoDAsync_v2(void* to, const void* from, size_t bytes, void* stream);
int cuMemcpyDtoHAsync_v2(void* to, const void* from, size_t bytes, void* stream);
int cuStreamSynchronize(void* stream);

static void require(int holds, const char* otherwise) {
  if (holds) return;
  fprintf(stderr, "%s\n", otherwise);
  exit(1);
}

static void check(xf_model_error* error) { require(!error, xf_model_error_message(error)); }
static void check_driver(int code) { require(code == 0, "the driver failed"); }

int main(int argc, char** argv) {
  xf_model* model = NULL;
  xf_model_state* state = NULL;
  check(xf_model_load(argv[1], "cuda:0", 0, &model));
  check(xf_model_state_create(model, &state));

  float numbers[64];
  int64_t count = argc - 2;
  for (int i = 0; i < count; ++i) numbers[i] = strtof(argv[2 + i], NULL);
  void *context = NULL, *memory = NULL;
  check_driver(cuDevicePrimaryCtxRetain(&context, 0));
  check_driver(cuCtxPushCurrent_v2(context));
  check_driver(cuMemAlloc_v2(&memory, (count + 1) * sizeof(float)));
  check_driver(cuMemcpyHtoDAsync_v2((float*)memory + 1, numbers, count * sizeof(float), NULL));

  DLTensor input = {memory, {kDLCUDA, 1}, 1, {kDLFloat, 32, 1}, &count, NULL, sizeof(float)};
  DLManagedTensor* output = NULL;
  xf_model_error* const refusal = xf_model_run(state, NULL, &input, 1, &output, 1);
  require(refusal != NULL, "it took a tensor of another GPU");
  xf_model_error_free(refusal);
  input.device.device_id = 0;
  check(xf_model_run(state, NULL, &input, 1, &output, 1));

  const DLTensor* result = &output->dl_tensor;
  require(result->device.device_type == kDLCUDA && result->device.device_id == 0, "it moved");
  check_driver(cuMemcpyDtoHAsync_v2(numbers, result->data, result->shape[0] * sizeof(float), NULL));
  check_driver(cuStreamSynchronize(NULL));
  for (int i = 0; i < result->shape[0]; ++i) printf("%g\n", numbers[i]);
  output->deleter(output);
  xf_model_state_free(state);
  xf_model_free(model);
  return 0;
}
