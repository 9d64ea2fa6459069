// Just enough of CUDA for g++ to build the backend's kernels. stand_in.cpp runs them.

#define __global__
#define __device__
#define __forceinline__ inline
#define __shared__
#define __align__(bytes) __attribute__((aligned(bytes)))
#define __launch_bounds__(...)

struct Dimensions { unsigned x, y; };
extern Dimensions threadIdx, blockIdx;

void __syncthreads();
void start_copy(float* to, const float* from, bool inside);
void close_group();
void await_all_but(unsigned groups);
template <int PENDING> void await_groups() { await_all_but(PENDING); }

extern "C" float fabsf(float), floorf(float), sqrtf(float), expf(float), logf(float), tanhf(float), erff(float);
extern "C" double rint(double), cos(double);
#define cospif(x) ((float)cos((x) * 3.141592653589793))
#define fmaf(a, b, c) ((a) * (b) + (c))
#define __uint_as_float(bits) __builtin_bit_cast(float, bits)

// Calls a kernel as cuLaunchKernel does, from the address of each argument.
template <int... N> struct Arguments {
    template <class... Type> static void pass(void (*kernel)(Type...), void** all) { kernel(*(Type*)all[N]...); }
};
template <class... Type> void call(void (*kernel)(Type...), void** all) {
    Arguments<__integer_pack(sizeof...(Type))...>::pass(kernel, all);
}
#define ENTRY(kernel) extern "C" void enter_##kernel(void** all) { call(kernel, all); }
