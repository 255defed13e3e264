/* Embeds sentences with the model that save.py wrote, and says how like the first each one is.
 * docs/guide/saved-models.md has the commands that build and run it. */
#include <crossfuse/xf_model.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* Bling Fire, a tokenizer that comes with BERT's vocabulary but with no header. */
void* LoadModel(const char* path);
int TextToIds(void* tokenizer, const char* text, int bytes, int32_t* ids, int most, int unknown);
int FreeModel(void* tokenizer);

enum { kMostTokens = 256, kUnknown = 100, kStart = 101, kEnd = 102 };

static void check(xf_model_error* error) {
  if (!error) return;
  fprintf(stderr, "%s\n", xf_model_error_message(error));
  xf_model_error_free(error);
  exit(1);
}

/* The result is f32[1, width]. A longer sentence is cut short. */
static DLManagedTensor* embed(xf_model_state* state, void* tokenizer, const char* sentence) {
  int32_t ids[kMostTokens] = {kStart};
  const int count =
      TextToIds(tokenizer, sentence, (int)strlen(sentence), ids + 1, kMostTokens - 2, kUnknown);
  if (count == 0 && sentence[strspn(sentence, " \t\r\n")] != '\0') {
    fprintf(stderr, "a sentence has no words, or is not UTF-8\n");
    exit(1);
  }
  ids[1 + count] = kEnd;

  int64_t shape[] = {1, count + 2};
  const DLTensor input = {
      .data = ids, .device = {kDLCPU, 0}, .ndim = 2, .dtype = {kDLInt, 32, 1}, .shape = shape};
  DLManagedTensor* output = NULL;
  check(xf_model_run(state, NULL, &input, 1, &output, 1));
  return output;
}

int main(int argc, char** argv) {
  const int wants_vectors = argc > 1 && strcmp(argv[1], "--vectors") == 0;
  argc -= wants_vectors;
  argv += wants_vectors;
  if (argc < 4) {
    fprintf(stderr, "usage: embed [--vectors] MODEL.xfm bert_base_tok.bin SENTENCE...\n");
    return 2;
  }
  FILE* const vocabulary = fopen(argv[2], "rb"); /* Bling Fire would abort without it. */
  if (!vocabulary) {
    perror(argv[2]);
    return 1;
  }
  fclose(vocabulary);
  void* const tokenizer = LoadModel(argv[2]);

  xf_model* model = NULL;
  xf_model_state* state = NULL;
  check(xf_model_load(argv[1], "cpu", 0, &model));
  check(xf_model_state_create(model, &state));

  DLManagedTensor* const first = embed(state, tokenizer, argv[3]);
  for (int i = 3; i < argc; ++i) {
    DLManagedTensor* const other = embed(state, tokenizer, argv[i]);
    const float *a = first->dl_tensor.data, *b = other->dl_tensor.data;
    float cosine = 0;
    for (int64_t j = 0; j < other->dl_tensor.shape[1]; ++j) {
      cosine += a[j] * b[j];
      if (wants_vectors) printf("%.8g ", b[j]);
    }
    if (!wants_vectors) printf("%6.3f  %s", cosine, argv[i]);
    printf("\n");
    other->deleter(other);
  }

  first->deleter(first);
  xf_model_state_free(state);
  xf_model_free(model);
  FreeModel(tokenizer);
  return 0;
}
