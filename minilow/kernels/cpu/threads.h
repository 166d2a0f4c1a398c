// The thread pool, and scratch memory for each thread.
#pragma once
#include "view.h"

namespace minilow {

void set_num_threads(int count);

// How many threads are worth waking for work of about this many cycles.
int threads_for(double cycles);

// While one that is `on` exists, this thread's kernels hand no work to other threads.
struct Unsplit {
    explicit Unsplit(bool on);
    ~Unsplit();
    const bool before;
};

void run_tasks(Index count, int threads, void (*task)(const void*, Index), const void* context);

// Call task(i) for every i below count, in any order and on any thread. No result may depend on either.
template <class Task>
void parallel(Index count, double cycles, const Task& task) {
    const auto call = [](const void* context, Index i) { (*static_cast<const Task*>(context))(i); };
    run_tasks(count, threads_for(cycles), call, &task);
}

// Call body(begin, end) on runs that together cover [0, count).
template <class Body>
void parallel_runs(Index count, double cycles, const Body& body) {
    const int threads = threads_for(cycles);
    const Index run = std::max<Index>(1, ceil_div(count, threads == 1 ? 1 : 4 * threads));
    parallel(ceil_div(count, run), cycles, [&](Index i) { body(i * run, std::min(count, (i + 1) * run)); });
}

// Into how many parts to cut an axis, at most `limit`, so that `tasks` times as many keep all threads busy.
inline Index parts_for(Index tasks, Index limit, double cycles) {
    const Index threads = threads_for(cycles);
    const bool balanced = tasks % threads == 0 || tasks >= 4 * threads;
    return std::max<Index>(1, balanced ? 1 : std::min(limit, threads));
}

// This thread's buffer of at least `bytes`, aligned to a cache line. It lasts until the task's end or next call.
void* scratch(Index bytes);

}  // namespace minilow
