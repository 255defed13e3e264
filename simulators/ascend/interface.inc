// What a compiled kernel calls. It is both C++ for the model and text for kernel_operator.inc, so
// its includer defines XF_SHARE.
XF_SHARE(
enum sim_type { sim_i8, sim_u8, sim_i16, sim_u16, sim_i32, sim_u32, sim_i64, sim_u64, sim_f16, sim_bf16, sim_f32 };
enum sim_pipe { sim_scalar, sim_vector, sim_load, sim_store, sim_all };
enum sim_op {
  sim_add, sim_sub, sim_mul, sim_div, sim_min, sim_max, sim_and, sim_or, sim_not, sim_shift_left,
  sim_shift_right, sim_exp, sim_ln, sim_sqrt, sim_duplicate, sim_copy, sim_cast, sim_compare, sim_select, sim_gather
};
// A LocalTensor. With no type, it is the scalar whose bits are `address`.
struct sim_operand { int type; unsigned address, size; };
struct sim_transfer { unsigned count, bytes, global_gap, local_gap, left, right; bool pad; unsigned long value; };
extern "C" {
long __sim_block(bool count);
void __sim_flag(bool set, int from, int to, int id);
void __sim_barrier(int pipe);
void* __sim_local(const sim_operand* tensor, unsigned index, bool write);
void* __sim_global(void* address, int type, bool write);
void __sim_transfer(bool store, sim_operand local, char* global, sim_transfer transfer);
void __sim_vector(int op, sim_operand to, sim_operand a, sim_operand b, sim_operand c, int mode, int count);
void __sim_reduce(int op, sim_operand to, sim_operand a, int lanes, int repeats, int to_step, int block_step, int repeat_step, int order);
}
)
