// Runs one kernel launch on the CPU. Each CUDA thread is a fiber; barriers and warp operations are the points
// where fibers meet. Every warp runs as far ahead of the others as it may.
#include <setjmp.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>
#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

#include "runtime.h"

dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace {

constexpr int max_threads = 1024, max_copies = 128, stack_bytes = 64 * 1024;

enum State { fresh, ready, at_warp, at_barrier, done };

struct Copy {
    void* to;
    const void* from;
    int size, filled, group;
};

struct Fiber {
    jmp_buf start, resume;  // unlike swapcontext, _longjmp needs no system call
    bool exists;
    State state;
    int line;  // of the meeting point that it waits at
    dim3 index;
    Deposit deposit;
    Copy copies[max_copies];
    int pending, groups;
};

Fiber fibers[max_threads], *current;
Deposit published[32];
jmp_buf scheduler;
sigjmp_buf escape;
Launch launch;
char message[300];

int nth(int i, int count) { return launch.descending ? count - 1 - i : i; }

void fiber_main() {
    if (_setjmp(current->start)) {
        launch.kernel(launch.arguments);
        current->state = done;
    }
    _longjmp(scheduler, 1);
}

void create(Fiber& fiber) {
    ucontext_t context;
    getcontext(&context);
    context.uc_stack = {};
    context.uc_stack.ss_sp = malloc(stack_bytes);
    context.uc_stack.ss_size = stack_bytes;
    makecontext(&context, fiber_main, 0);
    current = &fiber;
    fiber.exists = true;
    if (!_setjmp(scheduler)) setcontext(&context);
}

void advance(Fiber& fiber) {
    current = &fiber;
    threadIdx = fiber.index;
    if (!_setjmp(scheduler)) _longjmp(fiber.state == fresh ? fiber.start : fiber.resume, 1);
}

void wait(State state, int line) {
    current->state = state;
    current->line = line;
    if (!_setjmp(current->resume)) _longjmp(scheduler, 1);
}

// If any of these fibers waits in `state`, all must, at the same line. Lets them go on.
bool meet(Fiber* group, int count, State state, const char* complaint) {
    int waiting = 0;
    for (int i = 0; i < count; ++i) waiting += group[i].state == state;
    if (!waiting) return false;
    for (int i = 0; i < count; ++i)
        if (group[i].state != state || group[i].line != group[0].line) fail(complaint);
    for (int i = 0; i < count; ++i) group[i].state = ready;
    return true;
}

void run_warp(Fiber* lanes, int count) {
    for (;;) {
        for (int i = 0; i < count; ++i) advance(lanes[nth(i, count)]);
        if (!meet(lanes, count, at_warp, "not every lane reaches the same warp operation")) return;
        if (count < 32) fail("a warp operation needs 32 lanes");
        for (int i = 0; i < count; ++i) published[i] = lanes[i].deposit;
    }
}

void run_block(int threads) {
    if (launch.shared) memset(launch.shared, launch.junk, launch.shared_bytes);
    for (int i = 0; i < threads; ++i) {
        fibers[i].state = fresh;
        fibers[i].pending = fibers[i].groups = 0;
    }
    int warps = (threads + 31) / 32;
    do {
        for (int i = 0; i < warps; ++i) {
            int first = 32 * nth(i, warps);
            run_warp(fibers + first, threads - first < 32 ? threads - first : 32);
        }
    } while (meet(fibers, threads, at_barrier, "not every thread reaches the same barrier"));
}

dim3 position(unsigned i, dim3 size) { return {i % size.x, i / size.x % size.y, i / size.x / size.y}; }

void run_grid() {
    int threads = blockDim.x * blockDim.y * blockDim.z, blocks = gridDim.x * gridDim.y * gridDim.z;
    for (int i = 0; i < threads; ++i) {
        if (!fibers[i].exists) create(fibers[i]);
        fibers[i].index = position(i, blockDim);
    }
    for (int i = 0; i < blocks; ++i) {
        blockIdx = position(nth(i, blocks), gridDim);
        run_block(threads);
    }
}

void on_signal(int number) {
    if (number == SIGSEGV || number == SIGBUS) fail("access outside every array");
    fail("undefined behaviour (an index, alignment, shift, overflow or division)");
}

void finish(const Copy& copy) {
    memset(copy.to, 0, copy.size);
    memcpy(copy.to, copy.from, copy.filled);
}

}  // namespace

void fail(const char* what) {
    snprintf(message, sizeof message, "%s, in block (%u, %u, %u) near thread (%u, %u, %u)", what, blockIdx.x,
             blockIdx.y, blockIdx.z, threadIdx.x, threadIdx.y, threadIdx.z);
    siglongjmp(escape, 1);
}

void barrier(int line) { wait(at_barrier, line); }

int lane_number() { return (current - fibers) % 32; }

const Deposit* exchange(const Deposit& mine, unsigned mask, int line) {
    if (mask != ~0u) fail("only warp operations with the full mask are modelled");
    current->deposit = mine;
    wait(at_warp, line);
    return published;
}

// An asynchronous copy lands as late as it may in one pass, and as early as it may in the other.
void start_copy(void* to, const void* from, int size, int filled) {
    if (((size_t)to | (size_t)from) % size || filled > size) fail("a misaligned asynchronous copy");
    if (current->pending == max_copies) fail("too many asynchronous copies in flight");
    Copy copy = {to, from, size, filled, current->groups};
    if (launch.descending)
        finish(copy);
    else
        current->copies[current->pending++] = copy;
}

void commit_copies() { ++current->groups; }

void await_copies(int groups_left) {
    int kept = 0;
    for (int i = 0; i < current->pending; ++i) {
        if (current->copies[i].group < current->groups - groups_left)
            finish(current->copies[i]);
        else
            current->copies[kept++] = current->copies[i];
    }
    current->pending = kept;
}

// Returns null, or what went wrong.
extern "C" const char* run_launch(const Launch* request) {
    static const int signals[] = {SIGSEGV, SIGBUS, SIGILL, SIGTRAP, SIGFPE};
    static struct sigaction previous[5];
    struct sigaction action = {};
    action.sa_handler = on_signal;
    launch = *request;
    gridDim = launch.grid;
    blockDim = launch.block;
    message[0] = 0;
    for (int i = 0; i < 5; ++i) sigaction(signals[i], &action, &previous[i]);
#if defined(__x86_64__)
    // CuPy compiles with -ftz=true. This flushes float64 too, which a GPU does not.
    static unsigned control;
    control = _mm_getcsr();
    _mm_setcsr(control | 0x8040);
#endif
    if (!sigsetjmp(escape, 1)) run_grid();
#if defined(__x86_64__)
    _mm_setcsr(control);
#endif
    for (int i = 0; i < 5; ++i) sigaction(signals[i], &previous[i], nullptr);
    return message[0] ? message : nullptr;
}
