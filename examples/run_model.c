/* Runs a saved model that takes one vector of floats, and prints its first result.
 *
 *   cc run_model.c -lcrossfuse_c -o run_model && ./run_model model.xfm 1 2 3 */
#include <crossfuse/xf_model.h>
#include <stdio.h>
#include <stdlib.h>

enum { kMostNumbers = 64 };

static void check(xf_model_error* error) {
  if (!error) return;
  fprintf(stderr, "%s\n", xf_model_error_message(error));
  xf_model_error_free(error);
  exit(1);
}

int main(int argc, char** argv) {
  if (argc < 2 || argc > 2 + kMostNumbers) {
    fprintf(stderr, "usage: run_model MODEL.xfm NUMBER...\n");
    return 2;
  }
  float numbers[kMostNumbers];
  int64_t count = argc - 2;
  for (int i = 0; i < count; ++i) numbers[i] = strtof(argv[2 + i], NULL);

  xf_model* model = NULL;
  xf_model_state* state = NULL;
  check(xf_model_load(argv[1], "cpu", 0, &model));
  check(xf_model_state_create(model, &state));

  const DLTensor input = {.data = numbers,
                          .device = {kDLCPU, 0},
                          .ndim = 1,
                          .dtype = {kDLFloat, 32, 1},
                          .shape = &count};
  DLManagedTensor* output = NULL;
  check(xf_model_run(state, NULL, &input, 1, &output, 1));

  const DLTensor* result = &output->dl_tensor;
  int64_t elements = result->dtype.code == kDLFloat && result->dtype.bits == 32;
  for (int d = 0; d < result->ndim; ++d) elements *= result->shape[d];
  for (int64_t i = 0; i < elements; ++i) printf("%g\n", ((const float*)result->data)[i]);

  output->deleter(output);
  xf_model_state_free(state);
  xf_model_free(model);
  return 0;
}
