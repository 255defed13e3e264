/* What saved_generation.py times. It takes a model, a count of tokens, and the prompt's tokens.
 * For each line of its input it generates that many, and prints them with the seconds of the prompt
 * and of the rest. */
#include <crossfuse/xf_model.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

static void check(xf_model_error* error) {
  if (!error) return;
  fprintf(stderr, "%s\n", xf_model_error_message(error));
  exit(1);
}

static double now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return (double)time.tv_sec + 1e-9 * (double)time.tv_nsec;
}

static int64_t next_token(xf_model_state* state, const char* entry, int64_t* ids, int64_t count,
                          int64_t start) {
  int64_t shape[] = {1, count};
  const DLTensor inputs[] = {
      {.data = ids, .device = {kDLCPU, 0}, .ndim = 2, .dtype = {kDLInt, 64, 1}, .shape = shape},
      {.data = &start, .device = {kDLCPU, 0}, .ndim = 1, .dtype = {kDLInt, 64, 1}, .shape = shape}};
  DLManagedTensor* output = NULL;
  check(xf_model_run(state, entry, inputs, 2, &output, 1));
  const int64_t token = *(int64_t*)output->dl_tensor.data;
  output->deleter(output);
  printf("%lld ", (long long)token);
  return token;
}

int main(int argc, char** argv) {
  if (argc < 4) return 2;
  const int64_t count = atoll(argv[2]), length = argc - 3;
  int64_t* const ids = calloc(length, sizeof(int64_t));
  if (!ids) return 1;
  for (int i = 0; i < length; ++i) ids[i] = atoll(argv[3 + i]);
  xf_model* model = NULL;
  xf_model_state* state = NULL;
  check(xf_model_load(argv[1], NULL, 0, &model));
  check(xf_model_state_create(model, &state));
  while (getchar() != EOF) {
    const double start = now();
    int64_t token = next_token(state, "prompt", ids, length, 0);
    const double middle = now();
    for (int i = 1; i < count; ++i) token = next_token(state, "decode", &token, 1, length + i - 1);
    printf("%g %g\n", middle - start, now() - middle);
    fflush(stdout);
  }
  xf_model_state_free(state);
  xf_model_free(model);
  free(ids);
  return 0;
}
