/* Running a saved model from C. Link with -lcrossfuse_c.
 *
 * A function that can fail returns NULL if it has succeeded, and otherwise an error for the caller
 * to free. Its results are then unchanged. Every xf_*_free takes NULL too.
 */
#ifndef CROSSFUSE_XF_MODEL_H_
#define CROSSFUSE_XF_MODEL_H_

#include <dlpack/dlpack.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef struct xf_model_error xf_model_error;
const char* xf_model_error_message(const xf_model_error* error);
void xf_model_error_free(xf_model_error* error);

/* Graphs and weights, on one device. It never changes, and any number of threads may share it. */
typedef struct xf_model xf_model;

enum {
  /* Kernels in a file are machine code. With this, the plugin compiles from the graphs instead. */
  XF_MODEL_IGNORE_KERNELS = 1,
  /* Does not read all weights first to find damage. */
  XF_MODEL_TRUST_WEIGHTS = 2
};

/* `device` is "PLUGIN:INDEX", or NULL for the default. The file is mapped: it may be replaced or
 * removed while the model lives, but not written to. */
xf_model_error* xf_model_load(const char* path, const char* device, uint32_t flags,
                              xf_model** model);
/* Its states may outlive it. */
void xf_model_free(xf_model* model);

/* The strings live as long as the model. Each function gives NULL past the last one. */
const char* xf_model_entry_name(const xf_model* model, size_t entry);
const char* xf_model_input_name(const xf_model* model, size_t entry, size_t input);
/* Such as "f32[s0, 384]". */
const char* xf_model_input_type(const xf_model* model, size_t entry, size_t input);
const char* xf_model_output_type(const xf_model* model, size_t entry, size_t output);

/* What one caller owns, such as a cache of keys and values. One thread uses it at a time. */
typedef struct xf_model_state xf_model_state;

/* It starts with the values that were saved, and a reset brings those back. */
xf_model_error* xf_model_state_create(const xf_model* model, xf_model_state** state);
xf_model_error* xf_model_state_reset(xf_model_state* state);
xf_model_error* xf_model_state_copy(const xf_model_state* state, xf_model_state** copy);
void xf_model_state_free(xf_model_state* state);

/* Runs the entry of this name, or the first if that is NULL. The inputs are in host memory or on
 * the model's device, with any strides that are not negative, and are only read. Those on the
 * device must be ready for its default stream. `output_count` must be the entry's. Each output is
 * fresh, row-major and complete, and is on the device if some input is. The caller calls its
 * deleter, once no other stream uses it. */
xf_model_error* xf_model_run(xf_model_state* state, const char* entry, const DLTensor* inputs,
                             size_t input_count, DLManagedTensor** outputs, size_t output_count);

#ifdef __cplusplus
}
#endif

#endif /* CROSSFUSE_XF_MODEL_H_ */
