// The loops that kernels are made of: `elementwise`, `reduce`, `gemm` and `scatter_add`. What they compute comes as lambdas.
// I is the type of an index: int, or long long in a kernel that needs it. No sum's order depends on timing.

#define INLINE __device__ __forceinline__

extern __shared__ __align__(16) float shared[];

template <int N> struct __align__(4 * N) Vector { float of[N]; };
struct Element { const float* address; bool inside; };

template <class I> INLINE I least(I a, I b) { return a < b ? a : b; }
template <class T> INLINE T maximum(T a, T b) { return a > b || a != a ? a : b; }  // unlike fmaxf, it passes NaN on
INLINE int negated(int a) { return 0u - a; }
INLINE int to_int(float a) { return fabsf(a) < 2147483648.0f ? (int)a : (int)0x80000000u; }
INLINE int floor_divide(int a, int b) { return b == 0 ? 0 : b == -1 ? negated(a) : a / b - (a % b && (a < 0) != (b < 0)); }

// cosf keeps an array in local memory for large angles. Taking out whole turns in double needs none.
INLINE float cosine(float a) {
    const double turns = a * 0.15915494309189535;
    return cospif(2 * (float)(turns - rint(turns)));
}

struct SumFloat {
    static INLINE float start() { return 0.0f; }
    static INLINE float join(float a, float b) { return a + b; }
};
struct MaxFloat {
    static INLINE float start() { return __uint_as_float(0xff800000u); }
    static INLINE float join(float a, float b) { return maximum(a, b); }
};
struct SumInt {
    static INLINE int start() { return 0; }
    static INLINE int join(int a, int b) { return (unsigned)a + b; }
};
struct MaxInt {
    static INLINE int start() { return (int)0x80000000u; }
    static INLINE int join(int a, int b) { return maximum(a, b); }
};

// Copies to shared memory that run in the background, in groups. An element that is not inside is 0, and is not read.
#if __CUDA_ARCH__ >= 800
INLINE void start_copy(float* to, const float* from, bool inside) {
    const unsigned address = (unsigned)__cvta_generic_to_shared(to);
    asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(address), "l"(from), "r"(inside ? 4 : 0));
}
INLINE void close_group() { asm volatile("cp.async.commit_group;" ::: "memory"); }
template <int PENDING> INLINE void await_groups() { asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory"); }
#elif defined(__CUDA_ARCH__)
INLINE void start_copy(float* to, const float* from, bool inside) { *to = inside ? *from : 0.0f; }
INLINE void close_group() {}
template <int PENDING> INLINE void await_groups() {}
#endif

// Computes and stores PER elements; `locate` gives -1 for none, and `compute` gives the lambda that stores. With no
// branch or store between them, the loads of all PER are in flight together.
template <class I, int PER, int NEXT = 0, class Locate, class Anchor, class Compute>
INLINE void finish(Locate locate, Anchor anchor, Compute compute) {
    const I at = locate(NEXT), safe = at < 0 ? 0 : at;
    const auto store = compute(safe, anchor(NEXT, safe));
    if constexpr (NEXT + 1 < PER) finish<I, PER, NEXT + 1>(locate, anchor, compute);
    if (at >= 0) store();
}

// The first of TAPS that `wins`, or 0.
template <int TAPS, class Wins> INLINE float first_tap(Wins wins) {
    int first = 0;
#pragma unroll(TAPS <= 32 ? TAPS : 4)
    for (int tap = TAPS - 1; tap >= 0; --tap) first = wins(tap) ? tap : first;
    return (float)first;
}

// Each thread makes PER elements alone, each from COUNT terms.
template <class I, class Mode, int THREADS, int PER, int COUNT, class Term, class Compute>
INLINE void elementwise(I size, Term term, Compute compute) {
    const I first = (I)blockIdx.x * (THREADS * PER) + (I)threadIdx.x;
    auto locate = [&](int i) -> I { return first + i * THREADS < size ? first + i * THREADS : -1; };
    auto anchor = [&](int, I at) {
        auto total = term(at, 0);
#pragma unroll
        for (int r = 1; r < COUNT; ++r) total = Mode::join(total, term(at, r));
        return total;
    };
    finish<I, PER>(locate, anchor, compute);
}

// LANES threads in each of SPLITS blocks share the `count` terms of an element. So that loads coalesce, neighbouring
// threads take neighbouring terms if ALONG, and else neighbouring elements.
template <class I, class Mode, int THREADS, int LANES, bool ALONG, int SPLITS, class Term, class Compute>
INLINE void reduce(I size, I count, Term term, Compute compute) {
    constexpr int ELEMENTS = THREADS / LANES, APART = ALONG ? 1 : ELEMENTS;
    const int thread = threadIdx.x, lane = thread / APART % LANES;
    const I at = (I)blockIdx.x * ELEMENTS + (ALONG ? thread / LANES : thread % ELEMENTS);
    auto total = Mode::start();
    auto* totals = (decltype(total)*)shared;
    if (at < size) {
#pragma unroll 8
        for (I r = (I)blockIdx.y * LANES + lane; r < count; r += SPLITS * LANES) total = Mode::join(total, term(at, r));
    }
#pragma unroll
    for (int half = LANES / 2; half > 0; half /= 2) {
        if (lane >= half && lane < 2 * half) totals[thread] = total;
        __syncthreads();  // the upper half's sums are there
        if (lane < half) total = Mode::join(total, totals[thread + half * APART]);
    }
    if (lane == 0 && at < size) finish<I, 1>([&](int) { return at; }, [&](int, I) { return total; }, compute);
}

struct Scattered { int to; float value; };

// Adds `count` terms into each of `lines` lines of `length` elements. OWNERS threads divide a line's elements. Each goes
// through the terms in order and adds its own, so none needs an atomic. SPLITS blocks share the terms.
template <class I, int THREADS, int OWNERS, int SPLITS, class Term, class Locate>
INLINE void scatter_add(I lines, I count, I length, Term term, Locate locate) {
    const I thread = (I)blockIdx.x * THREADS + threadIdx.x, line = thread % lines, owner = thread / lines;
    if (owner >= OWNERS) return;
    for (I to = owner; to < length; to += OWNERS) *locate(line, to) = 0.0f;
    const I piece = (count + SPLITS - 1) / SPLITS, begin = (I)blockIdx.y * piece, end = least(begin + piece, count);
    // Terms for the same element, such as a padding token's, are added in a register, and may be too many for a float.
    I current = owner;
    double total = 0;
#pragma unroll 8
    for (I r = begin; r < end; ++r) {
        const Scattered next = term(line, r);
        if (next.to < 0 || next.to >= length || (unsigned)next.to % OWNERS != owner) continue;
        if (next.to != current) {
            *locate(line, current) += (float)total;
            current = next.to, total = 0;
        }
        total += next.value;
    }
    *locate(line, current) += (float)total;
}

constexpr int GEMM_THREADS = 128;
constexpr int SKEW = 4;  // added to each line of a tile: 8 lines by 4 columns then lie in 32 different banks

// One side of a product. Its tile is DEPTH lines of WIDTH in shared memory, and a thread multiplies OWN of each line.
// ALONG says that the operand's neighbours in global memory lie along the depth.
template <int THREADS, int OWN_, int DEPTH, bool ALONG> struct Side {
    static constexpr int OWN = OWN_, WIDTH = THREADS * OWN, PITCH = WIDTH + SKEW, SIZE = DEPTH * PITCH;
    static constexpr int RUN = OWN < 4 ? OWN : 4;
    using Run = Vector<RUN>;

    // A thread's values come in runs that interleave with the other threads', so a warp reads contiguous memory.
    static INLINE int column(int thread, int i) { return (i / RUN * THREADS + thread) * RUN + i % RUN; }

    static INLINE void read(const float* line, int thread, float* values) {
#pragma unroll
        for (int i = 0; i < OWN; i += RUN) {
            const Run run = *(const Run*)(line + column(thread, i));
#pragma unroll
            for (int j = 0; j < RUN; ++j) values[i + j] = run.of[j];
        }
    }

    // Columns past `size` repeat the last one, which needs no test in the loop. Their products are never stored.
    template <class I, class Find> static INLINE void fetch(float* tile, I batch, I first, I size, I slab, Find find) {
        constexpr int MOST = ALONG ? GEMM_THREADS / 8 : GEMM_THREADS;
        constexpr int ACROSS = WIDTH < MOST ? WIDTH : MOST, DOWN = GEMM_THREADS / ACROSS;
        const int thread = threadIdx.x % GEMM_THREADS;
        const int left = ALONG ? thread / DOWN : thread % ACROSS, top = ALONG ? thread % DOWN : thread / ACROSS;
#pragma unroll
        for (int down = 0; down < DEPTH; down += DOWN) {
            if (top + down >= DEPTH) continue;
#pragma unroll
            for (int across = 0; across < WIDTH; across += ACROSS) {
                const Element element = find(batch, least<I>(first + left + across, size - 1), slab, top + down);
                start_copy(tile + (top + down) * PITCH + left + across, element.address, element.inside);
            }
        }
    }
};

// All of the multiplying: one slab's tiles into a thread's block of sums, in plain float32.
template <class A, class B, int DEPTH>
INLINE void multiply(const float* tiles, int x, int y, float (&sums)[B::OWN][A::OWN]) {
#pragma unroll
    for (int k = 0; k < DEPTH; ++k) {
        float a[A::OWN], b[B::OWN];
        A::read(tiles + k * A::PITCH, x, a);
        B::read(tiles + A::SIZE + k * B::PITCH, y, b);
#pragma unroll
        for (int n = 0; n < B::OWN; ++n) {
#pragma unroll
            for (int m = 0; m < A::OWN; ++m) sums[n][m] = fmaf(a[m], b[n], sums[n][m]);
        }
    }
}

// For each batch, result(m, n) is the sum of a(m, slab, k) * b(n, slab, k) over `slabs` slabs of DEPTH values of k.
// SPLITS blocks share the slabs. While one slab is multiplied, the next STAGES - 1 are on their way.
template <class I, class A, class B, int DEPTH, int STAGES, int SPLITS, int PER, class FindA, class FindB, class Locate,
          class Compute>
INLINE void gemm(I size_m, I size_n, I slabs, FindA find_a, FindB find_b, Locate locate, Compute compute) {
    const unsigned tiles_m = (size_m + A::WIDTH - 1) / A::WIDTH, tiles_n = (size_n + B::WIDTH - 1) / B::WIDTH;
    const I first_n = (I)(blockIdx.x % tiles_n) * B::WIDTH, first_m = (I)(blockIdx.x / tiles_n % tiles_m) * A::WIDTH;
    const I batch = blockIdx.x / tiles_n / tiles_m;
    const I piece = (slabs + SPLITS - 1) / SPLITS, begin = (I)blockIdx.y * piece, end = least(begin + piece, slabs);

    // A warp is 8 threads by 4, so each of its reads from a tile is at most 128 different bytes.
    constexpr int WARPS_ACROSS = A::WIDTH / A::OWN / 8, STAGE = A::SIZE + B::SIZE;
    const int thread = threadIdx.x % GEMM_THREADS, warp = thread / 32;
    const int x = warp % WARPS_ACROSS * 8 + thread % 8, y = warp / WARPS_ACROSS * 4 + thread % 32 / 8;

    float sums[B::OWN][A::OWN] = {};
    int stage = 0;
#pragma unroll 1
    for (I slab = begin - (STAGES - 1); slab < end; ++slab) {
        await_groups<STAGES - 2>();
        __syncthreads();  // this slab's tiles are whole, and the last slab's are free
        if (const I ahead = slab + STAGES - 1; ahead < end) {
            A::fetch(shared + stage * STAGE, batch, first_m, size_m, ahead, find_a);
            B::fetch(shared + stage * STAGE + A::SIZE, batch, first_n, size_n, ahead, find_b);
        }
        close_group();
        stage = stage == STAGES - 1 ? 0 : stage + 1;
        if (slab >= begin) multiply<A, B, DEPTH>(shared + stage * STAGE, x, y, sums);
    }

    // The sums change hands in shared memory, so that the fused work and the stores run along m.
    __syncthreads();  // the tiles are free
#pragma unroll
    for (int n = 0; n < B::OWN; ++n) {
#pragma unroll
        for (int m = 0; m < A::OWN; m += A::RUN) {
            typename A::Run run;
#pragma unroll
            for (int j = 0; j < A::RUN; ++j) run.of[j] = sums[n][m + j];
            *(typename A::Run*)(shared + B::column(y, n) * A::PITCH + A::column(x, m)) = run;
        }
    }
    __syncthreads();  // the sums are there
#pragma unroll 1
    for (unsigned done = 0; done < A::OWN * B::OWN; done += PER) {
        auto m = [&](int i) -> int { return ((done + i) * GEMM_THREADS + thread) % A::WIDTH; };
        auto n = [&](int i) -> int { return ((done + i) * GEMM_THREADS + thread) / A::WIDTH; };
        auto at = [&](int i) -> I {
            const I found = locate(batch, least<I>(first_m + m(i), size_m - 1), least<I>(first_n + n(i), size_n - 1));
            return first_m + m(i) < size_m && first_n + n(i) < size_n ? found : -1;
        };
        finish<I, PER>(at, [&](int i, I) { return shared[n(i) * A::PITCH + m(i)]; }, compute);
    }
}
