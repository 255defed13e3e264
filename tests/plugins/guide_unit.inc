// Lane 16g + i holds row i. Its four elements are the columns from 4g to 4g + 3.
const simt::Distribution rows = {.threads = {{1, 0}, {2, 0}, {4, 0}, {8, 0}, {0, 4}, {0, 8}},
                                 .elements = {{0, 1}, {0, 2}}};
const simt::MatrixUnit unit = {
    .name = "guide_bf16", .a_type = DType::kBF16, .b_type = DType::kBF16,
    .m = 16, .n = 16, .k = 16, .a = rows, .b = rows, .sums = rows,
    .instruction =
        "do { typedef u32 Words __attribute__((ext_vector_type(2))); "
        "typedef i16 Terms __attribute__((ext_vector_type(4))); "
        "typedef f32 Sums __attribute__((ext_vector_type(4))); "
        "const Words a = {a0, a1}, b = {b0, b1}; Sums d = {c0, c1, c2, c3}; "
        "d = __builtin_amdgcn_mfma_f32_16x16x16bf16_1k("
        "__builtin_bit_cast(Terms, b), __builtin_bit_cast(Terms, a), d, 0, 0, 0); "
        "c0 = d[0]; c1 = d[1]; c2 = d[2]; c3 = d[3]; } while (0)"};
