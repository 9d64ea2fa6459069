// Runs a grid on one core. Each thread of a block is a fiber that goes on alone until its next barrier, which is the
// worst order for a kernel that lacks one. Shared memory starts as NaN, and a copy lands as late as it may.

#undef _FORTIFY_SOURCE  // which forbids a longjmp to another stack
#include <setjmp.h>
#include <ucontext.h>

#include <cstring>
#include <deque>
#include <vector>

struct Dimensions { unsigned x, y; };
Dimensions threadIdx, blockIdx;

constexpr unsigned MOST_THREADS = 1024, STACK_BYTES = 1 << 17, SHARED_BYTES = 48 * 1024, GUARD_BYTES = 1024;
alignas(16) float shared[(SHARED_BYTES + GUARD_BYTES) / 4];

struct Copy { float* to; const float* from; unsigned group; };
struct Fiber {
    jmp_buf place;
    bool exists, is_done;
    unsigned groups;
    std::deque<Copy> copies;
};

static Fiber fibers[MOST_THREADS];
static jmp_buf scheduler;
static void (*kernel)(void**);
static void** arguments;

void __syncthreads() {
    if (!_setjmp(fibers[threadIdx.x].place)) _longjmp(scheduler, 1);
}

void start_copy(float* to, const float* from, bool inside) {
    Fiber& fiber = fibers[threadIdx.x];
    memset(to, 0xff, 4);
    fiber.copies.push_back({to, inside ? from : nullptr, fiber.groups});
}

void close_group() { ++fibers[threadIdx.x].groups; }

void await_all_but(unsigned groups) {
    Fiber& fiber = fibers[threadIdx.x];
    for (auto& copies = fiber.copies; !copies.empty() && copies[0].group + groups < fiber.groups; copies.pop_front())
        *copies[0].to = copies[0].from ? *copies[0].from : 0.0f;
}

static void live() {
    for (;;) {
        kernel(arguments);
        fibers[threadIdx.x].is_done = true;
        __syncthreads();
    }
}

static void resume(Fiber& fiber) {
    if (_setjmp(scheduler)) return;
    if (fiber.exists) _longjmp(fiber.place, 1);
    fiber.exists = true;
    ucontext_t context;
    getcontext(&context);
    context.uc_stack.ss_sp = new char[STACK_BYTES];
    context.uc_stack.ss_size = STACK_BYTES;
    makecontext(&context, live, 0);
    setcontext(&context);
}

// Gives what went wrong, or null.
static const char* run_block(unsigned threads, unsigned shared_bytes) {
    static const std::vector<char> untouched(GUARD_BYTES, (char)0xff);
    memset(shared, 0xff, shared_bytes + GUARD_BYTES);
    for (unsigned thread = 0; thread < threads; ++thread) fibers[thread].is_done = false;
    const char* fault = nullptr;
    for (unsigned done = 0; done < threads;) {
        for (unsigned turn = 0; turn < threads; ++turn) {
            threadIdx.x = (blockIdx.x + blockIdx.y) % 2 ? threads - 1 - turn : turn;
            Fiber& fiber = fibers[threadIdx.x];
            if (fiber.is_done) continue;
            resume(fiber);
            done += fiber.is_done;
            if (fiber.is_done && !fiber.copies.empty()) fault = "a copy was never awaited", fiber.copies.clear();
        }
        if (done && done < threads) fault = "some threads missed a barrier";
    }
    if (memcmp((char*)shared + shared_bytes, untouched.data(), GUARD_BYTES)) fault = "wrote past shared memory";
    return fault;
}

// Runs the blocks from `first_x` on, last first.
extern "C" const char* run_grid(void (*entry)(void**), void** all, unsigned first_x, unsigned blocks_x, unsigned blocks_y,
                                unsigned threads, unsigned shared_bytes) {
    kernel = entry, arguments = all;
    for (blockIdx.y = blocks_y; blockIdx.y--;)
        for (blockIdx.x = blocks_x; blockIdx.x-- > first_x;)
            if (const char* fault = run_block(threads, shared_bytes)) return fault;
    return nullptr;
}
