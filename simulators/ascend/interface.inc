// What a compiled kernel calls. It is both C++ for the model and text for kernel_operator.inc, so
// its includer defines XF_SHARE.
XF_SHARE(
enum sim_type { sim_i8, sim_u8, sim_i16, sim_u16, sim_i32, sim_u32, sim_i64, sim_u64, sim_f16, sim_bf16, sim_f32 };
enum sim_pipe { sim_scalar, sim_vector, sim_load, sim_store, sim_feed, sim_matrix, sim_fix, sim_all };
enum sim_space { sim_unified, sim_l1, sim_l0a, sim_l0b, sim_l0c };
enum sim_op {
  sim_add, sim_sub, sim_mul, sim_div, sim_min, sim_max, sim_and, sim_or, sim_not, sim_shift_left,
  sim_shift_right, sim_exp, sim_ln, sim_sqrt, sim_duplicate, sim_copy, sim_cast, sim_compare, sim_select, sim_gather
};
// A LocalTensor. With no type, it is the scalar whose bits are `address`.
struct sim_operand { int type; unsigned address, size; int space; };
struct sim_transfer { unsigned count, bytes, global_gap, local_gap, left, right; bool pad; unsigned long value; };
struct sim_staging { unsigned matrices, lines, lanes, stride, strip_step, line_step; };
struct sim_feeding { unsigned start, repeats, from_step, gap, fractal_gap; bool transpose, squares, backwards; };
struct sim_product { unsigned m, n, k; bool from_zero, aligns_k, unusual; };
struct sim_fixing { unsigned rows, columns, strip_step, stride; int cast; bool unusual; };
extern "C" {
long __sim_block(bool count);
void __sim_flag(bool set, int from, int to, int id);
void __sim_barrier(int pipe);
void* __sim_local(const sim_operand* tensor, unsigned index, bool write);
void* __sim_global(void* address, int type, bool write);
void __sim_transfer(bool store, sim_operand local, char* global, sim_transfer transfer);
void __sim_vector(int op, sim_operand to, sim_operand a, sim_operand b, sim_operand c, int mode, int count);
void __sim_reduce(int op, sim_operand to, sim_operand a, int lanes, int repeats, int to_step, int block_step, int repeat_step, int order);
void __sim_stage(sim_operand to, char* from, sim_staging staging);
void __sim_feed(sim_operand to, sim_operand from, sim_feeding feeding);
void __sim_multiply(sim_operand sums, sim_operand a, sim_operand b, sim_product product);
void __sim_fixpipe(char* to, int type, sim_operand from, sim_fixing fixing);
}
)
