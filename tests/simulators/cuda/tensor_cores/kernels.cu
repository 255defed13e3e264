// The kernels of the recordings. Each block is one warp, which reads its lanes' registers from
// `in`, runs one instruction, and writes the resulting registers to `out`.
#define MMA(name, form, type)                                                                  \
  KERNEL name(const unsigned* in, unsigned* out) {                                             \
    const unsigned lane = blockIdx.x * 32 + threadIdx.x, *r = in + lane * 10;                  \
    unsigned* d = out + lane * 4;                                                              \
    asm volatile("{ .reg ." type " c<4>;\n"                                                    \
                 "mov.b32 c0, %10; mov.b32 c1, %11; mov.b32 c2, %12; mov.b32 c3, %13;\n"       \
                 "mma.sync.aligned." form " {c0, c1, c2, c3}, {%4, %5, %6, %7}, {%8, %9},"     \
                 " {c0, c1, c2, c3};\n"                                                        \
                 "mov.b32 %0, c0; mov.b32 %1, c1; mov.b32 %2, c2; mov.b32 %3, c3; }"           \
                 : "=r"(d[0]), "=r"(d[1]), "=r"(d[2]), "=r"(d[3])                              \
                 : "r"(r[0]), "r"(r[1]), "r"(r[2]), "r"(r[3]), "r"(r[4]), "r"(r[5]), "r"(r[6]), \
                   "r"(r[7]), "r"(r[8]), "r"(r[9]));                                           \
  }
MMA(mma_f16, "m16n8k16.row.col.f32.f16.f16.f32", "f32")
MMA(mma_bf16, "m16n8k16.row.col.f32.bf16.bf16.f32", "f32")
MMA(mma_tf32, "m16n8k8.row.col.f32.tf32.tf32.f32", "f32")
MMA(mma_s8_s8, "m16n8k32.row.col.s32.s8.s8.s32", "s32")
MMA(mma_s8_u8, "m16n8k32.row.col.s32.s8.u8.s32", "s32")
MMA(mma_u8_s8, "m16n8k32.row.col.s32.u8.s8.s32", "s32")
MMA(mma_u8_u8, "m16n8k32.row.col.s32.u8.u8.s32", "s32")
MMA(mma_s8_s8_satfinite, "m16n8k32.row.col.satfinite.s32.s8.s8.s32", "s32")

KERNEL cvt_tf32(const unsigned* in, unsigned* out) {
  const unsigned lane = blockIdx.x * 32 + threadIdx.x;
  for (int i = 0; i < 4; ++i) {
    asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(out[lane * 4 + i]) : "f"(__uint_as_float(in[lane * 10 + i])));
  }
}

// Element i of the tile holds i, and each lane's first register names its row of 8 elements.
#define LDMATRIX(name, form, registers)                                            \
  KERNEL name(const unsigned* in, unsigned* out) {                                 \
    __shared__ __align__(16) unsigned short tile[256];                             \
    for (int i = threadIdx.x; i < 256; i += 32) tile[i] = i;                       \
    __syncwarp();                                                                  \
    const unsigned lane = blockIdx.x * 32 + threadIdx.x;                           \
    const unsigned row = __cvta_generic_to_shared(tile + in[lane * 10] * 8);       \
    unsigned d[4] = {};                                                            \
    asm volatile("ldmatrix.sync.aligned.m8n8." form ".shared.b16 " registers ", [%4];" \
                 : "+r"(d[0]), "+r"(d[1]), "+r"(d[2]), "+r"(d[3])                  \
                 : "r"(row)                                                        \
                 : "memory");                                                      \
    for (int i = 0; i < 4; ++i) out[lane * 4 + i] = d[i];                          \
  }
LDMATRIX(ldmatrix_x1, "x1", "{%0}")
LDMATRIX(ldmatrix_x2, "x2", "{%0, %1}")
LDMATRIX(ldmatrix_x4, "x4", "{%0, %1, %2, %3}")
LDMATRIX(ldmatrix_x1_trans, "x1.trans", "{%0}")
LDMATRIX(ldmatrix_x2_trans, "x2.trans", "{%0, %1}")
LDMATRIX(ldmatrix_x4_trans, "x4.trans", "{%0, %1, %2, %3}")
