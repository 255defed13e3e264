/* The binary interface between Crossfuse and a device plugin. It is C11 and stands alone.
 *
 * A plugin is a shared library that exports one symbol, xf_get_plugin. A kernel goes through
 *
 *   select   description + sizes + alignments -> variant key       once for each shape
 *   compile  description + variant key        -> artifact bytes    once, then cached on disk
 *   load     artifact                         -> executable        once for each device
 *   prepare  executable + sizes               -> launch record     once for each shape
 *   launch   launch record + pointers                              on each call
 *
 * These rules hold for every function unless it says otherwise.
 *   Ownership   Arguments are borrowed until the function returns. Neither side frees what the
 *               other allocated: bytes of unknown length go out through an xf_sink.
 *   Threads     Any function may be called from any thread, and from several at once. A plugin
 *               leaves the thread's current device and context as it found them.
 *   Failure     The result is an xf_code, and the reason is written to `error`. Nothing throws or
 *               aborts. XF_UNSUPPORTED lets the host try another way; any other code is final.
 *   Growth      A struct starts with its size and only gains fields at its end. Numbers are never
 *               reused. A plugin is never unloaded.
 */
#ifndef CROSSFUSE_XF_PLUGIN_H_
#define CROSSFUSE_XF_PLUGIN_H_

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define XF_ABI_VERSION 1

/* Numbered as Abseil's and gRPC's status codes; any of those may be returned. */
typedef int32_t xf_code;
enum {
  XF_OK = 0,
  XF_INVALID_ARGUMENT = 3,
  XF_NOT_FOUND = 5,
  XF_OUT_OF_MEMORY = 8,
  XF_OUT_OF_RANGE = 11, /* A kernel met a bad index or divided an integer by zero. */
  XF_UNSUPPORTED = 12,
  XF_INTERNAL = 13,
  XF_UNAVAILABLE = 14
};

typedef struct xf_bytes {
  const void* data;
  size_t size;
} xf_bytes;

/* Receives bytes and copies them. Several writes append. */
typedef struct xf_sink {
  void* context;
  void (*write)(void* context, const void* data, size_t size);
} xf_sink;

typedef struct xf_device xf_device;
typedef struct xf_executable xf_executable;

/* The vendor's own stream handle, borrowed. Null is the device's default stream. */
typedef void* xf_stream;

/* A place in device memory. `base` is not null. From alloc it may be any handle, and the host only
 * compares it. One that a framework lent is an address, but see XF_QUERY_HANDLES. */
typedef struct xf_pointer {
  void* base;
  int64_t offset; /* In bytes. */
} xf_pointer;

/* What the host offers. The table outlives the plugin. */
typedef struct xf_host {
  uint32_t struct_size;
  uint32_t min_version, max_version; /* The ABI versions that the host speaks. */
  /* The most threads that parallel_for would use now. It may change between calls. */
  int32_t (*thread_count)(void);
  /* Calls `body` on disjoint ranges that cover [0, count), on the host's threads and the caller's,
   * and returns when all have ended. */
  void (*parallel_for)(int64_t count, void (*body)(int64_t begin, int64_t end, void* context),
                       void* context);
  void (*log)(const char* message);
} xf_host;

/* Keys of `query`. Every answer is text. */
#define XF_QUERY_NAME "name"     /* Required. The device's name, for people. */
#define XF_QUERY_TARGET "target" /* Required. What select and compile need to know of it. */
/* Required, and asked with a null device. Changes whenever compile's output could. */
#define XF_QUERY_FINGERPRINT "fingerprint"
/* "1" if kernels read and write ordinary host memory, and have ended when launch returns. */
#define XF_QUERY_HOST_MEMORY "host_memory"
/* "1" if memory has no addresses. Every base, even a lent one, then names a whole buffer that is
 * aligned to 64 and shares no byte with another. */
#define XF_QUERY_HANDLES "handles"
/* The most buffers, symbols and scalars, together, that a kernel should have. */
#define XF_QUERY_MAX_ARGUMENTS "max_arguments"
/* The size of the device's largest cache. The tuner uses it to time kernels on cold weights. */
#define XF_QUERY_CACHE_BYTES "cache_bytes"
/* Asked with a null device. Builds that give the same answer load each other's artifacts. Without
 * one, a saved model's kernels serve only the very file that compiled them. */
#define XF_QUERY_BUILD "build"
/* Followed by a target. How well its artifacts suit this device, as a number: "0" if they do not
 * run, and 100 or more if the device's own would be little faster. With no answer, only its own do.
 */
#define XF_QUERY_SUITS "suits:"
/* DLPack's number for this kind of device, if a tensor of that type and of the same index is in
 * memory that its kernels can use. */
#define XF_QUERY_DLPACK_TYPE "dlpack_type"
/* Followed by a type: f16, bf16, f32, f64, or i8 for any 8-bit integers. Up to how many rows, which
 * are the smaller of m and n, the plugin's own contraction of that type should beat a framework's
 * tuned library. "0" means never, and no answer always. The answers for "dequantized" and "scores"
 * in place of a type raise that number, where the library would need such a value to be stored. */
#define XF_QUERY_CONTRACTION_ROWS "contraction_rows:"
/* The rest are asked with a null device, and only of a plugin that reads kernel version 2. For a
 * saved model, it is asked host_memory, max_arguments and contraction_rows in that way too. */
/* "1" if a convolution should pad its input as it loads, and not read a padded, widened copy. */
#define XF_QUERY_CONTRACTION_PADS "contraction_pads"
/* A prefix, which a target follows. "1" if that multiplies pairs of bf16 faster than it does f32,
 * so that such a copy should stay in bf16, and have its channels last. */
#define XF_QUERY_CONTRACTION_PAIRS "contraction_pairs:"
/* "0" if a plain product should share its section with no row stage, column stage or scan. */
#define XF_QUERY_CONTRACTION_STAGES "contraction_stages"
/* Up to how many rows a product should also compute the norm of its operand, in dots of its own. */
#define XF_QUERY_CONTRACTION_NORM_ROWS "contraction_norm_rows"
/* A number P, if a product reads a constant f32 weight [n, k] fastest as [n / P, k, P]. */
#define XF_QUERY_CONTRACTION_PANEL "contraction_panel"

typedef int32_t xf_copy_kind;
enum { XF_COPY_TO_DEVICE = 1, XF_COPY_TO_HOST = 2, XF_COPY_ON_DEVICE = 3 };

typedef struct xf_select_args {
  uint32_t struct_size;
  const char* target;
  xf_bytes kernel;        /* A kernel description: see kernel.fbs. */
  const int64_t* symbols; /* A value for each of its symbols. */
  /* For each buffer, a power of two up to 64 that divides its address in every launch. Only in
   * host memory can an address be less aligned than its elements. */
  const int32_t* alignments;
} xf_select_args;

typedef struct xf_compile_args {
  uint32_t struct_size;
  const char* target;
  xf_bytes kernel;
  xf_bytes variant;
  const xf_sink* artifact;
  const xf_sink* source; /* Null, or receives the generated code as text. */
  /* Null, or receives "key=value" lines, such as registers and spill_bytes. */
  const xf_sink* report;
} xf_compile_args;

typedef struct xf_load_args {
  uint32_t struct_size;
  xf_bytes kernel;
  xf_bytes variant;
  xf_bytes artifact; /* What compile made of the two, perhaps in another process. */
} xf_load_args;

typedef struct xf_prepare_args {
  uint32_t struct_size;
  const int64_t* symbols; /* Values for which select chose this executable's variant. */
  const xf_sink* record;  /* Receives plain data, which the host hands back aligned to 16. */
  int64_t workspace_size; /* Out: the scratch bytes that a launch needs. */
  int32_t device_kernels; /* Out: how many device kernels a launch runs. */
} xf_prepare_args;

/* The record of one of a kernel's checks. Those are its kCheckIndex instructions and its integer
 * div and rem, in the order of the sections and of their bodies. A kernel in which checks fail
 * fills the record of at least one, and leaves the other records alone. */
typedef struct xf_check {
  int64_t size;  /* The host makes it -1. Out: the index's limit, or 0 for a division. */
  int64_t value; /* Out: an index that was out of range. */
  /* 0, or the distance in bytes from this record to a string: see the checks extension. */
  int64_t message;
} xf_check;

typedef struct xf_launch_args {
  uint32_t struct_size;
  xf_bytes record;
  const xf_pointer* buffers; /* One for each of the description's buffers. */
  const uint64_t* scalars;   /* Each in its own type, in the low bytes of its slot. */
  xf_pointer workspace;      /* Aligned to 64, not initialized, and this launch's alone. */
  xf_stream stream;
  /* Null, or an xf_check for each of the kernel's. On a device with host memory they are there, and
   * filling them is optional. Other devices get them only through the checks extension. */
  xf_pointer checks;
  /* A hint, or 0: how many bytes of its inputs the whole run reads. If caches hold fewer, a weight
   * will be gone from them by the next run, and need not displace other data now. */
  int64_t run_input_bytes;
} xf_launch_args;

typedef struct xf_plugin {
  uint32_t struct_size;
  uint32_t version;        /* The ABI version chosen from the host's range. */
  uint32_t kernel_version; /* The newest kernel description that the plugin reads. */
  const char* name;        /* Lower case; devices are called NAME:INDEX. */

  /* Opens the vendor's driver. If there are no devices the result is still XF_OK, and `error`
   * receives the reason. */
  xf_code (*device_count)(int32_t* count, const xf_sink* error);
  /* Shares the context that frameworks use on that device, if the vendor has such a thing. */
  xf_code (*device_open)(int32_t index, xf_device** device, const xf_sink* error);
  /* The host has freed and unloaded everything of the device's. */
  void (*device_close)(xf_device* device);
  /* XF_NOT_FOUND for a key that the plugin does not know. */
  xf_code (*query)(xf_device* device, const char* key, const xf_sink* value, const xf_sink* error);

  /* At least one byte, aligned to 64. Pooling is the host's job. */
  xf_code (*alloc)(xf_device* device, int64_t size, void** base, const xf_sink* error);
  /* No unfinished work uses the memory. */
  void (*free)(xf_device* device, void* base);
  /* Copies in stream order. Host memory, given as a base and an offset too, stays valid and
   * untouched until the stream is synchronized. */
  xf_code (*copy)(xf_device* device, xf_copy_kind kind, xf_pointer to, xf_pointer from,
                  int64_t size, xf_stream stream, const xf_sink* error);

  /* Writes a short key that names how to run the kernel at these sizes. A few keys should serve
   * all sizes. Needs no device. */
  xf_code (*select)(const xf_select_args* args, const xf_sink* variant, const xf_sink* error);
  /* Depends on its arguments and the fingerprint alone. Needs no device. */
  xf_code (*compile)(const xf_compile_args* args, const xf_sink* error);
  xf_code (*load)(xf_device* device, const xf_load_args* args, xf_executable** executable,
                  const xf_sink* error);
  /* Launches may still be running; the plugin waits for them if it has to. */
  void (*unload)(xf_device* device, xf_executable* executable);
  xf_code (*prepare)(xf_device* device, xf_executable* executable, xf_prepare_args* args,
                     const xf_sink* error);
  /* Never allocates device memory, compiles or waits for the device. XF_OUT_OF_RANGE reports, and
   * clears, a fault that this or an earlier kernel is known to have flagged. */
  xf_code (*launch)(xf_device* device, xf_executable* executable, const xf_launch_args* args,
                    const xf_sink* error);
  /* Waits for the stream's work, then reports and clears a flagged fault as launch does. */
  xf_code (*synchronize)(xf_device* device, xf_stream stream, const xf_sink* error);

  /* Optional. The table of a named extension at that version, or null. */
  const void* (*extension)(const char* name, uint32_t version);
} xf_plugin;

/* Extensions. Each is optional, and any of their functions may answer XF_UNSUPPORTED for a device
 * that lacks the feature. The host then does without. All are at version 1. */

/* Streams that the host owns, events, and the device's own clock. */
#define XF_EXTENSION_STREAMS "streams"

/* The vendor's own event handle. */
typedef void* xf_event;

typedef struct xf_streams_extension {
  uint32_t struct_size;
  /* The stream's work is not ordered with any other stream's, the default one included. */
  xf_code (*stream_create)(xf_device* device, xf_stream* stream, const xf_sink* error);
  /* Its work has ended. */
  void (*stream_destroy)(xf_device* device, xf_stream stream);
  /* Whether work on the stream is being recorded into a graph instead of run. While it is, the host
   * neither waits for the stream nor times it. */
  xf_code (*stream_is_capturing)(xf_device* device, xf_stream stream, int32_t* capturing,
                                 const xf_sink* error);
  xf_code (*event_create)(xf_device* device, xf_event* event, const xf_sink* error);
  /* It may be recorded and not yet reached. */
  void (*event_destroy)(xf_device* device, xf_event event);
  /* Marks the end of the work that is now on the stream, in place of any earlier mark. */
  xf_code (*event_record)(xf_device* device, xf_event event, xf_stream stream,
                          const xf_sink* error);
  /* Waits until `end` is reached, and gives the time since `start`, which was recorded earlier on
   * the same stream. */
  xf_code (*event_elapsed)(xf_device* device, xf_event start, xf_event end, double* seconds,
                           const xf_sink* error);
} xf_streams_extension;

/* Other ways to run a kernel, which the host times when it is asked to autotune. */
#define XF_EXTENSION_TUNING "tuning"

typedef struct xf_tuning_extension {
  uint32_t struct_size;
  /* Writes variant keys, one with each call of the sink, and first the one that select gives. Each
   * is valid at these sizes and alignments, and keeps the kernel's numerics. Needs no device. */
  xf_code (*candidates)(const xf_select_args* args, const xf_sink* variants, const xf_sink* error);
  /* Optional. Writes, in the same way, the keys that are one step from `variant`, such as by a tile
   * of twice or half the size. Each is valid wherever `variant` is, unless `compile` refuses it.
   * The host climbs from the fastest candidate through these. */
  xf_code (*neighbours)(const xf_select_args* args, xf_bytes variant, const xf_sink* variants,
                        const xf_sink* error);
} xf_tuning_extension;

/* Variants that serve all sizes. A saved model holds them, so that no call has to compile. */
#define XF_EXTENSION_GENERAL "general"

typedef struct xf_general_extension {
  uint32_t struct_size;
  /* As the table's select, but the symbols' values are only typical. The key is valid at these
   * alignments or greater ones, and for all values in the symbols' ranges at which no axis is
   * empty. `prepare` must take all those values. */
  xf_code (*select)(const xf_select_args* args, const xf_sink* variant, const xf_sink* error);
} xf_general_extension;

/* Calls into the vendor's libraries. Without them, the host writes the operation as a kernel. */
#define XF_EXTENSION_LIBRARY "library"

/* A batch of matrices. Strides count elements. Rows or columns are dense: one stride is 1, and the
 * other is at least the length of what it steps over. */
typedef struct xf_matrix {
  int32_t dtype;        /* 7 for f16, 8 for bf16, 9 for f32 and 10 for f64. */
  int32_t alignment;    /* As in xf_select_args. */
  int64_t batch_stride; /* 0 if an operand repeats one matrix. */
  int64_t row_stride;
  int64_t column_stride;
} xf_matrix;

/* c = a b, for each of `batch` matrices. a is m by k and b is k by n, and they have one type. c is
 * row-major, and has that type or, from f16 and bf16, f32. Every size is at least 1. Sums are kept
 * in f32 or better until the end, and repeat from run to run. */
typedef struct xf_matmul_args {
  uint32_t struct_size;
  int32_t fast; /* If 1, operands and partial sums may be rounded further, as for TF32. */
  int64_t batch, m, n, k;
  xf_matrix a, b, c;
} xf_matmul_args;

typedef struct xf_library_extension {
  uint32_t struct_size;
  /* The executable is prepared, launched and unloaded like any other. It has no symbols and no
   * scalars, and its buffers are a, b and c. */
  xf_code (*load_matmul)(xf_device* device, const xf_matmul_args* args, xf_executable** executable,
                         const xf_sink* error);
} xf_library_extension;

/* Kernels that say which check failed, and can stop the device as a failed assertion does. Without
 * it, the host waits for each launch that can fault, and names every op that may have.
 *
 * A launch that is given xf_launch_args.checks fills those records and flags no fault. If the
 * failed check has a message, nothing is going to look at the records. The kernel then also makes
 * the message reach the process's standard error, and makes the next wait for its stream fail,
 * whoever waits. That holds for each replay of a captured launch too. */
#define XF_EXTENSION_CHECKS "checks"

/* In a message, these bytes stand for the record's value and size, in decimal. */
enum { XF_MESSAGE_VALUE = 1, XF_MESSAGE_SIZE = 2 };

typedef struct xf_checks_extension {
  uint32_t struct_size;
  /* Memory, aligned to 64, that the host reaches at `host` and kernels at `base`. What a kernel
   * wrote is there once it has ended or stopped. It may be asked for during a capture, and lasts
   * until the device closes. */
  xf_code (*alloc_mapped)(xf_device* device, int64_t size, void** host, void** base,
                          const xf_sink* error);
} xf_checks_extension;

/* Launches that are recorded once and then started together, which costs the host less. A replay
 * does what the same launches would do one after another, and reports faults as they would. */
#define XF_EXTENSION_REPLAY "replay"

typedef struct xf_recording xf_recording;

typedef int32_t xf_replay_mode;
enum {
  /* The plugin prepares its calls of the driver once, and then makes the very calls that `launch`
   * would. The host uses this by default, during a capture too. */
  XF_REPLAY_LAUNCHES = 1,
  /* The device's own kind of graph, which is never launched during a capture. */
  XF_REPLAY_GRAPH = 2
};

typedef struct xf_recorded_launch {
  xf_executable* executable;  /* From load. It outlives the recording. */
  const xf_launch_args* args; /* Their stream is ignored. */
} xf_recorded_launch;

/* The host uses each recording from one thread at a time. */
typedef struct xf_replay_extension {
  uint32_t struct_size;
  /* XF_OK if the device can replay. */
  xf_code (*check)(xf_device* device, const xf_sink* error);
  /* Writes the key to compile in place of `variant` in a program that replays graphs: the same, or
   * one whose kernels may begin while those before them end. It gives the same results, needs the
   * same workspace, and can be launched in the usual way too. */
  xf_code (*variant)(xf_device* device, xf_bytes variant, const xf_sink* replayed,
                     const xf_sink* error);
  /* Runs nothing. Another thread may be capturing meanwhile. */
  xf_code (*record)(xf_device* device, xf_replay_mode mode, const xf_recorded_launch* launches,
                    int32_t count, xf_recording** recording, const xf_sink* error);
  /* Gives the launch at that position other pointers and scalars, and the same record. Replays
   * that were launched earlier keep theirs. After a failure the recording is only destroyed. */
  xf_code (*update)(xf_device* device, xf_recording* recording, int32_t position,
                    const xf_launch_args* args, const xf_sink* error);
  /* As the table's launch. If it knows which launch failed, it sets `failed` to that position. */
  xf_code (*launch)(xf_device* device, xf_recording* recording, xf_stream stream, int32_t* failed,
                    const xf_sink* error);
  /* Replays may still be running. */
  void (*destroy)(xf_device* device, xf_recording* recording);
} xf_replay_extension;

/* The exported symbol. Touches no driver. The table stays valid for the life of the process. */
typedef xf_code (*xf_get_plugin_fn)(const xf_host* host, const xf_plugin** plugin,
                                    const xf_sink* error);
#define XF_GET_PLUGIN_SYMBOL "xf_get_plugin"

#ifdef __cplusplus
}
#endif

#endif /* CROSSFUSE_XF_PLUGIN_H_ */
